"""The text bound, which limits the number of queries that return a new node because of its text."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import torch

from nodekin_graph.adjacency import Links, build_request_adjacency
from nodekin_graph.embedder import GraphView
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.features.text_bound import BLOCK_ROWS, TextBound
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.text_bounds import fit_text_bounds
from nodekin_models.training.trainer import train
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.support.fixtures import write_csv

VOCABULARY = [f"word{index}" for index in range(150)]


def create_content_task(directory, seed, node_count=400):
    """Returns a link task whose network embeds a node as a random linear map of its features.

    The first `node_count` nodes are items with a title, and the others are users with a vector.
    """
    rng = np.random.default_rng(seed)
    items = [(index, " ".join(rng.choice(VOCABULARY, 4, replace=False))) for index in range(node_count)]
    users = [(index, rng.standard_normal(16).round(3).tolist()) for index in range(node_count)]
    purchases = [(index, index) for index in range(node_count)]
    tables = Tables(
        (
            NodeTable(write_csv(directory / "items.csv", "id,title", items), "item"),
            NodeTable(write_csv(directory / "users.csv", "id,profile", users), "user"),
        ),
        (EdgeTable(write_csv(directory / "purchases.csv", "user,item", purchases), "user", "item"),),
        kinds={"title": "text"},
    )
    recipe = parse_recipe({"dim": 32, "layers": 1, "epochs": 0, "spectral_rank": 0})
    task = train(load_graph(tables), recipe).task
    with torch.no_grad():
        for parameter in task.network.between[0].parameters():
            parameter.copy_(torch.from_numpy(rng.standard_normal(parameter.shape)))
        task.network.layers[0].start_as_blend(self_scale=1, neighbor_scale=0)
    return task


def measure_max_user_fractions(task, text_bounds):
    """Returns the maximum fraction of users whose top 10 contains one stored item, and one new item."""
    graph, embedder = task.job.graph, task.embedder
    graph_view = GraphView(graph.build_adjacency(), graph.ids.hashes)
    *tables, embeddings = embed_graph(embedder, graph, graph_view.adjacency, threads=1)
    item_embeddings, user_embeddings = np.split(embeddings, 2)
    scores = user_embeddings @ item_embeddings.T
    np.fill_diagonal(scores, -np.inf)  # a purchased item is not recommended
    thresholds = np.sort(scores)[:, -10]
    manifest = msgspec.structs.replace(task.bundle.manifest, text_bounds=text_bounds)
    layout, title, max_user_fraction = manifest.build_layout(task.bundle.assets), "", 0
    for _ in range(30):  # greedily appends the word that reaches the most users
        titles = [f"{title} {word}" for word in VOCABULARY if word not in title.split()]
        column = ColumnValues(0, "title", slice(None), pa.array(titles))
        x = layout.encode_features(np.zeros(len(titles), np.uint8), [column])
        no_edges = build_request_adjacency(Links.concatenate([]), len(titles))
        user_fractions = (
            embedder.embed_unseen(x, no_edges, tables, graph_view) @ user_embeddings.T > thresholds
        ).mean(axis=1)
        title, max_user_fraction = (
            titles[user_fractions.argmax()],
            max(max_user_fraction, user_fractions.max()),
        )
    return (scores >= thresholds[:, None]).mean(axis=0).max(), max_user_fraction


@pytest.mark.parametrize("seed", range(3))
def test_an_optimized_title_is_recommended_no_more_often_than_the_top_item(tmp_path, seed):
    task = create_content_task(tmp_path, seed)
    real_item_fraction, unbounded_fraction = measure_max_user_fractions(task, ())
    _, bounded_fraction = measure_max_user_fractions(task, fit_text_bounds(task))
    assert 0 < bounded_fraction <= real_item_fraction < unbounded_fraction


@pytest.mark.parametrize("node_count", [9, 10])
def test_no_bound_is_fitted_if_no_query_has_ten_hits(tmp_path, node_count):
    assert fit_text_bounds(create_content_task(tmp_path, 0, node_count)) == ()


@pytest.mark.parametrize(
    ("row", "is_new", "scale"),
    [
        ([0, 0, 0], True, 1),
        ([0, 1, 0], True, 1),  # the gain exceeds 1 for only one query
        ([1, 0, 0], True, 1 / 4),  # the rank gain is 2, although the mean gain is negative
        ([0, 0, 1], True, 1 / 16),  # the mean gain is 4 times its limit
        ([1, 0, 0], False, 1),
        ([4, 0, 0], False, 1 / 4),
        ([0, 0, 1], False, 1 / 4),
    ],
)
def test_a_row_above_a_limit_is_scaled_by_the_squared_ratio(row, is_new, scale):
    query_slopes = np.array([[4, 2, -9], [4, 0.5, -9], [0.5, 0.5, 0.5]], "<f2").tobytes()
    text_bound = TextBound(0, "title", (-1, -1.5, 0.5), query_slopes, 2, (0.125, 1), (0.25, 4))
    rows = np.tile(np.array(row, np.float32), (BLOCK_ROWS + 1, 1))
    text_bound.apply_bound(rows, lambda indices: np.full(len(indices), is_new))
    np.testing.assert_array_equal(rows, np.tile(row, (BLOCK_ROWS + 1, 1)) * scale)
