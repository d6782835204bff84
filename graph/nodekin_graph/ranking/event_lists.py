"""Each node's events in time order, in arrays that a compiled kernel can read."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import sort_by_keys
from nodekin_graph.arrays import Array, HashArray, IndexArray, ensure_capacity, jit, jit_inline
from nodekin_graph.ranking.interactions import Interactions


class EventLists(NamedTuple):
    """The list of node n is the `lengths[n]` entries from `starts[n]`.

    It is sorted by time and then by a hash of the neighbor's id, so it depends only on the set of events.
    """

    starts: IndexArray
    lengths: Array  # int32
    neighbors: Array  # int32
    kinds: Array  # uint8
    times: Array  # float64


class MutableEventLists:
    """Lists the events of each query. A full list moves to the end of the arrays, with more capacity.

    A write with k events costs O(k log k), plus the entries that follow them in their lists.
    """

    def __init__(self) -> None:
        dtypes = (np.int64, np.int32, np.int32, np.uint8, np.float64)
        self.lists = EventLists._make(np.zeros(0, dtype) for dtype in dtypes)
        self._capacities = np.zeros(0, np.int32)
        self._entry_count = 0

    def ensure_node_capacity(self, node_count: int) -> None:
        """Ensures that the first `node_count` nodes have lists."""
        if node_count > len(self._capacities):
            self._capacities, starts, lengths = (
                ensure_capacity(array, node_count) for array in (self._capacities, *self.lists[:2])
            )
            self.lists = EventLists(starts, lengths, *self.lists[2:])

    def add_events(self, events: Interactions, hashes: HashArray) -> None:
        """Inserts events of any time."""
        events = _sort_events(events, hashes)
        while True:
            entry_count = _merge_events(self.lists, self._capacities, self._entry_count, events, hashes)
            if entry_count <= len(self.lists.times):
                self._entry_count = entry_count
                return
            entries = (ensure_capacity(array, entry_count + entry_count // 8) for array in self.lists[2:])
            self.lists = EventLists(*self.lists[:2], *entries)

    def remove_events(self, events: Interactions, hashes: HashArray) -> None:
        """Removes events that are in the lists."""
        _remove_events(self.lists, _sort_events(events, hashes))


def _sort_events(events: Interactions, hashes: HashArray) -> Interactions:
    """Returns `events` grouped by query, in the order of the lists."""
    if (events.times[1:] < events.times[:-1]).any():
        events = events.select(np.argsort(events.times))
    # Sorting plain integers is several times faster than a stable argsort.
    order = np.sort(events.queries << 32 | np.arange(len(events.queries))) & 0xFFFFFFFF
    _sort_ties(events, hashes, order)
    return events.select(order)


@jit_inline
def _compute_tie_key(hashes: HashArray, neighbor: int, kind: int) -> np.uint64:
    return np.uint64(hashes[neighbor] << np.uint64(2)) | np.uint64(kind)


@jit
def _sort_ties(events: Interactions, hashes: HashArray, order: IndexArray) -> None:
    """Sorts each run of `order` whose events have the same query and time."""
    queries, items, kinds, times = events
    start = 0
    for stop in range(1, len(order) + 1):
        first, following = order[start], order[min(stop, len(order) - 1)]
        if stop < len(order) and queries[following] == queries[first] and times[following] == times[first]:
            continue
        if stop - start > 1:
            keys = np.empty(stop - start, np.uint64)
            for offset, event in enumerate(order[start:stop]):
                keys[offset] = _compute_tie_key(hashes, items[event], kinds[event])
            sort_by_keys(keys, order[start:stop])
        start = stop


@jit
def _find_run_end(nodes: IndexArray, start: int) -> int:
    stop = start + 1
    while stop < len(nodes) and nodes[stop] == nodes[start]:
        stop += 1
    return stop


@jit
def _merge_events(
    lists: EventLists, capacities: Array, entry_count: int, events: Interactions, hashes: HashArray
) -> int:
    """Merges sorted events into the lists, and returns the new entry count.

    If that count exceeds the length of the entry arrays, nothing is changed.
    """
    starts, lengths, neighbors, kinds, times = lists
    required_count, start = entry_count, 0
    while start < len(events.times):
        node, stop = events.queries[start], _find_run_end(events.queries, start)
        if lengths[node] + stop - start > capacities[node]:
            required_count += lengths[node] * 3 // 2 + stop - start
        start = stop
    if required_count > len(times):
        return required_count
    start = 0
    while start < len(events.times):
        node, stop = events.queries[start], _find_run_end(events.queries, start)
        if lengths[node] + stop - start > capacities[node]:
            for offset in range(lengths[node]):
                source, entry = starts[node] + offset, entry_count + offset
                neighbors[entry], kinds[entry], times[entry] = neighbors[source], kinds[source], times[source]
            starts[node], capacities[node] = entry_count, lengths[node] * 3 // 2 + stop - start
            entry_count += capacities[node]
        source = starts[node] + lengths[node] - 1
        lengths[node] += stop - start
        entry = starts[node] + lengths[node] - 1
        for event in range(stop - 1, start - 1, -1):
            item, kind, time = events.items[event], events.kinds[event], events.times[event]
            while source >= starts[node] and times[source] >= time:
                if times[source] == time and (
                    _compute_tie_key(hashes, neighbors[source], kinds[source])
                    <= _compute_tie_key(hashes, item, kind)
                ):
                    break
                neighbors[entry], kinds[entry], times[entry] = neighbors[source], kinds[source], times[source]
                source, entry = source - 1, entry - 1
            neighbors[entry], kinds[entry], times[entry] = item, kind, time
            entry -= 1
        start = stop
    return entry_count


@jit
def _remove_events(lists: EventLists, events: Interactions) -> None:
    starts, lengths, neighbors, kinds, times = lists
    event = 0
    while event < len(events.times):
        node, stop = events.queries[event], _find_run_end(events.queries, event)
        entry = find_first_entry(lists, node, events.times[event])
        for source in range(entry, starts[node] + lengths[node]):
            if (
                event < stop
                and times[source] == events.times[event]
                and neighbors[source] == events.items[event]
                and kinds[source] == events.kinds[event]
            ):
                event += 1
            else:
                neighbors[entry], kinds[entry], times[entry] = neighbors[source], kinds[source], times[source]
                entry += 1
        lengths[node], event = entry - starts[node], stop


@jit_inline
def find_first_entry(lists: EventLists, node: int, time: float) -> int:
    """Returns the first entry of a node's list that is not before `time`, or the end of the list."""
    low = lists.starts[node]
    high = low + lists.lengths[node]
    while low < high:
        middle = (low + high) // 2
        if lists.times[middle] < time:
            low = middle + 1
        else:
            high = middle
    return int(low)
