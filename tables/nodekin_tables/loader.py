"""Loads node and edge tables into one graph."""

from dataclasses import dataclass

import msgspec
import pyarrow as pa

from nodekin_graph.errors import InputError
from nodekin_graph.graph import Graph
from nodekin_graph.schema import Schema
from nodekin_tables.assembly import assemble_graph
from nodekin_tables.config import Tables
from nodekin_tables.dump.reader import read_dump
from nodekin_tables.edges import log_skipped_rows
from nodekin_tables.float_ids import KnownIds, has_integer_ids, normalize_ids
from nodekin_tables.labels import add_training_columns
from nodekin_tables.reading import read_table
from nodekin_tables.schema_inference import infer_schema
from nodekin_tables.sources import Source, describe_sources
from nodekin_tables.table_set import TableReader, TableSet, read_tables


@dataclass(frozen=True)
class LoadedGraph(Graph):
    """A graph with a description of the tables that it was read from."""

    sources: tuple[Source, ...] = ()


def load_graph(
    tables: Tables,
    known_schema: Schema | None = None,
    partial: bool = False,
    with_labels: bool = False,
    temporal: bool = False,
    read: TableReader = read_table,
    known_ids: KnownIds | None = None,
) -> LoadedGraph:
    """Reads `tables` into a graph, or raises InputError.

    Args:
        tables: The files, or keys of `with_frames`, and their options.
        known_schema: The schema of a model or a store, which the tables must fit. If None, it is inferred.
        partial: The tables are additions to a graph, so they may lack any of its types and columns.
        with_labels: Also reads the column `tables.label`.
        temporal: The inferred schema has events: each edge row is kept, with its time and features.
        read: Reads one table.
        known_ids: The ids of a model or a store. Ids such as `1.0` keep the spelling that they have there.
    """
    if tables.is_dump:
        graph, sources = read_dump(tables, known_schema, partial, temporal)
        return LoadedGraph(**vars(graph), sources=sources)
    if known_schema:
        if tables.directed and not known_schema.directed:
            raise InputError("--directed is set, but the model was trained or imported with undirected edges")
        tables = msgspec.structs.replace(tables, directed=known_schema.directed)
    table_set = read_tables(tables, known_schema, read)
    schema = infer_schema(tables, table_set, known_schema, partial, has_events=temporal)
    normalize_id_columns(table_set, known_ids)
    graph = assemble_graph(schema, table_set, partial)
    _log_skipped_rows(table_set)
    is_inferred_schema = known_schema is None
    graph = add_training_columns(
        graph, tables, table_set, with_labels, validate_split=with_labels or is_inferred_schema
    )
    sources = describe_sources(schema, tables, table_set, is_inferred_schema)
    del table_set
    pa.default_memory_pool().release_unused()  # otherwise Arrow retains the memory of the raw tables
    return LoadedGraph(**vars(graph), sources=sources)


def normalize_id_columns(table_set: TableSet, known_ids: KnownIds | None) -> None:
    """Replaces ids such as `1.0` with `1` in place, consistently across all id columns of each type."""
    for type_name in table_set.node_files:
        columns = table_set.get_id_columns(type_name)
        as_integers = has_integer_ids(type_name, [(table.file, name) for table, name in columns], known_ids)
        for table, name in columns:
            table.file = normalize_ids(table.file, name, type_name, as_integers, known_ids)


def _log_skipped_rows(table_set: TableSet) -> None:
    for edge_file in table_set.edge_files:
        log_skipped_rows(edge_file.file.path, edge_file.skipped_row_count)
