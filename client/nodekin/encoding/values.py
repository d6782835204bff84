"""Conversions of ids and lists that all request encoders share."""

import operator
from typing import Any

from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Node, Ref


def format_id(node_id: object) -> str:
    """Returns a string id unchanged, and an integer id (also of numpy or torch) as a decimal string."""
    if isinstance(node_id, str):
        return node_id
    if (
        hasattr(node_id, "__index__")
        and not isinstance(node_id, bool)
        and "float" not in str(getattr(node_id, "dtype", ""))
    ):
        return str(operator.index(node_id))
    raise InvalidArgumentError(f"an id must be a string or an integer, got {node_id!r:.60}")


def to_list(items: Any, parameter: str) -> list[Any]:
    """Returns `items` as a list. Rejects a single node or string, which a caller may pass by mistake."""
    if isinstance(items, Node | Ref | str | bytes):
        raise InvalidArgumentError(
            f"`{parameter}` must be a list, got a single {type(items).__name__}; pass [{items!r:.60}]"
        )
    return list(items)


def compact_broadcast(values: list[Any], default: Any) -> list[Any]:
    """Returns the shortest form of a broadcast field: one entry if all are equal, or none for `default`."""
    if values and values.count(values[0]) == len(values):
        return [] if values[0] == default else values[:1]
    return values
