"""Runs a model's stages on ONNX Runtime."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.backends.base import Backend
from nodekin_graph.backends.onnx.gather_reduce import pool_neighbors
from nodekin_graph.blocks import Block
from nodekin_graph.model.file_names import (
    FULL_MODEL_FILE,
    PREDICT_FILE,
    START_FILE,
    UNSEEN_NODE_FILE,
    get_layer_file_name,
    get_weights_file_name,
    list_embedding_files,
    list_optional_graph_files,
)
from nodekin_graph.onnx_session import open_session

if TYPE_CHECKING:
    from nodekin_graph.backends.onnx.fusion import PoolingSplit

__all__ = [
    "FULL_MODEL_FILE",
    "OPSET",
    "OUTPUT_NAME",
    "PREDICT_FILE",
    "START_FILE",
    "UNSEEN_NODE_FILE",
    "OnnxBackend",
    "get_layer_file_name",
    "get_weights_file_name",
]

OUTPUT_NAME = "output"
OPSET = 18  # CUDA kernels may not cover a later revision of an operator
FUSED_BLOCK_ENTRIES = 1 << 14  # the block size if no layer creates an array of gathered rows


class OnnxBackend(Backend):
    """Runs each stage in its own session on the CPU.

    All sessions are opened in the constructor, since a store's next checkpoint removes its model directory.
    """

    def __init__(self, directory: Path, layer_count: int) -> None:
        self._sessions: dict[str, Any] = {}
        self._input_names: dict[str, list[str]] = {}
        graphs = {name: (directory / name).read_bytes() for name in self._list_stages(directory, layer_count)}
        for name, graph in graphs.items():
            self._add_stage(name, graph)
        self._layer_graphs = [graphs[get_layer_file_name(layer)] for layer in range(layer_count)]
        self._pooling_splits: dict[int, PoolingSplit] = {}  # by layer, in a bulk back end
        self._unseen_input_names = ("x", *Block._fields, *(f"table_{layer}" for layer in range(layer_count)))

    def compute_first_rows(self, x: FloatArray, degrees: FloatArray) -> FloatArray:
        return self._run_stage(START_FILE, {"x": x, "degrees": degrees})

    def compute_next_rows(self, layer: int, table: FloatArray, nodes: IndexArray, block: Block) -> FloatArray:
        inputs = _build_layer_inputs(table, nodes, block)
        if not (split := self._pooling_splits.get(layer)):
            return self._run_stage(get_layer_file_name(layer), inputs)
        coefficients = self._run_stage(f"before-{layer}", inputs)
        inputs[split.pooled_name] = pool_neighbors(
            table, block.neighbors, coefficients, split.column_count or table.shape[1], split.is_max
        )
        return self._run_stage(f"after-{layer}", inputs)

    def to_bulk_backend(self) -> Backend:
        """Returns a back end that pools with `pool_neighbors`, because ONNX Runtime has no fused gather.

        That takes three calls for each layer, so the original back end is faster for a few nodes.
        """
        from nodekin_graph.backends.onnx.fusion import split_around_pooling

        bulk_backend = copy.copy(self)
        bulk_backend._pooling_splits = {}
        for layer, graph in enumerate(self._layer_graphs):
            if split := split_around_pooling(graph):
                bulk_backend._pooling_splits[layer] = split
                bulk_backend._add_stage(f"before-{layer}", split.before_graph)
                bulk_backend._add_stage(f"after-{layer}", split.after_graph)
        if len(bulk_backend._pooling_splits) == len(self._layer_graphs):
            bulk_backend.block_entries = FUSED_BLOCK_ENTRIES
            bulk_backend.block_padding = FUSED_BLOCK_ENTRIES // 8
        return bulk_backend

    def embed_unseen(self, x: FloatArray, tables: Sequence[FloatArray], block: Block) -> FloatArray:
        return self._run_stage(UNSEEN_NODE_FILE, dict(zip(self._unseen_input_names, (x, *block, *tables))))

    def compute_neighbor_weights(
        self, layer: int, table: FloatArray, nodes: IndexArray, block: Block
    ) -> FloatArray:
        return self._run_stage(get_weights_file_name(layer), _build_layer_inputs(table, nodes, block))

    def predict_labels(self, embeddings: FloatArray) -> FloatArray:
        return self._run_stage(PREDICT_FILE, {"embeddings": embeddings})

    def _list_stages(self, directory: Path, layer_count: int) -> list[str]:
        optional_names = [
            name for name in list_optional_graph_files(layer_count) if (directory / name).exists()
        ]
        return list_embedding_files(layer_count) + optional_names

    def _add_stage(self, stage: str, graph: bytes) -> None:
        session = self._sessions[stage] = self._open_session(graph)
        self._input_names[stage] = [graph_input.name for graph_input in session.get_inputs()]

    def _open_session(self, graph: bytes) -> Any:
        return open_session(graph)

    def _run_stage(self, stage: str, inputs: dict[str, Array]) -> FloatArray:
        """Runs `stage` on those `inputs` that it declares. An exported graph omits its unused inputs."""
        if len(inputs) > len(input_names := self._input_names[stage]):
            inputs = {name: inputs[name] for name in input_names}
        return self._run_session(stage, inputs)

    def _run_session(self, stage: str, inputs: dict[str, Array]) -> FloatArray:
        output: FloatArray = self._sessions[stage].run(None, inputs)[0]
        return output


def _build_layer_inputs(table: FloatArray, nodes: IndexArray, block: Block) -> dict[str, Array]:
    return {"own": table.take(nodes, axis=0), "table": table, **block._asdict()}
