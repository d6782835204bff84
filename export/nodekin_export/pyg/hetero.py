"""Converts a `to_hetero` model of SAGEConv layers to ordinary layers with separate columns for each type."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import MessagePassing, SAGEConv

from nodekin_export.onnx_export import ExportError
from nodekin_export.pyg.convs import convert_conv
from nodekin_export.pyg.functions import ConvertedStep, UnsupportedCallError
from nodekin_export.pyg.trace_parser import ConvBlock, parse_trace
from nodekin_export.pyg.tracer import Call
from nodekin_graph.errors import format_list
from nodekin_graph.model.manifest import Step
from nodekin_graph.schema import Channel, Column, NodeType, Relation, Schema


class EdgeType(NamedTuple):
    """PyG's key for the edges of one relation and direction."""

    source: str
    name: str
    target: str


def find_edge_types(model: nn.Module) -> dict[nn.Module, EdgeType]:
    """Returns the edge type of each convolution, which `to_hetero` names source__relation__target."""
    edge_types: dict[nn.Module, EdgeType] = {}
    for name, module in model.named_modules():
        if isinstance(module, MessagePassing) and len(name_parts := name.rpartition(".")[2].split("__")) == 3:
            if not isinstance(module, SAGEConv):
                raise ExportError(
                    f"{name}, a {type(module).__name__}, cannot be imported: "
                    "a `to_hetero` model may contain only SAGEConv convolutions"
                )
            edge_types[module] = EdgeType(*name_parts)
    return edge_types


def infer_hetero_schema(model: nn.Module, conv_types: dict[nn.Module, EdgeType], directed: bool) -> Schema:
    """Returns the model's schema, in which an edge type and its reverse form one undirected relation.

    If any edge type has no reverse, all relations are directed.
    """
    edge_types = list(dict.fromkeys(conv_types.values()))
    type_names = sorted({name for edge_type in edge_types for name in (edge_type.source, edge_type.target)})
    input_widths = _infer_input_widths(model, conv_types, type_names)
    undirected_types: list[EdgeType] = []
    for edge_type in sorted(edge_types, key=lambda candidate: candidate.name.startswith("rev_")):
        is_reverse = any(
            _find_reverse(other_type, edge_types) == edge_type for other_type in undirected_types
        )
        if edge_type.source == edge_type.target or not is_reverse:
            undirected_types.append(edge_type)
    directed = directed or any(_find_reverse(edge_type, edge_types) is None for edge_type in edge_types)
    relations = sorted(
        edge_types if directed else undirected_types,
        key=lambda edge_type: (sorted([edge_type.source, edge_type.target]), edge_type.name),
    )
    node_types = tuple(NodeType(name, (Column("x", "vector", input_widths[name]),)) for name in type_names)
    return Schema(node_types, tuple(Relation(*edge_type) for edge_type in relations), directed)


def _infer_input_widths(
    model: nn.Module, conv_types: dict[nn.Module, EdgeType], type_names: list[str]
) -> dict[str, int]:
    """Returns the input width of each node type's first matrix. `to_hetero` lists modules in call order."""
    widths: dict[str, int] = {}
    module: Any
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if module in conv_types:
            widths.setdefault(conv_types[module].source, module.lin_l.weight.shape[1])
            if module.root_weight:
                widths.setdefault(conv_types[module].target, module.lin_r.weight.shape[1])
        elif name in type_names and getattr(module, "weight", torch.empty(0)).dim() == 2:
            widths.setdefault(name, module.weight.shape[1])
    return widths


def _find_reverse(edge_type: EdgeType, edge_types: list[EdgeType]) -> EdgeType | None:
    """Returns the only edge type in the opposite direction, or else the one with a matching `rev_` name."""
    source, name, target = edge_type
    if source == target:
        return edge_type
    opposite_types = [
        other_type for other_type in edge_types if (other_type.source, other_type.target) == (target, source)
    ]
    parallel_types = [
        other_type for other_type in edge_types if (other_type.source, other_type.target) == (source, target)
    ]
    if len(opposite_types) == len(parallel_types) == 1:
        return opposite_types[0]
    return next(
        (
            other_type
            for other_type in opposite_types
            if other_type.name == f"rev_{name}" or name == f"rev_{other_type.name}"
        ),
        None,
    )


def get_channel_edge_type(channel: Channel, schema: Schema, edge_types: list[EdgeType]) -> EdgeType:
    """Returns the edge type whose messages `channel` aggregates."""
    relation = schema.relations[channel.relation]
    edge_type = EdgeType(relation.source, relation.name, relation.target)
    return edge_type if channel.forward else _find_reverse(edge_type, edge_types) or edge_type


