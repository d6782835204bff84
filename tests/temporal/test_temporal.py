"""Temporal models: serving at any time, writing events, training and evaluation."""

import datetime
import random
from dataclasses import replace

import numpy as np
import pytest

from nodekin import Client, FailedPreconditionError, InvalidArgumentError, Node, Ref
from nodekin_graph.errors import InputError
from nodekin_graph.temporal.history import History
from nodekin_graph.temporal.memory import Timeline
from nodekin_models.evaluation.temporal import EventSplit
from nodekin_models.metrics.events import compute_average_precision
from nodekin_models.recipe import TEMPORAL_MODELS, parse_recipe
from nodekin_models.training.tasks.base import TrainingJob
from nodekin_models.training.tasks.temporal_link import EventTask
from nodekin_models.training.trainer import CPU
from nodekin_server.store.maintenance import build_store, load_snapshot
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.loader import load_graph
from tests.conftest import serve_and_connect
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.cli_runner import run_cli_checked, run_cli_server
from tests.support.fixtures import assert_close, assert_same, export_by_id, write_csv
from tests.support.temporal_reference import compute_reference_embeddings
from tests.temporal.conftest import PEOPLE, START, generate_random_events, write_event_tables

EVENTS = generate_random_events()
REFS = [Ref(node_id) for node_id in PEOPLE]
for_each_model = pytest.mark.parametrize("model", TEMPORAL_MODELS)


def add_events(client, events):
    return client.add_edges(
        [event[:2] for event in events],
        times=[event[2] for event in events],
        features=[event[3:] for event in events],
    )


@for_each_model
def test_embeddings_at_any_time_equal_the_reference(get_temporal_fixture, serve, model):
    fixture = get_temporal_fixture(model)
    latest_time = EVENTS[-1][2]
    client = serve(fixture)
    for time in (START, START + 7, START + 7.25, latest_time, None, latest_time + 1, latest_time + 1e6):
        expected = compute_reference_embeddings(
            fixture, fixture.graph, np.nextafter(latest_time, np.inf) if time is None else time
        )
        assert_same(dict(zip(PEOPLE, client.embed(REFS, time=time))), expected)
    assert_same(
        export_by_id(client),
        {("node", node_id): embedding for node_id, embedding in zip(PEOPLE, client.embed(REFS))},
    )
    assert client.info().time == latest_time


@for_each_model
def test_a_device_returns_the_same_embeddings_as_the_cpu(
    get_temporal_fixture, serve, tmp_path, model, device
):
    tables, queries = write_event_tables(tmp_path, EVENTS[:60]), [*REFS, Node(neighbors=["p0", "p2"])]
    device_client, cpu_client = (
        serve(get_temporal_fixture(model), tables, device=device),
        serve(get_temporal_fixture(model)),
    )
    add_events(device_client, EVENTS[60:])
    for time in (START + 7, None):
        assert_close(device_client.embed(queries, time=time), cpu_client.embed(queries, time=time))
    device_client.flush()
    assert_same(export_by_id(device_client), export_by_id(cpu_client))


@for_each_model
def test_a_query_depends_only_on_events_strictly_before_its_time(
    get_temporal_fixture, serve, tmp_path, model
):
    first_event, second_event = ("p0", "p1", 5, 1), ("p0", "p2", 10, 1)
    two_event_client, one_event_client = (
        serve(get_temporal_fixture(model), write_event_tables(tmp_path, events))
        for events in ([first_event, second_event], [first_event])
    )
    queries = [*REFS, Node(neighbors=["p0", "p2"])]
    np.testing.assert_array_equal(
        two_event_client.embed(queries, time=10), one_event_client.embed(queries, time=10)
    )
    assert not np.allclose(
        two_event_client.embed(REFS[:1], time=10.5), one_event_client.embed(REFS[:1], time=10.5)
    )


def test_rounding_at_a_window_boundary_includes_no_later_event(get_temporal_fixture, serve, tmp_path):
    client = serve(
        get_temporal_fixture("snapshot", window=0.1), write_event_tables(tmp_path, [("p0", "p1", 1.55, 1)])
    )
    previous_embeddings = client.embed(REFS, time=1.7)  # 17 * 0.1 is above 1.7
    add_events(client, [("p0", "p2", 1.7, 1)])
    np.testing.assert_array_equal(client.embed(REFS, time=1.7), previous_embeddings)


def test_an_event_feature_column_is_never_inferred_as_an_endpoint(tmp_path):
    edges = (EdgeTable(write_csv(tmp_path / "e.csv", "from,size,to,when", [("a", 4, "b", 1)])),)
    graph = load_graph(Tables(edges=edges, time="when", event_features=("size",)), temporal=True)
    assert sorted(graph.ids.get_ids(np.arange(graph.count))) == ["a", "b"]


