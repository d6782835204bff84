"""GraphSAGE with the mean aggregator (Hamilton, Ying and Leskovec 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import EPSILON, Layer, LayerShape, sum_slots
from nodekin_models.layers.projection import Projection, fill_scaled_identity


class Sage(Layer):
    """Computes h'_i = W_self h_i + b + sum over relations r of W_r mean(h_j for j in N_r(i)).

    That equals one linear map of the concatenated state and means. Each mean uses the edge weights, and is
    zero without edges. `sums` replaces the mean by a sum, which suits only models with no neighbor limit.
    """

    sends_state = True

    def __init__(self, shape: LayerShape, sums: bool = False) -> None:
        super().__init__(shape)
        self.maps = Projection(shape.inputs, [shape.outputs] * (1 + shape.slots))
        self.bias = nn.Parameter(torch.zeros(shape.outputs))
        self.row_width = self.maps.row_width
        self._sums = sums

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return self.maps.send(h)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        self_matrix, *neighbor_matrices = self.maps.get_row_matrices()
        means = self._compute_coefficients(weights) @ rows  # [B, slots, M]
        state = torch.addmm(self.bias, self_rows, self_matrix)
        return torch.addmm(state, means.flatten(1), torch.cat(neighbor_matrices))

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        return functional.pad(sum_slots(self._compute_coefficients(weights)), (1, 0))

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        self_matrix, *neighbor_matrices = self.maps.weights
        fill_scaled_identity(self_matrix, self_scale)
        for matrix in neighbor_matrices:
            fill_scaled_identity(matrix, neighbor_scale)

    def _compute_coefficients(self, weights: Tensor) -> Tensor:
        return weights if self._sums else weights / weights.sum(-1, keepdim=True).clamp(min=EPSILON)
