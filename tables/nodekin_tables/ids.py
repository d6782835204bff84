"""Validates a column of ids, and maps each id to a node index."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import Array, IndexArray, jit, split_range
from nodekin_graph.ids import MAX_ID_BYTES, IdTable, pack_id_column
from nodekin_graph.parsing import is_text, parse_strings, reject_nulls, reject_values
from nodekin_tables.table_file import TableFile

INSERT_BATCH_SIZE = 1 << 17  # bounds the memory, since IdTable reserves capacity as if every id were new
DENSE_LOOKUP_FACTOR = 4  # integer ids below this multiple of the row count are looked up in an array
_ASCII_ZERO = ord("0")


def parse_ids(values: pa.Array, missing_hint: str = "") -> pa.Array:
    """Converts `values` to id strings, or raises CellError. The error for a null ends with `missing_hint`."""
    if pa.types.is_floating(values.type):
        max_id = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
        reject_values(
            values,
            pc.greater(pc.abs(values), max_id),
            f"is a float too large to be an exact id (limit {max_id:.0f}); save ids as integers or text",
        )
    ids = parse_strings(values, pa.string())
    reject_nulls(ids, f"the id is empty; fill it in, or remove the row{missing_hint}")
    is_too_long = pc.greater(pc.binary_length(ids), MAX_ID_BYTES)
    reject_values(ids, is_too_long, f"is longer than the limit of {MAX_ID_BYTES} bytes for an id")
    # A search of the data buffer is much faster than the kernels below, which rarely need to run.
    id_bytes = (ids.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    if b"\0" in id_bytes:
        reject_values(ids, pc.match_substring(ids, "\0"), "contains a NUL character, which an id may not")
    if b"e+" in id_bytes:
        reject_values(
            ids,
            pc.match_substring_regex(ids, r"^-?\d\.\d+e\+\d\d$"),
            "is an id written as a float; save ids as integers (numpy: fmt='%d'; pandas: Int64)",
        )
    if b"E+" in id_bytes:
        is_rounded = pc.match_substring_regex(ids, r"^\d\.\d+E\+\d\d$")
        reject_values(ids, is_rounded, "is an id that a spreadsheet has rounded; save the column as text")
    return ids


def add_ids(ids: IdTable, type_index: int, file: TableFile, name: str, missing_hint: str = "") -> IndexArray:
    """Adds the new ids in the column `name` to `ids`, and returns the node index of each row."""
    nodes = np.empty(file.table.num_rows, np.int64)
    lookup = np.zeros(DENSE_LOOKUP_FACTOR * len(nodes), np.int32)  # by integer id: node index + 1, or 0
    first_row = 0
    for chunk in file.read_column(name).chunks:
        output = nodes[first_row : first_row + len(chunk)]
        # Most large edge tables have small integer ids, which `lookup` maps ten times faster than `ids` does.
        if _read_small_integers(chunk, output, len(lookup)):
            new_rows = _mark_new_values(output, lookup)
            lookup[output[new_rows]] = (
                _insert_ids(ids, type_index, chunk.take(new_rows).cast(pa.string())) + 1
            )
            np.subtract(lookup[output], 1, out=output)
        else:
            with file.locate_errors(name, first_row):
                output[:] = _insert_ids(ids, type_index, parse_ids(chunk, missing_hint))
        first_row += len(chunk)
    return nodes


def _insert_ids(ids: IdTable, type_index: int, texts: pa.Array) -> IndexArray:
    batches = (
        ids.add_ids(pack_id_column(texts[start:stop]), np.full(stop - start, type_index, np.uint8))
        for start, stop in split_range(0, len(texts), INSERT_BATCH_SIZE)
    )
    return np.concatenate([np.empty(0, np.int64), *batches])


def _read_small_integers(values: pa.Array, output: IndexArray, limit: int) -> bool:
    """Returns whether all `values` are canonical integers in [0, limit). If so, `output` now holds them."""
    if values.null_count or not len(values):
        return False
    if pa.types.is_integer(values.type):
        output[:] = values.to_numpy()
        return bool(0 <= output.min() <= output.max() < limit)
    if not is_text(values.type):
        return False
    texts = values.cast(pa.string())
    offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset :][: len(texts) + 1]
    return _parse_canonical_integers(offsets, np.frombuffer(texts.buffers()[2], np.uint8), output, limit)


@jit
def _parse_canonical_integers(offsets: Array, text_bytes: Array, output: IndexArray, limit: int) -> bool:
    """Returns False at the first string that has a non-digit or a leading zero, or is not below `limit`."""
    for row in range(len(output)):
        start, stop = offsets[row], offsets[row + 1]
        if not 0 < stop - start < 11 or (text_bytes[start] == _ASCII_ZERO and stop - start > 1):
            return False
        value = 0
        for position in range(start, stop):
            if not _ASCII_ZERO <= text_bytes[position] <= _ASCII_ZERO + 9:
                return False
            value = 10 * value + text_bytes[position] - _ASCII_ZERO
        if value >= limit:
            return False
        output[row] = value
    return True


@jit
def _mark_new_values(values: IndexArray, lookup: Array) -> IndexArray:
    """Returns the first row of each value whose entry in `lookup` is 0, and sets that entry to -1."""
    rows = np.empty(len(values), np.int64)
    new_value_count = 0
    for row, value in enumerate(values):
        if not lookup[value]:
            lookup[value] = -1
            rows[new_value_count] = row
            new_value_count += 1
    return rows[:new_value_count]
