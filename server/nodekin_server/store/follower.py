"""A worker's view of a store that another worker writes: it maps the same checkpoint and reads the log."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from nodekin_graph.call_context import current_call, is_call_active
from nodekin_graph.device import Device
from nodekin_graph.errors import StateError
from nodekin_server.checkpoint.reader import read_checkpoint_metadata
from nodekin_server.store.generations import Generation, read_with_retry
from nodekin_server.store.reader import StoreReader, load_state
from nodekin_server.store.shared_status import SharedStatus
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.sqlite import read_log

POLL_SECONDS = 0.01  # A read does not wait for the next poll, but catches up itself.
_PROGRESS_POLL_SECONDS = 0.002


class Follower(StoreReader):
    """Applies the writer's log, switches generations after the writer, and reports its progress."""

    may_lag = True

    def __init__(
        self,
        directory: Path,
        device: Device,
        shared_status: SharedStatus,
        slot: int,
        wait_for_writer: Callable[[int], None],
        stack: ExitStack,
    ) -> None:
        """`wait_for_writer(position)` blocks until the writer has logged `position`."""
        self._slot = slot
        self._wait_for_writer = wait_for_writer
        self._apply_lock = threading.Lock()
        self._generation, (state, loaded_model) = read_with_retry(
            directory, lambda generation: (generation, load_state(generation, device))
        )
        super().__init__(directory, state, loaded_model, shared_status, stack)
        stack.callback(shared_status.release_slot, slot)
        # After this report, a flush or a rollout waits for this worker. The poll covers the earlier ones.
        self._report_progress()
        self._poll_writer()
        stop_event = threading.Event()
        thread = threading.Thread(
            target=self._follow_writer, args=[stop_event], name="nodekin-follow", daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop_event.set)

    def wait_for_position(self, position: int) -> None:
        """Blocks until the state has applied `position` and the writer's last logged position."""
        if position > self.shared_status.position:
            self._wait_for_writer(position)
        logged_position = self.shared_status.position
        while self.state.position < logged_position and not self._catch_up(logged_position):
            time.sleep(POLL_SECONDS)

    def _catch_up(self, position: int) -> bool:
        """Applies the writes up to `position`. Returns False if they require loading a newer checkpoint."""
        with self._apply_lock:
            if self.state.position < position:
                self.apply_entries(self._read_entries_after(self.state.position))
            return self.state.position >= position

    def _read_entries_after(self, position: int) -> list[LogEntry]:
        """Returns the current log's entries after `position`, or [] if its checkpoint is past `position`."""

        def read_entries(generation: Generation) -> list[LogEntry]:
            is_newer = generation != self._generation
            if is_newer and read_checkpoint_metadata(generation.checkpoint_path).position > position:
                return []
            return read_log(generation.log_path, position)

        return read_with_retry(self.directory, read_entries)

    def _follow_writer(self, stop_event: threading.Event) -> None:
        was_stale = None
        try:
            while not stop_event.wait(POLL_SECONDS):
                if (is_stale := self.shared_status.is_stale) != was_stale:
                    was_stale = is_stale
                    self.on_staleness_change()
                self._poll_writer()
        except BaseException:  # A panic in a Rust library is not an Exception.
            if not self.refresher.is_stopping:
                self.refresher.record_failure(f"worker {self._slot} could not follow the writer")

    def _poll_writer(self) -> None:
        """Catches up with the generation, the log position and the flush position of the writer."""
        status = self.shared_status
        while status.generation > self._generation.number:
            self._switch_generation()
        flush_position = status.flush_position
        if self._catch_up(status.position) and self.refresher.refreshed_position < flush_position:
            self.refresher.flush(flush_position)
        self._report_progress()

    def _switch_generation(self) -> None:
        generation, (state, loaded_model) = read_with_retry(
            self.directory, lambda generation: (generation, self.load_generation(generation))
        )
        # Reads catch up under the lock, so the refresh of a replay must not hold it.
        with self.refresher.freeze_position():
            state.replay_entries(self._read_entries_after(state.position))
            with self._apply_lock:
                state.apply_entries(self._read_entries_after(state.position))
                if state.position >= self.state.position:  # Otherwise a newer checkpoint exists.
                    self.switch_state(state, loaded_model)
                    self._generation = generation

    def _report_progress(self) -> None:
        self.shared_status.report_progress(
            self._slot, self._generation.number, self.refresher.refreshed_position
        )


def wait_for_followers(store: StoreReader, generation_number: int = 0, refreshed_position: int = 0) -> None:
    """Blocks until every follower has reported at least `generation_number` and `refreshed_position`."""
    while any(
        follower.generation_number < generation_number or follower.refreshed_position < refreshed_position
        for follower in store.shared_status.get_followers()
    ):
        if store.refresher.is_stopping or not is_call_active(current_call.get()):
            cause = "the server is stopping" if store.refresher.is_stopping else "the call ended"
            raise StateError(
                f"{cause} before every worker had reached generation {generation_number} "
                f"and refreshed position {refreshed_position}"
            )
        time.sleep(_PROGRESS_POLL_SECONDS)
