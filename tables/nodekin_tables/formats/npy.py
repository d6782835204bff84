"""Reads numpy's .npy files."""

import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError
from nodekin_graph.parsing import to_vector_array
from nodekin_tables.column_names import VECTOR_COLUMN


def read_npy(path: str, is_edge_table: bool) -> pa.Table:
    """Reads edges of shape [2, edges] or [edges, 2], vectors of shape [nodes, width], or a 1-D array."""
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} cannot be read: {str(error)[:100]} Save an array of numbers, or of strings with "
            ".astype(str)"
        ) from None
    if is_edge_table:
        if array.ndim != 2 or array.shape.count(2) != 1:
            raise _make_shape_error(path, array, "ids with shape [2, edges] or [edges, 2], but not [2, 2]")
        sources, targets = array if len(array) == 2 else array.T
        return pa.table({"source": pa.array(sources), "target": pa.array(targets)})
    if array.ndim == 1:
        return pa.table({VECTOR_COLUMN: pa.array(array)})
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not array.shape[1]:
        raise _make_shape_error(path, array, "numbers with shape [nodes, width]")
    with np.errstate(over="ignore"):  # an overflow gives infinity, which the parser rejects with its row
        return pa.table({VECTOR_COLUMN: to_vector_array(array.astype(np.float32))})


def _make_shape_error(path: str, array: Array, expected_description: str) -> InputError:
    return InputError(
        f"{path}: expected {expected_description}; got {array.dtype} with shape {list(array.shape)}"
    )
