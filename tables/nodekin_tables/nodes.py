"""Reads the ids and the columns of the node tables of one type.

Tables that have a column in common are concatenated. Other tables are joined by id.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.features.exact_values import parse_exact, unify_chunks
from nodekin_graph.ids import IdTable
from nodekin_graph.parsing import CellError, get_arrow_type, to_vector_array
from nodekin_graph.read_options import format_option
from nodekin_graph.schema import Column, Kind, NodeType
from nodekin_protos.column_names import ROW_NUMBER_COLUMNS
from nodekin_tables.column_names import VECTOR_COLUMN
from nodekin_tables.config import NodeTable, Tables
from nodekin_tables.ids import add_ids
from nodekin_tables.table_file import Parser, TableFile

MIN_VECTOR_WIDTH = 16  # in a file with no header, this many adjacent numeric columns form one vector


@dataclass(eq=False)
class NodeFile:
    """A node table whose id column has been chosen."""

    spec: NodeTable
    file: TableFile
    id_column: str
    node_offsets: IndexArray  # for each row, its node's index within the type; set by `add_nodes`

    @classmethod
    def from_file(
        cls, spec: NodeTable, file: TableFile, tables: Tables, known_type: NodeType | None
    ) -> NodeFile:
        """Chooses the id column of `file`. Without a header, adjacent numeric columns become one vector."""
        id_column = _choose_id_column(spec, file, tables, known_type)
        if not file.has_column_names:
            file = _merge_vector_columns(file, {id_column, *tables.named_columns, *spec.kinds}, known_type)
        return cls(spec, file, id_column, np.empty(0, np.int64))

    @property
    def value_columns(self) -> list[str]:
        """The names of the columns other than the id column."""
        return [name for name in self.file.column_names if name not in (self.id_column, "")]

    def is_concatenated_with(self, other: NodeFile) -> bool:
        """Returns whether the tables have a value column in common, or both have none."""
        return self.value_columns == other.value_columns or any(
            other.file.find_column(name) in other.value_columns for name in self.value_columns
        )


def _choose_id_column(spec: NodeTable, file: TableFile, tables: Tables, known_type: NodeType | None) -> str:
    saved_name = known_type.id_column if known_type else None
    if spec.id:
        file.require_column(spec.id)
    for name in (spec.id, *tables.id, saved_name, "id"):
        if name and (match := file.find_column(name)):
            return match
    names = file.column_names
    if not names:
        raise InputError(f"{file.path} has no columns; a node table needs at least an id column")
    if not names[0] and len(names) > 1:
        raise InputError(
            f"{file.path}: the first column has no name, and may be row numbers. "
            "Name it `id`, or choose the id column with --id COLUMN"
        )
    if known_type and file.has_column_names:
        _reject_non_id_column(file, names[0], known_type)
    return names[0]


def _reject_non_id_column(file: TableFile, name: str, known_type: NodeType) -> None:
    """Rejects a first column that cannot replace the type's missing id column: a feature, or row numbers."""
    stored_names = {file.find_column(column.name) for column in known_type.columns}
    if name in stored_names or (name in ROW_NUMBER_COLUMNS and known_type.id_column):
        raise InputError(
            f"{file.path} has no id column {quote_value(known_type.id_column or 'id')}, and its first "
            f"column, {quote_value(name)}, holds {'a feature' if name in stored_names else 'row numbers'}; "
            "add the id column, or choose it with --id COLUMN"
        )


def _merge_vector_columns(
    file: TableFile, excluded_names: set[str], known_type: NodeType | None
) -> TableFile:
    """Replaces the first run of at least `MIN_VECTOR_WIDTH` numeric columns without nulls with one vector.

    With `known_type`, the run is no longer than that type's vector.
    """
    max_width = len(file.column_names)
    if known_type:
        max_width = next((column.width for column in known_type.columns if column.name == VECTOR_COLUMN), 0)
    numeric_columns: dict[str, pa.ChunkedArray] = {}
    for name in file.column_names:
        if (
            name not in excluded_names
            and not file.table[name].null_count
            and len(numeric_columns) < max_width
        ):
            with suppress(pa.ArrowInvalid):
                numeric_columns[name] = file.table[name].cast(pa.float32())
                continue
        if len(numeric_columns) >= MIN_VECTOR_WIDTH:
            break
        numeric_columns.clear()
    if len(numeric_columns) < MIN_VECTOR_WIDTH:
        return file
    vectors = to_vector_array(np.column_stack(list(numeric_columns.values())))
    index = file.column_names.index(next(iter(numeric_columns)))
    return replace(
        file, table=file.table.drop_columns(list(numeric_columns)).add_column(index, VECTOR_COLUMN, vectors)
    )


