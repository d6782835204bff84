"""Rewrites the stages' graphs for tables in device memory. The model's operators are not changed."""

import onnx
from onnx import TensorProto, helper

from nodekin_graph.backends.onnx.cpu import OPSET, OUTPUT_NAME


def add_self_gather(graph: bytes) -> bytes:
    """Replaces a layer's input `own`, the nodes' rows, with the input `nodes` and a gather from `table`."""
    model = onnx.load_from_string(graph)
    for graph_input in model.graph.input:
        if graph_input.name == "own":
            graph_input.CopyFrom(helper.make_tensor_value_info("nodes", TensorProto.INT64, ["nodes"]))
            model.graph.node.insert(0, helper.make_node("Gather", ["table", "nodes"], ["own"], "self rows"))
    return model.SerializeToString()


def convert_tables_to_float16(graph: bytes) -> bytes:
    """Makes the unseen-node graph accept float16 tables. Gathered rows are cast to float32."""
    model = onnx.load_from_string(graph)
    table_inputs = {
        graph_input.name: graph_input
        for graph_input in model.graph.input
        if graph_input.name.startswith("table_")
    }
    for graph_input in table_inputs.values():
        graph_input.type.tensor_type.elem_type = TensorProto.FLOAT16
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Gather" and node.input[0] in table_inputs:
            rows_name = node.output[0]
            node.output[0] = f"{rows_name}/half"
            cast = helper.make_node("Cast", node.output[:], [rows_name], to=TensorProto.FLOAT)
            model.graph.node.insert(index + 1, cast)
    model.graph.ClearField("value_info")
    return model.SerializeToString()


def build_scatter_graph(half: bool) -> bytes:
    """Builds a graph for `table[nodes] = rows`. With distinct `nodes`, the scatter is deterministic."""
    element_type = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    graph_inputs = [
        helper.make_tensor_value_info("table", element_type, ["rows", "width"]),
        helper.make_tensor_value_info("nodes", TensorProto.INT64, ["nodes", 1]),
        helper.make_tensor_value_info("rows", element_type, ["nodes", "width"]),
    ]
    graph_output = helper.make_tensor_value_info(OUTPUT_NAME, element_type, ["rows", "width"])
    node = helper.make_node("ScatterND", [graph_input.name for graph_input in graph_inputs], [OUTPUT_NAME])
    graph = helper.make_graph([node], "write", graph_inputs, [graph_output])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return model.SerializeToString()
