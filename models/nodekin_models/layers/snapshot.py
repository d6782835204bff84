"""The snapshot model: a local layer for each time window, combined by a GRU or by attention."""

from typing import Literal

import torch
from torch import Tensor, nn

from nodekin_models.layers.contract import LayerShape, sum_slots
from nodekin_models.layers.temporal import INITIAL_SCALE, EventLayer


class Snapshots(EventLayer):
    """Applies one local layer to each window's events, from the oldest window to the current one.

    A GRU or attention (`join`) then combines the windows' states. Each state also encodes its window's event
    count, which a mean aggregator would lose.
    """

    def __init__(
        self, shape: LayerShape, features: int, local: str, windows: int, join: Literal["gru", "attention"]
    ) -> None:
        from nodekin_models.layers import LAYERS  # deferred, because the registry imports this module

        super().__init__(shape, features)
        width = shape.outputs
        self._window_count = windows
        self.local = LAYERS[local](shape)
        self.row_width = self.local.row_width
        self.counts = nn.Linear(1 + features, width)  # of the log event count and the mean event features
        self.cell = nn.GRUCell(width, width) if join == "gru" else None
        self.places = nn.Parameter(torch.zeros(windows, width))  # positional embeddings
        self.scorer = nn.Linear(width, 1)
        self.out = nn.Linear(width, width)
        with torch.no_grad():
            self.local.start_as_blend(INITIAL_SCALE, INITIAL_SCALE)

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return self.local.send(h, degrees)

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        states = [
            self._embed_window(self_rows, rows, weights, window_age)
            for window_age in reversed(range(self._window_count))
        ]
        stacked_states = torch.stack(states, 1)
        if self.cell is None:
            positioned_states = stacked_states + self.places
            combined_state = (
                (self.scorer(positioned_states.tanh()).softmax(1) * positioned_states).sum(1).relu()
            )
        else:
            combined_state = torch.zeros_like(states[0])
            for state in states:
                combined_state = self.cell(state, combined_state)
        output: Tensor = stacked_states.mean(1) + self.out(combined_state)
        return output

    def _embed_window(self, self_rows: Tensor, rows: Tensor, weights: Tensor, window_age: int) -> Tensor:
        """Returns the states [B, outputs] in the window that is `window_age` before the current one."""
        slot_count = self.shape.slots
        window_weights = weights[:, :slot_count] * (
            (weights[:, slot_count + 1 : slot_count + 2] - window_age).abs() < 0.5
        )
        event_counts = sum_slots(window_weights).sum(2)
        feature_sums = (weights[:, slot_count + 2 :] * sum_slots(window_weights)).sum(2)
        mean_features = feature_sums / event_counts.clamp(min=1)
        state = self.local.receive(self_rows, rows, window_weights, event_counts)
        count_term: Tensor = self.counts(torch.cat([(event_counts + 1).log(), mean_features], 1))
        return state + count_term
