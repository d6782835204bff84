"""Lets a forked child use gRPC where that is safe, and makes it raise where it is not.

gRPC prepares for a fork only if no thread is inside its core. Otherwise the child hangs or crashes, even
on a new channel. So a fork first blocks new calls and waits for the running ones.
"""

import ctypes
import os
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from nodekin.errors import FailedPreconditionError

DRAIN_TIMEOUT_SECONDS = 1.0


@dataclass(eq=False)
class ProcessState:
    """The gRPC usage of all clients in one process."""

    failure: str | None = None  # why this process cannot use gRPC
    has_used_grpc: bool = False
    calls: list[None] = field(default_factory=list)  # a counter of running calls; append and pop are atomic
    streams: set[Any] = field(default_factory=set)
    channels: WeakSet[Any] = field(default_factory=WeakSet)


lock = threading.RLock()  # held during a fork, and to start a call
current = ProcessState()
_child_failure: str | None = None


def require_same_process(process: ProcessState) -> None:
    """Raises FailedPreconditionError if this process is a fork of the one that `process` describes."""
    if process is not current:
        raise FailedPreconditionError("a stream cannot be read after a fork; start it in this process")


def iterate_stream(stream: Any) -> Generator[Any]:
    """Yields the replies of a blocking stream, then cancels it. Until then, a thread is in the gRPC core."""
    process = current
    process.streams.add(stream)
    try:
        for reply in stream:
            yield reply
            require_same_process(process)
    finally:
        if process is current:
            process.calls.append(None)  # until the thread has seen the cancellation
            process.streams.discard(stream)
            stream.cancel()
            if not stream.add_callback(process.calls.pop):
                process.calls.pop()


def _find_fork_hazard() -> str | None:
    """Waits for running calls. Returns why a child could not use gRPC, or None if it can."""
    if current.failure:
        return current.failure
    # grpc.aio has one polling thread, which stays in the core for as long as any of its channels exists.
    if any(thread.name.endswith("(_poll_wrapper)") for thread in threading.enumerate()):
        return "an AsyncClient or another grpc.aio channel was open"
    if current.streams:
        return "an export or recommend_each stream was open"
    setting = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "")
    if current.has_used_grpc and setting.lower() in ("0", "f", "false", "n", "no"):
        return f"GRPC_ENABLE_FORK_SUPPORT was {setting}"
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    while current.calls:
        if time.monotonic() > deadline:
            return f"a call in another thread did not finish within {DRAIN_TIMEOUT_SECONDS:g} s"
        time.sleep(0.001)
    return None


def _prepare_fork() -> None:
    global _child_failure
    lock.acquire()
    _child_failure = "the wait for running calls was interrupted"
    _child_failure = _find_fork_hazard()


def _reset_in_child() -> None:
    global current
    # The finalizers of these objects wait for threads that the child lacks, so they must never run.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*current.channels, *current.streams]))
    current = ProcessState(_child_failure)
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=lock.release, after_in_child=_reset_in_child)
