"""Forwards calls from a follower worker, which serves only reads, to the writer worker."""

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from nodekin_graph.call_context import current_call
from nodekin_graph.errors import UnavailableError, UserError
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import AFTER_POSITION, ERROR_REASON, MAX_MESSAGE_BYTES, SERVICE, ErrorReason
from nodekin_server.rpc.servicer import ReadService
from nodekin_server.store.follower import Follower

MAX_TIMEOUT_SECONDS = 1e8  # the remaining time of a call without a deadline overflows gRPC's timeout
WRITER_TIMEOUT_SECONDS = 10.0  # a forwarded call fails after this long if no writer is listening
_WRITER_UNAVAILABLE_DETAILS = (
    "the server's writer process is unavailable; the call may or may not have been applied, "
    "and is safe to retry (an increment only with the same `idempotency_key`)"
)


class ForwardedError(UserError):
    """The status of a failed call to the writer, which is passed on to the original caller."""

    def __init__(self, error: grpc.RpcError) -> None:
        trailers: Any = error.trailing_metadata() or ()
        self.code = error.code()
        self.reason: str | None = dict(trailers).get(ERROR_REASON)
        details = error.details() or ""
        if self.code == grpc.StatusCode.UNAVAILABLE and not self.reason:  # the connection failed
            self.reason = ErrorReason.BACKEND_UNAVAILABLE
            details = _WRITER_UNAVAILABLE_DETAILS
        super().__init__(details)


class Writer:
    """A client of the writer worker. During its restart, calls wait for up to WRITER_TIMEOUT_SECONDS."""

    def __init__(self, address: str) -> None:
        options = {
            "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 100,
            "grpc.enable_http_proxy": 0,
        }
        self._socket_path = address.removeprefix("unix:")
        self._channel = grpc.insecure_channel(address, list(options.items()))

    def call(self, method_name: str, request: Message, *metadata: tuple[str, str]) -> Any:
        """Returns the writer's reply. The call inherits the deadline and cancellation of `current_call`."""
        stub: Any = self._channel.unary_unary(f"/{SERVICE.full_name}/{method_name}")
        context = current_call.get()
        timeout = min(context.time_remaining(), MAX_TIMEOUT_SECONDS) if context else None
        future = stub.future(request.SerializeToString(), timeout, metadata, wait_for_ready=True)
        # A caller that has cancelled may send a newer write, which this one must not overwrite.
        if context and not context.add_callback(future.cancel):
            future.cancel()
        reply_class = GetMessageClass(SERVICE.methods_by_name[method_name].output_type)
        try:
            return reply_class.FromString(self._wait_for_reply(future))
        except grpc.FutureCancelledError:
            raise grpc.RpcError from None
        except grpc.RpcError as error:
            raise ForwardedError(error) from None

    def _wait_for_reply(self, future: Any) -> Any:
        """Waits for as long as the writer is listening, since a checkpoint or a rollout can take minutes."""
        while True:
            with suppress(grpc.FutureTimeoutError):
                return future.result(WRITER_TIMEOUT_SECONDS)
            with socket.socket(socket.AF_UNIX) as probe:
                is_listening = probe.connect_ex(self._socket_path) == 0
            if not is_listening and future.cancel():
                raise UnavailableError(_WRITER_UNAVAILABLE_DETAILS)

    def wait_for_position(self, position: int) -> None:
        """Returns once the writer has applied the log up to `position`."""
        self.call("Info", pb.InfoRequest(), (AFTER_POSITION, str(position)))

    def close(self) -> None:
        """Closes the connection."""
        self._channel.close()


class ForwardingService(ReadService):
    """The servicer of a follower worker. It serves reads itself, and forwards every other method."""

    def __init__(self, store: Follower, writer: Writer, max_message_bytes: int) -> None:
        super().__init__(store, max_message_bytes)
        self._writer = writer

    def __getattr__(self, name: str) -> Callable[[Message], Any]:
        if name not in SERVICE.methods_by_name:
            raise AttributeError(name)
        return partial(self._writer.call, name)
