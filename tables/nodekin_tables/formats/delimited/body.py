"""Parses the data rows of a delimited file with Arrow's CSV reader."""

import csv
import re
from collections import deque
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.read_options import format_option
from nodekin_tables.formats.delimited.dialects import PLACEHOLDER, Dialect
from nodekin_tables.formats.delimited.headers import TextLayout
from nodekin_tables.formats.delimited.rows import open_text
from nodekin_tables.formats.streams import BLOCK_BYTES
from nodekin_tables.values.arrow import may_contain_substring

# Matches a quoted cell (group 1), leading or trailing whitespace, or the whitespace between cells (group 2).
_QUOTED_CELL_OR_WHITESPACE = re.compile(rb'("[^"\n]*")|^[ \t]+|[ \t]+(?=\r?$)|([ \t])[ \t]*', re.MULTILINE)


def parse_body(path: str, body: pa.Buffer, layout: TextLayout) -> pa.Table:
    """Returns the rows of `body` as text columns named `1`, `2` and so on. An empty cell is null."""
    body, dialect = _adapt_for_arrow(body, layout.dialect)
    ragged_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" \t{dialect.delimiter}"):
            ragged_rows.append(row)
        return "error" if ragged_rows else "skip"

    try:
        table = _read_csv(body, dialect, layout.column_count)
    except pa.ArrowInvalid:
        try:
            table = _read_csv(body, dialect, layout.column_count, handle_invalid_row)
        except pa.ArrowInvalid:
            if ragged_rows:
                raise _make_ragged_row_error(path, ragged_rows[0], layout) from None
            str(body, "utf-8")  # raises UnicodeDecodeError if the encoding is the cause
            raise
    if dialect.quote:
        _reject_unclosed_quote(path, body, table, layout)
    return table


def _adapt_for_arrow(body: pa.Buffer, dialect: Dialect) -> tuple[pa.Buffer, Dialect]:
    """Rewrites the syntax that Arrow's reader does not support. Returns the new text and its dialect."""
    delimiter = dialect.delimiter.encode()
    if len(delimiter) > 1:
        body = pa.py_buffer(body.to_pybytes().replace(delimiter, PLACEHOLDER.encode()))
        dialect = dialect._replace(delimiter=PLACEHOLDER, quote=None)
    elif delimiter == b" ":
        body = _collapse_whitespace(body)
    elif delimiter + b' "' in body[: 1 << 16].to_pybytes():  # Arrow requires a quote to start its cell
        padding = re.compile(rb'("[^"]*")|(?<=%s) +(?=")' % re.escape(delimiter))
        body = pa.py_buffer(padding.sub(lambda match: match[1] or b"", body.to_pybytes()))
    if dialect.escape == "\\":  # MySQL writes NULL as \N, which Arrow would unescape to N
        separator = re.escape(dialect.delimiter.encode())
        null_cell = rb"(?m)(?<![^\n%b])\\N(?![^\r\n%b])" % (separator, separator)
        body = pa.py_buffer(re.sub(null_cell, b"", body.to_pybytes()))
    return body, dialect


def _collapse_whitespace(body: pa.Buffer) -> pa.Buffer:
    """Converts columns that are aligned with whitespace to cells that are separated by one space."""
    text = body.to_pybytes()
    if not any(padding in b"\n" + text + b"\n" for padding in (b"  ", b"\t", b"\n ", b" \n", b" \r")):
        return body
    return pa.py_buffer(
        _QUOTED_CELL_OR_WHITESPACE.sub(lambda match: match[1] or (b" " if match[2] else b""), text)
    )


def _read_csv(
    body: pa.Buffer,
    dialect: Dialect,
    column_count: int,
    invalid_row_handler: Callable[[pyarrow.csv.InvalidRow], str] | None = None,
) -> pa.Table:
    """Parses `body` into `column_count` text columns.

    With `invalid_row_handler` it uses one thread, because only then does Arrow report row numbers.
    """
    names = [str(index + 1) for index in range(column_count)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(body if body.size else b"\n"),
        pyarrow.csv.ReadOptions(
            use_threads=invalid_row_handler is None, block_size=BLOCK_BYTES, column_names=names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            escape_char=dialect.escape or False,
            newlines_in_values=True,
            invalid_row_handler=invalid_row_handler,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )


def _make_ragged_row_error(path: str, row: pyarrow.csv.InvalidRow, layout: TextLayout) -> InputError:
    delimiter = layout.dialect.delimiter
    message = (
        f"{path}, row {layout.data_start + row.number}: {row.actual_columns} fields, expected "
        f"{row.expected_columns} with the delimiter {quote_value(delimiter)}: "
        f"{quote_value(row.text.replace(PLACEHOLDER, delimiter))}. To skip lines above or below the table, "
        "pass --skip-rows N or --skip-last N; for another delimiter, --delimiter"
    )
    if "\\" in row.text:
        message += f"; if a backslash escapes characters, {format_option(path, 'escape', '\\\\')}"
    if '"' in row.text or "'" in row.text:
        message += f"; for another quote character or none, {format_option(path, 'quote', 'CHARACTER|none')}"
    return InputError(message)


def _reject_unclosed_quote(path: str, body: pa.Buffer, table: pa.Table, layout: TextLayout) -> None:
    """Rejects a quote that is not closed in its cell. Arrow would read the following rows into that cell."""
    delimiter = layout.dialect.delimiter
    embedded_row = f"\n[^\n{delimiter}]*" + f"[{delimiter}][^\n]*" * (table.num_columns - 1)
    if delimiter != "\t":
        embedded_row += "|\n$"
    for column in table.columns:
        if not may_contain_substring(column, b"\n"):
            continue
        row = pc.index(pc.match_substring_regex(column, embedded_row), True).as_py()
        # Few programs quote tab-separated cells, so there a cell that contains a whole row more likely comes
        # from two stray quotes.
        if (delimiter == "\t" and row >= 0) or not _has_valid_quoting(body, layout.dialect):
            raise InputError(
                f"{path}, near row {layout.data_start + max(row, 0) + 1}: a quote is opened and not closed. "
                f"If the file does not quote its cells, pass {format_option(path, 'quote', 'none')}; "
                'otherwise quote the cell and double its quote character: """Hello"'
            )


def _has_valid_quoting(body: pa.Buffer, dialect: Dialect) -> bool:
    delimiter, quote, escape = dialect
    rows = csv.reader(open_text(body), delimiter=delimiter, quotechar=quote, escapechar=escape, strict=True)
    try:
        deque(rows, maxlen=0)
    except csv.Error:
        return False
    return True
