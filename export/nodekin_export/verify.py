"""Compares exported graphs with the torch modules, on input shapes other than the traced ones."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nodekin_export.onnx_export import ExportError
from nodekin_export.stages import describe_layer, has_neighbor_weights
from nodekin_graph.arrays import FloatArray
from nodekin_graph.backends.onnx.cpu import FULL_MODEL_FILE, OnnxBackend
from nodekin_graph.blocks import Block
from nodekin_graph.model.config import FAR
from nodekin_graph.onnx_session import open_session
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.layers import Layer
from nodekin_models.network import Network

TOLERANCE = 1e-4  # relative to the largest absolute output, or to 1 if that is larger


class _Case(NamedTuple):
    name: str
    node_count: int
    max_degree: int
    feature_scale: int = 1
    # For the outputs that accumulate rounding errors over the layers, or that a sharp softmax amplifies.
    loose_tolerance: float = TOLERANCE


_CASES = (
    _Case("one node", 1, 1),
    _Case("two nodes", 2, 2),
    _Case("no edges", 4, 0),
    _Case("300 nodes", 300, 9),
    _Case("a hub", 6, 700),
    _Case("features times 100", 8, 3, feature_scale=100, loose_tolerance=100 * TOLERANCE),
)


def verify_graphs(network: Network, input_width: int, model_directory: Path) -> None:
    """Raises `ExportError` if any ONNX graph in `model_directory` fails or differs from `network`."""
    torch_backend = TorchBackend(network)
    onnx_backend = OnnxBackend(model_directory, len(network.layers))
    full_model = open_session((model_directory / FULL_MODEL_FILE).read_bytes())
    rng = np.random.default_rng(0)
    for case in _CASES:
        check_strict_tolerance = partial(check_output, case.name, TOLERANCE)
        check_loose_tolerance = partial(check_output, case.name, case.loose_tolerance)
        x = case.feature_scale * rng.standard_normal((case.node_count, input_width), np.float32)
        block = _generate_block(network.layers[0], case.node_count, case.max_degree, rng)
        tables = [torch_backend.compute_first_rows(x, block.degrees)]
        check_strict_tolerance(
            describe_layer(network, 0), partial(onnx_backend.compute_first_rows, x, block.degrees), tables[0]
        )
        for index, layer in enumerate(network.layers):
            arguments = index, tables[-1], np.arange(case.node_count), block
            description = describe_layer(network, index)
            tables.append(torch_backend.compute_next_rows(*arguments))
            check_strict_tolerance(
                description, partial(onnx_backend.compute_next_rows, *arguments), tables[-1]
            )
            if has_neighbor_weights(layer):
                expected_weights = torch_backend.compute_neighbor_weights(*arguments)
                check_loose_tolerance(
                    description, partial(onnx_backend.compute_neighbor_weights, *arguments), expected_weights
                )
        embeddings = tables.pop()
        check_loose_tolerance("the model", partial(onnx_backend.embed_unseen, x, tables, block), embeddings)
        check_loose_tolerance(
            FULL_MODEL_FILE, partial(full_model.run, None, {"x": x, **block._asdict()}), embeddings
        )
        if network.head:
            check_loose_tolerance(
                "the head",
                partial(onnx_backend.predict_labels, embeddings),
                torch_backend.predict_labels(embeddings),
            )


def _generate_block(layer: Layer, node_count: int, max_degree: int, rng: np.random.Generator) -> Block:
    """Returns random neighbor lists for `layer`. The first node has `max_degree` neighbors."""
    slot_count = layer.shape.slots
    degrees = np.append(max_degree, rng.integers(0, max_degree + 1, node_count - 1))
    width = max(max_degree, 1)
    block_shape = (node_count, width)
    edge_weights = (np.arange(width) < degrees[:, None]) * (
        rng.uniform(0.1, 5, block_shape) if layer.shape.weighted else 1
    )
    slot_mask = rng.integers(0, slot_count, block_shape)[:, None, :] == np.arange(slot_count)[:, None]
    channels = [edge_weights[:, None, :] * slot_mask]
    if layer.channels > slot_count:  # the first extra channel is a distance or an age
        channels.append((rng.integers(1, FAR + 1, block_shape) * (edge_weights > 0))[:, None])
        channels.append(rng.random((node_count, layer.channels - slot_count - 1, width)))
    weights = np.concatenate(channels, axis=1, dtype=np.float32)
    return Block(rng.integers(0, node_count, block_shape), weights, degrees[:, None].astype(np.float32))


def check_output(
    case_name: str,
    tolerance: float,
    description: str,
    compute_output: Callable[[], FloatArray],
    expected_output: FloatArray,
) -> None:
    """Raises `ExportError` unless `compute_output` returns `expected_output`, to within `tolerance`."""
    try:
        actual_output = np.reshape(compute_output(), expected_output.shape)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise ExportError(
            f"{description} fails in ONNX Runtime on the test case '{case_name}': {error}"
        ) from error
    max_difference = np.abs(actual_output - expected_output).max()
    limit = tolerance * max(1, np.abs(expected_output).max())
    if not max_difference <= limit:  # also rejects NaN
        raise ExportError(
            f"{description} was exported incorrectly: on the test case '{case_name}', "
            f"ONNX and torch differ by {max_difference:.3g} (limit {limit:.3g})"
        )
