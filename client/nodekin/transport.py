"""The interface between `Client` and a server, and its implementation with blocking gRPC calls."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from queue import SimpleQueue
from threading import Lock
from time import monotonic, sleep
from typing import Any

import grpc

from nodekin import forks
from nodekin.channel_pool import Channel, ChannelPool
from nodekin.connection import (
    PER_REPLICA_METHODS,
    Connection,
    RetryState,
    check_message_size,
    is_possibly_oversized,
)
from nodekin.errors import NodekinError
from nodekin_protos import nodekin_pb2 as pb


class Transport(ABC):
    """Delivers the request messages of a `Client`, and returns the reply messages.

    `method` is the name of an RPC in nodekin.proto, and `timeout` is in seconds. A call that fails raises
    the exception from `nodekin.errors.create_error`. Several threads may use a transport at once.
    """

    is_balanced = False  # whether consecutive requests can reach different servers

    @abstractmethod
    def send(self, method: str, request: Any, timeout: float) -> Any:
        """Returns the reply to a unary request."""

    @abstractmethod
    def stream(self, method: str, request: Any, timeout: float) -> Iterator[Any]:
        """Yields the replies of a streaming call, whose `timeout` may be infinite.

        For RecommendEach, `request` is a lazy iterator of requests. An exception from it is raised after
        the replies to the earlier requests.
        """

    def require_position(self, position: int, fresh: bool) -> None:  # noqa: B027
        """Makes later reads observe the log up to `position`. Only a transport to replicas needs this."""

    @abstractmethod
    def close(self) -> None:
        """Releases all resources. Later calls raise FailedPreconditionError."""


def map_stream[Item](encode: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[Any]:
    """Lazily encodes the items of a request stream. AsyncClient uses the asynchronous equivalent."""
    yield from map(encode, items)


class GrpcTransport(Transport):
    """Sends requests over blocking gRPC channels, with retries and failover between replicas."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pool = connection.create_pool(grpc)
        self.is_balanced = connection.target.is_balanced

    def send(self, method: str, request: Any, timeout: float) -> Any:
        if method in PER_REPLICA_METHODS and len(self.connection.target.addresses) > 1:
            return self._send_to_each_replica(method, request, timeout)
        return self._send_with_retries(self.pool, method, request, monotonic() + timeout)

    def stream(self, method: str, request: Any, timeout: float) -> Iterator[Any]:
        retries = RetryState(self.connection, method, monotonic() + timeout)
        source = _RequestSource(request) if isinstance(request, Iterator) else None
        while True:
            outcome = SimpleQueue[bool]()
            with _acquire_channel(self.pool) as channel:
                stream = channel.stubs[method](
                    source.iterate_requests(outcome) if source else request,
                    timeout=None if timeout == math.inf else retries.remaining_seconds,
                    metadata=self.connection.metadata,
                )
                try:
                    with closing(forks.iterate_stream(stream)) as replies:
                        for reply in replies:
                            if not retries.has_reply:
                                retries.has_reply = True
                                outcome.put(True)
                            yield reply
                    break
                except grpc.RpcError as rpc_error:
                    error = retries.convert_error(rpc_error)
                finally:
                    outcome.put(False)
            sleep(retries.record_failure(error))
        if source and source.error:
            raise source.error

    def require_position(self, position: int, fresh: bool) -> None:
        self.connection.require_position(position, fresh)

    def close(self) -> None:
        self.connection.is_closed = True
        _close_channels(self.pool.shut_down())

    def _send_to_each_replica(self, method: str, request: Any, timeout: float) -> Any:
        results: dict[str, Any] = {}
        for address in self.connection.target.addresses:
            pool = self.connection.create_pool(grpc, address)
            try:
                results[address] = self._send_with_retries(pool, method, request, monotonic() + timeout)
            except NodekinError as error:
                results[address] = error
            finally:
                _close_channels(pool.shut_down())
        return self.connection.merge_replica_results(results)

    def _send_with_retries(self, pool: ChannelPool, method: str, request: Any, deadline: float) -> Any:
        connection = self.connection
        retries = RetryState(connection, method, deadline)
        while True:
            try:
                with _acquire_channel(pool) as channel:
                    stub = channel.stubs[method]
                    return stub(request, timeout=retries.remaining_seconds, metadata=connection.metadata)
            except grpc.RpcError as rpc_error:
                error = retries.convert_error(rpc_error)
            if is_possibly_oversized(error, request):
                check_message_size(request, self._send_with_retries(pool, "Info", pb.InfoRequest(), deadline))
            sleep(retries.record_failure(error))


class _RequestSource:
    """The caller's request iterator, shared by all attempts of a stream.

    gRPC consumes each attempt's requests on a separate thread, which can outlive a failed attempt. So an
    attempt takes only the first request, which is kept, until it has a reply. No request can then be lost.
    """

    def __init__(self, requests: Iterator[Any]) -> None:
        self._requests = self._capture_error(requests)
        self._lock = Lock()
        self._first_request: Any = None
        self.error: Exception | None = None  # gRPC would replace it with a generic status

    def iterate_requests(self, outcome: SimpleQueue[bool]) -> Iterator[Any]:
        """Yields the requests of one attempt. `outcome` receives True at its first reply, or else False."""
        with self._lock:
            if self._first_request is None:
                self._first_request = next(self._requests, None)
        if self._first_request is not None:
            yield self._first_request
            if outcome.get():
                yield from self._requests

    def _capture_error(self, requests: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from requests
        except Exception as error:
            self.error = error


def _acquire_channel(pool: ChannelPool) -> Channel:
    if pool.retired:
        _close_channels(pool.pop_drained_channels())
    return pool.acquire_channel()


def _close_channels(channels: list[Channel]) -> None:
    for channel in channels:
        channel.close()
