"""The base class of GAT and GATv2: a multi-head softmax over a node and its neighbors."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_graph.errors import InputError
from nodekin_models.layers.contract import MASKED_SCORE, Layer, LayerShape, compute_relative_weights


class Attention(Layer):
    """Multi-head attention. Hidden layers concatenate the heads, and the last layer averages them.

    An edge's weight, relative to the node's mean edge weight, multiplies exp(score). Its relation adds a
    learned term to the score.
    """

    def __init__(self, shape: LayerShape, slope: float = 0.2, self_term: bool = True) -> None:
        super().__init__(shape)
        if not shape.last and shape.outputs % shape.heads:
            raise InputError(
                f"the layer width (--dim {shape.outputs}) must be a multiple of the head count "
                f"(--heads {shape.heads})"
            )
        self.per_head = shape.outputs if shape.last else shape.outputs // shape.heads
        self.slope = slope
        self.has_self_term = self_term
        self.relation_scores = nn.Parameter(torch.zeros(shape.heads, shape.slots))
        self.bias = nn.Parameter(torch.zeros(shape.outputs))

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        log_priors = compute_relative_weights(weights, self.shape).log()  # -inf in the padding
        if self.shape.slots > 1:
            log_priors = log_priors + self.relation_scores @ weights.sign()
        log_priors = functional.pad(log_priors, (1, 0), value=0 if self.has_self_term else MASKED_SCORE)
        attention = (self._compute_scores(self_rows, rows) + log_priors).softmax(-1)
        if not self.has_self_term:
            attention = functional.pad(attention[:, :, 1:], (1, 0))
        return functional.dropout(attention, self.shape.dropout) if self.training else attention

    @abstractmethod
    def _compute_scores(self, self_rows: Tensor, rows: Tensor) -> Tensor:
        """Returns the attention logits [B, H, 1 + W] of the node itself and of each neighbor."""

    def _create_head_vectors(self) -> nn.Parameter:
        return nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.shape.heads, self.per_head)))

    def _build_identity_projection(self) -> Tensor:
        """Returns the projection [inputs, H * head width] with which the combined heads equal their input."""
        repeat_count = self.shape.heads if self.shape.last else 1
        return torch.eye(self.shape.inputs, self.shape.outputs).repeat(1, repeat_count)
