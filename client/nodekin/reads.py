"""Builds the Call of each read. `Client` documents the parameters."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from nodekin import decoding
from nodekin.calls import Call, wrap_argument_errors
from nodekin.embeddings import Embeddings, get_model_id
from nodekin.encoding.features import write_vectors
from nodekin.encoding.filters import IdFilter, IdLists, QueryFilters, Where
from nodekin.encoding.graphs import (
    build_graph_requests,
    to_edge_index,
    to_row_indexes,
    write_subgraph_features,
)
from nodekin.encoding.nodes import write_nodes
from nodekin.encoding.rules import Boosts, encode_rules
from nodekin.encoding.times import encode_time
from nodekin.encoding.values import compact_broadcast, format_id, to_list
from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Id, Node, Ref, SessionRef, Time
from nodekin.results import Explanations, Info, Predictions, Recommendations
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import MAX_QUERY_FILTERS

# A read that exceeds one of these sizes is split into several requests.
SPLIT_NODES = 2048
SPLIT_NEIGHBORS = 200_000
SPLIT_HITS = 200_000
SPLIT_IDS = 2_000_000  # the query count times the length of `exclude` or `among`
INLINE_NEIGHBOR_COST = 200  # in stored neighbors, because a Node has its own features and neighbors

Queries = Sequence[Node | Ref]
Features = Mapping[str, Sequence[Any]] | ArrayLike
Metric = Literal["dot", "cosine", "l2"]


@wrap_argument_errors("embed")
def build_embed_call(nodes: Queries, skip_unknown: bool, time: Time | None = None) -> Call[Embeddings]:
    """Returns the call for `Client.embed`."""
    return Call("Embed", _build_node_requests(nodes, skip_unknown, time), decoding.decode_embeddings)


@wrap_argument_errors("predict")
def build_predict_call(nodes: Queries, skip_unknown: bool) -> Call[Predictions]:
    """Returns the call for `Client.predict`."""
    return Call("Predict", _build_node_requests(nodes, skip_unknown), decoding.decode_predictions)


@wrap_argument_errors("explain")
def build_explain_call(nodes: Queries, skip_unknown: bool) -> Call[Explanations]:
    """Returns the call for `Client.explain`."""
    return Call("Explain", _build_node_requests(nodes, skip_unknown), decoding.decode_explanations)


def _build_node_requests(
    nodes: Queries, skip_unknown: bool, time: Time | None = None
) -> list[pb.EmbedRequest]:
    requests = []
    for batch in _split_nodes(to_list(nodes, "nodes"), SPLIT_NODES):
        request = pb.EmbedRequest(skip_unknown=skip_unknown)
        write_nodes(request, batch)
        if time is not None:
            request.time = encode_time(time)
        requests.append(request)
    return requests


@wrap_argument_errors("embed_subgraph")
def build_subgraph_call(
    x: Features,
    edge_index: ArrayLike,
    targets: ArrayLike | None,
    type_names: str | Sequence[str] | None,
    ids: Sequence[Id] | None,
    weights: ArrayLike | None,
    relations: str | Sequence[str] | None,
    degree: ArrayLike | None,
) -> Call[Embeddings]:
    """Returns the call for `Client.embed_subgraph`."""
    request = pb.EmbedRequest()
    nodes = request.nodes
    write_subgraph_features(nodes, x)
    sources, destinations = to_edge_index(edge_index, nodes.count).tolist()
    nodes.links.sources.extend(sources)
    nodes.links.targets.extend(destinations)
    nodes.types.extend(_encode_names(type_names))
    nodes.links.relations.extend(_encode_names(relations))
    if ids is not None:
        nodes.ids.extend([format_id(node_id) for node_id in to_list(ids, "ids")])
    if weights is not None:
        nodes.links.weights.extend(np.asarray(weights, np.float64).reshape(len(sources)).tolist())
    if degree is not None:
        nodes.degrees.extend(np.asarray(degree, np.int64).tolist())
    if targets is not None:
        request.targets.extend(to_row_indexes(targets, "targets", nodes.count).tolist())
        if not request.targets:  # the server would read an empty list as all rows
            return build_embed_call([], False)
    return Call("Embed", [request], decoding.decode_embeddings)


def _encode_names(names: str | Sequence[str] | None) -> list[str]:
    return [names or ""] if isinstance(names, str | None) else compact_broadcast(list(names), "")


@wrap_argument_errors("embed_graphs")
def build_embed_graphs_call(graphs: Iterable[Any], pool: bool) -> Call[Embeddings | list[Embeddings]]:
    """Returns the call for `Client.embed_graphs`."""
    requests = build_graph_requests(graphs, pool)
    if pool:
        return Call("Embed", requests, decoding.decode_embeddings)
    node_counts = [node_count for request in requests for node_count in request.graphs.sizes]
    return Call("Embed", requests, partial(decoding.decode_embeddings_by_graph, node_counts))


@wrap_argument_errors("predict_graphs")
def build_predict_graphs_call(graphs: Iterable[Any]) -> Call[Predictions]:
    """Returns the call for `Client.predict_graphs`."""
    return Call("Predict", build_graph_requests(graphs, pool=True), decoding.decode_predictions)


@wrap_argument_errors("recommend")
def build_recommend_call(
    queries: Queries | ArrayLike,
    hit_type: str | None = None,
    k: int = 10,
    where: Where | Sequence[Where | None] | None = None,
    exclude: IdLists | None = None,
    among: IdLists | None = None,
    new: int = 0,
    columns: Sequence[str] | None = None,
    skip_unknown: bool = False,
    time: Time | None = None,
    metric: Metric | None = None,
    model: str | None = None,
    last_embedding_reply: Any = None,
    *,
    rerank: bool = True,
    exclude_neighbors: bool | Sequence[str] = True,
    negative: IdLists | None = None,
    boost: Boosts | None = None,
    max_per: Mapping[str, int] | None = None,
    max_new: int | None = None,
    diversity: float = 0.0,
    offset: int = 0,
    explain: bool = False,
) -> Call[Recommendations]:
    """Returns the call for `Client.recommend`.

    Plain copies of the embeddings in `last_embedding_reply` require the model of that reply.
    """
    if operator.index(k) < 1:
        raise InvalidArgumentError(f"`k` must be at least 1, got {k}")
    rows: Any = np.asarray(queries) if hasattr(queries, "shape") else to_list(queries, "queries")
    rules = encode_rules(exclude_neighbors, boost, max_per, max_new, diversity, offset, explain)
    filters = QueryFilters(where, len(rows)) if where else None
    id_filters = {
        parameter: IdFilter(id_lists, parameter, len(rows), hit_type)
        for parameter, id_lists in (("exclude", exclude), ("among", among), ("negative", negative))
        if id_lists is not None
    }
    batch_size = _get_batch_size(offset + k, filters, id_filters.values())
    are_nodes = isinstance(rows, list) and (not rows or isinstance(rows[0], Node | Ref | str))
    column_names = to_list(columns, "columns") if columns else None
    requests: list[pb.RecommendRequest] = []
    start = 0
    for batch in _split_nodes(rows, batch_size) if are_nodes else _split_vectors(rows, batch_size):
        request = pb.RecommendRequest(
            type=hit_type or "",
            k=min(k, 2**31),
            new=new,
            skip_unknown=skip_unknown,
            metric=metric or "",
            model=model or "",
        )
        if rules is not None:
            request.MergeFrom(rules)
        if not rerank:
            request.rerank = False
        if are_nodes:
            write_nodes(request, batch)
        else:
            write_vectors(request.vectors, batch)
        if filters:
            filters.write_filters(request, start, start + len(batch))
        if column_names:
            request.columns.extend(column_names)
        if time is not None:
            request.time = encode_time(time)
        for parameter, id_filter in id_filters.items():
            id_filter.write_ids(getattr(request, parameter), start, start + len(batch))
        requests.append(request)
        start += len(batch)
    if model is None and not are_nodes:
        model = _find_query_model(
            rows if isinstance(rows, list) else [queries], requests, last_embedding_reply
        )
    is_revised = rules is not None or negative is not None or (filters and not filters.is_basic)
    decode = decoding.decode_revised_recommendations if is_revised else decoding.decode_recommendations
    return Call("Recommend", requests, decode, model or "")


def _get_batch_size(hit_count: int, filters: QueryFilters | None, id_filters: Iterable[IdFilter]) -> int:
    """Returns the maximum number of queries in one request, if each needs `hit_count` hits."""
    batch_size = min(SPLIT_NODES, SPLIT_HITS // hit_count)
    if filters and not filters.is_shared:
        batch_size = min(batch_size, MAX_QUERY_FILTERS)
    for id_filter in id_filters:
        batch_size = min(batch_size, SPLIT_IDS // (id_filter.max_length + 1))
    return max(1, batch_size)


def _find_query_model(vectors: list[Any], requests: list[pb.RecommendRequest], last_reply: Any) -> str:
    """Returns the id of the model that computed the query vectors, or "" if it is unknown."""
    model = get_model_id(vectors)
    if "," in model:
        raise InvalidArgumentError(
            f"`queries` combines embeddings of the models {model}, which are not comparable; "
            "compute them in one `embed` call"
        )
    if model or last_reply is None:
        return model
    return (
        last_reply.model if any(_is_copied_from(request.vectors, last_reply) for request in requests) else ""
    )


def _is_copied_from(vectors: pb.Matrix, reply: Any) -> bool:
    """Returns whether the first or the last of `vectors` equals a row of the reply's embeddings."""
    data = vectors.data
    row_bytes = 4 * vectors.width
    rows = [row for row in (data[:row_bytes], data[-row_bytes:]) if any(row)]  # any model can return zeros
    return any(row in reply.embeddings.data for row in rows)


