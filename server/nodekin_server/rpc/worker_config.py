"""The identity of one worker of a multi-process server. It imports no large library, for the supervisor."""

from pathlib import Path

import msgspec

WRITER_SLOT = 0


class WorkerConfig(msgspec.Struct, frozen=True):
    """A worker's slot, and the directory through which the workers communicate."""

    slot: int  # its index among the workers
    runtime_directory: str  # accessible only to the server's user

    @property
    def is_writer(self) -> bool:
        """Whether this worker writes the store and serves the metrics port. The others are followers."""
        return self.slot == WRITER_SLOT

    @property
    def shared_status_path(self) -> Path:
        """The file of the SharedStatus that all workers map."""
        return Path(self.runtime_directory) / "status"

    @property
    def writer_address(self) -> str:
        """The Unix socket on which the writer receives forwarded calls."""
        return f"unix:{self.runtime_directory}/writer"
