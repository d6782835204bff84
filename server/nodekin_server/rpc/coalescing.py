"""Runs small `Recommend` requests of several callers as one batch, at a third of the cost per request."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from nodekin_graph.errors import UserError
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec.nodes import decode_queries
from nodekin_server.codec.recommend import decode_recommend_options
from nodekin_server.commands import NamedNeighbors, NodeBatch, RecommendOptions
from nodekin_server.engine.recommend import Recommendations

MAX_SMALL_REQUEST_BYTES = 8192
MAX_BATCHABLE_K = 100
_BATCHABLE_FIELDS = {
    "nodes",
    "type",
    "k",
    "skip_unknown",
    "where",
    "filters",
    "columns",
    "metric",
    "rerank",
    "keep_neighbors",
    "exclude_relations",
    "explain",
}


def is_batchable(request: pb.RecommendRequest) -> bool:
    """Returns whether `request` is a simple one-node query, which will not delay the rest of a batch."""
    nodes = request.nodes
    return (
        request.k <= MAX_BATCHABLE_K
        and max(nodes.count, len(nodes.ids), len(nodes.types), len(nodes.neighbors.counts)) <= 1
        and len(request.filters) <= 1
        and request.HasField("nodes")
        and not (nodes.degrees or nodes.HasField("links"))
        and all(field.name in _BATCHABLE_FIELDS for field, _ in request.ListFields())
    )


def run_batch(
    requests: Sequence[pb.RecommendRequest],
    schema: Schema,
    recommend: Callable[[RecommendOptions, NodeBatch, list[int]], list[pb.RecommendReply]],
) -> list[pb.RecommendReply | UserError]:
    """Returns a reply or an error for each request. An invalid request never fails another one.

    `recommend` is called for each group of requests with equal options. It takes their concatenated
    nodes and each request's node count, and returns a reply for each request.
    """
    responses: dict[int, pb.RecommendReply | UserError] = {}
    groups = defaultdict[tuple[RecommendOptions, bool], dict[int, NodeBatch]](dict)
    for index, request in enumerate(requests):
        try:
            options = decode_recommend_options(request, schema)
            nodes, _ = decode_queries(request, schema)
            groups[options, bool(nodes.ids)][index] = nodes
        except UserError as error:
            responses[index] = error
    pending_groups = [(options, group) for (options, _), group in groups.items()]
    while pending_groups:
        options, group = pending_groups.pop()
        try:
            batches = list(group.values())
            node_counts = [len(batch.types) for batch in batches]
            responses |= zip(group, recommend(options, concatenate_nodes(batches), node_counts))
        except UserError as error:
            if len(group) == 1:
                responses |= dict.fromkeys(group, error)
            else:  # runs each request separately, to find those that fail
                pending_groups += [(options, {index: nodes}) for index, nodes in group.items()]
    return [responses[index] for index in range(len(requests))]


def concatenate_nodes(batches: Sequence[NodeBatch]) -> NodeBatch:
    """Returns the rows of `batches` in order. They have no links or degrees, and all or none have ids."""
    if len(batches) == 1:
        return batches[0]
    node_counts = [len(batch.types) for batch in batches]
    offsets = [0, *accumulate(node_counts)]
    features = []
    for batch, offset, node_count in zip(batches, offsets, node_counts):
        for type_index, column, rows, values in batch.features:
            shifted_rows = slice(offset, offset + node_count) if isinstance(rows, slice) else rows + offset
            features.append(ColumnValues(type_index, column, shifted_rows, values))
    neighbor_rows, *other_fields = map(np.concatenate, zip(*(batch.neighbors for batch in batches)))
    neighbor_rows += np.repeat(offsets[:-1], [len(batch.neighbors.rows) for batch in batches])
    is_stored = None
    if any(batch.stored is not None for batch in batches):
        masks = [
            np.zeros(node_count, np.bool_) if batch.stored is None else batch.stored
            for batch, node_count in zip(batches, node_counts)
        ]
        is_stored = np.concatenate(masks)
    types = np.concatenate([batch.types for batch in batches])
    ids = [node_id for batch in batches for node_id in batch.ids]
    return NodeBatch(
        types, ids, is_stored, features, NamedNeighbors(neighbor_rows, *other_fields), None, None
    )


def split_recommendations(batch: Recommendations, query_counts: list[int]) -> Iterator[Recommendations]:
    """Yields the hits of each request in `batch`, where request i has `query_counts[i]` queries."""
    hit_offsets = [0, *accumulate(batch.counts)]
    start = 0
    for stop in accumulate(query_counts):
        hit_slice = slice(hit_offsets[start], hit_offsets[stop])
        columns = [values[hit_slice] for values in batch.columns]
        reasons = batch.reasons and batch.reasons.select(hit_slice)
        yield Recommendations(
            batch.counts[start:stop], batch.ids[hit_slice], batch.scores[hit_slice], columns, reasons
        )
        start = stop
