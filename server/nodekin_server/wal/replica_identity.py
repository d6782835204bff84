"""The file replica.json, which ties a replica's directory to one shared log.

A replica that followed any other log would silently diverge from its peers.
"""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from nodekin_graph.files import atomic
from nodekin_graph.files.checksums import read_metadata, write_metadata
from nodekin_server.wal.entry import LogEntry

REPLICA_FILE = "replica.json"
REPLICA_FORMAT = 1


class ReplicaIdentity(Struct, frozen=True, kw_only=True):
    """Identifies a shared log and its history up to `position`.

    On disk, `position` lies between the checkpoint's position and the end of the local log.
    """

    format: int = REPLICA_FORMAT
    log: str  # The id of the shared log.
    position: int
    digest: bytes  # A hash chain over the log's id and every write up to `position`.

    @classmethod
    def create(cls, log_id: str, position: int) -> ReplicaIdentity:
        """Returns the identity at the start of a shared log, whose first write follows `position`."""
        return cls(log=log_id, position=position, digest=sha256(log_id.encode()).digest())

    @classmethod
    def read(cls, store_directory: Path) -> ReplicaIdentity | None:
        """Returns the saved identity, or None if the store is not a replica."""
        path = store_directory / REPLICA_FILE
        return read_metadata(path, cls, REPLICA_FORMAT) if path.exists() else None

    def write(self, store_directory: Path) -> None:
        """Replaces the store's replica.json atomically."""
        with atomic.write_atomically(store_directory / REPLICA_FILE) as temporary_path:
            write_metadata(temporary_path, self)
            atomic.restrict_to_owner(temporary_path)

    def advance_position(self, entries: Sequence[LogEntry]) -> ReplicaIdentity:
        """Returns the identity after `entries`, which must start at or before `position + 1`."""
        position, digest = self.position, self.digest
        for entry in entries:
            if entry.position == position + 1:
                position += 1
                digest = sha256(digest + sha256(entry.payload).digest() + entry.action.encode()).digest()
        return ReplicaIdentity(log=self.log, position=position, digest=digest)
