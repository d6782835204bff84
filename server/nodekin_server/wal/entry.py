"""The entry type of a write-ahead log."""

from typing import NamedTuple

import xxhash


class LogEntry(NamedTuple):
    """One logged write."""

    position: int  # The first write of a store has position 1.
    action: str  # This and `payload` are opaque to the log. `decode_logged_change` decodes them.
    payload: bytes

    @property
    def checksum(self) -> bytes:
        """An 8-byte hash of `payload` and `position`, followed by `action`."""
        return xxhash.xxh3_64_digest(self.payload, self.position) + self.action.encode()
