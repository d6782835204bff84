"""Serves one route: authorizes a request, reads it, runs the route on a thread, and sends the response."""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

import msgspec
from grpc import StatusCode
from litestar.response.base import ASGIResponse

from nodekin import InvalidArgumentError, NodekinError
from nodekin.errors import create_error
from nodekin_api.http.errors import build_error_response, encode_error
from nodekin_api.http.gateway_client import GatewayClient
from nodekin_api.http.route import STREAM_MEDIA_TYPE, TIMEOUT_HEADER, RawRequest, Route
from nodekin_api.http.validation import decode_headers, parse_timeout, read_body, require_json_type
from nodekin_graph.errors import ExhaustedError, InputError
from nodekin_protos.wire import REQUEST_ID
from nodekin_server.rpc.gateway import AbortedCallError, Gateway, GatewayCall

_TIMER_RESOLUTION_SECONDS = 0.01  # the event loop's timer can fire this much before a deadline
# A column's exact numbers are Decimals, which are otherwise encoded as strings.
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class RequestLimit:
    """Counts the running requests of all routes. Only the event loop's thread uses it."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._count = 0

    @contextmanager
    def hold_slot(self) -> Iterator[None]:
        """Counts a request, or raises ExhaustedError if the limit is reached."""
        if self._count >= self._max_count:
            raise ExhaustedError(
                f"{self._max_count} HTTP requests are running, which is the limit (--max-calls); "
                "the request was not executed, retry with backoff"
            )
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1


class Endpoint:
    """The ASGI application of a route."""

    def __init__(self, route: Route, gateway: Gateway, limit: RequestLimit, max_body_bytes: int) -> None:
        self._route = route
        self._gateway = gateway
        self._limit = limit
        self._max_body_bytes = max_body_bytes
        self._body_type = route.body_type
        self._is_stream = route.is_stream

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = decode_headers(scope)
        host, port = scope["client"] or ("", 0)
        call = GatewayCall(headers.items(), f"http:{host}:{port}")
        try:
            self._gateway.authorize_call(self._route.rpc_name, call)
            call.set_timeout(parse_timeout(headers, self._route.timeout))
            with self._limit.hold_slot():
                async with asyncio.timeout(call.time_remaining()) as timeout:
                    request = await self._read_request(scope, receive, headers)
                    with _expire_on_cancellation(call, timeout, receive):
                        if self._is_stream:
                            await self._send_stream(request, call, send)
                            return
                        response = await self._run_on_thread(self._build_response, request, call)
        except ConnectionError:
            return
        except Exception as error:
            response = build_error_response(self._convert_error(error, call), _get_call_headers(call))
        finally:
            call.cancel()
        await response(scope, receive, send)

    async def _read_request(self, scope: Any, receive: Any, headers: dict[str, str]) -> RawRequest:
        content = b""
        if self._route.http_method == "POST":
            # Triton's client sets no content type. Unlike a browser, it sends no origin either.
            if self._body_type is not RawRequest or "origin" in headers:
                require_json_type(headers)
            content = await read_body(receive, headers, self._max_body_bytes)
        return RawRequest(content, headers, scope["path_params"])

    def _run_on_thread[Result](
        self, function: Callable[..., Result], *arguments: Any
    ) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._gateway.executor, function, *arguments)

    def _call_route(self, request: RawRequest, call: GatewayCall) -> Any:
        client = GatewayClient(self._gateway, call)
        if self._body_type is None:
            return self._route.function(client)
        try:
            if self._body_type is RawRequest:
                return self._route.function(client, request)
            body = msgspec.json.decode(request.content or b"{}", type=self._body_type)
            return self._route.function(client, body)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"invalid request body: {error}") from None
        except RecursionError:
            raise InputError("invalid request body: it is nested too deeply") from None

    def _build_response(self, request: RawRequest, call: GatewayCall) -> ASGIResponse:
        result = self._call_route(request, call)
        if isinstance(result, ASGIResponse):
            result.headers.update(_get_call_headers(call))
            return result
        return ASGIResponse(body=_encode_json(result), headers=_get_call_headers(call))

    async def _send_stream(self, request: RawRequest, call: GatewayCall, send: Any) -> None:
        """Sends a line for each result. An error before the first line is raised, and sets the status."""
        lines = _LineSource(await self._run_on_thread(self._call_route, request, call))
        call.add_callback(lambda: self._gateway.executor.submit(lines.close))
        line = await self._run_on_thread(lines.read_line)
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", STREAM_MEDIA_TYPE.encode())],
            }
        )
        try:
            while line:
                await send({"type": "http.response.body", "body": line, "more_body": True})
                line = await self._run_on_thread(lines.read_line)
        except Exception as error:
            line = encode_error(self._convert_error(error, call)) + b"\n"
            await send({"type": "http.response.body", "body": line, "more_body": True})
        except asyncio.CancelledError:
            pass  # the consumer may have stalled, so nothing more can be sent
        else:
            # Without this terminating chunk, uvicorn closes the connection, and the consumer gets an error.
            if call.is_active():  # otherwise `lines` was closed early
                await send({"type": "http.response.body"})

    def _convert_error(self, error: Exception, call: GatewayCall) -> NodekinError:
        """Returns `error` as a client's error, and records it unless the dispatcher sees it too."""
        if isinstance(error, TimeoutError):
            if call.time_remaining() > _TIMER_RESOLUTION_SECONDS:
                return create_error(StatusCode.CANCELLED, "the server cancelled the request; retry later")
            return create_error(
                StatusCode.DEADLINE_EXCEEDED,
                f"the request did not finish within its timeout, which the header `{TIMEOUT_HEADER}` sets; "
                "a write may still be applied",
            )
        if isinstance(error, InvalidArgumentError) and not call.is_aborted:  # raised by `Client` itself
            error = InputError(str(error))
        elif isinstance(error, NodekinError):
            return error
        try:
            self._gateway.reject_call(self._route.rpc_name, call, error)
        except AbortedCallError as aborted:
            client_error = create_error(*aborted.args)
            client_error.__cause__ = error
            return client_error


class _LineSource:
    """Encodes the results of a generator, which a different thread may advance or close each time."""

    def __init__(self, results: Generator[Any]) -> None:
        self._results = results
        self._context = Context()  # holds the dispatcher's `current_call`
        self._lock = threading.Lock()

    def read_line(self) -> bytes:
        """Returns the next line, or no bytes at the end."""
        with self._lock:
            result = self._context.run(next, self._results, None)
        return b"" if result is None else _encode_json(result) + b"\n"

    def close(self) -> None:
        """Releases the generator's resources, such as an export permit."""
        with self._lock:
            self._context.run(self._results.close)


@contextmanager
def _expire_on_cancellation(call: GatewayCall, timeout: asyncio.Timeout, receive: Any) -> Iterator[None]:
    """Cancels `call` if its caller disconnects, and expires `timeout` if any thread cancels `call`."""
    loop = asyncio.get_running_loop()
    is_running = True

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        call.cancel()

    def expire_timeout() -> None:
        if is_running and not timeout.expired():
            timeout.reschedule(loop.time())

    def schedule_expiry() -> None:
        if is_running:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(expire_timeout)

    call.add_callback(schedule_expiry)
    watcher = loop.create_task(wait_for_disconnect())
    try:
        yield
    finally:
        is_running = False
        watcher.cancel()


def _get_call_headers(call: GatewayCall) -> dict[str, str]:
    return {REQUEST_ID: call.trailers[REQUEST_ID]} if REQUEST_ID in call.trailers else {}
