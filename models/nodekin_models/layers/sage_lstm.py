"""GraphSAGE with the LSTM aggregator (Hamilton, Ying and Leskovec 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_models.layers.contract import Layer, LayerShape, compute_relative_weights, sum_slots
from nodekin_models.layers.projection import fill_scaled_identity

ONNX_GATE_ORDER = (0, 3, 1, 2)  # indices into torch's order, which is input, forget, cell, output


class SageLstm(Layer):
    """Computes h'_i = W_self h_i + b + W LSTM(h_j for j in N(i)).

    The LSTM term is the last output, or zero without neighbors. Training shuffles the neighbors, and serving
    orders them by hash. An edge's weight, relative to the mean, scales its neighbor's row, and its relation
    adds a learned vector. A row is h itself.
    """

    reads_in_order = True
    training_entries = 1 << 12

    def __init__(self, shape: LayerShape, hidden: int = 0) -> None:
        super().__init__(shape)
        hidden_width = hidden or min(shape.inputs, shape.outputs)
        self.row_width = shape.inputs
        self.lstm = nn.LSTM(shape.inputs, hidden_width, batch_first=True)
        self.own = nn.Linear(shape.inputs, shape.outputs)  # W_self and b
        self.neighbors = nn.Linear(hidden_width, shape.outputs, bias=False)
        self.relation_terms = nn.Parameter(torch.zeros(shape.slots, shape.inputs))

    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        return h

    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        if self.shape.weighted:
            rows = rows * compute_relative_weights(weights, self.shape).transpose(1, 2)
        if self.shape.slots > 1:
            rows = rows + weights.sign().transpose(1, 2) @ self.relation_terms
        mask = sum_slots(weights).sign()
        is_last = mask - functional.pad(mask, (0, 1))[:, :, 1:]  # relies on the padding being at the end
        state: Tensor = self.own(self_rows) + self.neighbors((is_last @ self._run_lstm(rows)).flatten(1))
        return state

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        """Initializes the LSTM cell as a moving average over about eight neighbors."""
        for parameter in (*self.lstm.parameters(), self.own.bias):
            parameter.zero_()
        _, _, cell_weight, _ = self.lstm.get_parameter("weight_ih_l0").chunk(4)
        input_bias, forget_bias, _, _ = self.lstm.get_parameter("bias_ih_l0").chunk(4)
        fill_scaled_identity(cell_weight, 1)
        input_bias.fill_(-2)
        forget_bias.fill_(2)
        fill_scaled_identity(self.own.weight, self_scale)
        fill_scaled_identity(self.neighbors.weight, 3 * neighbor_scale)

    def _run_lstm(self, rows: Tensor) -> Tensor:
        """Returns the LSTM's outputs [B, W, hidden width].

        An export emits the ONNX operator directly, because torch makes W static in a process's second export.
        """
        if not torch.onnx.is_in_onnx_export():
            return self.lstm(rows)[0]  # type: ignore[no-any-return]
        input_weights, recurrent_weights, *biases = (
            torch.cat([parameter.chunk(4)[gate] for gate in ONNX_GATE_ORDER])[None]
            for parameter in self.lstm.parameters()
        )
        hidden_width = self.lstm.hidden_size
        outputs = torch.onnx.ops.symbolic(
            "LSTM",
            (rows.transpose(0, 1), input_weights, recurrent_weights, torch.cat(biases, dim=1)),
            {"hidden_size": hidden_width},
            dtype=rows.dtype,
            shape=(rows.shape[1], 1, rows.shape[0], hidden_width),
        )
        return outputs.squeeze(1).transpose(0, 1)
