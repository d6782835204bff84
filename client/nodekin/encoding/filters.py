"""Converts the `where`, `exclude`, `among` and `negative` options of `recommend` to request fields."""

import datetime
import decimal
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nodekin.encoding.features import MAX_EXACT_INTEGER, format_decimal
from nodekin.encoding.values import format_id, to_list
from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Id, Ref
from nodekin.results import Hit
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import MAX_FILTER_DEPTH

Ids = Collection[Id | Ref | Hit]
IdLists = Ids | Sequence[Ids]  # one list for all queries, or one per query
Where = Mapping[str, Any]

_RANGE_OPERATORS = ("gt", "gte", "lt", "lte")
_OPERATORS = ("eq", "in", "ne", "not_in", "has", "all", *_RANGE_OPERATORS, "is_null")
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)


def encode_filter(where: Where, depth: int = 0) -> pb.Filter:
    """Returns the message of `where`, which is nested in `depth` levels of `$and`, `$or` and `$not`."""
    if depth > MAX_FILTER_DEPTH:
        raise InvalidArgumentError(
            f"`where` has {depth} or more levels of nesting; the limit is {MAX_FILTER_DEPTH}"
        )
    if not isinstance(where, Mapping):
        raise InvalidArgumentError(
            f"a filter must be a mapping from columns to conditions, got {where!r:.60}"
        )
    message = pb.Filter()
    for key, operand in where.items():
        if key == "$not":
            message.conditions.add(none_of=[encode_filter(operand, depth + 1)])
        elif key not in ("$and", "$or"):
            message.conditions.extend(_encode_conditions(key, operand))
        elif not isinstance(operand, list | tuple):
            raise InvalidArgumentError(f"`{key}` in `where` must be a list of filters, got {operand!r:.60}")
        elif key == "$and":
            for nested_where in operand:
                message.conditions.extend(encode_filter(nested_where, depth + 1).conditions)
        elif operand:
            message.conditions.add(
                any_of=[encode_filter(nested_where, depth + 1) for nested_where in operand]
            )
        else:  # no node meets one of no filters, and every node meets the empty filter
            message.conditions.add(none_of=[pb.Filter()])
    return message


def _encode_conditions(column: str, predicate: Any) -> list[pb.Condition]:
    """Returns the conditions of one entry of `where`, all of which a hit must meet."""
    if isinstance(predicate, Mapping):
        operands = predicate
    else:
        operands = {"in" if isinstance(predicate, _COLLECTION_TYPES) else "eq": predicate}
    if not operands or set(operands).difference(_OPERATORS):
        raise InvalidArgumentError(
            f"`where` has the operators {list(operands)} for column {column!r}; use {', '.join(_OPERATORS)}"
        )
    conditions = []
    for name, operand in operands.items():
        if name in ("eq", "has", "ne", "in", "not_in"):
            values = _format_values(to_list(operand, name) if name in ("in", "not_in") else [operand])
            conditions.append(pb.Condition(column=column, values=values, negated=name in ("ne", "not_in")))
        elif name == "all":
            conditions += [
                pb.Condition(column=column, values=[_format_operand(tag)]) for tag in to_list(operand, name)
            ]
        elif name == "is_null":
            if not isinstance(operand, bool | np.bool_):
                raise InvalidArgumentError(f"`is_null` must be True or False, got {operand!r:.60}")
            conditions.append(pb.Condition(column=column, is_null=bool(operand)))
    if bounds := {name: _format_operand(operands[name]) for name in _RANGE_OPERATORS if name in operands}:
        conditions.append(pb.Condition(column=column, **bounds))  # type: ignore[arg-type]
    return conditions


class QueryFilters:
    """The encoded `where` option: one filter for all queries, or one filter per query."""

    def __init__(self, where: Where | Sequence[Where | None], query_count: int) -> None:
        self.is_shared = isinstance(where, Mapping)
        filters: list[Any] = [where] if self.is_shared else to_list(where, "where")
        if not self.is_shared and len(filters) != query_count:
            raise InvalidArgumentError(
                f"`where` has {len(filters)} filters for {query_count} queries; "
                "expected one filter per query, or one mapping for all"
            )
        self._filters = [encode_filter({} if item is None else item) for item in filters]
        # Whether a server of revision 0 understands the filter.
        self.is_basic = self.is_shared and not any(
            condition.negated or condition.HasField("is_null") or condition.any_of or condition.none_of
            for condition in self._filters[0].conditions
        )

    def write_filters(self, request: pb.RecommendRequest, start: int, stop: int) -> None:
        """Writes the filters for the queries in range(start, stop) to `request`."""
        if self.is_basic:
            request.where.extend(self._filters[0].conditions)
        else:
            request.filters.extend(self._filters if self.is_shared else self._filters[start:stop])


def _format_values(values: Sequence[Any]) -> Iterator[str]:
    """Yields the texts that equal any of `values`. A category column stores a boolean as one of three."""
    for value in values:
        if isinstance(value, bool | np.bool_):
            yield from (str(value), str(value).lower(), str(int(value)))
        else:
            yield _format_operand(value)


def _format_operand(value: Any) -> str:
    """Returns `value` in the format of a CSV cell."""
    if isinstance(value, float | np.floating):
        number = float(value)
        return str(int(number)) if number.is_integer() and abs(number) < MAX_EXACT_INTEGER else repr(number)
    if isinstance(value, decimal.Decimal):
        return format_decimal(value)
    if isinstance(value, str | int | np.integer | np.bool_ | datetime.date | np.datetime64):
        return str(value)
    remedy = ""
    if value is None:
        remedy = "; use the operator `is_null` to match a missing value"
    elif isinstance(value, Mapping):
        remedy = "; use `$or`, `$and` or `$not` to combine filters"
    raise InvalidArgumentError(
        f"a value in `where` must be a number, a string or a date, not {value!r:.60}{remedy}"
    )


class IdFilter:
    """The validated ids of an option such as `exclude`: one list for all queries, or one list per query."""

    def __init__(self, id_lists: IdLists, parameter: str, query_count: int, hit_type: str | None) -> None:
        items = to_list(id_lists, parameter)
        is_nested = bool(items) and isinstance(items[0], _COLLECTION_TYPES) and not isinstance(items[0], Hit)
        if is_nested and len(items) != query_count:
            raise InvalidArgumentError(
                f"`{parameter}` has {len(items)} lists for {query_count} queries; "
                "expected one list per query, or one flat list for all"
            )
        self._is_shared = not is_nested
        self._id_lists = [
            [_get_hit_id(item, parameter, hit_type) for item in to_list(ids, parameter)]
            for ids in (items if is_nested else [items])
        ]
        self.max_length = max(map(len, self._id_lists))

    def write_ids(self, message: pb.IdLists, start: int, stop: int) -> None:
        """Writes the ids for the queries in range(start, stop) to `message`."""
        message.SetInParent()
        for ids in self._id_lists if self._is_shared else self._id_lists[start:stop]:
            message.ids.extend(ids)
            if not self._is_shared:
                message.counts.append(len(ids))


def _get_hit_id(item: Any, parameter: str, hit_type: str | None) -> str:
    if not isinstance(item, Ref | Hit):
        return format_id(item)
    if hit_type and item.type not in (None, hit_type):
        raise InvalidArgumentError(
            f"`{parameter}` contains {item!r:.80}, which is not of the type of the hits, {hit_type!r}"
        )
    return format_id(item.id)
