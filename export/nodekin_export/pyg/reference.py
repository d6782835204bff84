"""Calls the source PyG model, and generates the graphs on which it is traced and verified."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import MessagePassing

from nodekin_export.onnx_export import ExportError
from nodekin_export.pyg.hetero import find_edge_types, get_channel_edge_type, infer_hetero_schema
from nodekin_export.pyg.tracer import Call, Tracer
from nodekin_graph.graph import Edges, Graph, merge_duplicate_edges
from nodekin_graph.ids import IdTable, pack_ids
from nodekin_graph.parsing import to_matrix, to_vector_array
from nodekin_graph.schema import DEFAULT_RELATION, DEFAULT_TYPE, Column, NodeType, Relation, Schema

NODES_PER_TYPE = 120

type LayerList = Sequence[Callable[..., Tensor]]


class _SequentialModel(nn.Module):
    """Applies modules and functions in order. Convolutions also receive the edges."""

    def __init__(self, steps: LayerList) -> None:
        super().__init__()
        self._steps = list(steps)
        self.layers = nn.ModuleDict(
            {str(index): step for index, step in enumerate(steps) if isinstance(step, nn.Module)}
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        edge_arguments = [edge_index] if edge_weight is None else [edge_index, edge_weight]
        for step in self._steps:
            x = step(x, *edge_arguments) if isinstance(step, MessagePassing) else step(x)
        return x


class ReferenceModel:
    """A copy of the source model, on the CPU in evaluation mode. The caller's model is not modified."""

    def __init__(self, model: nn.Module | LayerList) -> None:
        if not isinstance(model, nn.Module | Sequence):
            raise ExportError(
                f"from_pyg expects a torch module or a list of modules, got {type(model).__name__}"
            )
        if isinstance(model, Sequence | nn.ModuleList):
            model = _SequentialModel(list(model))
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding):
                raise ExportError(
                    f"{name}, an Embedding, cannot be imported, because it has no row for a new node. Import "
                    "the "
                    "module that contains the convolutions, and provide its input as the feature column x"
                )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ExportError("the model has lazy parameters of unknown size; train it or run it once first")
        self._model = copy.deepcopy(model).cpu().float().eval()
        for module in self._model.modules():
            if getattr(module, "cached", False):  # it would keep using the training graph's edges
                module.__dict__.update(cached=False, _cached_edge_index=None, _cached_adj_t=None)
        self.conv_types = find_edge_types(self._model)  # empty unless the model comes from `to_hetero`

    def list_candidate_schemas(self, directed: bool) -> list[Schema]:
        """Returns the schemas that the model might accept.

        A homogeneous model's input width may be that of any of its matrices, so the caller tries each one.
        """
        if self.conv_types:
            return [infer_hetero_schema(self._model, self.conv_types, directed)]
        widths = dict.fromkeys(matrix.shape[1] for matrix in self._model.parameters() if matrix.dim() == 2)
        relations = (Relation(DEFAULT_TYPE, DEFAULT_RELATION, DEFAULT_TYPE),)
        return [
            Schema((NodeType(DEFAULT_TYPE, (Column("x", "vector", width),)),), relations) for width in widths
        ]

    def trace_model(self, graph: Graph) -> dict[str, Call]:
        """Runs the model, and returns the call that produced each node type's embeddings."""
        x = _get_features(graph)
        tracer = Tracer(dict(self._model.named_modules()), list(x.values()))
        outputs = tracer.run(lambda: self._run_forward(graph, x))
        return {name: call for name, output in outputs.items() if (call := tracer.get_producer(output))}

    def embed_nodes(self, graph: Graph) -> Tensor:
        """Returns the model's embeddings of all nodes, in graph order."""
        outputs = self._run_forward(graph, _get_features(graph))
        return torch.cat([outputs[name] for name in graph.schema.type_names])

    def _run_forward(self, graph: Graph, x: dict[str, Tensor]) -> dict[str, Tensor]:
        edge_types = list(dict.fromkeys(self.conv_types.values()))
        edge_indices: dict[tuple[str, ...], Tensor] = {}
        edge_weights = None
        for channel in graph.schema.channels:
            relation, edges = graph.schema.relations[channel.relation], graph.edges[channel.relation]
            endpoints = (edges.sources, edges.targets) if channel.forward else (edges.targets, edges.sources)
            edge_index = np.stack(endpoints) % NODES_PER_TYPE
            rows = np.arange(len(edges.weights))
            if graph.schema.is_symmetric(relation):
                needs_reverse = edge_index[0] != edge_index[1]
                rows = np.append(rows, np.flatnonzero(needs_reverse))
                edge_index = np.hstack([edge_index, edge_index[::-1, needs_reverse]])
            order = np.argsort(edge_index[1])
            edge_type = get_channel_edge_type(channel, graph.schema, edge_types)
            edge_indices[tuple(edge_type)] = torch.from_numpy(edge_index[:, order].copy())
            edge_weights = torch.from_numpy(edges.weights[rows[order]]) if relation.weight_column else None
        output = self._model(*self._build_arguments(x, edge_indices, edge_weights))
        if isinstance(output, tuple | list):
            raise ExportError(f"it returns several values ({len(output)}); expected only the embeddings")
        return output if self.conv_types else {DEFAULT_TYPE: output}

    def _build_arguments(
        self, x: dict[str, Tensor], edge_indices: dict[tuple[str, ...], Tensor], edge_weights: Tensor | None
    ) -> list[Any]:
        """Returns positional arguments that fit the signature of the model's `forward`."""
        parameters = inspect.signature(self._model.forward).parameters.values()
        if len(parameters) == 1 and self.conv_types:
            stores: dict[Any, Any] = {name: {"x": features} for name, features in x.items()}
            stores |= {
                edge_type: {"edge_index": edge_index} for edge_type, edge_index in edge_indices.items()
            }
            return [HeteroData(stores)]
        arguments: list[Any] = (
            [x, edge_indices] if self.conv_types else [x[DEFAULT_TYPE], *edge_indices.values()]
        )
        if len(parameters) == 1:
            return [Data(*arguments, edge_attr=edge_weights, edge_weight=edge_weights)]
        if edge_weights is not None:
            arguments.append(edge_weights)
        required_count = sum(
            parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            for parameter in parameters
        )
        return arguments + [None] * (required_count - len(arguments))


