"""Converts localized numbers, such as `1.234,5`, to the notation that `parse_numbers` accepts.

The decimal mark is inferred from the whole column. If it is ambiguous, an error names the option.
"""

import re
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.parsing import reject_values
from nodekin_graph.read_options import format_option

# How likely the rest of a file makes it that a comma is a decimal mark.
DecimalCommaLikelihood = Literal["unlikely", "possible", "likely"]

_GROUP_SEPARATORS = " \u00a0\u202f'\u2019"  # separators of thousands, other than the point and the comma
_MINUS_SIGN = "\u2212"


def normalize_numbers(
    texts: pa.ChunkedArray, path: str, decimal_mark: str | None, comma_likelihood: DecimalCommaLikelihood
) -> pa.ChunkedArray:
    """Returns `texts` with decimal points, and without thousands separators. Other values are unchanged.

    `decimal_mark` is inferred if it is None. `path` is used only in errors.
    """
    if decimal_mark != "," and comma_likelihood != "likely":
        is_localized = _match_pattern(texts, f"[,{_MINUS_SIGN}{_GROUP_SEPARATORS}]")
        if not pc.any(is_localized).as_py():
            return texts
    texts = pc.replace_substring(pc.utf8_trim_whitespace(texts), _MINUS_SIGN, "-")
    fits_point = _match_pattern(texts, _build_number_pattern(".", ","))
    fits_comma = _match_pattern(texts, _build_number_pattern(",", "."))
    decimal_mark = decimal_mark or _infer_decimal_mark(fits_point, fits_comma, comma_likelihood)
    if not decimal_mark:
        has_mark = _match_pattern(texts, "[.,]" if comma_likelihood == "likely" else ",")
        reject_values(
            texts,
            pc.and_(pc.or_(fits_point, fits_comma), has_mark),
            f"has an ambiguous decimal mark; set it with {format_option(path, 'decimal', ',')} or "
            f"{format_option(path, 'decimal', '.')}",
        )
    is_number, group_mark = (fits_comma, ".") if decimal_mark == "," else (fits_point, ",")
    ungrouped_texts = pc.replace_substring_regex(texts, f"[{group_mark}{_GROUP_SEPARATORS}]", "")
    return pc.if_else(is_number, pc.replace_substring(ungrouped_texts, ",", "."), texts)


def _infer_decimal_mark(
    fits_point: pa.ChunkedArray, fits_comma: pa.ChunkedArray, comma_likelihood: DecimalCommaLikelihood
) -> str | None:
    """Returns the mark that some value requires, or None if neither or both are required."""
    requires_point = pc.any(pc.and_not(fits_point, fits_comma)).as_py()
    requires_comma = pc.any(pc.and_not(fits_comma, fits_point)).as_py()
    if requires_point and not requires_comma:
        return "."
    # In a comma-separated file, "3,5" may also be a list of two numbers.
    if requires_comma and not requires_point and comma_likelihood != "unlikely":
        return ","
    return None


def _match_pattern(texts: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(texts, pattern).fill_null(False)


def _build_number_pattern(decimal_mark: str, group_mark: str) -> str:
    integer_part = rf"(\d*|[1-9]\d{{0,2}}([{group_mark}{_GROUP_SEPARATORS}]\d{{3}})+)"
    return rf"^[+-]?{integer_part}({re.escape(decimal_mark)}\d+)?([eE][+-]?\d+)?$"
