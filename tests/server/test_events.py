"""A store with a time column takes events: increments, deletions, unknown ids and implausible times."""

import shutil
import time

import numpy as np
import pytest
from msgspec.structs import replace

from nodekin import InvalidArgumentError, Node, NotFoundError, Ref, ResourceExhaustedError
from nodekin_api import LocalClient
from nodekin_graph.graph import MAX_WEIGHT
from nodekin_graph.temporal import history
from nodekin_server.mutable_graph import idempotency
from nodekin_server.store import replica
from nodekin_server.store.generations import Generation, read_current_graph
from nodekin_server.store.maintenance import build_store
from nodekin_server.wal.sqlite import read_log
from tests.conftest import serve_and_connect
from tests.support.fixtures import assert_same, export_by_id
from tests.support.reference_store import TimedReferenceStore, list_events
from tests.temporal.conftest import START, generate_random_events, get_temporal_fixture  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process_checkpoints")
DAY = 86_400


@pytest.fixture
def build_timed_store(get_fixture, tmp_path):
    """A function that builds an empty store of the shop, in which `rated` and `follows` have times."""

    def build_empty_store(**rated_options):
        fixture = get_fixture("shop")
        tables = TimedReferenceStore(empty=True).write_timed_tables(tmp_path)
        tables = replace(tables, edges=(replace(tables.edges[0], **rated_options), *tables.edges[1:]))
        build_store(tmp_path / "timed-store", fixture.model, fixture.load(tables))
        return tmp_path / "timed-store"

    return build_empty_store


def add_ratings(client, *events, **options):
    """Sends (user, item, time) events."""
    times = [event[2] for event in events]
    return client.add_edges([event[:2] for event in events], relation="rated", times=times, **options)


def read_graph(store):
    return read_current_graph(Generation.read_current(store))[1]


def read_weights(store):
    """Returns the weight of each edge of the first relation, including those below `min_weight`."""
    graph = read_graph(store)
    return {
        (source, target): weight
        for edges in (graph.edges[0], graph.to_excluded_graph().edges[0])
        for source, target, weight in zip(*map(graph.ids.get_ids, edges[:2]), edges.weights.tolist())
    }


def test_increments_are_summed_cross_min_weight_and_stay_finite(build_timed_store):
    store = build_timed_store(min_weight=3, aggregate="sum")
    with LocalClient(store) as client:
        write_result = add_ratings(client, ("u", "a", 1), ("u", "b", 1), ("u", "a", 2), increment=True)
        assert (write_result.edges_added, read_weights(store)) == (0, {("u", "a"): 2, ("u", "b"): 1})
        client.checkpoint()
        assert add_ratings(client, ("u", "a", 3), increment=True).edges_added == 1
        assert add_ratings(client, ("u", "a", 4), weights=[-0.5], increment=True).edges_removed == 1
        add_ratings(client, *[("u", "b", 5)] * 3, weights=[MAX_WEIGHT] * 3, increment=True)
        assert read_weights(store) == {("u", "a"): 2.5, ("u", "b"): np.float32(MAX_WEIGHT)}


def test_an_increment_without_a_weight_column_counts_events_and_keeps_weight_1(build_timed_store):
    store = build_timed_store()
    with LocalClient(store) as client:
        for event_time in (1, 2):
            client.add_edges([("a", "b")], relation="follows", times=event_time, increment=True)
        assert [relation.event_count for relation in client.info().relations] == [0, 0, 2]
    assert read_graph(store).edges[2].weights.tolist() == [1]


def test_an_idempotency_key_is_applied_once_within_its_window(store, monkeypatch):
    monkeypatch.setattr(idempotency, "WINDOW_SIZE", 2)

    def send_increment(key, weight=1):
        return client.add_edges(
            [("u", "i")], relation="rated", weights=[weight], increment=True, idempotency_key=key
        )

    for takes_checkpoint in (False, True, False):
        with LocalClient(store) as client:
            assert [send_increment(key).position for key in "aba"][1:] == [2, 2]
            with pytest.raises(InvalidArgumentError, match="`idempotency_key` was already used"):
                send_increment("a", weight=2)
            if takes_checkpoint:
                client.checkpoint()
    assert read_weights(store)["u", "i"] == 2
    with LocalClient(store) as client:
        assert [send_increment(key).position for key in "cba"] == [3, 3, 4]  # "c" evicts "a"


