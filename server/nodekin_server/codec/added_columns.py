"""Decodes an `AddColumnRequest`, and compares its column with those of a schema."""

from typing import cast, get_args

import numpy as np

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.ids import pack_ids
from nodekin_graph.schema import Column, Kind, Schema, normalize_column_name
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.commands import Action, Change

MAX_COLUMN_NAME_LENGTH = 128
MAX_COLUMN_COUNT = 1024  # a type with this many accepts no further column
MAX_VECTOR_WIDTH = 4096


def decode_added_column(action: Action, request: pb.AddColumnRequest, schema: Schema) -> Change:
    """Returns the change of `request`. It ignores the existing columns, so a log entry always decodes."""
    type_index, name = schema.get_type_index(request.type), request.name
    is_well_formed = name.isprintable() and name == name.strip() and not name.startswith("$")
    if not (is_well_formed and normalize_column_name(name) and len(name) <= MAX_COLUMN_NAME_LENGTH):
        raise InputError(
            f"the column name {quote_value(name)} is invalid; expected 1 to {MAX_COLUMN_NAME_LENGTH} "
            "printable characters, not only underscores, with no leading `$` and no surrounding whitespace"
        )
    if request.kind not in get_args(Kind):
        raise InputError(
            f"`kind` must be one of {format_list(get_args(Kind))}, got {quote_value(request.kind)}"
        )
    if (request.kind == "vector") != bool(request.width) or request.width > MAX_VECTOR_WIDTH:
        raise InputError(
            f"`width` must be from 1 to {MAX_VECTOR_WIDTH} for a vector, and omitted for any other kind; "
            f"got {request.width} for the kind {quote_value(request.kind)}"
        )
    column = Column(
        name, cast(Kind, request.kind), request.width, feature=False, trainable=not request.filter_only
    )
    return Change(action, pack_ids([]), np.empty(0, np.uint8), column=(type_index, column))


def is_column_present(schema: Schema, type_index: int, column: Column) -> bool:
    """Returns whether the type has `column`. Raises `InputError` if it lacks it and cannot accept it."""
    node_type = schema.node_types[type_index]
    subject = f"type {quote_value(node_type.name)}"
    if existing_column := node_type.find_column(column.name):
        if (existing_column.kind, existing_column.width) != (column.kind, column.width):
            raise InputError(
                f"{subject} already has the column {quote_value(existing_column.name)} as "
                f"{existing_column.describe_kind()}, not {column.describe_kind()}; choose another name"
            )
        return True
    if normalize_column_name(column.name) == normalize_column_name(node_type.id_column or "id"):
        raise InputError(f"{quote_value(column.name)} is the id column of {subject}; choose another name")
    if len(node_type.columns) >= MAX_COLUMN_COUNT:
        raise InputError(f"{subject} has {len(node_type.columns)} columns; the limit is {MAX_COLUMN_COUNT}")
    return False
