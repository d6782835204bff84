"""Reads JSON Lines, and JSON objects that map ids to lists of numbers."""

import msgspec
import pyarrow as pa
import pyarrow.json

from nodekin_graph.errors import InputError
from nodekin_tables.column_names import is_common_name
from nodekin_tables.formats.streams import BLOCK_BYTES, open_file, read_bytes


def read_json(path: str) -> pa.Table:
    """Reads JSON Lines, or one object that maps each id to a list of numbers.

    Such an object becomes the columns `id` and `features`.
    """
    content = read_bytes(path)
    try:
        lists_by_id = msgspec.json.decode(content, type=dict[str, list[int | float]])
    except msgspec.DecodeError:
        lists_by_id = {}
    if lists_by_id and not any(map(is_common_name, lists_by_id)):
        ids = pa.array(list(lists_by_id), pa.string())
        return pa.table({"id": ids, "features": pa.array(list(lists_by_id.values()))})
    if content[:100].to_pybytes().lstrip().startswith(b"["):
        raise _make_layout_error(path, "an array")
    table = read_json_lines(path)
    if table.num_rows == 1 and all(map(pa.types.is_nested, table.schema.types)):
        raise _make_layout_error(path, "a single object of columns")
    return table


def read_json_lines(path: str) -> pa.Table:
    """Reads a file with one JSON object on each line."""
    table = _read_with_schema(path, None)
    # Arrow converts strings that look like dates to timestamps, which would change the spelling of an id.
    date_fields = [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]
    if not date_fields:
        return table
    return _read_with_schema(path, pa.schema(date_fields)).select(table.column_names)


def _read_with_schema(path: str, schema: pa.Schema | None) -> pa.Table:
    read_options = pyarrow.json.ReadOptions(block_size=BLOCK_BYTES)
    with open_file(path) as stream:
        return pyarrow.json.read_json(stream, read_options, pyarrow.json.ParseOptions(explicit_schema=schema))


def _make_layout_error(path: str, actual_layout: str) -> InputError:
    return InputError(
        f"{path}: expected one JSON object on each line, got {actual_layout}; "
        "in pandas, save it with orient='records', lines=True"
    )
