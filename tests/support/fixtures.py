"""Small graphs in real files, with models of random weights. Exporting is slow, so tests share the models."""

import csv
import dataclasses
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from nodekin_export import save_model
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_models.families.builder import create_model
from nodekin_models.network import Network
from nodekin_models.recipe import Recipe
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph

DATA = Path(os.environ.get("NODEKIN_DATA", Path(__file__).parents[3] / "shared" / "data"))
WIDTH = 6


def write_csv(path, header, rows):
    """Writes a CSV file with a comma-separated `header`, and returns its path as a string."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return str(path)


def write_plain_tables(directory, x, edges, **options):
    """Writes a graph of one node type with the vector column x. `x` maps ids to vectors."""
    directory.mkdir(parents=True, exist_ok=True)
    vectors = pa.array([np.asarray(vector, np.float32) for vector in x.values()], pa.list_(pa.float32()))
    pq.write_table(
        pa.table({"id": pa.array(list(x), pa.string()), "x": vectors}), directory / "nodes.parquet"
    )
    header = "source,target,weight" if options.get("weight") else "source,target"
    edge_file = write_csv(directory / "edges.csv", header, edges)
    return Tables((NodeTable(str(directory / "nodes.parquet")),), (EdgeTable(edge_file),), **options)


def generate_plain_graph(node_count=60, edge_count=150, seed=0):
    """Returns vectors and edges, with a hub (n0), a self-edge (n1) and an isolated node (the last)."""
    rng = np.random.default_rng(seed)
    x = {f"n{index}": rng.standard_normal(WIDTH, np.float32) for index in range(node_count)}
    pairs = {tuple(sorted(pair)) for pair in rng.integers(0, node_count - 1, (edge_count, 2)).tolist()}
    pairs |= {(0, index) for index in range(1, min(node_count - 1, 40))} | {(1, 1)}
    return x, [(f"n{source}", f"n{target}") for source, target in sorted(pairs)]


ITEM_COLUMNS = "id,title,brand,tags,price,added,shelf"


def generate_shop_rows(seed=0):
    """Returns items with every kind of column, users with an age, and three relations. The ids overlap."""
    rng = random.Random(seed)
    words = ["red", "blue", "small", "large", "cup", "hat", "pen", "box", "old", "new"]
    items = [
        (
            str(index),
            " ".join(rng.sample(words, 3)),
            rng.choice(["acme", "bolt", "NA", ""]),
            "|".join(rng.sample(["a", "b", "c", "d"], 2)),
            rng.choice(["", *range(1, 20)]),
            f"2024-0{rng.randint(1, 9)}-1{rng.randint(0, 9)}",
            rng.choice(["top", "low"]),
        )
        for index in range(40)
    ]
    users = [(str(index), rng.randint(18, 80)) for index in range(25)]

    def sample_pairs(pair_count, source_count, target_count):
        return sorted(
            {(str(rng.randrange(source_count)), str(rng.randrange(target_count))) for _ in range(pair_count)}
        )

    rated_rows = [(*pair, rng.randint(1, 5)) for pair in sample_pairs(160, 30, 40)]
    follows_rows = [pair for pair in sample_pairs(30, 30, 30) if pair[0] < pair[1]]
    return {
        "items": items,
        "users": users,
        "rated": rated_rows,
        "viewed": sample_pairs(60, 30, 40),
        "follows": follows_rows,
    }


def write_shop_tables(directory, rows):
    """Writes the result of `generate_shop_rows` as CSV files, and returns their description."""
    directory.mkdir(parents=True, exist_ok=True)
    headers = {"items": ITEM_COLUMNS, "users": "id,age", "rated": "user,item,stars", "viewed": "user,item"}
    files = {
        name: write_csv(directory / f"{name}.csv", headers.get(name, "a,b"), table_rows)
        for name, table_rows in rows.items()
    }
    return Tables(
        (NodeTable(files["items"], "item"), NodeTable(files["users"], "user")),
        (
            EdgeTable(files["rated"], "user", "item", "rated", weight="stars"),
            EdgeTable(files["viewed"], "user", "item", "viewed"),
            EdgeTable(files["follows"], "user", "user", "follows"),
        ),
        keep=("shelf",),
    )


def create_random_network(graph, **recipe):
    """Returns a network with random weights, its manifest, and assets with random known vectors."""
    torch.manual_seed(recipe.get("seed", 0))
    recipe = Recipe(**{"dim": 8, "heads": 2, **recipe})
    network, manifest, assets = create_model(graph, np.ones(graph.count, bool), recipe)
    with torch.no_grad():
        for parameter in network.parameters():  # including those that are initialized to zero
            parameter.normal_(0, 0.3)
        for name, buffer in network.named_buffers():
            if "summary" in name:
                buffer.normal_(0, 0.3)
    vectors = torch.randn(graph.count, manifest.architecture.spectral_rank).numpy()
    return (
        network.eval(),
        manifest,
        assets._replace(known=NodeVectors.from_arrays(graph.ids.hashes[: graph.count], vectors)),
    )


@dataclasses.dataclass
class ModelFixture:
    """A model with random weights, and the graph that its encoders were fitted on."""

    tables: Tables
    graph: Graph
    network: Network
    model: Model

    @classmethod
    def create(cls, directory, tables, **recipe):
        """Exports the model into `directory`, unless an earlier call has."""
        graph = load_graph(tables)
        network, manifest, assets = create_random_network(graph, **recipe)
        path = directory / "model"
        return cls(
            tables,
            graph,
            network,
            Model.open(path) if path.exists() else save_model(network, manifest, assets, path),
        )

    def load(self, tables):
        """Loads other tables with the model's schema."""
        return load_graph(tables, self.model.manifest.schema)


def index_by_id(graph, embeddings):
    """Returns the embeddings by (type name, id)."""
    node_ids = graph.ids.get_ids(np.arange(graph.count))
    return {
        (graph.schema.type_names[type_index], node_id): embedding
        for type_index, node_id, embedding in zip(graph.ids.types, node_ids, embeddings)
    }


def export_by_id(client):
    """Exports a server's embeddings, and returns them by (type name, id)."""
    return {
        (batch.type, node_id): embedding
        for batch in client.export()
        for node_id, embedding in zip(batch.ids, batch.embeddings)
    }


def assert_close(actual, expected):
    """Asserts that two arrays agree to the product's tolerance of 1e-4."""
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def assert_same(actual, expected):
    """Asserts that two dicts of embeddings have the same keys and close values."""
    assert sorted(actual) == sorted(expected)
    assert_close([actual[key] for key in expected], list(expected.values()))
