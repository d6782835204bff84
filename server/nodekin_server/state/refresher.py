"""A background thread that recomputes the stale rows of a store."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from nodekin_graph.call_context import current_call
from nodekin_graph.errors import CallTimeoutError, StateError
from nodekin_server.locks import FifoLock
from nodekin_server.state.state import StoreState

BATCHING_DELAY_SECONDS = 0.2  # before a round, unless a flush waits, so that nearby writes share its work
CATCH_UP_LAG_SECONDS = 2.0  # above this lag, the thread does not sleep between steps
THROTTLE_LAG_SECONDS = 5.0  # above this lag, the refresh holds the lock for as long as the last write did
STEP_SLEEP_SECONDS = 1e-4

logger = logging.getLogger("nodekin")


class Refresher:
    """Refreshes a state in short steps, which alternate with writes and run mostly without the GIL.

    A round is exact only if a flush waits for it. The two kinds of round differ only for a temporal model.
    """

    def __init__(self, state: StoreState) -> None:
        self.state = state
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.is_stopping = False
        self.refreshed_position = state.position  # all the writes up to this log position are fully refreshed
        self._update_lock = FifoLock()
        self._condition = threading.Condition()
        self._oldest_write_times: dict[Literal["current", "next"], float] = {}  # by refresh round
        self._throttle_seconds = 0.0
        self._waiting_flush_count = 0
        self._flush_position = state.position  # the highest that a flush has requested
        self._has_deferred_work = False
        self._is_position_frozen = False
        self._thread = threading.Thread(target=self._run_rounds, name="nodekin-refresh", daemon=True)
        self._thread.start()

    @property
    def lag(self) -> float:
        """The age in seconds of the oldest write that is not fully refreshed."""
        now = time.monotonic()
        return now - min(list(self._oldest_write_times.values()), default=now)  # `list` copies atomically

    @contextmanager
    def lock_for_update(self) -> Iterator[StoreState]:
        """Yields the state for one write, and schedules a refresh. An exception fails the refresher."""
        with self._update_lock:
            start_time = time.monotonic()
            try:
                yield self.state
            except BaseException:
                self.record_failure(
                    f"a logged write could not be applied (the state is at position {self.state.position})"
                )
                raise
            self._throttle_seconds = time.monotonic() - start_time if self.lag > THROTTLE_LAG_SECONDS else 0
            if "next" not in self._oldest_write_times:
                with self._condition:
                    self._oldest_write_times["next"] = start_time
                    self._condition.notify_all()

    @contextmanager
    def freeze_position(self) -> Iterator[None]:
        """Holds `refreshed_position` constant, so that a concurrent replay of another state can reach it.

        The refresh thread blocks at the end of its current round, which also blocks any flush.
        """
        with self._condition:
            self._is_position_frozen = True
        try:
            yield
        finally:
            with self._condition:
                self._is_position_frozen = False
                self._condition.notify_all()

    def switch_state(self, state: StoreState) -> None:
        """Switches to `state`, which must have every applied write, and schedules a refresh if needed.

        `state.replayed_position` must be at least `refreshed_position`, so that no flush is undone.
        """
        with self._update_lock, self._condition:
            self.state = state
            self.refreshed_position = state.replayed_position
            is_stale = state.position > state.replayed_position or state.indexes.has_pending
            self._oldest_write_times = {"next": state.replay_time} if is_stale else {}
            self._condition.notify_all()

    def flush(self, position: int) -> None:
        """Waits until the applied writes up to `position` are refreshed.

        Raises `StateError` if the refresher stops, and `CallTimeoutError` at the current call's deadline.
        """
        position = min(position, self.state.position)
        call = current_call.get()
        timeout = min(call.time_remaining(), threading.TIMEOUT_MAX) if call else None
        with self._condition:
            self._waiting_flush_count += 1
            self._flush_position = max(self._flush_position, position)
            self._condition.notify_all()
            is_done = self._condition.wait_for(
                lambda: self.refreshed_position >= position or self.is_stopping, timeout
            )
            self._waiting_flush_count -= 1
        if not is_done:
            raise CallTimeoutError(
                f"the call timed out with writes refreshed up to position {self.refreshed_position} "
                f"of {position}; the refresh continues"
            )
        if self.refreshed_position < position:
            raise StateError(
                self.failure
                or f"the server is stopping, with writes refreshed up to position {self.refreshed_position} "
                f"of {position}; the others are refreshed at the next start"
            )

    def stop(self) -> None:
        """Stops the thread after its current step, and ends all waiting flushes."""
        with self._condition:
            self.is_stopping = True
            self._condition.notify_all()
        self._thread.join()

    def record_failure(self, reason: str) -> None:
        """Logs the exception that is being handled, sets `failure`, and stops refreshing permanently."""
        logger.exception(reason)
        self.on_failure()
        with self._condition:
            self.failure = f"{reason}; restart the server, which recovers every write from the log"
            self.is_stopping = True
            self._condition.notify_all()

    @property
    def _is_flush_pending(self) -> bool:
        return self._flush_position > self.refreshed_position

    @property
    def _is_round_due(self) -> bool:
        return bool(self._oldest_write_times) or self._has_deferred_work or self._is_flush_pending

    def _run_rounds(self) -> None:
        try:
            while not self.is_stopping:
                with self._condition:
                    self._condition.wait_for(lambda: self._is_round_due or self.is_stopping)
                    self._condition.wait_for(
                        lambda: self._waiting_flush_count or self.is_stopping, BATCHING_DELAY_SECONDS
                    )
                self._run_round()
        except Exception:
            self.record_failure(f"the refresh failed after log position {self.refreshed_position}")

    def _run_round(self) -> None:
        with self._update_lock, self._condition:
            state, position = self.state, self.state.position
            oldest_time = min(self._oldest_write_times.values(), default=time.monotonic())
            self._oldest_write_times = {"current": oldest_time}
            steps, is_done = state.refresh_rows(is_exact=self._is_flush_pending), False
            is_exact = self._is_flush_pending or not state.is_approximate
        while not is_done:
            with self._update_lock:
                if self.state is not state or self.is_stopping:
                    return
                is_done = self._run_steps(steps)
                self._has_deferred_work = is_done and state.deferred_work > 0
            if not self._waiting_flush_count and self.lag < CATCH_UP_LAG_SECONDS:
                # Otherwise, a request that wakes on this core waits for the scheduler's whole time slice.
                time.sleep(STEP_SLEEP_SECONDS)
        with self._condition:
            self._condition.wait_for(lambda: not self._is_position_frozen or self.is_stopping)
            if self.state is not state or self._is_position_frozen:
                return
            if is_exact:
                self.refreshed_position = max(self.refreshed_position, position)
            self._oldest_write_times.pop("current", None)
            self._condition.notify_all()

    def _run_steps(self, steps: Iterator[None]) -> bool:
        """Runs `steps` for `_throttle_seconds`, and at least one. Returns whether the round is complete."""
        deadline = time.monotonic() + self._throttle_seconds
        self._throttle_seconds = 0
        for _ in steps:  # noqa: SIM110
            if time.monotonic() >= deadline:
                return False
        return True
