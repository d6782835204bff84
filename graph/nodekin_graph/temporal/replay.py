"""Tracks which memory versions of a TGN are stale, and divides their replay into steps."""

import numpy as np

from nodekin_graph.arrays import Array
from nodekin_graph.temporal.time_order import TimeOrder


class ReplayQueue:
    """Yields the events whose versions are stale, in order of time. Events may change between steps.

    A *pass* moves a cursor up to the time that was the latest at its start. A change behind the cursor waits
    for the next pass, which starts at the earliest such change, so consecutive late events share one replay.
    """

    def __init__(self, order: TimeOrder) -> None:
        self._order = order
        self._cursor = np.inf  # the current pass has yet to replay the events strictly after this time
        self._simultaneous_events = np.empty(0, np.int32)  # the remaining events at the cursor's time
        self._stop_time = -np.inf  # of the current pass
        self._next_cursor = np.inf  # at which the next pass starts

    @property
    def size(self) -> int:
        """The number of events that are queued for replay."""
        start_time = min(self._cursor, self._next_cursor)
        return len(self._simultaneous_events) + self._order.count_events_after(start_time)

    @property
    def is_in_pass(self) -> bool:
        """Whether the current pass has more events."""
        count_events_after = self._order.count_events_after
        return len(self._simultaneous_events) > 0 or count_events_after(self._cursor) > count_events_after(
            self._stop_time
        )

    def invalidate_after(self, time: float) -> None:
        """Records that the versions strictly after `time` are stale."""
        if time < self._cursor and self._order.count_events_after(time):
            self._next_cursor = min(self._next_cursor, time)

    def start_pass(self) -> None:
        """Starts a pass that covers every stale version, in place of the current one."""
        self._cursor, self._next_cursor = min(self._cursor, self._next_cursor), np.inf
        self._stop_time = self._order.times[-1] if len(self._order.times) else -np.inf

    def take_events(self, max_event_count: int) -> Array:
        """Returns the pass's next event indexes, or none at its end. Replay them before the next write.

        Some of the events may have been removed.
        """
        if not len(self._simultaneous_events):
            events = self._advance_cursor(max_event_count)
            if len(events) <= max_event_count:
                return events
            self._simultaneous_events = events.copy()
        events, self._simultaneous_events = np.split(self._simultaneous_events, [max_event_count])
        return events

    def _advance_cursor(self, max_event_count: int) -> Array:
        """Moves the cursor past at most `max_event_count` events, or else past all the events of one time."""
        times = self._order.times
        start = stop = int(times.searchsorted(self._cursor, "right"))
        if start < len(times) and times[start] <= self._stop_time:
            stop = len(times)
            if start + max_event_count < stop:
                stop = int(times.searchsorted(times[start + max_event_count]))
            stop = max(stop, int(times.searchsorted(times[start], "right")))
            self._cursor = times[stop - 1]
        if stop == len(times) and stop - start <= max_event_count:
            self._cursor = np.inf  # later events are computed from exact versions
        return self._order.indexes[start:stop]
