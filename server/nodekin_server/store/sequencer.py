"""The interface that orders writes and makes them durable, and its implementation for a single server."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import ClassVar

from nodekin_server.codec.changes import encode_log_action
from nodekin_server.commands import Change
from nodekin_server.locks import FifoLock
from nodekin_server.store.reader import StoreReader
from nodekin_server.wal.sqlite import SqliteLog

# Released clients resend a write to another replica only if its UNAVAILABLE error ends with this text.
NOT_STORED_SUFFIX = "; nothing was stored, and reads go on"


class Sequencer(ABC):
    """Determines the order of a store's writes, and stores them in `local_log`.

    A thread that appends to or replaces `local_log` holds `lock`, and applies the new entries before
    releasing it. So whenever `lock` is free, the state and `local_log` are at the same position.
    """

    is_replicated: ClassVar[bool]

    def __init__(self, reader: StoreReader, local_log: SqliteLog) -> None:
        self._reader = reader
        self.local_log = local_log
        self.lock = FifoLock()

    @abstractmethod
    def start(self, stack: ExitStack) -> None:
        """Catches up with other servers' writes, and keeps applying them until `stack` closes."""

    @abstractmethod
    def commit_change(self, change: Change, payload: bytes) -> int:
        """Enforces `change.require_nodes`, logs `payload` durably, and returns its position.

        The caller holds `lock`, and must then apply the change: the state has every earlier write.
        """

    @abstractmethod
    def catch_up(self) -> None:
        """Applies every write that other servers have committed so far."""

    @abstractmethod
    def wait_for_position(self, position: int) -> None:
        """Applies other servers' writes up to `position`."""

    @abstractmethod
    def prepare_log_switch(self) -> None:
        """Persists any state derived from `local_log`, before a checkpoint replaces it. Requires `lock`."""

    def close(self) -> None:
        """Closes the current local log."""
        self.local_log.close()


class LocalSequencer(Sequencer):
    """Orders writes by the local log alone. It is the only writer, so its catch-up methods are no-ops."""

    is_replicated = False

    def commit_change(self, change: Change, payload: bytes) -> int:
        graph = self._reader.state.graph
        if change.require_nodes:
            graph.require_nodes(change)
        self.local_log.append(encode_log_action(change, graph.schema), payload)
        self._reader.shared_status.position = self.local_log.position
        return self.local_log.position

    def start(self, stack: ExitStack) -> None:
        pass

    def catch_up(self) -> None:
        pass

    def wait_for_position(self, position: int) -> None:
        pass

    def prepare_log_switch(self) -> None:
        pass
