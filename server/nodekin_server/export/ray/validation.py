"""The cross-table validation of a Ray export, in which no single process holds all the tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from nodekin_graph.arrays import IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import Graph
from nodekin_graph.schema import Schema
from nodekin_tables.config import NodeTable, Tables, TableSpec
from nodekin_tables.edges import EdgeFile
from nodekin_tables.float_ids import KnownIds, has_integer_ids, normalize_ids
from nodekin_tables.id_validation import (
    ID_SAMPLE_SIZE,
    MIN_NODES_FOR_OVERLAP_CHECK,
    NO_OVERLAP_HINT,
    validate_id_column,
)
from nodekin_tables.loader import load_graph
from nodekin_tables.nodes import NodeFile
from nodekin_tables.table_file import TableFile


class IdSample(NamedTuple):
    """The first rows of an id column, which each partition validates against its ids."""

    type_index: int
    file: TableFile
    column_name: str


def analyze_tables(
    tables: Tables, known_schema: Schema, samples: Sequence[tuple[TableSpec, TableFile]], known_ids: KnownIds
) -> tuple[Schema, list[IdSample], frozenset[str]]:
    """Returns the tables' schema, a sample of each id column, and the types that pass `has_integer_ids`.

    `samples` has the first rows of each table. Loading the tables with no rows finds all column errors.
    """
    empty_files = {id(spec): replace(file, table=file.table[:0]) for spec, file in samples}
    ungrouped_tables = msgspec.structs.replace(tables, graph=None, graphs=None)
    schema = load_graph(ungrouped_tables, known_schema, read=lambda spec, *_: empty_files[id(spec)]).schema
    id_columns: dict[str, list[tuple[TableFile, str]]] = {name: [] for name in schema.type_names}
    for spec, file in samples:
        if isinstance(spec, NodeTable):
            known_type = known_schema.node_types[known_schema.get_type_index(spec.type)]
            id_columns[spec.type].append((file, NodeFile.from_file(spec, file, tables, known_type).id_column))
        else:
            edge_file = EdgeFile.from_file(spec, file, tables, list(schema.relations), schema)
            for type_name, name in zip(edge_file.end_types, edge_file.end_columns):
                id_columns[type_name].append((edge_file.file, name))
    integer_types = frozenset(
        name for name in id_columns if has_integer_ids(name, id_columns[name], known_ids)
    )
    id_samples = []
    for type_index, (type_name, columns) in enumerate(id_columns.items()):
        for file, name in columns:
            sample = normalize_ids(
                _copy_first_rows(file), name, type_name, type_name in integer_types, known_ids
            )
            id_samples.append(IdSample(type_index, sample, name))
    return schema, id_samples, integer_types


def _copy_first_rows(file: TableFile) -> TableFile:
    """Copies the first `ID_SAMPLE_SIZE` rows. For a slice, Ray would serialize the whole table's buffers."""
    table = file.table[:ID_SAMPLE_SIZE].take(np.arange(min(ID_SAMPLE_SIZE, file.table.num_rows)))
    row_indexes = None if file.row_indexes is None else file.row_indexes[:ID_SAMPLE_SIZE]
    return replace(file, table=table, row_indexes=row_indexes)


def validate_partition_ids(graph: Graph, id_samples: Sequence[IdSample]) -> None:
    """Validates each sample against the ids of a partition's `graph`."""
    for type_index, file, column_name in id_samples:
        validate_id_column(graph.ids, type_index, file, column_name)


def count_nodes(graph: Graph) -> IndexArray:
    """Returns the [types, 3] counts of local nodes that have a table row, that have an edge, and both."""
    is_linked = graph.get_linked_mask()
    return np.array(
        [
            (listed_count, is_linked[start:stop].sum(), is_linked[start : start + listed_count].sum())
            for start, stop, listed_count in zip(graph.bounds, graph.bounds[1:], graph.listed_counts)
        ]
    )


def validate_node_counts(schema: Schema, node_counts: IndexArray) -> None:
    """Rejects a type whose node table has no id of its edges. `node_counts` is `count_nodes`, summed."""
    for type_name, (listed_count, linked_count, overlap_count) in zip(schema.type_names, node_counts):
        if listed_count >= MIN_NODES_FOR_OVERLAP_CHECK and linked_count and not overlap_count:
            raise InputError(
                f"no id of type {quote_value(type_name)} in the edges is among the {listed_count:,} ids of "
                f"its node table; {NO_OVERLAP_HINT}"
            )