def test_replicas_agree_on_keys_and_required_nodes_despite_lag(
    build_timed_store, log_url, monkeypatch, tmp_path
):
    monkeypatch.setattr(replica.ReplicatedSequencer, "_follow_log_with_reconnects", lambda *_: None)
    stores = [store := build_timed_store(), shutil.copytree(store, tmp_path / "copy")]
    with (
        serve_and_connect(stores[0], log_url=log_url) as first_client,
        serve_and_connect(stores[1], log_url=log_url) as second_client,
    ):
        for client in (first_client, second_client):
            add_ratings(client, ("u", "i", 1), increment=True, idempotency_key="repeated")
        add_ratings(first_client, ("u", "j", 2), increment=True, idempotency_key="reused")
        with pytest.raises(InvalidArgumentError, match="already used"):
            add_ratings(second_client, ("u", "k", 2), increment=True, idempotency_key="reused")
        first_client.upsert([Node("v", type="user")])
        assert add_ratings(second_client, ("v", "i", 3), create_missing=False).edges_added == 1
        position = first_client.delete(["v"], "user").position
        with pytest.raises(NotFoundError, match="'user' has the id 'v'"):
            add_ratings(second_client, ("u", "i", 4), ("v", "i", 4), create_missing=False)
        assert first_client.flush().position == second_client.flush().position == position
        assert add_ratings(second_client, ("v", "i", 3)).skipped == 1
        first_client.flush()
        assert_same(export_by_id(first_client), export_by_id(second_client))
    assert read_weights(stores[0]) == read_weights(stores[1]) == {("u", "i"): 1, ("u", "j"): 1}


def test_an_unknown_id_fails_the_whole_write_if_nodes_are_required(store):
    with LocalClient(store) as client:
        with pytest.raises(NotFoundError, match="'item' has the id 'absent'"):
            client.add_edges([("1", "2"), ("1", "absent")], relation="viewed", create_missing=False)
        assert client.info().position == 0


def test_a_late_event_neither_recreates_a_deleted_node_nor_is_persisted(build_timed_store):
    store = build_timed_store()
    with LocalClient(store) as client:
        add_ratings(client, ("u", "erased-item", 10), ("u", "i", 20))
        client.delete(["erased-item"], "item")
        for _ in range(2):  # The tombstone is in the log, and then in the checkpoint.
            write_result = add_ratings(client, ("late-user", "erased-item", 20), ("u", "i", 15))
            assert (write_result.skipped, write_result.created) == (1, 0)
            client.checkpoint()
        contents = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
        assert b"erased-item" not in contents
        assert b"late-user" not in contents
        assert client.add_edges([("v", "erased-item")], relation="rated").created == 2  # at the clock
        assert add_ratings(client, ("u", "erased-item", 10), ("u", "erased-item", 21)).skipped == 1
    assert {event for event in list_events(read_graph(store)) if "erased-item" in event[0]} == {
        (("rated", "v", "erased-item"), 20),
        (("rated", "u", "erased-item"), 21),
    }


def test_the_tombstone_time_defaults_to_the_maximum_clock_value(build_timed_store):
    with LocalClient(build_timed_store()) as client:
        add_ratings(client, ("u", "i", 10), ("latest", "i", 1000))
        client.delete(["latest"], "user")
        assert client.checkpoint().time == 10
        client.delete(["i"], "item")
        assert add_ratings(client, ("u", "i", 500), ("u", "i", 1000), ("u", "i", 1001)).skipped == 2


def test_the_first_timestamped_write_sets_the_time_of_earlier_tombstones(build_timed_store):
    with LocalClient(build_timed_store()) as client:
        client.delete(["i", "dated"], "item")
        client.delete(["dated"], "item", time=100)
        client.checkpoint()
        write_result = add_ratings(client, ("u", "i", 40), ("u", "i", 50))
        assert (write_result.skipped, write_result.created) == (2, 0)
        client.checkpoint()
        write_result = add_ratings(client, ("u", "i", 50), ("u", "dated", 99), ("u", "i", 51))
        assert (write_result.skipped, write_result.created) == (2, 2)


def test_a_timestamp_in_the_wrong_unit_sets_no_tombstone_time_after_the_store_is_emptied(build_timed_store):
    with LocalClient(build_timed_store()) as client:
        add_ratings(client, ("u", "i", START * 1000))
        client.delete(["u"], "user")
        add_ratings(client, ("v", "i", START))
        client.delete(["v"], "user")
        assert add_ratings(client, ("u", "i", START + 1), ("v", "i", START + 1)).skipped == 0


def test_an_edge_without_a_timestamp_remains_after_its_events_are_removed(build_timed_store):
    store = build_timed_store(min_weight=1)
    items = ["removed-event", "expired", "excluded", "removed-edge", "deleted"]
    with LocalClient(store, retention=20) as client:
        client.add_edges([("u", item) for item in items], relation="rated", weights=[1, 1, 0, 1, 1])
        add_ratings(
            client, *[("u", item, 1) for item in ("removed-event", "removed-edge", "deleted", "dated")]
        )
        client.add_edges([("u", "expired"), ("u", "excluded")], relation="rated", weights=[2, 0])
        client.checkpoint()
        assert client.remove_edges([("u", "removed-event")], relation="rated", times=1).edges_removed == 0
        client.remove_edges([("u", "removed-edge")], relation="rated")
        client.delete(["deleted"], "item")
        add_ratings(client, ("u", "removed-edge", 2), ("u", "deleted", 2))
        add_ratings(client, *[("v", "i", event_time) for event_time in range(50)])
        assert client.checkpoint().relations[0].event_count == 21
    expected = {("u", "removed-event"): 1, ("u", "expired"): 2, ("u", "excluded"): 0, ("v", "i"): 1}
    assert read_weights(store) == expected


