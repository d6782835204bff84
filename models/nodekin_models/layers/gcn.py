"""Graph convolution (Kipf and Welling 2017), and GraphSAGE's variant of it (Hamilton et al. 2017)."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import EPSILON, Layer, LayerShape, compute_relative_weights, sum_slots
from nodekin_models.layers.projection import Projection, fill_scaled_identity


class _Convolution(Layer):
    """Applies one matrix to a weighted sum of a node and its neighbors. Each relation has a learned gain."""

    has_self_term = True

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        matrix_count = 2 if shape.residual else 1
        self.maps = Projection(shape.inputs, [shape.outputs] * matrix_count)
        self.bias = nn.Parameter(torch.zeros(shape.outputs))
        self.relation_gains = nn.Parameter(torch.zeros(1, shape.slots))  # logarithms
        self.row_width = self.maps.row_width

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        scales = (neighbor_scale, self_scale) if self.shape.residual else (1,)
        for matrix, scale in zip(self.maps.weights, scales):
            fill_scaled_identity(matrix, scale)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        matrix, *residual_matrices = self._get_row_matrices()
        coefficients, scale = self._compute_coefficients(weights, degrees)
        state = torch.addmm(self.bias, ((coefficients @ rows).flatten(1) + self_rows) * scale, matrix)
        return (
            torch.addmm(state, self._undo_scaling(self_rows, scale), residual_matrices[0])
            if residual_matrices
            else state
        )

    @abstractmethod
    def _compute_coefficients(self, weights: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the neighbors' coefficients [B, 1, W] and the scale [B, 1] of the whole sum.

        The coefficient of the node itself is 1.
        """

    def _get_row_matrices(self) -> list[Tensor]:
        return self.maps.get_row_matrices()

    def _undo_scaling(self, self_rows: Tensor, scale: Tensor) -> Tensor:
        """Returns the rows without any degree normalization that `send` applied."""
        return self_rows

    def _apply_relation_gains(self, coefficients: Tensor, weights: Tensor) -> Tensor:
        if self.shape.slots > 1:
            return coefficients * (self.relation_gains.exp() @ weights.sign())
        return coefficients


class SageGcn(_Convolution):
    """Computes h'_i = W mean(h_j for j in N(i) and i itself) + b.

    In the mean, an edge counts as its weight divided by the node's mean edge weight.
    """

    sends_state = True

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return self.maps.send(h)

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        coefficients, scale = self._compute_coefficients(weights, degrees)
        return functional.pad(coefficients, (1, 0), value=1) * scale[:, None]

    def _compute_coefficients(self, weights: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
        coefficients = self._apply_relation_gains(compute_relative_weights(weights, self.shape), weights)
        return coefficients, (coefficients.sum(-1) + 1).reciprocal()


class Gcn(_Convolution):
    """Computes h'_i = W sum(w_ij h_j / sqrt(d_i d_j) for j in N(i) and i itself) + b.

    Here w_ii = 1 and d_i = sum(w_ij). A row is [h, 1] / sqrt(d). If `rows` holds only some of the neighbors,
    their weights are scaled up to sum to the full degree.
    """

    sends_degree = True

    def __init__(self, shape: LayerShape) -> None:
        super().__init__(shape)
        self.row_width += 1

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return functional.pad(self.maps.send(h), (0, 1), value=1) * (degrees + 1).rsqrt()

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        coefficients, scale = self._compute_coefficients(weights, degrees)
        return torch.cat([scale[:, None], coefficients * rows[:, None, :, -1]], dim=2) * scale[:, None]

    def _compute_coefficients(self, weights: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
        edge_weights = sum_slots(weights)
        coefficients = edge_weights / edge_weights.sum(-1, keepdim=True).clamp(min=EPSILON) * degrees[:, None]
        return self._apply_relation_gains(coefficients, weights), (degrees + 1).rsqrt()

    def _get_row_matrices(self) -> list[Tensor]:
        return [functional.pad(matrix, (0, 0, 0, 1)) for matrix in self.maps.get_row_matrices()]

    def _undo_scaling(self, self_rows: Tensor, scale: Tensor) -> Tensor:
        return self_rows / scale
