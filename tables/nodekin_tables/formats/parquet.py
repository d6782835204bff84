"""Reads Parquet files, and directories of part files with Hive-style partition keys."""

from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet

from nodekin_graph.errors import InputError, format_list
from nodekin_graph.parsing import is_text
from nodekin_tables.formats.streams import open_file

PARQUET_SUFFIXES = (".parquet", ".pq")


def read_parquet(path: str) -> pa.Table:
    """Reads a local Parquet file, which may be gzipped."""
    with open_file(path) as stream:
        return read_row_groups(stream if stream.seekable() else pa.BufferReader(stream.read()))


def read_row_groups(
    stream: pa.NativeFile, row_groups: list[int] | None = None, first_row: int = 0
) -> pa.Table:
    """Reads consecutive `row_groups`, which start at row `first_row` of the file. None reads all of them."""
    file = pyarrow.parquet.ParquetFile(stream)
    # Reading a list column in one call takes several times its size in memory, so it is read in batches.
    table = pa.Table.from_batches(file.iter_batches(row_groups=row_groups), file.schema_arrow)
    return move_index_first(table, first_row, file.metadata.num_rows)


def move_index_first(table: pa.Table, first_row: int, total_row_count: int) -> pa.Table:
    """Moves the columns of a pandas index, which pandas writes last, to the front of `table`.

    An unnamed index is dropped unless it is text, because numbers are the row numbers from before a filter or
    a sort. `table` starts at row `first_row` of a DataFrame that has `total_row_count` rows.
    """
    levels = (table.schema.pandas_metadata or {}).get("index_columns", ())
    for level in levels:
        # A RangeIndex is stored only as metadata.
        if isinstance(level, dict) and level.get("name") and level["name"] not in table.column_names:
            values = range(level["start"], level["stop"], level["step"])
            if len(values) == total_row_count:
                values = values[first_row : first_row + table.num_rows]
                column = pa.array(np.arange(values.start, values.stop, values.step))
                table = table.add_column(0, level["name"], column)
    names = table.column_names
    unnamed_levels = [name for name in names if name.startswith("__index_level_")]
    dropped_levels = [name for name in unnamed_levels if not is_text(table[name].type)]
    index_names = [level for level in levels if level in names and level not in dropped_levels]
    table = table.select(index_names + [name for name in names if name not in index_names + unnamed_levels])
    return table.rename_columns(
        [name.strip("_") if name in unnamed_levels else name for name in table.column_names]
    )


def read_parquet_directory(directory: str) -> pa.Table:
    """Concatenates the part files under a local directory, in the order of their paths."""
    tables: list[pa.Table] = []
    for path, keys in list_part_files(pyarrow.fs.LocalFileSystem(), str(Path(directory).absolute())).items():
        try:
            tables.append(add_partition_columns(read_parquet(path), keys))
        except pa.ArrowInvalid:
            raise InputError(
                f"{path} is not Parquet; expected only Parquet part files in the directory {directory}"
            ) from None
        require_same_columns(path, tables[-1].column_names, tables[0].column_names)
    return pa.concat_tables(tables, promote_options="permissive")


def list_part_files(filesystem: pyarrow.fs.FileSystem, directory: str) -> dict[str, dict[str, str]]:
    """Returns the sorted paths of the part files under `directory`, each with its partition keys.

    As in Spark, the keys come from parent directories named KEY=VALUE. Empty files, and names that start with
    a dot or an underscore, are skipped.
    """
    keys_by_path = {}
    for entry in filesystem.get_file_info(pyarrow.fs.FileSelector(directory, recursive=True)):
        names = PurePosixPath(entry.path).relative_to(directory).parts
        if names[0] == "_delta_log" or (names[0] == "metadata" and entry.path.endswith(".metadata.json")):
            raise InputError(
                f"{directory} is a Delta or Iceberg table, whose files may contain deleted rows; "
                "export it to plain Parquet first"
            )
        if entry.is_file and entry.size and not any(name.startswith((".", "_")) for name in names):
            keys_by_path[entry.path] = dict(name.split("=", 1) for name in names[:-1] if "=" in name)
    if not keys_by_path:
        raise InputError(f"{directory}: expected a directory with Parquet part files, found none")
    return dict(sorted(keys_by_path.items()))


def add_partition_columns(table: pa.Table, keys: dict[str, str]) -> pa.Table:
    """Appends a constant text column for each partition key that is not already a column of `table`."""
    for key, value in keys.items():
        if key not in table.column_names:
            scalar = pa.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pa.string())
            table = table.append_column(key, pa.repeat(scalar, table.num_rows))
    return table


def require_same_columns(path: str, names: list[str], expected_names: list[str]) -> None:
    """Raises InputError unless the part file `path` has the columns of the first part file, in any order."""
    if sorted(names) != sorted(expected_names):
        raise InputError(
            f"{path} has the columns {format_list(names)}; expected those of the first part file: "
            f"{format_list(expected_names)}"
        )
