"""Removes held-out nodes and events from a graph, so that a store or a training run cannot read them."""

from dataclasses import replace

import numpy as np

from nodekin_graph.arrays import BoolArray, IndexArray
from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph, select_max_by_key
from nodekin_graph.ids import IdTable
from nodekin_models.data.targets import compute_pair_keys


def with_edge_events(graph: Graph, events: Events | None) -> Graph:
    """Returns `graph` with only those of `events` that belong to its edges, and none below `min_weight`."""
    if events is not None:
        pair_keys = compute_pair_keys(graph.schema, events)
        has_edge = np.zeros(len(pair_keys), np.bool_)
        for relation_index, edges in enumerate(graph.edges):
            in_relation = events.relations == relation_index
            has_edge[in_relation] = np.isin(pair_keys[in_relation], compute_pair_keys(graph.schema, edges))
        events = events.select(has_edge)
    return replace(graph, events=events, excluded_edges={})


def extract_subgraph(graph: Graph, node_mask: BoolArray) -> Graph:
    """Returns a graph of only the nodes in `node_mask`, with their features, edges and events.

    Nodes are numbered by id hash, so the result does not depend on the removed nodes or on the row order.
    """
    schema = graph.schema
    nodes_by_type, columns, listed_counts = [], [], []
    for table, start, stop in zip(graph.columns, graph.bounds, graph.bounds[1:]):
        rows = np.flatnonzero(node_mask[start:stop])
        rows = rows[np.lexsort((graph.ids.hashes[start + rows], rows >= table.num_rows))]
        listed_rows = rows[rows < table.num_rows]
        nodes_by_type.append(start + rows)
        columns.append(table.take(listed_rows) if table.num_columns else table.slice(0, len(listed_rows)))
        listed_counts.append(len(listed_rows))
    nodes = np.concatenate(nodes_by_type)
    ids = IdTable.create_empty(schema.type_names)
    new_indexes = np.full(graph.count, -1)
    new_indexes[nodes] = ids.add_ids(graph.ids.get_packed_ids(nodes), graph.ids.types[nodes])

    def extract_edges(relation_index: int, edges: Edges) -> Edges:
        symmetric = schema.is_symmetric(schema.relations[relation_index])
        return select_max_by_key(_renumber_rows(edges, new_indexes), None, symmetric)

    return Graph(
        schema,
        ids,
        np.cumsum([0, *map(len, nodes_by_type)]).tolist(),
        columns,
        [extract_edges(relation_index, edges) for relation_index, edges in enumerate(graph.edges)],
        tuple(listed_counts),
        events=None if graph.events is None else _renumber_rows(graph.events, new_indexes),
        excluded_edges={
            relation_index: extract_edges(relation_index, edges)
            for relation_index, edges in graph.excluded_edges.items()
        },
    )


def _renumber_rows[Rows: (Edges, Events)](rows: Rows, new_indexes: IndexArray) -> Rows:
    """Replaces each endpoint by its entry in `new_indexes`, and removes the rows in which one is -1."""
    rows = rows._replace(sources=new_indexes[rows.sources], targets=new_indexes[rows.targets])
    return rows.select((rows.sources >= 0) & (rows.targets >= 0))
