"""Training and evaluation with a target relation, on a log in which a view precedes every purchase."""

import msgspec
import numpy as np
import pandas
import pytest

import nodekin_api as api
from nodekin_api.retraining import plan_retraining
from nodekin_api.table_arguments import resolve_tables
from nodekin_graph.errors import InputError
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import GraphSplit, Split
from nodekin_models.data.targets import select_target_events
from nodekin_models.evaluation.comparison import tune_baselines
from nodekin_models.evaluation.temporal import EventSplit
from nodekin_models.metrics.scoring import compute_model_metrics
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.trainer import train

GROUP_COUNT, GROUP_SIZE, USER_COUNT = 4, 60, 240


@pytest.fixture(scope="module")
def log():
    """Each user views 16 items of one group, and buys those among the group's first 15 a second later."""
    rng = np.random.default_rng(0)
    views = pandas.DataFrame(
        [
            (f"u{user}", f"i{rank * GROUP_COUNT + user % GROUP_COUNT}", 2 * rng.integers(10**6), rank)
            for user in range(USER_COUNT)
            for rank in rng.choice(GROUP_SIZE, 16, replace=False)
        ],
        columns=["user", "item", "time", "rank"],
    )
    purchases = views[views.pop("rank") < 15]
    return {"view": views, "buy": purchases.assign(time=purchases["time"] + 1)}


def load_log(log, **options):
    edges = {("user", name, "item"): table for name, table in log.items()}
    return resolve_tables(edges=edges, time="time").load_graph(**options)


def to_pairs(sources, targets):
    return set(zip(sources.tolist(), targets.tolist()))


def create_split(graph, target_relation):
    return Split(
        GraphSplit.from_target(graph, np.ones(graph.count, bool), target_relation), np.random.default_rng(0)
    )


def test_holding_out_a_purchase_also_removes_its_view_edge(log):
    graph = load_log(log)
    purchases = to_pairs(
        *graph.edges[[relation.name for relation in graph.schema.relations].index("buy")][:2]
    )
    split = create_split(graph, "buy")
    scenarios = {scenario.name: scenario for scenario in split.sample_scenarios()}
    for scenario in scenarios.values():
        ground_truth = scenario.ground_truth
        expected_pairs = to_pairs(scenario.query_nodes[ground_truth.destinations], ground_truth.neighbors)
        assert expected_pairs <= purchases
        assert not any(expected_pairs & to_pairs(*edges[:2]) for edges in scenario.split.graph.edges)
        assert not to_pairs(*ground_truth[:2]) & to_pairs(*scenario.context[:2])
    # A view that stayed in the graph would exclude its purchase from the ground truth.
    is_visible = split.training.visible
    visible_count = sum(is_visible[user] and is_visible[item] for user, item in purchases)
    assert len(scenarios["known user"].ground_truth.neighbors) == pytest.approx(0.1 * visible_count, rel=0.3)
    context = scenarios["unseen user, 3 edges"].context
    assert set(np.bincount([query for query, _ in to_pairs(*context[:2])])) == {3}
    assert len(context.slots) > len(to_pairs(*context[:2]))


def test_the_model_and_the_baselines_predict_purchases_from_views(log):
    split = create_split(graph := load_log(log), "buy")
    scenarios = [scenario for scenario in split.sample_scenarios() if scenario.name == "unseen user, 1 edge"]
    recalls = {}
    for target_relation in ("buy", "view"):
        recipe = parse_recipe({"target_relation": target_relation, "dim": 16, "epochs": 2})
        task = train(split.training.graph, recipe).task
        (metrics,) = compute_model_metrics(task.embedder, task.inputs, scenarios, task.vectors).values()
        recalls[target_relation] = metrics.recall
    # The top 20 can hold a group's 15 purchased items, but only a third of its 60 viewed items.
    assert recalls["buy"] > 0.8 > 0.6 > recalls["view"]
    baselines = tune_baselines(
        Inputs(graph, task.embedder.layout, split.training.visible), scenarios, quick=True
    )
    assert baselines["item-kNN", scenarios[0].name].metrics.recall > 0.8
    assert baselines["popularity", scenarios[0].name].metrics.recall < 0.5


def test_evaluation_and_retraining_inherit_the_target_relation(log, tmp_path):
    tables = {"edges": {("user", name, "item"): table for name, table in log.items()}}
    api.train(**tables, target_relation="buy", dim=8, epochs=0, output_directory=tmp_path / "model")
    result = api.evaluate(tmp_path / "model", **tables, seeds=1, new_graph=True)
    # The top 20 are a third of the 60 purchased items, but a twelfth of the 240 viewed items.
    assert result.scenarios["unseen user, 1 edge"]["popularity"]["recall"].mean > 0.2
    api.build_store(tmp_path / "model", **tables, output_directory=tmp_path / "store")
    with plan_retraining(tmp_path / "store", {}, from_scratch=False) as plan:
        assert (plan.recipe.target_relation, plan.is_warm_start) == ("buy", True)


def test_a_temporal_model_predicts_a_purchase_before_its_view(log):
    graph = load_log(log, temporal=True)
    targets = select_target_events(graph.schema, graph.events, "user:buy:item")
    expected = log["buy"].assign(time=log["buy"]["time"] - 1)
    actual = zip(graph.ids.get_ids(targets.sources), graph.ids.get_ids(targets.targets), targets.times)
    assert sorted(actual) == sorted(expected.itertuples(index=False, name=None))
    assert (np.diff(targets.times) >= 0).all()

    split = EventSplit(graph, 0, "buy")
    recipe = parse_recipe({"model": "tgat", "dim": 16, "target_relation": "buy", "batch_size": 50})
    scores = split.evaluate_model(split.train_model(recipe), with_static=False)
    assert {graph.schema.relations[index].name for index in split.test.relations} == {"buy"}
    assert list(scores["all nodes, random negatives"]) == ["model", "recent popularity"]
    assert scores["all nodes, random negatives"]["model"] > 0.7


def test_an_invalid_target_relation_is_rejected_by_name(log):
    with pytest.raises(InputError, match=r"like. matches 0 relations.*user:buy:item"):
        train(load_log(log), parse_recipe({"target_relation": "like"}))
    with pytest.raises(msgspec.ValidationError, match="the task `walk` predicts no relation"):
        parse_recipe({"target_relation": "buy", "task": "walk"})
