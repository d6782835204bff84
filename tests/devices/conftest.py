"""Each test runs on the CPU with both libraries, and on a GPU with each library that can use one."""

import threading
from types import SimpleNamespace

import faiss
import numpy as np
import pytest

from nodekin_graph.backends import self_test
from nodekin_graph.backends.onnx.cuda import OnnxAccelerator, OnnxRuntime
from nodekin_graph.device import Device
from nodekin_graph.errors import StateError
from nodekin_models.backends.cuda import TorchRuntime
from nodekin_server.index import gpu_flat


class OnnxOnCpu(OnnxRuntime):
    """Runs ONNX Runtime's GPU code path on the CPU."""

    def get_gpu_name(self):
        return "the CPU"

    def open_accelerator(self, model, half):
        return OnnxAccelerator(model, "cpu", half)


class TorchOnCpu(TorchRuntime):
    """Runs torch's GPU code path on the CPU."""

    def __init__(self):
        super().__init__("cpu")

    def get_gpu_name(self):
        return "the CPU"


class FakeGpuFlatIndex:
    """A flat index with the limits that FAISS documents for a GPU: one thread, k to 2,048, and no removal."""

    def __init__(self, resources, width):
        self._index = faiss.IndexFlatIP(width)
        self._thread = resources.thread

    def add(self, vectors):
        assert threading.current_thread() is self._thread
        self._index.add(vectors)

    def search(self, queries, k):
        assert threading.current_thread() is self._thread
        if k > 2048:
            raise RuntimeError("GPU index only supports min/max-K selection up to 2048")
        return self._index.search(queries, k)


def install_fake_gpu_faiss(monkeypatch):
    def create_resources():
        return SimpleNamespace(thread=threading.current_thread(), setTempMemory=np.int64)

    fake_faiss = SimpleNamespace(
        StandardGpuResources=create_resources, GpuIndexFlatIP=FakeGpuFlatIndex, get_num_gpus=lambda: 1
    )
    monkeypatch.setattr(gpu_flat, "faiss", fake_faiss)
    monkeypatch.setattr(gpu_flat, "_owner", gpu_flat.cache(gpu_flat._owner.__wrapped__))


def skip_without_gpu(runtime):
    """Returns `runtime`, or skips the test if it cannot use a GPU."""
    try:
        runtime.get_gpu_name()
    except StateError as error:
        pytest.skip(str(error))
    return runtime


@pytest.fixture(
    params=[
        OnnxOnCpu,
        TorchOnCpu,
        *(pytest.param(runtime, marks=pytest.mark.gpu) for runtime in (OnnxRuntime, TorchRuntime)),
    ]
)
def device(request, monkeypatch):
    """A "cuda" device whose crossover sizes are 0, so that even the smallest block runs on it."""
    monkeypatch.setattr(self_test, "_find_crossover", lambda *_: 0)
    if request.param is OnnxOnCpu:
        install_fake_gpu_faiss(monkeypatch)
    return Device("cuda", skip_without_gpu(request.param()))
