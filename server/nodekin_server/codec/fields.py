"""Decodes repeated fields into arrays. A broadcast field has one entry for each row, or one for all rows."""

from collections.abc import Callable, Sequence

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.errors import InputError
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import read_matrix


def validate_broadcast(entry_count: int, row_count: int, field_name: str) -> None:
    """Raises InputError unless a field with `entry_count` entries can be broadcast to `row_count` rows."""
    if entry_count > 1 and entry_count != row_count:
        raise InputError(
            f"`{field_name}` has {entry_count} entries; expected {row_count}, or 1 that applies to all"
        )


def create_filled_array(length: int, value: float, dtype: type) -> Array:
    """Returns the result of `np.full` in a third of its time, which is measurable in a one-node call."""
    array: Array = np.empty(length, dtype)
    array.fill(value)
    return array


def decode_types(names: Sequence[str], row_count: int, get_type_index: Callable[[str], int]) -> Array:
    """Returns the uint8 type index of each row, from a broadcast `types` field."""
    validate_broadcast(len(names), row_count, "types")
    if len(names) <= 1:
        name = names[0] if names else ""
        return create_filled_array(row_count, get_type_index(name) if row_count else 0, np.uint8)
    index_by_name = {name: get_type_index(name) for name in set(names)}
    return np.array([index_by_name[name] for name in names], np.uint8)


def decode_row_indexes(values: Sequence[int], row_count: int, field_name: str) -> IndexArray:
    """Returns an unsigned field as int64 indexes, which must be less than `row_count`."""
    rows = np.asarray(values).astype(np.int64)
    if len(rows) and rows.max() >= row_count:
        raise InputError(f"`{field_name}` refers to row {rows.max()}, but there are only {row_count} nodes")
    return rows


def decode_matrix(message: pb.Matrix) -> FloatArray:
    """Returns a [rows, width] array, which may be read-only."""
    try:
        return read_matrix(message)
    except ValueError as error:
        raise InputError(str(error)) from None


def decode_channels(
    schema: Schema, destination_types: Array, neighbor_types: Sequence[str], relations: Sequence[str]
) -> Array:
    """Returns the uint8 index into `schema.channels` of each link.

    `destination_types` has a type index for each link. `neighbor_types` and `relations` are broadcast fields.
    """
    link_count = len(destination_types)
    validate_broadcast(len(neighbor_types), link_count, "types")
    validate_broadcast(len(relations), link_count, "relations")
    if len(neighbor_types) <= 1 and len(relations) <= 1:
        type_bytes = destination_types.tobytes()  # comparing bytes is faster than a numpy reduction
        if type_bytes == type_bytes[:1] * link_count:
            neighbor_type = neighbor_types[0] if neighbor_types else ""
            relation = relations[0] if relations else ""
            channel = schema.get_channel_index(type_bytes[0], neighbor_type, relation) if link_count else 0
            return create_filled_array(link_count, channel, np.uint8)
    name_columns = [
        names[:] if len(names) > 1 else [names[0] if names else ""] * link_count
        for names in (neighbor_types, relations)
    ]
    keys = list(zip(destination_types.tolist(), *name_columns))
    channel_by_key = {key: schema.get_channel_index(*key) for key in set(keys)}
    return np.array([channel_by_key[key] for key in keys], np.uint8)
