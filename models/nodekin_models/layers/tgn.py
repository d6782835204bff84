"""The memory module of TGN (Rossi et al. 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import LayerShape
from nodekin_models.layers.temporal import TimeEncodingLayer


class Memory(TimeEncodingLayer):
    """Computes m' = GRU(mean over events of [the other endpoint's memory, the event], m).

    A row is [state, memory]. The memory never depends on a state, so a change to a node's features does not
    invalidate any memory.
    """

    def __init__(self, shape: LayerShape, features: int) -> None:
        super().__init__(shape, features)
        self.row_width = shape.outputs
        memory_width = shape.outputs - shape.inputs
        self.cell = nn.GRUCell(memory_width + self.event_width, memory_width)

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return functional.pad(h, (0, self.row_width - self.shape.inputs))

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        state_width = self.shape.inputs
        mask = self._compute_mask(weights)
        event_counts = mask.sum(2)
        messages = torch.cat([rows[:, :, state_width:], self._encode_events(weights)], 2)
        mean_message = (mask @ messages)[:, 0] / event_counts.clamp(min=1)
        memory = torch.where(
            event_counts > 0, self.cell(mean_message, self_rows[:, state_width:]), self_rows[:, state_width:]
        )
        return torch.cat([self_rows[:, :state_width], memory], 1)
