"""The events of a mutable graph, and the rules that decide which events of a write are stored."""

from typing import cast

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, IndexArray
from nodekin_graph.events import MAX_TIME, Events
from nodekin_graph.ids import IdTable
from nodekin_graph.schema import Schema
from nodekin_graph.temporal.history import HistoryChange
from nodekin_server.commands import Change, Pairs
from nodekin_server.mutable_graph.pair_history import PairHistory
from nodekin_server.mutable_graph.stream_state import StreamState
from nodekin_server.mutable_graph.tombstone_set import TombstoneSet
from nodekin_server.mutable_graph.undated_edges import UndatedEdges

# The time of a deletion in a store that has never had a clock, until its first timed write replaces it.
_PENDING_DELETION_TIME = -2 * MAX_TIME


class MutableEvents:
    """A store's `History` with its clock and retention cut. Each method depends only on the log."""

    def __init__(
        self,
        schema: Schema,
        ids: IdTable,
        events: Events,
        tombstones: TombstoneSet,
        stream_state: StreamState,
    ) -> None:
        self.history = cast(PairHistory, PairHistory.from_events(schema, events, ids.hashes))
        self.cut_time = stream_state.cut_time  # No event is earlier. Negative infinity means no cut.
        self.max_clock = max(stream_state.max_clock, self.history.latest)
        self.undated_edges = UndatedEdges(schema, ids, stream_state.undated_edge_keys)
        self._schema = schema
        self._ids = ids
        self._tombstones = tombstones

    @property
    def deletion_time(self) -> float:
        """The default time of a deletion: `max_clock`, or a placeholder if the store has had no clock."""
        return max(self.max_clock, _PENDING_DELETION_TIME)

    def date_pending_deletions(self, events: Events) -> None:
        """If `max_clock` is unset, sets it and the placeholder deletion times to the latest event time."""
        if self.max_clock == -np.inf and not np.isnan(events.times).all():
            self.max_clock = float(np.nanmax(events.times))
            self._tombstones.replace_times(-np.inf, _PENDING_DELETION_TIME, self.max_clock)

    def get_skipped_mask(self, change: Change, events: Events) -> BoolArray:
        """Returns the mask of the `events` of `change` that precede the cut or an endpoint's deletion.

        An event whose time is NaN is ordered after every earlier write, so it is never skipped.
        """
        deletion_times = self._tombstones.get_times(self._ids.compute_hashes(change.ids, change.types))
        latest_deletions = np.maximum(deletion_times[events.sources], deletion_times[events.targets])
        return np.asarray((events.times <= latest_deletions) | (events.times < self.cut_time))

    def add_events(self, events: Events, has_edge: BoolArray) -> HistoryChange:
        """Stores those of `events` whose relation is timed. A time of NaN becomes `History.default_time`.

        `has_edge` is the mask of the events whose edge existed before the write.
        """
        history = self.history
        is_stored = self._schema.timed_relations[events.relations]
        if (is_undated := np.isnan(events.times)).any():
            events = events._replace(times=np.where(is_undated, history.default_time, events.times))
            is_stored &= ~np.isnan(events.times)
        if (has_edge := has_edge & is_stored).any():
            existing_edge_events = events.select(has_edge)
            self.undated_edges.add_edges(
                existing_edge_events.select(history.count_pair_events(*existing_edge_events[:3]) == 0)
            )
        return history.add_events(events if is_stored.all() else events.select(is_stored), self._ids.hashes)

    def remove_pairs(self, pairs: Pairs) -> HistoryChange:
        """Removes every event of `pairs`."""
        events = pairs.to_events(self._schema, np.zeros(len(pairs.channels)))
        history_change = self.history.remove_pairs(*events[:3])
        self.undated_edges.remove_edges(history_change.removed)
        return history_change

    def remove_nodes(self, nodes: IndexArray) -> HistoryChange:
        """Removes every event of `nodes`."""
        history_change = self.history.remove_nodes(nodes)
        self.undated_edges.remove_edges(history_change.removed)
        return history_change

    def release_emptied_pairs(self, removed_events: Events) -> Pairs:
        """Returns the edges of `removed_events` whose event count is now 0, possibly with duplicates.

        An edge that was undated before its first event is omitted, and reverts to an undated edge.
        """
        events = removed_events.select(self.history.count_pair_events(*removed_events[:3]) == 0)
        events = events.select(~self.undated_edges.remove_edges(events))
        channels = self._schema.forward_channels[events.relations]
        return Pairs(events.targets, events.sources, channels, np.ones(len(channels), np.float32))

    def record_clock(self, previous_clock: float) -> None:
        """Updates the times that depend on the clock, after a write that started at `previous_clock`.

        `cut_time` decreases with the clock, because an invalid time may have advanced it. `max_clock` and the
        deletion times decrease only after a time in the wrong unit, which would skip all later events.
        """
        clock = self.history.latest
        if clock < previous_clock:
            self.cut_time -= previous_clock - clock
        self.max_clock = max(self.max_clock, clock)
        if self.max_clock > (max_time := get_max_plausible_time(clock)):  # It is infinite without events.
            self.max_clock = clock
            self._tombstones.replace_times(max_time, np.inf, clock)


def get_max_plausible_time(magnitude: float) -> float:
    """Returns a bound that separates seconds of this `magnitude` from the same times in milliseconds."""
    return 100 * max(abs(magnitude), 1000)


def drop_events(change: Change, events: Events, is_dropped: BoolArray) -> Change:
    """Returns `change` without the `events` in `is_dropped`, their edges, and any unreferenced ids."""
    pairs, events = change.pairs.select(~is_dropped), events.select(~is_dropped)
    is_referenced = np.arange(len(change.types)) < change.upserted_count
    is_referenced[events.sources] = is_referenced[events.targets] = True
    new_indexes = np.cumsum(is_referenced) - 1
    return change._replace(
        ids=_select_packed_ids(change.ids, is_referenced),
        types=change.types[is_referenced],
        pairs=pairs.map_endpoints(new_indexes),
        events=events._replace(sources=new_indexes[events.sources], targets=new_indexes[events.targets]),
    )


def _select_packed_ids(packed_ids: Array, mask: BoolArray) -> Array:
    return packed_ids[mask.repeat(np.diff(np.flatnonzero(packed_ids == 0), prepend=-1))]
