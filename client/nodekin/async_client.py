"""The asyncio client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from time import monotonic
from typing import Any, Literal, Self, overload

import grpc
from numpy.typing import ArrayLike

from nodekin import forks, reads, writes
from nodekin.addresses import DEFAULT_ADDRESS, Addresses
from nodekin.channel_pool import Channel, ChannelPool
from nodekin.connection import (
    DEFAULT_RETRIES,
    DEFAULT_TIMEOUT,
    LONG_TIMEOUT,
    Connection,
    Tls,
    check_message_size,
    seconds,
    stream_seconds,
)
from nodekin.encoding.filters import IdLists, Where
from nodekin.encoding.times import Time, Times
from nodekin.errors import DeadlineExceededError, ModelMismatchError, NodekinError, ServerError
from nodekin.explanations import Explanation
from nodekin.nodes import Id, Node, Ref
from nodekin.pinned_reads import PinnedRead
from nodekin.predictions import Predictions
from nodekin.reads import Call, Features, Metric, Queries
from nodekin.results import (
    Embeddings,
    ExportBatch,
    Hit,
    Info,
    Recommendations,
    Written,
    read_batch,
    read_hits,
)
from nodekin.writes import Pairs
from nodekin_protos import nodekin_pb2 as pb

MOST_AT_ONCE = 64  # requests; the others wait here, so that one `gather` does not overload a server


class AsyncClient:
    """`Client` for asyncio, with the same calls. It belongs to the event loop of its first call."""

    def __init__(
        self,
        address: Addresses = DEFAULT_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        tls: Tls | bool | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self.address, self.timeout = address, timeout
        self._connection = Connection(address, api_key, tls, retries)
        self._pool = self._connection.create_pool(grpc.aio)
        self._room = asyncio.Semaphore(MOST_AT_ONCE)

    async def embed(
        self,
        nodes: Queries,
        *,
        time: Time | None = None,
        skip_unknown: bool = False,
        timeout: float | None = None,
    ) -> Embeddings:
        return await self._run(reads.embed(nodes, skip_unknown, time), timeout)

    async def embed_subgraph(
        self,
        x: Features,
        edge_index: ArrayLike,
        targets: ArrayLike | None = None,
        *,
        type: str | Sequence[str] | None = None,
        ids: Sequence[Id] | None = None,
        weights: ArrayLike | None = None,
        relations: str | Sequence[str] | None = None,
        degree: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> Embeddings:
        call = reads.embed_subgraph(x, edge_index, targets, type, ids, weights, relations, degree)
        return await self._run(call, timeout)

    @overload
    async def embed_graphs(
        self, graphs: Iterable[Any], *, pool: Literal[True] = True, timeout: float | None = None
    ) -> Embeddings: ...

    @overload
    async def embed_graphs(
        self, graphs: Iterable[Any], *, pool: Literal[False], timeout: float | None = None
    ) -> list[Embeddings]: ...

    async def embed_graphs(
        self, graphs: Iterable[Any], *, pool: bool = True, timeout: float | None = None
    ) -> Embeddings | list[Embeddings]:
        return await self._run(reads.embed_graphs(graphs, pool), timeout)

    async def predict_graphs(self, graphs: Iterable[Any], *, timeout: float | None = None) -> Predictions:
        return await self._run(reads.predict_graphs(graphs), timeout)

    async def recommend(
        self,
        queries: Queries | ArrayLike,
        type: str | None = None,
        k: int = 10,
        *,
        where: Where | None = None,
        exclude: IdLists | None = None,
        among: IdLists | None = None,
        new: int = 0,
        metric: Metric | None = None,
        model: str | None = None,
        time: Time | None = None,
        columns: Sequence[str] | None = None,
        skip_unknown: bool = False,
        timeout: float | None = None,
    ) -> Recommendations:
        options = (where, exclude, among, new, columns, skip_unknown, time, metric, model)
        call = reads.recommend(queries, type, k, *options, self._connection.last_embeddings)
        return await self._run(call, timeout)

    async def recommend_each(
        self,
        nodes: Iterable[Node | Ref] | AsyncIterable[Node | Ref],
        type: str | None = None,
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[list[Hit]]:
        each, unanswered = reads.Each(type, k, options), deque[Any]()

        async def requests() -> AsyncIterator[Any]:
            with each.making():
                async for node in nodes if isinstance(nodes, AsyncIterable) else _awaited(nodes):
                    unanswered.append(each.request(node))
                    yield unanswered[-1]

        try:
            async for reply in self._stream("RecommendEach", requests(), stream_seconds(timeout)):
                unanswered.popleft()
                yield read_hits([reply])[0]
        except ServerError:
            # If a write meets the end of the stream, grpc.aio reports that in place of the server's reason.
            if unanswered:
                await self._send(self._pool, "Recommend", unanswered[0], self.timeout)
            raise
        each.end()

    async def predict(
        self, nodes: Queries, *, skip_unknown: bool = False, timeout: float | None = None
    ) -> Predictions:
        return await self._run(reads.predict(nodes, skip_unknown), timeout)

    async def explain(
        self, nodes: Queries, *, skip_unknown: bool = False, timeout: float | None = None
    ) -> list[Explanation]:
        return await self._run(reads.explain(nodes, skip_unknown), timeout)

    async def export(
        self, type: str | None = None, *, timeout: float = LONG_TIMEOUT
    ) -> AsyncIterator[ExportBatch]:
        async for reply in self._stream("Export", reads.export(type), seconds(timeout, LONG_TIMEOUT)):
            self._connection.note("Export", reply)
            yield read_batch(reply)

    async def info(self, *, timeout: float | None = None) -> Info:
        return await self._run(reads.info(), timeout)

    async def upsert(self, nodes: Sequence[Node], *, timeout: float | None = None) -> Embeddings:
        return await self._run(writes.upsert(nodes), timeout)

    async def add_edges(
        self,
        edges: Pairs,
        types: tuple[str, str] | None = None,
        *,
        relation: str | None = None,
        weights: ArrayLike | None = None,
        times: Times | None = None,
        features: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> Written:
        return await self._run(
            writes.edges("AddEdges", edges, types, relation, weights, times, features), timeout
        )

    async def remove_edges(
        self,
        edges: Pairs,
        types: tuple[str, str] | None = None,
        *,
        relation: str | None = None,
        timeout: float | None = None,
    ) -> Written:
        return await self._run(writes.edges("RemoveEdges", edges, types, relation, None), timeout)

    async def delete(
        self, nodes: Sequence[Ref | Id], type: str | None = None, *, timeout: float | None = None
    ) -> Written:
        return await self._run(writes.delete(nodes, type), timeout)

    async def flush(self, *, timeout: float = LONG_TIMEOUT) -> Written:
        return await self._run(writes.flush(), timeout)

    async def checkpoint(self, *, timeout: float = LONG_TIMEOUT) -> Info:
        return await self._run(writes.checkpoint(), timeout)

    async def rollout(self, name: str, *, timeout: float = LONG_TIMEOUT) -> Info:
        return await self._run(writes.rollout(name), timeout)

    async def rollback(self, *, timeout: float = LONG_TIMEOUT) -> Info:
        return await self._run(writes.rollback(), timeout)

    def read_after(self, position: int, *, fresh: bool = False) -> None:
        self._connection.read_after(position, fresh)

    async def close(self) -> None:
        self._connection.is_closed = True
        await _close_channels(self._pool.shut_down())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(self, method: str, request: Any, timeout: float | None) -> AsyncIterator[Any]:
        with await _acquire_channel(self._pool) as channel:
            stream = channel.stubs[method](request, timeout=timeout, metadata=self._connection.metadata)
            try:
                async for reply in stream:
                    yield reply
                    forks.require_same_process(channel.process)
            except grpc.RpcError as error:
                raise self._connection.failure(error, method) from None
            finally:
                if channel.process is forks.current:
                    stream.cancel()

    async def _run[Result](self, call: Call[Result], timeout: float | None) -> Result:
        timeout = seconds(timeout, self.timeout)
        if each := self._connection.alone(call.method):
            outcomes: dict[str, Any] = {}
            for address in each:
                pool = self._connection.create_pool(grpc.aio, address)
                try:
                    outcomes[address] = await self._send(pool, call.method, call.requests[0], timeout)
                except NodekinError as error:
                    outcomes[address] = error
                finally:
                    await _close_channels(pool.shut_down())
            return call.read([self._connection.of_all(outcomes)])
        if len(call.requests) == 1 and not call.model:
            replies = [await self._send(self._pool, call.method, call.requests[0], timeout)]
        else:
            read = PinnedRead(call.requests, call.model, timeout, self._connection.is_balanced)
            while not read.is_complete:
                try:
                    read.add_reply(await self._send(self._pool, call.method, *read.prepare_request()))
                except ModelMismatchError as error:
                    await asyncio.sleep(read.handle_mismatch(error))
            replies = read.replies
        self._connection.note(call.method, replies[0])
        return call.read(replies)

    async def _send(self, pool: ChannelPool, method: str, request: Any, timeout: float) -> Any:
        end = monotonic() + timeout
        try:
            await (
                asyncio.wait_for(self._room.acquire(), timeout)
                if self._room.locked()
                else self._room.acquire()
            )
        except TimeoutError:
            raise DeadlineExceededError("the deadline passed behind this client's other requests") from None
        try:
            return await self._send_with_retries(pool, method, request, end)
        finally:
            self._room.release()

    async def _send_with_retries(self, pool: ChannelPool, method: str, request: Any, deadline: float) -> Any:
        connection, failures = self._connection, 0
        while True:
            try:
                with await _acquire_channel(pool) as channel:
                    stub = channel.stubs[method]
                    return await stub(request, timeout=deadline - monotonic(), metadata=connection.metadata)
            except grpc.RpcError as error:
                if connection.may_be_oversized(error, request):
                    info = await self._send_with_retries(pool, "Info", pb.InfoRequest(), deadline)
                    check_message_size(request, info)
                await asyncio.sleep(connection.pause(error, method, failures, deadline - monotonic()))
                failures += 1


async def _acquire_channel(pool: ChannelPool) -> Channel:
    if pool.retired:
        await _close_channels(pool.pop_drained())
    return pool.acquire()


async def _close_channels(channels: list[Channel]) -> None:
    for channel in channels:
        await channel.close()


async def _awaited[Item](items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
