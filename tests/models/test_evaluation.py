"""Ranking metrics, data splits and baselines."""

import numpy as np
import pytest
import torch

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.features.layout import Assets, InputLayout, fit_encoders
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import GraphSplit, Scenario, Split
from nodekin_models.evaluation import baselines
from nodekin_models.metrics.ranking import compute_ranking_metrics
from nodekin_tables.loader import load_graph
from tests.support.fixtures import generate_plain_graph, write_plain_tables
from tests.support.synthetic_graphs import write_planted_shop


def load_full_split(tables):
    graph = load_graph(tables)
    return GraphSplit(graph, np.ones(graph.count, bool), graph.get_main_channel())


def to_pairs(destinations, neighbors):
    return set(zip(destinations.tolist(), neighbors.tolist()))


def get_edge_pairs(split):
    return to_pairs(*get_links(split.adjacency, np.arange(split.graph.count))[:2])


def get_ground_truth_pairs(scenario):
    ground_truth = scenario.ground_truth
    return to_pairs(scenario.query_nodes[ground_truth.destinations], ground_truth.neighbors)


def test_ranking_metrics_equal_manually_computed_values():
    context = Links.create_unweighted(np.array([0]), np.array([1]))
    ground_truth = Links.create_unweighted(np.array([0, 0]), np.array([3, 40]))
    scenario = Scenario(
        "", None, np.array([0]), True, context, ground_truth, np.ones(50, bool), np.arange(50) >= 20
    )
    metrics = compute_ranking_metrics(
        scenario, lambda _, candidates: lambda *_: -torch.from_numpy(candidates).float()[None]
    )
    # The query node and its neighbor are excluded, so the hits are 2 to 21. Only the second is relevant.
    assert metrics == pytest.approx((0.5, (1 / np.log2(3)) / (1 + 1 / np.log2(3)), 0.4, 0.1, 0.5))


@pytest.mark.parametrize("has_one_type", [False, True])
def test_ground_truth_is_absent_from_the_training_graph_and_the_scenario_graph(tmp_path, has_one_type):
    if has_one_type:
        full_split = load_full_split(write_plain_tables(tmp_path, *generate_plain_graph(300, 3000)))
    else:
        full_split = load_full_split(write_planted_shop(tmp_path))
    split = Split(full_split, np.random.default_rng(0))
    unseen_nodes = np.concatenate([split.query_nodes, split.new_items])
    scenarios, edge_pairs = split.sample_scenarios(), get_edge_pairs(full_split)
    assert len(scenarios) == 8
    assert not split.training.visible[unseen_nodes].any()
    assert not split.training.adjacency.lengths[unseen_nodes].any()
    for scenario in scenarios:
        ground_truth = get_ground_truth_pairs(scenario)
        assert ground_truth <= edge_pairs
        assert not ground_truth & (get_edge_pairs(scenario.split) | get_edge_pairs(split.training))
        # This compares query indices, because one node may be queried several times with different edges.
        assert not to_pairs(*scenario.ground_truth[:2]) & to_pairs(*scenario.context[:2])
        assert scenario.candidate_mask[scenario.ground_truth.neighbors].all()
    assert [set(np.bincount(scenario.context.destinations)) for scenario in scenarios[:3]] == [{1}, {3}, {10}]
    max_degrees = [scenario.split.adjacency.lengths[split.new_items].max() for scenario in scenarios[4:]]
    assert max_degrees == [0, 0, 3, 3]


@pytest.mark.parametrize("user_count", [400, 60], ids=["tall matrix", "wide matrix"])
def test_ease_equals_a_ridge_regression_for_each_item(tmp_path, user_count):
    split = load_full_split(write_planted_shop(tmp_path)).hide_nodes(np.arange(400 + user_count, 800))
    layout = InputLayout(fit_encoders(split.graph, split.visible), 0, Assets())
    interactions = baselines.Interactions(split, Inputs(split.graph, layout, split.visible))
    matrix = interactions.matrix.toarray().astype(float)
    context = Links.create_unweighted(np.zeros(3, int), interactions.items[:3])
    scenario = Scenario("", split, np.array([400]), True, context, context, split.visible)
    scores = next(baselines.fit_ease(interactions, [7.0]))(scenario, interactions.items)(0, 1)[0]
    for item in (5, 20, 77):
        other_columns = np.delete(matrix, item, axis=1)
        weights = np.linalg.solve(
            other_columns.T @ other_columns + 7 * np.eye(other_columns.shape[1]),
            other_columns.T @ matrix[:, item],
        )
        assert scores[item].item() == pytest.approx(weights[:3].sum(), abs=1e-4)
