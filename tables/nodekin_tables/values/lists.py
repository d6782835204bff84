"""Converts PostgreSQL arrays, and vectors with decimal commas, to forms that `parse_column` accepts."""

import csv
import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.parsing import TEXT_TYPE
from nodekin_graph.schema import Kind

_SAMPLE_ROWS = 100
_DECIMAL_COMMA_VECTOR = r"\[?-?\d+(,\d+)?([; ] ?-?\d+(,\d+)?)+\]?"
_ELEMENT = r'("([^"\\]|\\.)*"|[^\s{}",]+)'
_POSTGRES_ARRAY = rf"^\{{({_ELEMENT}(,{_ELEMENT})*)?\}}$"


def normalize_vectors(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replaces decimal commas with points, if the first rows are vectors such as `0,5 1,25`."""
    sample = texts.drop_null()[:_SAMPLE_ROWS].to_pylist()
    has_commas = any("," in text for text in sample)
    if has_commas and all(re.fullmatch(_DECIMAL_COMMA_VECTOR, text.strip()) for text in sample):
        return pc.replace_substring(pc.replace_substring(texts, ",", "."), ";", " ")
    return texts


def parse_postgres_arrays(texts: pa.ChunkedArray, kind: Kind) -> pa.ChunkedArray | None:
    """Returns `texts` as lists if every value has the form `{a,"b c"}`, and otherwise None.

    If `kind` is `vector` and all elements are numbers, they are converted to integers or floats.
    """
    for rows in (texts[:_SAMPLE_ROWS], texts):  # the sample excludes most columns cheaply
        if pc.all(pc.match_substring_regex(rows, _POSTGRES_ARRAY)).as_py() is False:
            return None
    if texts.null_count == len(texts):
        return None
    chunks = ([text and _split_postgres_array(text) for text in chunk.to_pylist()] for chunk in texts.chunks)
    lists = pa.chunked_array(chunks, pa.list_(TEXT_TYPE))
    if kind == "vector":
        for number_type in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                return lists.cast(pa.list_(number_type))
    return lists


def _split_postgres_array(text: str) -> list[str | None]:
    elements = next(csv.reader([text[1:-1]], escapechar="\\"), [])
    return [None if element == "NULL" else element for element in elements]
