"""The interfaces that a library implements to run models and vector searches on its device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.backends.base import Backend
from nodekin_graph.blocks import Block
from nodekin_graph.model.directory import Model

DeviceTable = Any  # a table in device memory, of a type that each accelerator chooses


class StagingBuffers(ABC):
    """Runs `embed_unseen` at one fixed shape, on preallocated buffers. Fill `x` and `block`, then `run`."""

    x: FloatArray
    block: Block

    @abstractmethod
    def run_inference(self) -> FloatArray:
        """Returns the embeddings for the current buffer contents. The next run overwrites the result."""


class Accelerator(Backend):
    """A back end on a device. Its stages accept device tables, or small host tables."""

    returns_host_arrays = True  # if False, the stages return device tables, which only `write_rows` accepts

    @abstractmethod
    def allocate_table(self, shape: tuple[int, int]) -> DeviceTable:
        """Returns an uninitialized float32 table in device memory."""

    @abstractmethod
    def upload_table(self, table: FloatArray, half: bool) -> DeviceTable:
        """Copies `table` to the device, as float16 if `half`. Only staging buffers accept float16 tables."""

    @abstractmethod
    def write_rows(self, table: DeviceTable, nodes: IndexArray, rows: FloatArray | DeviceTable) -> None:
        """Sets `table[nodes]` to `rows` in place. `nodes` must be distinct."""

    @abstractmethod
    def create_staging_buffers(
        self, tables: Sequence[DeviceTable], x: FloatArray, block: Block
    ) -> StagingBuffers:
        """Returns buffers with the shapes of `x` and `block`, which gather neighbors from `tables`."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Returns whether `error` reports a failed allocation of device memory."""


class DeviceVectors(ABC):
    """Vectors on a device, with consecutive indexes from 0, that are searched exactly by dot product."""

    max_hits: int  # the largest `count` that `search_top_k` accepts
    can_overwrite: bool  # whether `put` accepts indexes that already have a vector

    @abstractmethod
    def write_vectors(self, indexes: IndexArray, vectors: FloatArray, /) -> None:
        """Stores `vectors` at `indexes`. New indexes must directly follow the existing ones."""

    @abstractmethod
    def search_top_k(self, queries: FloatArray, count: int) -> IndexArray:
        """Returns the [len(queries), count] indexes of the vectors with the highest scores."""


class Runtime(ABC):
    """A library that runs models."""

    name: str

    @abstractmethod
    def get_gpu_name(self) -> str:
        """Returns the GPU's name. Raises StateError, with the cause and remedy, if no GPU is usable."""

    @abstractmethod
    def open_cpu_backend(self, model: Model) -> Backend:
        """Loads `model` on the CPU."""

    @abstractmethod
    def open_accelerator(self, model: Model, half: bool) -> Accelerator:
        """Loads `model` on the device. If `half`, its staging buffers use float16 tables."""

    def create_vector_index(self, width: int) -> DeviceVectors | None:
        """Returns an empty index on the device, or None if FAISS should do the search."""
        return None
