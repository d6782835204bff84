"""Temporary models and stores, through which evaluations and reports run the serving code."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nodekin import Client, Node, Ref
from nodekin_api.edge_batches import split_into_batches, to_add_edges_arguments
from nodekin_api.local_client import LocalClient
from nodekin_graph.adjacency import build_request_adjacency, get_links
from nodekin_graph.arrays import IndexArray, split_range
from nodekin_graph.graph import Graph
from nodekin_graph.ids import pack_ids
from nodekin_graph.model.directory import Model
from nodekin_models.data.splits import GraphSplit, Scenario
from nodekin_models.data.subgraphs import extract_subgraph
from nodekin_models.families.builder import ModelBundle
from nodekin_server.store.maintenance import build_store

TIMEOUT_SECONDS = 24 * 3600.0  # a flush of a large store is slow, and it blocks no other caller
NODES_PER_UPSERT = 500


@contextmanager
def open_temporary_store(model: Model, graph: Graph) -> Iterator[Client]:
    """Builds a store of `graph` in a temporary directory, and yields a client of it on the CPU."""
    with tempfile.TemporaryDirectory(prefix="nodekin-store-") as directory:
        build_store(store_directory := Path(directory, "store"), model, graph)
        with LocalClient(store_directory, device="cpu", timeout=TIMEOUT_SECONDS) as client:
            yield client


def to_refs(graph: Graph, nodes: IndexArray) -> list[Ref]:
    """Returns a reference to each of `nodes`."""
    type_names = graph.schema.type_names
    return [
        Ref(node_id, type_names[type_index])
        for node_id, type_index in zip(graph.ids.get_ids(nodes), graph.ids.types[nodes].tolist())
    ]


def get_features(graph: Graph, node: int) -> dict[str, Any]:
    """Returns the column values of `node` that are not missing."""
    type_index = graph.ids.types[node]
    rows = graph.columns[type_index].slice(node - graph.bounds[type_index], 1).to_pylist()
    return {name: value for row in rows for name, value in row.items() if value is not None}


@contextmanager
def open_serving() -> Iterator[LocalServing]:
    """Yields the `Serving` of one evaluation, and then removes its model."""
    with tempfile.TemporaryDirectory(prefix="nodekin-model-") as directory:
        yield LocalServing(Path(directory, "model"))


class LocalServing:
    """Implements `nodekin_models.evaluation.serving.Serving` with LocalClient."""

    def __init__(self, model_directory: Path) -> None:
        self._model_directory = model_directory

    def save_model(self, bundle: ModelBundle) -> Model:
        from nodekin_export import save_model  # importing the exporter takes seconds

        shutil.rmtree(self._model_directory, ignore_errors=True)
        return save_model(*bundle, self._model_directory)

    @contextmanager
    def open_store(self, model: Model, split: GraphSplit) -> Iterator[LocalStore]:
        with open_temporary_store(model, extract_subgraph(split.graph, split.visible)) as client:
            yield LocalStore(client, split)


class LocalStore:
    """Implements `nodekin_models.evaluation.serving.Store` for a client of a store of `split`."""

    def __init__(self, client: Client, split: GraphSplit) -> None:
        self.client = client
        self._graph = split.graph
        self._channel = split.channel
        self._is_stored = split.visible.copy()

    def recommend(
        self, scenario: Scenario, k: int, rerank: bool, exclude_neighbors: bool = True
    ) -> IndexArray:
        graph, item_type = self._graph, self._channel.neighbor
        candidate_ids = None
        if (self._is_stored & ~scenario.candidate_mask)[
            slice(*graph.bounds[item_type : item_type + 2])
        ].any():
            candidate_ids = graph.ids.get_ids(np.flatnonzero(scenario.candidate_mask))
        hit_lists = self.client.recommend(
            self._build_unseen_queries(scenario) if scenario.are_unseen else self._build_queries(scenario),
            graph.schema.type_names[item_type],
            k,
            among=candidate_ids,
            rerank=rerank,
            exclude_neighbors=exclude_neighbors,
        )
        hit_ids = [hit.id for hits in hit_lists for hit in hits]
        top_nodes = np.full((len(hit_lists), k), -1)
        is_hit = np.arange(k) < np.array([len(hits) for hits in hit_lists])[:, None]
        top_nodes[is_hit] = graph.ids.find_ids(pack_ids(hit_ids), np.full(len(hit_ids), item_type, np.uint8))
        return top_nodes

    def write(self, additions: Graph) -> None:
        is_linked = additions.get_linked_mask() | additions.to_excluded_graph().get_linked_mask()
        new_nodes = np.flatnonzero(is_linked & ~self._is_stored)
        nodes = [
            Node(ref.id, type=ref.type, features=features)
            for node, ref in zip(new_nodes.tolist(), to_refs(additions, new_nodes))
            if (features := get_features(additions, node))  # the edges create the other nodes
        ]
        for start, stop in split_range(0, len(nodes), NODES_PER_UPSERT):
            self.client.upsert(nodes[start:stop])
        for batch in split_into_batches(additions, increment=False):
            self.client.add_edges(**to_add_edges_arguments(additions, batch))
        self.client.flush()
        self._is_stored |= is_linked

    def _build_queries(self, scenario: Scenario) -> list[Node | Ref]:
        """Returns a reference to each query node that is stored, and an anonymous Node for the others."""
        refs = to_refs(self._graph, scenario.query_nodes)
        return [
            ref if is_stored else Node(type=ref.type)
            for ref, is_stored in zip(refs, self._is_stored[scenario.query_nodes])
        ]

    def _build_unseen_queries(self, scenario: Scenario) -> list[Node | Ref]:
        """Returns nodes without ids, which have the query nodes' features and the context as neighbors."""
        graph, schema, query_type = self._graph, self._graph.schema, self._channel.destination
        query_count = len(scenario.query_nodes)
        links = get_links(build_request_adjacency(scenario.context, query_count), np.arange(query_count))
        neighbors, weights = to_refs(graph, links.neighbors), links.weights.tolist()
        relation_indexes = schema.channel_relations[schema.channel_by_slot[query_type, links.slots]]
        relations = [schema.relations[index].name for index in relation_indexes.tolist()]
        features = {node: get_features(graph, node) for node in np.unique(scenario.query_nodes).tolist()}
        offsets = np.searchsorted(links.destinations, np.arange(query_count + 1)).tolist()
        return [
            Node(
                type=schema.type_names[query_type],
                features=features[node],
                neighbors=neighbors[start:stop],
                relations=relations[start:stop],
                weights=weights[start:stop] if schema.weighted else None,
            )
            for node, start, stop in zip(scenario.query_nodes.tolist(), offsets, offsets[1:])
        ]
