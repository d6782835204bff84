"""Decodes the filters of a `RecommendRequest`."""

from collections.abc import Sequence

from nodekin_graph.errors import InputError
from nodekin_graph.schema import NodeType
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import MAX_FILTER_DEPTH
from nodekin_server.codec.limits import MAX_CONDITIONS
from nodekin_server.commands import Alternatives, Condition, Where

BOUND_OPERATORS = ("gt", "gte", "lt", "lte")


def decode_filter(conditions: Sequence[pb.Condition], node_type: NodeType) -> Where:
    """Returns the filter that all `conditions` form. The limits include the nested conditions."""
    if (condition_count := _count_conditions(conditions, 0)) > MAX_CONDITIONS:
        raise InputError(f"`where` has {condition_count} conditions; the limit is {MAX_CONDITIONS}")
    return _decode_conditions(conditions, node_type)


def _count_conditions(conditions: Sequence[pb.Condition], depth: int) -> int:
    """Returns the number of conditions on columns and of empty nested filters, and validates their depth."""
    if depth > MAX_FILTER_DEPTH:
        raise InputError(f"`where` has {depth} or more levels of nesting; the limit is {MAX_FILTER_DEPTH}")
    condition_count = 0
    for message in conditions:
        nested_filters = () if message.column else _get_nested_filters(message)
        condition_count += (
            sum([_count_conditions(item.conditions, depth + 1) or 1 for item in nested_filters]) or 1
        )
    return condition_count


def _get_nested_filters(message: pb.Condition) -> list[pb.Filter]:
    return [*message.any_of, *message.none_of]


def _decode_conditions(conditions: Sequence[pb.Condition], node_type: NodeType) -> Where:
    return tuple(_decode_condition(message, node_type) for message in conditions)


def _decode_condition(message: pb.Condition, node_type: NodeType) -> Condition | Alternatives:
    fields = {field.name: value for field, value in message.ListFields()}
    if "any_of" in fields or "none_of" in fields:
        if len(fields) > 1:
            raise InputError(
                f"a condition sets the fields {sorted(fields)}; expected `any_of` or `none_of` alone"
            )
        filters = (
            _decode_conditions(nested.conditions, node_type) for nested in _get_nested_filters(message)
        )
        return Alternatives(tuple(filters), "none_of" in fields)
    if "is_null" in fields and fields.keys() - {"column", "is_null"}:
        raise InputError(
            f"a condition sets the fields {sorted(fields)}; expected only `column` together with `is_null`"
        )
    return Condition(
        node_type.get_column(message.column),
        tuple(message.values),
        tuple((name, fields[name]) for name in BOUND_OPERATORS if name in fields),
        message.negated,
        fields.get("is_null"),
    )
