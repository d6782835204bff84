"""Converts subgraphs and whole graphs, which are given as arrays, to requests."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nodekin.encoding.features import write_features, write_vectors
from nodekin.encoding.values import compact_broadcast
from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Graph
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import UNSET_WEIGHT

SPLIT_NODES = 8192  # a batch with more nodes is split into several requests, at graph boundaries


def to_row_indexes(values: ArrayLike, parameter: str, node_count: int) -> NDArray[np.int64]:
    """Returns `values` as int64 indexes, after checking that all are in range(node_count)."""
    indexes = np.asarray(values)
    if indexes.size and indexes.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{parameter} must have an integer dtype, got {indexes.dtype}")
    if indexes.size and not 0 <= indexes.min() <= indexes.max() < node_count:
        raise InvalidArgumentError(
            f"{parameter} holds rows from {indexes.min()} to {indexes.max()}; "
            f"expected indexes from 0 and below the node count, {node_count}"
        )
    return indexes.astype(np.int64)


def to_edge_index(edge_index: ArrayLike, node_count: int) -> NDArray[np.int64]:
    """Returns `edge_index` as a validated int64 array [2, edges]."""
    indexes = to_row_indexes(edge_index, "edge_index", node_count)
    if indexes.size and (indexes.ndim != 2 or len(indexes) != 2):
        raise InvalidArgumentError(f"edge_index must have the shape [2, edges], got {list(indexes.shape)}")
    return indexes.reshape(2, -1)


def write_subgraph_features(message: pb.Nodes, x: Any) -> None:
    """Writes the node count and the features. `x` is [nodes, width], or has a sequence per column name."""
    if hasattr(x, "items"):  # a mapping or a pandas DataFrame
        columns = dict(x.items())
        if len(lengths := {len(values) for values in columns.values()}) != 1:
            raise InvalidArgumentError(f"the columns of x must have equal lengths, got {sorted(lengths)}")
        message.count = lengths.pop()
        # None is omitted, because the column may exist only in the type of another row.
        row_features = (
            {name: value for name, value in zip(columns, row) if value is not None}
            for row in zip(*columns.values())
        )
        write_features(message, row_features)
        return
    rows = np.asarray(x)
    if rows.ndim != 2:
        raise InvalidArgumentError(f"x must have the shape [nodes, width], got {list(rows.shape)}")
    message.count = len(rows)
    if rows.size:
        write_vectors(message.features.add().vectors, rows)


def build_graph_requests(graphs: Iterable[Any], pool: bool) -> list[pb.EmbedRequest]:
    """Returns one or more requests for `graphs`: each a `Graph`, a tuple of its fields, or PyG's `Data`."""
    if hasattr(graphs, "to_data_list"):  # PyG's Batch
        graphs = graphs.to_data_list()
    batches: list[list[tuple[Graph, int]]] = [[]]
    batch_node_count = 0
    for graph in map(_to_graph, graphs):
        x: Any = graph.x
        types = () if isinstance(graph.type, str | None) else graph.type
        # A graph with no feature columns has one node per entry of `type`.
        node_count = len(next(iter(dict(x.items()).values()), types) if hasattr(x, "items") else x)
        if batches[-1] and batch_node_count + node_count > SPLIT_NODES:
            batches.append([])
            batch_node_count = 0
        batches[-1].append((graph, node_count))
        batch_node_count += node_count
    return [_build_request(batch, pool) for batch in batches]


def _to_graph(value: Any) -> Graph:
    if isinstance(value, tuple | list):
        return Graph(*value)
    if not hasattr(value, "edge_index"):
        raise InvalidArgumentError(
            f"`graphs` contains {value!r:.60}, but a graph is a tuple (x, edge_index), a Graph or PyG's Data"
        )
    x = np.empty((value.num_nodes, 0)) if value.x is None else value.x
    return Graph(x, [] if value.edge_index is None else value.edge_index, getattr(value, "edge_weight", None))


def _build_request(batch: list[tuple[Graph, int]], pool: bool) -> pb.EmbedRequest:
    """Returns the request for `batch`, whose entries are (graph, node count)."""
    request = pb.EmbedRequest(graphs=pb.Graphs(sizes=[node_count for _, node_count in batch], pool=pool))
    nodes = request.nodes
    types: list[str] = []
    relations: list[str] = []
    weights: list[float] = []
    row_offset = 0
    for graph, node_count in batch:
        sources, targets = (to_edge_index(graph.edge_index, node_count) + row_offset).tolist()
        nodes.links.sources.extend(sources)
        nodes.links.targets.extend(targets)
        edge_count = len(sources)
        types += _broadcast_values("" if graph.type is None else graph.type, node_count, "type")
        relations += _broadcast_values(
            "" if graph.relations is None else graph.relations, edge_count, "relations"
        )
        graph_weights = (
            UNSET_WEIGHT if graph.weights is None else np.asarray(graph.weights, np.float64).tolist()
        )
        weights += _broadcast_values(graph_weights, edge_count, "weights")
        row_offset += node_count
    write_subgraph_features(
        nodes, _concatenate_features([graph.x for graph, _ in batch], request.graphs.sizes)
    )
    nodes.types.extend(compact_broadcast(types, ""))
    nodes.links.relations.extend(compact_broadcast(relations, ""))
    nodes.links.weights.extend(compact_broadcast(weights, UNSET_WEIGHT))
    return request


def _broadcast_values(values: Any, expected_count: int, field: str) -> list[Any]:
    """Returns a list of `expected_count` values, repeating `values` if it is a scalar."""
    entries = [values] * expected_count if isinstance(values, str | float) else list(values)
    if len(entries) != expected_count:
        raise InvalidArgumentError(
            f"`{field}` of a graph has {len(entries)} entries, expected {expected_count}"
        )
    return entries


def _concatenate_features(graph_features: list[Any], node_counts: Iterable[int]) -> Any:
    """Returns the `x` of all graphs as one `x`. A column that a graph lacks is None in its rows."""
    mapping_count = sum(hasattr(x, "items") for x in graph_features)
    if not mapping_count:
        return np.concatenate([np.asarray(x) for x in graph_features]) if graph_features else np.empty((0, 0))
    if mapping_count < len(graph_features):
        raise InvalidArgumentError(
            f"`x` is a mapping in {mapping_count} of {len(graph_features)} graphs; "
            "pass it in one way for all graphs, either as an array or as a mapping of column names"
        )
    column_names = dict.fromkeys(name for x in graph_features for name, _ in x.items())
    if not column_names:
        return np.empty((sum(node_counts), 0))
    return {
        name: [
            value
            for x, node_count in zip(graph_features, node_counts)
            for value in _broadcast_values(x.get(name, [None] * node_count), node_count, name)
        ]
        for name in column_names
    }
