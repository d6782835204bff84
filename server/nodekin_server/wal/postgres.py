"""The write-ahead log that replicas share, in PostgreSQL."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

from nodekin_graph.errors import InputError, StateError
from nodekin_server.log_migrations import migrate_head_table
from nodekin_server.postgres import connect, sql, wrap_database_errors
from nodekin_server.wal import postgres_statements as statements
from nodekin_server.wal.base import Log, require_active_call
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.replica_identity import REPLICA_FILE, ReplicaIdentity

PAGE_ENTRIES = 512
PAGE_BYTES = 32 << 20  # A larger entry is read alone.
STATEMENT_TIMEOUT_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 2 << 20  # Extends the timeout of a statement that transfers a large entry.
MAX_PAYLOAD_BYTES = (1 << 30) - (1 << 10)  # A message of PostgreSQL's protocol must be below 1 GiB.
OPTIMISTIC_ATTEMPTS = 3
MAX_OPTIMISTIC_BYTES = 1 << 20  # A larger payload is sent only once, so it commits under the row lock.
LOCK_HOLD_SECONDS = 2.0  # After this time, the database disconnects a stalled holder of the row lock.
NOTIFICATION_TIMEOUT_SECONDS = 3.0
_CLIENT_TIMEOUT_FACTOR = 1.1  # The client waits this much longer, so the database's timeout fires first.
_READ_FAILURE = "the log in PostgreSQL cannot be read"


class LogHead(NamedTuple):
    """The identity and the extent of a shared log."""

    id: str
    origin: str  # A hash of the store that created the log.
    trimmed_position: int  # The log holds the writes after this position.
    position: int


class PostgresLog(Log):
    """A connection to the shared log. After a connection failure, open another instance.

    One thread may call `wait_for_notification` while another calls the other methods.

    Once `identity` is set, each statement verifies that the log still has that history, because a database
    can be restored, or a log trimmed, while a connection is open.
    """

    def __init__(self, url: str) -> None:
        self.identity: ReplicaIdentity | None = None
        with ExitStack() as stack, wrap_database_errors("the log in PostgreSQL cannot be opened"):
            self._connection = stack.enter_context(connect(url))
            self._listener = stack.enter_context(connect(url))
            for connection in (self._connection, self._listener):
                connection.timeout_seconds = _CLIENT_TIMEOUT_FACTOR * STATEMENT_TIMEOUT_SECONDS
            self._require_dedicated_session()
            for connection in (self._connection, self._listener):
                connection.override_settings(
                    is_local=False,
                    statement_timeout=f"{STATEMENT_TIMEOUT_SECONDS}s",
                    default_transaction_isolation="read committed",
                )
            self._connection.execute(statements.ENABLE_SYNCHRONOUS_COMMIT)
            self._listener.execute("LISTEN nodekin_log")
            stack.pop_all()

    def read_head(self) -> LogHead | None:
        """Returns the head of the log, or None if the database has no log."""
        with wrap_database_errors(_READ_FAILURE):
            if self._connection.execute("SELECT to_regclass('nodekin_log_head')").fetchone() == (None,):
                return None
            row = self._connection.execute(statements.SELECT_HEAD).fetchone()
        return LogHead(*row) if row else None

    def create_tables(self, origin: str, position: int) -> None:
        """Creates an empty log whose first write follows `position`, unless the tables exist."""
        with (
            wrap_database_errors("the log's tables cannot be created in PostgreSQL"),
            self._connection.transaction(),
        ):
            self._connection.execute("SELECT pg_advisory_xact_lock(hashtext('nodekin_log'))")
            # `read_head` uses the session's catalog cache, which may not yet show a table this recent.
            if not self._connection.execute(statements.SELECT_LOG_TABLE).rowcount:
                self._connection.execute(statements.CREATE_TABLES)
                self._connection.execute(statements.ADD_TOKEN_COLUMN)
                self._connection.execute(statements.INSERT_HEAD, [origin, position])

    def attach_replica(self, identity: ReplicaIdentity) -> LogHead:
        """Sets `identity` and returns the head. Raises `StateError` unless the log has that history."""
        if (head := self.read_head()) is None or head.id != identity.log:
            raise _create_wrong_log_error(identity, head)
        self.identity = identity
        self._read_rows(identity.position, max_rows=1, max_bytes=0)
        with wrap_database_errors("the log's tables cannot be upgraded in PostgreSQL"):
            migrate_head_table(self._connection, statements.ADD_TOKEN_COLUMN)
        return head

    def append(self, action: str, payload: bytes, only_after: int | None = None) -> int | None:
        """Implements `Log.append`. Also returns None if the log lacks the history of `identity`.

        In that case, the next `read` raises an error with the cause.

        The network can delay a statement until after its caller's next write, so the commit is fenced.
        The write takes a token from a sequence, checks that its call is active, and commits only if no
        write with a later token has. A write that the caller sends afterwards has a later token.

        Concurrent writes conflict only if they are reordered. After repeated conflicts, the caller is
        checked under the head's row lock, which cannot conflict but blocks other writes for a round trip.
        """
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise InputError(
                f"a write to a replica may have at most {MAX_PAYLOAD_BYTES} bytes, got {len(payload)}; "
                "split it into smaller writes"
            )
        attempt_count = OPTIMISTIC_ATTEMPTS if len(payload) <= MAX_OPTIMISTIC_BYTES else 0
        with wrap_database_errors("the log in PostgreSQL cannot be written"):
            for _ in range(attempt_count):
                token = (
                    self._allocate_fencing_token() if only_after is None else None
                )  # `only_after` is a fence itself.
                require_active_call()
                position = self._insert_entry(action, payload, only_after, token)
                if position is not None or only_after is not None:
                    return position
            with self._open_transaction(_get_timeout_seconds(len(payload))):
                position = self._insert_entry(action, payload, only_after, token=None)
                require_active_call()
            return position

    def read(self, after: int) -> list[LogEntry]:
        rows = self._read_rows(after, 1 + PAGE_ENTRIES, PAGE_BYTES)
        if rows and (first_payload_bytes := rows[0][3]) > PAGE_BYTES:
            with (
                wrap_database_errors(_READ_FAILURE),
                self._open_transaction(_get_timeout_seconds(first_payload_bytes)),
            ):
                rows = self._read_rows(after, max_rows=2, max_bytes=first_payload_bytes)
        return [
            LogEntry(position, action, payload)
            for position, _, action, _, payload in takewhile(lambda row: row[4] is not None, rows)
        ]

    def trim_entries(self, last_position: int) -> int:
        """Removes the writes up to and including `last_position`, and returns their number."""
        with wrap_database_errors("the log in PostgreSQL cannot be trimmed"), self._open_transaction(None):
            cursor = self._connection.execute("DELETE FROM nodekin_log WHERE position < %s", [last_position])
            self._connection.execute(
                "UPDATE nodekin_log SET request = '' WHERE position = %s", [last_position]
            )
        return cursor.rowcount

    def wait_for_notification(self, timeout_seconds: float) -> int | None:
        """Waits until a commit is announced and returns the latest announced position, or None on timeout."""
        with wrap_database_errors("the connection to PostgreSQL was lost"):
            notifications = list(self._listener.notifies(timeout=timeout_seconds, stop_after=1))
        payloads = (notification.payload for notification in notifications)
        return max((int(payload) for payload in payloads if payload.isdecimal()), default=None)

    def close(self) -> None:
        self._connection.close()
        self._listener.close()

    def _require_dedicated_session(self) -> None:
        """Rejects a pooler that shares sessions, which delivers no notification to an idle client."""
        if self._listener.execute("SELECT pg_backend_pid()").fetchone() == (self._listener.info.backend_pid,):
            return  # The connection is direct: a pooler reports a different process id.
        channel = sql.Identifier(f"nodekin_probe_{secrets.token_hex(8)}")
        self._listener.execute(sql.SQL("LISTEN {}").format(channel))
        self._connection.execute(sql.SQL("NOTIFY {}").format(channel))
        if not list(self._listener.notifies(timeout=NOTIFICATION_TIMEOUT_SECONDS, stop_after=1)):
            raise InputError(
                "--log points to a connection pooler in transaction or statement mode, which cannot keep "
                "LISTEN, session settings or prepared statements; connect directly, or in session mode"
            )

    @contextmanager
    def _open_transaction(self, timeout_seconds: float | None) -> Iterator[None]:
        """Opens a transaction whose statements have the timeout `timeout_seconds`, or none if it is None."""
        connection = self._connection
        previous_timeout = connection.timeout_seconds
        try:
            with connection.transaction():
                connection.override_settings(is_local=True, statement_timeout=f"{timeout_seconds or 0:.3f}s")
                connection.timeout_seconds = timeout_seconds and _CLIENT_TIMEOUT_FACTOR * timeout_seconds
                yield
        finally:
            connection.timeout_seconds = previous_timeout

    def _allocate_fencing_token(self) -> int:
        return int(self._connection.execute("SELECT nextval('nodekin_log_head_token_seq')").fetchall()[0][0])

    def _insert_entry(
        self, action: str, payload: bytes, only_after: int | None, token: int | None
    ) -> int | None:
        """Returns the entry's position, or None on a conflict with `only_after`, `token` or `identity`."""
        parameters = {
            "action": action,
            "payload": payload,
            "only_after": only_after,
            "token": token,
            "replica_position": self.identity and self.identity.position,
            "replica_digest": self.identity and self.identity.digest,
            "lock_timeout": f"{LOCK_HOLD_SECONDS}s",
        }
        row = self._connection.execute(statements.APPEND_ENTRY, parameters).fetchone()
        return row[0] if row else None

    def _read_rows(self, after: int, max_rows: int, max_bytes: int) -> list[tuple[Any, ...]]:
        """Returns rows of (position, digest, action, size, payload) that follow position `after`.

        The row at `after` counts towards `max_rows`. It must exist, and must match `identity`.
        """
        parameters = {"after": after, "max_rows": max_rows, "max_bytes": max_bytes}
        with wrap_database_errors(_READ_FAILURE):
            rows = self._connection.execute(statements.SELECT_PAGE, parameters, binary=True).fetchall()
        identity = self.identity
        is_contiguous = rows and [row[0] for row in rows] == list(range(after, after + len(rows)))
        if not is_contiguous or (identity and identity.position == after and identity.digest != rows[0][1]):
            raise self._diagnose_mismatch(after)
        return rows[1:]

    def _diagnose_mismatch(self, position: int) -> StateError:
        """Returns an error that explains why the log does not continue this store's history at `position`."""
        if (head := self.read_head()) is None or (self.identity and head.id != self.identity.log):
            return _create_wrong_log_error(self.identity, head)
        if position < (head.trimmed_position or 0):
            return StateError(
                f"the log in PostgreSQL was trimmed past write {position}, the last write of this store, "
                f"to write {head.trimmed_position}; start this replica from a newer backup"
            )
        return StateError(
            f"the database has lost writes that this store holds (up to write {position}), as after a "
            f"restore; create a new log from the replica with the highest position: delete its "
            f"{REPLICA_FILE}, and set --log to an empty database"
        )


def _get_timeout_seconds(byte_count: int) -> float:
    return STATEMENT_TIMEOUT_SECONDS + byte_count / MIN_BYTES_PER_SECOND


def _create_wrong_log_error(identity: ReplicaIdentity | None, head: LogHead | None) -> StateError:
    expected_log = f"log {identity.log}" if identity else "a shared log"
    actual_log = f"another log, {head.id}" if head else "no log"
    return StateError(
        f"this store is a replica of {expected_log}, but the database has {actual_log}; "
        f"check --log, or delete the store's {REPLICA_FILE} to create a new log from it"
    )