def create_stream_codec(
    hit_type: str | None, k: int, options: Mapping[str, Any]
) -> tuple[Callable[[Node | Ref], Any], Callable[[list[Any]], Recommendations]]:
    """Validates the options of `Client.recommend_each`, and returns its node encoder and reply decoder."""
    reusable_options: dict[str, Any] = {
        name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()
    }

    def encode_node(node: Node | Ref) -> Any:
        return build_recommend_call([node], hit_type, k, **reusable_options).requests[0]

    try:
        return encode_node, build_recommend_call([Node()], hit_type, k, **reusable_options).decode
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"{error}; recommend_each applies one set of options to all nodes"
        ) from None


@wrap_argument_errors("export")
def build_export_request(type_name: str | None) -> pb.ExportRequest:
    """Returns the request for `Client.export`."""
    return pb.ExportRequest(type=type_name or "")


def build_info_call() -> Call[Info]:
    """Returns the call for `Client.info`."""
    return Call("Info", [pb.InfoRequest()], decoding.decode_info)


def _split_nodes(queries: Queries, max_batch_size: int) -> Iterator[Queries]:
    """Yields at least one batch, so that the result of an empty read has the embedding width."""
    start = batch_cost = 0
    for index, query in enumerate(queries):
        cost = 0
        if isinstance(query, (Node, SessionRef)):
            cost = len(query.neighbors)
            if cost and isinstance(next(iter(query.neighbors)), Node):
                cost *= INLINE_NEIGHBOR_COST
        elif not isinstance(query, Ref):
            raise InvalidArgumentError(f"expected a Node or a Ref, got {query!r:.60}; a stored id is Ref(id)")
        if index > start and (index - start == max_batch_size or batch_cost + cost > SPLIT_NEIGHBORS):
            yield queries[start:index]
            start = index
            batch_cost = 0
        batch_cost += cost
    yield queries[start:]


def _split_vectors(vectors: Any, max_batch_size: int) -> list[Any]:
    """Returns at least one batch, like `_split_nodes`."""
    return [vectors[start : start + max_batch_size] for start in range(0, len(vectors) or 1, max_batch_size)]
