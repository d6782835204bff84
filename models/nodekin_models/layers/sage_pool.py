"""GraphSAGE with the max-pooling aggregator (Hamilton, Ying and Leskovec 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import EPSILON, Layer, LayerShape
from nodekin_models.layers.projection import fill_scaled_identity

PADDING_PENALTY = 1e30  # subtracted where there is no edge, so that padding is never the maximum


class SagePool(Layer):
    """Computes h'_i = W_self h_i + b + sum over relations r of W_r max(ReLU(P h_j + p) for j in N_r(i)).

    The maximum is elementwise, and zero without neighbors. Each message is scaled by its edge's weight
    relative to the largest weight in its relation. A row is [ReLU(P h + p), W_self h + b]. `pooled` is the
    output width of P; 0 removes both P and the ReLU.
    """

    def __init__(self, shape: LayerShape, pooled: int | None = None) -> None:
        super().__init__(shape)
        pooled = min(shape.inputs, 512) if pooled is None else pooled
        self._message_width = pooled or shape.inputs
        self.row_width = self._message_width + shape.outputs
        self.pool = nn.Linear(shape.inputs, pooled) if pooled else None
        self.own = nn.Linear(shape.inputs, shape.outputs)  # W_self and b
        self.neighbors = nn.Linear(shape.slots * self._message_width, shape.outputs, bias=False)

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return torch.cat([self.pool(h).relu() if self.pool else h, self.own(h)], dim=1)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        # Whole rows are pooled and then sliced, because slicing them first would copy all of them.
        maxima = self._compute_messages(rows, weights).amax(2)[:, :, : self._message_width]
        if not self.pool:
            maxima = maxima * weights.amax(-1, keepdim=True).sign()
        state: Tensor = self_rows[:, self._message_width :] + self.neighbors(maxima.flatten(1))
        return state

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        """Returns the fraction of dimensions in which each neighbor is the maximum. Ties are split evenly."""
        messages = self._compute_messages(rows[:, :, : self._message_width], weights)
        is_maximum = (messages == messages.amax(2, keepdim=True)) * weights.sign()[..., None]
        fractions = (is_maximum / is_maximum.sum(2, keepdim=True).clamp(min=1)).mean(-1)
        return functional.pad(fractions.sum(1, keepdim=True), (1, 0))

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        if self.pool:
            fill_scaled_identity(self.pool.weight, 1)
            self.pool.bias.zero_()
        fill_scaled_identity(self.own.weight, self_scale)
        self.own.bias.zero_()
        for matrix in self.neighbors.weight.chunk(self.shape.slots, dim=1):
            fill_scaled_identity(matrix, neighbor_scale)

    def _compute_messages(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Returns the weighted rows for each relation, with shape [B, slots, W, M]."""
        if self.shape.weighted:
            weights = weights / weights.amax(-1, keepdim=True).clamp(min=EPSILON)
        messages = rows[:, None] * weights[..., None]
        return messages if self.pool else messages + (weights.sign()[..., None] - 1) * PADDING_PENALTY
