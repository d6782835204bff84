"""The base classes of layers that aggregate a node's events."""

import torch
from torch import Tensor, nn

from nodekin_models.layers.contract import Layer, LayerShape, sum_slots

FREQUENCY_COUNT = 16
# The initial weight of a node's state and its neighbors' states, so that pairs with past events score high.
INITIAL_SCALE = 0.3


class TimeEncoding(nn.Module):
    """Computes cos(w t + b) with learned frequencies w and phases b.

    t is the logarithm of an age, so that one set of frequencies covers seconds and months.
    """

    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.logspace(-1.2, 0.4, FREQUENCY_COUNT))
        self.phases = nn.Parameter(torch.arange(FREQUENCY_COUNT) % 2 * (torch.pi / 2))

    def forward(self, ages: Tensor) -> Tensor:
        """Maps ages [B, W, 2] to encodings [B, W, 2 * FREQUENCY_COUNT]."""
        return (ages.unsqueeze(3) * self.frequencies + self.phases).cos().flatten(2)


class EventLayer(Layer):
    """Base class of layers whose neighbor entries are events.

    After the slots, the channels of `weights` hold each event's two ages and then its `features` features.
    """

    def __init__(self, shape: LayerShape, features: int) -> None:
        super().__init__(shape)
        self._feature_count = features
        self.row_width = shape.inputs

    @property
    def channels(self) -> int:
        return self.shape.slots + 2 + self._feature_count

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return h


class TimeEncodingLayer(EventLayer):
    """Base class of event layers that apply a `TimeEncoding` to the ages."""

    def __init__(self, shape: LayerShape, features: int) -> None:
        super().__init__(shape, features)
        self.time = TimeEncoding()
        self.event_width = 2 * FREQUENCY_COUNT + shape.slots + features

    def _encode_events(self, weights: Tensor) -> Tensor:
        """Returns each event's encoded ages, relation and features, with shape [B, W, event_width]."""
        slot_count = self.shape.slots
        events = weights.transpose(1, 2)
        encoded_ages = self.time(events[:, :, slot_count : slot_count + 2])
        return torch.cat([encoded_ages, events[:, :, :slot_count], events[:, :, slot_count + 2 :]], 2)

    def _compute_mask(self, weights: Tensor) -> Tensor:
        """Returns 1 for each event and 0 in the padding, with shape [B, 1, W]."""
        return sum_slots(weights[:, : self.shape.slots]).sign()
