"""The local write-ahead log: a SQLite file with the writes since a store's checkpoint."""

import errno
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from nodekin_graph.errors import ExhaustedError, StateError
from nodekin_graph.files import atomic
from nodekin_server.log_migrations import migrate_checksum
from nodekin_server.wal.base import Log, require_active_call
from nodekin_server.wal.entry import LogEntry

# A row holds up to 10**9 bytes and a payload up to 1 GiB. The remainder is a row at the negated position.
MAX_ROW_BYTES = 900_000_000
_CREATE_TABLE = (
    "CREATE TABLE changes (position INTEGER PRIMARY KEY, action TEXT, request BLOB, checksum BLOB)"
)
_SELECT_ENTRIES = """
SELECT entry.*, remainder.request FROM changes AS entry
LEFT JOIN changes AS remainder ON remainder.position = -entry.position
WHERE entry.position > ? ORDER BY entry.position
"""
_SELECT_SCHEMA = "SELECT sql FROM sqlite_master"
_SELECT_SIZE = "SELECT count(*) FILTER (WHERE position > 0), total(length(request)) FROM changes"
_UNWRITABLE_ERROR_CODES = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)


class SqliteLog(Log):
    """The local log, opened by a process that holds the store's lock.

    Opening it needs no free space: if the disk is full, each write tries again to open it for writing.
    """

    def __init__(self, path: Path, checkpoint_position: int, read_only: bool = False) -> None:
        self.path = path
        self._head_descriptor = -1
        self._connection: sqlite3.Connection | None = None
        if not read_only:
            with suppress(ExhaustedError):
                self._open_for_writing()
        with _wrap_read_errors(path), _open_for_reading(path) as connection:
            self.entry_count, self.byte_count = map(int, connection.execute(_SELECT_SIZE).fetchone())
        self.position = checkpoint_position + self.entry_count

    def append(self, action: str, payload: bytes, only_after: int | None = None) -> int | None:
        if only_after not in (None, self.position):
            return None
        require_active_call()
        self.extend([LogEntry(self.position + 1, action, payload)])
        return self.position

    def read(self, after: int) -> list[LogEntry]:
        """Returns all the entries that follow position `after`. It may run concurrently with a write."""
        return read_log(self.path, after)

    def extend(self, entries: Iterable[LogEntry]) -> None:
        """Stores entries that already have positions, in one durable transaction."""
        entries = list(entries)
        rows = [row for entry in entries for row in _split_into_rows(entry)]
        connection = self._connection or self._open_for_writing()
        with _wrap_write_errors(self.path), connection:
            connection.executemany("INSERT INTO changes VALUES (?, ?, ?, ?)", rows)
        self.entry_count += len(entries)
        self.position += len(entries)
        self.byte_count += sum(len(entry.payload) for entry in entries)
        if entries:
            with suppress(OSError):  # The head is only a lower bound, so it needs no sync and may fail.
                os.pwrite(self._head_descriptor, b"%20d" % entries[-1].position, 0)

    def close(self) -> None:
        if self._connection is None:
            return
        with suppress(sqlite3.Error):  # Outside WAL mode, the log is readable in a read-only directory.
            self._connection.execute("PRAGMA busy_timeout = 0")
            self._connection.execute("PRAGMA journal_mode = DELETE")
        self._connection.close()
        os.close(self._head_descriptor)

    def _open_for_writing(self) -> sqlite3.Connection:
        with _wrap_write_errors(self.path), ExitStack() as stack:
            connection = stack.enter_context(closing(sqlite3.connect(self.path, check_same_thread=False)))
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")  # On macOS, fsync alone is not durable.
            # This creates the -shm file, which readers then share even if the disk fills up.
            connection.execute(_SELECT_SCHEMA).fetchall()
            self._head_descriptor = os.open(
                _get_head_path(self.path), os.O_RDWR | os.O_CREAT, atomic.PRIVATE_FILE_MODE
            )
            stack.pop_all()
        self._connection = connection
        return connection