def test_embeddings_have_one_second_resolution_at_unix_timestamps(get_temporal_fixture, serve):
    client, latest_event = serve(get_temporal_fixture("tgat")), EVENTS[-1]
    assert not np.allclose(
        *(client.embed([Ref(latest_event[0])], time=latest_event[2] + seconds) for seconds in (1, 2)),
        atol=1e-4,
    )


@for_each_model
@pytest.mark.parametrize("seed", range(3))
def test_results_are_independent_of_batching_duplicates_reads_and_restarts(
    get_temporal_fixture, serve, tmp_path, monkeypatch, model, seed
):
    run_checkpoints_in_process(monkeypatch)
    fixture = get_temporal_fixture(model)
    rng = random.Random(seed)
    events = sorted(rng.sample(EVENTS, len(EVENTS)), key=lambda event: event[2])  # shuffles equal times
    sent_count = rng.choice([0, 30])
    build_store(
        tmp_path / "store", fixture.model, fixture.load(write_event_tables(tmp_path, events[:sent_count]))
    )
    for stop in (70, len(events)):
        with serve_and_connect(tmp_path / "store") as client:
            while sent_count < stop:
                new_events = events[sent_count : sent_count + rng.choice([1, 2, 9, 25])]
                duplicates = [
                    (target, source, *values)
                    for source, target, *values in rng.sample(events[: sent_count + 1], min(sent_count, 3))
                ]
                batch = rng.sample(new_events + duplicates, len(new_events) + len(duplicates))
                assert add_events(client, batch).edges_added == len(new_events)
                sent_count += len(new_events)
                rng.choice([client.flush, client.checkpoint, lambda: client.embed(REFS, time=START + 1e4)])()
            client.upsert([Node("p3", features={"age": stop})])
            client.flush()
            embeddings, hits = client.embed(REFS), client.recommend([Node()], k=12)[0]
    rebuilt_client = serve(fixture, write_event_tables(tmp_path, EVENTS, {"p3": stop}))
    assert_close(embeddings, rebuilt_client.embed(REFS))
    assert_close(
        [hit.score for hit in hits], [hit.score for hit in rebuilt_client.recommend([Node()], k=12)[0]]
    )


@for_each_model
def test_the_neighbors_of_an_unseen_node_are_events_just_before_the_query(get_temporal_fixture, serve, model):
    client, time = serve(get_temporal_fixture(model, features=())), EVENTS[-1][2] + 0.25
    node = Node("new", features={"age": 50}, neighbors=["p1"])
    unseen_embeddings = client.embed([node], time=time)
    stored_embeddings = client.upsert([replace(node, times=time)])
    if model != "tgn":  # in a TGN, the upsert has also changed the neighbor's memory
        assert_close(unseen_embeddings, stored_embeddings)
    assert_close(client.embed([Ref("new")]), stored_embeddings)
    assert "new" in [hit.id for hit in client.recommend(stored_embeddings, k=20)[0]]


def test_an_invalid_temporal_request_is_rejected_and_stores_nothing(get_temporal_fixture, serve):
    client = serve(get_temporal_fixture("tgn"))
    latest_time = EVENTS[-1][2]
    previous_embeddings = client.embed(REFS)
    for call, message in (
        (lambda: client.add_edges([("p0", "p1")], times=[np.nan]), "must be a number"),
        (lambda: client.add_edges([("p0", "p1")], times="soon"), "soon"),
        (lambda: client.add_edges([("p0", "p1")], times=latest_time, features=[[1, 2]]), "'size'"),
        (lambda: client.add_edges([("p0", "p1")], times=latest_time + 1), "needs its 'size'"),
        (lambda: client.upsert([Node("new", neighbors=["p1"], times=latest_time + 1)]), "needs its 'size'"),
        (lambda: client.recommend(REFS, time=latest_time), "cannot recommend"),
        (lambda: client.embed([Node(neighbors=[Node()])]), "no subgraph"),
    ):
        with pytest.raises((InvalidArgumentError, FailedPreconditionError), match=message):
            call()
    assert client.info().position == 0
    np.testing.assert_array_equal(client.embed(REFS), previous_embeddings)


def test_a_state_rejects_a_search_at_or_before_its_latest_event(get_temporal_fixture, tmp_path):
    fixture = get_temporal_fixture("tgn")
    latest = EVENTS[-1][2]
    build_store(tmp_path / "temporal-store", fixture.model, fixture.graph)
    state = load_snapshot(tmp_path / "temporal-store")
    state.validate_search_time(np.nextafter(latest, np.inf))
    with pytest.raises(InputError, match=f"cannot recommend for `time` {latest:.17g}"):
        state.validate_search_time(latest)


def test_a_static_model_rejects_times(get_fixture, serve):
    client = serve(get_fixture("plain"))
    for call in (lambda: client.embed([Node()], time=1), lambda: client.add_edges([("a", "b")], times=1)):
        with pytest.raises(InvalidArgumentError, match="takes no times"):
            call()


