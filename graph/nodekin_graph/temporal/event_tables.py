"""Two hash tables with linear probing: the pairs that have had an event, and the events of those pairs.

Row 0 of each table is the null row, which marks an empty bucket and the end of a linked list. A row is never
reused, so its index stays valid. Rows and nodes are indexed by 32-bit integers.
"""

import numpy as np

from nodekin_graph.arrays import Array, IndexArray, ensure_capacity, jit

# The columns of `PairTable.rows`. The last two link the pairs of one source and those of one target.
SOURCE, TARGET, RELATION, NEXT_OF_SOURCE, NEXT_OF_TARGET = range(5)
MAX_LOAD_FACTOR = 0.7


class PairTable:
    """Assigns an index to each (source, target, relation), and lists the pairs of each node."""

    def __init__(self) -> None:
        self.row_count = 1
        self.rows = np.zeros((1, 5), np.int32)
        self._first_pairs = np.zeros((0, 2), np.int32)  # each node's first pair as source, and as target
        self._buckets = _allocate_buckets(1)

    def find_pairs(self, keys: IndexArray) -> IndexArray:
        """Returns the index of each row of `keys`, which is [pairs, 3], or 0 for an absent pair."""
        return _find_pairs(self._buckets, self.rows, keys)

    def add_pairs(self, keys: IndexArray, node_count: int) -> IndexArray:
        """Returns the index of each row of `keys`, and adds the absent pairs."""
        max_row_count = self.row_count + len(keys)
        self.rows = ensure_capacity(self.rows, max_row_count)
        self._first_pairs = ensure_capacity(self._first_pairs, node_count)
        if max_row_count > MAX_LOAD_FACTOR * len(self._buckets):
            self._buckets = _allocate_buckets(max_row_count)
            _rehash_pairs(self._buckets, self.rows, self.row_count)
        pairs, self.row_count = _add_pairs(self._buckets, self.rows, self._first_pairs, self.row_count, keys)
        return pairs

    def find_incident_pairs(self, nodes: IndexArray) -> IndexArray:
        """Returns the pairs of which one of `nodes` is an endpoint, possibly with duplicates."""
        first_pairs = self._first_pairs[nodes[(nodes >= 0) & (nodes < len(self._first_pairs))]]
        return np.concatenate(
            [
                _collect_lists(first_pairs[:, SOURCE], self.rows[:, NEXT_OF_SOURCE]),
                _collect_lists(first_pairs[:, TARGET], self.rows[:, NEXT_OF_TARGET]),
            ]
        )


class EventTable:
    """Assigns an index to each (pair, time), and lists the events of each pair.

    The time of a removed event is NaN, which no lookup or comparison matches.
    """

    def __init__(self) -> None:
        self.row_count = 1
        self.pairs = np.zeros(1, np.int32)
        self.times = np.full(1, np.nan)
        self.counts_by_pair = np.zeros(1, np.int32)
        self._next_events = np.zeros(1, np.int32)  # in the list of the event's pair
        self._first_events = np.zeros(1, np.int32)  # by pair
        self._buckets = _allocate_buckets(1)

    def find_events(self, pairs: IndexArray, times: Array) -> IndexArray:
        """Returns the index of each event, or 0 for an absent one."""
        return _find_events(self._buckets, self.pairs, self.times, pairs, times + 0.0)

    def add_events(self, pairs: IndexArray, times: Array, pair_count: int) -> IndexArray:
        """Returns the index of each event, and adds the absent ones. `pairs` are below `pair_count`."""
        max_row_count = self.row_count + len(pairs)
        self.pairs = ensure_capacity(self.pairs, max_row_count)
        self.times = ensure_capacity(self.times, max_row_count)
        self._next_events = ensure_capacity(self._next_events, max_row_count)
        self._first_events = ensure_capacity(self._first_events, pair_count)
        self.counts_by_pair = ensure_capacity(self.counts_by_pair, pair_count)
        if max_row_count > MAX_LOAD_FACTOR * len(self._buckets):
            self._buckets = _allocate_buckets(max_row_count)
            _rehash_events(self._buckets, self.pairs, self.times, self.row_count)
        start = self.row_count
        indexes, self.row_count = _add_events(
            self._buckets, self.pairs, self.times, start, pairs, times + 0.0
        )
        _link_events(
            self.pairs, self._next_events, self._first_events, self.counts_by_pair, start, self.row_count
        )
        return indexes

    def find_pair_events(self, pairs: IndexArray) -> IndexArray:
        """Returns the events of the distinct `pairs`."""
        indexes = _collect_lists(self._first_events[pairs], self._next_events)
        return indexes[~np.isnan(self.times[indexes])]

    def remove_events(self, indexes: IndexArray) -> None:
        """Removes distinct stored events."""
        pairs = self.pairs[indexes]
        self.times[indexes] = np.nan
        np.subtract.at(self.counts_by_pair, pairs, np.int32(1))
        self._first_events[pairs[self.counts_by_pair[pairs] == 0]] = 0


def _allocate_buckets(row_count: int) -> Array:
    """Returns empty buckets, a power of two, that `row_count` rows fill to at most a half."""
    return np.zeros(1 << (2 * row_count - 1).bit_length(), np.int32)


