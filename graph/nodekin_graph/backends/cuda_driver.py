"""Queries the NVIDIA driver directly, which is fast and loads no other CUDA library."""

import ctypes
from typing import NamedTuple

from nodekin_graph.errors import StateError


class Gpu(NamedTuple):
    """A GPU, as its driver describes it."""

    name: str
    cuda: int  # the newest major CUDA version that the driver supports


def find_first_gpu() -> Gpu:
    """Returns the first GPU that $CUDA_VISIBLE_DEVICES allows. Raises StateError if there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise StateError(
            "no NVIDIA driver was found (libcuda.so.1); install one, or start the container with --gpus all"
        ) from None
    device, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        raise StateError(
            f"the NVIDIA driver found no usable GPU (CUDA error {status}); "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceGetName(name, len(name), device)
    return Gpu(name.value.decode(errors="replace"), version.value // 1000)
