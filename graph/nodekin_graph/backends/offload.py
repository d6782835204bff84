"""Runs large blocks on a device and small ones on the CPU, and keeps the device's table copies current."""

import copy
import logging
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.backends.accelerator import Accelerator, DeviceTable
from nodekin_graph.backends.base import Backend
from nodekin_graph.backends.gpu_batcher import GpuBatcher
from nodekin_graph.blocks import Block
from nodekin_graph.errors import ExhaustedError

MAX_FLOAT16 = 65504.0
HEADROOM_VALUES = 1 << 29  # float32 values that must fit in device memory in addition to a device-only table

logger = logging.getLogger("nodekin")


class OffloadingBackend(Backend):
    """Selects the accelerator or the CPU for each block.

    The host tables are the primary copies. If a table has no device copy, the rows that a block needs are
    gathered on the host and uploaded with it.
    """

    block_entries = 1 << 19
    block_padding = 1 << 16
    chunk_nodes = 1 << 15

    def __init__(
        self,
        accelerator: Accelerator,
        cpu_backend: Backend,
        input_width: int,
        channel_count: int,
        half: bool = False,
    ) -> None:
        # The crossover sizes, which the self-test sets. The CPU is faster for a block with fewer entries.
        self.min_batched_entries = 0  # compared with a run through a GpuBatcher
        self.min_direct_entries = 0  # compared with a direct call of the accelerator
        self._accelerator = accelerator
        self._device_output_accelerator = copy.copy(accelerator)
        self._device_output_accelerator.returns_host_arrays = False
        self._cpu_backend = cpu_backend
        self._input_width = input_width
        self._channel_count = channel_count
        self._half = half
        # A table's key is the id() of its host array.
        self._device_tables: dict[int, DeviceTable] = {}
        self._device_only_keys: set[int] = set()
        self._float16_keys: set[int] = set()
        self._batchers: dict[tuple[int, ...], GpuBatcher] = {}

    def compute_first_rows(self, x: FloatArray, degrees: FloatArray) -> FloatArray:
        return self._run_with_cpu_fallback(
            len(x),
            lambda: self._accelerator.compute_first_rows(x, degrees),
            lambda: self._cpu_backend.compute_first_rows(x, degrees),
        )

    def compute_next_rows(self, layer: int, table: FloatArray, nodes: IndexArray, block: Block) -> FloatArray:
        if id(table) in self._device_only_keys:
            return self._accelerator.compute_next_rows(layer, self._device_tables[id(table)], nodes, block)

        def run_on_device() -> FloatArray:
            if device_tables := self._get_float32_copies([table]):
                return self._accelerator.compute_next_rows(layer, device_tables[0], nodes, block)
            rows, indexes = np.unique(np.append(nodes, block.neighbors), return_inverse=True)
            local_block = block._replace(neighbors=indexes[len(nodes) :].reshape(block.neighbors.shape))
            return self._accelerator.compute_next_rows(layer, table[rows], indexes[: len(nodes)], local_block)

        return self._run_with_cpu_fallback(
            block.neighbors.size,
            run_on_device,
            lambda: self._cpu_backend.compute_next_rows(layer, table, nodes, block),
        )

    def embed_unseen(self, x: FloatArray, tables: Sequence[FloatArray], block: Block) -> FloatArray:
        batcher = self._batchers.get(tuple(map(id, tables)))
        entry_count = block.neighbors.size
        if batcher and entry_count >= self.min_batched_entries and batcher.find_shape(*block.neighbors.shape):
            try:
                return batcher.embed_unseen(x, block)
            except Exception as error:  # if the batch was too large, each request is retried separately
                self._raise_unless_out_of_memory(error)
        elif entry_count < self.min_direct_entries:
            return self._cpu_backend.embed_unseen(x, tables, block)
        try:
            if device_tables := self._get_float32_copies(tables):
                return self._accelerator.embed_unseen(x, device_tables, block)
            rows, indexes = np.unique(block.neighbors, return_inverse=True)
            return self._accelerator.embed_unseen(
                x, [table[rows] for table in tables], block._replace(neighbors=indexes)
            )
        except Exception as error:
            self._raise_unless_out_of_memory(error)
        raise ExhaustedError(
            f"the GPU has too little free memory for a block of {len(x)} nodes and {entry_count} neighbor "
            "entries; retry, or send fewer nodes"
        )

    def compute_neighbor_weights(
        self, layer: int, table: FloatArray, nodes: IndexArray, block: Block
    ) -> FloatArray:
        return self._cpu_backend.compute_neighbor_weights(layer, table, nodes, block)

    def predict_labels(self, embeddings: FloatArray) -> FloatArray:
        return self._cpu_backend.predict_labels(embeddings)

    def write_first_rows(
        self, out: FloatArray, nodes: IndexArray, x: FloatArray, degrees: FloatArray
    ) -> None:
        if id(out) not in self._device_only_keys:
            super().write_first_rows(out, nodes, x, degrees)
            return
        rows = self._device_output_accelerator.compute_first_rows(x, degrees)
        self._accelerator.write_rows(self._device_tables[id(out)], nodes, rows)

    def write_next_rows(
        self, out: FloatArray, layer: int, table: FloatArray, nodes: IndexArray, block: Block
    ) -> None:
        if id(out) not in self._device_only_keys:
            super().write_next_rows(out, layer, table, nodes, block)
            return
        if device_tables := self._get_float32_copies([table]):
            rows = self._device_output_accelerator.compute_next_rows(layer, device_tables[0], nodes, block)
        else:
            rows = self.compute_next_rows(layer, table, nodes, block)
        self._accelerator.write_rows(self._device_tables[id(out)], nodes, rows)

    def allocate_device_table(self, shape: tuple[int, int]) -> FloatArray | None:
        try:
            # A stage on a device-only table cannot fall back to the CPU, so it must have memory to run in.
            headroom = self._accelerator.allocate_table((HEADROOM_VALUES, 1))
            device_table = self._accelerator.allocate_table(shape)
            del headroom
        except Exception as error:
            self._raise_unless_out_of_memory(error)
            return None
        placeholder = np.empty((0, shape[1]), np.float32)
        self._register_table(placeholder, device_table)
        self._device_only_keys.add(id(placeholder))
        return placeholder

    def mirror_tables(self, tables: Sequence[FloatArray], for_unseen_nodes: bool = False) -> None:
        use_float16 = self._half and for_unseen_nodes
        try:
            for table in tables:
                if id(table) in self._device_only_keys:
                    continue
                if use_float16 and not _is_in_float16_range(table):
                    logger.warning(
                        f"some rows exceed the float16 limit of {MAX_FLOAT16:g}, so they stay in host memory"
                    )
                    return
                self._register_table(table, self._accelerator.upload_table(table, use_float16))
                if use_float16:
                    self._float16_keys.add(id(table))
            if for_unseen_nodes:
                device_tables = [self._device_tables[id(table)] for table in tables]
                self._batchers[tuple(map(id, tables))] = GpuBatcher(
                    self._accelerator, device_tables, self._input_width, self._channel_count
                )
        except Exception as error:
            self._raise_unless_out_of_memory(error)
            logger.warning(
                f"the GPU has too little free memory for {sum(table.nbytes for table in tables):,} bytes of "
                "float32 rows and their batch buffers, so some rows are gathered on the host"
            )

    def update_rows(self, table: FloatArray, nodes: IndexArray) -> None:
        if id(table) not in self._device_tables or not len(nodes):
            return
        rows = table[nodes]
        try:
            if id(table) not in self._float16_keys or _is_in_float16_range(rows):
                self._accelerator.write_rows(self._device_tables[id(table)], nodes, rows)
                return
            cause = f"a value exceeds the float16 limit of {MAX_FLOAT16:g}"
        except Exception as error:
            self._raise_unless_out_of_memory(error)
            cause = "it has too little free memory"
        logger.warning(
            f"{len(nodes)} updated rows cannot be copied to the GPU, because {cause}; "
            "their table is gathered on the host until the next checkpoint"
        )
        self._unregister_table(id(table))

    def release_table(self, table: FloatArray) -> None:
        self._unregister_table(id(table))

    def _register_table(self, table: FloatArray, device_table: DeviceTable) -> None:
        self._device_tables[id(table)] = device_table
        weakref.finalize(table, self._finalize_table, weakref.ref(self), id(table))

    @staticmethod
    def _finalize_table(backend_reference: weakref.ref[OffloadingBackend], key: int) -> None:
        """Frees the copy of a garbage-collected table. The back end may have been collected first."""
        if backend := backend_reference():
            backend._unregister_table(key)

    def _unregister_table(self, key: int) -> None:
        self._device_tables.pop(key, None)
        self._float16_keys.discard(key)
        self._device_only_keys.discard(key)
        for table_keys in list(self._batchers):
            if key in table_keys:
                self._batchers.pop(table_keys, None)

    def _get_float32_copies(self, tables: Sequence[FloatArray]) -> list[DeviceTable]:
        """Returns the device copies of `tables`, or an empty list unless each has a float32 copy."""
        keys = [
            id(table)
            for table in tables
            if id(table) in self._device_tables and id(table) not in self._float16_keys
        ]
        return [self._device_tables[key] for key in keys] if len(keys) == len(tables) else []

    def _run_with_cpu_fallback(
        self, entry_count: int, run_on_device: Callable[[], FloatArray], run_on_cpu: Callable[[], FloatArray]
    ) -> FloatArray:
        """Calls `run_on_device`, or `run_on_cpu` if `entry_count` is small or the device is out of memory.

        The stage must not fail for lack of device memory, because a logged write may depend on it.
        """
        if entry_count >= self.min_direct_entries:
            try:
                return run_on_device()
            except Exception as error:
                self._raise_unless_out_of_memory(error)
                logger.warning(
                    f"the GPU has too little free memory for a block of {entry_count} entries, "
                    "so it is computed on the CPU"
                )
        return run_on_cpu()

    def _raise_unless_out_of_memory(self, error: Exception) -> None:
        if not self._accelerator.is_out_of_memory(error):
            raise error


def _is_in_float16_range(rows: FloatArray) -> bool:
    return bool(max(rows.max(initial=0), -rows.min(initial=0)) <= MAX_FLOAT16)
