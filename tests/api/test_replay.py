"""The replay of an event log, and the other scenarios that run through a temporary store."""

import msgspec
import numpy as np
import pandas as pd
import pytest

from nodekin_api.temporary_store import open_serving
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.errors import InputError
from nodekin_graph.model.directory import Model
from nodekin_models.data.event_log import EventLog
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import GraphSplit, Split
from nodekin_models.data.subgraphs import extract_subgraph
from nodekin_models.evaluation import replay_baselines, runner
from nodekin_models.evaluation.link import compute_store_metrics
from nodekin_models.evaluation.replay import Replay
from nodekin_models.evaluation.result import EMBEDDING_METHOD, MODEL_METHOD, EvaluationResult
from nodekin_models.evaluation.windows import FIRST_INTERACTIONS, WITH_REPEATS, ReplayPlan
from nodekin_models.metrics.scoring import compute_model_metrics
from nodekin_tables.event_weights import load_event_weights
from nodekin_tables.loader import load_graph
from tests.support.event_logs import START, replace_edge_table
from tests.support.fixtures import assert_same, export_by_id

CUTOFF = START + 800


def generate_log(row_count=1500):
    """Returns an unsorted log with repeated pairs and events, in which users and items appear over time."""
    rng = np.random.default_rng(0)
    times = rng.integers(0, 1000, row_count)
    actions = rng.choice(["rated", "viewed"], row_count, p=[0.7, 0.3])
    log = pd.DataFrame(
        {
            "user": rng.integers(0, 40 + times // 20).astype(str),
            "item": rng.integers(0, 20 + times // 45).astype(str),
            "action": actions,
            "when": START + times,
            "stars": np.where(actions == "rated", rng.integers(1, 6, row_count), np.nan),
        }
    )
    return pd.concat([log, log[:20]], ignore_index=True)


@pytest.fixture
def shop(get_fixture):
    return get_fixture("shop")


@pytest.fixture
def serving_context():
    with open_serving() as serving_context:
        yield serving_context


@pytest.fixture
def load_log(shop, tmp_path):
    """Returns a function that loads a DataFrame as an EventLog, with the schema of the shop model."""

    def load_event_log(log, aggregate="sum", min_weight=3):
        log.to_csv(path := tmp_path / "log.csv", index=False)
        tables = replace_edge_table(shop.tables, path, aggregate=aggregate, min_weight=min_weight)
        graph = load_graph(tables, shop.model.manifest.schema)
        full_split = GraphSplit.from_target(graph, np.ones(graph.count, bool), "rated")
        return EventLog(full_split, load_event_weights(tables, graph))

    return load_event_log


def describe_graph(graph):
    """Returns the ids, features, edges and events of a graph as plain values."""
    edge_groups = (*graph.edges, *graph.to_excluded_graph().edges, graph.events)
    return (
        graph.ids.get_ids(np.arange(graph.count)),
        [table.to_pylist() for table in graph.columns],
        [[column.tolist() for column in group] for group in edge_groups],
    )


def run_all_methods(replay, model):
    return replay.run_model(model) | replay.run_baselines(replay.tune_baselines())


@pytest.mark.parametrize("aggregate", ["sum", "max", "last"])
def test_select_past_equals_the_graph_of_the_rows_before_the_cutoff(load_log, aggregate):
    log = generate_log()
    past_graph = load_log(log, aggregate).select_past(CUTOFF)
    earlier_graph = load_log(log[log.when < CUTOFF], aggregate).full_split.graph
    has_event = earlier_graph.get_linked_mask() | earlier_graph.to_excluded_graph().get_linked_mask()
    assert earlier_graph.excluded_edges
    assert not has_event.all()
    assert describe_graph(extract_subgraph(past_graph.graph, past_graph.visible)) == describe_graph(
        extract_subgraph(earlier_graph, has_event)
    )


def test_without_event_weights_a_sum_does_not_leak_later_events(load_log):
    past_graph = EventLog(load_log(generate_log()).full_split).select_past(CUTOFF)
    assert set(past_graph.graph.edges[past_graph.channel.relation].weights) == {3}


def test_the_events_of_a_window_change_no_prediction_of_that_window(load_log, shop, serving_context):
    log = generate_log().drop_duplicates(["user", "action", "when"])  # so that no two changed rows merge
    changed_log, is_late = log.copy(), log.when > CUTOFF
    changed_log.loc[is_late, "item"] = np.random.default_rng(1).integers(15, 60, is_late.sum()).astype(str)
    changed_log.loc[is_late, "stars"] += 50
    predictions, training_graphs = [], []
    for input_log in (log, changed_log.sample(frac=1, random_state=0)):
        plan = ReplayPlan(load_log(input_log, min_weight=None), 1, start_time=CUTOFF)
        assert plan.start_time == CUTOFF + 1
        replay, get_ids = Replay(plan, serving_context), plan.log.full_split.graph.ids.get_ids
        (window,) = plan.iterate_windows()
        query_ids = {scenario.name: get_ids(scenario.query_nodes) for scenario in window.scenarios}
        predictions.append(
            {
                (method, name, query_id): get_ids(nodes[nodes >= 0])
                for (method, name), hits in run_all_methods(replay, shop.model).items()
                for query_id, nodes in zip(query_ids[name], hits.top_nodes[0])
            }
        )
        training_graphs.append(describe_graph(replay.build_training_graph()))
    shared_keys = predictions[0].keys() & predictions[1].keys()
    assert len(shared_keys) > 500
    assert [key for key in shared_keys if predictions[0][key] != predictions[1][key]] == []
    assert training_graphs[0] == training_graphs[1]


def test_every_method_ranks_the_existing_items_that_are_not_excluded(load_log, shop, serving_context):
    log = generate_log()
    plan = ReplayPlan(load_log(log), 3)
    hits_by_key, get_ids = (
        run_all_methods(Replay(plan, serving_context), shop.model),
        plan.log.full_split.graph.ids.get_ids,
    )
    assert {MODEL_METHOD, EMBEDDING_METHOD, "trending", "recency EASE"} < {
        method for method, _ in hits_by_key
    }
    anonymous_count = 0
    for index, window in enumerate(plan.iterate_windows()):
        past_rows = log[log.when < window.additions.events.times[0]]
        for scenario in window.scenarios:
            assert set(get_ids(np.flatnonzero(scenario.candidate_mask))) == set(past_rows.item)
            for row, user in enumerate(get_ids(scenario.query_nodes)):
                user_items = set(past_rows.item[past_rows.user == user])
                allowed_items = set(past_rows.item) - (
                    user_items if scenario.name == FIRST_INTERACTIONS else set()
                )
                anonymous_count += not user_items
                ground_truth = scenario.ground_truth.select(scenario.ground_truth.destinations == row)
                assert set() < set(get_ids(ground_truth.neighbors)) <= allowed_items
                for hits in (hits for (_, name), hits in hits_by_key.items() if name == scenario.name):
                    nodes = hits.top_nodes[index][row]
                    assert len(set(get_ids(nodes[nodes >= 0])) & allowed_items) == min(10, len(allowed_items))
    assert anonymous_count


def test_a_store_that_received_the_windows_equals_one_built_from_the_log(load_log, shop, serving_context):
    plan = ReplayPlan(log := load_log(generate_log()), 3)
    with serving_context.open_store(shop.model, log.select_past(plan.start_time)) as store:
        for window in plan.iterate_windows():
            store.write(window.additions)
        embeddings = export_by_id(store.client)
    with serving_context.open_store(shop.model, log.select_past(np.inf)) as store:
        assert_same(embeddings, export_by_id(store.client))


def test_tuning_finds_a_planted_trend_and_planted_repeats(load_log, serving_context):
    """Each day, a user rates one fixed item, and a trending item that other users viewed the day before."""
    rows = [("0", f"old{item}", "rated", START - 1 - user, 5) for item in range(30) for user in range(50)]
    rows += [(str(user), f"old{item}", "rated", START - 1, 5) for item in range(30) for user in range(50, 90)]
    for day in range(40):
        rows += [(user, f"day{day + 1}", "viewed", START + 100 * day, None) for user in "012"]
        for user in range(100, 130):
            rows += [(str(user), item, "rated", START + 100 * day, 5) for item in (f"own{user}", f"day{day}")]
    log = pd.DataFrame(
        [*rows, ("0", "1", "viewed", START, None)], columns=["user", "item", "action", "when", "stars"]
    )
    replay = Replay(ReplayPlan(load_log(log), 12, start_time=START + 2700), serving_context)
    tuned_parameters = replay.tune_baselines(quick=True)
    recalls = {
        key: hits.compute_metrics().recall for key, hits in replay.run_baselines(tuned_parameters).items()
    }
    assert tuned_parameters["trending", FIRST_INTERACTIONS].half_life < np.inf
    assert recalls["trending", FIRST_INTERACTIONS] == 1
    assert recalls["own history", WITH_REPEATS] == 1 > recalls["trending", WITH_REPEATS]


def test_a_bounded_baseline_is_reported(load_log, serving_context, monkeypatch):
    monkeypatch.setattr(replay_baselines, "MAX_ITEM_COUNT", 15)
    replay = Replay(ReplayPlan(load_log(generate_log()), 1), serving_context)
    grids = replay_baselines.build_setting_grids()
    names = (FIRST_INTERACTIONS, WITH_REPEATS)
    replay.run_baselines(
        {(method, name): grids[method][0] for method in ("trending", "EASE") for name in names}
    )
    assert "most popular items" in replay.notes[0]


def test_a_log_with_one_time_cannot_be_replayed(load_log):
    with pytest.raises(InputError, match="1 distinct times"):
        ReplayPlan(load_log(generate_log().assign(when=START)), 12)


def test_a_model_of_earlier_events_is_replayed_without_retraining(load_log, shop, serving_context):
    log = generate_log()
    plan = ReplayPlan(load_log(log, min_weight=None), 1)
    manifest = msgspec.structs.replace(shop.model.manifest, latest_event_time=START + 500)
    model = Model(shop.model.directory, manifest)
    result = runner._run_replay(
        EvaluationResult(model.id, seed_count=3), model, Replay(plan, serving_context), serving_context, print
    )
    assert "trained on earlier events" in result.replay.protocol
    assert "too few for k=10" in result.notes[0]
    existing_items, old_items = (set(log.item[log.when < time]) for time in (plan.start_time, START + 501))
    pairs = log[(log.when >= plan.start_time) & (log.action == "rated") & log.item.isin(existing_items)]
    new_fraction = 1 - pairs.drop_duplicates(["user", "item"]).item.isin(old_items).mean()
    assert 0 < new_fraction == pytest.approx(result.scenarios[WITH_REPEATS][MODEL_METHOD]["new_wanted"].mean)


def test_a_split_by_nodes_keeps_no_event_of_a_held_out_edge(load_log):
    split = Split(load_log(generate_log()).full_split, np.random.default_rng(0))
    for graph in {id(scenario.split): scenario.split.graph for scenario in split.sample_scenarios()}.values():
        edge_keys = {(index, *pair) for index, edges in enumerate(graph.edges) for pair in zip(*edges[:2])}
        assert set(zip(graph.events.relations, graph.events.sources, graph.events.targets)) == edge_keys


def test_served_embedding_metrics_equal_those_of_an_exact_search(load_log, shop, serving_context):
    split = Split(load_log(generate_log()).full_split, np.random.default_rng(0))
    scenarios, model = split.sample_scenarios(), shop.model.without_node_vectors()
    embedder, graph = open_cpu_embedder(model), split.training.graph
    inputs = Inputs(graph, embedder.layout, split.training.visible)
    vectors = embedder.layout.get_known_vectors(graph.ids.hashes[: graph.count])
    served_metrics = compute_store_metrics(serving_context, model, scenarios)
    assert len(scenarios) == 8
    for name, expected in compute_model_metrics(embedder, inputs, scenarios, vectors).items():
        assert served_metrics[EMBEDDING_METHOD, name] == pytest.approx(expected, abs=2e-3)
