"""Handles the lines below a delimited table."""

import re

import pyarrow as pa

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.read_options import format_option
from nodekin_tables.formats.delimited.dialects import Dialect
from nodekin_tables.formats.delimited.rows import EMPTY_ROW_CHARACTERS, parse_rows

_FOOTNOTE = re.compile(r"\(\d+ rows?( affected)?\)|[#%] .*")


def drop_last_lines(content: pa.Buffer, line_count: int) -> pa.Buffer:
    """Returns `content` without its last `line_count` lines. Trailing empty lines are not counted."""
    dropped_lines = _split_last_lines(content, content.size)[-line_count:]
    return content[: content.size - sum(map(len, dropped_lines))]


def reject_footnote(path: str, body: pa.Buffer, dialect: Dialect) -> None:
    """Rejects a note below the table, which would otherwise be read as a node."""
    lines = [line.decode(errors="replace") for line in _split_last_lines(body, 1 << 14)[-4:]]
    rows = parse_rows([line.splitlines()[0] for line in lines], 0, dialect)
    if len(rows) < 2:
        return
    if dialect.quote and lines[-1].count(dialect.quote) % 2:  # the line ends a multi-line cell
        return
    previous_row, last_row = rows[-2:]
    is_sentence = (
        len(last_row.nonempty_cells) == 1 < len(previous_row.nonempty_cells)
        and " " in last_row.nonempty_cells[0]
    )
    if _FOOTNOTE.fullmatch(lines[-1].strip()) or (is_sentence and last_row.start > previous_row.stop):
        raise make_footer_error(path, lines[-1].strip())


def make_footer_error(path: str, text: str) -> InputError:
    """Returns the error for a last row that contains `text`, and may be either a footer or data."""
    return InputError(
        f"{path}: the last row, {quote_value(text)}, looks like a total or a note. Pass "
        f"{format_option(path, 'skip-last', 1)} to skip it, or "
        f"{format_option(path, 'skip-last', 0)} to read it"
    )


def _split_last_lines(content: pa.Buffer, byte_count: int) -> list[bytes]:
    """Returns the lines in the last `byte_count` bytes. Trailing empty lines are joined to the last line."""
    lines = content[max(0, content.size - byte_count) :].to_pybytes().splitlines(keepends=True)
    for index in reversed(range(len(lines))):
        if lines[index].strip(EMPTY_ROW_CHARACTERS.encode()):
            return [*lines[:index], b"".join(lines[index:])]
    return []
