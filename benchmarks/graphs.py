"""Generates the graphs that the speed benchmarks share, and caches their trained models and stores."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import nodekin_api
from benchmarks.processes import call_in_subprocess
from nodekin import Node, reads
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model

WIDTH = 128  # of the features and of the embeddings
NEIGHBOR_COUNT = 25  # of an unseen node
COMMUNITY_SIZE = 1000
FILTER_COLUMNS = ("draw", "community")


@dataclass(frozen=True)
class SyntheticGraph:
    """A power-law graph in which most edges lie within a community, and features depend on the community.

    Node ids are the node indexes. Tables, models and stores are written to `directory` on first use.
    """

    directory: Path
    node_count: int
    edge_count: int

    def ensure_tables(self) -> tuple[Path, Path]:
        """Returns the paths of the node table and the edge table, which are written if they are missing."""
        nodes_path, edges_path = self.directory / "nodes.parquet", self.directory / "edges.parquet"
        if not edges_path.exists():
            self._write_tables(nodes_path, edges_path)
        return nodes_path, edges_path

    def get_table_arguments(self) -> list[object]:
        """Returns the command-line options that read this graph."""
        nodes_path, edges_path = self.ensure_tables()
        keep_options = [f"--keep={column}" for column in FILTER_COLUMNS]
        return ["--nodes", nodes_path, "--edges", edges_path, *keep_options]

    def ensure_model(self, model_name: str) -> Path:
        """Returns the directory of a model, which is trained for one epoch if it is missing."""
        model_directory = self.directory / f"{model_name}-model"
        if not model_directory.exists():
            call_in_subprocess(
                nodekin_api.train,
                **self._get_table_keywords(),
                model=model_name,
                dim=WIDTH,
                epochs=1,
                compare=False,
                output_directory=model_directory,
            )
        return model_directory

    def ensure_store(self, model_name: str) -> Path:
        """Returns the directory of a model's store, which is built if it is missing."""
        store_directory = self.directory / f"{model_name}-store"
        if not store_directory.exists():
            call_in_subprocess(
                nodekin_api.build_store,
                self.ensure_model(model_name),
                **self._get_table_keywords(),
                output_directory=store_directory,
            )
        return store_directory

    def load_graph(self) -> Graph:
        """Reads the tables with the schema of the GraphSAGE model."""
        schema = Model.open(self.ensure_model("sage")).manifest.schema
        return nodekin_api.load_graph(describe_tables(*self.ensure_tables()), schema)

    def sample_unseen_arrays(
        self, unseen_count: int, seed: int, neighbor_count: int = NEIGHBOR_COUNT
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features and the distinct neighbors of `unseen_count` unseen nodes, one row per node.

        They have the same distribution as those of the stored nodes.
        """
        rng = np.random.default_rng([seed, 1])
        template_nodes = rng.integers(0, self.node_count, unseen_count)
        candidates = self._sample_targets(np.repeat(template_nodes, 4 * neighbor_count), rng)
        neighbors = [
            list(dict.fromkeys(row))[:neighbor_count] for row in candidates.reshape(unseen_count, -1).tolist()
        ]
        return self._sample_features(template_nodes, rng), np.array(neighbors)

    def sample_unseen_nodes(
        self, unseen_count: int, seed: int, neighbor_count: int = NEIGHBOR_COUNT, id_prefix: str | None = None
    ) -> list[Node]:
        """Returns the result of `sample_unseen_arrays` as Nodes, which have ids only with `id_prefix`."""
        features, neighbors = self.sample_unseen_arrays(unseen_count, seed, neighbor_count)
        return [
            Node(id_prefix and f"{id_prefix}{index}", features=x, neighbors=list(map(str, node_neighbors)))
            for index, (x, node_neighbors) in enumerate(zip(features, neighbors.tolist()))
        ]

    def sample_edges(self, sample_count: int, seed: int) -> list[tuple[str, str]]:
        """Returns (source id, target id) pairs with the same distribution as the stored edges."""
        rng = np.random.default_rng([seed, 2])
        sources = rng.integers(0, self.node_count, sample_count)
        targets = self._sample_targets(sources, rng)
        return list(zip(map(str, sources.tolist()), map(str, targets.tolist())))

    def build_filter_columns(self) -> dict[str, np.ndarray]:
        """Returns two columns that are uniform in [0, 1).

        `draw` is independent of a node's embedding, and `community` is strongly correlated with it.
        """
        community = np.arange(self.node_count) % self._community_count / self._community_count
        return dict(zip(FILTER_COLUMNS, (np.random.default_rng(2).random(self.node_count), community)))

    @property
    def _community_count(self) -> int:
        """Node n is in community n % _community_count."""
        return max(1, self.node_count // COMMUNITY_SIZE)

    def _get_table_keywords(self) -> dict[str, object]:
        nodes_path, edges_path = self.ensure_tables()
        return {"nodes": nodes_path, "edges": edges_path, "keep": FILTER_COLUMNS}

    def _sample_targets(self, sources: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns an edge target for each source. With probability 0.7 it is in the source's community."""
        community_count = self._community_count
        ranks = _sample_ranks(self.node_count // community_count, len(sources), rng)
        local_targets = ranks * community_count + sources % community_count
        is_local = rng.random(len(sources)) < 0.7
        return np.where(is_local, local_targets, _sample_ranks(self.node_count, len(sources), rng))

    def _sample_features(self, nodes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        centers = np.random.default_rng(0).standard_normal((self._community_count, WIDTH), np.float32)
        noise = rng.standard_normal((len(nodes), WIDTH), np.float32)
        return 0.5 * centers[nodes % self._community_count] + noise

    def _write_tables(self, nodes_path: Path, edges_path: Path) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(1)
        ids = np.arange(self.node_count)
        x = pa.FixedSizeListArray.from_arrays(self._sample_features(ids, rng).ravel(), WIDTH)
        node_table = pa.table({"id": ids, "x": x, **self.build_filter_columns()})
        pq.write_table(node_table, nodes_path, row_group_size=65536)
        # The extra 20% replace the duplicates and self-loops that are removed.
        sources = rng.integers(0, self.node_count, int(self.edge_count * 1.2))
        targets = self._sample_targets(sources, rng)
        edge_keys = np.minimum(sources, targets) << 32 | np.maximum(sources, targets)
        edge_keys = rng.permutation(np.unique(edge_keys[sources != targets]))[: self.edge_count]
        pq.write_table(pa.table({"source": edge_keys >> 32, "target": edge_keys & 0xFFFFFFFF}), edges_path)


def _sample_ranks(rank_count: int, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Samples rank r in proportion to r ** -0.6, so that degrees follow a power law with exponent 2.7."""
    return (rank_count * rng.random(sample_count) ** 2.5).astype(np.int64)


def get_small_graph(work_directory: Path) -> SyntheticGraph:
    """Returns the graph with 20,000 nodes."""
    return SyntheticGraph(work_directory / "20k", 20_000, 250_000)


def get_medium_graph(work_directory: Path) -> SyntheticGraph:
    """Returns the graph with 200,000 nodes."""
    return SyntheticGraph(work_directory / "200k", 200_000, 2_500_000)


def get_large_graph(work_directory: Path) -> SyntheticGraph:
    """Returns the graph with 1 million nodes."""
    return SyntheticGraph(work_directory / "1m", 1_000_000, 12_000_000)


def describe_tables(nodes_path: Path, edges_path: Path) -> nodekin_api.Tables:
    """Returns the Tables of one node file and one edge file, with default options."""
    return nodekin_api.Tables(
        (nodekin_api.NodeTable(str(nodes_path)),), (nodekin_api.EdgeTable(str(edges_path)),)
    )


def serialize_recommend_requests(nodes: list[Node], batch_size: int) -> list[bytes]:
    """Returns a serialized Recommend request for each batch of `batch_size` nodes."""
    return [
        reads.build_recommend_call(nodes[start : start + batch_size]).requests[0].SerializeToString()
        for start in range(0, len(nodes), batch_size)
    ]


def copy_store(store_directory: Path, copy_directory: Path) -> Path:
    """Copies a store, and returns `copy_directory`. It hard-links checkpoint files, which are immutable."""

    def copy_file(source: str, destination: str) -> None:
        if Path(source).relative_to(store_directory).parts[0].startswith("checkpoint-"):
            os.link(source, destination)
        else:
            shutil.copy(source, destination)

    return shutil.copytree(store_directory, copy_directory, copy_function=copy_file)
