"""After any writes, checkpoints, rollouts and restarts, under reads, the store equals a full build."""

import shutil
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from nodekin import Node, Ref
from nodekin_server.mutable_graph import columns
from nodekin_server.store.generations import read_current_graph, read_with_retry
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect
from tests.support.fixtures import assert_same, export_by_id
from tests.support.reference_store import (
    ENDS,
    TIMED_RELATIONS,
    ReferenceStore,
    TimedReferenceStore,
    embed_stored_nodes,
    list_events,
)

node_ids = st.sampled_from(["0", "1", "2", "3", "007", "7", "new", "é"])
relations, weights = st.sampled_from(list(ENDS)), st.sampled_from([0.0, 1.0, 2.5])
timed_relations, times = st.sampled_from(TIMED_RELATIONS), st.integers(5, 14)
item_features = st.fixed_dictionaries(
    {},
    optional={
        "price": st.none() | st.integers(0, 20),
        "tags": st.sampled_from([None, "a", "b|z"]),
        "title": st.sampled_from(["red cup", "unheard words"]),
        "shelf": st.sampled_from([None, "top", "low"]),
    },
)


class StoreStateMachine(RuleBasedStateMachine):
    """Applies each step to a server and to a `ReferenceStore`, while another thread reads."""

    def __init__(self, fixtures, models_directory, log_url):
        super().__init__()
        self.log_url = log_url
        self.fixtures = fixtures
        self.models_directory = models_directory
        self.directory = Path(tempfile.mkdtemp(dir=models_directory))
        self.stack = ExitStack()
        self.model_index = 0
        self.previous_model_index = None
        self.read_errors = []

    @initialize(is_empty=st.booleans())
    def create_store(self, is_empty):
        fixture = self.fixtures[0]
        build_store(self.directory / "store", fixture.model, fixture.load(self.create_reference(is_empty)))
        self.restart_server()

    def create_reference(self, is_empty):
        """Sets `reference`, and returns its tables."""
        self.reference = ReferenceStore(is_empty)
        return self.reference.write_tables(self.directory)

    @rule()
    def restart_server(self):
        self.stack.close()
        self.client = self.stack.enter_context(
            serve_and_connect(self.directory / "store", models=self.models_directory, log_url=self.log_url)
        )
        stop_event = threading.Event()
        read_thread = threading.Thread(target=self.read_until_stopped, args=[stop_event])
        read_thread.start()
        self.stack.callback(read_thread.join)
        self.stack.callback(stop_event.set)

    def read_until_stopped(self, stop_event):
        queries = [Ref("1", "user"), Node(type="user", neighbors=["1", "new"], relations="viewed")]
        try:
            while not stop_event.wait(0.002):
                results = self.client.recommend(
                    queries, "item", where={"shelf": "top"}, columns=["shelf"], skip_unknown=True
                )
                assert all(
                    hit.columns == {"shelf": "top"} and np.isfinite(hit.score)
                    for hits in results
                    for hit in hits
                )
        except Exception as error:
            self.read_errors.append(error)

    @rule(
        items=st.lists(
            st.tuples(node_ids, item_features, st.lists(st.tuples(node_ids, weights), max_size=3)), max_size=3
        )
    )
    def upsert_items(self, items):
        previous_count = len(self.reference.nodes)
        nodes = []
        for node_id, features, ratings in items:
            self.reference.upsert_node("item", node_id, features)
            for user, weight in ratings:
                self.reference.add_edge("rated", user, node_id, weight)
            users, edge_weights = [user for user, _ in ratings], [weight for _, weight in ratings]
            nodes.append(
                Node(
                    node_id,
                    type="item",
                    features=features,
                    neighbors=users,
                    weights=edge_weights,
                    relations="rated",
                )
            )
        assert self.client.upsert(nodes).created == len(self.reference.nodes) - previous_count

    @rule(node_id=node_ids, age=st.integers(1, 99), friend=node_ids)
    def upsert_with_an_inline_neighbor(self, node_id, age, friend):
        self.reference.add_edge("follows", node_id, friend)
        self.reference.upsert_node("user", friend, {"age": age})
        self.client.upsert(
            [Node(node_id, type="user", neighbors=[Node(friend, type="user", features={"age": age})])]
        )

    @rule(relation=relations, edges=st.lists(st.tuples(node_ids, node_ids, weights), max_size=12))
    def add_edges(self, relation, edges):
        previous_count = len(self.reference.edges)
        edge_weights = [weight if relation == "rated" else 1 for _, _, weight in edges]
        for (source, target, _), weight in zip(edges, edge_weights):
            self.reference.add_edge(relation, source, target, weight)
        result = self.client.add_edges([edge[:2] for edge in edges], relation=relation, weights=edge_weights)
        assert result.edges_added == len(self.reference.edges) - previous_count

    @rule(relation=relations, edges=st.lists(st.tuples(node_ids, node_ids), max_size=12))
    def remove_edges(self, relation, edges):
        for edge in edges:
            self.reference.remove_edge(relation, *edge)
        self.client.remove_edges([edge[::-1] for edge in edges], ENDS[relation][::-1], relation=relation)

    @rule(nodes=st.lists(st.tuples(st.sampled_from(["user", "item"]), node_ids), max_size=3))
    def delete_nodes(self, nodes):
        previous_count = len(self.reference.nodes)
        self.reference.delete_nodes(nodes)
        result = self.client.delete([Ref(node_id, type_name) for type_name, node_id in nodes])
        assert result.deleted == previous_count - len(self.reference.nodes)

    @rule()
    def take_checkpoint(self):
        info = self.client.checkpoint()
        assert info.checkpoint_position == info.position

    @rule()
    def roll_out_model(self):
        self.model_index, self.previous_model_index = 1 - self.model_index, self.model_index
        assert (
            self.client.rollout(f"model-{self.model_index}").model == self.fixtures[self.model_index].model.id
        )

    @precondition(lambda self: self.previous_model_index is not None)
    @rule()
    def roll_back_model(self):
        self.model_index, self.previous_model_index = self.previous_model_index, None
        assert self.client.rollback().model == self.fixtures[self.model_index].model.id

    @rule()
    def flush_and_compare(self):
        self.client.flush()
        expected = self.reference.compute_embeddings(self.fixtures[self.model_index], self.directory)
        assert_same(embed_stored_nodes(self.client, list(expected)), expected)
        assert_same(export_by_id(self.client), expected)

    @invariant()
    def assert_exactly_the_live_nodes_are_searchable(self):
        assert not self.read_errors
        info = self.client.info()
        items = {
            node_id: features
            for (type_name, node_id), features in self.reference.nodes.items()
            if type_name == "item"
        }
        assert sum(node_type.count for node_type in info.types.values()) == len(self.reference.nodes)
        assert sum(relation.count for relation in info.relations) == len(self.reference.edges)
        tagged_ids = [node_id for node_id, features in items.items() if "b" in (features.get("tags") or "")]
        for where, expected in ((None, items), ({"tags": "b"}, tagged_ids)):
            hits = self.client.recommend(np.ones((1, info.dim)), "item", 1000, where=where)[0]
            assert sorted(hit.id for hit in hits) == sorted(expected)

    def teardown(self):
        with self.stack:
            self.flush_and_compare()