def convert_hetero_trace(
    outputs: dict[str, Call], schema: Schema, conv_types: dict[nn.Module, EdgeType]
) -> list[ConvertedStep]:
    """Returns the steps that compute `outputs`, which holds the last call for each node type."""
    if missing_types := set(schema.type_names) - set(outputs):
        raise ExportError(
            f"the model returns no embeddings for the node types {format_list(sorted(missing_types))}"
        )
    input_steps, blocks_by_type = zip(*(parse_trace(outputs[name]) for name in schema.type_names))
    depths = {name: len(blocks) for name, blocks in zip(schema.type_names, blocks_by_type)}
    if len(set(depths.values())) > 1:
        raise ExportError(f"all node types must pass through the same number of convolutions, got {depths}")
    input_widths = [node_type.columns[0].width for node_type in schema.node_types]
    steps = [_create_input_step(input_steps, input_widths)] if any(input_steps) else []
    for depth, blocks in enumerate(zip(*blocks_by_type), 1):
        layer, following_steps = _merge_blocks(blocks, schema, conv_types)
        steps += [
            layer,
            _create_per_type_step(following_steps, separates_types=depth < len(blocks_by_type[0])),
        ]
    return steps


def _create_input_step(
    steps_by_type: tuple[list[ConvertedStep], ...], input_widths: list[int]
) -> ConvertedStep:
    """Returns a step that selects each type's columns from the input, and applies that type's steps."""
    total_width = sum(input_widths)
    all_steps = []
    for selector, steps in zip(torch.split(torch.eye(total_width), input_widths), steps_by_type):
        linear = Step("linear", {"in_features": total_width, "out_features": len(selector)})
        all_steps.append([ConvertedStep(linear, {"weight": selector}), *steps])
    return _create_per_type_step(all_steps, separates_types=True)


def _create_per_type_step(steps_by_type: list[list[ConvertedStep]], separates_types: bool) -> ConvertedStep:
    weights = {
        f"by_type.{type_index}.{step_index}.{name}": tensor
        for type_index, steps in enumerate(steps_by_type)
        for step_index, converted_step in enumerate(steps)
        for name, tensor in converted_step.weights.items()
    }
    serialized_steps = [[[step.kind, step.options] for step, _ in steps] for steps in steps_by_type]
    return ConvertedStep(Step("per_type", {"steps": serialized_steps, "apart": separates_types}), weights)


def _merge_blocks(
    blocks: tuple[ConvBlock, ...], schema: Schema, conv_types: dict[nn.Module, EdgeType]
) -> tuple[ConvertedStep, list[list[ConvertedStep]]]:
    """Merges one block of each type into one layer, and returns it with each type's following steps.

    The layer passes the one-hot type through.
    """
    type_count, output_width = len(blocks), blocks[0].convs[0].width
    edge_types = list(dict.fromkeys(conv_types.values()))
    offsets = np.cumsum([type_count, *(block.convs[0].sources[-1].width for block in blocks)]).tolist()
    type_columns = [slice(start, stop) for start, stop in pairwise(offsets)]
    matrices = torch.zeros(1 + schema.slot_count, offsets[-1], type_count + output_width)
    matrices[0, :type_count, :type_count] = torch.eye(type_count)
    channels = {get_channel_edge_type(channel, schema, edge_types): channel for channel in schema.channels}
    following_steps, uses_sum = [], False
    for type_index, block in enumerate(blocks):
        for conv_index, call in enumerate(block.convs):
            destination_call = Call(
                call.name, call.location, call.sources[-1:], conv=call.conv, width=call.width
            )
            layer, *normalization = convert_conv(destination_call, [] if conv_index else block.residuals)
            if (
                layer.step.kind != "sage"
                or call.width != output_width
                or (normalization and len(block.convs) > 1)
            ):
                raise UnsupportedCallError(
                    call,
                    f"in a `to_hetero` model, each convolution of this layer must have the output width "
                    f"{output_width} and aggr='mean' or 'sum'; normalize=True also requires a single "
                    "relation",
                )
            assert call.conv is not None
            channel, weights = channels[conv_types[call.conv]], layer.weights
            matrices[0, type_index, type_count:] += weights["bias"]
            matrices[0, type_columns[type_index], type_count:] += weights["maps.weights.0"]
            matrices[1 + channel.slot, type_columns[channel.neighbor], type_count:] += weights[
                "maps.weights.1"
            ]
            uses_sum |= layer.step.options["sums"]
        following_steps.append(normalization + block.following_steps)
    options = {
        "inputs": offsets[-1],
        "outputs": type_count + output_width,
        "slots": schema.slot_count,
        "sums": uses_sum,
    }
    weights = {f"maps.weights.{index}": matrix for index, matrix in enumerate(matrices)}
    return ConvertedStep(Step("sage", options), weights), following_steps
