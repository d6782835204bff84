"""The registry of steps: the per-node modules that a network applies between its layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.model.manifest import Step
from nodekin_models.steps.link import DegreeGate, DegreeModule, DegreeSteps, InputMap


class Steps(nn.ModuleList):
    """A sequence of per-node modules."""

    @classmethod
    def from_steps(cls, steps: Sequence[Step]) -> Steps:
        """Creates the module that each of a manifest's steps describes."""
        for step in steps:
            if step.kind not in STEPS:
                raise InputError(
                    f"unknown layer or step {quote_value(step.kind)}; if it is a custom layer, "
                    "run this command through the script that adds it to LAYERS"
                )
        return cls(STEPS[step.kind](**step.options) for step in steps)

    def forward(self, h: Tensor, degrees: Tensor | None = None) -> Tensor:
        """Applies the modules in order. `degrees` is required if any of them is a `DegreeModule`."""
        for step in self:
            h = step(h, degrees) if isinstance(step, DegreeModule) else step(h)
        return h


class Normalize(nn.Module):
    """Scales each node's state to unit p-norm."""

    def __init__(self, p: float = 2, eps: float = 1e-12) -> None:
        super().__init__()
        self.p = p
        self.eps = eps

    def forward(self, h: Tensor) -> Tensor:
        return functional.normalize(h, self.p, dim=1, eps=self.eps)


class PerType(nn.Module):
    """Applies separate steps to each node type. The input starts with the node's one-hot type.

    With `apart`, the output keeps the one-hot type and has separate columns for each type's result, which are
    zero for the other types. The next layer's single matrix can then hold one matrix for each type. Without
    `apart`, the output is only the result.
    """

    def __init__(self, steps: list[list[tuple[str, dict[str, Any]]]], apart: bool) -> None:
        super().__init__()
        self.by_type = nn.ModuleList(
            Steps.from_steps([Step(*step) for step in type_steps]) for type_steps in steps
        )
        self._separates_types = apart

    def forward(self, h: Tensor) -> Tensor:
        type_count = len(self.by_type)
        one_hot_types, state = h[:, :type_count], h[:, type_count:]
        type_outputs = [
            steps(state) * one_hot_types[:, type_index, None] for type_index, steps in enumerate(self.by_type)
        ]
        if self._separates_types:
            return torch.cat([one_hot_types, *type_outputs], dim=1)
        return torch.stack(type_outputs).sum(0)


ACTIVATIONS: dict[str, Callable[..., nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "prelu": nn.PReLU,
    "elu": nn.ELU,
    "celu": nn.CELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": nn.Softplus,
    "hardtanh": nn.Hardtanh,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
STEPS: dict[str, Callable[..., nn.Module]] = {
    **ACTIVATIONS,
    "softmax": lambda: nn.Softmax(1),
    "log_softmax": lambda: nn.LogSoftmax(1),
    "linear": nn.Linear,
    "dropout": nn.Dropout,
    "batch_norm": nn.BatchNorm1d,
    "layer_norm": nn.LayerNorm,
    "normalize": Normalize,
    "per_type": PerType,
    "input_map": InputMap,
    "degree_steps": DegreeSteps,
    "degree_gate": DegreeGate,
}