def create_log(path: Path, entries: Iterable[LogEntry] = ()) -> None:
    """Creates a log file that holds `entries`, and syncs it and its directory."""
    with _wrap_write_errors(path), closing(sqlite3.connect(path)) as connection:
        connection.execute(_CREATE_TABLE)
    with closing(SqliteLog(path, 0)) as log:
        log.extend(entries)
    atomic.fsync_path(path.parent)


def read_log(path: Path, after: int, store_format: int | None = None) -> list[LogEntry]:
    """Returns the verified entries that follow position `after`. Any process may call it during writes.

    `store_format` is that of the log's checkpoint. Without it, every entry must have the current format.
    """
    if not path.is_file():
        raise StateError(f"{path} is missing; restore the store from a backup")
    head_path = _get_head_path(path)
    acknowledged_position = 0
    with suppress(OSError, ValueError):
        acknowledged_position = int(head_path.read_bytes())
    entries: list[LogEntry] = []
    with _wrap_read_errors(path), _open_for_reading(path) as connection:
        for position, action, payload, checksum, remainder in connection.execute(_SELECT_ENTRIES, [after]):
            entry = LogEntry(position, action, payload + remainder if remainder else payload)
            if position != (expected_position := after + len(entries) + 1):
                raise sqlite3.DatabaseError(f"expected write {expected_position}, got write {position}")
            if migrate_checksum(checksum, action, store_format) != entry.checksum:
                raise sqlite3.DatabaseError(f"the checksum of write {position} does not match its content")
            entries.append(entry)
    if (last_position := after + len(entries)) < acknowledged_position:
        raise StateError(
            f"{path} or its -wal file is truncated: it ends at write {last_position}, but write "
            f"{acknowledged_position} was acknowledged; restore a backup, or delete {head_path.name} "
            "to accept the loss"
        )
    return entries


def _get_head_path(log_path: Path) -> Path:
    """Returns the path of the file that holds the last acknowledged position.

    That file reveals a truncated -wal file, which SQLite treats as a crash and recovers from silently.
    """
    return log_path.with_suffix(".head")


def _split_into_rows(entry: LogEntry) -> Iterator[tuple[int, str, memoryview, bytes]]:
    payload = memoryview(entry.payload)
    yield entry.position, entry.action, payload[:MAX_ROW_BYTES], entry.checksum
    if len(payload) > MAX_ROW_BYTES:
        yield -entry.position, "", payload[MAX_ROW_BYTES:], b""


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ExhaustedError(
            f"{path.name} cannot be written ({getattr(error, 'strerror', error)}); "
            "nothing was stored, check whether the disk is full"
        ) from None


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, TypeError, AttributeError) as error:
        raise StateError(f"{path} is damaged ({error}); restore the store from a backup") from None


@contextmanager
def _open_for_reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Yields a connection to a log whose SQL schema is verified. It works on a full or read-only disk."""
    uri = path.resolve().as_uri()
    with ExitStack() as stack:

        def open_connection(uri_parameters: str) -> sqlite3.Connection:
            return stack.enter_context(closing(sqlite3.connect(f"{uri}?{uri_parameters}", uri=True)))

        try:
            # Opening for writing lets SQLite roll back after a crash. It falls back to reading if it must.
            connection = open_connection("mode=rw")
            schema_rows = connection.execute(_SELECT_SCHEMA).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in _UNWRITABLE_ERROR_CODES:
                raise
            # A full or read-only disk cannot hold the -shm file, so no process is writing the log.
            # In exclusive mode, SQLite keeps that index of the -wal file in memory.
            stack.close()
            has_wal = path.with_name(f"{path.name}-wal").exists()
            connection = open_connection("mode=ro&vfs=unix-none" if has_wal else "immutable=1")
            connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            schema_rows = connection.execute(_SELECT_SCHEMA).fetchall()
        if schema_rows != [(_CREATE_TABLE,)]:
            raise sqlite3.DatabaseError(
                f"expected only the unmodified table `changes`, got {len(schema_rows)} schema objects"
            )
        yield connection
