"""Reads the columns that only training and evaluation need: labels, the split, and graph membership."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import IndexArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.graph import Graph
from nodekin_graph.labels import VALIDATION_MARKS, Labels, parse_label_lists
from nodekin_graph.parsing import TEXT_TYPE, parse_strings
from nodekin_tables.config import Tables
from nodekin_tables.ids import parse_ids
from nodekin_tables.nodes import gather_column
from nodekin_tables.table_file import Parser, TableFile
from nodekin_tables.table_set import TableSet


def add_training_columns(
    graph: Graph, tables: Tables, table_set: TableSet, with_labels: bool, validate_split: bool
) -> Graph:
    """Returns `graph` with the `groups`, `held_out` and, if `with_labels`, `labels` that `tables` names.

    A value in the table of `tables.graphs` applies to every node of that small graph.
    """
    graphs_file = table_set.graphs_file
    graph_rows = splits = None

    def read_node_values(name: str, parser: Parser, data_type: pa.DataType) -> pa.Array:
        if graphs_file and graph_rows is not None and graphs_file.find_column(name):
            values = pa.chunked_array(graphs_file.parse_chunks(name, parser), data_type)
            return values.combine_chunks().take(graph_rows)
        chunks = []
        for node_files, node_count in zip(table_set.node_files.values(), np.diff(graph.bounds).tolist()):
            chunks += gather_column(node_files, node_count, name, parser, data_type).chunks
        return pa.chunked_array(chunks, data_type).combine_chunks()

    if tables.graph:
        graph_ids = read_node_values(tables.graph, parse_strings, TEXT_TYPE)
        graph = replace(graph, groups=_assign_groups(graph, graph_ids, tables.graph))
        graph_rows = _find_graph_rows(graphs_file, graph_ids, tables.graph) if graphs_file else None
    elif graphs_file:
        raise InputError(
            f"--graphs {graphs_file.path} needs the node column that names each node's graph; "
            "pass --graph COLUMN"
        )
    if tables.split:
        splits = read_node_values(tables.split, _parse_splits, pa.string())
        graph = replace(graph, held_out=np.asarray(pc.equal(splits, "test").fill_null(False)))
        if validate_split:
            _require_evaluation_rows(splits, tables.split)
    if tables.label and with_labels:
        label_lists = read_node_values(tables.label, parse_label_lists, pa.list_(pa.string()))
        graph = replace(graph, labels=Labels(label_lists, splits))
    return graph


def _parse_splits(values: pa.Array) -> pa.Array:
    return pc.utf8_lower(parse_strings(values, pa.string()))


def _assign_groups(graph: Graph, graph_ids: pa.Array, column_name: str) -> IndexArray:
    """Returns the index of each node's small graph. Each node needs one, and no edge may join two."""
    if graph_ids.null_count:
        (node_id,) = graph.ids.get_ids(np.flatnonzero(graph_ids.is_null())[:1])
        raise InputError(
            f"node {quote_value(node_id)} has no value in {quote_value(column_name)}; "
            "with --graph, every node must belong to a graph"
        )
    groups = np.asarray(graph_ids.dictionary_encode().indices, np.int64)
    for edges in graph.edges:
        if len(crossing_edge_indexes := np.flatnonzero(groups[edges.sources] != groups[edges.targets])):
            ends = np.array(
                [edges.sources[crossing_edge_indexes[0]], edges.targets[crossing_edge_indexes[0]]]
            )
            raise InputError(
                f"the edge between {format_list(graph.ids.get_ids(ends))} joins two graphs, "
                f"{format_list(graph_ids.take(ends).to_pylist())}; node ids must be unique across all graphs"
            )
    return groups


def _find_graph_rows(file: TableFile, graph_ids: pa.Array, column_name: str) -> pa.Array:
    """Returns the row of `file` for each of `graph_ids`."""
    id_column = file.find_column(column_name) or file.find_column("id") or file.column_names[0]
    ids = pa.chunked_array(file.parse_chunks(id_column, parse_ids), pa.string()).combine_chunks()
    rows = pc.index_in(graph_ids, ids)
    location = f"{file.path}, column {quote_value(id_column)}"
    if rows.null_count:
        missing_id = graph_ids.filter(rows.is_null())[0]
        raise InputError(f"{location}: expected one row for the graph {quote_value(missing_id)}, got 0")
    if len(ids.unique()) < len(ids):
        ((graph_id, row_count),) = Counter(ids.to_pylist()).most_common(1)
        raise InputError(
            f"{location}: expected one row for the graph {quote_value(graph_id)}, got {row_count}"
        )
    return rows


def _require_evaluation_rows(splits: pa.Array, column_name: str) -> None:
    """Rejects an ambiguous split, such as a boolean mask. Ignoring it would train on the test rows."""
    values = splits.drop_null().unique().to_pylist()
    if not {"test", *VALIDATION_MARKS} & set(values):
        raise InputError(
            f"--split {quote_value(column_name)} marks no row `test` or `val`; expected the values `train`, "
            f"`val` and `test`, got {format_list(values, 5)}"
        )
