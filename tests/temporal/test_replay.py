"""The indexes and the memory of a timeline whose history changes, against those of a new timeline."""

import numpy as np
import pytest

from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.temporal import memory, treaps
from nodekin_graph.temporal.entry_index import EntryIndex
from nodekin_graph.temporal.history import History, HistoryChange
from nodekin_graph.temporal.memory import Timeline
from tests.support.fixtures import assert_close
from tests.temporal.test_history import (
    HASHES,
    NODE_COUNT,
    apply_random_operation,
    create_schema,
    sample_events,
)

NODES = np.arange(NODE_COUNT)


def list_entries(index, time):
    entries = index.get_entries_before(NODES, np.full(NODE_COUNT, time), 400)
    return [index.neighbors[entries], index.slots[entries], index.times[entries]]


@pytest.mark.parametrize("directed", [False, True])
def test_an_updated_entry_index_equals_a_rebuilt_index(directed):
    rng, schema = np.random.default_rng(1), create_schema(directed)
    history = History.from_events(schema, sample_events(rng, 300), HASHES)
    index = EntryIndex(history)
    for step in range(100):
        changes = [apply_random_operation(history, rng, step)[0] for _ in range(1 + step % 2)]
        index.apply_change(HistoryChange.concatenate(changes))
        expected = EntryIndex(history)
        for time in (step // 4 + 5, np.inf):
            np.testing.assert_array_equal(list_entries(index, time), list_entries(expected, time))
        np.testing.assert_array_equal(index.order.times, history.events.times)
        np.testing.assert_array_equal(history.get_events(index.order.indexes).times, index.order.times)


def test_the_tree_of_a_hub_with_equal_times_has_logarithmic_depth():
    event_count = 20_000
    events = sample_events(np.random.default_rng(0), event_count)._replace(
        sources=np.zeros(event_count, np.int64),
        targets=np.arange(1, event_count + 1),
        times=np.zeros(event_count),
    )
    hashes = np.arange(event_count + 1, dtype=np.uint64)
    history = History.from_events(create_schema(), events.select(slice(event_count // 2)), hashes)
    index = EntryIndex(history)
    index.apply_change(history.add_events(events, hashes))
    level, level_sizes = index._node_entries[:1, treaps.ROOT], []
    while len(level):
        level_sizes.append(len(level))
        children = index._links[level][:, [treaps.OLDER, treaps.NEWER]]
        level = children[children > 0]
    assert sum(level_sizes) == event_count
    assert len(level_sizes) < 4 * np.log2(event_count)


@pytest.fixture
def create_timeline(get_temporal_fixture):
    """A function that returns a TGN's timeline of some events."""
    embedder = open_cpu_embedder(get_temporal_fixture("tgn").model)
    manifest = embedder.manifest
    return lambda events: Timeline(
        manifest, embedder.backend, History.from_events(manifest.schema, events, HASHES)
    )


def sample_single_relation_events(rng, event_count, min_time=0):
    return sample_events(rng, event_count, min_time)._replace(relations=np.zeros(event_count, np.int64))


def replay_steps(timeline, step_count):
    """Runs at most `step_count` steps of 3 events, and returns the number of replayed events."""
    queue, replayed_count = timeline.replay_queue, 0
    for _ in range(step_count):
        if not queue.size:
            break
        if not queue.is_in_pass:
            queue.start_pass()
        events = queue.take_events(3)
        timeline.replay_events(events)
        replayed_count += len(events)
    return replayed_count


def assert_same_memory(timeline, expected):
    nodes, times = (grid.ravel() for grid in np.meshgrid(NODES, np.arange(40.0)))
    assert_close(
        *(
            compared_timeline.memory[compared_timeline.find_versions(nodes, times)]
            for compared_timeline in (timeline, expected)
        )
    )


@pytest.mark.parametrize("max_synchronous_events", [0, 64])
def test_writes_between_the_steps_of_a_replay_leave_no_stale_memory(
    create_timeline, monkeypatch, max_synchronous_events
):
    monkeypatch.setattr(memory, "MAX_SYNCHRONOUS_EVENTS", max_synchronous_events)
    rng = np.random.default_rng(0)
    for _ in range(40):
        timeline = create_timeline(sample_single_relation_events(rng, 50))
        history = timeline.history
        for _ in range(5):
            events = sample_single_relation_events(rng, rng.choice([1, 4]), rng.choice([0, 9]))
            stored_event = history.events.select(rng.integers(history.count, size=1))
            match rng.integers(6):
                case 0:
                    change = history.remove_events(stored_event, HASHES)
                case 1:
                    change = history.add_events(
                        stored_event._replace(features=stored_event.features + 1), HASHES
                    )
                case 2:
                    change = history.add_events(
                        events._replace(times=events.times * 0 + history.latest), HASHES
                    )
                case 3:
                    history_change = history.add_events(events, HASHES)
                    change = HistoryChange.concatenate(
                        [history_change, history.remove_before(rng.integers(4))]
                    )
                case _:
                    change = history.add_events(events, HASHES)
            timeline.apply_change(change)
            replay_steps(timeline, rng.choice([0, 1, 3, 12]))
        replay_steps(timeline, 1000)
        assert_same_memory(timeline, create_timeline(history.events))


def test_an_event_after_a_partially_replayed_timestamp_is_replayed(create_timeline, monkeypatch):
    monkeypatch.setattr(memory, "MAX_SYNCHRONOUS_EVENTS", 0)
    events = sample_single_relation_events(np.random.default_rng(0), 60)
    events = events._replace(times=np.repeat([0.0, 1.0, 2.0], 20))
    timeline = create_timeline(events.select(events.times == 1))
    for time in (0, 2):
        timeline.apply_change(timeline.history.add_events(events.select(events.times == time), HASHES))
        replay_steps(timeline, 1)
    replay_steps(timeline, 1000)
    assert_same_memory(timeline, create_timeline(events))


def test_consecutive_late_events_share_one_replay_of_the_later_events(create_timeline):
    events = sample_single_relation_events(np.random.default_rng(0), 400)._replace(times=np.arange(400) / 10)
    late_rows = [300, 250, 320]
    timeline = create_timeline(events.select(np.delete(np.arange(400), late_rows)))
    for row in late_rows:
        timeline.apply_change(timeline.history.add_events(events.select([row]), HASHES))
    assert replay_steps(timeline, 1000) == 149
    assert_same_memory(timeline, create_timeline(events))
