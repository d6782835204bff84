"""Converts a column's values to the Arrow type of its kind, for both tables and requests."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import FloatArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.schema import Column, Kind

MISSING_WORDS = ("", "na", "n/a", "#n/a", "null", "none", "\\n", "-", "?")
DATE_TYPE = pa.timestamp("us")
TEXT_TYPE = pa.large_string()  # `string` has 32-bit offsets, so `take` fails on a column of over 2 GiB
MAX_UNIX_SECONDS = 2.5e11

# An Arrow array. Vectors with no missing row may instead be a float32 matrix, which is faster to process.
Values = Any


class CellError(InputError):
    """An invalid value at index `row` of an array. The caller adds its location in the file or request."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def is_text(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is one of Arrow's string types."""
    return bool(
        pa.types.is_string(data_type)
        or pa.types.is_large_string(data_type)
        or pa.types.is_string_view(data_type)
    )


def is_list(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is a list type of fixed or variable size."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is a float, integer, boolean or decimal type."""
    predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(predicate(data_type) for predicate in predicates)


def reject_values(values: pa.Array, is_invalid: pa.Array, problem: str) -> None:
    """Raises CellError for the first value that `is_invalid` marks. The message ends with `problem`."""
    if pc.any(is_invalid).as_py():
        row = pc.index(is_invalid, True).as_py()
        raise CellError(row, f"{quote_value(values[row].as_py())} {problem}")


def reject_nulls(values: pa.Array, message: str) -> None:
    """Raises CellError with `message` for the first null in `values`."""
    if values.null_count:
        raise CellError(pc.index(values.is_null(), True).as_py(), message)


def get_arrow_type(column: Column) -> pa.DataType:
    """Returns the type that `parse_column` produces for `column`."""
    if column.kind == "vector":
        return pa.list_(pa.float32(), column.width)
    type_by_kind = {"number": pa.float64(), "date": DATE_TYPE, "tags": pa.list_(TEXT_TYPE)}
    return type_by_kind.get(column.kind, TEXT_TYPE)


def parse_column(values: Values, column: Column) -> Values:
    """Converts `values` to the type of `column`, or raises CellError for the first invalid value.

    A finite matrix with the width of a vector column is returned unchanged.
    """
    if isinstance(values, np.ndarray):
        if column.kind == "vector" and values.shape[1] == column.width and np.isfinite(values).all():
            return values
        values = to_vector_array(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), get_arrow_type(column))
    if column.kind == "vector":
        return _parse_vectors(values, column.width)
    return _PARSERS[column.kind](values)


def _cast_values(values: pa.Array, data_type: pa.DataType, expected_description: str) -> pa.Array:
    """Casts `values`, or raises CellError for the first value that is not `expected_description`.

    Arrow does not report which row failed, so a binary search finds it.
    """
    try:
        return values.cast(data_type, safe=is_text(values.type))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            values[low:middle].drop_null().cast(data_type, safe=is_text(values.type))
            low = middle
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            high = middle
    raise CellError(low, f"{quote_value(values[low].as_py())} is not {expected_description}")


def nullify_missing_words(texts: pa.Array) -> pa.Array:
    """Trims `texts`, and replaces each of `MISSING_WORDS` with null.

    This applies only to numbers, dates and vectors. As an id or a category, `NA` is an ordinary value.
    """
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(pc.utf8_lower(texts), _get_missing_word_array()), None, texts)


@cache
def _get_missing_word_array() -> pa.Array:
    """Creates the array on first use, because `pa.array` imports pandas if it is installed."""
    return pa.array(MISSING_WORDS)


def parse_numbers(values: pa.Array) -> pa.Array:
    """Converts `values` to finite float64 numbers. The texts `false` and `true` become 0 and 1."""
    if is_text(values.type):
        values = nullify_missing_words(values)
        booleans = pc.index_in(pc.utf8_lower(values), pa.array(["false", "true"]))
        values = pc.coalesce(booleans.cast(values.type), values)
    elif pa.types.is_decimal(values.type):
        values = values.cast(TEXT_TYPE)  # Arrow's direct cast does not return the nearest float
    values = _cast_values(values, pa.float64(), "a number; expected a format such as 1234.5")
    reject_values(
        values,
        pc.invert(pc.is_finite(values)),
        "is NaN or infinite; expected a finite number, or an empty cell or None for a missing value",
    )
    return values


