"""Tests which embeddings and memories of a temporal store are recomputed by a background refresh."""

import numpy as np
import pytest

from nodekin import Ref
from nodekin.writes import build_edges_call
from nodekin_graph.neighborhoods import temporal
from nodekin_graph.temporal.drift import AGE_TOLERANCE
from nodekin_graph.temporal.memory import Timeline
from nodekin_server.codec.changes import decode_change
from nodekin_server.store.maintenance import build_store, load_snapshot
from tests.support.fixtures import assert_close
from tests.support.polling import wait_until
from tests.temporal.conftest import PEOPLE, START, generate_random_events, write_event_tables

PAIR_COUNT = 1000


@pytest.fixture
def open_state(get_temporal_fixture, tmp_path):
    """A function that returns a state in which each pair of nodes has one event, at consecutive seconds."""

    def open_model_state(model, **options):
        fixture = get_temporal_fixture(model, **options)
        rows = [(f"a{index}", f"b{index}", START + index, 1) for index in range(PAIR_COUNT)]
        build_store(tmp_path / "store", fixture.model, fixture.load(write_event_tables(tmp_path, rows)))
        return load_snapshot(tmp_path / "store")

    return open_model_state


@pytest.fixture
def embedded_nodes(monkeypatch):
    """A list of the nodes that any timeline has embedded."""
    recorded_nodes, original_embed = [], Timeline.embed_nodes

    def record_nodes(self, table, nodes, times):
        recorded_nodes.extend(nodes.tolist())
        return original_embed(self, table, nodes, times)

    monkeypatch.setattr(Timeline, "embed_nodes", record_nodes)
    return recorded_nodes


def write_events(state, times, action="add_edges"):
    features = np.ones((len(times), 1)) if action == "add_edges" else None
    call = build_edges_call("AddEdges", [("p0", "p1")] * len(times), None, None, None, times, features)
    state.apply_change(decode_change(action, call.requests[0], state.graph.schema), state.position + 1)


def get_stale_mask(state):
    nodes = np.arange(state.graph.ids.count)
    expected = state.embedder.neighborhood.embed_stored(state.rows, state.family_state, nodes, None)
    return np.abs(state.embeddings[nodes] - expected).max(axis=1) > 1e-4


@pytest.mark.parametrize("model", ["tgn", "tgat"])
def test_an_event_embeds_few_nodes_until_an_exact_refresh(open_state, embedded_nodes, model):
    state = open_state(model)
    embedded_nodes.clear()
    write_events(state, [START + PAIR_COUNT])
    list(state.refresh_rows(is_exact=False))
    assert {"p0", "p1"} <= set(state.graph.ids.get_ids(np.array(embedded_nodes)))
    assert len(embedded_nodes) < 20
    assert state.is_approximate
    assert get_stale_mask(state).any()
    list(state.refresh_rows())
    assert not state.is_approximate
    assert not get_stale_mask(state).any()


@pytest.mark.parametrize("seconds_per_event", [0.001, 30])
def test_no_age_drifts_beyond_the_tolerance(open_state, embedded_nodes, seconds_per_event):
    state = open_state("tgat")
    time_unit, pairs = state.model.manifest.structure.temporal.unit, np.arange(PAIR_COUNT)
    node_ids = state.graph.ids.get_ids(np.arange(state.graph.ids.count))
    nodes = [node_ids.index(f"a{index}") for index in pairs]

    def compute_ages():
        elapsed_times, history = state.graph.history.latest - START - pairs, state.graph.history
        return np.column_stack([np.log1p(elapsed_times / time_unit), np.log(history.count - pairs)])

    embedded_ages, embedded_count = compute_ages(), 0
    for _ in range(60):
        embedded_nodes.clear()
        write_events(state, state.graph.history.latest + seconds_per_event * np.arange(1, 6))
        list(state.refresh_rows(is_exact=False))
        is_embedded = np.isin(nodes, embedded_nodes)
        embedded_ages[is_embedded] = compute_ages()[is_embedded]
        embedded_count += is_embedded.sum()
        assert (compute_ages() - embedded_ages).max() <= AGE_TOLERANCE + 1e-9
    assert embedded_count < 60 * PAIR_COUNT / 4


def is_refresh_idle(client):
    """`backlog` omits the step that is running, which `backlog_seconds` covers."""
    info = client.info()
    return info.backlog == 0 and info.backlog_seconds == 0


def test_a_new_window_embeds_the_nodes_with_events_in_the_previous_windows(open_state, embedded_nodes):
    state = open_state("snapshot")
    embedded_nodes.clear()
    write_events(state, [START + PAIR_COUNT + 1])
    list(state.refresh_rows(is_exact=False))
    assert len(embedded_nodes) < 40
    assert not get_stale_mask(state).any()


def test_removing_the_latest_event_recomputes_every_age(open_state):
    state = open_state("tgat")
    for action in ("add_edges", "remove_edges"):
        write_events(state, [START * 1000], action)
        list(state.refresh_rows(is_exact=False))
    assert not get_stale_mask(state).any()


def test_a_long_replay_is_deferred_and_spans_several_rounds(open_state, monkeypatch):
    monkeypatch.setattr(temporal, "REPLAY_ROUND_EVENTS", 400)
    state = open_state("tgn")
    write_events(state, [START + 99.5])
    pending_counts = [state.deferred_work]
    for _ in range(2):
        list(state.refresh_rows(is_exact=False))
        pending_counts.append(state.deferred_work)
    assert pending_counts == [900, 900 - 2 * temporal.REPLAY_STEP_EVENTS, 0]


def test_a_replay_completes_in_the_background_without_a_flush(
    get_temporal_fixture, serve, tmp_path, monkeypatch
):
    monkeypatch.setattr(temporal, "REPLAY_STEP_EVENTS", 20)
    monkeypatch.setattr(temporal, "REPLAY_ROUND_EVENTS", 40)
    (source, target, time, size), *later_events = generate_random_events()
    client = serve(get_temporal_fixture("tgn"), write_event_tables(tmp_path, later_events))
    client.add_edges([(source, target)], times=[time], features=[[size]])
    wait_until(lambda: is_refresh_idle(client))
    references = [Ref(node_id) for node_id in PEOPLE]
    assert_close(client.embed(references), serve(get_temporal_fixture("tgn")).embed(references))
