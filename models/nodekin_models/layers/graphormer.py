"""Graphormer (Ying et al. 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_graph.model.config import FAR
from nodekin_models.layers.contract import MASKED_SCORE, LayerShape
from nodekin_models.layers.set_attention import AttentionKind, SetAttention, Transformer


class Graphormer(Transformer):
    """Computes s = attention(norm(h)) + h and h' = MLP(norm(s)) + s.

    Each attention score gets a learned bias for the distance, plus a linear map of the mean edge along the
    shortest paths. The paper's centrality encoding is the input encoding `degree`. A row is
    [norm(h), the standard deviation of h, the mean of h].
    """

    def __init__(
        self, shape: LayerShape, attention: AttentionKind = "sparse", norm: bool = True, clusters: int = 0
    ) -> None:
        super().__init__(shape)
        width = shape.inputs
        self._normalizes = norm
        self.attention = SetAttention(shape, attention, 2 if norm else 0, clusters)
        self.row_width = self.attention.row_width
        # The heads start with increasing distance penalties, because biases that start at zero learn slowly.
        slopes = torch.linspace(0, 2, shape.heads)
        self.by_distance = nn.Parameter(-torch.arange(FAR + 1.0).clamp(min=1)[:, None] * slopes + slopes)
        self.by_path = nn.Parameter(torch.zeros(shape.heads, shape.slots + 1))
        self.gain = nn.Parameter(torch.ones(()))
        self.widen = nn.Linear(width, width)
        self.narrow = nn.Linear(width, width)
        self.second_norm = nn.LayerNorm(width) if norm else nn.Identity()

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        if not self._normalizes:
            return self.attention.build_rows([h])
        mean = h.mean(1, keepdim=True)
        std = ((h - mean).square().mean(1, keepdim=True) + 1e-5).sqrt()
        return self.attention.build_rows([(h - mean) / std, std, mean])

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        width = self.shape.inputs
        h = self_rows[:, :width]
        if self._normalizes:  # multiply by the standard deviation and add the mean, to undo the norm
            h = h * self_rows[:, width : width + 1] + self_rows[:, width + 1 : width + 2]
        else:
            h = h * self.gain
        h = h + self.attention(self_rows, rows, self._compute_biases(weights))
        output: Tensor = h + self.narrow(functional.gelu(self.widen(self.second_norm(h))))
        return output

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        self.gain.fill_(self_scale)
        self.attention.initialize_as_mean(neighbor_scale)
        self.by_distance.fill_(-4.0)
        self.by_distance[1] = 0  # direct neighbors
        self.by_path[:, -1] = 1  # the last channel is the log edge weight, so the mean is weighted
        for parameter in self.narrow.parameters():
            parameter.zero_()

    def _compute_biases(self, weights: Tensor) -> Tensor:
        distances = self.get_distances(weights)
        distance_indices = functional.pad(distances[:, 0].clamp(0, FAR), (1, 0)).long()
        path_biases = self.by_path @ weights[:, self.shape.slots + 1 :]
        path_biases = functional.pad(torch.where(distances > 0, path_biases, MASKED_SCORE), (1, 0))
        return functional.embedding(distance_indices, self.by_distance).transpose(1, 2) + path_biases
