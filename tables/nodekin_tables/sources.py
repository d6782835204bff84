"""Records how each table was read, for `nodekin inspect` and for writing a config file."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from nodekin_graph.errors import quote_value
from nodekin_graph.schema import NodeType, RelationKey, Schema
from nodekin_tables.column_names import VECTOR_COLUMN
from nodekin_tables.config import Tables, TableSpec
from nodekin_tables.node_types import get_exclusion_reason
from nodekin_tables.nodes import NodeFile
from nodekin_tables.table_file import TableFile
from nodekin_tables.table_set import TableSet


class Source(NamedTuple):
    """A description of a table that has been read."""

    spec: TableSpec  # with the columns that were chosen for it
    row_count: int
    notes: list[str]  # the detected settings that differ from the defaults
    skipped_row_count: int = 0  # the rows in `row_count` that lack a source, a target or a relation
    relation_row_counts: Mapping[RelationKey, int] = {}


def describe_sources(
    schema: Schema, tables: Tables, table_set: TableSet, is_inferred_schema: bool
) -> tuple[Source, ...]:
    """Returns a Source for each node table, and then for each edge table."""
    sources = [
        _describe_node_file(node_file, node_type, tables, is_inferred_schema)
        for node_type in schema.node_types
        for node_file in table_set.node_files[node_type.name]
    ]
    for edge_file in table_set.edge_files:
        skipped_row_count = edge_file.skipped_row_count
        row_count = edge_file.file.table.num_rows + skipped_row_count
        notes = _describe_layout(edge_file.file)
        sources.append(
            Source(
                edge_file.resolve_spec(), row_count, notes, skipped_row_count, edge_file.count_relation_rows()
            )
        )
    return tuple(sources)


def _describe_node_file(
    node_file: NodeFile, node_type: NodeType, tables: Tables, is_inferred_schema: bool
) -> Source:
    file = node_file.file
    columns = [column for column in node_type.columns if column.name in node_file.value_columns]
    stored_only_names = set(map(file.find_column, tables.keep))
    notes = _describe_layout(file) + [
        f"{quote_value(column.name)} {get_exclusion_reason(file, column)}, so it is not a feature; "
        f"to make it one, pass --column {quote_value(f'{column.name}={column.kind}')}"
        for column in columns
        if is_inferred_schema and not column.feature and column.name not in stored_only_names
    ]
    kinds = {column.name: column.kind for column in columns if column.feature}
    spec = msgspec.structs.replace(node_file.spec, id=node_file.id_column, kinds=kinds)
    return Source(spec, file.table.num_rows, notes)


def _describe_layout(file: TableFile) -> list[str]:
    """Returns a note for each way in which a delimited file differs from a standard CSV file."""
    if not (layout := file.layout):
        return []
    delimiter, quote, escape = layout.dialect
    notes = []
    if delimiter != ",":
        notes.append(f"the delimiter is {quote_value(delimiter)}")
    if quote is None:
        notes.append("quote characters are read as text")
    if escape:
        notes.append(f"the escape character is {escape}")
    if layout.skipped_line_count:
        notes.append(f"{layout.skipped_line_count} lines of text above the data are skipped")
    if not file.has_column_names and file.column_names[-1:] == [VECTOR_COLUMN]:
        notes.append(
            f"the last column, {layout.column_count}, is part of the vector; if it is a label, "
            f"pass --label {layout.column_count}"
        )
    if not file.has_column_names and not file.kind:
        notes.append("there is no header, so the columns are named by position")
    return notes