def add_nodes(ids: IdTable, type_index: int, node_files: list[NodeFile]) -> int:
    """Adds the nodes of one type's tables to `ids`, sets their `node_offsets`, and returns the node count."""
    first_node = ids.count
    for index, node_file in enumerate(node_files):
        previous_id_count = ids.count
        node_file.node_offsets = add_ids(ids, type_index, node_file.file, node_file.id_column) - first_node
        if ids.count - previous_id_count < len(node_file.node_offsets):
            _reject_repeated_ids(ids, first_node, node_file, node_files[:index])
    return ids.count - first_node


def _reject_repeated_ids(
    ids: IdTable, first_node: int, node_file: NodeFile, previous_files: list[NodeFile]
) -> None:
    """Rejects an id that occurs twice in `node_file`, or also in a table that it is concatenated with."""
    file, offsets = node_file.file, node_file.node_offsets
    is_repeated = np.ones(len(offsets), np.bool_)
    is_repeated[np.unique(offsets, return_index=True)[1]] = False
    previous_offsets = [
        other_file.node_offsets for other_file in previous_files if node_file.is_concatenated_with(other_file)
    ]
    is_repeated |= np.isin(offsets, np.concatenate([offsets[:0], *previous_offsets]))
    if not is_repeated.any():
        return
    row = int(np.argmax(is_repeated))
    (node_id,) = ids.get_ids(first_node + offsets[row : row + 1])
    hint = "; expected one row for each node. If the ids are in another column, pass --id COLUMN"
    if not file.has_column_names:
        hint += f"; if the table has no ids, pass {format_option(file.path, 'first-id', 0)}"
    with file.locate_errors(node_file.id_column, hint=hint):
        raise CellError(row, f"the id {quote_value(node_id)} is repeated")


def gather_column(
    node_files: list[NodeFile],
    node_count: int,
    name: str,
    parser: Parser,
    default_type: pa.DataType,
    kind: Kind | None = None,
) -> pa.ChunkedArray:
    """Returns the parsed column `name` for the type's first `node_count` nodes, in node order.

    A node with no row in a table that has the column gets null. `default_type` applies if no table has rows.
    """
    hint = f". The column's kind is {kind}; to change it, train with --column NAME=KIND" if kind else ""
    chunks = []
    offset_arrays = [np.empty(0, np.int64)]
    for node_file in node_files:
        if node_file.file.find_column(name) not in (None, node_file.id_column):
            chunks += node_file.file.parse_chunks(name, parser, kind, hint)
            offset_arrays.append(node_file.node_offsets)
    chunks = unify_chunks(chunks)
    data_type = chunks[0].type if chunks else default_type
    offsets = np.concatenate(offset_arrays)
    if np.array_equal(offsets, np.arange(len(offsets))):  # the rows are in node order, so nothing is copied
        if node_count > len(offsets):
            chunks.append(pa.nulls(node_count - len(offsets), data_type))
        return pa.chunked_array(chunks, data_type)
    row_by_node = np.full(node_count, -1)
    row_by_node[offsets] = np.arange(len(offsets))
    return pa.chunked_array(chunks, data_type).take(pa.array(row_by_node, mask=row_by_node < 0))


def read_columns(
    columns: Sequence[Column],
    node_files: list[NodeFile],
    node_count: int,
    parse: Callable[..., pa.Array] = parse_exact,
) -> pa.Table:
    """Returns `columns` for the type's first `node_count` nodes. `parse(values, column)` converts a chunk."""
    arrays = {}
    for column in columns:
        if column.feature:
            _require_feature_column(node_files, column.name)
        parser = partial(parse, column=column)
        arrays[column.name] = gather_column(
            node_files, node_count, column.name, parser, get_arrow_type(column), column.kind
        )
    return pa.table(arrays)


def _require_feature_column(node_files: list[NodeFile], name: str) -> None:
    """Raises InputError unless one table has the column, as do all tables that it is concatenated with."""
    files_with_column = [node_file for node_file in node_files if node_file.file.find_column(name)]
    for node_file in node_files:
        if not files_with_column or any(map(node_file.is_concatenated_with, files_with_column)):
            node_file.file.require_column(name)
