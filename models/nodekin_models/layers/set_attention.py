"""Transformer attention: each node attends to itself, its attention set and an optional graph summary."""

from abc import abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_graph.errors import InputError
from nodekin_graph.model.config import count_set_channels
from nodekin_models.layers.contract import EPSILON, MASKED_SCORE, Layer, LayerShape
from nodekin_models.layers.projection import fill_scaled_identity

AttentionKind = Literal["full", "sparse", "linear", "coarse"]


class SetAttention(nn.Module):
    """Computes a softmax of q_i . k_j / sqrt(head width) + bias for each head.

    `full` and `sparse` differ only in their attention sets. `linear` weights by the kernel f(q_i) . f(k_j),
    with f = elu + 1 (Katharopoulos et al. 2020), so that the sum over all nodes is computed only once.
    `coarse` also attends to the mean row of each cluster. Both summaries are frozen buffers of K rows, and
    start with the weight of one neighbor.

    A row starts with its node's state. Keys and values are linear in the state, so their matrices are applied
    to the query and to the aggregated row, and never to each neighbor's row.
    """

    summary: Tensor  # [H, K, M] mean rows
    summary_sizes: Tensor  # [H, K] the logarithm of each mean row's total weight divided by the node count

    def __init__(self, shape: LayerShape, kind: AttentionKind, extra_width: int, cluster_count: int) -> None:
        """Creates the module for rows that hold `extra_width` more columns after the state."""
        super().__init__()
        width, head_count = shape.inputs, shape.heads
        if width != shape.outputs:
            raise InputError(
                f"a transformer layer's input width ({width}) must equal its output width ({shape.outputs})"
            )
        if width % head_count:
            raise InputError(
                f"a transformer's width (--dim {width}) must be a multiple of its head count "
                f"(--heads {head_count})"
            )
        self.shape = shape
        self.kind = kind
        self.head_width = width // head_count
        self.row_width = width + extra_width + (width if kind == "linear" else 0)
        self.query = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.has_summary = kind in ("linear", "coarse")
        if self.has_summary:
            summary_length = self.head_width if kind == "linear" else cluster_count
            self.summary_gains = nn.Parameter(torch.zeros(head_count, 1))
            self.register_buffer("summary", torch.zeros(head_count, summary_length, self.row_width))
            self.register_buffer("summary_sizes", torch.full((head_count, summary_length), MASKED_SCORE))

    def build_rows(self, segments: list[Tensor]) -> Tensor:
        """Concatenates `segments`, of which the first starts with the state.

        If `kind` is "linear", it appends the kernel features of the keys.
        """
        if self.kind == "linear":
            segments = [*segments, _apply_kernel(self.key(segments[0][:, : self.shape.inputs]))]
        return torch.cat(segments, dim=1) if len(segments) > 1 else segments[0]

    def forward(self, self_rows: Tensor, rows: Tensor, biases: Tensor) -> Tensor:
        """Returns the attention output [B, width]. `biases` has shape [B, 1 or H, 1 + W]."""
        set_weights, summary_weights = self.compute_weights(self_rows, rows, biases)
        aggregated_rows = set_weights[:, :, 1:] @ rows + set_weights[:, :, :1] * self_rows[:, None]
        aggregated_rows = aggregated_rows.transpose(0, 1)  # [H, B, M]
        if summary_weights is not None:
            aggregated_rows = aggregated_rows + summary_weights.transpose(0, 1) @ self.summary
        values = aggregated_rows @ self._split_heads(self.value.weight).transpose(1, 2)
        output: Tensor = self.out(values.transpose(0, 1).flatten(1) + self.value.bias)
        return output

    def compute_weights(
        self, self_rows: Tensor, rows: Tensor, biases: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns attention weights for the node and its set [B, H, 1 + W], and of any summary [B, H, K]."""
        width, head_count, is_linear = self.shape.inputs, self.shape.heads, self.kind == "linear"
        query = torch.unflatten(self.query(self_rows[:, :width]), 1, (head_count, -1))
        if is_linear:
            query = _apply_kernel(query)
            key_matrices = functional.pad(torch.eye(width, device=rows.device), (self.row_width - width, 0))
            key_matrices = torch.unflatten(key_matrices, 0, (head_count, -1))
        else:
            key_matrices = self._split_heads(self.key.weight) * self.head_width**-0.5
        # [H, B, M]: the dot product of one of these with a row is that row's score.
        row_queries = query.transpose(0, 1) @ key_matrices
        node_queries = row_queries.permute(1, 2, 0).contiguous()
        # The rows are the left operand, so that their gradient has their memory layout.
        scores = torch.cat([self_rows[:, None] @ node_queries, rows @ node_queries], dim=1).transpose(1, 2)
        scores = (scores.clamp(min=EPSILON).log() if is_linear else scores) + biases
        if self.has_summary:
            if is_linear:
                summary_scores = query.log()
            else:
                summary_scores = (row_queries @ self.summary.transpose(1, 2)).transpose(0, 1)
            scores = torch.cat([summary_scores + (self.summary_sizes + self.summary_gains), scores], dim=2)
        weights = scores.softmax(-1)
        weights = functional.dropout(weights, self.shape.dropout) if self.training else weights
        if not self.has_summary:
            return weights, None
        summary_length = self.summary.shape[1]
        return weights[:, :, summary_length:], weights[:, :, :summary_length]

    @torch.no_grad()
    def update_summary(self, rows: Tensor, clusters: Tensor) -> None:
        """Recomputes the summary from the rows of all training nodes and, for `coarse`, their clusters."""
        head_count, summary_length = self.summary_sizes.shape
        if self.kind == "linear":
            memberships = rows[:, -self.shape.inputs :]
        else:
            memberships = (clusters[:, None] == torch.arange(summary_length)).float()
        total_weights = memberships.sum(0)
        mean_rows = memberships.T @ rows / total_weights.clamp(min=EPSILON)[:, None]
        self.summary.copy_(torch.unflatten(mean_rows, 0, (-1, summary_length)).expand(head_count, -1, -1))
        log_sizes = (total_weights / len(rows)).log().clamp(min=MASKED_SCORE)
        self.summary_sizes.copy_(torch.unflatten(log_sizes, 0, (-1, summary_length)).expand(head_count, -1))

    def initialize_as_mean(self, scale: float) -> None:
        """Initializes the module to return `scale` times the mean state, weighted only by the biases."""
        for linear, matrix_scale in ((self.query, 0), (self.value, 1), (self.out, scale)):
            fill_scaled_identity(linear.weight, matrix_scale)
            linear.bias.zero_()

    def _split_heads(self, matrix: Tensor) -> Tensor:
        """Pads a matrix over states to the row width, and reshapes it to [H, head width, M].

        The export folds the result to a constant.
        """
        padded_matrix = functional.pad(matrix, (0, self.row_width - self.shape.inputs))
        return torch.unflatten(padded_matrix, 0, (self.shape.heads, -1))


class Transformer(Layer):
    """Base class of layers whose `rows` are those of a node's whole attention set.

    After the slots, the channels of `weights` hold each set member's distance, which is 0 in the padding;
    each slot's fraction of the edges along the shortest paths to it; and the mean log weight of those edges.
    """

    attention: SetAttention

    @property
    def channels(self) -> int:
        return count_set_channels(self.shape.slots)

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        return self.attention.compute_weights(self_rows, rows, self._compute_biases(weights))[0]

    def get_distances(self, weights: Tensor) -> Tensor:
        """Returns the distance channel of `weights`, with shape [B, 1, W]."""
        return weights[:, self.shape.slots : self.shape.slots + 1]

    @abstractmethod
    def _compute_biases(self, weights: Tensor) -> Tensor:
        """Returns the attention biases [B, 1 or H, 1 + W], which also mask the padding."""


def _apply_kernel(x: Tensor) -> Tensor:
    """Computes elu(x) + 1 in a form that never rounds to zero."""
    return x.relu() + x.clamp(-30, 0).exp()
