"""The linear maps of layers whose aggregation is a weighted sum."""

import torch
from torch import Tensor, nn


class Projection(nn.Module):
    """Several linear maps of one input, which give the same result before or after a weighted sum.

    A row is the input itself, unless the outputs of all maps together are narrower, as with bags of words.
    """

    def __init__(self, input_width: int, output_widths: list[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(input_width, width)) for width in output_widths
        )
        self.row_width = min(input_width, sum(output_widths))
        self._output_widths = output_widths
        self._projects_on_send = sum(output_widths) < input_width

    def send(self, h: Tensor) -> Tensor:
        """Maps states [B, input_width] to rows [B, row_width]."""
        return h @ torch.cat(list(self.weights), dim=1) if self._projects_on_send else h

    def get_row_matrices(self) -> list[Tensor]:
        """Returns, for each map, the matrix [row_width, output width] that takes a row to its output.

        The export folds them to constants.
        """
        if not self._projects_on_send:
            return list(self.weights)
        identity = torch.eye(self.row_width, device=self.weights[0].device)
        return list(torch.split(identity, self._output_widths, 1))


def fill_scaled_identity(matrix: Tensor, scale: float) -> None:
    """Overwrites `matrix`, which need not be square, with `scale` times the identity."""
    nn.init.eye_(matrix).mul_(scale)
