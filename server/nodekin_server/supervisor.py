"""Runs a server until SIGTERM or SIGINT: in this process, or as several worker processes on one port."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from nodekin_graph.errors import InputError, StateError, UserError
from nodekin_server.child_process import exit_with_parent
from nodekin_server.rpc.ports import get_address_family, require_free_port
from nodekin_server.rpc.worker_config import WorkerConfig
from nodekin_server.store.shared_status import SharedStatus

if TYPE_CHECKING:
    from nodekin_server.rpc.settings import Settings

MIN_RESTART_SECONDS = 2.0  # from one start of a worker to the next

logger = logging.getLogger("nodekin")


class Readiness(NamedTuple):
    """The device and the addresses that a server process reports when it is ready."""

    device_description: str
    address: str
    metrics_address: str | None
    http_address: str | None = None


def serve_until_stopped(directory: Path, settings: Settings, on_ready: Callable[[Readiness], None]) -> None:
    """Serves `directory` in this process until SIGTERM or SIGINT, then drains. Call it on the main thread.

    A worker whose store has failed exits with status 1 instead, so that its supervisor replaces it.
    """
    from nodekin_server.rpc.server import run_server  # a supervisor needs neither FAISS nor the store

    with run_server(directory, settings) as server:
        stop_event = _install_stop_handlers()
        gc.freeze()  # otherwise each full collection traverses the libraries' objects and stalls every call
        gc.set_threshold(700)  # gRPC leaves cycles; freed early, their memory is reused while it is cached
        description = server.loaded_model.description
        on_ready(Readiness(description, server.address, server.metrics_address, server.http_address))
        while not stop_event.wait(0.2):  # a signal delivered to another thread does not interrupt a wait
            if settings.worker and not server.health.is_live:
                sys.exit(1)


def run_workers(
    directory: Path,
    create_settings: Callable[[], Settings],
    address: tuple[str, int],
    worker_count: int,
    on_ready: Callable[[Readiness], None],
    initializer: Callable[[], None] | None = None,
    http_port: int | None = None,
) -> None:
    """Serves `directory` with `worker_count` processes until SIGTERM or SIGINT. Call it on the main thread.

    The first worker is the writer, and a worker that exits is replaced. Once all accept calls, `on_ready`
    is called with the writer's report. An error that prevents a worker's first start is raised here.

    Each worker calls `initializer`, for example to configure logging, and then `create_settings`, whose host
    and ports `address` and `http_port` replace. So this process loads none of the libraries that a device
    needs. Both functions must be in importable modules, because workers do not import the main script.
    """
    workers: list[_WorkerProcess] = []
    host = address[0]
    with (
        _reserve_port(*address, "--port") as port,
        nullcontext() if http_port is None else _reserve_port(host, http_port, "--http-port") as http_port,
        tempfile.TemporaryDirectory(prefix="nodekin-") as runtime_directory,
    ):
        configs = [WorkerConfig(slot, runtime_directory) for slot in range(worker_count)]
        shared_status = SharedStatus(configs[0].shared_status_path)

        def start_worker(config: WorkerConfig) -> _WorkerProcess:
            return _WorkerProcess(
                config, initializer, _ServerSpec(directory, create_settings, host, port, http_port)
            )

        try:
            # The writer starts alone, so that a problem with the store is reported only once.
            workers.append(start_worker(configs[0]))
            readiness = workers[0].wait_until_ready()
            workers.extend(map(start_worker, configs[1:]))
            for follower in workers[1:]:
                follower.wait_until_ready()
            stop_event = _install_stop_handlers()
            on_ready(readiness)
            while not stop_event.wait(0.1):
                _replace_exited_workers(workers, start_worker, shared_status)
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in reversed(workers):  # the writer runs until no follower is in the shared status
                worker.join()
                shared_status.release_slot(worker.config.slot)


class _ServerSpec(NamedTuple):
    """The directory, the settings factory and the listening address that all workers share."""

    directory: Path
    create_settings: Callable[[], Settings]
    host: str
    port: int
    http_port: int | None


class _WorkerProcess:
    """The supervisor's handle on a worker."""

    def __init__(
        self, config: WorkerConfig, initializer: Callable[[], None] | None, spec: _ServerSpec
    ) -> None:
        self.config = config
        self.start_time = time.monotonic()
        context = multiprocessing.get_context("spawn")  # gRPC and ONNX Runtime do not survive a fork
        self._connection, worker_connection = context.Pipe()
        self.process = context.Process(target=_run_worker, args=(config, worker_connection))
        with worker_connection, _hide_main_module():
            self.process.start()
        # Receiving these imports libraries, so they are not among the `args`, which are loaded before
        # `_run_worker` has configured the process. No other process can read the secrets in this pipe.
        with suppress(ConnectionError):
            self._connection.send(initializer)
            self._connection.send(spec)

    def wait_until_ready(self) -> Readiness:
        """Blocks until the worker sends its Readiness and returns it, or raises its start-up error."""
        try:
            message: Readiness | Exception = self._connection.recv()
        except EOFError, ConnectionError:
            self.process.join()
            raise StateError(
                f"worker {self.config.slot} exited with status {self.process.exitcode} before it was ready"
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    def join(self) -> None:
        """Waits until the worker has exited, and logs any unread error in its pipe."""
        self.process.join()
        with self._connection, suppress(EOFError, OSError):
            while self._connection.poll():
                if isinstance(message := self._connection.recv(), Exception):
                    logger.error("worker %d failed: %s", self.config.slot, message)


def _run_worker(config: WorkerConfig, connection: Connection) -> None:
    """Runs a worker process, which sends its Readiness or its error through `connection`."""
    exit_with_parent()
    _set_stop_handler(lambda *_: sys.exit())  # until the server is ready
    gc.set_threshold(100_000)  # imports create many objects and little garbage
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = config.runtime_directory  # read when that library is imported
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 1)  # scripts parse the first line of the supervisor's standard output
    try:
        if initializer := connection.recv():
            initializer()
        spec: _ServerSpec = connection.recv()
        settings = replace(spec.create_settings(), host=spec.host, port=spec.port, worker=config)
        if settings.http and spec.http_port:
            settings = replace(settings, http=settings.http._replace(port=spec.http_port))
        serve_until_stopped(spec.directory, settings, connection.send)
    except (UserError, OSError) as error:
        # A subclass of UserError may have a constructor that `recv` cannot call.
        error_class = InputError if isinstance(error, InputError) else StateError
        connection.send(error if isinstance(error, OSError) else error_class(str(error)))
        sys.exit(1)


