"""Writes .npy files and maps them into memory."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from nodekin_graph.arrays import Array

MAX_HOLES = 256  # For one file. Each takes two of the 65,530 mappings that Linux allows a process.
_MAP_FIXED = 0x10
_map_memory = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
)(("mmap", ctypes.CDLL(None)))


def write_header(file: BinaryIO, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
    """Writes a .npy header. Its length does not depend on `shape[0]`, so it can be overwritten later."""
    header = {"descr": np.lib.format.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def write_chunks(path: Path, dtype: DTypeLike, shape: tuple[int, ...], chunks: Iterable[Array]) -> Array:
    """Writes `chunks` as the first rows of an array, and returns the mapped array.

    The remaining rows are zeros in a hole of the file, which takes no disk space. The data is not written
    through the mapping, because a full disk would then raise SIGBUS.
    """
    with path.open("wb") as file:
        write_header(file, dtype, shape)
        file_size = file.tell() + int(np.prod(shape)) * np.dtype(dtype).itemsize
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, dtype).data)
        file.truncate(file_size)
    return map_array(path)


def map_array(path: Path) -> Array:
    """Maps a .npy file copy-on-write: changes stay in this process, and the file is never modified.

    On a tmpfs, any access to a hole allocates space, and raises SIGBUS if none is left. Anonymous
    memory is therefore mapped over the holes.
    """
    array = np.load(path, mmap_mode="c")
    holes = list(_find_holes(path))
    if len(holes) > MAX_HOLES:
        return np.asarray(np.load(path))
    mapping_start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    file_address = array.ctypes.data - array.offset
    file_end = array.offset + array.nbytes
    for start, stop in holes:
        start, stop = max(start, mapping_start), min(stop, file_end)
        if start < stop:
            _map_zeros(file_address + start, stop - start)
    return np.asarray(array)


def _find_holes(path: Path) -> Iterator[tuple[int, int]]:
    """Yields the byte ranges of a file's holes, aligned inward to pages except at the end of the file."""
    with path.open("rb", buffering=0) as file:
        file_size = file.seek(0, os.SEEK_END)
        stop = 0
        while stop < file_size and (start := file.seek(stop, os.SEEK_HOLE)) < file_size:
            try:
                stop = file.seek(start, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                stop = file_size
            aligned_start = start + -start % mmap.PAGESIZE
            aligned_stop = stop if stop == file_size else stop - stop % mmap.PAGESIZE
            yield aligned_start, aligned_stop


def _map_zeros(address: int, byte_count: int) -> None:
    """Replaces part of a mapping with zeros. Python's `mmap` cannot map at a fixed address."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if _map_memory(address, byte_count, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
        raise MemoryError(f"cannot map {byte_count} bytes of anonymous memory")


def preload_pages(array: Array) -> None:
    """Reads every page of `array`, so that no request waits for a page fault."""
    array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()