def test_a_write_that_would_overflow_the_event_index_is_rejected(build_timed_store, monkeypatch):
    monkeypatch.setattr(history, "MAX_INDEX", 3)
    with LocalClient(build_timed_store()) as client:
        add_ratings(client, ("u", "i", 1), ("u", "i", 2))
        with pytest.raises(ResourceExhaustedError, match="32-bit event index can take only 0 more"):
            add_ratings(client, ("u", "i", 3))
        client.remove_edges([("u", "i")], relation="rated", times=1)
        client.checkpoint()
        assert add_ratings(client, ("u", "i", 3)).position == 3


def test_times_without_a_time_column_are_rejected(build_timed_store, store):
    with LocalClient(build_timed_store()) as client:
        for call in (
            lambda: client.add_edges([("u", "i")], relation="viewed", times=1),
            lambda: client.remove_edges([("u", "i")], relation="viewed", times=1),
            lambda: client.upsert([Node("u", type="user", neighbors=["i"], relations="viewed", times=1)]),
        ):
            with pytest.raises(InvalidArgumentError, match="'user:viewed:item' takes no times"):
                call()
    with LocalClient(store) as client, pytest.raises(InvalidArgumentError, match="takes no times"):
        client.delete(["1"], "user", time=1)


@pytest.mark.parametrize("start", [5000, START, START * 1000])
def test_a_time_in_a_finer_unit_is_rejected_before_it_is_logged(build_timed_store, start):
    events, invalid_event = [("u", "i", start), ("u", "i", start + 1)], ("u", "j", start * 1000)
    with LocalClient(build_timed_store()) as client:
        for position in (0, 1):
            with pytest.raises(InvalidArgumentError, match=f"time {start * 1000} is far in the future"):
                add_ratings(client, *events, invalid_event)
            assert add_ratings(client, *events).position == position + 1
        with pytest.raises(InvalidArgumentError, match="milliseconds"):
            client.delete(["u"], "user", time=start * 1000)
        if start >= START:  # The current wall-clock time is accepted after any idle period.
            add_ratings(client, ("u", "i", (time.time() + DAY - 60) * start / START))


def test_removing_an_invalid_timestamp_resets_the_clock_and_the_tombstone_times(build_timed_store):
    store = build_timed_store()
    with LocalClient(store) as client:
        add_ratings(
            client, ("u", "i", START * 1000)
        )  # An empty store has no clock to validate the time against.
        add_ratings(client, ("u", "i", START), ("v", "i", START - 1))
        client.delete(["v"], "user")
        assert client.remove_edges([("u", "i")], relation="rated", times=START * 1000).edges_removed == 0
    with LocalClient(store) as client:
        assert client.info().time == START
        assert add_ratings(client, ("v", "i", START - 1), ("v", "i", START + 1)).skipped == 1


def test_only_a_model_with_memory_bounds_the_lateness_of_new_events(
    get_temporal_fixture,  # noqa: F811
    build_timed_store,
    tmp_path,
):
    with LocalClient(build_timed_store(), max_lateness="1s") as client:
        add_ratings(client, ("u", "i", START))
        assert add_ratings(client, ("u", "j", START - 30 * DAY)).edges_added == 1
    fixture, store = get_temporal_fixture("tgn"), tmp_path / "tgn-store"
    build_store(store, fixture.model, fixture.graph)
    *stored_pair, stored_time, size = generate_random_events()[0]

    def add_event(pair, event_time):
        return client.add_edges([tuple(pair)], times=event_time, features=[[size]]).edges_added

    with LocalClient(store) as client:
        assert add_event(("p0", "new"), START + 30 * DAY) == add_event(("p1", "new"), START + 24 * DAY) == 1
        assert add_event(stored_pair, stored_time) == 0
        with pytest.raises(InvalidArgumentError, match=r"too late.*--max-lateness"):
            add_event(("p2", "new"), START + 22 * DAY)
    with LocalClient(store, max_lateness="2w") as client:
        assert add_event(("p2", "new"), START + 22 * DAY) == 1


def test_a_log_entry_of_an_earlier_release_adds_no_event_and_sets_no_tombstone_time(
    build_timed_store, monkeypatch
):
    store = build_timed_store()
    with LocalClient(store) as client:
        add_ratings(client, ("u", "i", 5), ("v", "i", 5))
        monkeypatch.setattr(
            "nodekin_server.store.sequencer.encode_log_action", lambda change, _: change.action
        )
        client.add_edges([("w", "i")], relation="rated")
        client.delete([Ref("v", "user")])
        monkeypatch.undo()
    actions = [entry.action for entry in read_log(Generation.read_current(store).log_path, 0)]
    assert actions == ["add_edges.3", "add_edges", "delete"]
    with LocalClient(store) as client:
        assert add_ratings(client, ("v", "i", 4)).skipped == 0
    assert list_events(read_graph(store)) == {(("rated", "u", "i"), 5), (("rated", "v", "i"), 4)}
    assert ("w", "i") in read_weights(store)
