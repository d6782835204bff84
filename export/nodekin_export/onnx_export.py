"""Exports a network's stages as ONNX graphs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import onnx
import onnx.utils
import torch
from torch import Tensor, nn

from nodekin_export.onnx_compose import chain_graphs, extract_graph, remove_unused_inputs
from nodekin_export.stages import Shape, Stage, list_stages
from nodekin_graph.backends.onnx.cpu import (
    FULL_MODEL_FILE,
    OPSET,
    START_FILE,
    UNSEEN_NODE_FILE,
    get_layer_file_name,
)
from nodekin_graph.errors import UserError
from nodekin_models.network import Network

# These operators are slow, nondeterministic on CUDA, exported incorrectly, or incompatible with CUDA graphs.
UNSUPPORTED_OPERATORS = {"Scatter", "ScatterElements", "ScatterND", "If", "Loop", "Scan", "NonZero", "Unique"}
# The exporter would merge dynamic axes whose example sizes are equal, and make an axis of size 1 static.
_EXAMPLE_SIZES = {"nodes": 3, "width": 5, "rows": 7}


class ExportError(UserError):
    """A model cannot be exported or imported, or the result differs from the original."""


class _CombinedStages(nn.Module):
    """Runs all the stages in one `forward`, because each export has a high fixed cost."""

    def __init__(self, network: Network, stages: list[Stage]) -> None:
        super().__init__()
        self.network = network
        self.stages = stages

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        remaining_inputs = iter(inputs)
        # Without the clone, an output that is identical to an input would rename that input.
        return [
            output.clone()
            for stage in self.stages
            for output in stage.function(self.network, *islice(remaining_inputs, len(stage.inputs)))
        ]


def export_graphs(network: Network, input_width: int, embedding_width: int, output_directory: Path) -> None:
    """Writes one ONNX file for each stage, one for embedding unseen nodes, and one for the complete model."""
    stages = list_stages(network, input_width, embedding_width)
    try:
        graphs = _export_stages(network, stages)
    except ExportError:
        for stage in stages:  # exporting them separately makes the error name the stage that fails
            _export_stages(network, [stage])
        raise
    layer_graphs = [graphs[get_layer_file_name(index)] for index in range(len(network.layers))]
    graphs[UNSEEN_NODE_FILE] = chain_graphs(graphs[START_FILE], layer_graphs, computes_tables=False)
    full_model = chain_graphs(graphs[START_FILE], layer_graphs, computes_tables=True)
    (output_directory / FULL_MODEL_FILE).write_bytes(full_model.SerializeToString())
    for file_name, graph in graphs.items():
        remove_unused_inputs(graph)
        (output_directory / file_name).write_bytes(graph.SerializeToString())


def _export_stages(network: Network, stages: list[Stage]) -> dict[str, onnx.ModelProto]:
    """Returns the stages' graphs by file name."""
    extractor = onnx.utils.Extractor(_export_combined_graph(network, stages))
    graphs = {}
    for stage in stages:
        input_names = {_qualify_input_name(stage, name): name for name in stage.inputs}
        for file_name in stage.file_names:
            graphs[file_name] = extract_graph(extractor, input_names, file_name)
            if unsupported_operators := UNSUPPORTED_OPERATORS & {
                node.op_type for node in graphs[file_name].graph.node
            }:
                raise ExportError(
                    f"{stage.description} exports to the unsupported ONNX operators "
                    f"{', '.join(sorted(unsupported_operators))}; "
                    "use no scatter, no control flow and no data-dependent shapes"
                )
    return graphs


def _export_combined_graph(network: Network, stages: list[Stage]) -> onnx.ModelProto:
    shapes = {
        _qualify_input_name(stage, name): shape for stage in stages for name, shape in stage.inputs.items()
    }
    try:
        with _suppress_warnings():
            program = torch.onnx.export(
                _CombinedStages(network, stages).eval(),
                tuple(_create_example_input(name, shape) for name, shape in shapes.items()),
                input_names=list(shapes),
                output_names=[name for stage in stages for name in stage.file_names],
                dynamic_shapes=(tuple(_get_dynamic_axes(name, shape) for name, shape in shapes.items()),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"{stages[0].description} cannot be exported to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _qualify_input_name(stage: Stage, name: str) -> str:
    return f"{stage.file_names[0]}:{name}"


def _create_example_input(name: str, shape: Shape) -> Tensor:
    sizes = [_EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in shape]
    return torch.zeros(sizes, dtype=torch.int64 if name.endswith("neighbors") else torch.float32)


def _get_dynamic_axes(qualified_name: str, shape: Shape) -> dict[int, str]:
    """Returns axis names with a stage suffix. Otherwise a stage could read a size from another's input."""
    suffix = "".join(filter(str.isalnum, qualified_name.partition(".")[0]))
    return {axis: f"{size}_{suffix}" for axis, size in enumerate(shape) if isinstance(size, str)}


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Hides the exporter's irrelevant warnings, such as the one that torchvision is not installed."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
