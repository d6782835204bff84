"""Parses the weights, times and event features of an edge table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray
from nodekin_graph.errors import quote_value
from nodekin_graph.events import MAX_EVENT_FEATURE, MAX_TIME
from nodekin_graph.graph import MAX_WEIGHT
from nodekin_graph.parsing import (
    CellError,
    is_text,
    nullify_missing_words,
    parse_column,
    parse_numbers,
    reject_nulls,
    reject_values,
)
from nodekin_graph.schema import Column, Relation
from nodekin_tables.table_file import TableFile

type RowSelector = IndexArray | slice

_NEGATIVE_WEIGHT_PROBLEM = (
    "is a negative weight, which needs a positive --min-weight. For example, --min-weight 1 "
    "--aggregate sum subtracts returns from purchases, and trains on the pairs whose sum is at "
    "least 1. Without --weight, every pair has weight 1"
)


def read_weights(
    file: TableFile, column: str | None, selections: Sequence[tuple[Relation, RowSelector]]
) -> FloatArray:
    """Returns the float32 weight of each row. It is 1 in the rows of a relation that has no weights.

    A table needs `column` only if it has rows of a weighted relation.
    """
    weighted_rows = [rows for relation, rows in selections if relation.weight_column]
    if not column or not any(isinstance(rows, slice) or len(rows) for rows in weighted_rows):
        return np.ones(file.table.num_rows, np.float32)
    chunks = file.parse_chunks(column, _parse_weights, "number")
    values = pa.chunked_array(chunks, pa.float64())
    weights = np.array(values, np.float32)
    with file.locate_errors(column):
        for relation, rows in selections:
            if not relation.weight_column:
                weights[rows] = 1
            elif (row := _find_first_row(np.isnan(weights[rows]), rows)) is not None:
                raise CellError(row, "the weight is missing; expected a number in every row")
            elif not relation.min_weight and (row := _find_first_row(weights[rows] < 0, rows)) is not None:
                raise CellError(row, f"{quote_value(values[row].as_py())} {_NEGATIVE_WEIGHT_PROBLEM}")
    return weights


def is_empty_in_rows(file: TableFile, column: str, rows: RowSelector) -> bool:
    """Returns whether the numeric `column` is absent, or has no value in any of `rows`."""
    if not file.find_column(column):
        return True
    values = file.read_column(column)
    return bool(
        np.asarray((nullify_missing_words(values) if is_text(values.type) else values).is_null())[rows].all()
    )


def read_times(file: TableFile, column: str) -> Array:
    """Returns the float64 time of each row. Numbers keep their unit, and dates become Unix seconds."""
    chunks = file.parse_chunks(column, _parse_times, "date")
    return np.asarray(pa.chunked_array(chunks, pa.float64()), np.float64)


def read_event_features(file: TableFile, columns: Sequence[str]) -> FloatArray:
    """Returns the [rows, len(columns)] features."""
    features = np.zeros((file.table.num_rows, len(columns)), np.float32)
    for index, column in enumerate(columns):
        chunks = file.parse_chunks(column, _parse_event_features, "number")
        features[:, index] = pa.chunked_array(chunks, pa.float64())
    return features


def _find_first_row(mask: BoolArray, rows: RowSelector) -> int | None:
    """Returns the table row of the first of `rows` that `mask` marks, or None."""
    if not mask.any():
        return None
    return int(mask.argmax() if isinstance(rows, slice) else rows[mask.argmax()])


def _parse_weights(values: pa.Array) -> pa.Array:
    weights = parse_numbers(values)
    _reject_large_values(weights, MAX_WEIGHT, "a weight")
    return weights


def _parse_times(values: pa.Array) -> pa.Array:
    try:
        times = parse_numbers(values)
    except CellError:
        microseconds = parse_column(values, Column("", "date")).cast(pa.int64())
        times = pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
    reject_nulls(times, "the time is missing; expected a number or a date in every row")
    _reject_large_values(times, MAX_TIME, "a time")
    return times


def _parse_event_features(values: pa.Array) -> pa.Array:
    """Parses numbers. A missing value becomes 0."""
    features = parse_numbers(values).fill_null(0)
    _reject_large_values(features, MAX_EVENT_FEATURE, "a feature")
    return features


def _reject_large_values(values: pa.Array, limit: float, role: str) -> None:
    problem = f"is too large for {role}; expected a magnitude of at most {limit:g}"
    reject_values(values, pc.greater(pc.abs(values), limit), problem)
