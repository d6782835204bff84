"""Runs a model on ONNX Runtime with I/O binding, so that the tables stay in device memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.backends.accelerator import Accelerator, DeviceTable, Runtime, StagingBuffers
from nodekin_graph.backends.base import Backend
from nodekin_graph.backends.cuda_driver import find_first_gpu
from nodekin_graph.backends.onnx.cpu import OUTPUT_NAME, OnnxBackend
from nodekin_graph.blocks import Block
from nodekin_graph.errors import StateError
from nodekin_graph.model.directory import Model
from nodekin_graph.model.file_names import UNSEEN_NODE_FILE, get_layer_file_name, list_embedding_files
from nodekin_graph.onnx_session import CUDA_PROVIDER, open_session, ort

MIN_CUDA_VERSION = 13
# ONNX Runtime has no exception type or status code for a failed allocation, only these messages.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "failed to allocate memory", "alloc_failed")


class OnnxRuntime(Runtime):
    """Runs a model's exported ONNX graphs."""

    name = "onnx"

    def get_gpu_name(self) -> str:
        gpu = find_first_gpu()
        if CUDA_PROVIDER not in ort.get_available_providers():
            raise StateError(
                "this build of ONNX Runtime has no CUDA provider; uninstall onnxruntime and install "
                "'onnxruntime-gpu[cuda,cudnn]', or use --backend torch"
            )
        if gpu.cuda < MIN_CUDA_VERSION:
            raise StateError(
                f"the driver supports CUDA {gpu.cuda}, but ONNX Runtime requires CUDA {MIN_CUDA_VERSION}; "
                "install driver 580 or later, or use --backend torch with a build of torch for this driver"
            )
        ort.preload_dlls()
        return gpu.name

    def open_cpu_backend(self, model: Model) -> Backend:
        return OnnxBackend(model.directory, model.manifest.architecture.layers)

    def open_accelerator(self, model: Model, half: bool) -> Accelerator:
        return OnnxAccelerator(model, "cuda", half)


class _OrtTable(NamedTuple):
    value: Any  # an OrtValue
    half: bool


class OnnxAccelerator(OnnxBackend, Accelerator):
    """Runs the stages on `device`. With "cpu", it makes the same calls without a GPU, for tests."""

    def __init__(self, model: Model, device: str, half: bool) -> None:
        from nodekin_graph.backends.onnx import rewrites  # the onnx package is slow to import

        self._device = device
        self._dim = model.manifest.architecture.dim
        super().__init__(model.directory, model.manifest.architecture.layers)
        self._staging_session = self._sessions[UNSEEN_NODE_FILE]
        if half:
            graph = (model.directory / UNSEEN_NODE_FILE).read_bytes()
            self._staging_session = open_session(rewrites.convert_tables_to_float16(graph), device)
        self._scatter_sessions = {
            is_half: open_session(rewrites.build_scatter_graph(is_half), device) for is_half in {False, half}
        }

    def compute_next_rows(
        self, layer: int, table: DeviceTable, nodes: IndexArray, block: Block
    ) -> FloatArray:
        inputs = {"nodes": nodes, "table": table, **block._asdict()}
        return self._run_stage(get_layer_file_name(layer), inputs)

    def allocate_table(self, shape: tuple[int, int]) -> DeviceTable:
        return _OrtTable(ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, self._device), False)

    def upload_table(self, table: FloatArray, half: bool) -> DeviceTable:
        return _OrtTable(_copy_to_device(table.astype(np.float16) if half else table, self._device), half)

    def write_rows(self, table: DeviceTable, nodes: IndexArray, rows: FloatArray | DeviceTable) -> None:
        session = self._scatter_sessions[table.half]
        inputs = {
            "table": table,
            "nodes": nodes[:, None],
            "rows": rows.astype(np.float16) if table.half else rows,
        }
        binding = _bind_inputs(session, inputs)
        # With one buffer as input and output, ScatterND skips its copy and writes in place.
        binding.bind_ortvalue_output(OUTPUT_NAME, table.value)
        session.run_with_iobinding(binding)

    def create_staging_buffers(
        self, tables: Sequence[DeviceTable], x: FloatArray, block: Block
    ) -> StagingBuffers:
        ort_values = [table.value for table in tables]
        return _OnnxStagingBuffers(self._staging_session, self._device, ort_values, x, block, self._dim)

    def is_out_of_memory(self, error: Exception) -> bool:
        return any(message in str(error).lower() for message in _OUT_OF_MEMORY_MESSAGES)

    def _list_stages(self, directory: Path, layer_count: int) -> list[str]:
        return list_embedding_files(layer_count)

    def _open_session(self, graph: bytes) -> Any:
        from nodekin_graph.backends.onnx.rewrites import add_self_gather

        return open_session(add_self_gather(graph), self._device)

    def _run_session(self, stage: str, inputs: dict[str, Any]) -> Any:
        session = self._sessions[stage]
        binding = _bind_inputs(session, inputs)
        binding.bind_output(OUTPUT_NAME, "cpu" if self.returns_host_arrays else self._device)
        session.run_with_iobinding(binding)
        if self.returns_host_arrays:
            return binding.copy_outputs_to_cpu()[0]
        return _OrtTable(binding.get_outputs()[0], False)


def _bind_inputs(session: Any, inputs: dict[str, Any]) -> Any:
    """Returns an I/O binding. The caller must keep `inputs`, which owns the buffers, until the run ends."""
    binding = session.io_binding()
    for name, value in inputs.items():
        if isinstance(value, _OrtTable):
            binding.bind_ortvalue_input(name, value.value)
        else:
            inputs[name] = np.ascontiguousarray(value)
            binding.bind_cpu_input(name, inputs[name])
    return binding


class _OnnxStagingBuffers(StagingBuffers):
    """Binds the device buffers once, and uploads the host buffers into them on each run."""

    def __init__(
        self, session: Any, device: str, tables: list[Any], x: FloatArray, block: Block, dim: int
    ) -> None:
        self.x = x.copy()
        self.block = block.copy_rows()
        self._session = session
        self._binding = session.io_binding()
        self._tables = tables  # keeps the bound values alive
        self._uploads: list[tuple[Array, Any]] = []
        input_names = {graph_input.name for graph_input in session.get_inputs()}
        for name, array in {"x": self.x, **self.block._asdict()}.items():
            if name in input_names:
                device_value = _copy_to_device(array, device)
                self._binding.bind_ortvalue_input(name, device_value)
                self._uploads.append((array, device_value))
        for layer, table in enumerate(tables):
            self._binding.bind_ortvalue_input(f"table_{layer}", table)
        self._output = _copy_to_device(np.zeros((len(x), dim), np.float32), device)
        self._binding.bind_ortvalue_output(OUTPUT_NAME, self._output)

    def run_inference(self) -> FloatArray:
        for host_array, device_value in self._uploads:
            device_value.update_inplace(host_array)
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        output: FloatArray = self._output.numpy()
        return output


def _copy_to_device(array: Array, device: str) -> Any:
    device_value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, device)
    device_value.update_inplace(np.ascontiguousarray(array))
    return device_value