class EventStateMachine(StoreStateMachine):
    """Adds late, repeated and removed events to the steps. The inherited writes get the store's clock."""

    def create_reference(self, is_empty):
        self.reference = TimedReferenceStore(is_empty)
        self.sent_batches = []
        return self.reference.write_timed_tables(self.directory)

    @rule(
        relation=timed_relations,
        events=st.lists(st.tuples(node_ids, node_ids, times, weights), min_size=1, max_size=12),
        increment=st.booleans(),
    )
    def add_events(self, relation, events, increment):
        events = events if relation == "rated" else [(*event[:3], 1) for event in events]
        self.reference.start_batch([event[2] for event in events])
        is_summed = increment and relation == "rated"
        skipped_count = sum(not self.reference.add_event(relation, *event, is_summed) for event in events)
        key = f"batch-{len(self.sent_batches)}" if increment else None
        self.sent_batches.append((relation, events, key))
        assert self.send_batch(relation, events, key).skipped == skipped_count

    def send_batch(self, relation, events, key):
        sources, targets, event_times, edge_weights = zip(*events)
        options = {
            "weights": edge_weights,
            "times": event_times,
            "increment": bool(key),
            "idempotency_key": key,
        }
        return self.client.add_edges(list(zip(sources, targets)), relation=relation, **options)

    @precondition(lambda self: self.sent_batches)
    @rule(data=st.data())
    def repeat_batch(self, data):
        relation, events, key = data.draw(st.sampled_from(self.sent_batches))
        if not key:
            for event in events:
                self.reference.add_event(relation, *event)
        self.send_batch(relation, events, key)

    @rule(node_id=node_ids, ratings=st.lists(st.tuples(node_ids, times), min_size=1, max_size=3))
    def upsert_with_events(self, node_id, ratings):
        self.reference.upsert_node("user", node_id)
        self.reference.start_batch([time for _, time in ratings])
        skipped_count = sum(not self.reference.add_event("rated", node_id, *rating) for rating in ratings)
        items, event_times = zip(*ratings)
        node = Node(node_id, type="user", neighbors=items, relations="rated", times=event_times)
        assert self.client.upsert([node]).skipped == skipped_count

    @precondition(lambda self: self.sent_batches)
    @rule(data=st.data(), event_count=st.integers(1, 6))
    def remove_events(self, data, event_count):
        relation, events, _ = data.draw(st.sampled_from(self.sent_batches))
        events = events[:event_count]
        self.reference.remove_events([(relation, *event[:3]) for event in events])
        edges, event_times = [event[1::-1] for event in events], [event[2] for event in events]
        self.client.remove_edges(edges, ENDS[relation][::-1], relation=relation, times=event_times)

    @rule(type_name=st.sampled_from(["user", "item"]), node_id=node_ids, time=times)
    def delete_at_time(self, type_name, node_id, time):
        self.reference.delete_nodes([(type_name, node_id)], time)
        self.client.delete([node_id], type_name, time=time)

    @rule()
    def compare_stored_events(self):
        _, graph, _ = read_with_retry(self.directory / "store", read_current_graph)
        assert list_events(graph) == self.reference.events

    @invariant()
    def assert_clock_and_event_counts(self):
        info = self.client.info()
        assert info.time == self.reference.clock
        assert sum(relation.event_count for relation in info.relations) == len(self.reference.events)

    def teardown(self):
        super().teardown()
        self.compare_stored_events()


@pytest.mark.parametrize(
    ("machine_class", "model_names", "log_kind"),
    [
        (StoreStateMachine, ("sage", "gat"), "sqlite"),
        (StoreStateMachine, ("gcn", "sage-lstm"), "postgres"),
        (StoreStateMachine, ("gps", "graphormer"), "sqlite"),
        (EventStateMachine, ("sage", "gat"), "sqlite"),
    ],
)
def test_the_store_equals_a_full_build(
    get_fixture, tmp_path, monkeypatch, in_process_checkpoints, request, machine_class, model_names, log_kind
):
    create_log_url = (
        request.getfixturevalue("postgres").create_database if log_kind == "postgres" else lambda: None
    )
    monkeypatch.setattr(columns, "MAX_UNMERGED_CHUNKS", 3)
    fixtures = [get_fixture("shop", name) for name in model_names]
    for index, fixture in enumerate(fixtures):
        shutil.copytree(fixture.model.directory, tmp_path / f"model-{index}")
    run_state_machine_as_test(
        lambda: machine_class(fixtures, tmp_path, create_log_url()),
        settings=settings(
            max_examples=8 if machine_class is EventStateMachine else 20, stateful_step_count=30
        ),
    )
