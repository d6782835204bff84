"""Graph attention (Velickovic et al. 2018)."""

import torch
from torch import Tensor
from torch.nn import functional

from nodekin_models.layers.attention import Attention
from nodekin_models.layers.contract import LayerShape
from nodekin_models.layers.projection import Projection, fill_scaled_identity


class Gat(Attention):
    """Computes h'_i = sum of a_ij W h_j for each head, over j in N(i) and i itself.

    a_ij is the softmax over j of LeakyReLU(s . W h_j + t . W h_i). Since W is linear, it is applied after the
    sum. A row is therefore [h, each head's s . W h]. Storing W h for all heads would make the last layer's
    rows `heads` times as wide.
    """

    sends_state = True

    def __init__(self, shape: LayerShape, slope: float = 0.2, self_term: bool = True) -> None:
        super().__init__(shape, slope, self_term)
        output_widths = [shape.heads * self.per_head]
        if shape.residual:
            output_widths.append(shape.outputs)
        self.maps = Projection(shape.inputs, output_widths)
        self.source = self._create_head_vectors()
        self.target = self._create_head_vectors()
        self.row_width = self.maps.row_width + shape.heads

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        h = self.maps.send(h)
        scores = h @ self._build_score_matrix(self.source)
        # As in the authors' code, dropout is applied to the message again after it has been scored.
        return torch.cat([functional.dropout(h, self.shape.dropout) if self.training else h, scores], dim=1)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        head_count = self.shape.heads
        attention = self.shares(self_rows, rows, weights, degrees)
        # Whole rows are aggregated, to [B, H, M], because slicing them first would copy all of them.
        aggregated_rows = attention[:, :, 1:] @ rows + attention[:, :, :1] * self_rows[:, None]
        projection, *residual_matrices = (
            functional.pad(matrix, (0, 0, 0, head_count)) for matrix in self.maps.get_row_matrices()
        )
        projection = torch.unflatten(projection, 1, (head_count, -1)).transpose(0, 1)  # [H, M, head width]
        state = torch.addmm(self.bias, self_rows, residual_matrices[0]) if residual_matrices else self.bias
        if self.shape.last:
            return torch.addmm(state, aggregated_rows.flatten(1), projection.flatten(0, 1) / head_count)
        return state + (aggregated_rows.transpose(0, 1) @ projection).transpose(0, 1).flatten(1)

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        projection, *residual_matrices = self.maps.weights
        projection.copy_((neighbor_scale if residual_matrices else 1) * self._build_identity_projection())
        for matrix in residual_matrices:
            fill_scaled_identity(matrix, self_scale)

    def _compute_scores(self, self_rows: Tensor, rows: Tensor) -> Tensor:
        first_column = self.maps.row_width
        self_rows = self_rows[:, None]
        source_scores = torch.cat([self_rows[:, :, first_column:], rows[:, :, first_column:]], dim=1)
        target_matrix = functional.pad(self._build_score_matrix(self.target), (0, 0, 0, self.shape.heads))
        scores = source_scores + self_rows @ target_matrix  # [B, 1 + W, H]
        return functional.leaky_relu(scores, self.slope).transpose(1, 2)

    def _build_score_matrix(self, head_vectors: Tensor) -> Tensor:
        """Returns the matrix [width, H] that maps a row to its scores. The export folds it to a constant."""
        projection = torch.unflatten(self.maps.get_row_matrices()[0], 1, (self.shape.heads, -1))
        return (projection * head_vectors).sum(-1)