def test_a_date_is_parsed_identically_in_a_table_and_in_a_request(get_temporal_fixture, serve, tmp_path):
    client = serve(
        get_temporal_fixture("tgat"),
        write_event_tables(tmp_path, [("p0", "p1", "2024-03-01T12:00:00.25+01:00", 0)]),
    )
    timestamp = datetime.datetime(2024, 3, 1, 11, 0, 0, 250_000)
    for time in (
        timestamp,
        "2024-03-01T11:00:00.25Z",
        np.datetime64(timestamp),
        1709290800.25,
        "1709290800.25",
    ):
        assert client.add_edges([("p0", "p1")], times=[time], features=[[0]]).edges_added == 0


def test_memory_survives_a_kill_and_the_cli_accepts_times(get_temporal_fixture, serve, tmp_path):
    fixture = get_temporal_fixture("tgn")
    middle_index = len(EVENTS) // 2
    build_store(tmp_path / "store", fixture.model, fixture.load(write_event_tables(tmp_path, EVENTS[:20])))
    with run_cli_server("store", tmp_path) as (address, process), Client(address) as client:
        add_events(client, EVENTS[:middle_index])
        process.kill()
    write_event_tables(tmp_path, EVENTS)
    with serve_and_connect(tmp_path / "store") as client:
        run_cli_checked(f"ingest --edges events.csv --address {client.address}", tmp_path)
        output = run_cli_checked(f"embed p1 --time {START + 9} --address {client.address}", tmp_path)
        assert_close(client.embed(REFS), serve(fixture).embed(REFS))
        assert_close(
            np.array(output.strip("[]\n").split(","), float), client.embed(REFS[1:2], time=START + 9)[0]
        )


@for_each_model
def test_training_embeddings_equal_serving_and_ignore_later_events(get_temporal_fixture, model):
    graph = get_temporal_fixture(model).graph
    task = EventTask(
        TrainingJob(graph, np.ones(graph.count, bool), parse_recipe({"model": model, "dim": 8}), CPU, None)
    )
    timeline, table = task.replay_events(graph.events)
    events = graph.events.select(slice(60, 80))
    earlier_history = History.from_events(
        graph.schema, graph.events.select(graph.events.times < events.times[0]), graph.ids.hashes
    )
    embeddings = task._embed_nodes(timeline, events.sources, events.times).detach()
    assert_close(embeddings, timeline.embed_nodes(table, events.sources, events.times))
    assert_close(
        embeddings[0],
        Timeline(task.bundle.manifest, task.embedder.backend, earlier_history).embed_nodes(
            table, events.sources, events.times
        )[0],
    )


def test_average_precision_does_not_order_tied_scores():
    assert compute_average_precision(np.array([3, 1]), np.array([2, 0])) == pytest.approx((1 + 2 / 3) / 2)
    assert compute_average_precision(np.array([1, 0]), np.array([0, 0])) == pytest.approx((1 + 1 / 2) / 2)


@pytest.mark.parametrize(
    "settings", [{"model": "tgn"}, {"model": "tgat"}, {"model": "snapshot", "join": "attention"}]
)
def test_a_temporal_model_learns_which_pairs_are_currently_active(tmp_path, settings):
    """Pairs interact in bursts, so the static graph predicts few events."""
    rng, rows = np.random.default_rng(0), []
    for start in range(0, 8000, 20):
        pair = rng.choice(60, 2, replace=False)
        rows += [(*rng.permutation(pair), start + delay) for delay in rng.uniform(0, 60, 12)]
    tables = Tables(edges=(EdgeTable(write_csv(tmp_path / "e.csv", "from,to,when", rows)),), time="when")
    split = EventSplit(load_graph(tables, temporal=True), 0)
    training_outcome = split.train_model(
        parse_recipe(
            settings | {"dim": 32, "epochs": 3, "batch_size": 50, "window": 10, "learning_rate": 0.005}
        )
    )
    scores = split.evaluate_model(training_outcome, with_static=False)
    historical_scores = scores["all nodes, historical negatives"]
    assert historical_scores["model"] > 0.85 > historical_scores["EdgeBank"]
    assert scores["unseen nodes, random negatives"]["model"] > 0.85


def test_edge_bank_reproduces_its_published_score(data):
    tables = Tables(edges=(EdgeTable(str(data / "collegemsg/CollegeMsg.txt")),), time="3")
    split = EventSplit(load_graph(tables, temporal=True), 0)
    negatives = np.random.default_rng(0).choice(np.unique(split.events.targets), len(split.test.times))
    assert compute_average_precision(
        *split._compute_edge_bank_scores(split.test, [split.test.targets, negatives], True)
    ) == pytest.approx(0.762, abs=0.01)


def test_tables_without_times_are_rejected(tmp_path):
    with pytest.raises(InputError, match="--time COLUMN"):
        load_graph(Tables(edges=(EdgeTable(write_csv(tmp_path / "e.csv", "a,b", [(1, 2)])),)), temporal=True)
