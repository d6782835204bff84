"""Extracts ONNX graphs from a larger graph, and chains them into a complete model."""

import re
from collections.abc import Sequence

import onnx
import onnx.compose
import onnx.utils
import onnx_ir
from onnx_ir.passes import common as passes

from nodekin_graph.backends.onnx.cpu import OUTPUT_NAME

_SHARED_INPUTS = ("x", "neighbors", "weights", "degrees")


def extract_graph(
    extractor: onnx.utils.Extractor, input_names: dict[str, str], output_name: str
) -> onnx.ModelProto:
    """Returns the subgraph that computes one output. `input_names` maps old input names to new ones."""
    model = extractor.extract_model(list(input_names), [output_name])
    _rename_values(model.graph, input_names | {output_name: OUTPUT_NAME})
    return _simplify_model(model)


def chain_graphs(
    start_stage: onnx.ModelProto, layer_stages: Sequence[onnx.ModelProto], computes_tables: bool
) -> onnx.ModelProto:
    """Returns a model that feeds each stage's output to the input `own` of the next layer.

    With `computes_tables`, that output also feeds the input `table`. Otherwise layer i's table becomes the
    model input `table_i`.
    """
    model = onnx.ModelProto(ir_version=start_stage.ir_version, opset_import=start_stage.opset_import)
    model.graph.name = "nodekin"
    graph_inputs: dict[str, onnx.ValueInfoProto] = {}
    previous_output = ""
    for stage_index, stage in enumerate([start_stage, *layer_stages]):
        prefix = f"{stage_index}/"
        graph = onnx.compose.add_prefix_graph(stage.graph, prefix)
        new_names = {prefix + name: name for name in _SHARED_INPUTS}
        new_names[prefix + "own"] = previous_output
        new_names[prefix + "table"] = previous_output if computes_tables else f"table_{stage_index - 1}"
        if stage is layer_stages[-1]:
            new_names[prefix + OUTPUT_NAME] = OUTPUT_NAME
        _rename_values(graph, new_names)
        graph_inputs |= {value.name: value for value in graph.input if value.name != previous_output}
        model.graph.node.extend(graph.node)
        model.graph.initializer.extend(graph.initializer)
        previous_output = graph.output[0].name
    model.graph.input.extend(graph_inputs.values())
    model.graph.output.extend(graph.output)
    return _simplify_model(model)


def remove_unused_inputs(model: onnx.ModelProto) -> None:
    """Removes the inputs that no node reads. Each one costs ONNX Runtime about a microsecond per call."""
    used_names = {name for node in model.graph.node for name in node.input}
    for unused_input in [value for value in model.graph.input if value.name not in used_names]:
        model.graph.input.remove(unused_input)


def _rename_values(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = new_names.get(value.name, value.name)


def _simplify_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Merges duplicate computations, and removes the exporter's metadata, which contains local file paths."""
    ir_model = onnx_ir.from_proto(model)
    for pass_class in (
        passes.DeduplicateInitializersPass,
        passes.CommonSubexpressionEliminationPass,
        passes.RemoveUnusedNodesPass,
        passes.ClearMetadataAndDocStringPass,
    ):
        pass_class()(ir_model)
    model = onnx_ir.to_proto(ir_model)
    graph = model.graph
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.ClearField("metadata_props")
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param:  # remove the stage suffix that the export gave each dynamic axis
                axis.dim_param = re.sub(r"_(start|predict|layer\d+)", "", axis.dim_param)
    return model
