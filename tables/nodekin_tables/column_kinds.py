"""Infers the kind of a column from its values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.parsing import (
    TEXT_TYPE,
    is_list,
    is_number,
    is_text,
    nullify_missing_words,
    parse_strings,
    split_vectors,
)
from nodekin_graph.schema import Column, Kind
from nodekin_tables.values.dates import MONTH_PREFIX, WEEKDAY_PREFIX

SAMPLE_ROWS = 20_000
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?"
# These patterns match more than the parsers accept, so that a value such as $12 or 31/31/2024 causes an error
# and does not silently make its column a category.
_GROUPED_NUMBER = "[+-]?\\d{1,3}(([\u00a0\u202f'\u2019]\\d{3})+([.,]\\d+)?|( \\d{3})+,\\d+)|\u2212[\\d.,]+"
_MONTH = rf"{MONTH_PREFIX}[a-z]*\.?"
_ORDINAL = r"\d\d?(st|nd|rd|th)?"
_WEEKDAY = rf"(?:{WEEKDAY_PREFIX}[a-z]*,? )?"
_DATE_WITH_MONTH_NAME = rf"({_ORDINAL}\.?[ /-]{_MONTH}|{_MONTH} {_ORDINAL}),?[ /-]\d{{2,4}}"
_NUMERIC_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
_NUMBER_WITH_UNIT = r"^([$€£¥] ?[\d.,]+|-?[\d.,]+( ?[$€£¥%]| [a-z]{1,3}))$"
_KIND_PATTERNS: dict[Kind, str] = {
    "date": rf"^{_WEEKDAY}({_NUMERIC_DATE}|{_DATE_WITH_MONTH_NAME})((T|,? )\d.*)?$",
    "number": rf"^({_NUMBER}|[+-]?\d[\d.]*(,\d+)+(\.\d+)?|{_GROUPED_NUMBER}|true|false|nan|[+-]?inf)$",
    "vector": rf"^(\[\s*{_NUMBER}([\s,]+({_NUMBER}|nan))*\s*\]|{_NUMBER}([\s,]+({_NUMBER}|nan)){{2,}})$",
}


def infer_column(name: str, values: pa.ChunkedArray, kind: Kind | None, is_feature: bool) -> Column:
    """Returns the Column for `values`. Its vector width, and its `kind` if None, come from a sample."""
    valid_values = values.drop_null() if values.null_count else values
    sample = valid_values[:SAMPLE_ROWS]
    if len(valid_values) > SAMPLE_ROWS and is_text(valid_values.type):
        rows = np.linspace(0, len(valid_values) - 1, SAMPLE_ROWS).astype(np.int64)
        sample = valid_values.cast(TEXT_TYPE).take(rows)
    if is_text(sample.type):
        sample = sample.cast(TEXT_TYPE)
    sample = sample.combine_chunks()
    kind = kind or _infer_kind(sample)
    width = 0
    if kind == "vector":
        lengths = pc.list_value_length(split_vectors(sample)).drop_null() if len(sample) else []
        width = max(pc.mode(lengths)[0]["mode"].as_py(), 1) if len(lengths) else 1
    return Column(name, kind, width, is_feature)


def _infer_kind(sample: pa.Array) -> Kind:
    if is_list(sample.type):
        if not is_number(sample.type.value_type):
            return "tags"
        is_ragged = len(pc.list_value_length(sample).unique()) > 1
        return "tags" if is_ragged and pa.types.is_integer(sample.type.value_type) else "vector"
    if is_number(sample.type):
        # Integers from 1e15 are usually 64-bit ids, whose magnitude has no meaning.
        if (
            pa.types.is_integer(sample.type)
            and np.abs(sample.to_numpy().astype(float)).max(initial=0) >= 1e15
        ):
            return "category"
        return "number"
    if pa.types.is_timestamp(sample.type) or pa.types.is_date(sample.type):
        return "date"
    texts = nullify_missing_words(parse_strings(sample)).drop_null() if len(sample) else sample
    return _infer_text_kind(texts) if len(texts) else "category"


def _infer_text_kind(texts: pa.Array) -> Kind:
    def compute_match_fraction(pattern: str) -> float:
        return float(pc.mean(pc.match_substring_regex(texts, pattern, ignore_case=True)).as_py())

    for kind, pattern in _KIND_PATTERNS.items():
        # A minority of values that do not match are typos, which the parser reports.
        if compute_match_fraction(pattern) >= 0.75:
            # Postal codes have leading zeros, and 64-bit ids have 16 digits or more.
            is_code = kind == "number" and compute_match_fraction(r"^(0\d+|-?\d{16,})$") > 0
            return "category" if is_code else kind
    if compute_match_fraction(r"""(?s)\||^\[['"].*\]$""") >= 0.1:
        return "tags"
    is_mostly_distinct = len(texts.unique()) > 0.3 * len(texts)
    if is_mostly_distinct and compute_match_fraction(_NUMBER_WITH_UNIT) >= 0.75:
        return "number"
    return "text" if is_mostly_distinct and compute_match_fraction(r"\s|\p{Han}") >= 0.3 else "category"
