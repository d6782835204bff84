"""The asyncio equivalent of `nodekin.transport`, whose `Transport` documents the methods."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from time import monotonic
from typing import Any

import grpc

from nodekin import forks
from nodekin.calls import DEFAULT_TIMEOUT
from nodekin.channel_pool import Channel, ChannelPool
from nodekin.connection import (
    PER_REPLICA_METHODS,
    Connection,
    RetryState,
    check_message_size,
    is_possibly_oversized,
)
from nodekin.errors import DeadlineExceededError, NodekinError, ServerError, UnavailableError
from nodekin_protos import nodekin_pb2 as pb

MAX_CONCURRENT_REQUESTS = 64  # further requests are queued, so that one `gather` does not overload a server


async def map_stream[Item](
    encode: Callable[[Item], Any], items: Iterable[Item] | AsyncIterable[Item]
) -> AsyncIterator[Any]:
    """Lazily encodes the items of a request stream, whose source may be synchronous or asynchronous."""
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield encode(item)
    else:
        for item in items:
            yield encode(item)


class AsyncGrpcTransport:
    """Sends requests over `grpc.aio` channels. It is bound to the event loop of its first call."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pool = connection.create_pool(grpc.aio)
        self.is_balanced = connection.target.is_balanced
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

    async def send(self, method: str, request: Any, timeout: float) -> Any:
        """Returns the reply to a unary request. `timeout` includes the time in the client's queue."""
        deadline = monotonic() + timeout
        acquisition = self._semaphore.acquire()
        try:
            await (asyncio.wait_for(acquisition, timeout) if self._semaphore.locked() else acquisition)
        except TimeoutError:
            raise DeadlineExceededError(
                f"timeout={timeout:g} expired while {method} was queued in the client, which sends at most "
                f"{MAX_CONCURRENT_REQUESTS} requests at once"
            ) from None
        try:
            if method in PER_REPLICA_METHODS and len(self.connection.target.addresses) > 1:
                return await self._send_to_each_replica(method, request, timeout)
            return await self._send_with_retries(self.pool, method, request, deadline)
        finally:
            self._semaphore.release()

    async def stream(self, method: str, request: Any, timeout: float) -> AsyncIterator[Any]:
        """Yields the replies of a streaming call."""
        retries = RetryState(self.connection, method, monotonic() + timeout)
        source = _RequestSource(request) if isinstance(request, AsyncIterator) else None
        while True:
            outcome = asyncio.Queue[bool]()
            with await _acquire_channel(self.pool) as channel:
                stream = channel.stubs[method](
                    source.iterate_requests(outcome) if source else request,
                    timeout=None if timeout == math.inf else retries.remaining_seconds,
                    metadata=self.connection.metadata,
                )
                try:
                    async for reply in stream:
                        if not retries.has_reply:
                            retries.has_reply = True
                            outcome.put_nowait(True)
                        if source:
                            source.in_flight.popleft()
                        yield reply
                        forks.require_same_process(channel.process)
                    break
                except grpc.RpcError as rpc_error:
                    error = retries.convert_error(rpc_error)
                finally:
                    if channel.process is forks.current:
                        outcome.put_nowait(False)
                        stream.cancel()
            if isinstance(error, ServerError) and source and source.in_flight:
                await self._raise_masked_error(source.in_flight[0], retries.deadline)
                error = error if retries.has_reply else UnavailableError(str(error))
            await asyncio.sleep(retries.record_failure(error))
        if source and source.error:
            raise source.error

    def require_position(self, position: int, fresh: bool) -> None:
        """Makes later reads observe the log up to `position`."""
        self.connection.require_position(position, fresh)

    async def close(self) -> None:
        """Closes all channels."""
        self.connection.is_closed = True
        await _close_channels(self.pool.shut_down())

    async def _raise_masked_error(self, request: pb.RecommendRequest, deadline: float) -> None:
        """Repeats a stream's failed request as a unary call, which succeeds if the failure was transient.

        If a write races with the end of a stream, grpc.aio replaces the server's status with INTERNAL.
        """
        await self.send("Recommend", request, min(deadline - monotonic(), DEFAULT_TIMEOUT))

    async def _send_to_each_replica(self, method: str, request: Any, timeout: float) -> Any:
        results: dict[str, Any] = {}
        for address in self.connection.target.addresses:
            pool = self.connection.create_pool(grpc.aio, address)
            try:
                results[address] = await self._send_with_retries(pool, method, request, monotonic() + timeout)
            except NodekinError as error:
                results[address] = error
            finally:
                await _close_channels(pool.shut_down())
        return self.connection.merge_replica_results(results)

    async def _send_with_retries(self, pool: ChannelPool, method: str, request: Any, deadline: float) -> Any:
        connection = self.connection
        retries = RetryState(connection, method, deadline)
        while True:
            try:
                with await _acquire_channel(pool) as channel:
                    stub = channel.stubs[method]
                    return await stub(
                        request, timeout=retries.remaining_seconds, metadata=connection.metadata
                    )
            except grpc.RpcError as rpc_error:
                error = retries.convert_error(rpc_error)
            if is_possibly_oversized(error, request):
                info = await self._send_with_retries(pool, "Info", pb.InfoRequest(), deadline)
                check_message_size(request, info)
            await asyncio.sleep(retries.record_failure(error))


class _RequestSource:
    """The asyncio equivalent of `nodekin.transport._RequestSource`, which explains the protocol."""

    def __init__(self, requests: AsyncIterator[Any]) -> None:
        self._requests = self._track_requests(requests)
        self._lock = asyncio.Lock()
        self._first_request: Any = None
        self.in_flight = deque[Any]()  # the requests that have no reply yet
        self.error: Exception | None = None  # gRPC would replace it with a cancellation

    async def iterate_requests(self, outcome: asyncio.Queue[bool]) -> AsyncIterator[Any]:
        """Yields the requests of one attempt. `outcome` receives True at its first reply, or else False."""
        async with self._lock:
            if self._first_request is None:
                self._first_request = await anext(self._requests, None)
        if self._first_request is not None:
            yield self._first_request
            if await outcome.get():
                async for request in self._requests:
                    yield request

    async def _track_requests(self, requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            async for request in requests:
                self.in_flight.append(request)
                yield request
        except Exception as error:
            self.error = error


async def _acquire_channel(pool: ChannelPool) -> Channel:
    if pool.retired:
        await _close_channels(pool.pop_drained_channels())
    return pool.acquire_channel()


async def _close_channels(channels: list[Channel]) -> None:
    for channel in channels:
        await channel.close()
