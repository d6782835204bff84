"""The sequencer of a replica, whose writes get their order from a log that other servers share.

It copies the shared log into the local one, so checkpoints, backups and exports work as for any store.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from nodekin_graph.errors import ExhaustedError, StateError, UnavailableError, UserError, WriteRejectedError
from nodekin_server.codec.changes import encode_log_action
from nodekin_server.commands import Change
from nodekin_server.store.generations import Generation, read_with_retry
from nodekin_server.store.reader import StoreReader
from nodekin_server.store.sequencer import NOT_STORED_SUFFIX, Sequencer
from nodekin_server.store.shared_log import format_stale_reason
from nodekin_server.wal.base import AbandonedWriteError
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.postgres import PostgresLog
from nodekin_server.wal.replica_identity import REPLICA_FILE, ReplicaIdentity
from nodekin_server.wal.sqlite import SqliteLog

POLL_SECONDS = 0.25  # Notifications announce writes. Polling covers a lost notification or connection.
READ_TIMEOUT_SECONDS = 1.0  # While the database is down, a read waits this long for a missing write.
_READ_RETRY_SECONDS = 0.05
# Clients receive this text, because the database's errors contain host and user names.
_LOG_UNAVAILABLE_MESSAGE = "the server cannot use its log in PostgreSQL"

logger = logging.getLogger("nodekin")


class ReplicatedSequencer(Sequencer):
    """Orders writes by the shared log, and applies the other replicas' writes in a background thread.

    There are two degraded modes. While the database is unreachable, writes are rejected and reads continue.
    While the replica is stale, because it cannot apply what the log holds, reads are rejected too.
    """

    is_replicated = True

    def __init__(
        self,
        reader: StoreReader,
        local_log: SqliteLog,
        *,
        url: str,
        shared_log: PostgresLog,
        identity: ReplicaIdentity,
    ) -> None:
        """`shared_log` and `identity` are the results of `join_shared_log`."""
        super().__init__(reader, local_log)
        self._status = reader.shared_status
        self._url = url
        self._shared_log: PostgresLog | None = shared_log  # None while there is no usable connection.
        self._identity = identity
        self._stop_event = threading.Event()

    def start(self, stack: ExitStack) -> None:
        shared_log = self._get_shared_log()
        with self.lock:
            self._pull_entries(shared_log)
        self._clear_staleness()
        thread = threading.Thread(
            target=self._follow_log_with_reconnects, args=[shared_log], name="nodekin-replica", daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(self._stop_event.set)

    def commit_change(self, change: Change, payload: bytes) -> int:
        shared_log = self._get_shared_log()
        action = encode_log_action(change, self._reader.state.graph.schema)
        position, may_be_stored = None, False
        try:
            while position is None:
                state = self._reader.state
                only_after = None
                if change.require_nodes:  # The check must see every earlier write of the other replicas.
                    self._pull_entries(shared_log)
                    if not (change.key and state.graph.idempotency_window.is_repeat(change.key)):
                        state.graph.require_nodes(change)
                    only_after = state.position
                may_be_stored = True
                if (position := shared_log.append(action, payload, only_after)) is None:
                    may_be_stored = False
                    self._pull_entries(shared_log)
            self._pull_entries(shared_log, position - 1)
            if state.position != position - 1:
                raise StateError(
                    f"the shared log changed during write {position}: expected this replica to reach "
                    f"position {position - 1}, got {state.position}"
                )
            self._store_entries(shared_log, [LogEntry(position, action, payload)])
        except AbandonedWriteError:
            raise
        except (UnavailableError, ExhaustedError, StateError) as error:
            logger.error("a write to the shared log failed: %s", error)
            if not may_be_stored:
                raise WriteRejectedError(_LOG_UNAVAILABLE_MESSAGE + NOT_STORED_SUFFIX) from None
            condition = " with the same `idempotency_key`" if change.increment else ""
            raise UnavailableError(
                f"{_LOG_UNAVAILABLE_MESSAGE}; the write may or may not be stored, "
                f"and is safe to repeat{condition}"
            ) from None
        return position

    def catch_up(self) -> None:
        self._pull_entries_for_call(None, "it cannot read the other replicas' writes")

    def wait_for_position(self, position: int) -> None:
        reader = self._reader
        deadline = time.monotonic() + READ_TIMEOUT_SECONDS
        while reader.state.position < position:
            try:
                self._pull_entries_for_call(position, f"it lacks write {position}")
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_READ_RETRY_SECONDS)
            else:
                if reader.state.position < position:
                    raise StateError(
                        f"this read waits for write {position}, but the log ends at {reader.state.position}; "
                        "if the database was restored since that write, create a new client"
                    )

    def prepare_log_switch(self) -> None:
        """Writes replica.json, whose digest cannot be recomputed after the old log is removed."""
        self._identity.write(self._reader.directory)

    def _get_shared_log(self) -> PostgresLog:
        if self._shared_log is None:
            raise WriteRejectedError(_LOG_UNAVAILABLE_MESSAGE + NOT_STORED_SUFFIX)
        return self._shared_log

    def _pull_entries_for_call(self, max_position: int | None, consequence: str) -> None:
        """Runs `_pull_entries` for a client's call. A failure is UNAVAILABLE, so the client fails over."""
        with self.lock:
            try:
                self._pull_entries(self._get_shared_log(), max_position)
            except UnavailableError, ExhaustedError, StateError:
                raise UnavailableError(f"{_LOG_UNAVAILABLE_MESSAGE}, so {consequence}") from None

    def _pull_entries(self, shared_log: PostgresLog, max_position: int | None = None) -> None:
        """Stores and applies the shared log's entries up to `max_position`, or all. Requires `lock`."""
        reader = self._reader
        with self._detect_staleness():
            while max_position is None or reader.state.position < max_position:
                entries = shared_log.read(position := reader.state.position)
                if max_position is not None:
                    entries = entries[: max_position - position]
                if not entries:
                    return
                self._store_entries(shared_log, entries)
                reader.apply_entries(entries)

    def _store_entries(self, shared_log: PostgresLog, entries: list[LogEntry]) -> None:
        self.local_log.extend(entries)
        self._identity = shared_log.identity = self._identity.advance_position(entries)
        self._status.position = entries[-1].position

    def _follow_log_with_reconnects(self, shared_log: PostgresLog | None) -> None:
        """Follows the shared log, reconnecting after errors, until the store closes or its refresh fails."""
        while not self._stop_event.is_set() and not self._reader.refresher.failure:
            try:
                with closing(shared_log or PostgresLog(self._url)) as shared_log:
                    self._follow_connection(shared_log)
            except BaseException as error:
                if not self._status.log_warning and not self._status.is_stale:
                    logger.error(
                        "the shared log is unavailable; writes are rejected, reads continue: %s", error
                    )
                self._status.log_warning = _LOG_UNAVAILABLE_MESSAGE
                shared_log = None
                self._stop_event.wait(POLL_SECONDS)

    def _follow_connection(self, shared_log: PostgresLog) -> None:
        try:
            with self.lock:
                self._rejoin_log(shared_log)
            while not self._stop_event.is_set():
                announced_position = shared_log.wait_for_notification(POLL_SECONDS)
                with self.lock:
                    if self._status.is_stale:  # A request thread has detected an error.
                        self._rejoin_log(shared_log)
                    self._pull_entries(shared_log, announced_position)
        finally:
            with self.lock:
                self._shared_log = None

    def _rejoin_log(self, shared_log: PostgresLog) -> None:
        """Verifies the log's history, catches up, and leaves both degraded modes. Requires `lock`."""
        with self._detect_staleness():
            head = shared_log.attach_replica(self._identity)
        try:
            self._pull_entries(shared_log)
        except UnavailableError as error:
            if (position := self._reader.state.position) < head.position:
                self._mark_stale(f"the database responds, but write {position + 1} cannot be read", error)
            raise
        self._shared_log = shared_log
        if self._status.log_warning:
            logger.info("the log in PostgreSQL is available again")
            self._status.log_warning = ""
        self._clear_staleness()

    @contextmanager
    def _detect_staleness(self) -> Iterator[None]:
        """Marks the replica stale on any error other than an unreachable database."""
        try:
            yield
        except UnavailableError:
            raise
        except UserError as error:
            self._mark_stale(str(error))
            raise
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            self._mark_stale(f"{type(error).__name__}; the server's standard error has the cause", error)
            raise

    def _mark_stale(self, cause: str, error: BaseException | None = None) -> None:
        reason = format_stale_reason(cause)
        if not self._status.is_stale or reason != self._status.stale_reason:
            logger.error(reason, exc_info=error)
            self._status.mark_stale(reason)
            self._reader.on_staleness_change()

    def _clear_staleness(self) -> None:
        if self._status.is_stale:
            logger.info("the replica has caught up with its log, and accepts reads again")
            self._status.is_stale = False
            self._reader.on_staleness_change()


def trim_shared_log(backup_directory: Path, url: str) -> tuple[int, int]:
    """Trims the shared log up to a backup's position. Returns the removed entry count and that position."""
    checkpoint, entries = read_with_retry(backup_directory, Generation.open)
    if not (identity := ReplicaIdentity.read(backup_directory)):
        raise StateError(f"{backup_directory} is not the backup of a replica: it has no {REPLICA_FILE}")
    position = checkpoint.metadata.position + len(entries)
    with closing(PostgresLog(url)) as shared_log:
        shared_log.attach_replica(identity.advance_position(entries))
        return shared_log.trim_entries(position), position
