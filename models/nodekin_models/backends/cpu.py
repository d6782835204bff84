"""Runs a model's stages on its torch modules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.backends.base import Backend
from nodekin_graph.blocks import Block
from nodekin_models.network import Network, gather_rows


class TorchBackend(Backend):
    """Runs the stages on the CPU. The network must be in evaluation mode while a stage runs."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @torch.no_grad()
    def compute_first_rows(self, x: FloatArray, degrees: FloatArray) -> FloatArray:
        return self._from_tensor(
            self._network.compute_first_rows(self._to_tensor(x), self._to_tensor(degrees))
        )

    @torch.no_grad()
    def compute_next_rows(self, layer: int, table: FloatArray, nodes: IndexArray, block: Block) -> FloatArray:
        layer_inputs = self._gather_layer_inputs(table, nodes, block)
        return self._from_tensor(self._network.compute_next_rows(layer, *layer_inputs))

    @torch.no_grad()
    def embed_unseen(self, x: FloatArray, tables: Sequence[FloatArray], block: Block) -> FloatArray:
        neighbors, weights, degrees = (self._to_tensor(array) for array in block)
        table_tensors = [self._to_table_tensor(table) for table in tables]
        embeddings = self._network.embed_unseen(
            self._to_tensor(x), neighbors, weights, degrees, table_tensors
        )
        return self._from_tensor(embeddings)

    @torch.no_grad()
    def compute_neighbor_weights(
        self, layer: int, table: FloatArray, nodes: IndexArray, block: Block
    ) -> FloatArray:
        weights = self._network.layers[layer].shares(*self._gather_layer_inputs(table, nodes, block))
        assert weights is not None
        return self._from_tensor(weights)

    @torch.no_grad()
    def predict_labels(self, embeddings: FloatArray) -> FloatArray:
        return self._from_tensor(self._network.head(self._to_tensor(embeddings)))

    def _gather_layer_inputs(
        self, table: FloatArray, nodes: IndexArray, block: Block
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the nodes' rows, their neighbors' rows, the weights and the degrees."""
        rows = self._to_table_tensor(table)
        neighbors, weights, degrees = (self._to_tensor(array) for array in block)
        return gather_rows(rows, self._to_tensor(nodes)), gather_rows(rows, neighbors), weights, degrees

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array)

    def _to_table_tensor(self, table: FloatArray) -> Tensor:
        return torch.from_numpy(table)

    def _from_tensor(self, tensor: Tensor) -> FloatArray:
        return tensor.numpy()
