"""Operations on the shared log that need a store's files, but not its loaded state."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import xxhash

from nodekin_graph.errors import ExhaustedError, StateError
from nodekin_server.checkpoint.metadata import CheckpointMetadata
from nodekin_server.store.generations import Generation
from nodekin_server.store.shared_status import SharedStatus
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.postgres import PostgresLog
from nodekin_server.wal.replica_identity import REPLICA_FILE, ReplicaIdentity
from nodekin_server.wal.sqlite import SqliteLog


def format_stale_reason(cause: str) -> str:
    """Returns the error message with which a stale replica rejects calls."""
    return f"the server cannot follow its log in PostgreSQL, so it rejects reads: {cause}"


def join_shared_log(
    directory: Path, url: str, shared_status: SharedStatus, stack: ExitStack
) -> tuple[PostgresLog, ReplicaIdentity]:
    """Connects to the shared log, verifies its history, and copies the entries that the local log lacks.

    Call it before loading the state, because replaying all the entries is faster than applying each.
    The caller holds the store's lock.
    """
    shared_log = stack.enter_context(closing(PostgresLog(url)))
    try:
        return shared_log, _copy_missing_entries(directory, shared_log)
    except (StateError, ExhaustedError) as error:
        # If this process replaces a writer that died, the other workers are still serving.
        shared_status.mark_stale(format_stale_reason(str(error)))
        raise


def _copy_missing_entries(directory: Path, shared_log: PostgresLog) -> ReplicaIdentity:
    generation = Generation.read_current(directory)
    checkpoint, entries = generation.open(verify_derived=False)
    metadata = checkpoint.metadata
    identity = _read_identity(directory, metadata, entries) or _create_identity(
        directory, metadata, entries, shared_log
    )
    with closing(SqliteLog(generation.log_path, metadata.position)) as local_log:
        shared_log.attach_replica(identity)
        while entries := shared_log.read(local_log.position):
            local_log.extend(entries)
            identity = shared_log.identity = identity.advance_position(entries)
    return identity


def _read_identity(
    directory: Path, metadata: CheckpointMetadata, entries: Sequence[LogEntry]
) -> ReplicaIdentity | None:
    """Returns the saved identity, advanced to the end of the local log; None if the store has none."""
    if not (saved_identity := ReplicaIdentity.read(directory)):
        return None
    identity = saved_identity.advance_position(entries)
    if identity.position != (last_position := metadata.position + len(entries)):
        raise StateError(
            f"{directory / REPLICA_FILE} does not belong to this store: expected a position from "
            f"{metadata.position} to {last_position}, got {saved_identity.position}; "
            "start from a backup of a replica"
        )
    return identity


def _create_identity(
    directory: Path, metadata: CheckpointMetadata, entries: Sequence[LogEntry], shared_log: PostgresLog
) -> ReplicaIdentity:
    """Writes a new replica identity. Creates the shared log if absent; its `origin` must match the store."""
    position = metadata.position + len(entries)
    origin_fields = [metadata.model, metadata.truth, metadata.position, [entry.checksum for entry in entries]]
    origin = xxhash.xxh3_128_hexdigest(msgspec.json.encode(origin_fields))
    if shared_log.read_head() is None:
        shared_log.create_tables(origin, position)
    if (head := shared_log.read_head()) is None or head.origin != origin:
        raise StateError(
            f"the database holds the log of another store than {directory}; "
            "start this replica from a backup of an existing replica, or set --log to another database"
        )
    identity = ReplicaIdentity.create(head.id, position)
    identity.write(directory)
    return identity
