"""The temporal attention layer of TGAT (Xu et al. 2020), which TGN also uses."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import MASKED_SCORE, LayerShape
from nodekin_models.layers.projection import fill_scaled_identity
from nodekin_models.layers.temporal import INITIAL_SCALE, TimeEncodingLayer


class TemporalAttention(TimeEncodingLayer):
    """Attends over [the other endpoint's row, the event] for each event, and then applies an MLP.

    Keys and values are linear in those inputs, so their matrices are applied to the query and to the
    aggregated input instead.
    """

    def __init__(self, shape: LayerShape, features: int) -> None:
        super().__init__(shape, features)
        query_width = shape.heads * (shape.inputs + self.event_width)
        self.probes = nn.Linear(shape.inputs, query_width)  # the product of the query and key matrices
        self.direct = nn.Linear(shape.inputs + query_width, shape.outputs)
        self.widen = nn.Linear(shape.inputs + query_width, shape.outputs)
        self.narrow = nn.Linear(shape.outputs, shape.outputs)
        with torch.no_grad():
            self.direct.weight.zero_()
            fill_scaled_identity(self.direct.weight[:, : shape.inputs], INITIAL_SCALE)
            for head_matrix in self.direct.weight[:, shape.inputs :].tensor_split(shape.heads, dim=1):
                fill_scaled_identity(head_matrix[:, : shape.inputs], INITIAL_SCALE / shape.heads)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        width = self.shape.inputs
        events = self._encode_events(weights)
        queries = torch.unflatten(self.probes(self_rows), 1, (-1, self.shape.heads))
        scores = rows @ queries[:, :width] * width**-0.5 + events @ queries[:, width:]
        scores = torch.where(self._compute_mask(weights) > 0, scores.transpose(1, 2), MASKED_SCORE)
        # The softmax has one extra entry with no value. The output then depends on the number of events,
        # and is defined for a node that has none.
        attention = functional.pad(scores, (1, 0)).softmax(-1)[:, :, 1:]
        attention = functional.dropout(attention, self.shape.dropout) if self.training else attention
        aggregated_inputs = torch.cat([attention @ rows, attention @ events], 2).flatten(1)
        mlp_inputs = torch.cat([self_rows, aggregated_inputs], 1)
        output: Tensor = self.direct(mlp_inputs) + self.narrow(self.widen(mlp_inputs).relu())
        return output
