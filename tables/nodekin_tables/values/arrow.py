"""Converts specialized Arrow types to basic ones, and searches the buffers of string columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.parsing import TEXT_TYPE, is_text


def to_basic_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decodes dictionaries, string views and extension types, and replaces NaN with null."""
    data_type = values.type
    if isinstance(data_type, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in values.chunks], data_type.storage_type)
        return to_basic_type(storage)
    if pa.types.is_dictionary(data_type):  # decoded text may exceed 2 GiB
        value_type = TEXT_TYPE if is_text(data_type.value_type) else data_type.value_type
        return to_basic_type(values.cast(pa.dictionary(data_type.index_type, value_type)).cast(value_type))
    if pa.types.is_floating(data_type):
        return pc.if_else(pc.is_nan(values), None, values)
    return values.cast(TEXT_TYPE) if pa.types.is_string_view(data_type) else values


def format_uuids(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts a UUID column to canonical strings."""
    chunks = []
    for chunk in values.chunks:
        digits = bytes(chunk.storage.buffers()[1])[16 * chunk.offset :][: 16 * len(chunk)].hex().encode()
        characters = np.insert(np.frombuffer(digits, "S1").reshape(-1, 32), [8, 12, 16, 20], b"-", axis=1)
        texts = pa.array(np.ascontiguousarray(characters).view("S36")[:, 0], mask=np.asarray(chunk.is_null()))
        chunks.append(texts.cast(pa.string()))
    return pa.chunked_array(chunks, pa.string())


def may_contain_substring(values: pa.ChunkedArray, substring: bytes) -> bool:
    """Returns False if `values` is not text, or if none of its strings contains `substring`.

    It searches the data buffers, which takes a fraction of the time of an Arrow kernel. A buffer may also
    hold bytes outside the array, so True is not conclusive.
    """
    return is_text(values.type) and any(
        substring in bytes(chunk.buffers()[2] or b"") for chunk in values.chunks
    )
