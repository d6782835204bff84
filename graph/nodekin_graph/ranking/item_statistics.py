"""Each item's link counts and time-decayed event counts, as one row of a float64 table."""

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, IndexArray, jit, jit_inline
from nodekin_graph.ranking.event_lists import EventLists
from nodekin_graph.ranking.interactions import TARGET, Interactions, sample_neighbors

HALF_LIFE_COUNT = 5
TARGET_HALF_LIFE = 3  # the index of the half-life at which target events are also counted separately
# The columns. The decayed counts are valid at LAST_TIME, so an item without new events needs no update.
LINK_COUNT, TARGET_LINK_COUNT, EVENT_COUNT, FIRST_TIME, LAST_TIME, DECAYED_TARGET_COUNT, DECAYED_COUNTS = (
    range(7)
)


def allocate_statistics(node_count: int, half_lives: Array) -> Array:
    """Returns the rows of items without links. Without `half_lives`, they have only the link counts."""
    return np.zeros((node_count, DECAYED_COUNTS + len(half_lives) if len(half_lives) else EVENT_COUNT))


@jit
def count_links(statistics: Array, adjacency: Adjacency, slot_kinds: Array, items: IndexArray) -> None:
    """Sets the link counts of `items` from their neighbor lists."""
    no_neighbors, no_kinds = np.empty(0, np.int64), np.empty(0, np.uint8)
    for item in items:
        _, link_count, target_count = sample_neighbors(adjacency, slot_kinds, item, no_neighbors, no_kinds)
        statistics[item, LINK_COUNT], statistics[item, TARGET_LINK_COUNT] = link_count, target_count


@jit_inline
def _count_event(statistics: Array, half_lives: Array, item: int, kind: int, time: float, sign: int) -> None:
    """Adds one event to an item's row if `sign` is 1, and subtracts it if `sign` is -1."""
    if not statistics[item, EVENT_COUNT]:
        statistics[item, FIRST_TIME] = statistics[item, LAST_TIME] = time
    age = statistics[item, LAST_TIME] - time
    for index, half_life in enumerate(half_lives):
        decay = np.exp2(-abs(age) / half_life)
        row_scale, increment = (decay, 1.0) if age < 0 else (1.0, sign * decay)
        column = DECAYED_COUNTS + index
        statistics[item, column] = statistics[item, column] * row_scale + increment
        if index == TARGET_HALF_LIFE:
            target_count = statistics[item, DECAYED_TARGET_COUNT] * row_scale + increment * (kind == TARGET)
            statistics[item, DECAYED_TARGET_COUNT] = max(target_count, 0.0)
    statistics[item, EVENT_COUNT] += sign
    statistics[item, FIRST_TIME] = min(statistics[item, FIRST_TIME], time)
    statistics[item, LAST_TIME] = max(statistics[item, LAST_TIME], time)


@jit
def count_events(statistics: Array, half_lives: Array, events: Interactions, sign: int) -> None:
    """Adds events of any time, or subtracts them if `sign` is -1. Call `update_time_range` after that."""
    for item, kind, time in zip(events.items, events.kinds, events.times):
        _count_event(statistics, half_lives, item, kind, time, sign)


@jit
def update_time_range(statistics: Array, half_lives: Array, lists: EventLists, items: IndexArray) -> None:
    """Completes a removal from the `lists` of `items`. An item that lost its last event is recounted.

    Subtraction would be inaccurate there, because the remaining events may have decayed to nearly zero.
    """
    for item in items:
        start = lists.starts[item]
        end = start + lists.lengths[item]
        if start < end and lists.times[end - 1] == statistics[item, LAST_TIME]:
            statistics[item, FIRST_TIME] = lists.times[start]
            continue
        statistics[item, EVENT_COUNT:] = 0
        for entry in range(start, end):
            _count_event(statistics, half_lives, item, lists.kinds[entry], lists.times[entry], np.int64(1))
