"""Schedules checkpoints, and switches a running store to its next generation."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from nodekin_graph.device import LoadedModel
from nodekin_graph.errors import StateError, UserError
from nodekin_graph.files import atomic
from nodekin_graph.model.comparison import check_candidate
from nodekin_graph.model.directory import Model
from nodekin_server.checkpoint.metadata import PREVIOUS_MODEL_DIRECTORY
from nodekin_server.state.state import StoreState
from nodekin_server.store.compatibility import validate_model_schema
from nodekin_server.store.generations import SCRATCH_NAME, Generation, remove_stale_generations
from nodekin_server.store.reader import StoreReader
from nodekin_server.store.sequencer import Sequencer
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.sqlite import SqliteLog, create_log

# A log of either size starts a checkpoint. They bound the memory that writes use, and the start-up time.
CHECKPOINT_LOG_ENTRIES = 50_000
CHECKPOINT_LOG_BYTES = 128 << 20
RETRY_SECONDS = 30.0
_POLL_SECONDS = 1.0
_MAX_CATCH_UP_PASSES = 8
_FINAL_PASS_ENTRIES = 20  # A pass with fewer entries than this ends its catch-up loop.

# Its parameters are those of `write_next_checkpoint_in_subprocess`.
type CheckpointJob = Callable[[Generation, Path, Path | None, threading.Event], None]

logger = logging.getLogger("nodekin")


class Checkpointer:
    """Runs checkpoints, rollouts and rollbacks, one at a time, while reads and writes continue."""

    def __init__(
        self, reader: StoreReader, sequencer: Sequencer, generation: Generation, run_job: CheckpointJob
    ) -> None:
        self.generation = generation
        self._reader = reader
        self._sequencer = sequencer
        self._run_job = run_job
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._last_switch_time = time.monotonic()
        self._has_failed = False

    def start(self, interval_seconds: float, stack: ExitStack) -> None:
        """Takes checkpoints in a background thread until `stack` closes."""
        thread = threading.Thread(
            target=self._run_schedule, args=[interval_seconds], name="nodekin-checkpoint", daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(self.stop)

    def stop(self) -> None:
        """Cancels the running checkpoint job, if any, and stops the scheduler thread."""
        self._stop_event.set()

    def take_checkpoint(self) -> None:
        """Takes a checkpoint now. A failure is raised, sets the store's warning, and is retried later."""
        with self._lock:
            self._switch_and_record_failure()

    def roll_out(self, model: Model, force: bool) -> str:
        """Takes a checkpoint with `model`, unless it is the current model, and returns the comparison.

        Unless `force` is set, it raises `StateError` if `model` scored clearly worse in training.
        """
        validate_model_schema(model, self._reader.state.graph.schema)
        with self._lock:
            if model.id == (serving_model_id := self._reader.state.model.id):
                return f"no comparison: model {model.id} is already the serving model"
            is_clearly_worse, comparison = check_candidate(model, serving_model_id)
            if is_clearly_worse and not force:
                raise StateError(f"{comparison}; pass --force (force=True) to roll it out anyway")
            self._switch_generation(model.directory)
            return comparison

    def roll_back(self) -> None:
        """Takes a checkpoint with the model that the last rollout replaced."""
        with self._lock:
            metadata = self._reader.state.checkpoint_metadata
            if not metadata.previous_model:
                raise StateError(
                    f"there is no earlier model to roll back to from model {metadata.model}; "
                    "only a rollout saves one, for a single rollback"
                )
            self._switch_generation(self.generation.checkpoint_path / PREVIOUS_MODEL_DIRECTORY)

    def _run_schedule(self, interval_seconds: float) -> None:
        poll_seconds = min(_POLL_SECONDS, interval_seconds)
        while not self._stop_event.wait(RETRY_SECONDS if self._has_failed else poll_seconds):
            with self._lock:
                if self._has_failed or self._is_checkpoint_due(interval_seconds):
                    with suppress(Exception):  # The error is logged, and shown in the store's warning.
                        self._switch_and_record_failure()

    def _is_checkpoint_due(self, interval_seconds: float) -> bool:
        log = self._sequencer.local_log
        return log.entry_count > 0 and (
            time.monotonic() - self._last_switch_time > interval_seconds
            or log.entry_count >= CHECKPOINT_LOG_ENTRIES
            or log.byte_count >= CHECKPOINT_LOG_BYTES
            or self._reader.refresher.state.indexes.needs_rebuild
        )

    def _switch_and_record_failure(self) -> None:
        try:
            self._switch_generation(model_directory=None)
        except Exception as error:
            if not self._stop_event.is_set():
                message = str(error)
                if not isinstance(error, UserError):
                    message = f"the checkpoint failed: {type(error).__name__}; see the server's log"
                self._has_failed = True
                self._reader.shared_status.checkpoint_warning = message
                logger.error("%s; the write-ahead log keeps every write", message, exc_info=error)
            raise

    def _switch_generation(self, model_directory: Path | None) -> None:
        """Builds the next generation, with the model in `model_directory` if set, and makes it current.

        Until `Generation.make_current` renames store.json, a crash or an error leaves the old generation
        current and complete.
        """
        directory = self._reader.directory
        new_generation = Generation(directory, self.generation.number + 1)
        try:
            with atomic.create_scratch_directory(directory / SCRATCH_NAME) as scratch_directory:
                output_directory = scratch_directory / "checkpoint"
                self._run_job(self.generation, output_directory, model_directory, self._stop_event)
                output_directory.replace(new_generation.checkpoint_path)
            create_log(new_generation.log_path)
            self._activate_generation(new_generation, *self._reader.load_generation(new_generation))
        except OSError as error:
            raise StateError(f"the checkpoint failed: {error.strerror or error}") from error
        finally:
            remove_stale_generations(directory)
        self._last_switch_time = time.monotonic()
        self._has_failed = False
        self._reader.shared_status.checkpoint_warning = ""

    def _activate_generation(
        self, generation: Generation, state: StoreState, loaded_model: LoadedModel
    ) -> None:
        """Copies the writes that `generation` lacks into its log and `state`, and switches to it.

        Writes wait only while the last few entries are applied, and never for a refresh. Under a steady
        stream a refresh cannot cover the latest writes, so the refresher continues with their stale rows.
        """
        reader, sequencer = self._reader, self._sequencer
        inactive_log = SqliteLog(generation.log_path, state.position)

        def replay_new_entries() -> int:
            state.indexes.copy_query_times(reader.state.indexes)
            state.replay_entries(entries := self._copy_new_entries(inactive_log), only_active_indexes=True)
            return len(entries)

        def apply_new_entries() -> int:
            state.apply_entries(entries := self._copy_new_entries(inactive_log))
            return len(entries)

        try:
            _repeat_catch_up_pass(replay_new_entries, max_ratio=0.5)
            with reader.refresher.freeze_position():
                if reader.refresher.refreshed_position > state.replayed_position:
                    replay_new_entries()
                _repeat_catch_up_pass(apply_new_entries, max_ratio=1)
                with sequencer.lock:
                    apply_new_entries()
                    sequencer.prepare_log_switch()
                    try:
                        generation.make_current()
                    finally:  # After the rename, the generation is current even if a later step has failed.
                        if Generation.read_current(reader.directory) == generation:
                            self.generation = generation
                            sequencer.local_log, inactive_log = inactive_log, sequencer.local_log
                            reader.switch_state(state, loaded_model)
                            reader.shared_status.generation = generation.number
        finally:
            inactive_log.close()

    def _copy_new_entries(self, new_log: SqliteLog) -> list[LogEntry]:
        """Appends the current log's entries that `new_log` lacks, and returns them."""
        entries = self._sequencer.local_log.read(new_log.position)
        new_log.extend(entries)
        return entries


def _repeat_catch_up_pass(run_pass: Callable[[], int], max_ratio: float) -> None:
    """Calls `run_pass` until its count is below `_FINAL_PASS_ENTRIES` or above `max_ratio` times the last."""
    previous_count = math.inf
    for _ in range(_MAX_CATCH_UP_PASSES):
        entry_count = run_pass()
        if not _FINAL_PASS_ENTRIES <= entry_count <= max_ratio * previous_count:
            return
        previous_count = entry_count
