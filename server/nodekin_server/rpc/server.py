"""Starts and drains the gRPC and HTTP servers of one process."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import grpc

from nodekin_graph.device import LoadedModel
from nodekin_graph.errors import StateError
from nodekin_graph.threads import get_thread_count
from nodekin_protos.wire import MAX_MESSAGE_BYTES, SERVICE
from nodekin_server.rpc.auth import AuthConfig
from nodekin_server.rpc.call_slots import CallSlots
from nodekin_server.rpc.dispatcher import Dispatcher
from nodekin_server.rpc.gateway import Gateway
from nodekin_server.rpc.health import Health
from nodekin_server.rpc.kserve import INFERENCE_SERVICE, INFERENCE_SERVICE_NAME, InferenceService
from nodekin_server.rpc.metrics import Metrics
from nodekin_server.rpc.ports import create_listener, format_address, require_free_port
from nodekin_server.rpc.public_services import add_health_service, add_reflection_service
from nodekin_server.rpc.scheduler import AdmissionController
from nodekin_server.rpc.servicer import Service
from nodekin_server.rpc.settings import DEFAULT_SETTINGS, Settings
from nodekin_server.rpc.startup import open_servicer
from nodekin_server.store.reader import StoreReader

if TYPE_CHECKING:  # Litestar and uvicorn are imported only if an HTTP port is set
    from nodekin_server.rpc.http_server import HttpServer

__all__ = ["RunningServer", "Settings", "run_server"]

MAX_PENDING_CALLS = 1000
GPU_PERMIT_COUNT = 64  # high, because the GPU backend combines concurrent reads into batches

logger = logging.getLogger("nodekin")


class RunningServer(NamedTuple):
    """A server that is accepting calls."""

    address: str
    loaded_model: LoadedModel
    metrics_address: str | None
    health: Health
    http_address: str | None


@contextmanager
def run_server(directory: Path, settings: Settings = DEFAULT_SETTINGS) -> Iterator[RunningServer]:
    """Serves the store or model in `directory`. The server is warmed up on entry, and drained on exit."""
    settings.auth.require_safe_on(settings.host)
    credentials = settings.auth.load_credentials()
    if not settings.worker:  # the supervisor has already checked and reserved the workers' ports
        require_free_port(settings.host, settings.port, "--port")
        if settings.http:
            require_free_port(settings.host, settings.http.port, "--http-port")
    health = Health()
    with ExitStack() as stack:
        metrics, metrics_address = _start_metrics(settings, health, stack)
        servicer = stack.enter_context(open_servicer(directory, settings))
        dispatcher = _create_dispatcher(settings, servicer, metrics)
        stack.enter_context(dispatcher.slots.run_sweeper())
        http_executor = stack.enter_context(ThreadPoolExecutor(settings.max_calls, "nodekin-http-call"))
        server = _create_grpc_server(settings, dispatcher, servicer, health, stack)
        address = _bind_port(server, settings, credentials)
        if servicer.store:
            health.monitor_store(servicer.store)
            if settings.worker and settings.worker.is_writer:
                # Followers have authorized and recorded their calls, and only this user can open the socket.
                internal_dispatcher = replace(dispatcher, auth=AuthConfig(), metrics=None, logs_calls=False)
                internal_server = _create_grpc_server(settings, internal_dispatcher, servicer, health, stack)
                internal_server.add_insecure_port(settings.worker.writer_address)
                internal_server.start()
                stack.callback(_stop_internal_server, internal_server, servicer.store, settings)
        health.set_ready(True)
        gateway = Gateway(dispatcher, servicer, health, http_executor, settings.max_calls)
        http_server = _start_http_api(settings, gateway, stack)
        server.start()
        stack.callback(_drain_server, server, http_server, health, servicer.store, settings)
        http_address = http_server.address if http_server else None
        addresses = {"address": address, "http": http_address, "metrics": metrics_address}
        logger.info("ready", extra=addresses | {"tls": bool(credentials)})
        yield RunningServer(address, servicer.loaded_model, metrics_address, health, http_address)


def _start_metrics(settings: Settings, health: Health, stack: ExitStack) -> tuple[Metrics | None, str | None]:
    """Returns the metrics and their HTTP address. A follower records metrics, but only the writer listens."""
    if settings.metrics_port is None:
        return None, None
    metrics = Metrics()
    if settings.worker and not settings.worker.is_writer:
        return metrics, None
    from nodekin_server.rpc.http_server import run_http_server
    from nodekin_server.rpc.monitoring import create_monitoring_application

    application = create_monitoring_application(health, metrics.registry)
    listener = create_listener(settings.host, settings.metrics_port, "--metrics-port")
    return metrics, stack.enter_context(run_http_server(application, settings.host, listener)).address


def _start_http_api(settings: Settings, gateway: Gateway, stack: ExitStack) -> HttpServer | None:
    if not settings.http:
        return None
    from nodekin_server.rpc.http_server import run_http_server

    application = settings.http.create_application(gateway)
    ssl_context = settings.auth.create_ssl_context()
    listener = create_listener(settings.host, settings.http.port, "--http-port", bool(settings.worker))
    return stack.enter_context(
        run_http_server(application, settings.host, listener, ssl_context, settings.grace_seconds)
    )


def _create_dispatcher(settings: Settings, servicer: Service, metrics: Metrics | None) -> Dispatcher:
    is_on_gpu = servicer.loaded_model.device.name == "cuda"
    admission = AdmissionController(GPU_PERMIT_COUNT if is_on_gpu else get_thread_count())
    if metrics:
        metrics.set_gauge_sources(servicer, admission)
    store = servicer.store
    return Dispatcher(
        settings.auth,
        admission,
        settings.message_bytes,
        metrics,
        settings.logs_calls,
        CallSlots(settings.max_calls),
        store.wait_for if store and store.may_lag else None,
    )


def _create_grpc_server(
    settings: Settings, dispatcher: Dispatcher, servicer: Service, health: Health, stack: ExitStack
) -> grpc.Server:
    max_calls = settings.max_calls
    pool = ThreadPoolExecutor(max_calls, "nodekin-call")
    stack.callback(pool.shutdown)
    options = {
        # Only workers share a port. Otherwise a second server could bind it and receive half of the calls.
        "grpc.so_reuseport": int(bool(settings.worker)),
        # Up to this size the dispatcher rejects an oversized request with INVALID_ARGUMENT. Beyond it
        # gRPC sends RESOURCE_EXHAUSTED, which invites a retry.
        "grpc.max_receive_message_length": min(2 * settings.message_bytes, 2**31 - 1),
        "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
        # Disables compression, because a megabyte of gzip can expand to a gigabyte.
        "grpc.compression_enabled_algorithms_bitset": 1,
        # Calls that arrive faster than Python can reject them wait in gRPC, which cancels any beyond these.
        "grpc.server.max_pending_requests": max(MAX_PENDING_CALLS, max_calls),
        "grpc.server.max_pending_requests_hard_limit": max(MAX_PENDING_CALLS, max_calls),
        "grpc.keepalive_time_ms": 60_000,  # releases the calls of a peer that has become unreachable
        "grpc.http2.min_ping_interval_without_data_ms": 5000,  # a client pings each of its replicas
    }
    interceptors: list[grpc.ServerInterceptor] | None = [dispatcher.metrics] if dispatcher.metrics else None
    server = grpc.server(pool, None, interceptors, list(options.items()), maximum_concurrent_rpcs=max_calls)
    server.add_registered_method_handlers(SERVICE.full_name, dispatcher.bind_handlers(SERVICE, servicer))
    server.add_registered_method_handlers(
        INFERENCE_SERVICE_NAME,
        dispatcher.bind_handlers(INFERENCE_SERVICE, InferenceService(servicer, health)),
    )
    add_health_service(server, health.servicer, dispatcher.slots)
    add_reflection_service(server, dispatcher.slots)
    return server


def _bind_port(server: grpc.Server, settings: Settings, credentials: grpc.ServerCredentials | None) -> str:
    """Returns the bound address, which has the selected port if `settings.port` is 0."""
    address = format_address(settings.host, settings.port)
    try:
        port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise StateError(f"cannot listen on {address}: the port is in use; choose another --port") from None
    return format_address(settings.host, port)


def _drain_server(
    server: grpc.Server,
    http_server: HttpServer | None,
    health: Health,
    store: StoreReader | None,
    settings: Settings,
) -> None:
    """Reports not ready, accepts calls for `drain_seconds`, then gives running calls `grace_seconds`."""
    logger.info("draining")
    health.set_ready(False)
    if store:
        store.stop_background_jobs()
    time.sleep(settings.drain_seconds)
    health.servicer.enter_graceful_shutdown()
    grpc_stop_event = server.stop(settings.grace_seconds)
    if http_server:
        http_server.stop()
    grpc_stop_event.wait()
    has_internal_server = settings.worker and settings.worker.is_writer
    if store and not has_internal_server:
        store.refresher.stop()  # also ends any flush that is still waiting


def _stop_internal_server(server: grpc.Server, store: StoreReader, settings: Settings) -> None:
    """Stops the writer's server for forwarded calls once the followers exit, or after `grace_seconds`."""
    deadline = time.monotonic() + settings.grace_seconds
    while store.shared_status.get_followers() and not store.refresher.failure and time.monotonic() < deadline:
        time.sleep(0.02)
    server.stop(0).wait()
    store.refresher.stop()
