"""Expires the events that are older than a store's retention period, through entries in its log."""

import time
from contextlib import ExitStack

import numpy as np

from nodekin_graph.arrays import Array
from nodekin_server.codec.changes import create_retention_cut
from nodekin_server.store.durations import Duration, infer_units_per_second
from nodekin_server.store.periodic_job import PeriodicJob
from nodekin_server.store.reader import StoreReader
from nodekin_server.store.writer import Writer

POLL_SECONDS = 1.0
STEP_EVENTS = 4096  # In one log entry, for which reads have to wait. Events with equal times expire together.
SLACK_FRACTION = 1 / 32  # A background cut starts once an event's age exceeds the period by this fraction.
# A gap between events that exceeds this fraction of the period does not advance the retention clock until
# the events after it exceed both `MAX_OUTLIER_FRACTION` of the retained events and `MIN_OUTLIER_LIMIT`.
MAX_GAP_FRACTION = 1 / 16
MAX_OUTLIER_FRACTION = 1 / 8
MIN_OUTLIER_LIMIT = 8


class Retention:
    """Plans cuts and logs them as writes, so that every worker and replica applies them at one position."""

    def __init__(self, reader: StoreReader, writer: Writer, period: Duration) -> None:
        self._reader = reader
        self._writer = writer
        self._period = period
        self._job = PeriodicJob("retention cut", reader, self._expire_overdue_events, POLL_SECONDS)

    def start(self, stack: ExitStack) -> None:
        """Expires events in a background thread until `stack` closes."""
        self._job.start(stack)

    def stop(self) -> None:
        """Stops the background job after the current step of any running cut."""
        self._job.stop_event.set()

    def expire_events(self) -> None:
        """Expires every event that is older than the retention period."""
        self._write_cuts(self._plan_cuts(slack_fraction=0))

    def _expire_overdue_events(self) -> float:
        """Plans and writes cuts. Returns only the planning's CPU seconds, so cuts are not throttled."""
        start_time = time.thread_time()
        cut_times = self._plan_cuts(SLACK_FRACTION)
        cpu_seconds = time.thread_time() - start_time
        self._write_cuts(cut_times)
        return cpu_seconds

    def _plan_cuts(self, slack_fraction: float) -> list[float]:
        """Returns ascending cut times, or [] unless an event's age exceeds the period by `slack_fraction`."""
        state = self._reader.state
        history = state.graph.history
        assert history is not None
        with state.lock:
            min_period = min(map(self._period.to_store_units, (history.earliest, history.latest)))
            if history.latest - history.earliest <= min_period * (1 + slack_fraction):
                return []
            times = history.copy_times()
        times.sort()
        period = self._period.to_store_units(times[len(times) // 2])
        cut_time = find_trusted_clock(times, period) - period
        if times[0] >= cut_time - slack_fraction * period:
            return []
        return [
            *np.unique(times[STEP_EVENTS : times.searchsorted(cut_time) : STEP_EVENTS]).tolist(),
            cut_time,
        ]

    def _write_cuts(self, cut_times: list[float]) -> None:
        for cut_time in cut_times:
            start_time = time.monotonic()
            self._writer.write(*create_retention_cut(cut_time), targets=None)
            if self._job.stop_event.wait(time.monotonic() - start_time):  # A 50% duty cycle, for reads.
                return


def find_trusted_clock(sorted_times: Array, period: float) -> float:
    """Returns the time from which the retention `period` is measured, ignoring outliers.

    It is the last time before the first long gap above a high quantile of the retained times, or else the
    latest time. A Unix time never exceeds the wall clock.
    """
    clock, previous_clock = float(sorted_times[0]), -np.inf
    while clock > previous_clock:  # A later clock retains fewer events, which raises the quantile.
        retained_times = sorted_times[sorted_times.searchsorted(clock - period) :]
        outlier_limit = max(MIN_OUTLIER_LIMIT, int(MAX_OUTLIER_FRACTION * len(retained_times)))
        last_times = retained_times[-outlier_limit - 1 :]
        precedes_gap = np.diff(last_times, append=np.inf) > MAX_GAP_FRACTION * period
        clock, previous_clock = float(last_times[precedes_gap.argmax()]), clock
    if units_per_second := infer_units_per_second(sorted_times[len(sorted_times) // 2]):
        return min(clock, time.time() * units_per_second)
    return clock
