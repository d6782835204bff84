"""Runs a store's background job after writes, with a bounded share of a core."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from nodekin_graph.errors import UserError
from nodekin_server.store.reader import StoreReader

MAX_CPU_FRACTION = 0.05

logger = logging.getLogger("nodekin")


class PeriodicJob:
    """Calls `run_job` every `poll_seconds` if the store has changed, or less often if it is expensive."""

    def __init__(
        self, name: str, reader: StoreReader, run_job: Callable[[], float | None], poll_seconds: float
    ) -> None:
        """`run_job` may return the CPU seconds to count, instead of all that it used."""
        self.stop_event = threading.Event()
        self._name = name
        self._reader = reader
        self._run_job = run_job
        self._poll_seconds = poll_seconds

    def start(self, stack: ExitStack) -> None:
        """Runs the job in a thread until `stop_event` is set or `stack` closes."""
        thread = threading.Thread(target=self._run_schedule, name=f"nodekin {self._name}", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self.stop_event.set)

    def _run_schedule(self) -> None:
        delay_seconds, last_position, has_failed = self._poll_seconds, -1, False
        while not self.stop_event.wait(delay_seconds):
            if (position := self._reader.refresher.state.position) == last_position:
                continue
            start_time, cpu_seconds = time.thread_time(), None
            try:
                cpu_seconds = self._run_job()
                last_position, has_failed = position, False
            except Exception as error:
                if not has_failed:
                    exception = None if isinstance(error, UserError) else error
                    logger.error("the %s failed, and is retried: %s", self._name, error, exc_info=exception)
                has_failed = True
            cpu_seconds = time.thread_time() - start_time if cpu_seconds is None else cpu_seconds
            delay_seconds = max(self._poll_seconds, cpu_seconds / MAX_CPU_FRACTION)
