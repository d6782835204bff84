"""A table that has been read, with the metadata to report the location of an invalid cell."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import BoolArray, IndexArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.parsing import CellError, is_text
from nodekin_graph.read_options import ReadOptions
from nodekin_graph.schema import Kind, normalize_column_name
from nodekin_tables.formats.delimited.headers import TextLayout
from nodekin_tables.values.arrow import to_basic_type
from nodekin_tables.values.dates import normalize_dates
from nodekin_tables.values.lists import normalize_vectors, parse_postgres_arrays
from nodekin_tables.values.numbers import DecimalCommaLikelihood, normalize_numbers

Parser = Callable[[pa.Array], pa.Array]  # raises CellError for an invalid value


@dataclass(frozen=True, eq=False)
class TableFile:
    """The unparsed columns of a file or a DataFrame, or of a subset of its rows."""

    path: str
    table: pa.Table
    options: ReadOptions  # only those that the user set, and not the detected ones
    layout: TextLayout | None = None  # only for delimited text
    kind: Kind | None = None  # the kind of every column, if the file format determines it
    row_indexes: IndexArray | range | None = None  # for a subset: the index of each row in the whole file

    @property
    def column_names(self) -> list[str]:
        return list(self.table.column_names)

    @property
    def has_column_names(self) -> bool:
        """False for delimited text with no header, whose columns are named by position."""
        return not self.layout or self.layout.column_names is not None

    @cached_property
    def _comma_likelihood(self) -> DecimalCommaLikelihood:
        delimiter = self.layout.dialect.delimiter if self.layout else ""
        if delimiter != "\t":
            return "likely" if delimiter == ";" else "unlikely"
        has_decimal_commas = any(
            pc.any(pc.match_substring_regex(column[:1000], r"^-?\d+,\d\d?$")).as_py()
            for column in self.table.columns
            if is_text(column.type)
        )
        return "likely" if has_decimal_commas else "possible"

    def find_column(self, name: str) -> str | None:
        """Returns this file's spelling of `name`, ignoring case, spaces and underscores, or None."""
        names = self.column_names
        if name in names:
            return name
        normalized_name = normalize_column_name(name)
        return next(
            (column_name for column_name in names if normalize_column_name(column_name) == normalized_name),
            None,
        )

    def require_column(self, name: str) -> str:
        """Returns this file's spelling of `name`, or raises InputError if it has no such column."""
        match = self.find_column(name)
        if match is None:
            raise InputError(
                f"{self.path} has no column {quote_value(name)}; "
                f"its columns: {format_list(self.column_names)}"
            )
        return match

    def filter_rows(self, mask: BoolArray) -> TableFile:
        """Returns the rows that `mask` selects. Errors still report their row numbers in the whole file."""
        indexes = np.flatnonzero(mask)
        if self.row_indexes is not None:
            indexes = np.asarray(self.row_indexes)[indexes]
        return replace(self, table=self.table.filter(mask), row_indexes=indexes)

    def read_column(self, name: str, kind: Kind | None = None) -> pa.ChunkedArray:
        """Returns the column `name`. With `kind`, text is converted to the notation of that kind's parser."""
        values = to_basic_type(self.table[self.require_column(name)])
        if not is_text(values.type):
            return values
        with self.locate_errors(name):
            if kind == "number":
                return normalize_numbers(values, self.path, self.options.decimal, self._comma_likelihood)
            if kind == "date":
                return normalize_dates(values, self.path, self.options.date_order)
            if kind in ("vector", "tags") and (lists := parse_postgres_arrays(values, kind)):
                return lists
            return normalize_vectors(values) if kind == "vector" else values

    def parse_chunks(
        self, name: str, parser: Parser, kind: Kind | None = None, hint: str = ""
    ) -> list[pa.Array]:
        """Returns `parser` applied to each chunk of `read_column(name, kind)`. Errors end with `hint`."""
        chunks = []
        first_row = 0
        for chunk in self.read_column(name, kind).chunks:
            with self.locate_errors(name, first_row, hint):
                chunks.append(parser(chunk))
            first_row += len(chunk)
        return chunks

    @contextmanager
    def locate_errors(self, name: str, first_row: int = 0, hint: str = "") -> Iterator[None]:
        """Converts a CellError to an InputError with the path, the row number, the column `name` and `hint`.

        The CellError's row is relative to `first_row`. In the message, the file's first line is row 1.
        """
        try:
            yield
        except CellError as error:
            index = first_row + error.row
            file_index = index if self.row_indexes is None else self.row_indexes[index]
            row_number = file_index + 1 + (self.layout.data_start if self.layout else 0)
            raise InputError(
                f"{self.path}, row {row_number}, column {quote_value(name)}: {error}{hint}"
            ) from None
