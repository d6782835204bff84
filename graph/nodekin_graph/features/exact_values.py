"""Preserves the numbers and dates that float64 or a microsecond timestamp would round.

An array that has such a value is stored as text. In that text, a date has nine fractional digits, so that
lexicographic order is chronological order. A number is exact if it is an integer with an optional exponent,
such as `12345678901234567891E-2`, and is otherwise a float64. The feature encoders round both.
"""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.parsing import TEXT_TYPE, Values, is_text, parse_column, parse_strings
from nodekin_graph.schema import Column

MAX_EXACT_INTEGER = 2.0**53  # float64 represents every integer up to this one
_LONG_NUMBER = r"^[+-]?\d{16,100}(E[+-]?\d{1,3})?$"
_OVER_15_DIGITS = r"[1-9](\.?\d){14,}\.?[1-9]"
_MICROSECOND_DATE_LENGTH = len("2024-03-31 12:00:00.123456")


def parse_exact(values: Values, column: Column) -> Values:
    """Parses like `parse_column`, but returns text if that is needed to hold a number or a date exactly."""
    parsed_values = parse_column(values, column)
    if column.kind not in ("number", "date") or isinstance(values, np.ndarray):
        return parsed_values
    find_exact_values = _find_exact_numbers if column.kind == "number" else _find_exact_dates
    exact_values = find_exact_values(values, parsed_values)
    if exact_values is None or exact_values.null_count == len(exact_values):
        return parsed_values
    return pc.coalesce(exact_values.cast(TEXT_TYPE), format_exact(parsed_values))


def format_exact(values: pa.Array) -> pa.Array:
    """Converts a result of `parse_exact` to its text form."""
    if pa.types.is_timestamp(values.type):
        return pc.binary_join_element_wise(values.cast(pa.string()), "000", "").cast(TEXT_TYPE)
    return values if is_text(values.type) else parse_strings(values)


def unify_chunks(chunks: Sequence[pa.Array]) -> list[pa.Array]:
    """Converts all results of `parse_exact` for one column to text, if one of them is text."""
    return list(map(format_exact, chunks) if len({chunk.type for chunk in chunks}) > 1 else chunks)


def _find_exact_numbers(values: pa.Array, floats: pa.Array) -> pa.Array | None:
    """Returns the text of each number that `floats` may have rounded, and null for the others."""
    if pa.types.is_floating(values.type) or floats.null_count == len(floats):
        return None
    is_large = pc.greater_equal(pc.abs(floats), MAX_EXACT_INTEGER)
    if is_text(values.type):
        texts = pc.utf8_trim_whitespace(values)
        is_rounded = pc.or_(is_large, pc.match_substring(texts, "E"))
        if not pc.any(is_rounded).as_py():
            return None
        return pc.if_else(pc.and_(is_rounded, pc.match_substring_regex(texts, _LONG_NUMBER)), texts, None)
    if not pa.types.is_decimal(values.type):
        return pc.if_else(is_large, values, None)
    has_over_15_digits = pc.match_substring_regex(values.cast(TEXT_TYPE), _OVER_15_DIGITS)
    is_long = pc.or_(is_large, has_over_15_digits).fill_null(False)
    long_texts = pa.array(map(_format_decimal, values.filter(is_long).to_pylist()), TEXT_TYPE)
    return pc.replace_with_mask(pa.nulls(len(values), TEXT_TYPE), is_long, long_texts)


def _format_decimal(number: Decimal) -> str:
    integer_part, _, fraction = f"{number:f}".partition(".")
    fraction = fraction.rstrip("0")
    return f"{int(integer_part + fraction)}E-{len(fraction)}" if fraction else integer_part


def _find_exact_dates(values: pa.Array, dates: pa.Array) -> pa.Array | None:
    """Returns the text of each date that is not a whole number of microseconds, and null for the others."""
    if pa.types.is_timestamp(values.type) and values.type.unit == "ns":
        values = values.cast(pa.timestamp("ns"))  # in UTC
        return pc.if_else(pc.equal(pc.nanosecond(values), 0), None, values)
    if (
        not is_text(values.type)
        or (pc.max(pc.binary_length(values)).as_py() or 0) <= _MICROSECOND_DATE_LENGTH
    ):
        return None
    digits = pc.struct_field(pc.extract_regex(values, r":\d\d\.\d{6}(?P<digits>\d{1,3})"), 0)
    digits = pc.utf8_rpad(digits, 3, "0").cast(pa.string())
    digits = pc.if_else(pc.equal(digits, "000"), None, digits)
    return pc.binary_join_element_wise(dates.cast(pa.string()), digits, "")
