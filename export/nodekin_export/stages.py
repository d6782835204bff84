"""Lists the stages of a network that are exported as separate ONNX graphs, with their inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from nodekin_graph.backends.onnx.cpu import (
    PREDICT_FILE,
    START_FILE,
    get_layer_file_name,
    get_weights_file_name,
)
from nodekin_models.layers import Layer
from nodekin_models.network import Network, gather_rows

type Shape = tuple[int | str, ...]  # a string names a dynamic axis


class Stage(NamedTuple):
    """A function that is exported to one ONNX file for each of its outputs."""

    description: str  # for error messages
    inputs: dict[str, Shape]  # by ONNX input name
    function: Callable[..., tuple[Tensor, ...]]  # takes the network, and then the inputs
    file_names: list[str]


def describe_layer(network: Network, layer_index: int) -> str:
    """Returns a layer's index and class name, for error messages."""
    return f"layer {layer_index} ({type(network.layers[layer_index]).__name__})"


def has_neighbor_weights(layer: Layer) -> bool:
    """Returns whether the layer overrides `shares`, and therefore supports `explain`."""
    return type(layer).shares is not Layer.shares


def list_stages(network: Network, input_width: int, embedding_width: int) -> list[Stage]:
    """Returns the input stage, one stage for each layer, and the head's stage if there is a head."""
    start_inputs: dict[str, Shape] = {"x": ("nodes", input_width), "degrees": ("nodes", 1)}
    stages = [Stage(describe_layer(network, 0), start_inputs, _run_start, [START_FILE])]
    for index, layer in enumerate(network.layers):
        input_shapes: dict[str, Shape] = {
            "own": ("nodes", layer.row_width),
            "table": ("rows", layer.row_width),
            "neighbors": ("nodes", "width"),
            "weights": ("nodes", layer.channels, "width"),
            "degrees": ("nodes", 1),
        }
        file_names = [get_layer_file_name(index)]
        if has_neighbor_weights(layer):
            file_names.append(get_weights_file_name(index))
        stages.append(
            Stage(describe_layer(network, index), input_shapes, partial(_run_layer, index), file_names)
        )
    if network.head:
        stages.append(
            Stage("the head", {"embeddings": ("nodes", embedding_width)}, _run_head, [PREDICT_FILE])
        )
    return stages


def _run_start(network: Network, x: Tensor, degrees: Tensor) -> tuple[Tensor, ...]:
    return (network.compute_first_rows(x, degrees),)


def _run_layer(
    layer_index: int,
    network: Network,
    self_rows: Tensor,
    table: Tensor,
    neighbors: Tensor,
    weights: Tensor,
    degrees: Tensor,
) -> tuple[Tensor, ...]:
    layer_inputs = self_rows, gather_rows(table, neighbors), weights, degrees
    next_rows = network.compute_next_rows(layer_index, *layer_inputs)
    neighbor_weights = network.layers[layer_index].shares(*layer_inputs)
    return (next_rows,) if neighbor_weights is None else (next_rows, neighbor_weights)


def _run_head(network: Network, embeddings: Tensor) -> tuple[Tensor, ...]:
    return (network.head(embeddings),)