def parse_strings(values: pa.Array, data_type: pa.DataType = TEXT_TYPE) -> pa.Array:
    """Converts `values` to trimmed strings of `data_type`. An empty string becomes null."""
    if pa.types.is_floating(values.type):
        # Whole numbers are formatted as integers, because pandas converts integers with nulls to floats.
        values = parse_numbers(values)
        is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        integers = pc.if_else(is_whole, values, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(data_type), values.cast(data_type))
    texts = pc.utf8_trim_whitespace(_cast_values(values, data_type, "a single value of text or a number"))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _parse_tags(values: pa.Array) -> pa.Array:
    if is_list(values.type):
        return _cast_values(values, pa.list_(TEXT_TYPE), "a list of tags")
    texts = parse_strings(values)
    # pandas writes a list into a CSV file as ['a', 'b'], and a numpy array as ['a' 'b'].
    is_bracketed = pc.match_substring_regex(texts, r"""(?s)^\[(['"].*['"])?\]$""")
    unbracketed_texts = pc.replace_substring_regex(texts, r"""^\[['"]?|['"]?\]$""", "")
    bar_separated_texts = pc.replace_substring_regex(unbracketed_texts, r"""['"][,\s]\s*['"]""", "|")
    return pc.split_pattern_regex(
        parse_strings(pc.if_else(is_bracketed, bar_separated_texts, texts)), r"\s*\|\s*"
    )


def _parse_dates(values: pa.Array) -> pa.Array:
    """Converts ISO 8601 text, Arrow dates or Unix seconds to timestamps in UTC."""
    if is_number(values.type):
        seconds = parse_numbers(values)
        reject_values(
            seconds,
            pc.greater(pc.abs(seconds), MAX_UNIX_SECONDS),
            "is not a time in Unix seconds; expected a magnitude of at most 2.5e11",
        )
        return pc.multiply(seconds, 1e6).cast(pa.int64(), safe=False).cast(DATE_TYPE)
    expected_description = "a date; expected a format such as 2024-03-31 or 2024-03-31T12:00:00Z"
    if not is_text(values.type):
        return _cast_values(values, DATE_TYPE, expected_description)
    texts = nullify_missing_words(values)
    is_seconds = pc.match_substring_regex(texts, r"^\d{9,10}(\.\d+)?$")
    has_zone = pc.match_substring_regex(texts, r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$")
    texts = pc.replace_substring_regex(texts, r"(\.\d{6})\d+", r"\1")
    return pc.coalesce(
        _parse_dates(parse_numbers(pc.if_else(is_seconds, texts, None))),
        _cast_values(pc.if_else(has_zone, texts, None), pa.timestamp("us", "UTC"), expected_description).cast(
            DATE_TYPE
        ),
        _cast_values(pc.if_else(pc.or_(is_seconds, has_zone), None, texts), DATE_TYPE, expected_description),
    )


def split_vectors(values: pa.Array) -> pa.Array:
    """Splits texts such as `[0.1, 0.2]` or `0.1 0.2` into lists of strings. Lists are returned unchanged."""
    if is_list(values.type):
        return values
    if not is_text(values.type):
        reject_values(values, values.is_valid(), "is not a vector; expected a list of numbers")
    return pc.split_pattern_regex(nullify_missing_words(pc.utf8_trim(values, "[]() ")), r"[\s,]+")


def _parse_vectors(values: pa.Array, width: int) -> pa.Array:
    vector_type = pa.list_(pa.float32(), width)
    if values.type != vector_type:
        lists = split_vectors(values)
        lengths = pc.list_value_length(lists)
        row = pc.index(pc.not_equal(lengths, width), True).as_py()
        if row >= 0:
            raise CellError(
                row, f"the vector has {lengths[row].as_py()} numbers, but its width must be {width}"
            )
        values = _cast_values(lists, vector_type, "a vector of numbers")
    is_finite = np.isfinite(to_matrix(values))
    if not is_finite.all():
        row, index = divmod(int(np.argmin(is_finite)), width)
        raise CellError(
            row,
            f"the vector holds a NaN, infinite or missing element at index {index}; expected finite numbers",
        )
    return values


def to_matrix(vectors: Values) -> FloatArray:
    """Returns parsed vectors as a [rows, width] matrix. A missing vector becomes a row of zeros."""
    if isinstance(vectors, np.ndarray):
        return vectors
    width = vectors.type.list_size
    valid_rows: FloatArray = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    if not vectors.null_count:
        return valid_rows
    matrix = np.zeros((len(vectors), width), np.float32)
    matrix[vectors.is_valid().to_numpy(zero_copy_only=False)] = valid_rows
    return matrix


def to_vector_array(rows: FloatArray) -> pa.Array:
    """Returns a float32 [rows, width] matrix as an Arrow array of vectors. A contiguous one is not copied."""
    flat_values = pa.Array.from_buffers(
        pa.float32(), rows.size, [None, pa.py_buffer(np.ascontiguousarray(rows))]
    )
    return pa.FixedSizeListArray.from_arrays(flat_values, rows.shape[1])


_PARSERS: dict[Kind, Callable[[Any], Any]] = {
    "number": parse_numbers,
    "category": parse_strings,
    "text": parse_strings,
    "tags": _parse_tags,
    "date": _parse_dates,
}
