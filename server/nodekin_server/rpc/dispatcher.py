"""Binds a servicer's methods to gRPC, adding authorization, admission control, metrics and the call log."""

import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from nodekin_graph.call_context import current_call, is_call_active
from nodekin_graph.errors import InputError, quote_value
from nodekin_protos.wire import AFTER_POSITION, ERROR_REASON, FRESH_POSITION, MAX_MESSAGE_BYTES, REQUEST_ID
from nodekin_server import timing
from nodekin_server.rpc.auth import AuthConfig, Role
from nodekin_server.rpc.call_slots import NO_MESSAGE_DETAILS, CallSlots, Context
from nodekin_server.rpc.coalescing import MAX_SMALL_REQUEST_BYTES, is_batchable
from nodekin_server.rpc.metrics import Metrics
from nodekin_server.rpc.scheduler import AdmissionController, QueueEntry
from nodekin_server.rpc.status import get_error_status

BATCHABLE_METHODS = ("Recommend", "RecommendEach")
# The reads that compute.
PERMIT_METHODS = (*BATCHABLE_METHODS, "Embed", "Predict", "Explain", "Get", "ModelInfer", "Search")
REQUIRED_ROLES = {  # every other method requires ADMIN
    **dict.fromkeys(("ServerLive", "ServerReady", "ModelReady"), Role.NONE),
    **dict.fromkeys((*PERMIT_METHODS, "Export", "Info", "ServerMetadata", "ModelMetadata"), Role.READ),
    **dict.fromkeys(("Upsert", "AddEdges", "RemoveEdges", "Delete", "Flush"), Role.WRITE),
}
_AUTH_FAILURE_CODES = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)

type Handler = grpc.RpcMethodHandler[bytes, bytes]

logger = logging.getLogger("nodekin")


def get_required_role(method_name: str) -> Role:
    """Returns the lowest role that may call a method."""
    return REQUIRED_ROLES.get(method_name, Role.ADMIN)


class _Method(NamedTuple):
    name: str
    execute: Callable[[Any], Any]
    parse: Callable[[bytes], Any]
    required_role: Role
    needs_permit: bool
    execute_batch: Callable[[list[Any]], list[Any]] | None  # returns a reply or an error for each request


