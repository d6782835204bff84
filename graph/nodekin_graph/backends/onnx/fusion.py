"""Splits a layer's ONNX graph around its gather, if it only pools the gathered rows.

`gather_reduce.pool_neighbors` then replaces the gather and the pooling between the two graphs.
"""

from collections import defaultdict
from typing import NamedTuple

import onnx
import onnx.utils
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper


class PoolingSplit(NamedTuple):
    """The two parts of a layer, and the pooling between them."""

    before_graph: bytes  # computes the [B, slots, W] coefficients of the neighbors
    after_graph: bytes  # computes the layer's output from its inputs and the pooled rows
    pooled_name: str  # the input of `after_graph` that receives the pooled rows
    is_max: bool  # if False, the pooling is a sum
    column_count: int | None  # set if the layer uses only this many leading columns of a row


class _Pooling(NamedTuple):
    coefficients_name: str
    pooled_name: str
    is_max: bool
    column_count: int | None = None


class _GraphIndex:
    """Finds the producer, the consumers and the constant value of a tensor by its name."""

    def __init__(self, graph: GraphProto) -> None:
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor).tolist()
            for tensor in graph.initializer
            if len(tensor.dims) < 2
        }
        self.producers = {name: node for node in graph.node for name in node.output}
        self._consumers = defaultdict[str, list[NodeProto]](list)
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)

    def find_only_consumer(self, name: str, op_type: str, *arguments: list[int]) -> NodeProto | None:
        """Returns the only consumer of tensor `name`, if it has `op_type`.

        Its inputs from the second onward must start with the constants `arguments`.
        """
        consumers = self._consumers[name]
        if len(consumers) != 1 or consumers[0].op_type != op_type:
            return None
        constants = [self.constants.get(input_name) for input_name in consumers[0].input[1:]]
        return consumers[0] if constants[: len(arguments)] == list(arguments) else None


def split_around_pooling(graph: bytes) -> PoolingSplit | None:
    """Returns the split of a layer whose only use of `table` is a weighted sum or maximum, else None."""
    model = onnx.load_from_string(graph)
    graph_index = _GraphIndex(model.graph)
    if not (gather := graph_index.find_only_consumer("table", "Gather")):
        return None
    pooling = _match_sum_pooling(graph_index, gather.output[0]) or _match_max_pooling(
        graph_index, gather.output[0]
    )
    return _extract_graphs(model, pooling) if pooling else None


def _match_sum_pooling(graph_index: _GraphIndex, rows_name: str) -> _Pooling | None:
    """Matches `coefficients @ rows`."""
    matmul = graph_index.find_only_consumer(rows_name, "MatMul")
    if not matmul or matmul.input[1] != rows_name:
        return None
    return _Pooling(matmul.input[0], matmul.output[0], is_max=False)


def _match_max_pooling(graph_index: _GraphIndex, rows_name: str) -> _Pooling | None:
    """Matches `(rows[:, None] * coefficients[..., None]).max(axis=2)`, and a slice of its leading columns."""
    if not (unsqueeze := graph_index.find_only_consumer(rows_name, "Unsqueeze", [1])):
        return None
    if not (product := graph_index.find_only_consumer(unsqueeze.output[0], "Mul")):
        return None
    if not (reduction := graph_index.find_only_consumer(product.output[0], "ReduceMax", [2])):
        return None
    factor = graph_index.producers.get(product.input[1])
    if (
        not factor
        or factor.op_type != "Unsqueeze"
        or graph_index.constants.get(factor.input[1]) not in ([3], [-1])
    ):
        return None
    if helper.get_node_attr_value(reduction, "keepdims"):
        return None
    # The inputs of Slice are data, starts, ends, axes and steps.
    column_slice = graph_index.find_only_consumer(reduction.output[0], "Slice", [0])
    if column_slice and [graph_index.constants.get(name) for name in column_slice.input[3:]] == [[2], [1]]:
        (column_count,) = graph_index.constants[column_slice.input[2]]
        return _Pooling(factor.input[0], column_slice.output[0], is_max=True, column_count=column_count)
    return _Pooling(factor.input[0], reduction.output[0], is_max=True)


def _extract_graphs(model: ModelProto, pooling: _Pooling) -> PoolingSplit:
    """Extracts the graphs before and after `pooling`, each without its unused inputs."""
    input_names = [graph_input.name for graph_input in model.graph.input]
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3)
        for name in (pooling.coefficients_name, pooling.pooled_name)
    )
    extractor = onnx.utils.Extractor(model)
    before_model = extractor.extract_model(input_names, [pooling.coefficients_name])
    after_model = extractor.extract_model([*input_names, pooling.pooled_name], ["output"])
    for graph in (before_model.graph, after_model.graph):
        used_names = {name for node in graph.node for name in node.input} | {pooling.coefficients_name}
        for unused_input in [value for value in graph.input if value.name not in used_names]:
            graph.input.remove(unused_input)
    return PoolingSplit(
        before_model.SerializeToString(),
        after_model.SerializeToString(),
        pooling.pooled_name,
        pooling.is_max,
        pooling.column_count,
    )
