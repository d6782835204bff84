"""Converts traced calls of per-node functions to steps with weights."""

import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from nodekin_export.onnx_export import ExportError
from nodekin_export.pyg.tracer import Call
from nodekin_graph.model.manifest import Step
from nodekin_models.steps import ACTIVATIONS

# In evaluation mode these return their input. The comparison with the source model detects any that do not.
IDENTITY_FUNCTIONS = {"contiguous", "clone", "detach", "float", "to", "cpu", "type_as"}
DROPOUT_FUNCTIONS = {"dropout", "alpha_dropout"}
_IGNORED_ARGUMENTS = ("inplace", "out", "dtype", "_stacklevel", "kwargs", "args")


class ConvertedStep(NamedTuple):
    """A step of the imported network, with the weights to load into its module."""

    step: Step
    weights: Mapping[str, Tensor] = MappingProxyType({})  # by state-dict key; omitted weights are zero


class UnsupportedCallError(ExportError):
    """A traced call has no equivalent step."""

    def __init__(self, call: Call, reason: str) -> None:
        super().__init__(f"{call} cannot be imported: {reason}")


def convert_function(call: Call) -> list[ConvertedStep]:
    """Returns the step that equals `call`, or no step if `call` is the identity in evaluation mode."""
    if call.name in DROPOUT_FUNCTIONS and call.keywords.get("training", call.arguments[2:3] == (True,)):
        raise UnsupportedCallError(
            call, "it applies dropout in evaluation mode too; pass training=self.training"
        )
    if call.name in IDENTITY_FUNCTIONS | DROPOUT_FUNCTIONS:
        return []
    if call.name not in _CONVERTERS and call.name not in ACTIVATIONS:
        raise UnsupportedCallError(
            call,
            "the supported operations between convolutions are linear layers, activations, dropout, "
            "batch norm, "
            "normalize, residual sums and per-node layer norm (PyG's LayerNorm needs mode='node')",
        )
    keywords = _remove_ignored_arguments(call.keywords)
    try:
        if call.name in _CONVERTERS:
            return [_CONVERTERS[call.name](call, *call.arguments[1:], **keywords)]
        options = inspect.signature(ACTIVATIONS[call.name]).bind(*call.arguments[1:], **keywords).arguments
    except TypeError as error:
        raise UnsupportedCallError(call, f"its arguments are not supported ({error})") from None
    return [ConvertedStep(Step(call.name, _remove_ignored_arguments(options)))]


def _remove_ignored_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _IGNORED_ARGUMENTS}


def _collect_weights(**weights: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.items() if tensor is not None}


def _convert_linear(call: Call, weight: Tensor, bias: Tensor | None = None) -> ConvertedStep:
    options = {"in_features": weight.shape[1], "out_features": len(weight)}
    return ConvertedStep(Step("linear", options), _collect_weights(weight=weight, bias=bias))


def _convert_prelu(call: Call, weight: Tensor) -> ConvertedStep:
    return ConvertedStep(Step("prelu", {"num_parameters": weight.numel()}), {"weight": weight})


def _convert_batch_norm(
    call: Call,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> ConvertedStep:
    if training:
        raise UnsupportedCallError(
            call,
            "it uses batch statistics, so a node would depend on its batch; set track_running_stats=True",
        )
    options = {"num_features": call.width, "eps": eps, "affine": weight is not None}
    weights = _collect_weights(running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    return ConvertedStep(Step("batch_norm", options), weights)


def _convert_layer_norm(
    call: Call,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> ConvertedStep:
    options = {"normalized_shape": call.width, "eps": eps, "elementwise_affine": weight is not None}
    return ConvertedStep(Step("layer_norm", options), _collect_weights(weight=weight, bias=bias))


def _convert_rowwise_function(call: Call, dim: int | None = None, **options: float) -> ConvertedStep:
    if dim not in (None, 1, -1):
        raise UnsupportedCallError(
            call,
            f"dim={dim} runs across nodes, so a node would depend on its batch; expected dim=1 or dim=-1",
        )
    return ConvertedStep(Step(call.name, options))


def _convert_normalize(call: Call, p: float = 2, dim: int = 1, eps: float = 1e-12) -> ConvertedStep:
    return _convert_rowwise_function(call, dim, p=p, eps=eps)


_CONVERTERS: dict[str, Callable[..., ConvertedStep]] = {
    "linear": _convert_linear,
    "prelu": _convert_prelu,
    "batch_norm": _convert_batch_norm,
    "layer_norm": _convert_layer_norm,
    "normalize": _convert_normalize,
    "softmax": _convert_rowwise_function,
    "log_softmax": _convert_rowwise_function,
}