def _replace_exited_workers(
    workers: list[_WorkerProcess],
    start_worker: Callable[[WorkerConfig], _WorkerProcess],
    shared_status: SharedStatus,
) -> None:
    for slot, worker in enumerate(workers):
        if (exit_status := worker.process.exitcode) is not None:
            shared_status.release_slot(slot)
            if time.monotonic() - worker.start_time > MIN_RESTART_SECONDS:
                worker.join()
                logger.error("worker %d exited and is being restarted", slot, extra={"status": exit_status})
                workers[slot] = start_worker(worker.config)


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keeps a spawned process from importing the main script, which may call `main()` without a guard."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


@contextmanager
def _reserve_port(host: str, port: int, option: str) -> Iterator[int]:
    """Binds a port that workers can share, and yields its number. The socket never calls `listen`."""
    if sys.platform != "linux":
        raise StateError(
            f"--workers requires Linux, where SO_REUSEPORT balances connections, but this is {sys.platform}"
        )
    require_free_port(host, port, option)
    with socket.socket(get_address_family(host)) as reserving_socket:
        for flag in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            reserving_socket.setsockopt(socket.SOL_SOCKET, flag, 1)
        reserving_socket.bind((host, port))
        yield reserving_socket.getsockname()[1]


def _install_stop_handlers() -> threading.Event:
    """Returns an event that SIGTERM and SIGINT set."""
    stop_event = threading.Event()
    _set_stop_handler(lambda *_: stop_event.set())
    return stop_event


def _set_stop_handler(handler: Callable[..., Any]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handler)
