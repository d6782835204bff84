"""The interface of a write-ahead log."""

from abc import ABC, abstractmethod

from nodekin_graph.call_context import current_call, is_call_active
from nodekin_graph.errors import StateError
from nodekin_server.wal.entry import LogEntry


class AbandonedWriteError(StateError):
    """A write's call was cancelled or timed out, so its client may already have sent a later write."""


def require_active_call() -> None:
    """Raises `AbandonedWriteError` if the current call was cancelled or is past its deadline."""
    if not is_call_active(current_call.get()):
        raise AbandonedWriteError("the call was cancelled or exceeded its deadline; nothing was stored")


class Log(ABC):
    """Assigns consecutive positions to writes and stores them durably. It is not thread-safe."""

    @abstractmethod
    def append(self, action: str, payload: bytes, only_after: int | None = None) -> int | None:
        """Stores a write, and returns its position once it is durable.

        If `only_after` is set and is not the last position, stores nothing and returns None.
        The write is never ordered after one that began after its call was cancelled or timed out.
        """

    @abstractmethod
    def read(self, after: int) -> list[LogEntry]:
        """Returns the entries that follow position `after`: possibly only a non-empty prefix of them."""

    @abstractmethod
    def close(self) -> None:
        """Releases the log's connections and files."""
