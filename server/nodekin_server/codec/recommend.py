"""Decodes the options of a `RecommendRequest`: every field except its queries."""

import numpy as np

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.ids import pack_ids
from nodekin_graph.schema import Column, NodeType, Schema
from nodekin_graph.similarity import METRICS, Metric
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import MAX_QUERY_FILTERS
from nodekin_server.codec.filters import decode_filter
from nodekin_server.codec.limits import (
    MAX_BOOST_AMOUNT,
    MAX_BOOSTS,
    MAX_HITS,
    MAX_OFFSET,
    validate_id_lengths,
)
from nodekin_server.commands import NO_RULES, IdLists, RecommendOptions, Rules, Where

DEFAULT_K = 10
_BASIC_FIELDS = {"nodes", "targets", "skip_unknown", "vectors", "type", "k", "time", "model"}


def decode_recommend_options(request: pb.RecommendRequest, schema: Schema) -> RecommendOptions:
    """Returns the validated options of `request`."""
    type_index = schema.get_type_index(request.type)
    fields = {field.name for field, _ in request.ListFields()}  # much faster than reading each unset field
    k = request.k if "k" in fields else DEFAULT_K
    if not 1 <= k <= MAX_HITS:
        raise InputError(f"k must be at least 1 and at most {MAX_HITS}, got {k}")
    if fields <= _BASIC_FIELDS:
        return RecommendOptions(type_index, k, skip_unknown="skip_unknown" in fields)
    node_type = schema.node_types[type_index]
    where = decode_filter(request.where, node_type) if "where" in fields else ()
    query_filters = _decode_query_filters(request, node_type) if "filters" in fields else ()
    if len(query_filters) == 1:
        where, query_filters = where + query_filters[0], ()
    excluded_ids, candidate_ids, negative_ids = (
        _decode_id_lists(getattr(request, name), type_index, name) if name in fields else None
        for name in ("exclude", "among", "negative")
    )
    return RecommendOptions(
        type_index,
        k,
        where=where,
        query_filters=query_filters,
        exclude=excluded_ids,
        among=candidate_ids,
        negative=negative_ids,
        columns=tuple(dict.fromkeys(map(node_type.get_column, request.columns)))
        if "columns" in fields
        else (),
        skip_unknown="skip_unknown" in fields,
        metric=_decode_metric(request.metric) if "metric" in fields else None,
        rerank="rerank" not in fields or request.rerank,
        excluded_relations=_decode_excluded_relations(request, schema)
        if "keep_neighbors" in fields
        else None,
        explain="explain" in fields,
        rules=NO_RULES if fields.isdisjoint(Rules._fields) else _decode_rules(request, node_type, k),
    )


def _decode_query_filters(request: pb.RecommendRequest, node_type: NodeType) -> tuple[Where, ...]:
    if len(request.filters) > MAX_QUERY_FILTERS:
        raise InputError(
            f"`filters` has {len(request.filters)} entries; the limit is {MAX_QUERY_FILTERS}, "
            "so send fewer queries at a time"
        )
    return tuple(decode_filter(message.conditions, node_type) for message in request.filters)


def _decode_rules(request: pb.RecommendRequest, node_type: NodeType, k: int) -> Rules:
    max_new = request.max_new if request.HasField("max_new") else None
    if request.new > k:
        raise InputError(f"`new` reserves some of the k hits, so it must be at most {k}, got {request.new}")
    if max_new is not None and request.new > max_new:
        raise InputError(f"`max_new` must be at least `new`, which is {request.new}, got {max_new}")
    if not 0 <= request.diversity <= 1:
        raise InputError(f"`diversity` must be a number from 0 to 1, got {request.diversity:g}")
    if request.offset > MAX_OFFSET:
        raise InputError(
            f"`offset` must be at most {MAX_OFFSET}, got {request.offset}; use a larger k instead"
        )
    if len(request.boosts) > MAX_BOOSTS:
        raise InputError(f"`boost` has {len(request.boosts)} entries; the limit is {MAX_BOOSTS}")
    return Rules(
        tuple([_decode_boost(message, node_type) for message in request.boosts]),
        _decode_group_limits(request, node_type),
        request.diversity,
        request.new,
        max_new,
        request.offset,
    )


def _decode_boost(message: pb.Boost, node_type: NodeType) -> tuple[Where, float]:
    if not abs(message.amount) <= MAX_BOOST_AMOUNT:
        raise InputError(
            f"an amount in `boost` is {message.amount:g}; "
            f"expected a number from {-MAX_BOOST_AMOUNT:g} to {MAX_BOOST_AMOUNT:g}"
        )
    return decode_filter(message.filter.conditions, node_type), message.amount


def _decode_group_limits(request: pb.RecommendRequest, node_type: NodeType) -> tuple[tuple[Column, int], ...]:
    limits: dict[Column, int] = {}
    for message in request.max_per:
        column = node_type.get_column(message.column)
        if column.kind == "vector":
            raise InputError(
                f"`max_per` names the vector column {quote_value(column.name)}; use another kind"
            )
        if not message.limit:
            raise InputError(
                f"`max_per` must be at least 1, got 0 for {quote_value(column.name)}; use `where` instead"
            )
        limits[column] = min(message.limit, limits.get(column, message.limit))
    return tuple(limits.items())


def _decode_excluded_relations(request: pb.RecommendRequest, schema: Schema) -> tuple[int, ...]:
    names = [relation.name for relation in schema.relations]
    requested_names = set(request.exclude_relations)
    if unknown_names := requested_names.difference(names):
        raise InputError(
            f"`exclude_neighbors` names the unknown relation {quote_value(min(unknown_names))}; "
            f"the relations are {format_list(dict.fromkeys(names))}"
        )
    return tuple(index for index, name in enumerate(names) if name in requested_names)


def _decode_metric(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"metric must be one of {format_list(METRICS)}, got {quote_value(name)}")
    return name


def _decode_id_lists(message: pb.IdLists, type_index: int, field_name: str) -> IdLists:
    id_counts = np.asarray(message.counts).astype(np.int64) if message.counts else None
    if id_counts is not None and id_counts.sum() != len(message.ids):
        raise InputError(
            f"`{field_name}.counts` sums to {id_counts.sum()}; expected the number of ids, {len(message.ids)}"
        )
    ids = pack_ids(message.ids[:])
    validate_id_lengths(ids)
    return IdLists(ids, np.full(len(message.ids), type_index, np.uint8), id_counts)
