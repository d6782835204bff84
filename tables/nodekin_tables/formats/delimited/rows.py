"""Splits the sample at the start of a delimited file into rows."""

import io
import re
from typing import NamedTuple

import pyarrow as pa

from nodekin_tables.formats.delimited.dialects import Dialect

SAMPLE_LINES = 200
EMPTY_ROW_CHARACTERS = " \t\r\n,;|"
_COMMENT = re.compile(r"[#%]([#% \r\n]|$)")


class Row(NamedTuple):
    """The trimmed cells of a row that spans the lines from `start` up to `stop`."""

    start: int
    stop: int
    cells: list[str]

    @property
    def nonempty_cells(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def open_text(content: pa.Buffer) -> io.TextIOWrapper:
    """Returns a text stream over the UTF-8 `content`, whose lines keep their line endings."""
    return io.TextIOWrapper(pa.BufferReader(content), encoding="utf-8", newline="")


def is_empty_or_comment(line: str) -> bool:
    """Returns whether `line` has only delimiters and whitespace, or is a `#` or `%` comment."""
    return not line.strip(EMPTY_ROW_CHARACTERS) or bool(_COMMENT.match(line))


def read_sample(content: pa.Buffer, skipped_line_count: int) -> list[str]:
    """Returns the first lines of `content`: the skipped lines, and `SAMPLE_LINES` lines of data after them.

    Empty lines and comments are included, but not counted. After 1 MiB, five lines of data are enough.
    """
    lines: list[str] = []
    data_line_count = character_count = 0
    for line in open_text(content):
        if len(lines) >= skipped_line_count and not is_empty_or_comment(line):
            data_line_count += 1
        lines.append(line)
        character_count += len(line)
        if data_line_count >= SAMPLE_LINES or (data_line_count >= 5 and character_count > 1 << 20):
            break
    return lines


def parse_rows(lines: list[str], start: int, dialect: Dialect) -> list[Row]:
    """Returns the non-empty rows from line `start` on."""
    rows: list[Row] = []
    for line_count, cells in dialect.parse_lines(lines[start:]):
        row_start = rows[-1].stop if rows else start
        rows.append(Row(row_start, start + line_count, [cell.strip() for cell in cells]))
    return [row for row in rows if row.nonempty_cells]
