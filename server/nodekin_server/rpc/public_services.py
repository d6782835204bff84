"""Binds gRPC's health and reflection services, which need no API key, within the limit on public calls.

Each method is bound with a request stream, so that its slot also covers the wait for the first request.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.rpc.call_slots import NO_MESSAGE_DETAILS, CallSlots, Context
from nodekin_server.rpc.kserve import INFERENCE_SERVICE_NAME, build_reflection_pool


class _WatchContext(NamedTuple):
    """Runs a watcher's close callback on a separate thread, to avoid a deadlock in grpcio's health servicer.

    That callback waits for the servicer's lock, whose holder may be waiting for gRPC's polling thread.
    """

    context: Context

    def add_callback(self, callback: Callable[[], None]) -> None:
        self.context.add_callback(threading.Thread(target=callback, daemon=True).start)


def add_health_service(server: grpc.Server, servicer: Any, slots: CallSlots) -> None:
    """Registers `Check` and `Watch` of a grpcio health `servicer` with `server`."""

    def handle_check(requests: Iterator[Any], context: Context) -> Any:
        with slots.hold_public_slot(context):
            return servicer.Check(_receive_request(requests, context), context)

    def handle_watch(requests: Iterator[Any], context: Context, send_reply: Callable[[Any], None]) -> None:
        def send_status(reply: Any) -> None:
            if reply is None:  # ends the stream, which does not block
                send_reply(None)
                return
            with slots.hold_public_slot(context):  # the servicer holds its lock until the peer receives this
                send_reply(reply)

        with slots.hold_public_slot(context):
            servicer.Watch(_receive_request(requests, context), _WatchContext(context), send_status)

    # A watcher then holds no thread between two status changes.
    handle_watch.experimental_non_blocking = True  # type: ignore[attr-defined]
    codec = (health_pb2.HealthCheckRequest.FromString, health_pb2.HealthCheckResponse.SerializeToString)
    handlers = {
        "Check": grpc.stream_unary_rpc_method_handler(handle_check, *codec),
        "Watch": grpc.stream_stream_rpc_method_handler(handle_watch, *codec),
    }
    server.add_registered_method_handlers(
        health_pb2.DESCRIPTOR.services_by_name["Health"].full_name, handlers
    )


def add_reflection_service(server: grpc.Server, slots: CallSlots) -> None:
    """Registers a reflection service that describes every service of `server`."""
    files: list[Any] = [pb.DESCRIPTOR, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR]
    names = [service.full_name for file in files for service in file.services_by_name.values()]
    servicer: Any = reflection.ReflectionServicer(
        [*names, INFERENCE_SERVICE_NAME], build_reflection_pool(files)
    )

    def handle_reflection(requests: Iterator[Any], context: Context) -> Iterator[Any]:
        with slots.hold_public_slot(context):
            for reply in servicer.ServerReflectionInfo(requests, context):
                with slots.hold_public_slot(context):  # restarts the idle time
                    yield reply

    handler = grpc.stream_stream_rpc_method_handler(
        handle_reflection,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    server.add_registered_method_handlers(reflection.SERVICE_NAME, {"ServerReflectionInfo": handler})


def _receive_request(requests: Iterator[Any], context: Context) -> Any:
    if (request := next(requests, None)) is None:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, NO_MESSAGE_DETAILS)
    return request
