"""Lets a transport other than gRPC make calls through the dispatcher, in the server's process."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from time import monotonic, perf_counter
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import ERROR_REASON, REQUEST_ID, SERVICE
from nodekin_server.rpc.dispatcher import Dispatcher, get_required_role
from nodekin_server.rpc.health import Health
from nodekin_server.rpc.kserve import INFERENCE_SERVICE, InferenceService
from nodekin_server.rpc.search import SEARCH_METHOD, parse_search_request, search_store
from nodekin_server.rpc.servicer import Service

_REPLY_CLASSES: dict[str, Any] = {
    method.name: GetMessageClass(method.output_type)
    for service in (SERVICE, INFERENCE_SERVICE)
    for method in service.methods
} | {SEARCH_METHOD: pb.RecommendReply}


class AbortedCallError(Exception):
    """A call failed, and the dispatcher has recorded that.

    Its `args` are the status code, the details, the error reason and the request id.
    """


class GatewayCall:
    """The dispatcher's `Context` for the calls of one request of another transport. It is thread-safe."""

    def __init__(self, metadata: Iterable[tuple[str, str]], peer: str) -> None:
        self.start_time = perf_counter()
        self.trailers: dict[str, str] = {}
        self.is_aborted = False
        self._metadata = metadata
        self._peer = peer
        self._deadline = math.inf
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], Any]] | None = []  # None once the call has ended

    def set_timeout(self, seconds: float) -> None:
        """Sets the deadline, which is unlimited at first."""
        self._deadline = monotonic() + seconds

    def invocation_metadata(self) -> Iterable[tuple[str, str]]:
        return self._metadata

    def peer(self) -> str:
        return self._peer

    def is_active(self) -> bool:
        return self._callbacks is not None

    def time_remaining(self) -> float:
        return self._deadline - monotonic()

    def add_callback(self, callback: Callable[[], Any]) -> bool:
        with self._lock:
            if self._callbacks is None:
                return False
            self._callbacks.append(callback)
            return True

    def cancel(self) -> None:
        """Ends the call and runs its callbacks. The transport also calls this after it has responded."""
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            callback()

    def set_trailing_metadata(self, trailing_metadata: tuple[tuple[str, str], ...]) -> None:
        self.trailers = dict(trailing_metadata)

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        self.is_aborted = True
        raise AbortedCallError(code, details, self.trailers.get(ERROR_REASON), self.trailers.get(REQUEST_ID))


class Gateway:
    """Calls the handlers that gRPC calls, so that keys, admission control, metrics and the log apply.

    `method` is the name of an RPC of either protocol, or SEARCH_METHOD. `send` and `stream` block, so the
    transport runs them on `executor`, which has a thread for each of `max_calls` calls.
    """

    def __init__(
        self, dispatcher: Dispatcher, servicer: Service, health: Health, executor: Executor, max_calls: int
    ) -> None:
        self.auth = dispatcher.auth
        self.executor = executor
        self.max_calls = max_calls
        self._dispatcher = dispatcher
        self._handlers: dict[str, Any] = {
            **dispatcher.bind_handlers(SERVICE, servicer),
            **dispatcher.bind_handlers(INFERENCE_SERVICE, InferenceService(servicer, health)),
            SEARCH_METHOD: dispatcher.bind_function(
                SEARCH_METHOD, partial(search_store, servicer.store), parse_search_request
            ),
        }

    def authorize_call(self, method: str, call: GatewayCall) -> None:
        """Raises the error of `AuthConfig.authorize_call`, before a transport reads the request."""
        self.auth.authorize_call(call.invocation_metadata(), get_required_role(method))

    def send(self, method: str, request: bytes, call: GatewayCall) -> Message:
        """Returns the reply to a serialized request. Raises AbortedCallError."""
        self._count_call()
        reply: Message = _REPLY_CLASSES[method].FromString(
            self._handlers[method].stream_unary(iter([request]), call)
        )
        return reply

    def stream(self, method: str, request: bytes, call: GatewayCall) -> Iterator[Message]:
        """Yields the replies to a serialized request. Raises AbortedCallError."""
        self._count_call()
        for reply in self._handlers[method].stream_stream(iter([request]), call):
            yield _REPLY_CLASSES[method].FromString(reply)

    def reject_call(self, method: str, call: GatewayCall, error: Exception) -> NoReturn:
        """Records an `error` that the transport raised itself, and raises it as an AbortedCallError."""
        self._count_call()
        self._dispatcher.abort_call(method, call, call.start_time, error)

    def _count_call(self) -> None:
        if self._dispatcher.metrics:
            self._dispatcher.metrics.count_received_call()
