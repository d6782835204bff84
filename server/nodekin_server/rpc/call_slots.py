"""Keeps calls that wait for their peer from occupying all of a server's `--max-calls` threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, NoReturn, Protocol

import grpc

from nodekin_graph.call_context import CallContext, is_call_active
from nodekin_graph.errors import ExhaustedError

STALL_SECONDS = 5.0  # a call that has waited this long for its peer may be cancelled
SWEEP_INTERVAL_SECONDS = 0.5
MAX_EXPORTS = 4  # each holds a private copy of the changes since the checkpoint
EXPORT_QUEUE_SECONDS = 30.0
# A cancelled export gets this long to release its permit before a second one is cancelled.
EXPORT_RELEASE_SECONDS = 2.0
NO_MESSAGE_DETAILS = "the call ended without a request message; expected one"


class Context(CallContext, Protocol):
    """The part of gRPC's `ServicerContext` that handlers use. `GatewayCall` implements it too."""

    def invocation_metadata(self) -> Any: ...
    def set_trailing_metadata(self, trailing_metadata: tuple[tuple[str, str], ...]) -> None: ...
    def peer(self) -> str: ...
    def cancel(self) -> None: ...
    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn: ...


WaitingCalls = dict[Context, float]  # each call's time.monotonic() at the start of its wait


class CallSlots:
    """Limits each kind of call that can hold a thread while it is idle.

    - Public calls, which need no API key, get a quarter of the slots. One is cancelled when it stalls, or
      when it has been idle for the longest and another public call needs its slot.
    - Request streams get half of the slots, and may be idle indefinitely.
    - Other calls are cancelled only if they stall while their slot or export permit is needed.
    """

    def __init__(self, max_calls: int) -> None:
        self._max_public_calls = max(1, max_calls // 4)
        self._max_streams = max(1, max_calls // 2)
        self._max_idle_calls = max(1, max_calls - self._max_public_calls)
        self._lock = threading.Lock()
        self._export_permits = threading.Semaphore(MAX_EXPORTS)
        self._streams: set[Context] = set()
        # Single dict operations are atomic, so the per-request path takes no lock.
        self._public: WaitingCalls = {}
        self._pending: WaitingCalls = {}  # waiting for their request message or for an export permit
        self._sending: WaitingCalls = {}  # exports that are waiting for their consumer

    def receive_request(self, requests: Iterator[bytes], context: Context) -> bytes | None:
        """Returns the first message of an authenticated call, or None if it has none."""
        self._pending[context] = monotonic()
        try:
            return next(requests, None)
        finally:
            self._pending.pop(context, None)

    @contextmanager
    def hold_public_slot(self, context: Context) -> Iterator[None]:
        """Counts a call that needs no key. Entering again for the same call only restarts its idle time."""
        with self._lock:
            is_nested = context in self._public
            if not is_nested and len(self._public) >= self._max_public_calls:
                _cancel_stalled_calls([self._public], 0, 1)
            self._public[context] = monotonic()
        try:
            yield
        finally:
            if not is_nested:
                self._public.pop(context, None)

    @contextmanager
    def hold_stream_slot(self, context: Context) -> Iterator[None]:
        """Counts a request stream, or raises ExhaustedError if the limit of streams is reached."""
        with self._lock:
            if len(self._streams) >= self._max_streams:
                raise ExhaustedError(
                    f"{self._max_streams} streams are open, which is the limit (half of --max-calls); "
                    "close a stream, or send unary calls"
                )
            self._streams.add(context)
        try:
            yield
        finally:
            self._streams.discard(context)

    def limit_export[Reply](self, replies: Iterator[Reply], context: Context) -> Iterator[Reply]:
        """Yields the lazily computed `replies` while it holds one of MAX_EXPORTS permits."""
        self._acquire_export_permit(context)
        try:
            for reply in replies:
                self._sending[context] = monotonic()
                yield reply  # gRPC resumes the generator once flow control has allowed it to send the reply
                self._sending.pop(context, None)
        finally:
            self._sending.pop(context, None)
            self._export_permits.release()

    @contextmanager
    def run_sweeper(self) -> Iterator[None]:
        """Cancels stalled calls from a background thread, because gRPC runs no handler if no slot is free."""
        stop_event = threading.Event()

        def sweep_calls() -> None:
            while not stop_event.wait(SWEEP_INTERVAL_SECONDS):
                _cancel_stalled_calls([self._public], STALL_SECONDS, len(self._public))
                idle_count = sum(map(len, (self._public, self._streams, self._pending, self._sending)))
                if idle_count > self._max_idle_calls:
                    excess_count = idle_count - self._max_idle_calls
                    _cancel_stalled_calls([self._pending, self._sending], STALL_SECONDS, excess_count)

        thread = threading.Thread(target=sweep_calls, name="nodekin-call-sweeper", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _acquire_export_permit(self, context: Context) -> None:
        start_time = self._pending[context] = monotonic()
        timeout = 0.0
        try:
            while not self._export_permits.acquire(timeout=timeout):
                if not is_call_active(context):
                    raise grpc.RpcError
                if monotonic() - start_time > EXPORT_QUEUE_SECONDS:
                    raise ExhaustedError(
                        f"{MAX_EXPORTS} exports are running, which is the limit, and none ended within "
                        f"{EXPORT_QUEUE_SECONDS:g} s; retry later"
                    )
                has_cancelled = _cancel_stalled_calls([self._sending], STALL_SECONDS, 1)
                timeout = EXPORT_RELEASE_SECONDS if has_cancelled else 0.1
        finally:
            self._pending.pop(context, None)


def _cancel_stalled_calls(groups: list[WaitingCalls], min_seconds: float, max_count: int) -> int:
    """Cancels up to `max_count` calls that have waited `min_seconds`, oldest first. Returns their count."""
    entries = [
        (start_time, context, calls) for calls in groups for context, start_time in calls.copy().items()
    ]
    cutoff_time = monotonic() - min_seconds
    cancelled_count = 0
    for start_time, context, calls in sorted(entries, key=lambda entry: entry[0]):
        if start_time > cutoff_time or cancelled_count == max_count:
            break
        if calls.pop(context, None) is not None:
            context.cancel()
            cancelled_count += 1
    return cancelled_count