@dataclass(frozen=True)
class Dispatcher:
    """Creates the gRPC handlers of a servicer.

    Every method is bound with a request stream, which is identical to a unary request on the wire. gRPC then
    reads a message only when the handler asks for it, so an unauthenticated caller consumes no memory.
    """

    auth: AuthConfig
    admission: AdmissionController
    max_message_bytes: int
    metrics: Metrics | None
    logs_calls: bool
    slots: CallSlots
    # Waits until the writes up to its first argument are applied, and those up to its second are refreshed.
    wait_for_writes: Callable[[int, int], None] | None = None

    def bind_handlers(self, service: ServiceDescriptor, servicer: object) -> dict[str, Handler]:
        """Returns a handler for each method of `service`, by name."""
        handlers = {}
        for descriptor in service.methods:
            name = descriptor.name
            method = _Method(
                name,
                getattr(servicer, name),
                GetMessageClass(descriptor.input_type).FromString,
                get_required_role(name),
                name in PERMIT_METHODS,
                getattr(servicer, "recommend_batch", None) if name in BATCHABLE_METHODS else None,
            )
            if descriptor.server_streaming:
                handlers[name] = self._create_streaming_handler(method, descriptor.client_streaming)
            else:
                handlers[name] = self._create_unary_handler(method)
        return handlers

    def bind_function(
        self, name: str, execute: Callable[[Any], Any], parse: Callable[[bytes], Any]
    ) -> Handler:
        """Returns the handler of a unary method that is in no service descriptor."""
        method = _Method(name, execute, parse, get_required_role(name), name in PERMIT_METHODS, None)
        return self._create_unary_handler(method)

    def _create_unary_handler(self, method: _Method) -> Handler:
        records_success = self.metrics or self.logs_calls or method.required_role == Role.ADMIN

        def handle_call(requests: Iterator[bytes], context: Context) -> bytes:
            start_time = perf_counter()
            try:
                request = self._receive_request(method, requests, context)
                if method.needs_permit:
                    reply = self._execute_with_permit(method, request, context)
                else:
                    reply = _execute_request(method, request)
            except Exception as error:
                self.abort_call(method.name, context, start_time, error)
            if records_success:
                self._record_call(method.name, context, start_time, grpc.StatusCode.OK)
            return reply

        return grpc.stream_unary_rpc_method_handler(handle_call)

    def _create_streaming_handler(self, method: _Method, is_bidirectional: bool) -> Handler:
        def handle_call(requests: Iterator[bytes], context: Context) -> Iterator[bytes]:
            start_time = perf_counter()
            try:
                if is_bidirectional:
                    yield from self._serve_request_stream(method, requests, context)
                else:
                    replies = method.execute(method.parse(self._receive_request(method, requests, context)))
                    for reply in self.slots.limit_export(replies, context):
                        yield reply.SerializeToString()
                    self._record_call(method.name, context, start_time, grpc.StatusCode.OK)
            except Exception as error:
                self.abort_call(method.name, context, start_time, error)

        return grpc.stream_stream_rpc_method_handler(handle_call)

    def _serve_request_stream(
        self, method: _Method, requests: Iterator[bytes], context: Context
    ) -> Iterator[bytes]:
        """Yields a reply to each request. The metrics and the log count each as a separate call."""
        self._authorize_call(method, context)
        with self.slots.hold_stream_slot(context):
            for request in requests:
                start_time = perf_counter()
                self._prepare_request(method, request, context)
                reply = self._execute_with_permit(method, request, context)
                self._record_call(method.name, context, start_time, grpc.StatusCode.OK)
                yield reply

    def _receive_request(self, method: _Method, requests: Iterator[bytes], context: Context) -> bytes:
        """Authorizes a call that has one request, and returns that request."""
        self._authorize_call(method, context)
        if method.required_role:
            request = self.slots.receive_request(requests, context)
        else:
            with self.slots.hold_public_slot(context):
                request = next(requests, None)
        if request is None:
            raise InputError(NO_MESSAGE_DETAILS)
        self._prepare_request(method, request, context)
        return request

    def _authorize_call(self, method: _Method, context: Context) -> None:
        current_call.set(context)
        self.auth.authorize_call(context.invocation_metadata(), method.required_role)

    def _prepare_request(self, method: _Method, request: bytes, context: Context) -> None:
        """Starts the stage timers, checks the request size, and waits for the writes that it must see."""
        if self.metrics:
            timing.stage_ends.set([])
        if len(request) > self.max_message_bytes:
            raise InputError(
                f"the request has {len(request)} bytes, and the limit is {self.max_message_bytes}; "
                "split it, or raise --max-message-mib"
            )
        if self.wait_for_writes and (method.required_role == Role.READ or method.name == "Dump"):
            metadata = dict(context.invocation_metadata())
            self.wait_for_writes(
                _parse_position(metadata, AFTER_POSITION), _parse_position(metadata, FRESH_POSITION)
            )

    def _execute_with_permit(self, method: _Method, request: bytes, context: Context) -> bytes:
        """Returns the serialized reply, which this thread or another thread's batch has computed."""
        is_small = bool(method.execute_batch) and len(request) <= MAX_SMALL_REQUEST_BYTES
        batchable_request = None
        if is_small and self.admission.small_read_count:  # an idle server skips this extra parse
            message = method.parse(request)
            batchable_request = message if is_batchable(message) else None
        response = self.admission.acquire_permit(context.time_remaining(), is_small, batchable_request)
        if response is None:
            try:
                if not is_call_active(context):
                    raise grpc.RpcError
                timing.end_stage("wait")
                if batchable_request is None or not (entries := self.admission.dequeue_batch()):
                    return _execute_request(method, request)
                response = _execute_batch(method, batchable_request, entries)
            finally:
                self.admission.release_permit(is_small)
        if isinstance(response, Exception):
            raise response
        reply: bytes = response.SerializeToString()
        return reply

    def abort_call(self, method_name: str, context: Context, start_time: float, error: Exception) -> NoReturn:
        """Records a failed call, and ends it with the status of `error`."""
        code, details, reason = get_error_status(error)
        request_id = self._record_call(method_name, context, start_time, code, error)
        trailers = ((REQUEST_ID, request_id), (ERROR_REASON, reason))
        context.set_trailing_metadata(tuple((name, str(value)) for name, value in trailers if value))
        if code == grpc.StatusCode.INTERNAL:
            details += f"; the server's log has the cause under the request id {request_id}"
        context.abort(code, details)

    def _record_call(
        self,
        method_name: str,
        context: Context,
        start_time: float,
        code: grpc.StatusCode,
        error: Exception | None = None,
    ) -> str:
        """Updates the metrics and the log. Returns the request id if the call was logged, else "".

        By default only internal errors and authorized admin calls are logged, because callers' errors could
        flood the log.
        """
        seconds = perf_counter() - start_time
        if self.metrics:
            self.metrics.record_call(
                method_name, code.name, start_time, seconds, timing.stage_ends.get() or []
            )
        is_internal_error = code == grpc.StatusCode.INTERNAL
        is_admin_call = get_required_role(method_name) == Role.ADMIN and code not in _AUTH_FAILURE_CODES
        if not (is_internal_error or is_admin_call or self.logs_calls):
            return ""
        request_id = str(dict(context.invocation_metadata()).get(REQUEST_ID) or secrets.token_hex(8))[:128]
        context.set_trailing_metadata(((REQUEST_ID, request_id),))
        fields = {
            "request_id": request_id,
            "method": method_name,
            "code": code.name,
            "seconds": round(seconds, 6),
            "peer": context.peer(),
        }
        if is_internal_error:
            logger.error("call", extra=fields, exc_info=error)
        else:
            logger.info("call", extra=fields)
        return request_id


def _execute_request(method: _Method, request: bytes) -> bytes:
    reply: bytes = method.execute(method.parse(request)).SerializeToString()
    if len(reply) > MAX_MESSAGE_BYTES:  # gRPC would send RESOURCE_EXHAUSTED, which clients retry
        raise InputError(
            f"the reply has {len(reply)} bytes, and the limit is {MAX_MESSAGE_BYTES}; request fewer nodes"
        )
    timing.end_stage("reply")
    return reply


def _execute_batch(method: _Method, request: Any, entries: list[QueueEntry]) -> Any:
    """Runs `request` with those of `entries`, wakes their threads, and returns its reply or exception."""
    assert method.execute_batch
    try:
        response, *entry_responses = method.execute_batch(
            [request, *(entry.batchable_request for entry in entries)]
        )
    except Exception as error:
        response, entry_responses = error, [error] * len(entries)
    for entry, entry_response in zip(entries, entry_responses):
        entry.response = entry_response
        entry.wakeup.release()
    return response


def _parse_position(metadata: dict[str, str | bytes], key: str) -> int:
    text = str(metadata.get(key, "0"))
    if not text.isdecimal() or len(text) > 18:
        raise InputError(
            f"the metadata `{key}` must be a log position of at most 18 digits, got {quote_value(text)}"
        )
    return int(text)
