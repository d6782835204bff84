"""The column names that a store remembers from the tables that it was built from."""

import json
from typing import Any, NamedTuple

from nodekin.errors import InvalidArgumentError
from nodekin.results import Info


class NodeLayout(NamedTuple):
    """The columns of a node type."""

    type_name: str
    id_column: str | None
    kinds: dict[str, str]  # of the stored columns, by name
    ignored_columns: list[str]  # in the type's tables, but not stored


class EdgeLayout(NamedTuple):
    """The columns of a relation. `types` and `end_columns` are (source, target) in the caller's order."""

    relation: str
    types: tuple[str, str]
    end_columns: tuple[str | None, str | None]
    is_reversed: bool  # whether the caller's order is the reverse of the relation's
    is_symmetric: bool  # whether (a, b) and (b, a) are the same edge
    weight_column: str | None
    time_column: str | None
    event_columns: list[str]
    relation_column: str | None
    may_reject_late_events: bool  # if so, the rows of several relations must be written in time order


def find_node_layout(info: Info, type_name: str | None) -> NodeLayout:
    """Returns the layout of the type `type_name`, which may be None if the store has one type."""
    node_types = json.loads(info.schema)["node_types"]
    matches = [node_type for node_type in node_types if type_name in (None, "", node_type["name"])]
    if len(matches) != 1:
        raise InvalidArgumentError(f"`type` must be one of {list(info.types)}, got {type_name!r}")
    (node_type,) = matches
    return NodeLayout(
        node_type["name"],
        _discard_position(node_type.get("id_column")),
        info.types[node_type["name"]].columns,
        node_type.get("ignored_columns") or [],
    )


def find_edge_layouts(
    info: Info, types: tuple[str, str] | None, relation_name: str | None
) -> list[EdgeLayout]:
    """Returns the layout of each relation that matches `types` and `relation_name`, where they are set."""
    schema = json.loads(info.schema)
    source_type, target_type = types or ("", "")
    matches = []
    for relation in schema["relations"]:
        can_reverse = (
            (source_type or target_type) and not info.directed and relation["source"] != relation["target"]
        )
        for is_reversed in (False, True) if can_reverse else (False,):
            layout = _build_edge_layout(schema, relation, is_reversed)
            if (
                relation_name in (None, "", layout.relation)
                and source_type in ("", layout.types[0])
                and target_type in ("", layout.types[1])
            ):
                matches.append(layout)
    return matches


def _build_edge_layout(schema: dict[str, Any], relation: dict[str, Any], is_reversed: bool) -> EdgeLayout:
    step = -1 if is_reversed else 1
    source_type, target_type = (relation["source"], relation["target"])[::step]
    source_column, target_column = (relation.get("headers") or relation.get("end_columns") or (None, None))[
        ::step
    ]
    return EdgeLayout(
        relation=relation["name"],
        types=(source_type, target_type),
        end_columns=(_discard_position(source_column), _discard_position(target_column)),
        is_reversed=is_reversed,
        is_symmetric=source_type == target_type and not schema.get("directed"),
        weight_column=_discard_position(relation.get("weight_column")),
        time_column=_discard_position(relation.get("time_column")),
        event_columns=[name for name in schema.get("event_columns", ()) if _discard_position(name)],
        relation_column=_discard_position(relation.get("relation_column")),
        may_reject_late_events=bool(schema.get("temporal")),
    )


def _discard_position(name: str | None) -> str | None:
    """Returns None for a column of a file with no header. Those count from 1, and pandas counts from 0."""
    return None if not name or name.isdecimal() else name
