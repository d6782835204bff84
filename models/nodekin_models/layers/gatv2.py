"""GATv2, whose ranking of neighbors can depend on the destination node (Brody, Alon and Yahav 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.attention import Attention
from nodekin_models.layers.contract import LayerShape
from nodekin_models.layers.projection import fill_scaled_identity


class GatV2(Attention):
    """Computes h'_i = sum of a_ij S h_j for each head, over j in N(i) and i itself.

    a_ij is the softmax over j of a . LeakyReLU(S h_j + T h_i), where S and T have biases. A row is [S h, h].
    If h is at least as wide as T h and the residual together, a row is [S h, T h, the residual].
    """

    training_entries = 1 << 11

    def __init__(self, shape: LayerShape, slope: float = 0.2, self_term: bool = True) -> None:
        super().__init__(shape, slope, self_term)
        self._source_width = shape.heads * self.per_head
        residual_width = shape.outputs if shape.residual else 0
        self.source = nn.Linear(shape.inputs, self._source_width)
        self.own = nn.Linear(shape.inputs, self._source_width + residual_width)  # T, then the residual map
        self.scorers = self._create_head_vectors()
        self._stores_input = shape.inputs < self.own.out_features
        self.row_width = self._source_width + min(shape.inputs, self.own.out_features)
        for linear in (self.source, self.own):
            nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return torch.cat([self.source(h), h if self._stores_input else self.own(h)], dim=1)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        attention = self.shares(self_rows, rows, weights, degrees)
        sources = self._stack_sources(self_rows, rows).transpose(1, 2)
        head_outputs = (attention[:, :, None] @ sources)[:, :, 0]  # [B, H, head width]
        state = (head_outputs.mean(1) if self.shape.last else head_outputs.flatten(1)) + self.bias
        if self.shape.residual:
            state = state + self._project_targets(self_rows)[:, self._source_width :]
        return state

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        scale = neighbor_scale if self.shape.residual else 1
        self.source.weight.copy_(scale * self._build_identity_projection().T)
        self.own.weight.mul_(0.1)
        fill_scaled_identity(self.own.weight[self._source_width :], self_scale)

    def _compute_scores(self, self_rows: Tensor, rows: Tensor) -> Tensor:
        targets = self._project_targets(self_rows)[:, None, : self._source_width]
        targets = torch.unflatten(targets, 2, self.scorers.shape)
        activations = functional.leaky_relu(
            self._stack_sources(self_rows, rows) + targets, self.slope
        ).flatten(2)
        score_matrix = torch.eye(self.shape.heads, device=rows.device)[:, None] * self.scorers[:, :, None]
        return (activations @ score_matrix.flatten(0, 1)).transpose(1, 2)

    def _stack_sources(self, self_rows: Tensor, rows: Tensor) -> Tensor:
        """Returns S h of each node and its neighbors, with shape [B, 1 + W, H, head width].

        The exported graph computes it once for both callers.
        """
        width = self._source_width
        sources = torch.cat([self_rows[:, None, :width], rows[:, :, :width]], dim=1)
        return torch.unflatten(sources, 2, self.scorers.shape)

    def _project_targets(self, self_rows: Tensor) -> Tensor:
        """Returns [T h, the residual] of each node."""
        target_columns = self_rows[:, self._source_width :]
        return self.own(target_columns) if self._stores_input else target_columns
