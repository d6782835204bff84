"""After any late, repeated and removed events, checkpoints and restarts, a store equals a full build."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from nodekin import Node, Ref
from nodekin_api import LocalClient
from nodekin_graph.neighborhoods import temporal
from nodekin_graph.temporal import memory
from nodekin_server.store.maintenance import build_store
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.fixtures import assert_close, assert_same, export_by_id
from tests.temporal.conftest import PEOPLE, START, generate_random_events, write_event_tables

REFS = [Ref(node_id) for node_id in PEOPLE]
AGE = 33  # of a node that was deleted and created again
people, sizes = st.sampled_from(PEOPLE), st.integers(0, 8)
times = st.integers(-4, 44).map(lambda step: START + step / 2)


def get_indexed_embeddings(client):
    """Returns the embeddings that `recommend` searches, from their scores for the unit vectors."""
    unit_vectors = np.eye(client.info().dim)
    results = client.recommend(unit_vectors, k=len(PEOPLE), metric="dot")
    scores = [{hit.id: hit.score for hit in hits} for hits in results]
    return np.array([[scores_by_id[node_id] for scores_by_id in scores] for node_id in PEOPLE])


class TemporalStateMachine(RuleBasedStateMachine):
    """Applies each step to a store and to a dictionary of sizes by (source, target, time)."""

    def __init__(self, fixture, parent_directory):
        super().__init__()
        self.fixture = fixture
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self.stack = ExitStack()
        self.events, self.deletion_times = {}, {}

    def build_expected_store(self):
        rows = sorted(((*key, size) for key, size in self.events.items()), key=lambda row: row[2])
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        tables = write_event_tables(directory, rows, dict.fromkeys(self.deletion_times, AGE))
        build_store(directory / "store", self.fixture.model, self.fixture.load(tables))
        return directory / "store"

    @initialize(event_count=st.sampled_from([0, 60]))
    def create_store(self, event_count):
        self.events = {
            (*sorted((source, target)), time): size
            for source, target, time, size in generate_random_events(event_count)
        }
        self.store = self.build_expected_store()
        self.restart_server()

    @rule()
    def restart_server(self):
        self.stack.close()
        self.client = self.stack.enter_context(LocalClient(self.store))

    @rule()
    def take_checkpoint(self):
        self.client.checkpoint()

    @rule(rows=st.lists(st.tuples(people, people, times, sizes), min_size=1, max_size=8))
    def add_events(self, rows):
        previous_count = len(self.events)
        for source, target, time, size in rows:
            if time > max(self.deletion_times.get(node_id, -np.inf) for node_id in (source, target)):
                self.events[*sorted((source, target)), time] = size
        result = self.client.add_edges(
            [row[:2] for row in rows], times=[row[2] for row in rows], features=[row[3:] for row in rows]
        )
        assert result.edges_added == len(self.events) - previous_count

    @precondition(lambda self: self.events)
    @rule(data=st.data(), size=sizes)
    def repeat_event(self, data, size):
        source, target, time = data.draw(st.sampled_from(sorted(self.events)))
        self.add_events([(target, source, time, size)])

    @precondition(lambda self: self.events)
    @rule(data=st.data(), is_latest=st.booleans())
    def remove_event(self, data, is_latest):
        keys = sorted(self.events, key=lambda key: key[2])
        source, target, time = keys[-1] if is_latest else data.draw(st.sampled_from(keys))
        del self.events[source, target, time]
        self.client.remove_edges([(target, source)], times=[time])

    @rule(source_id=people, target_id=people)
    def remove_edge(self, source_id, target_id):
        self.events = {
            key: size for key, size in self.events.items() if list(key[:2]) != sorted((source_id, target_id))
        }
        self.client.remove_edges([(source_id, target_id)])

    @rule(node_id=people, time=times)
    def delete_and_create_node(self, node_id, time):
        self.events = {key: size for key, size in self.events.items() if node_id not in key[:2]}
        self.deletion_times[node_id] = max(time, self.deletion_times.get(node_id, time))
        assert self.client.delete([node_id], time=time).deleted == 1
        self.client.upsert([Node(node_id, features={"age": AGE})])

    @rule(time=times)
    def flush_and_compare(self, time):
        exported_embeddings = export_by_id(self.client)
        self.client.flush()
        with LocalClient(self.build_expected_store()) as expected:
            assert_same(exported_embeddings, export_by_id(expected))
            assert self.client.info().time == expected.info().time
            assert_close(get_indexed_embeddings(self.client), expected.embed(REFS))
            for query_time in (time, None):
                assert_close(self.client.embed(REFS, time=query_time), expected.embed(REFS, time=query_time))

    def teardown(self):
        with self.stack:
            if hasattr(self, "client"):
                self.flush_and_compare(START + 10)


@pytest.mark.parametrize(("model", "example_count"), [("tgn", 8), ("tgat", 2), ("snapshot", 2)])
def test_a_temporal_store_equals_a_full_build(
    get_temporal_fixture, tmp_path, monkeypatch, model, example_count
):
    run_checkpoints_in_process(monkeypatch)
    monkeypatch.setattr(memory, "MAX_SYNCHRONOUS_EVENTS", 4)
    monkeypatch.setattr(temporal, "REPLAY_STEP_EVENTS", 3)
    fixture = get_temporal_fixture(model)
    run_state_machine_as_test(
        lambda: TemporalStateMachine(fixture, tmp_path),
        settings=settings(max_examples=example_count, stateful_step_count=20),
    )
