"""The indexes of a history that only temporal models need: each node's events, and all events, by time."""

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, IndexArray, ensure_capacity
from nodekin_graph.events import Events
from nodekin_graph.temporal import treaps
from nodekin_graph.temporal.history import History, HistoryChange
from nodekin_graph.temporal.time_order import TimeOrder


class EntryIndex:
    """Orders each node's entries by time and then by event key, so the order of insertion has no effect.

    An *entry* is an event as seen from one endpoint, its destination. Entry 0 is the null entry. The initial
    entries are numbered in the order of `history.events`, on which a checkpoint's memory depends. A number is
    never reused, and the arrays have spare capacity.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self.count = 1  # of entries, including the null entry and the removed ones
        # By entry:
        self.destinations = np.zeros(1, np.int32)
        self.neighbors = np.zeros(1, np.int32)
        self.slots = np.zeros(1, np.uint8)
        self.times = np.full(1, -np.inf)
        self.event_indexes = np.zeros(1, np.int32)
        self._keys = np.zeros(1, np.uint64)
        self._links = np.zeros((1, 3), np.int32)
        self._first_entries = np.zeros(1, np.int32)  # by event index
        self._node_entries = np.zeros((0, 2), np.int32)
        events, indexes = history.sort_events()
        self.order = TimeOrder(events.times, indexes)
        self._append_entries(events, indexes)
        treaps.build_treaps(self._treaps, self.count)

    def apply_change(self, change: HistoryChange) -> None:
        """Applies a change that was just made to the history."""
        if len(change.added_indexes):
            start = self.count
            self._append_entries(change.added, change.added_indexes)
            treaps.insert_entries(self._treaps, np.arange(start, self.count))
            self.order.insert_events(change.added.times, change.added_indexes)
        if len(change.removed_indexes):
            treaps.remove_entries(self._treaps, self.get_event_entries(change.removed_indexes))
            self.order.remove_events(change.removed.times, change.removed_indexes)

    def get_event_entries(self, event_indexes: Array) -> IndexArray:
        """Returns the one or two entries of each event, even of a removed one."""
        entries = self._first_entries[event_indexes].astype(np.int64)
        has_reverse = self._has_reverse_entry(self.neighbors[entries], self.destinations[entries])
        return np.concatenate([entries, entries[has_reverse] + 1])

    def get_entries_before(
        self, nodes: IndexArray, times: Array, max_entries: int, min_times: Array | None = None
    ) -> IndexArray:
        """Returns [nodes, max_entries]: each node's newest entries in [min_time, time), padded with 0."""
        min_times = np.full(len(nodes), -np.inf) if min_times is None else min_times
        return treaps.collect_entries(
            self.times, self._links, self._node_entries, nodes, times, min_times, max_entries
        )

    def get_destinations(self, entries: IndexArray) -> IndexArray:
        """Returns the node to which each entry belongs."""
        return self.destinations[entries].astype(np.int64)

    def find_heads(self, entries: IndexArray) -> IndexArray:
        """Returns the distinct newest entries with the destination and the time of one of `entries`."""
        times = self.times[entries]
        heads = self.get_entries_before(self.get_destinations(entries), np.nextafter(times, np.inf), 1, times)
        return np.unique(heads[heads > 0])

    @property
    def _treaps(self) -> treaps.Treaps:
        return treaps.Treaps(self.destinations, self.times, self._keys, self._links, self._node_entries)

    def _has_reverse_entry(self, sources: Array, targets: Array) -> BoolArray:
        return np.asarray((sources != targets) & (not self.history.schema.directed))

    def _append_entries(self, events: Events, event_indexes: IndexArray) -> None:
        """Appends an entry for each event's target and then, if undirected, for its distinct source."""
        schema, start = self.history.schema, self.count
        has_reverse = self._has_reverse_entry(events.sources, events.targets)
        forward_entries = start + np.arange(len(has_reverse)) + np.cumsum(has_reverse) - has_reverse
        reverse_entries = forward_entries[has_reverse] + 1
        self.count += len(forward_entries) + len(reverse_entries)
        channels = schema.forward_channels[events.relations]
        keys = events.compute_keys(schema, self.history.hashes)

        def append_column(column: Array, forward_values: Array, reverse_values: Array) -> Array:
            column = ensure_capacity(column, self.count)
            column[forward_entries], column[reverse_entries] = forward_values, reverse_values[has_reverse]
            return column

        self.destinations = append_column(self.destinations, events.targets, events.sources)
        self.neighbors = append_column(self.neighbors, events.sources, events.targets)
        self.slots = append_column(self.slots, schema.slots[channels], schema.mirror_slots[channels])
        self.times = append_column(self.times, events.times, events.times)
        self.event_indexes = append_column(self.event_indexes, event_indexes, event_indexes)
        self._keys = append_column(self._keys, keys, keys)
        self._links = ensure_capacity(self._links, self.count)
        self._first_entries = ensure_capacity(self._first_entries, int(event_indexes.max(initial=0)) + 1)
        self._first_entries[event_indexes] = forward_entries
        node_count = int(self.destinations[start : self.count].max(initial=0)) + 1
        self._node_entries = ensure_capacity(self._node_entries, node_count)
