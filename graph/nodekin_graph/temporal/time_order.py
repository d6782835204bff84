"""The events of a history in order of time, from which ages in events are counted."""

import numpy as np

from nodekin_graph.arrays import Array, IndexArray, ensure_capacity, jit


class TimeOrder:
    """A sorted array of event indexes. Events with equal times are in order of insertion.

    An insertion moves only the strictly later events, and a removal those towards the nearer end.
    """

    def __init__(self, times: Array, indexes: IndexArray) -> None:
        """`times` must be sorted."""
        self._times, self._indexes = times.copy(), indexes.astype(np.int32)
        self._start, self._stop = 0, len(times)

    @property
    def times(self) -> Array:
        """The time of each event."""
        return self._times[self._start : self._stop]

    @property
    def indexes(self) -> Array:
        """The index of each event in its history."""
        return self._indexes[self._start : self._stop]

    def count_events_after(self, time: float) -> int:
        """Returns the number of events strictly after `time`."""
        return self._stop - self._start - int(self.times.searchsorted(time, "right"))

    def insert_events(self, times: Array, indexes: IndexArray) -> None:
        """Inserts one or more events."""
        order, stop = np.argsort(times, kind="stable"), self._stop + len(times)
        self._times, self._indexes = ensure_capacity(self._times, stop), ensure_capacity(self._indexes, stop)
        self._stop = stop
        _merge_events(self.times, self.indexes, times[order], indexes[order])

    def remove_events(self, times: Array, indexes: IndexArray) -> None:
        """Removes one or more distinct events."""
        distinct_times = np.unique(times)
        starts = self.times.searchsorted(distinct_times)
        lengths = self.times.searchsorted(distinct_times, "right") - starts
        positions = np.arange(lengths.sum()) + (starts - np.cumsum(lengths) + lengths).repeat(lengths)
        positions = positions[np.isin(self.indexes[positions], indexes)]
        self.times[positions] = np.nan
        if positions[-1] < len(self.times) - positions[0]:
            _compact_events(self.times, self.indexes, positions[-1], -1, -1)
            self._start += len(positions)
        else:
            _compact_events(self.times, self.indexes, positions[0], len(self.times), 1)
            self._stop -= len(positions)


@jit
def _merge_events(times: Array, indexes: Array, new_times: Array, new_indexes: IndexArray) -> None:
    """Merges sorted new events into sorted arrays, whose last `len(new_times)` elements are unused."""
    source_index = len(times) - len(new_times) - 1
    for row in range(len(new_times) - 1, -1, -1):
        while source_index >= 0 and times[source_index] > new_times[row]:
            times[source_index + row + 1], indexes[source_index + row + 1] = (
                times[source_index],
                indexes[source_index],
            )
            source_index -= 1
        times[source_index + row + 1], indexes[source_index + row + 1] = new_times[row], new_indexes[row]


@jit
def _compact_events(times: Array, indexes: Array, start: int, stop: int, step: int) -> None:
    """Moves the events in range(start, stop, step) towards `start`, over those whose time is NaN."""
    destination_index = start
    for source_index in range(start, stop, step):
        if not np.isnan(times[source_index]):
            times[destination_index], indexes[destination_index] = times[source_index], indexes[source_index]
            destination_index += step
