"""Array type aliases, numba decorators and basic array operations."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from nodekin_graph.compile_cache import enable_disk_cache

Array = NDArray[Any]
FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.int64]  # node indexes, or indexes into another array
HashArray = NDArray[np.uint64]
BoolArray = NDArray[np.bool_]


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles `function` with numba, without bounds checks, and caches the result on disk.

    The function holds the GIL: for a short loop, reacquiring a contended GIL costs more than the loop.
    """
    return _compile_function(function)


def jit_nogil[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles `function` like `jit`, but it releases the GIL and may reorder sums to vectorize them."""
    return _compile_function(function, nogil=True, fastmath={"reassoc", "contract"})


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles `function` for inlining into other compiled functions. It must neither allocate nor raise.

    numba's reference counting is disabled, which saves two atomic operations for each array argument.
    """
    return _compile_function(function, _nrt=False, forceinline=True, error_model="numpy")


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(**options)(function)
    if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
        enable_disk_cache(dispatcher)
    return cast(Function, dispatcher)


def ensure_capacity(array: Array, length: int) -> Array:
    """Returns `array` if it has at least `length` rows, else a longer copy whose new rows are zero."""
    if length <= len(array):
        return array
    resized_array = np.zeros((max(length, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    resized_array[: len(array)] = array
    return resized_array


def split_range(start: int, stop: int, chunk_size: int) -> list[tuple[int, int]]:
    """Splits range(start, stop) into consecutive (start, stop) pairs of at most `chunk_size` elements."""
    return [(offset, min(offset + chunk_size, stop)) for offset in range(start, stop, chunk_size)]
