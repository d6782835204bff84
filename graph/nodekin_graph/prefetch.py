"""Cache prefetching for compiled loops, so that their cache misses overlap."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nodekin_graph.arrays import Array, jit

CACHE_LINE_BYTES = 64


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch_address(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        # The constants select a read, the highest locality, and the data cache.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), int32(0), int32(3), int32(1)])

    return types.void(types.intp), generate_code


@jit
def prefetch_row(array: Array, row: int, item_count: int) -> None:
    """Prefetches `item_count` items, starting at `array[row]`. They may lie past the end of `array`."""
    address = np.intp(array.ctypes.data) + array.strides[0] * row
    byte_count = item_count * array.itemsize
    for offset in range(0, byte_count, CACHE_LINE_BYTES):
        _prefetch_address(address + offset)
    _prefetch_address(address + byte_count - 1)  # a row need not be aligned to a cache line