@jit
def hash_integers(first: int, second: int) -> int:
    """Returns a non-negative hash of two 64-bit integers."""
    value = np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second)
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((value ^ (value >> np.uint64(32))) & np.uint64(0x7FFFFFFFFFFFFFFF)))


@jit
def _find_pair_bucket(buckets: Array, rows: Array, source: int, target: int, relation: int) -> int:
    """Returns the bucket that holds the pair, or else the empty one in which it belongs."""
    mask = len(buckets) - 1
    bucket = hash_integers(source, relation * 2**32 + target) & mask
    while buckets[bucket]:
        pair = buckets[bucket]
        if rows[pair, SOURCE] == source and rows[pair, TARGET] == target and rows[pair, RELATION] == relation:
            break
        bucket = (bucket + 1) & mask
    return bucket


@jit
def _find_pairs(buckets: Array, rows: Array, keys: IndexArray) -> IndexArray:
    pairs = np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        pairs[index] = buckets[
            _find_pair_bucket(buckets, rows, keys[index, SOURCE], keys[index, TARGET], keys[index, RELATION])
        ]
    return pairs


@jit
def _add_pairs(
    buckets: Array, rows: Array, first_pairs: Array, row_count: int, keys: IndexArray
) -> tuple[IndexArray, int]:
    """Returns the index of each pair, and the new row count."""
    pairs = np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        source, target, relation = keys[index, SOURCE], keys[index, TARGET], keys[index, RELATION]
        bucket = _find_pair_bucket(buckets, rows, source, target, relation)
        if not buckets[bucket]:
            pair = row_count
            row_count += 1
            rows[pair, SOURCE], rows[pair, TARGET], rows[pair, RELATION] = source, target, relation
            rows[pair, NEXT_OF_SOURCE] = first_pairs[source, SOURCE]
            rows[pair, NEXT_OF_TARGET] = first_pairs[target, TARGET]
            buckets[bucket] = first_pairs[source, SOURCE] = first_pairs[target, TARGET] = pair
        pairs[index] = buckets[bucket]
    return pairs, row_count


@jit
def _rehash_pairs(buckets: Array, rows: Array, row_count: int) -> None:
    for pair in range(1, row_count):
        source, target, relation = rows[pair, SOURCE], rows[pair, TARGET], rows[pair, RELATION]
        buckets[_find_pair_bucket(buckets, rows, source, target, relation)] = pair


@jit
def _find_event_bucket(buckets: Array, event_pairs: Array, event_times: Array, pair: int, time: float) -> int:
    """Returns the bucket that holds the event, or else the empty one in which it belongs."""
    mask = len(buckets) - 1
    bucket = hash_integers(pair, int(np.float64(time).view(np.int64))) & mask
    while buckets[bucket]:
        event = buckets[bucket]
        if event_pairs[event] == pair and event_times[event] == time:
            break
        bucket = (bucket + 1) & mask
    return bucket


@jit
def _find_events(
    buckets: Array, event_pairs: Array, event_times: Array, pairs: IndexArray, times: Array
) -> IndexArray:
    events = np.empty(len(pairs), np.int64)
    for index, pair in enumerate(pairs):
        events[index] = buckets[_find_event_bucket(buckets, event_pairs, event_times, pair, times[index])]
    return events


@jit
def _add_events(
    buckets: Array, event_pairs: Array, event_times: Array, row_count: int, pairs: IndexArray, times: Array
) -> tuple[IndexArray, int]:
    """Returns the index of each event, and the new row count."""
    events = np.empty(len(pairs), np.int64)
    for index, pair in enumerate(pairs):
        bucket = _find_event_bucket(buckets, event_pairs, event_times, pair, times[index])
        if not buckets[bucket]:
            buckets[bucket] = row_count
            event_pairs[row_count], event_times[row_count] = pair, times[index]
            row_count += 1
        events[index] = buckets[bucket]
    return events, row_count


@jit
def _rehash_events(buckets: Array, event_pairs: Array, event_times: Array, row_count: int) -> None:
    for event in range(1, row_count):
        pair, time = event_pairs[event], event_times[event]
        if not np.isnan(time):
            buckets[_find_event_bucket(buckets, event_pairs, event_times, pair, time)] = event


@jit
def _link_events(
    event_pairs: Array, next_events: Array, first_events: Array, counts_by_pair: Array, start: int, stop: int
) -> None:
    """Inserts the events in range(start, stop) at the heads of their pairs' lists."""
    for event in range(start, stop):
        pair = event_pairs[event]
        next_events[event] = first_events[pair]
        first_events[pair] = event
        counts_by_pair[pair] += 1


@jit
def _collect_lists(first_rows: Array, next_rows: Array) -> IndexArray:
    """Returns the rows of the linked lists that start at `first_rows`."""
    row_count = 0
    for row in first_rows:
        while row:
            row_count += 1
            row = next_rows[row]
    rows = np.empty(row_count, np.int64)
    for row in first_rows:
        while row:
            row_count -= 1
            rows[row_count] = row
            row = next_rows[row]
    return rows
