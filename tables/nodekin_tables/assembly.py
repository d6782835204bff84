"""Assembles a set of tables into a Graph: assigns node indexes, and reads the columns and the edges."""

from dataclasses import replace

import numpy as np

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph
from nodekin_graph.ids import IdTable
from nodekin_graph.schema import Schema
from nodekin_tables.aggregation import aggregate_rows, concatenate_times
from nodekin_tables.edges import MISSING_END_HINT, EdgeFile, RelationRows
from nodekin_tables.id_validation import (
    EndNodes,
    require_complete_joins,
    require_id_overlap,
    validate_id_column,
)
from nodekin_tables.ids import add_ids
from nodekin_tables.nodes import add_nodes, read_columns
from nodekin_tables.table_set import TableSet


def assemble_graph(schema: Schema, table_set: TableSet, partial: bool) -> Graph:
    """Returns the graph of `table_set`. Nodes are ordered by type; those with a table row come first."""
    ids = IdTable.create_empty(schema.type_names)
    bounds = [0]
    listed_counts = []
    end_nodes: EndNodes = {}
    for type_index, type_name in enumerate(schema.type_names):
        listed_counts.append(_add_type_ids(ids, type_index, type_name, table_set, partial, end_nodes))
        bounds.append(ids.count)
    columns = [
        read_columns(node_type.columns, table_set.node_files[node_type.name], listed_count)
        for node_type, listed_count in zip(schema.node_types, listed_counts)
    ]
    graph = Graph(schema, ids, bounds, columns, [], tuple(listed_counts))
    add_rows = _add_event_rows if schema.temporal else _add_edge_rows
    return add_rows(graph, table_set.edge_files, end_nodes)


def _add_event_rows(graph: Graph, edge_files: list[EdgeFile], end_nodes: EndNodes) -> Graph:
    """Returns `graph` with an event for each row, and with the edges derived from the events."""
    for edge_file in edge_files:
        _validate_temporal_columns(edge_file)
    return graph.with_events(_collect_events(graph, _read_rows(graph.schema, edge_files, end_nodes)))


def _add_edge_rows(graph: Graph, edge_files: list[EdgeFile], end_nodes: EndNodes) -> Graph:
    """Returns `graph` with the rows aggregated into edges, and with the events of its timed relations."""
    schema = graph.schema
    rows_by_relation = _read_rows(schema, edge_files, end_nodes)
    events = _collect_events(graph, rows_by_relation) if schema.keeps_events else None
    for relation_index in range(len(schema.relations)):
        _add_relation(graph, relation_index, rows_by_relation.pop(relation_index))
    return replace(graph, events=events)


def _add_type_ids(
    ids: IdTable, type_index: int, type_name: str, table_set: TableSet, partial: bool, end_nodes: EndNodes
) -> int:
    """Adds one type's nodes to `ids`, and its end columns to `end_nodes`. Returns its listed node count."""
    node_files = table_set.node_files[type_name]
    listed_count = add_nodes(ids, type_index, node_files)
    listed_stop = ids.count
    type_end_nodes = {
        (edge_file, end): add_ids(ids, type_index, edge_file.file, name, MISSING_END_HINT)
        for edge_file in table_set.edge_files
        for end, name in enumerate(edge_file.end_columns)
        if edge_file.end_types[end] == type_name
    }
    for table, name in table_set.get_id_columns(type_name):
        validate_id_column(ids, type_index, table.file, name)
    if partial:
        require_complete_joins(node_files, listed_count)
    elif type_end_nodes:
        require_id_overlap(ids, node_files, listed_stop, type_end_nodes)
    end_nodes.update(type_end_nodes)
    return listed_count


def _read_rows(
    schema: Schema, edge_files: list[EdgeFile], end_nodes: EndNodes
) -> dict[int, list[RelationRows]]:
    """Returns each table's rows by relation index. It empties `end_nodes`, to free their memory."""
    rows_by_relation: dict[int, list[RelationRows]] = {
        relation_index: [] for relation_index in range(len(schema.relations))
    }
    for edge_file in edge_files:
        sources, targets = end_nodes.pop((edge_file, 0)), end_nodes.pop((edge_file, 1))
        for relation_index, rows in edge_file.read_rows(sources, targets, schema).items():
            rows_by_relation[relation_index].append(rows)
    return rows_by_relation


def _validate_temporal_columns(edge_file: EdgeFile) -> None:
    path = edge_file.file.path
    if not edge_file.time_column:
        raise InputError(f"{path} has no time column, which a temporal model needs; pass --time COLUMN")
    if edge_file.weight_column:
        raise InputError(
            f"{path}: a temporal model takes no --weight, got "
            f"{quote_value(edge_file.weight_column)}; pass that column as an --event-feature"
        )


def _collect_events(graph: Graph, rows_by_relation: dict[int, list[RelationRows]]) -> Events:
    """Returns the distinct events. The rows of a table without times are only edges."""
    schema = graph.schema
    batches = [Events.create_empty(len(schema.event_columns))]
    for relation_index, rows_by_table in rows_by_relation.items():
        for edges, times, features in rows_by_table:
            if times is not None and schema.timed_relations[relation_index]:
                batches.append(
                    Events(edges.sources, edges.targets, np.full(len(times), relation_index), times, features)
                )
    return Events._make(map(np.concatenate, zip(*batches))).remove_duplicates(schema, graph.ids.hashes)[0]


def _add_relation(graph: Graph, relation_index: int, rows_by_table: list[RelationRows]) -> None:
    """Adds the edges and the excluded edges of `relation_index` to `graph`. It empties `rows_by_table`."""
    schema = graph.schema
    relation = schema.relations[relation_index]
    rows = Edges.concatenate([table_rows.edges for table_rows in rows_by_table])
    times = concatenate_times(relation, [table_rows.times for table_rows in rows_by_table])
    rows_by_table.clear()
    edges, is_below_min_weight = aggregate_rows(schema, relation, graph.ids, rows, times)
    edge_selector = slice(None) if is_below_min_weight is None else ~is_below_min_weight
    graph.edges.append(edges.select(edge_selector))
    if is_below_min_weight is not None:
        graph.excluded_edges[relation_index] = edges.select(is_below_min_weight)