def _get_features(graph: Graph) -> dict[str, Tensor]:
    return {
        name: torch.tensor(to_matrix(table["x"].combine_chunks()))
        for name, table in zip(graph.schema.type_names, graph.columns)
    }


def generate_test_graph(schema: Schema, rng: np.random.Generator) -> Graph:
    """Returns a random graph. In each relation, node 0 is a hub, 1 has a self-edge, the last has no edge."""
    ids = IdTable.create_empty(schema.type_names)
    type_offsets = [NODES_PER_TYPE * index for index in range(len(schema.node_types) + 1)]
    columns, edges_by_relation = [], []
    for type_index, node_type in enumerate(schema.node_types):
        ids.add_ids(
            pack_ids(list(map(str, range(NODES_PER_TYPE)))), np.full(NODES_PER_TYPE, type_index, np.uint8)
        )
        x = rng.standard_normal((NODES_PER_TYPE, node_type.columns[0].width), np.float32)
        columns.append(pa.table({"x": to_vector_array(x)}))
    connected_node_count = NODES_PER_TYPE - 1
    hub_edges = np.stack([np.arange(connected_node_count), np.zeros(connected_node_count, np.int64)])
    for relation in schema.relations:
        endpoints = np.hstack(
            [rng.integers(connected_node_count, size=(2, 2 * NODES_PER_TYPE)), hub_edges, [[1], [1]]]
        )
        sources = endpoints[0] + type_offsets[schema.get_type_index(relation.source)]
        targets = endpoints[1] + type_offsets[schema.get_type_index(relation.target)]
        edges = Edges(sources, targets, np.ones(len(sources), np.float32))
        edges = merge_duplicate_edges(edges, False, schema.is_symmetric(relation))
        if relation.weight_column:
            edges.weights[:] = np.where(
                edges.sources == edges.targets, 1, rng.uniform(0.2, 3, len(edges.weights))
            )
        edges_by_relation.append(edges)
    return Graph(schema, ids, type_offsets, columns, edges_by_relation)
