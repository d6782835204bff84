"""The torch runtime, which runs the modules that were exported to ONNX on a CPU or a GPU."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nodekin_graph.arrays import Array, FloatArray, IndexArray, split_range
from nodekin_graph.backends.accelerator import (
    Accelerator,
    DeviceTable,
    DeviceVectors,
    Runtime,
    StagingBuffers,
)
from nodekin_graph.backends.base import Backend
from nodekin_graph.backends.cuda_driver import find_first_gpu
from nodekin_graph.backends.offload import OffloadingBackend
from nodekin_graph.blocks import Block
from nodekin_graph.errors import StateError
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import Manifest
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.network import Network

UPLOAD_CHUNK_VALUES = 1 << 24
MAX_SCORES_PER_SEARCH = 1 << 28  # bounds the [queries, vectors] matrix

_capture_lock = threading.Lock()  # serializes the capture of CUDA graphs


class TorchRuntime(Runtime):
    """Runs a model with torch. With the `device` "cpu", the GPU code path runs without a GPU, for tests."""

    name = "torch"

    def __init__(self, device: str = "cuda") -> None:
        self._device = torch.device(device)

    def get_gpu_name(self) -> str:
        name = find_first_gpu().name
        if not torch.version.cuda:
            raise StateError(f"torch {torch.__version__} was built for CPUs only; install a build with CUDA")
        if not torch.cuda.is_available():
            raise StateError(
                f"torch was built for CUDA {torch.version.cuda}, which this driver does not support; "
                "update the driver, or install a build of torch for this driver"
            )
        torch.backends.cudnn.allow_tf32 = False  # it would change an LSTM's outputs by about 1e-3
        return name

    def open_cpu_backend(self, model: Model) -> Backend:
        torch.set_num_threads(1)  # the callers provide the parallelism
        return TorchBackend(Network.load(model))

    def open_accelerator(self, model: Model, half: bool) -> Accelerator:
        return TorchAccelerator(Network.load(model).to(self._device), self._device)

    def create_vector_index(self, width: int) -> DeviceVectors:
        return TorchVectors(width, self._device)


def select_training_device(name: str) -> tuple[torch.device, str]:
    """Returns the device for "auto", "cpu" or "cuda", and the GPU's name or the reason for using the CPU."""
    if name == "cpu":
        return torch.device("cpu"), "as requested"
    try:
        return torch.device("cuda"), TorchRuntime().get_gpu_name()
    except StateError as error:
        if name == "cuda":
            raise StateError(f"--device cuda cannot be used: {error}") from None
        return torch.device("cpu"), str(error)


def create_training_backend(
    network: Network, manifest: Manifest, layout_width: int, device: torch.device
) -> Backend:
    """Returns a back end that shares the parameters of `network`, which is being trained on `device`.

    `layout_width` is the width of an input row without its structural encodings.
    """
    if device.type == "cpu":
        return TorchBackend(network)
    accelerator = TorchAccelerator(network, device)
    input_width = layout_width + manifest.structure.width
    return OffloadingBackend(accelerator, accelerator, input_width, manifest.channels)


