"""Runs an ASGI application with uvicorn, on a background thread."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from litestar import Litestar
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from nodekin_server.rpc.ports import format_address

MAX_HEADER_BYTES = 64 << 10
HEADER_TIMEOUT_SECONDS = 10.0
# Longer than the 60 s of common load balancers, which would otherwise reuse a connection as it closes.
KEEP_ALIVE_SECONDS = 75


def create_application(route_handlers: list[Any], **options: Any) -> Litestar:
    """Returns an application that has no documentation pages, which load scripts from a CDN.

    It leaves the process's logging configuration unchanged, and ignores $LITESTAR_DEBUG and $LITESTAR_PDB.
    """
    return Litestar(
        route_handlers,
        openapi_config=None,
        logging_config=None,
        debug=False,
        pdb_on_exception=False,
        **options,
    )


class _BoundedProtocol(HttpToolsProtocol):
    """Limits the size of a request's headers and the time until they arrive, which httptools does not."""

    _header_byte_count = 0  # received since the last part of a body
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_byte_count += len(data)
        super().data_received(data)
        if self._header_byte_count > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed the limit of {MAX_HEADER_BYTES} bytes.")
        elif not self.cycle or self.cycle.response_complete:
            self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._cancel_header_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()

    def _start_header_timer(self) -> None:
        if not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


class HttpServer:
    """A server whose `listener` is accepting connections."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        self.address = format_address(config.host, listener.getsockname()[1])
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="nodekin-http", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """Closes the port, and waits for the running requests until the grace period ends."""
        self._server.should_exit = True
        self._thread.join()


@contextmanager
def run_http_server(
    application: Any,
    host: str,
    listener: socket.socket,
    ssl_context: ssl.SSLContext | None = None,
    grace_seconds: float = 0,
) -> Iterator[HttpServer]:
    """Serves the ASGI `application` on `listener`, which is bound to `host` and is closed on exit."""
    # uvicorn logs every malformed request, so callers could flood the log. Applications log their own errors.
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
    with listener:
        config = uvicorn.Config(
            application,
            host,
            loop="uvloop",
            http=_BoundedProtocol,
            ws="none",
            interface="asgi3",
            lifespan="off",
            workers=1,  # otherwise read from $WEB_CONCURRENCY
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=grace_seconds,  # type: ignore[arg-type]
            ssl_context_factory=(lambda *_: ssl_context) if ssl_context else None,
        )
        config.load()  # so that an error is raised on this thread
        server = HttpServer(config, listener)
        try:
            yield server
        finally:
            server.stop()
