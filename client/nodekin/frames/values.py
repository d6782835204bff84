"""Converts DataFrame columns to the ids and feature columns of a request."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nodekin.encoding.features import MAX_EXACT_INTEGER, write_features, write_vectors
from nodekin.encoding.values import format_id
from nodekin.errors import InvalidArgumentError
from nodekin.frames.columns import Column
from nodekin_protos import nodekin_pb2 as pb


def encode_ids(column: Column) -> list[str]:
    """Returns the id of each row. An integer that is stored as a float, such as 5.0, becomes "5"."""
    values = column.require_values()
    if values.dtype.kind == "f":
        values = _to_integer_ids(values, column.name)
    if values.ndim == 1 and values.dtype.kind in "iu":
        return list(map(str, values.tolist()))
    if values.dtype.kind != "O" and len(values):
        raise InvalidArgumentError(
            f"id column {column.name!r} must hold strings or integers, got {values.dtype}"
        )
    return [
        value if type(value) is str else _format_object_id(value, column.name) for value in values.tolist()
    ]


def _format_object_id(value: Any, column_name: str) -> str:
    if isinstance(value, float | np.floating):
        value = _to_integer_ids(np.array([value]), column_name)[0]
    try:
        return format_id(value)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"id column {column_name!r}: {error}") from None


def _to_integer_ids(values: NDArray[Any], column_name: str) -> NDArray[np.int64]:
    limit = 2 ** (np.finfo(values.dtype).nmant + 1)  # a float of this magnitude may be a rounded id
    is_exact = (values == np.floor(values)) & (np.abs(values) < limit)
    if not is_exact.all():
        raise InvalidArgumentError(
            f"id column {column_name!r} has the {values.dtype} value {values[~is_exact][0]}, but a float id "
            f"must be an integer of magnitude below {limit}; load the column as integers or strings"
        )
    return values.astype(np.int64)


def write_feature_column(message: pb.Nodes, column: Column, kind: str) -> None:
    """Adds `column`, whose kind in the schema is `kind`, to `message`. Its missing rows clear the feature."""
    missing_rows = np.flatnonzero(~column.is_present).tolist()
    if not len(column.values):
        message.features.add(name=column.name, missing=True)
    elif (encoded_column := _encode_uniform_values(column, kind)) is not None:
        encoded_column.name = column.name
        if missing_rows:
            encoded_column.rows.extend(np.flatnonzero(column.is_present).tolist())
            message.features.add(name=column.name, rows=missing_rows, missing=True)
        message.features.append(encoded_column)
    else:
        values = iter(column.values)
        row_values = (next(values) if is_present else None for is_present in column.is_present.tolist())
        write_features(message, ({column.name: value} for value in row_values))


def _encode_uniform_values(column: Column, kind: str) -> pb.Column | None:
    """Encodes all values at once, as `write_features` would. Returns None if they are not uniform."""
    values = column.values
    if values.dtype.kind == "m":
        raise InvalidArgumentError(f"column {column.name!r} holds durations; convert them to numbers")
    if values.dtype.kind == "M":
        is_nanoseconds = np.datetime_data(values.dtype)[0] == "ns"
        return pb.Column(texts=np.datetime_as_string(values, "ns" if is_nanoseconds else "us").tolist())
    if values.ndim == 1 and values.dtype.kind in "biuf":
        numbers = values.astype(np.float64)
        if values.dtype.kind in "iu" and np.abs(numbers).max() >= MAX_EXACT_INTEGER:
            return pb.Column(texts=map(str, values.tolist()))
        return pb.Column(numbers=numbers.tolist())
    value_types = set(map(type, values))
    if value_types == {str}:
        return pb.Column(texts=values.tolist())
    if value_types <= {list, tuple, np.ndarray}:
        with suppress(TypeError, ValueError):  # such as vectors of unequal widths, or integer tags
            return _encode_lists(values, kind)
    return None


def _encode_lists(values: NDArray[Any], kind: str) -> pb.Column:
    encoded_column = pb.Column()
    if kind == "vector":
        write_vectors(encoded_column.vectors, values.tolist() if values.ndim == 1 else values)
    else:
        for tags in values:
            encoded_column.tags.add(values=tags if type(tags) is list else list(tags))
    return encoded_column
