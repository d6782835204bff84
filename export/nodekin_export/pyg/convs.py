"""Converts PyG convolutions to nodekin layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv

from nodekin_export.pyg.functions import ConvertedStep, UnsupportedCallError
from nodekin_export.pyg.tracer import Call
from nodekin_graph.model.manifest import Step


class Affine(NamedTuple):
    """An affine map, such as a residual connection from a convolution's input to its output."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor

    @classmethod
    def from_linear(cls, linear: Any) -> Affine:
        """Returns the parameters of a linear module, with a zero bias if it has none."""
        bias = linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
        return cls(linear.weight, bias)


def convert_conv(call: Call, residuals: list[Affine]) -> list[ConvertedStep]:
    """Returns the layer that equals the convolution `call` plus `residuals`, and any step that follows it."""
    conv: Any = call.conv
    for conv_class, convert in _CONVERTERS.items():
        if isinstance(call.conv, conv_class):
            if conv.flow != "source_to_target":
                raise UnsupportedCallError(call, f"it has flow={conv.flow!r}; expected 'source_to_target'")
            return convert(call, conv, residuals)
    supported_names = ", ".join(conv_class.__name__ for conv_class in _CONVERTERS)
    raise UnsupportedCallError(call, f"the supported convolutions are {supported_names}")


def _create_layer(kind: str, call: Call, weights: dict[str, Tensor], **options: Any) -> ConvertedStep:
    return ConvertedStep(
        Step(kind, {"inputs": call.sources[0].width, "outputs": call.width, **options}), weights
    )


def _sum_residuals(call: Call, residuals: list[Affine], conv_bias: Tensor | None) -> Affine:
    weight = sum((residual.weight for residual in residuals), torch.zeros(call.width, call.sources[0].width))
    bias = sum((residual.bias for residual in residuals), torch.zeros(call.width))
    return Affine(weight, bias if conv_bias is None else bias + conv_bias)


def _validate_sum_aggregation(call: Call, conv: Any) -> None:
    if conv.aggr not in ("add", "sum"):
        raise UnsupportedCallError(call, f"it has aggr={conv.aggr!r}; expected 'add' or 'sum'")


def _convert_sage(call: Call, conv: Any, residuals: list[Affine]) -> list[ConvertedStep]:
    if conv.aggr not in ("mean", "sum", "add", "max"):
        raise UnsupportedCallError(call, f"it has aggr={conv.aggr!r}; expected 'mean', 'sum' or 'max'")
    if conv.project and conv.aggr != "max":
        raise UnsupportedCallError(call, f"project=True requires aggr='max', got aggr={conv.aggr!r}")
    if conv.normalize and residuals:
        raise UnsupportedCallError(
            call, "normalize=True is not supported together with a residual connection"
        )
    if conv.root_weight:
        residuals = [*residuals, Affine.from_linear(conv.lin_r)]
    root_affine = _sum_residuals(call, residuals, conv.lin_l.bias)
    if conv.aggr == "max":
        weights = {
            "own.weight": root_affine.weight,
            "own.bias": root_affine.bias,
            "neighbors.weight": conv.lin_l.weight,
        }
        if conv.project:
            weights |= {"pool.weight": conv.lin.weight, "pool.bias": conv.lin.bias}
        layer = _create_layer("sage-pool", call, weights, pooled=call.sources[0].width if conv.project else 0)
    else:
        weights = {
            "maps.weights.0": root_affine.weight.T,
            "maps.weights.1": conv.lin_l.weight.T,
            "bias": root_affine.bias,
        }
        layer = _create_layer("sage", call, weights, sums=conv.aggr != "mean")
    return [layer, ConvertedStep(Step("normalize"))] if conv.normalize else [layer]


def _convert_gcn(call: Call, conv: Any, residuals: list[Affine]) -> list[ConvertedStep]:
    _validate_sum_aggregation(call, conv)
    root_affine = _sum_residuals(call, residuals, conv.bias)
    matrix = conv.lin.weight.T
    if not conv.normalize:
        weights = {"maps.weights.0": root_affine.weight.T, "maps.weights.1": matrix, "bias": root_affine.bias}
        return [_create_layer("sage", call, weights, sums=True, weighted=True)]
    if conv.improved:
        raise UnsupportedCallError(call, "improved=True is not supported")
    if not conv.add_self_loops:
        raise UnsupportedCallError(call, "add_self_loops=False is supported only with normalize=False")
    weights = {"maps.weights.0": matrix, "bias": root_affine.bias}
    if residuals:
        weights["maps.weights.1"] = root_affine.weight.T
    return [_create_layer("gcn", call, weights, residual=bool(residuals), weighted=True)]


def _read_attention_options(call: Call, conv: Any, residuals: list[Affine]) -> tuple[Affine, dict[str, Any]]:
    """Returns the sum of the residuals and the bias, and the layer options that GAT and GATv2 both have."""
    if conv.edge_dim is not None:
        raise UnsupportedCallError(
            call, f"it has edge_dim={conv.edge_dim}, but nodekin edges have only a weight and a relation"
        )
    _validate_sum_aggregation(call, conv)
    if conv.res is not None:
        residuals = [*residuals, Affine.from_linear(conv.res)]
    options = {
        "heads": conv.heads,
        "last": not conv.concat,
        "residual": bool(residuals),
        "slope": conv.negative_slope,
        "self_term": conv.add_self_loops,
    }
    return _sum_residuals(call, residuals, conv.bias), options


def _convert_gat(call: Call, conv: Any, residuals: list[Affine]) -> list[ConvertedStep]:
    if conv.lin is None:
        raise UnsupportedCallError(
            call,
            f"in_channels={conv.in_channels} gives sources and targets separate matrices; "
            "expected one integer",
        )
    root_affine, options = _read_attention_options(call, conv, residuals)
    weights = {
        "maps.weights.0": conv.lin.weight.T,
        "source": conv.att_src[0],
        "target": conv.att_dst[0],
        "bias": root_affine.bias,
    }
    if options["residual"]:
        weights["maps.weights.1"] = root_affine.weight.T
    return [_create_layer("gat", call, weights, **options)]


def _convert_gatv2(call: Call, conv: Any, residuals: list[Affine]) -> list[ConvertedStep]:
    root_affine, options = _read_attention_options(call, conv, residuals)
    source_affine, target_affine = Affine.from_linear(conv.lin_l), Affine.from_linear(conv.lin_r)
    if options["residual"]:
        target_affine = Affine(
            torch.cat([target_affine.weight, root_affine.weight]),
            torch.cat([target_affine.bias, torch.zeros_like(root_affine.bias)]),
        )
    weights = {
        "source.weight": source_affine.weight,
        "source.bias": source_affine.bias,
        "own.weight": target_affine.weight,
        "own.bias": target_affine.bias,
        "scorers": conv.att[0],
        "bias": root_affine.bias,
    }
    return [_create_layer("gatv2", call, weights, **options)]


_CONVERTERS: dict[type, Callable[[Call, Any, list[Affine]], list[ConvertedStep]]] = {
    SAGEConv: _convert_sage,
    GCNConv: _convert_gcn,
    GATConv: _convert_gat,
    GATv2Conv: _convert_gatv2,
}
