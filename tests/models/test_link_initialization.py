"""The initial scale, the shrinkage and the warm-start vectors of the task `link`."""

import numpy as np
import pytest

from nodekin_models.metrics.ranking import find_top_nodes
from nodekin_models.metrics.scoring import ModelScorer
from nodekin_models.recipe import Recipe
from nodekin_models.steps.link import InputMap
from nodekin_models.training.tasks.link.vectors import blend_svd_vectors
from nodekin_models.training.trainer import train
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.loader import load_graph
from tests.support.synthetic_graphs import write_csv


def load_purchases(directory, purchases):
    """Returns the graph of a boolean matrix [users, items]."""
    rows = [(f"u{user}", f"i{item}") for user, item in np.argwhere(purchases)]
    path = write_csv(directory / "purchases.csv", "user,item", rows)
    return load_graph(Tables((), (EdgeTable(path, "user", "item"),)))


def get_shrinkage(bundle):
    return next(
        module for module in bundle.network.modules() if isinstance(module, InputMap)
    ).shrinkage.item()


@pytest.mark.parametrize("epochs", [0, 1])
def test_hits_depend_on_the_query_when_items_have_high_degrees(tmp_path, epochs):
    is_same_group = np.arange(1200)[:, None] % 4 == np.arange(160) % 4
    uniform_samples = np.random.default_rng(0).random(is_same_group.shape)
    graph = load_purchases(tmp_path, uniform_samples < np.where(is_same_group, 0.6, 0.2))
    task = train(graph, Recipe(epochs=epochs, dim=32, batch_size=64)).task
    scenario = task._scenarios[-1]
    hits = find_top_nodes(scenario, ModelScorer(task.embedder, task.inputs, [scenario], task.vectors))
    groups = np.array([int(node_id[1:]) % 4 for node_id in graph.ids.get_ids(np.arange(graph.count))])
    assert np.mean(groups[hits] == groups[scenario.query_nodes, None]) > 0.5  # 0.25 if hits are constant


def test_a_noisy_graph_gets_a_high_shrinkage_that_a_warm_start_keeps(tmp_path):
    uniform_samples = np.random.default_rng(0).random((500, 300))
    graph = load_purchases(tmp_path, uniform_samples < np.linspace(0.2, 0, 300))
    parent = train(graph, Recipe(epochs=0)).bundle
    assert get_shrinkage(parent) == 16
    assert train(graph, Recipe(epochs=0), parent=parent).task._shrinkage == 16


def test_a_graph_with_more_groups_than_dimensions_gets_no_high_shrinkage(tmp_path):
    # The leading components are 3 broad groups, but only the 60 small ones predict a user's items.
    users, items = np.arange(1200)[:, None], np.arange(600)
    probabilities = np.where(users % 60 == items % 60, 0.8, np.where(users % 3 == items % 3, 0.15, 0))
    graph = load_purchases(tmp_path, np.random.default_rng(0).random(probabilities.shape) < probabilities)
    assert get_shrinkage(train(graph, Recipe(epochs=0, dim=16)).bundle) <= 4


def test_weights_without_a_shrinkage_load_with_the_default():
    input_map = InputMap(types=2, features=3, rank=4, outputs=4)
    input_map.shrinkage.fill_(16)
    input_map.load_state_dict(
        {name: value for name, value in input_map.state_dict().items() if name != "shrinkage"}
    )
    assert input_map.shrinkage.item() == 1


def test_blending_rotates_the_svd_vectors_to_the_learned_basis():
    rng = np.random.default_rng(0)
    current_vectors = rng.standard_normal((2000, 8)).astype(np.float32)
    svd_vectors = current_vectors @ np.linalg.qr(rng.standard_normal((8, 8)))[0].astype(np.float32)
    vectors = current_vectors.copy()
    vectors[0] = 0  # a new node
    vectors[1] *= 3  # a node whose edges have changed
    svd_vectors[2] = 0  # a node that has no edges left
    blend_svd_vectors(vectors, svd_vectors)
    current_vectors[1] *= 2
    np.testing.assert_allclose(vectors, current_vectors, atol=1e-4)
