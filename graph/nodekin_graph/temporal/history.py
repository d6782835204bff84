"""The mutable set of a store's events. It does not depend on a model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, HashArray, IndexArray, ensure_capacity, jit
from nodekin_graph.events import Events
from nodekin_graph.schema import Schema
from nodekin_graph.temporal.event_tables import RELATION, SOURCE, TARGET, EventTable, PairTable

BLOCK_EVENTS = 256  # consecutive event indexes whose earliest and latest times are tracked
MAX_INDEX = 2**31 - 1  # of an event, or of a temporal model's entry, of which each event has two
_NO_INDEXES = np.empty(0, np.int64)


class HistoryChange(NamedTuple):
    """The effect of one operation on a `History`. The indexes identify events within that history."""

    added: Events  # the distinct events that were absent, in the order of the write
    removed: Events  # the distinct events that were present
    added_indexes: IndexArray
    removed_indexes: IndexArray
    updated_indexes: IndexArray  # the events that were present, and whose features were replaced

    @property
    def is_empty(self) -> bool:
        return not (len(self.added_indexes) or len(self.removed_indexes) or len(self.updated_indexes))

    @classmethod
    def concatenate(cls, changes: Sequence[HistoryChange]) -> HistoryChange:
        """Returns the effect of one or more consecutive operations. An event may be added and removed."""
        added_events, removed_events, *index_arrays = zip(*changes)
        return cls(
            Events.concatenate(added_events),
            Events.concatenate(removed_events),
            *map(np.concatenate, index_arrays),
        )


class History:
    """A set of events, indexed by identity, by pair, by node and by time.

    An operation's amortized cost is proportional to the events that it names or removes, whatever their
    times. A removed event keeps its storage until a new history is built from `events`, as a checkpoint does.
    Lookups and removals treat a negative node index as absent. `hashes` has one element for each node.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.count = 0  # of events
        self.count_by_relation: IndexArray = np.zeros(len(schema.relations), np.int64)
        self.earliest = np.inf  # the time of the earliest event, or infinity if there is none
        self.latest = -np.inf  # the time of the latest event, or negative infinity if there is none
        self.hashes: HashArray = np.empty(0, np.uint64)  # covers every endpoint
        self.features = np.zeros((1, len(schema.event_columns)), np.float32)  # by event index
        self._is_reversed: BoolArray = np.zeros(1, np.bool_)  # whether an event's source is its pair's target
        self._pairs = PairTable()
        self._table = EventTable()
        self._block_min_times, self._block_max_times = np.empty(0), np.empty(0)
        self._is_symmetric = np.array(list(map(schema.is_symmetric, schema.relations)), np.bool_)
        self._no_events = Events.create_empty(len(schema.event_columns))

    @classmethod
    def from_events(cls, schema: Schema, events: Events, hashes: HashArray) -> History:
        """Returns a history of `events`, which may be in any order and contain duplicates."""
        history = cls(schema)
        history._insert_events(events, hashes)
        return history

    @property
    def now(self) -> float:
        """The smallest time after the latest event, or 0 if there is no event."""
        return math.nextafter(self.latest, math.inf) if self.count else 0.0

    @property
    def requires_times(self) -> bool:
        """Whether a write must specify times: the schema is temporal, and no event supplies a default."""
        return self.schema.temporal and not self.count

    @property
    def default_time(self) -> float:
        """The time of an event that has none: `latest`, or without events NaN, so that it is not stored.

        If `requires_times`, it is 0, because log replay applies a write without validating it.
        """
        if self.count:
            return self.latest
        return 0.0 if self.requires_times else math.nan

    @property
    def free_index_count(self) -> int:
        """The number of unused 32-bit event indexes. A removal frees no index."""
        return MAX_INDEX // (2 if self.schema.temporal else 1) - self._table.row_count

    @property
    def events(self) -> Events:
        """A copy of all events, sorted by time and then by key. Its cost is proportional to their number."""
        return self.sort_events()[0]

    def sort_events(self) -> tuple[Events, IndexArray]:
        """Returns `events`, and the index of each."""
        indexes = np.flatnonzero(~np.isnan(self._table.times[: self._table.row_count]))
        events = self.get_events(indexes)
        order = events.compute_order(events.compute_keys(self.schema, self.hashes))
        return events.select(order), indexes[order]

    def copy_events(self) -> Events:
        """Returns all events, in the order in which they were added."""
        return self.get_events(np.flatnonzero(~np.isnan(self._table.times[: self._table.row_count])))

    def copy_times(self) -> Array:
        """Returns the time of each event, in no particular order."""
        times = self._table.times[: self._table.row_count]
        return times[~np.isnan(times)]

    def get_events(self, indexes: Array) -> Events:
        """Returns the events at `indexes`. The time of a removed event is NaN."""
        rows = self._pairs.rows.take(self._table.pairs[indexes], axis=0)
        sources, targets, relations = (
            rows[:, column].astype(np.int64) for column in (SOURCE, TARGET, RELATION)
        )
        if (is_reversed := self._is_reversed[indexes]).any():
            sources, targets = np.where(is_reversed, [targets, sources], [sources, targets])
        return Events(sources, targets, relations, self._table.times[indexes], self.features[indexes])

    def contains_events(self, events: Events) -> BoolArray:
        """Returns a mask of the events that are stored, with any features."""
        return self._find_events(events) > 0

    def count_pair_events(
        self, sources: IndexArray, targets: IndexArray, relations: IndexArray
    ) -> IndexArray:
        """Returns the number of events of each pair."""
        return self._table.counts_by_pair[self._find_pairs(sources, targets, relations)].astype(np.int64)

    def add_events(self, events: Events, hashes: HashArray) -> HistoryChange:
        """Adds events of any time. The last copy of a repeated event determines its features."""
        start = self._table.row_count
        updated_indexes = self._insert_events(events, hashes)
        indexes = np.arange(start, self._table.row_count)
        return HistoryChange(self.get_events(indexes), self._no_events, indexes, _NO_INDEXES, updated_indexes)

    def remove_events(self, events: Events, hashes: HashArray) -> HistoryChange:
        """Removes those of `events` that are stored. Their features are ignored."""
        self.hashes = hashes
        indexes = self._find_events(events)
        return self._remove_indexes(np.unique(indexes[indexes > 0]))

    def remove_pairs(self, sources: IndexArray, targets: IndexArray, relations: IndexArray) -> HistoryChange:
        """Removes all events of each pair."""
        pairs = np.unique(self._find_pairs(sources, targets, relations))
        return self._remove_indexes(self._table.find_pair_events(pairs))

    def remove_nodes(self, nodes: IndexArray) -> HistoryChange:
        """Removes all events of which one of `nodes` is an endpoint."""
        pairs = np.unique(self._pairs.find_incident_pairs(nodes))
        return self._remove_indexes(self._table.find_pair_events(pairs))

    def remove_before(self, time: float) -> HistoryChange:
        """Removes all events strictly before `time`."""
        if time <= self.earliest:
            return self._remove_indexes(_NO_INDEXES)
        blocks = np.flatnonzero(self._block_min_times[: self._block_count] < time)
        indexes = (blocks[:, None] * BLOCK_EVENTS + np.arange(BLOCK_EVENTS)).ravel()
        indexes = indexes[indexes < self._table.row_count]
        return self._remove_indexes(indexes[self._table.times[indexes] < time])

    @property
    def _block_count(self) -> int:
        return -(-self._table.row_count // BLOCK_EVENTS)

    def _build_pair_keys(self, sources: IndexArray, targets: IndexArray, relations: IndexArray) -> IndexArray:
        """Returns the keys of a `PairTable`. A symmetric relation's lower node index is the source."""
        keys = np.empty((len(sources), 3), np.int64)
        keys[:, SOURCE], keys[:, TARGET], keys[:, RELATION] = sources, targets, relations
        rows = np.flatnonzero(self._is_symmetric[relations] & (sources > targets))
        keys[rows, SOURCE], keys[rows, TARGET] = targets[rows], sources[rows]
        return keys

    def _find_pairs(self, sources: IndexArray, targets: IndexArray, relations: IndexArray) -> IndexArray:
        return self._pairs.find_pairs(self._build_pair_keys(sources, targets, relations))

    def _find_events(self, events: Events) -> IndexArray:
        return self._table.find_events(self._find_pairs(*events[:3]), events.times)

    def _insert_events(self, events: Events, hashes: HashArray) -> IndexArray:
        """Stores `events`, and returns the indexes of the previously stored ones whose features changed."""
        self.hashes = hashes
        if not len(events.times):
            return _NO_INDEXES
        table, start = self._table, self._table.row_count
        keys = self._build_pair_keys(*events[:3])
        pairs = self._pairs.add_pairs(keys, int(keys.max()) + 1)
        indexes = table.add_events(pairs, events.times, self._pairs.row_count)
        self._is_reversed = ensure_capacity(self._is_reversed, table.row_count)
        self._is_reversed[indexes] = keys[:, SOURCE] != events.sources
        self._record_counts(self._pairs.rows[table.pairs[start : table.row_count], RELATION], 1)
        self._update_blocks(np.arange(start // BLOCK_EVENTS, self._block_count))
        self.earliest = min(self.earliest, float(events.times.min()))
        self.latest = max(self.latest, float(events.times.max()))
        self.features = ensure_capacity(self.features, table.row_count)
        if not self.schema.event_columns:
            return _NO_INDEXES
        repeated_indexes = np.unique(indexes[indexes < start])
        previous_features = self.features[repeated_indexes]
        self.features[indexes] = events.features  # numpy assigns the last value of a repeated index
        return np.asarray(
            repeated_indexes[(self.features[repeated_indexes] != previous_features).any(axis=1)]
        )

    def _remove_indexes(self, indexes: IndexArray) -> HistoryChange:
        """Removes distinct stored events."""
        removed_events = self.get_events(indexes)
        if len(indexes):
            self._table.remove_events(indexes)
            self._record_counts(removed_events.relations, -1)
            self._update_blocks(np.unique(indexes // BLOCK_EVENTS))
            if removed_events.times.min() == self.earliest:
                self.earliest = float(self._block_min_times[: self._block_count].min())
            if removed_events.times.max() == self.latest:
                self.latest = float(self._block_max_times[: self._block_count].max())
        return HistoryChange(self._no_events, removed_events, _NO_INDEXES, indexes, _NO_INDEXES)

    def _record_counts(self, relations: Array, sign: int) -> None:
        self.count += sign * len(relations)
        self.count_by_relation += sign * np.bincount(relations, minlength=len(self.count_by_relation))

    def _update_blocks(self, blocks: IndexArray) -> None:
        self._block_min_times = ensure_capacity(self._block_min_times, self._block_count)
        self._block_max_times = ensure_capacity(self._block_max_times, self._block_count)
        times = self._table.times[: self._table.row_count]
        _compute_block_bounds(times, blocks, self._block_min_times, self._block_max_times)


@jit
def _compute_block_bounds(times: Array, blocks: IndexArray, min_times: Array, max_times: Array) -> None:
    """Sets the earliest and the latest time of each of `blocks`, ignoring NaN."""
    for block in blocks:
        min_time, max_time = np.inf, -np.inf
        for time in times[block * BLOCK_EVENTS : (block + 1) * BLOCK_EVENTS]:
            if not np.isnan(time):
                min_time, max_time = min(min_time, time), max(max_time, time)
        min_times[block], max_times[block] = min_time, max_time
