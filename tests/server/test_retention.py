"""A retention period expires old events through log entries, so that a steady stream has a steady size."""

import datetime
import shutil
import time

import numpy as np
import pytest

from nodekin import Node
from nodekin_api import InputError, LocalClient, StateError
from nodekin_server.store import retention, writer
from nodekin_server.store.durations import Duration, EventOptions
from nodekin_server.store.generations import Generation
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect
from tests.server.test_events import DAY, add_ratings, build_timed_store, read_graph  # noqa: F401
from tests.support.fixtures import assert_same, export_by_id
from tests.support.polling import wait_until
from tests.support.reference_store import TimedReferenceStore, embed_stored_nodes, list_events
from tests.temporal.conftest import START, generate_random_events, get_temporal_fixture, write_event_tables  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process_checkpoints")


def count_events(client):
    return sum(relation.event_count for relation in client.info().relations)


def test_replicas_apply_the_same_background_retention_cutoffs(get_fixture, log_url, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(retention, "STEP_EVENTS", 40)
    fixture, reference = get_fixture("shop"), TimedReferenceStore()
    build_store(tmp_path / "a", fixture.model, fixture.load(reference.write_timed_tables(tmp_path)))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    new_events = [("bare", "bare", 1), ("renewed", "1", 1), ("renewed", "1", 9), ("aged", "1", 1)]
    with serve_and_connect(tmp_path / "b", log_url=log_url) as other_client:
        add_ratings(other_client, *new_events)
        other_client.upsert([Node("aged", type="user", features={"age": 30})])
        for event in new_events:
            reference.add_event("rated", *event)
        reference.upsert_node("user", "aged", {"age": 30})
        reference.expire_events(reference.clock - 3)
        assert ("user", "bare") not in reference.nodes
        options = EventOptions(retention=Duration.parse("--retention", 3))
        with serve_and_connect(tmp_path / "a", log_url=log_url, event_options=options) as client:
            wait_until(lambda: count_events(client) == len(reference.events))
            assert client.flush().position == other_client.flush().position > 3  # The cut took several steps.
            expected = reference.compute_embeddings(fixture, tmp_path)
            for replica in (client, other_client):
                assert_same(embed_stored_nodes(replica, list(expected)), expected)
                assert sum(node_type.count for node_type in replica.info().types.values()) == len(expected)
        other_client.checkpoint()
        assert list_events(read_graph(tmp_path / "b")) == reference.events
        assert add_ratings(other_client, ("bare", "1", 5.9), ("bare", "1", 6)).skipped == 1


def test_a_steady_stream_of_new_ids_reaches_a_steady_size(build_timed_store):  # noqa: F811
    store, sizes = build_timed_store(), []
    with LocalClient(store, retention=datetime.timedelta(days=2)) as client:
        for day in range(6):
            times = (START + day * DAY + np.arange(0, DAY, 864)).tolist()
            add_ratings(
                client, *[(f"u{event_time}", f"i{event_time // 2700}", event_time) for event_time in times]
            )
            info = client.checkpoint()
            paths = Generation.read_current(store).checkpoint_path.glob("*.arrow")
            sizes.append(
                (count_events(client), info.types["user"].count, sum(path.stat().st_size for path in paths))
            )
    assert sizes[2][:2] == (201, 201)
    assert sizes[2:] == [sizes[2]] * 4


def test_a_temporal_store_after_expiry_equals_a_build_without_the_expired_events(
    get_temporal_fixture,  # noqa: F811
    serve,
    tmp_path,
):
    fixture, events = get_temporal_fixture("tgn"), generate_random_events()
    client = serve(fixture, event_options=EventOptions(retention=Duration.parse("--retention", "24s")))
    client.checkpoint()
    retained_events = [event for event in events if event[2] >= events[-1][2] - 24]
    assert count_events(client) == len(retained_events) < len(events)
    assert_same(
        export_by_id(client), export_by_id(serve(fixture, write_event_tables(tmp_path, retained_events)))
    )


def test_few_outlier_timestamps_expire_nothing_and_removing_many_lowers_the_cutoff(build_timed_store):  # noqa: F811
    valid_events = [("u", "i", START + time_offset) for time_offset in range(100)]
    outlier_events = [("u", "i", START + 300 * DAY + time_offset) for time_offset in range(20)]
    with LocalClient(store := build_timed_store(), retention="1d") as client:
        add_ratings(client, *valid_events, *outlier_events[:5])
        client.checkpoint()
        assert count_events(client) == 105
        add_ratings(client, *outlier_events)
        client.checkpoint()
        assert count_events(client) == 20
        assert add_ratings(client, *valid_events).skipped == 100
        client.remove_edges([("u", "i")] * 20, relation="rated", times=[event[2] for event in outlier_events])
    with LocalClient(store) as client:
        assert add_ratings(client, *valid_events).skipped == 0


@pytest.mark.parametrize("offsets", [[29.9], [3, 10, 20, 29], [3000] * 5, np.linspace(40, 41, 300)])
def test_outliers_do_not_move_the_retention_clock(offsets):
    times = np.concatenate([np.linspace(-30, 0, 3000), offsets])
    assert retention.find_trusted_clock(times, 30) == 0


@pytest.mark.parametrize("interval", [0.01, 1, 7, 100])
def test_a_stream_that_resumes_at_any_rate_reaches_a_steady_size(interval):
    times, sizes = np.linspace(-1030, -1000, 1000), []
    for batch in np.split(np.arange(6000) * interval, 60):
        times = np.concatenate([times, batch])
        times = times[times >= retention.find_trusted_clock(times, 30) - 30]
        sizes.append(len(times))
    assert times[0] > 0
    assert 30 / interval <= min(sizes[-20:]) <= max(sizes[-20:]) <= 30 / interval + 9


def test_a_cutoff_that_was_planned_before_a_clock_reset_has_no_effect(build_timed_store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(retention.Retention, "_plan_cuts", lambda *_, **__: [1000.0])
    with LocalClient(build_timed_store(), retention=10) as client:
        add_ratings(client, ("u", "i", 1))
        client.checkpoint()
        assert (add_ratings(client, ("u", "i", 2)).skipped, count_events(client)) == (0, 2)


def test_a_checkpoint_writes_its_retention_cutoffs_to_a_full_log(build_timed_store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(writer, "MAX_LOG_ENTRIES", 1)
    with LocalClient(build_timed_store(), retention=20) as client:
        add_ratings(client, *[("u", "i", time_offset) for time_offset in range(50)])
        client.checkpoint()
        assert count_events(client) == 21


def test_the_retention_clock_never_exceeds_the_wall_clock():
    now = time.time()
    times = np.concatenate([now - np.arange(100)[::-1], now + 8 * 3600 + np.arange(50)])
    assert retention.find_trusted_clock(times, 3600) == pytest.approx(now, abs=60)


def test_a_duration_is_converted_to_the_unit_of_the_times():
    assert [
        Duration.parse("--retention", "1.5h").to_store_units(event_time)
        for event_time in (7, START, START * 1e3)
    ] == [
        5400,
        5400,
        5.4e6,
    ]
    assert Duration.parse("--retention", "90").to_store_units(START * 1e3) == 90


def test_an_invalid_retention_period_is_rejected(store, get_fixture):
    for value in ("30 days", "-1d", 0):
        with pytest.raises(InputError, match="--retention must be a positive number"):
            LocalClient(store, retention=value)
    for directory, options, message in (
        (store, {}, "has a time column"),
        (store, {"read_only": True}, "--read-only"),
        (get_fixture("shop").model.directory, {}, "requires a store"),
    ):
        with pytest.raises(StateError, match=message):
            LocalClient(directory, retention="1d", **options)