class TorchAccelerator(TorchBackend, Accelerator):
    """Runs the stages on `device`, where `network` must already be."""

    def __init__(self, network: Network, device: torch.device) -> None:
        super().__init__(network)
        self._device = device
        self._is_cuda = device.type == "cuda"

    def allocate_table(self, shape: tuple[int, int]) -> DeviceTable:
        return torch.empty(shape, device=self._device)

    def upload_table(self, table: FloatArray, half: bool) -> DeviceTable:
        dtype = torch.float16 if half else torch.float32
        device_table = torch.empty(table.shape, dtype=dtype, device=self._device)
        for start, stop in split_range(0, len(table), max(1, UPLOAD_CHUNK_VALUES // table.shape[1])):
            device_table[start:stop] = self._to_tensor(table[start:stop])
        return device_table

    def write_rows(self, table: DeviceTable, nodes: IndexArray, rows: FloatArray | DeviceTable) -> None:
        table.index_copy_(0, self._to_tensor(nodes), self._to_table_tensor(rows).to(table.dtype))

    def create_staging_buffers(
        self, tables: Sequence[DeviceTable], x: FloatArray, block: Block
    ) -> StagingBuffers:
        return _TorchStagingBuffers(self._network, tables, x, block)

    def is_out_of_memory(self, error: Exception) -> bool:
        # The CUDA runtime, cuBLAS and cuDNN report a failed allocation only in a RuntimeError's message.
        return (
            isinstance(error, torch.OutOfMemoryError)
            or "out of memory" in str(error)
            or "ALLOC_FAILED" in str(error)
        )

    def _to_tensor(self, array: Array) -> Tensor:
        """Uploads through pinned memory, so that threads copy in parallel and transfers run at full speed."""
        source = torch.from_numpy(array)
        pinned_tensor = torch.empty(source.shape, dtype=source.dtype, pin_memory=self._is_cuda)
        np.copyto(pinned_tensor.numpy(), array)
        return pinned_tensor.to(self._device, non_blocking=True)

    def _to_table_tensor(self, table: DeviceTable) -> Tensor:
        return table if isinstance(table, Tensor) else self._to_tensor(table)

    def _from_tensor(self, tensor: Tensor) -> Any:
        if not self.returns_host_arrays:
            return tensor
        return torch.empty(tensor.shape, pin_memory=self._is_cuda).copy_(tensor).numpy()


class _TorchStagingBuffers(StagingBuffers):
    """On a GPU, it captures the copies and kernels in one CUDA graph, which avoids their launch overhead."""

    @torch.no_grad()
    def __init__(self, network: Network, tables: Sequence[Tensor], x: FloatArray, block: Block) -> None:
        self._network = network
        self._tables = tables
        is_cuda = tables[0].is_cuda
        self._inputs = [torch.tensor(array) for array in (x, *block)]
        if is_cuda:
            self._inputs = [tensor.pin_memory() for tensor in self._inputs]
        self.x = self._inputs[0].numpy()
        self.block = Block(*(tensor.numpy() for tensor in self._inputs[1:]))
        self._output = torch.empty(self._compute_embeddings().shape, pin_memory=is_cuda)
        self._cuda_graph = torch.cuda.CUDAGraph() if is_cuda else None
        if self._cuda_graph:
            with _capture_lock, torch.cuda.graph(self._cuda_graph, capture_error_mode="thread_local"):
                self._output.copy_(self._compute_embeddings(), non_blocking=True)

    def run_inference(self) -> FloatArray:
        if self._cuda_graph:
            self._cuda_graph.replay()
            torch.cuda.current_stream().synchronize()
            return self._output.numpy()
        return self._output.copy_(self._compute_embeddings()).numpy()

    @torch.no_grad()
    def _compute_embeddings(self) -> Tensor:
        x, neighbors, weights, degrees = (
            tensor.to(self._tables[0].device, non_blocking=True) for tensor in self._inputs
        )
        return self._network.embed_unseen(x, neighbors, weights, degrees, self._tables)


class TorchVectors(DeviceVectors):
    """Searches with a matrix product and `topk`."""

    max_hits = 1 << 16
    can_overwrite = True

    def __init__(self, width: int, device: torch.device) -> None:
        self._vectors = torch.empty((0, width), device=device)
        self._count = 0

    def write_vectors(self, indexes: IndexArray, vectors: FloatArray) -> None:
        vector_count = max(self._count, int(indexes.max()) + 1)
        if vector_count > len(self._vectors):
            old_vectors = self._vectors
            self._vectors = old_vectors.new_empty((vector_count + vector_count // 4, old_vectors.shape[1]))
            self._vectors[: self._count] = old_vectors[: self._count]
        device = self._vectors.device
        self._vectors[torch.from_numpy(indexes).to(device)] = torch.from_numpy(vectors).to(device)
        self._count = vector_count

    def search_top_k(self, queries: FloatArray, count: int) -> IndexArray:
        vectors = self._vectors[: self._count]
        chunk_size = max(1, MAX_SCORES_PER_SEARCH // self._count)
        query_chunks = torch.split(torch.from_numpy(queries).to(vectors.device), chunk_size)
        indexes = [(chunk @ vectors.T).topk(count, sorted=False).indices for chunk in query_chunks]
        return torch.cat(indexes).cpu().numpy()
