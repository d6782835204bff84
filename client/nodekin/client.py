"""The blocking client, from which client/generate_async_client.py generates AsyncClient."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import sleep
from typing import Any, Literal, Self, cast, overload

from numpy.typing import ArrayLike

from nodekin import decoding, reads, writes
from nodekin.addresses import DEFAULT_ADDRESS, Addresses
from nodekin.calls import DEFAULT_RETRIES, DEFAULT_TIMEOUT, LONG_TIMEOUT, Call, resolve_timeout
from nodekin.connection import Connection
from nodekin.credentials import Tls
from nodekin.dump_writer import DumpWriter
from nodekin.embeddings import Embeddings
from nodekin.encoding.filters import IdLists, Where
from nodekin.encoding.rules import Boosts
from nodekin.errors import InvalidArgumentError, ModelMismatchError, NodekinError
from nodekin.frames import writes as frame_writes
from nodekin.frames.columns import DataFrame
from nodekin.nodes import Id, Node, Ref, Time, Times
from nodekin.pinned_reads import PinnedRead
from nodekin.reads import Features, Metric, Queries
from nodekin.records import start_paged_read
from nodekin.results import (
    Explanations,
    ExportBatch,
    Hit,
    Info,
    Predictions,
    Recommendations,
    Record,
    Written,
)
from nodekin.transport import GrpcTransport, Transport, map_stream
from nodekin.writes import Pairs
from nodekin_protos import nodekin_pb2 as pb


class Client:
    """A blocking connection to a server. Threads may share one.

    address: HOST:PORT, or a list of replicas, over which the calls are distributed.
    timeout: the default limit in seconds for each request, including its retries.
    api_key: the key to send with every call.
    tls: True trusts the public authorities, and a `Tls` names PEM files. False allows an unencrypted API key.
    retries: the retry limit for a request that the server rejected as overload, or a read with no response.
    """

    def __init__(
        self,
        address: Addresses = DEFAULT_ADDRESS,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        tls: Tls | bool | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self._attach_transport(GrpcTransport(Connection(address, api_key, tls, retries)), address, timeout)

    def _attach_transport(self, transport: Transport, address: Addresses, timeout: float) -> None:
        """Initializes the client. A subclass with another transport calls this instead of `__init__`."""
        self.address = address
        self.timeout = timeout
        self._transport = transport
        self._last_embedding_reply: Any = None

    def embed(
        self,
        nodes: Queries,
        *,
        time: Time | None = None,
        skip_unknown: bool = False,
        timeout: float | None = None,
    ) -> Embeddings:
        """Returns the embeddings of `nodes` in order, as float32 [len(nodes), dim]. Nothing is stored.

        With `skip_unknown`, an unknown neighbor is dropped, and an unknown Ref has no features or neighbors.
        A temporal model uses the events strictly before `time`, which defaults to just after the latest.
        """
        return self._run_call(reads.build_embed_call(nodes, skip_unknown, time), timeout)

    def embed_subgraph(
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
        """Returns the embeddings of the rows `targets` of a subgraph, in the format of a PyG loader.

        `x` holds raw features: [nodes, width], or lists by column name. Row edge_index[1][i] aggregates
        from row edge_index[0][i]. `degree` gives the true degrees if the edges are a sample.
        """
        call = reads.build_subgraph_call(x, edge_index, targets, type, ids, weights, relations, degree)
        return self._run_call(call, timeout)

    @overload
    def embed_graphs(
        self, graphs: Iterable[Any], *, pool: Literal[True] = True, timeout: float | None = None
    ) -> Embeddings: ...

    @overload
    def embed_graphs(
        self, graphs: Iterable[Any], *, pool: Literal[False], timeout: float | None = None
    ) -> list[Embeddings]: ...

    def embed_graphs(
        self, graphs: Iterable[Any], *, pool: bool = True, timeout: float | None = None
    ) -> Embeddings | list[Embeddings]:
        """Embeds independent whole graphs, each a `Graph`, a pair (x, edge_index) or PyG's `Data`.

        Returns [len(graphs), dim], or with `pool=False` one array [nodes, dim] per graph.
        """
        return self._run_call(reads.build_embed_graphs_call(graphs, pool), timeout)

    def predict_graphs(self, graphs: Iterable[Any], *, timeout: float | None = None) -> Predictions:
        """Returns the labels of each graph. The model must have been trained on graph labels."""
        return self._run_call(reads.build_predict_graphs_call(graphs), timeout)

    def recommend(
        self,
        queries: Queries | ArrayLike,
        type: str | None = None,
        k: int = 10,
        *,
        where: Where | Sequence[Where | None] | None = None,
        exclude: IdLists | None = None,
        among: IdLists | None = None,
        exclude_neighbors: bool | Sequence[str] = True,
        negative: IdLists | None = None,
        rerank: bool = True,
        boost: Boosts | None = None,
        max_per: Mapping[str, int] | None = None,
        diversity: float = 0.0,
        new: int = 0,
        max_new: int | None = None,
        offset: int = 0,
        metric: Metric | None = None,
        model: str | None = None,
        time: Time | None = None,
        columns: Sequence[str] | None = None,
        explain: bool = False,
        skip_unknown: bool = False,
        timeout: float | None = None,
    ) -> Recommendations:
        """Returns the `k` highest-scoring stored nodes of `type` for each node or vector, best first.

        where: {column: a value, a list of values, or {"gte": ..., "lt": ...}}. For tags, any one may match.
            Filters combine with `$or`, `$and` and `$not`. A list has one filter per query.
        exclude, among: the ids to exclude, or the only candidates; one list, or one per query.
        exclude_neighbors: whether a query's neighbors are excluded, or the relations through which they are.
            The query node itself is always excluded.
        negative: the ids of examples that the hits should not resemble; one list, or one per query.
        rerank: False returns the nearest neighbors, without the model's ranker.
        boost: (filter, amount) pairs. Each amount is added to the score of the nodes that match its filter.
        max_per: {column: n}, to return at most n hits with the same value or tag.
        diversity: from 0 to 1, how much to prefer hits that are dissimilar to the earlier ones.
        new: the minimum number of hits that had no edge during training, if enough such nodes qualify.
        max_new: the maximum number of such hits.
        offset: the number of hits to skip, for paging.
        metric: the score function. By default the server selects it from the query and hit types.
        model: the id of the model that must reply, or "" for any. For vectors, the default is their
            `.model`, which also applies to plain copies of the embeddings that this client received last.
        columns: the stored columns to return, as `hit.columns`.
        explain: sets `hit.reason` to the hit's candidate source and the contributions to its score.
        """
        options = (where, exclude, among, new, columns, skip_unknown, time, metric, model)
        call = reads.build_recommend_call(
            queries,
            type,
            k,
            *options,
            self._last_embedding_reply,
            rerank=rerank,
            exclude_neighbors=exclude_neighbors,
            negative=negative,
            boost=boost,
            max_per=max_per,
            max_new=max_new,
            diversity=diversity,
            offset=offset,
            explain=explain,
        )
        return self._run_call(call, timeout)

    def recommend_each(
        self,
        nodes: Iterable[Node | Ref],
        type: str | None = None,
        k: int = 10,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[list[Hit]]:
        """Yields the hits of each node in order, over one stream, at about twice the rate of unary calls.

        `options` are those of `recommend`. `timeout` applies to the whole stream; the default is no limit.
        Like `export`, the stream is retried only if it fails before its first reply.
        """
        encode_node, decode_replies = reads.create_stream_codec(type, k, options)
        requests = map_stream(encode_node, nodes)
        for reply in self._transport.stream("RecommendEach", requests, resolve_timeout(timeout, math.inf)):
            yield decode_replies([reply])[0]

    def predict(
        self, nodes: Queries, *, skip_unknown: bool = False, timeout: float | None = None
    ) -> Predictions:
        """Returns the labels of each node. The model must have been trained with `--task label`."""
        return self._run_call(reads.build_predict_call(nodes, skip_unknown), timeout)

    def explain(
        self, nodes: Queries, *, skip_unknown: bool = False, timeout: float | None = None
    ) -> Explanations:
        """Returns, for each node, the aggregation weights of itself and of its neighbors at each layer."""
        return self._run_call(reads.build_explain_call(nodes, skip_unknown), timeout)

    def get(
        self,
        nodes: Sequence[Ref | Id],
        type: str | None = None,
        *,
        neighbors: bool = True,
        timeout: float | None = None,
    ) -> list[Record | None]:
        """Returns the stored values and all edges of each node, or None for a node that is not stored.

        `type` applies to the nodes that have none. With `neighbors=False`, no edges are read. A node with
        many edges takes several requests, and an edge that exists throughout them is returned exactly once.
        """
        read = start_paged_read(nodes, type, neighbors)
        while request := read.build_request():
            read.add_reply(self._transport.send("Get", request, resolve_timeout(timeout, self.timeout)))
        return read.records

    def dump(self, output_directory: str | os.PathLike[str], *, timeout: float = LONG_TIMEOUT) -> int:
        """Downloads the graph as Parquet tables with a graph.toml, and returns their log position.

        `output_directory` is on the client's machine, must be new or empty, and is written atomically.
        """
        with DumpWriter(output_directory) as writer:
            for reply in self._transport.stream(
                "Dump", pb.DumpRequest(), resolve_timeout(timeout, LONG_TIMEOUT)
            ):
                writer.write_chunk(reply)
        return writer.position

    def export(self, type: str | None = None, *, timeout: float = LONG_TIMEOUT) -> Iterator[ExportBatch]:
        """Yields all stored embeddings, or those of one `type`, in batches."""
        request = reads.build_export_request(type)
        for reply in self._transport.stream("Export", request, resolve_timeout(timeout, LONG_TIMEOUT)):
            self._last_embedding_reply = reply
            yield decoding.decode_export_batch(reply)

    def info(self, *, timeout: float | None = None) -> Info:
        """Returns a description of the server's model, store and limits."""
        return self._run_call(reads.build_info_call(), timeout)

    def upsert(
        self,
        nodes: Sequence[Node] | DataFrame,
        type: str | None = None,
        *,
        id_column: str | None = None,
        timeout: float | None = None,
    ) -> Embeddings:
        """Stores nodes, and returns their embeddings in order, with `.created` and `.position`.

        It sets the given features (None clears one) and adds the given edges. Like every write, it is
        atomic, durable when it returns, and idempotent.

        `nodes` may be a pandas, Polars or Arrow table with one node of `type` per row. `id_column` defaults
        to the id column of the type's tables, else "id", else the first column. A named pandas index counts
        as a column. The other columns are features: a missing value clears one, a column that the build
        ignored is ignored, and any other unknown column is an error.
        """
        if hasattr(nodes, "columns"):
            call = frame_writes.build_upsert_call(nodes, self.info(timeout=timeout), type, id_column)
        elif type is None and id_column is None:
            call = writes.build_upsert_call(nodes)
        else:
            raise InvalidArgumentError(
                f"type={type!r} and id_column={id_column!r} apply only to a DataFrame; set them on each Node"
            )
        return self._run_call(call, timeout)

    def add_edges(
        self,
        edges: Pairs | DataFrame,
        types: tuple[str, str] | None = None,
        *,
        relation: str | None = None,
        source_column: str | None = None,
        target_column: str | None = None,
        weights: ArrayLike | str | None = None,
        times: Times | None = None,
        features: ArrayLike | Sequence[str] | None = None,
        increment: bool = False,
        create_missing: bool = True,
        idempotency_key: str | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Adds (source, target) edges or sets their weights, and creates any endpoint that is not stored.

        times: the time of each event, if the relation has a time column. The default is the store's clock.
            An event that is dated before an endpoint's deletion is skipped, and counted in `.skipped`.
        features: [edges, columns], if the model has event features.
        increment: adds each weight (by default 1) to the stored one, instead of replacing it.
        create_missing: if False, an endpoint that is not stored raises NotFoundError, and nothing is written.
        idempotency_key: a write that repeats a recent write's key changes nothing. Pass one to repeat an
            increment safely after an error. The client's own retries need none.

        `edges` may be a pandas, Polars or Arrow table with one edge per row. `weights`, `times` and
        `features` may then name columns, and default to the relation's columns that the table has. Other
        columns are ignored. `source_column` and `target_column` default to the first of these, and the call
        fails if none applies:
        1. the columns that the relation was built from, or those named after the types, such as `userId`;
        2. `source` and `target`, `from` and `to`, or `src` and `dst`;
        3. the only two columns, if they are numbered (0 and 1, `a` and `b`) or their order does not matter.

        If the table has the model's relation column, that column names each row's relation. The rows of each
        relation are then a separate atomic write, so a failed call may have written some relations.
        """
        end_columns = (source_column, target_column)
        attributes = (weights, times, features)
        call = self._build_edges_call("AddEdges", edges, types, relation, end_columns, attributes, timeout)
        writes.write_add_options(call.requests, increment, create_missing, idempotency_key)
        return self._run_edge_writes(call, timeout)

    def remove_edges(
        self,
        edges: Pairs | DataFrame,
        types: tuple[str, str] | None = None,
        *,
        relation: str | None = None,
        source_column: str | None = None,
        target_column: str | None = None,
        times: Times | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Removes edges, which are given as for `add_edges`. An edge that does not exist is ignored.

        With `times`, it removes only the events at those times, and an edge once it has no event left.
        """
        end_columns = (source_column, target_column)
        attributes = (None, times, None)
        call = self._build_edges_call("RemoveEdges", edges, types, relation, end_columns, attributes, timeout)
        return self._run_edge_writes(call, timeout)

    def delete(
        self,
        nodes: Sequence[Ref | Id],
        type: str | None = None,
        *,
        time: Time | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Deletes nodes with their features, edges and events. A node that does not exist is ignored.

        No event up to `time`, which defaults to the store's clock, creates the nodes again.
        """
        return self._run_call(writes.build_delete_call(nodes, type, time), timeout)

    def add_column(
        self,
        type: str | None,
        name: str,
        kind: str,
        *,
        width: int = 0,
        filter_only: bool = False,
        timeout: float | None = None,
    ) -> Written:
        """Adds a column to a node type, with no value for any node. Repeating the call changes nothing.

        kind: "number", "category", "tags", "text", "date", or "vector" with a `width`.
        filter_only: if False, `train --store --from-scratch` uses the column as a feature.
        """
        return self._run_call(writes.build_add_column_call(type, name, kind, width, filter_only), timeout)

    def flush(self, *, timeout: float = LONG_TIMEOUT) -> Written:
        """Waits until every embedding reflects the writes that have returned."""
        return self._run_call(writes.build_flush_call(), timeout)

    def checkpoint(self, *, timeout: float = LONG_TIMEOUT) -> Info:
        """Writes a checkpoint now, which also removes deleted data from the disk."""
        return self._run_call(writes.build_checkpoint_call(), timeout)

    def rollout(self, name: str, *, force: bool = False, timeout: float = LONG_TIMEOUT) -> Info:
        """Embeds the graph with the model `name` in the server's --models directory, and switches to it.

        Unless `force` is set, a model that scored clearly worse in `train --store` is rejected.
        """
        return self._run_call(writes.build_rollout_call(name, force), timeout)

    def rollback(self, *, timeout: float = LONG_TIMEOUT) -> Info:
        """Restores the model from before the last rollout. The graph does not change."""
        return self._run_call(writes.build_rollback_call(), timeout)

    def read_after(self, position: int, *, fresh: bool = False) -> None:
        """Makes later reads observe the write at `position` on any replica; with `fresh`, as after a flush.

        This is needed only for the writes of another client, because a client always observes its own.
        """
        if not isinstance(position, int) or not 0 <= position < 10**18:
            raise InvalidArgumentError(
                f"`position` must be the non-negative integer that a write returned, got {position!r}"
            )
        self._transport.require_position(position, fresh)

    def close(self) -> None:
        """Closes the connection. Later calls raise FailedPreconditionError."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_edges_call(
        self,
        method: str,
        edges: Pairs | DataFrame,
        types: tuple[str, str] | None,
        relation: str | None,
        end_columns: tuple[str | None, str | None],
        attributes: tuple[Any, Any, Any],
        timeout: float | None,
    ) -> Call[Written]:
        """Returns the call of `method` for `edges`, whose `attributes` are (weights, times, features)."""
        if hasattr(edges, "columns"):
            info = self.info(timeout=timeout)
            return frame_writes.build_edges_call(
                method, edges, info, types, relation, end_columns, *attributes
            )
        if end_columns != (None, None):
            raise InvalidArgumentError(
                f"`source_column` and `target_column` apply only to a DataFrame, got {end_columns} with pairs"
            )
        return writes.build_edges_call(method, edges, types, relation, *attributes)

    def _run_edge_writes(self, call: Call[Written], timeout: float | None) -> Written:
        """Sends the requests of `call` in order. Each has the edges of one relation."""
        if len(call.requests) == 1:
            return self._run_call(call, timeout)
        results: list[Written] = []
        for request in call.requests:
            try:
                results.append(self._run_call(call._replace(requests=[request]), timeout))
            except NodekinError as error:
                written = sorted({earlier.relation for earlier in call.requests[: len(results)]})
                error.add_note(
                    f"The write of {request.relation!r} failed, after those of the relations {written}"
                )
                raise
        return writes.merge_write_results(results)

    def _run_call[Result](self, call: Call[Result], timeout: float | None) -> Result:
        timeout = resolve_timeout(timeout, self.timeout)
        if len(call.requests) == 1 and not call.model:
            replies = [self._transport.send(call.method, call.requests[0], timeout)]
        else:
            replies = self._send_pinned_read(call, timeout)
        reply = replies[0]
        if call.method in ("Embed", "Upsert"):
            self._last_embedding_reply = reply
        if isinstance(reply, pb.WriteReply) and reply.replicated:
            self._transport.require_position(reply.position, fresh=call.method == "Flush")
        return call.decode(replies)

    def _send_pinned_read(self, call: Call[Any], timeout: float) -> list[Any]:
        """Returns the replies to the requests of `call`, all from one model."""
        read = PinnedRead(call.requests, call.model, timeout, self._transport.is_balanced)
        while not read.is_complete:
            try:
                read.add_reply(self._transport.send(call.method, *read.prepare_request()))
            except ModelMismatchError as error:
                sleep(read.handle_mismatch(error))
        return read.replies


def create_raw_stub(client: Client, method: str) -> tuple[Any, Any]:
    """Returns gRPC's bytes-to-bytes callable for `method` and its metadata, for load generators."""
    transport = cast(GrpcTransport, client._transport)
    with transport.pool.acquire_channel() as channel:
        channel.calls.append(None)  # keeps the channel open until the client is closed
        return channel.create_stub(method), transport.connection.metadata
