"""Converts the raw feature values of nodes to the columns of a request."""

import datetime
import decimal
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from nodekin.errors import InvalidArgumentError
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import write_matrix

MAX_EXACT_INTEGER = 2**53  # float64 may round an integer of this magnitude or more, so it is sent as text


def write_features(message: pb.Nodes, row_features: Iterable[Any]) -> None:
    """Adds feature columns to `message`, whose `count` must be set.

    `row_features` has one entry per row: None, a vector, or a mapping of column names to values.
    """
    groups: dict[tuple[str, str, int], tuple[list[int], list[Any]]] = {}
    for row, features in enumerate(row_features):
        if features is None:
            continue
        # `keys` also matches a pandas Series.
        is_mapping = type(features) is dict or (
            type(features) is not np.ndarray and hasattr(features, "keys")
        )
        if isinstance(features, set | frozenset):
            raise InvalidArgumentError(
                "`features` must be a mapping or a vector, got a set, which is unordered"
            )
        for name, value in features.items() if is_mapping else (("", features),):
            field, width, value = _encode_value(name, value)
            rows, values = groups.setdefault((name, field, width), ([], []))
            rows.append(row)
            values.append(value)
    for (name, field, _), (rows, values) in groups.items():
        column = message.features.add(name=name, rows=rows if len(rows) < message.count else None)
        if field == "vectors":
            write_vectors(column.vectors, values)
        elif field == "missing":
            column.missing = True
        else:
            getattr(column, field).extend(values)


def write_vectors(message: pb.Matrix, rows: Any) -> None:
    """Writes `rows`, which must convert to a float32 array [count, width], to `message`."""
    matrix = np.asarray(rows, np.float32)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise InvalidArgumentError(f"vectors must have the shape [count, width], got {list(matrix.shape)}")
    write_matrix(message, matrix)


def format_decimal(number: decimal.Decimal) -> str:
    """Returns `number` as an integer with an exponent, which the server parses exactly and not as float64."""
    integer_digits, _, fraction_digits = f"{number:f}".partition(".")
    fraction_digits = fraction_digits.rstrip("0")
    if not fraction_digits:
        return integer_digits
    return f"{int(integer_digits + fraction_digits)}E-{len(fraction_digits)}"


def _is_inexact_as_float(number: decimal.Decimal) -> bool:
    return abs(float(number)) >= MAX_EXACT_INTEGER or decimal.Decimal(repr(float(number))) != number


def _encode_value(name: str, value: Any) -> tuple[str, int, Any]:
    """Returns the field of pb.Column that carries `value`, its width if it is a vector, and its encoding."""
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind == "f" and len(value):
        return "vectors", len(value), value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # the missing values of pandas
        return "missing", 0, None
    if isinstance(value, str):
        return "texts", 0, value
    if isinstance(value, int | np.integer) and abs(int(value)) >= MAX_EXACT_INTEGER:
        return "texts", 0, str(value)
    if isinstance(value, decimal.Decimal) and value.is_finite() and _is_inexact_as_float(value):
        return "texts", 0, format_decimal(value)
    if isinstance(value, int | float | np.number | np.bool_ | decimal.Decimal):
        number = float(value)
        return ("missing", 0, None) if math.isnan(number) else ("numbers", 0, number)  # as in a DataFrame
    if isinstance(value, np.datetime64):
        text = str(value if np.datetime_data(value.dtype)[0] == "ns" else value.astype("M8[us]"))
        return ("missing", 0, None) if np.isnat(value) else ("texts", 0, text)
    if isinstance(value, datetime.date):
        return "texts", 0, str(value)
    items = value.tolist() if hasattr(value, "tolist") else value
    if items is not value and isinstance(items, int | float | str):  # a 0-dimensional tensor or array
        return _encode_value(name, items)
    if isinstance(items, list | tuple | set | frozenset):
        # Integers may be tags or a vector. They are exact as text, and the server knows the column's kind.
        if all(isinstance(item, str | int | np.integer) and not isinstance(item, bool) for item in items):
            return "tags", 0, pb.Tags(values=[str(item) for item in items])
        if all(isinstance(item, int | float | np.number | np.bool_) for item in items):
            return "vectors", len(items), list(items)
    raise InvalidArgumentError(
        f"feature {name!r} must be a number, a string, a date, or a flat list of numbers or strings, "
        f"got {value!r:.60}"
    )
