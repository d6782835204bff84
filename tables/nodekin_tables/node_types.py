"""Infers the columns of a node type from its tables, or checks the tables against a known type."""

import difflib
import logging

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.model.migrations import may_have_unrecorded_columns
from nodekin_graph.schema import Column, NodeType, normalize_column_name
from nodekin_tables.column_kinds import infer_column
from nodekin_tables.column_names import VECTOR_COLUMN, is_id_name, is_label_or_split_name
from nodekin_tables.config import Tables
from nodekin_tables.nodes import NodeFile
from nodekin_tables.table_file import TableFile


def infer_node_type(
    name: str, node_files: list[NodeFile], tables: Tables, known_type: NodeType | None
) -> NodeType:
    """Returns the type with the columns of `known_type` and of `tables.keep`, or else with inferred columns.

    Among tables that are concatenated, the first one that has rows determines the columns.
    """
    if not node_files:
        return known_type or NodeType(name)
    columns = list(known_type.columns) if known_type else []
    defining_files: list[NodeFile] = []
    for node_file in sorted(node_files, key=lambda node_file: not node_file.file.table.num_rows):
        if not any(map(node_file.is_concatenated_with, defining_files)):
            defining_files.append(node_file)
            columns += _infer_new_columns(node_file, tables, columns, is_known_type=bool(known_type))
    ignored_names = {column_name for node_file in node_files for column_name in node_file.value_columns}
    ignored_names -= {
        node_file.file.find_column(column.name) for node_file in node_files for column in columns
    }
    if known_type:
        ignored_names.update(known_type.ignored_columns or ())
    columns = [_set_float_dtype(column, node_files) for column in columns]
    return NodeType(name, tuple(columns), defining_files[0].id_column, tuple(sorted(ignored_names)))


def _set_float_dtype(column: Column, node_files: list[NodeFile]) -> Column:
    """Returns `column` with the widest float type in its tables as `dtype`, if that is below float64."""
    files = [node_file.file for node_file in node_files]
    data_types = {file.table[name].type for file in files if (name := file.find_column(column.name))}
    if column.kind != "number" or not data_types:
        return column
    if not data_types <= {pa.float16(), pa.float32()}:
        return msgspec.structs.replace(column, dtype=None)
    return msgspec.structs.replace(column, dtype="float32" if pa.float32() in data_types else "float16")


def _infer_new_columns(
    node_file: NodeFile, tables: Tables, existing_columns: list[Column], is_known_type: bool
) -> list[Column]:
    """Returns the columns that `node_file` adds. A known type gains only the columns in `tables.keep`."""
    file = node_file.file
    for name in node_file.spec.kinds:
        file.require_column(name)
    kinds = {file.find_column(name): kind for name, kind in (tables.kinds | node_file.spec.kinds).items()}
    stored_only_names = set(map(file.find_column, tables.keep))
    unstored_names = set(map(file.find_column, tables.unstored_columns))
    existing_by_name = {file.find_column(column.name): column for column in existing_columns}
    for name in node_file.value_columns:
        column = existing_by_name.get(name)
        if (
            column
            and column.feature
            and (name in unstored_names or kinds.get(name, column.kind) != column.kind)
        ):
            change = "leave it out" if name in unstored_names else f"read it as {kinds[name]}"
            raise InputError(
                f"the model was trained with column {quote_value(column.name)} as a {column.kind} feature; "
                f"train again to {change}"
            )
    columns = []
    for name in node_file.value_columns:
        if name in existing_by_name or (
            name not in stored_only_names and (is_known_type or name in unstored_names)
        ):
            continue
        with file.locate_errors(name, hint=f"; to skip the column, pass --ignore {quote_value(name)}"):
            values = file.read_column(name, "vector")
            column = infer_column(
                name, values, kinds.get(name, file.kind), is_feature=name not in stored_only_names
            )
        if column.feature and name not in kinds and get_exclusion_reason(file, column):
            column = msgspec.structs.replace(column, feature=False)
        columns.append(column)
    return columns


def get_exclusion_reason(file: TableFile, column: Column) -> str:
    """Returns why `column` is not a feature by default, or an empty string if it is one.

    A label or a split would leak the training targets, and a unique id would be noise.
    """
    names = file.column_names
    follows_vector = not file.has_column_names and names[-2:] == [VECTOR_COLUMN, column.name]
    if follows_vector or (is_label_or_split_name(column.name) and not _is_y_coordinate(file, column.name)):
        return "looks like a label or a split"
    if is_id_name(column.name) and column.kind in ("number", "category"):
        values = file.read_column(column.name)
        valid_count = len(values) - values.null_count
        if valid_count >= 20 and pc.count_distinct(values).as_py() >= 0.98 * valid_count:
            return "looks like an id"
    return ""


def _is_y_coordinate(file: TableFile, name: str) -> bool:
    """Returns whether `name` is `y`, and `file` has a column `x` that is not a feature vector."""
    if name.lower() != "y" or "x" not in map(str.lower, file.column_names):
        return False
    return infer_column("x", file.read_column("x"), None, is_feature=True).kind != "vector"


def reject_unknown_columns(node_type: NodeType, node_files: list[NodeFile], tables: Tables) -> None:
    """Rejects a column that `node_type` lacks, unless `tables` ignores it or the store's build did."""
    stored_names = [column.name for column in node_type.columns]
    accepted_names = {*stored_names, *tables.unstored_columns, *(node_type.ignored_columns or ())}
    accepted_names = set(map(normalize_column_name, accepted_names))
    for node_file in node_files:
        file = node_file.file
        missing_names = {
            normalize_column_name(name): name for name in stored_names if not file.find_column(name)
        }
        for name in node_file.value_columns:
            if normalize_column_name(name) in accepted_names:
                continue
            close_matches = difflib.get_close_matches(normalize_column_name(name), missing_names, 1)
            problem = f"{file.path}: type {quote_value(node_type.name)} has no column {quote_value(name)}"
            if not close_matches and may_have_unrecorded_columns(node_type):  # rejects only a likely typo
                logging.getLogger(__name__).warning(f"{problem}, so it is ignored")
                continue
            suggestion = (
                f" (did you mean {quote_value(missing_names[close_matches[0]])}?)" if close_matches else ""
            )
            raise InputError(
                f"{problem}{suggestion}; its columns: {format_list(stored_names)}. "
                f"Rename it, or pass --ignore {quote_value(name)}"
            )
