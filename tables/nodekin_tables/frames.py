"""Lets `load_graph` read pandas, Polars and Arrow tables from memory, in place of files."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pyarrow as pa

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.parsing import TEXT_TYPE, is_list
from nodekin_tables.formats.parquet import move_index_first

_frames = ContextVar[Mapping[str, pa.Table]]("frames")


@contextmanager
def with_frames(frames: Mapping[str, object]) -> Iterator[None]:
    """Makes `load_graph` read each table whose `file` is a key of `frames` from the value of that key.

    A value is a pandas or Polars DataFrame, an Arrow table, or any other table with `__arrow_c_stream__`. It
    gives the same graph as a Parquet file with the same data, and messages show its key in place of a path.
    Values are converted once, on entry, so a stream can serve several tables. Blocks may be nested.
    """
    tables = {name: _convert_frame(name, frame) for name, frame in frames.items()}
    token = _frames.set({**_frames.get({}), **tables})
    try:
        yield
    finally:
        _frames.reset(token)


def get_frame(name: str) -> pa.Table | None:
    """Returns the table that an enclosing `with_frames` block has for `name`, or None."""
    return _frames.get({}).get(name)


def _convert_frame(name: str, frame: Any) -> pa.Table:
    if not hasattr(frame, "__arrow_c_stream__") or len(getattr(frame, "shape", (0, 0))) != 2:
        actual_type = f"{type(frame).__module__.partition('.')[0]}.{type(frame).__name__}"
        raise InputError(
            f"{name}: expected a pandas DataFrame, a Polars DataFrame or an Arrow table, got {actual_type}"
        )
    # Neither library is imported here: a DataFrame can exist only if its library is already loaded.
    if (pandas := sys.modules.get("pandas")) and isinstance(frame, pandas.DataFrame):
        frame = _stringify_pandas_names(frame)
    if (polars := sys.modules.get("polars")) and isinstance(frame, polars.DataFrame):
        _reject_polars_objects(name, frame)
    try:
        table = pa.RecordBatchReader.from_stream(frame).read_all()
        schema = pa.schema(map(_replace_views, table.schema), table.schema.metadata)
        return move_index_first(table.cast(schema), 0, table.num_rows)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        reason = "; ".join(map(str, error.args))[:300]
        raise InputError(
            f"{name} cannot be converted to an Arrow table: {reason}. Each column needs a unique name and "
            "values of one type: numbers, strings, dates or lists"
        ) from None


def _stringify_pandas_names(frame: Any) -> Any:
    """Returns `frame` with strings as the names of its columns and index levels, which Arrow requires."""
    index_names = [None if name is None else str(name) for name in frame.index.names]
    return frame.set_axis(list(map(str, frame.columns)), axis="columns").rename_axis(index=index_names)


def _reject_polars_objects(name: str, frame: Any) -> None:
    """Rejects a column of Python objects, which Polars would export as memory addresses."""
    for column_name, dtype in frame.schema.items():
        if dtype.is_object():
            raise InputError(
                f"{name}, column {quote_value(column_name)}: expected numbers, strings, dates or lists, got "
                "the Polars type Object; convert or drop the column"
            )


def _replace_views(field: pa.Field) -> pa.Field:
    """Returns `field` without string views, at any depth. Few Arrow kernels accept them."""
    data_type = field.type
    if pa.types.is_string_view(data_type):
        return field.with_type(TEXT_TYPE)
    if pa.types.is_binary_view(data_type):
        return field.with_type(pa.large_binary())
    if pa.types.is_dictionary(data_type):
        value_type = _replace_views(field.with_type(data_type.value_type)).type
        return field.with_type(pa.dictionary(data_type.index_type, value_type, data_type.ordered))
    if pa.types.is_struct(data_type):
        return field.with_type(pa.struct(map(_replace_views, data_type)))
    if is_list(data_type) and (value_field := _replace_views(data_type.value_field)) != data_type.value_field:
        return field.with_type(pa.large_list(value_field))
    return field
