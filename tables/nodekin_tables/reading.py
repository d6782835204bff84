"""Reads one node or edge table into a TableFile, with the reader for its format."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.files.checksums import compute_checksum
from nodekin_graph.parsing import parse_numbers
from nodekin_graph.read_options import ReadOptions, format_option, merge_read_options
from nodekin_graph.schema import Schema
from nodekin_tables.column_names import is_common_name
from nodekin_tables.config import EdgeTable, Tables, TableSpec, is_uri
from nodekin_tables.formats.delimited.footers import make_footer_error
from nodekin_tables.formats.delimited.reader import read_delimited
from nodekin_tables.formats.json_lines import read_json, read_json_lines
from nodekin_tables.formats.npy import read_npy
from nodekin_tables.formats.parquet import PARQUET_SUFFIXES, read_parquet, read_parquet_directory
from nodekin_tables.formats.streams import read_bytes
from nodekin_tables.formats.workbook import WORKBOOK_SUFFIXES, convert_sheet_to_csv
from nodekin_tables.frames import get_frame
from nodekin_tables.table_file import TableFile
from nodekin_tables.values.arrow import format_uuids

ID_FILE_SUFFIXES = (".ids.parquet", ".ids.npy", ".ids.txt", ".ids.csv")
_TYPED_READERS = {
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
}
# The TU collection stores each column in a separate file, whose line n describes node or graph n.
_TU_COLUMN_FILE = re.compile(r".+_((node|edge|graph)_labels|graph_indicator)\.txt")
_TOTAL_LABEL = re.compile(r"(?i)((grand |sub-?)?totals?|totale|sum|summe|somme|gesamt|average):?( \D{0,20})?")


def read_table(spec: TableSpec, tables: Tables, known_schema: Schema | None) -> TableFile:
    """Reads `spec.file`, which is a local path or a key of `with_frames`.

    Each read option comes from `spec`, else from `tables`, else from those that `known_schema` saved for a
    file with the same checksum. Saved options do not apply to other content, which they could corrupt.
    """
    path = spec.file
    is_edge_table = isinstance(spec, EdgeTable)
    options = merge_read_options(spec, tables, _find_saved_options(path, known_schema))
    frame = get_frame(path)
    if frame is None:
        _require_local_path(path)
    with wrap_read_errors(path, options):
        file = _read_file(path, options, is_edge_table) if frame is None else TableFile(path, frame, options)
        file = normalize_columns(file)
    if file.layout and options.skip_last is None:
        _reject_total_row(file)
    if is_edge_table:
        return file
    tu_match = _TU_COLUMN_FILE.fullmatch(Path(path).name)
    if tu_match and not file.has_column_names and len(file.column_names) == 1:
        file = replace(file, table=file.table.rename_columns([tu_match[1]]), kind="category")
        return _add_sequential_ids(file, options.first_id or 1)
    if options.first_id is not None:
        return _add_sequential_ids(file, options.first_id)
    return _add_sidecar_ids(file) if frame is None and path.lower().endswith(".npy") else file


def collect_read_options(files: Iterable[TableFile]) -> tuple[tuple[str, ReadOptions], ...]:
    """Returns the checksum and the options of each regular file that has options, for `Schema.forms`."""
    return tuple(
        (compute_checksum(Path(file.path)), file.options)
        for file in files
        if file.options != ReadOptions() and _is_regular_file(file.path)
    )


@contextmanager
def wrap_read_errors(path: str, options: ReadOptions) -> Iterator[None]:
    """Converts an I/O, decoding or syntax error to an InputError that names `path`."""
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{path} is not {options.charset or 'UTF-8'} text. Pass its character set, such as "
            f"{format_option(path, 'charset', 'windows-1252')} or utf-16, or save it as UTF-8"
        ) from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {str(error)[:300]}") from None


def normalize_columns(file: TableFile) -> TableFile:
    """Trims the column names, drops empty columns that have no name, and converts UUIDs to strings.

    Raises InputError if a name is repeated, or if a column other than the first has values but no name.
    """
    table = file.table
    column_indexes = [
        index
        for index, name in enumerate(table.column_names)
        if (name.strip() and file.has_column_names) or table[index].null_count < table.num_rows
    ]
    names = [table.field(index).name.strip() for index in column_indexes]
    if any("\0" in name for name in names):  # as in UTF-16 that was decoded as UTF-8
        raise UnicodeError
    hint = ""
    if file.layout:
        hint = (
            f". If this is not the header, pass {format_option(file.path, 'skip-rows', 'N')} or --header no"
        )
    if "" in names[1:]:
        raise InputError(
            f"{file.path}: column {column_indexes[names.index('', 1)] + 1} has values but no name{hint}"
        )
    if len(set(names)) < len(names):
        repeated_names = sorted({name for name in names if names.count(name) > 1})
        raise InputError(f"{file.path} has more than one column named {format_list(repeated_names)}{hint}")
    table = table.select(column_indexes).rename_columns(names)
    for index, column in enumerate(table.columns):
        if isinstance(column.type, pa.UuidType):
            table = table.set_column(index, names[index], format_uuids(column))
    return replace(file, table=table)


def _is_regular_file(path: str) -> bool:
    return get_frame(path) is None and Path(path).is_file()


def _find_saved_options(path: str, known_schema: Schema | None) -> ReadOptions:
    if not (known_schema and known_schema.forms and _is_regular_file(path)):
        return ReadOptions()
    return dict(known_schema.forms).get(compute_checksum(Path(path)), ReadOptions())


def _require_local_path(path: str) -> None:
    if is_uri(path):  # the message omits the rest of the URI, which may contain credentials
        raise InputError(
            f"expected a local path for a table, got a {path.partition('//')[0]}// URI, which only "
            "`export --ray` reads; download the table first"
        )
    if not Path(path).exists():
        raise InputError(f"{path}: no such file")


def _read_file(path: str, options: ReadOptions, is_edge_table: bool) -> TableFile:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if Path(path).is_dir():
        return TableFile(path, read_parquet_directory(path), options)
    if suffix in _TYPED_READERS:
        return TableFile(path, _TYPED_READERS[suffix](path), options)
    if suffix == ".npy":
        return TableFile(path, read_npy(path, is_edge_table), options)
    if suffix in WORKBOOK_SUFFIXES:
        content = convert_sheet_to_csv(path, options.sheet)
        text_options = msgspec.structs.replace(options, delimiter=",")
    else:
        content = _convert_to_utf8(read_bytes(path), options.charset)
        text_options = options
    table, layout = read_delimited(path, content, text_options, is_edge_table)
    return TableFile(path, table, options, layout)


def _convert_to_utf8(content: pa.Buffer, charset: str | None) -> pa.Buffer:
    try:
        return pa.py_buffer(str(content, charset).encode()) if charset else content
    except LookupError:
        raise InputError(
            f"--charset {quote_value(charset)} is unknown; expected a name such as windows-1252 or utf-16"
        ) from None


def _reject_total_row(file: TableFile) -> None:
    """Rejects a last row that has a label such as `Total`, and the sum or the mean of a column."""
    if file.table.num_rows < 3:
        return
    cells = [(column[-1].as_py() or "").strip() for column in file.table.columns]
    label = next(filter(None, cells), "")
    if not _TOTAL_LABEL.fullmatch(label):
        return
    aggregate = np.mean if label.lower().startswith("average") else np.sum
    for name in file.column_names:
        try:
            chunks = file.parse_chunks(name, parse_numbers, "number")
        except InputError:
            continue
        values = np.asarray(pa.chunked_array(chunks, pa.float64()))
        addends = values[:-1][~np.isnan(values[:-1])]
        if len(addends) > 1 and np.isclose(aggregate(addends), values[-1], rtol=0.01):  # cells may be rounded
            raise make_footer_error(file.path, ",".join(cells))


def _add_sequential_ids(file: TableFile, first_id: int) -> TableFile:
    if file.find_column("id"):
        raise InputError(
            f"--first-id {first_id} is for a table without ids, but {file.path} has a column `id`; "
            f"restrict it to one file with --first-id FILE={first_id}"
        )
    ids = pa.array(first_id + np.arange(file.table.num_rows))
    return replace(file, table=file.table.add_column(0, "id", ids))


def _add_sidecar_ids(file: TableFile) -> TableFile:
    """Adds the ids of NAME.npy from a file such as NAME.ids.parquet, which has one id for each row."""
    candidates = [Path(file.path).with_suffix(suffix) for suffix in ID_FILE_SUFFIXES]
    paths = [str(path) for path in candidates if path.is_file()]
    if len(paths) != 1:
        raise InputError(
            f"{file.path} needs its ids in exactly one of {format_list(path.name for path in candidates)}, "
            f"but {len(paths)} of them exist. If its rows are the nodes 0, 1, 2 and so on, pass "
            f"{format_option(file.path, 'first-id', 0)}"
        )
    row_count = file.table.num_rows
    id_file = _read_id_file(paths[0], file.options.charset, row_count)
    if id_file.table.num_rows != row_count:
        raise InputError(f"{file.path} has {row_count} rows, but {paths[0]} has {id_file.table.num_rows} ids")
    name = id_file.find_column("id") or next(filter(None, id_file.column_names), "")
    return replace(file, table=file.table.add_column(0, "id", id_file.read_column(name)))


def _read_id_file(path: str, charset: str | None, expected_row_count: int) -> TableFile:
    """Reads the sidecar file of ids at `path`.

    A text file has a header if its first row has a common column name, or is one non-numeric extra row.
    """
    delimiter = "\t" if path.endswith(".txt") else None
    options = ReadOptions(delimiter=delimiter, charset=charset, header=False, skip_rows=0, skip_last=0)
    file = _read_file(path, options, is_edge_table=False)
    if not file.layout or not file.table.num_rows:
        return file
    first_row = [column[0].as_py() or "" for column in file.table.columns]
    has_extra_row = file.table.num_rows == expected_row_count + 1 and not first_row[-1].isdecimal()
    if has_extra_row or any(map(is_common_name, first_row)):
        return _read_file(path, msgspec.structs.replace(options, header=True), is_edge_table=False)
    return file
