"""Opens a store for writing, and composes it from a writer, a sequencer and a checkpointer.

Locks are acquired in this order: the store's file lock, the checkpointer's lock, the sequencer's lock,
the refresher's lock, and the state's read-write lock.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from nodekin_graph.arrays import IndexArray
from nodekin_graph.device import Device
from nodekin_graph.errors import StateError, UserError
from nodekin_graph.model.directory import Model
from nodekin_server.commands import Change
from nodekin_server.store.checkpoint_job import write_next_checkpoint_in_subprocess
from nodekin_server.store.checkpointer import Checkpointer
from nodekin_server.store.durations import DEFAULT_EVENT_OPTIONS, EventOptions
from nodekin_server.store.follower import wait_for_followers
from nodekin_server.store.generations import Generation, lock_store, remove_stale_generations
from nodekin_server.store.item_table_updater import ItemTableUpdater
from nodekin_server.store.reader import StoreReader, load_state
from nodekin_server.store.retention import Retention
from nodekin_server.store.sequencer import LocalSequencer, Sequencer
from nodekin_server.store.shared_status import SharedStatus
from nodekin_server.store.writer import Writer, WriteResult
from nodekin_server.wal.replica_identity import REPLICA_FILE
from nodekin_server.wal.sqlite import SqliteLog

type SequencerFactory = Callable[[StoreReader, SqliteLog], Sequencer]


class Store(StoreReader):
    """A store in the process that holds its lock. Create one with `open_store`."""

    def __init__(
        self,
        directory: Path,
        device: Device,
        checkpoint_seconds: float,
        shared_status: SharedStatus,
        create_sequencer: SequencerFactory,
        read_only: bool,
        event_options: EventOptions,
        stack: ExitStack,
    ) -> None:
        generation = Generation.read_current(directory)
        state, loaded_model = load_state(generation, device)
        if event_options.retention and not state.graph.schema.keeps_events:
            raise StateError(
                f"--retention requires events, but no relation of {directory} has a time column; "
                "train its model with --time COLUMN"
            )
        super().__init__(directory, state, loaded_model, shared_status, stack)
        local_log = SqliteLog(generation.log_path, state.checkpoint_metadata.position, read_only)
        self._sequencer = sequencer = create_sequencer(self, local_log)
        stack.callback(sequencer.close)
        self._writer = Writer(self, sequencer, event_options.max_lateness)
        retention_period = event_options.retention
        self._retention = Retention(self, self._writer, retention_period) if retention_period else None
        self._table_updater = None if read_only else ItemTableUpdater(self, self._writer)
        self._checkpointer = Checkpointer(self, sequencer, generation, write_next_checkpoint_in_subprocess)
        self.is_replica = self.may_lag = sequencer.is_replicated
        shared_status.reset_writer_status(state.position, generation.number)
        if not read_only:
            self._checkpointer.start(checkpoint_seconds, stack)
        sequencer.start(stack)
        if self._retention:
            self._retention.start(stack)
        if self._table_updater:
            self._table_updater.start(stack)

    def write(self, change: Change, payload: bytes, targets: IndexArray | None) -> WriteResult:
        """Validates, logs and applies a change. See `Writer.write`."""
        return self._writer.write(change, payload, targets)

    def catch_up(self) -> None:
        """Applies every write that other replicas have committed so far."""
        self._sequencer.catch_up()

    def flush(self) -> int:
        """Blocks until every worker has refreshed up to the current log position, and returns it."""
        self._sequencer.catch_up()
        if self._table_updater:
            with suppress(UserError):  # The background job reports why the log rejects the table.
                self._table_updater.update_table()
        with self._sequencer.lock:
            position = self.shared_status.flush_position = self.state.position
        self.refresher.flush(position)
        wait_for_followers(self, refreshed_position=position)
        return position

    def take_checkpoint(self) -> None:
        """Applies the retention period, takes a checkpoint, and blocks until every worker serves it."""
        if self._retention:
            self._retention.expire_events()
        self._checkpointer.take_checkpoint()
        self._wait_for_generation()

    def roll_out(self, model: Model, force: bool = False) -> str:
        """Switches to `model`, and blocks until every worker serves it. See `Checkpointer.roll_out`."""
        comparison = self._checkpointer.roll_out(model, force)
        self._wait_for_generation()
        return comparison

    def roll_back(self) -> None:
        """Switches to the previous model, and blocks until every worker serves it."""
        self._checkpointer.roll_back()
        self._wait_for_generation()

    def wait_for_position(self, position: int) -> None:
        if self.refresher.state.position < position:
            self._sequencer.wait_for_position(position)

    def stop_background_jobs(self) -> None:
        self._checkpointer.stop()
        if self._retention:
            self._retention.stop()
        if self._table_updater:
            self._table_updater.stop()

    def _wait_for_generation(self) -> None:
        wait_for_followers(self, generation_number=self._checkpointer.generation.number)


@contextmanager
def open_store(
    directory: Path,
    device: Device,
    checkpoint_seconds: float,
    shared_status: SharedStatus,
    log_url: str | None,
    read_only: bool = False,
    event_options: EventOptions = DEFAULT_EVENT_OPTIONS,
) -> Iterator[Store]:
    """Locks and loads a store. With `log_url`, the store is a replica, and has caught up when it is yielded.

    If `read_only`, the caller must not request a write or a checkpoint, and a store that is not a replica
    writes no file.
    """
    Generation.read_current(directory)  # Rejects any other directory before a lock file is created in it.
    if read_only and event_options.retention:
        raise StateError("--retention removes events, so it cannot be combined with --read-only")
    read_only = read_only and not log_url  # A replica copies the other replicas' writes into its directory.
    with lock_store(directory, read_only), ExitStack() as stack:
        if not read_only:
            remove_stale_generations(directory)
        create_sequencer = _prepare_sequencer(directory, log_url, shared_status, stack)
        yield Store(
            directory.resolve(),
            device,
            checkpoint_seconds,
            shared_status,
            create_sequencer,
            read_only,
            event_options,
            stack,
        )


def _prepare_sequencer(
    directory: Path, log_url: str | None, shared_status: SharedStatus, stack: ExitStack
) -> SequencerFactory:
    """Selects the sequencer. For a replica, also joins the shared log, which must precede `load_state`."""
    if log_url:
        # These modules import psycopg, which is an optional dependency.
        from nodekin_server.store.replica import ReplicatedSequencer
        from nodekin_server.store.shared_log import join_shared_log

        shared_log, identity = join_shared_log(directory.resolve(), log_url, shared_status, stack)
        return partial(ReplicatedSequencer, url=log_url, shared_log=shared_log, identity=identity)
    if (directory / REPLICA_FILE).exists():
        raise StateError(
            f"{directory} is a replica, but --log is not set; set --log, "
            f"or delete its {REPLICA_FILE} to make it a standalone store"
        )
    return LocalSequencer
