"""The event set of a store, against a dictionary."""

from collections import Counter

import numpy as np
import pytest

from nodekin_graph.events import Events
from nodekin_graph.ids import mix_hashes
from nodekin_graph.schema import NodeType, Relation, Schema
from nodekin_graph.temporal.history import History, HistoryChange

NODE_COUNT = 14
HASHES = mix_hashes(np.arange(1, NODE_COUNT + 1, dtype=np.uint64))


def create_schema(directed=False):
    relations = tuple(Relation("node", name, "node", time_column="time") for name in ("view", "like"))
    return Schema((NodeType("node", ()),), relations, directed, temporal=True, event_columns=("size",))


def sample_events(rng, event_count, min_time=0):
    sources, targets = rng.integers(NODE_COUNT, size=(2, event_count))
    times = min_time + rng.integers(12, size=event_count).astype(float)
    features = rng.integers(3, size=(event_count, 1)).astype(np.float32)
    return Events(sources, targets, rng.integers(2, size=event_count), times, features)


def to_dict(events, directed):
    """Returns the feature of the last copy of each (source, target, relation, time)."""
    return {
        (*((source, target) if directed else sorted((source, target))), relation, time): size
        for source, target, relation, time, (size,) in zip(*(column.tolist() for column in events))
    }


def apply_random_operation(history, rng, step):
    """Returns the change, the events that were written, and a predicate for the keys that were removed."""
    events = sample_events(rng, rng.choice([0, 1, 8, 200]), step // 4)
    written_events = to_dict(events, history.schema.directed)
    match rng.integers(8):
        case 0:
            return history.remove_events(events, HASHES), {}, lambda key: key in written_events
        case 1:
            pairs = {key[:3] for key in written_events}
            return history.remove_pairs(*events[:3]), {}, lambda key: key[:3] in pairs
        case 2:
            node = rng.integers(NODE_COUNT)
            return history.remove_nodes(np.array([node, -1, node, 999])), {}, lambda key: node in key[:2]
        case 3:
            return history.remove_before(step // 4 + 3), {}, lambda key: key[3] < step // 4 + 3
    return history.add_events(events, HASHES), written_events, lambda key: False


@pytest.mark.parametrize("directed", [False, True])
def test_a_history_equals_a_dictionary_after_each_operation(directed):
    rng, history, expected = np.random.default_rng(0), History(create_schema(directed)), {}
    for step in range(150):
        change, written_events, is_removed = apply_random_operation(history, rng, step)
        assert to_dict(change.added, directed) == {
            key: written_events[key] for key in written_events.keys() - expected
        }
        assert to_dict(change.removed, directed) == {
            key: expected[key] for key in expected if is_removed(key)
        }
        assert to_dict(history.get_events(change.updated_indexes), directed) == {
            key: size for key, size in written_events.items() if expected.get(key, size) != size
        }
        expected = {key: size for key, size in (expected | written_events).items() if not is_removed(key)}
        events = history.events
        assert to_dict(events, directed) == expected
        assert events.times.tolist() == (times := sorted(key[3] for key in expected))
        assert (history.count, history.earliest, history.latest) == (
            len(times),
            min(times, default=np.inf),
            max(times, default=-np.inf),
        )
        assert history.count_by_relation.tolist() == [
            sum(key[2] == relation for key in expected) for relation in (0, 1)
        ]
        query_event = sample_events(rng, 1, step // 4)
        (key,) = to_dict(query_event, directed)
        assert history.contains_events(query_event).tolist() == [key in expected]
        assert history.count_pair_events(*query_event[:3]) == Counter(key[:3] for key in expected)[key[:3]]


def test_the_last_copy_of_an_event_wins_in_a_table_and_in_a_history():
    schema, events = create_schema(), sample_events(np.random.default_rng(0), 3000)
    distinct_events, _ = events.remove_duplicates(schema, HASHES)
    assert len(distinct_events.times) == len(to_dict(events, False))
    assert to_dict(distinct_events, False) == to_dict(events, False)
    for actual, expected in zip(History.from_events(schema, events, HASHES).events, distinct_events):
        np.testing.assert_array_equal(actual, expected)


def test_concatenated_changes_list_the_added_and_the_removed_events():
    history, events = History(create_schema()), sample_events(np.random.default_rng(0), 50)
    change = HistoryChange.concatenate([history.add_events(events, HASHES), history.remove_before(5)])
    assert to_dict(change.added, False) == to_dict(events, False)
    assert to_dict(change.removed, False) == to_dict(events.select(events.times < 5), False)
    assert history.remove_before(5).is_empty
