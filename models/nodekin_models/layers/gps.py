"""GPS: a local layer and set attention in parallel (Rampasek et al. 2022)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import MASKED_SCORE, LayerShape
from nodekin_models.layers.set_attention import AttentionKind, SetAttention, Transformer


class Gps(Transformer):
    """Computes s = norm(local(h) + h) + norm(attention(h) + h) and h' = norm(s + MLP(s)), like PyG's GPSConv.

    Each norm is a layer norm, because a batch norm would make a node depend on the rest of its batch.
    """

    def __init__(
        self,
        shape: LayerShape,
        local: str = "sage",
        attention: AttentionKind = "sparse",
        norm: bool = True,
        clusters: int = 0,
        **local_options: Any,
    ) -> None:
        from nodekin_models.layers import LAYERS  # deferred, because the registry imports this module

        super().__init__(shape)
        width = shape.inputs
        self.local = LAYERS[local](shape, **local_options)
        self.has_self_term = self.local.has_self_term
        self.sends_degree = self.local.sends_degree
        self.reads_in_order = self.local.reads_in_order
        first_column = 0 if self.local.sends_state else width
        self._local_columns = slice(first_column, first_column + self.local.row_width)
        self.attention = SetAttention(shape, attention, self._local_columns.stop - width, clusters)
        self.row_width = self.attention.row_width
        self.widen = nn.Linear(width, 2 * width)
        self.narrow = nn.Linear(2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) if norm else nn.Identity() for _ in range(3))

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        local_rows = self.local.send(h, degrees)
        return self.attention.build_rows([local_rows] if self.local.sends_state else [h, local_rows])

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        h = self_rows[:, : self.shape.inputs]
        if self.local.row_width == self.row_width:
            local_inputs = self_rows, rows
        else:
            local_inputs = self_rows[:, self._local_columns], rows[:, :, self._local_columns]
        local_state = self.local.receive(*local_inputs, weights[:, : self.shape.slots], degrees)
        local_branch = self.norms[0](local_state + h)
        attention_branch = self.norms[1](self.attention(self_rows, rows, self._compute_biases(weights)) + h)
        branch_sum = local_branch + attention_branch
        output: Tensor = self.norms[2](branch_sum + self.narrow(self.widen(branch_sum).relu()))
        return output

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        self.local.start_as_blend(self_scale - 2, neighbor_scale)  # each of the two branches adds h
        self.attention.initialize_as_mean(0)
        for parameter in self.narrow.parameters():
            parameter.zero_()

    def _compute_biases(self, weights: Tensor) -> Tensor:
        return functional.pad(torch.where(self.get_distances(weights) > 0, 0.0, MASKED_SCORE), (1, 0))
