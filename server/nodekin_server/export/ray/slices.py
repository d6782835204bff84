"""Splits Parquet tables into slices, which Ray's workers read in parallel."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow.parquet as pq
from pyarrow import fs

from nodekin_graph.errors import InputError
from nodekin_graph.read_options import ReadOptions, merge_read_options
from nodekin_graph.schema import Schema
from nodekin_server.export.ray.storage import StorageLocation
from nodekin_tables.config import NodeTable, Tables, TableSpec
from nodekin_tables.formats import parquet
from nodekin_tables.frames import get_frame
from nodekin_tables.reading import normalize_columns, read_table, wrap_read_errors
from nodekin_tables.table_file import TableFile

SLICE_BYTES = 64 << 20  # uncompressed


class Slice(NamedTuple):
    """Consecutive row groups of a Parquet file, which any worker can read."""

    spec: TableSpec
    options: ReadOptions
    location: StorageLocation
    partition_keys: dict[str, str]  # from parent directories named KEY=VALUE
    row_groups: list[int]
    rows: range  # the indexes of those row groups' rows in the file

    def read(self) -> TableFile:
        """Reads the slice. Errors in its cells report row numbers in the whole file."""
        location = self.location
        with (
            wrap_read_errors(str(location), self.options),
            location.filesystem.open_input_file(location.path) as file,
        ):
            table = parquet.read_row_groups(file, self.row_groups, self.rows.start)
            table = parquet.add_partition_columns(table, self.partition_keys)
        return normalize_columns(TableFile(str(location), table, self.options, row_indexes=self.rows))

    def read_first_row_group(self) -> TableFile:
        """Reads only the first row group, as a sample."""
        return self._replace(row_groups=self.row_groups[:1]).read()


def split_table(
    spec: TableSpec, tables: Tables, known_schema: Schema, scratch_directory: Path
) -> list[Slice] | TableFile:
    """Returns the slices of a Parquet file or directory.

    Any other table is read whole by the calling process, because its format depends on all of its rows.
    """
    if get_frame(spec.file) is not None:
        return read_table(spec, tables, known_schema)
    location = StorageLocation.from_uri(spec.file)
    file_type = location.get_file_type()
    if file_type == fs.FileType.Directory:
        keys_by_path = parquet.list_part_files(location.filesystem, location.path)
    elif file_type == fs.FileType.File and location.path.lower().endswith(parquet.PARQUET_SUFFIXES):
        keys_by_path = {location.path: {}}
    else:
        local_spec = msgspec.structs.replace(spec, file=str(location.download(scratch_directory)))
        return read_table(local_spec, tables, known_schema)
    options = merge_read_options(spec, tables)
    slices = []
    expected_names: list[str] = []
    for path, partition_keys in keys_by_path.items():
        with wrap_read_errors(path, spec), location.filesystem.open_input_file(path) as file:
            metadata = pq.read_metadata(file)
        column_names = sorted({*metadata.schema.to_arrow_schema().names, *partition_keys})
        expected_names = expected_names or column_names
        parquet.require_same_columns(path, column_names, expected_names)
        for row_groups, rows in _batch_row_groups(metadata):
            slices.append(
                Slice(spec, options, location._replace(path=path), partition_keys, row_groups, rows)
            )
    if isinstance(spec, NodeTable) and options.first_id is not None:
        raise InputError(
            f"{location}: --first-id {options.first_id} is not supported for Parquet with --ray; "
            "add an id column to the table"
        )
    return slices


def _batch_row_groups(metadata: pq.FileMetaData) -> Iterator[tuple[list[int], range]]:
    """Yields at least one batch of row groups, with its rows. All but the last have `SLICE_BYTES` or more."""
    row_groups: list[int] = []
    byte_count = start = stop = 0
    for index in range(metadata.num_row_groups):
        row_groups.append(index)
        byte_count += metadata.row_group(index).total_byte_size
        stop += metadata.row_group(index).num_rows
        if byte_count >= SLICE_BYTES and index + 1 < metadata.num_row_groups:
            yield row_groups, range(start, stop)
            row_groups = []
            byte_count = 0
            start = stop
    yield row_groups, range(start, stop)
