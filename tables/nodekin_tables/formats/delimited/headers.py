"""Locates the header and the first data row of delimited text, below any comments and titles.

A line is skipped only if it cannot be part of the table. An ambiguous file raises an error.
"""

import re
from statistics import mode
from typing import NamedTuple

from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.parsing import MISSING_WORDS
from nodekin_graph.read_options import ReadOptions, format_option
from nodekin_tables.column_names import is_common_name, is_id_name
from nodekin_tables.formats.delimited.dialects import Dialect, LineReader, detect_dialect
from nodekin_tables.formats.delimited.rows import Row, is_empty_or_comment, parse_rows

MAX_TITLE_ROWS = 30
_WORDS_AMONG_NUMBERS = {*MISSING_WORDS, "nan", "inf"}
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
_YEAR_OR_DATE = re.compile(r"(19|20)\d\d(-\d\d-\d\d)?")
_DATE_OR_EMAIL = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}|\S+@\S+\.\S")


class TextLayout(NamedTuple):
    """The dialect and the header of a delimited file."""

    dialect: Dialect
    data_start: int  # the number of lines before the first data row
    column_names: list[str] | None  # None if the file has no header
    column_count: int
    skipped_line_count: int  # comments, titles, and a separator line under the header


def detect_layout(
    path: str, lines: list[str], read_rest: LineReader, options: ReadOptions, is_edge_table: bool
) -> TextLayout:
    """Returns the layout of the file that starts with `lines`. `options` override detection."""
    comments_start, start = _find_comment_lines(lines, options.skip_rows)
    dialect = detect_dialect(lines[start:] or lines[-1:], read_rest, options)
    rows = parse_rows(lines, start, dialect)
    if not is_edge_table and not options.delimiter and rows and _is_single_column(rows, dialect):
        dialect = dialect._replace(delimiter=",")
        rows = parse_rows(lines, start, dialect)
    comments = parse_rows([line.lstrip("#% ") for line in lines[:start]], comments_start, dialect)
    if not rows and not comments:
        raise InputError(f"{path} is empty; expected at least a header row")
    title_count = _count_titles(path, rows, dialect) if rows and options.skip_rows is None else 0
    rows = rows[title_count:]
    skipped_line_count = len(comments) + title_count
    if not rows or (comments and not title_count and _is_commented_header(path, comments[-1], rows, options)):
        rows = [comments[-1], *rows]
        skipped_line_count -= 1
    elif not (_has_header(path, rows, dialect, is_edge_table) if options.header is None else options.header):
        return TextLayout(dialect, rows[0].start, None, len(rows[0].cells), skipped_line_count)
    names = _align_column_names(rows[0].cells, rows[1:])
    if len(names) > 1 and len(rows) > 1 and _is_separator_line(rows[1].cells[: len(names)]):
        return TextLayout(dialect, rows[1].stop, names, len(names), skipped_line_count + 1)
    return TextLayout(dialect, rows[0].stop, names, len(names), skipped_line_count)


def make_header_error(path: str, text: str) -> InputError:
    """Returns the error for a first row that contains `text`, and may be either a header or data."""
    return InputError(
        f"{path} may have no header: its first row contains {quote_value(text)}, which looks like data. "
        f"Pass {format_option(path, 'header', 'no')} if it is data, or {format_option(path, 'header', 'yes')}"
    )


def _find_comment_lines(lines: list[str], skip_rows: int | None) -> tuple[int, int]:
    """Returns the start and stop of the leading lines that are empty or comments, and may hold the header."""
    if skip_rows is not None:
        return skip_rows, skip_rows
    stop = next((index for index, line in enumerate(lines) if not is_empty_or_comment(line)), len(lines))
    if lines and lines[0].startswith("%%MatrixMarket"):  # it has no header, and its first row holds the sizes
        return stop + 1, stop + 1
    return 0, stop


def _is_separator_line(cells: list[str]) -> bool:
    return all(re.fullmatch(r":?-{3,}:?", cell) for cell in cells)


def _is_single_column(rows: list[Row], dialect: Dialect) -> bool:
    """Returns whether the detected delimiter occurs only inside values, as in `A|B` or `Rocky 2`."""
    name, *other_names = rows[0].cells
    if dialect.delimiter == " ":
        has_numbers = all(any(map(_NUMBER.fullmatch, row.cells)) for row in rows[len(rows) // 2 :])
        return not (has_numbers and (len(other_names) > 1 or _NUMBER.fullmatch(name) or is_id_name(name)))
    if other_names or " " in name or (rows[1:] and rows[1].start > rows[0].stop):
        return False
    has_header_below = any(_is_header(row, rows[index + 1 :]) for index, row in enumerate(rows[1:5], 1))
    return is_common_name(name) or (dialect.delimiter == "|" and not has_header_below)


def _is_header(row: Row, rows_below: list[Row]) -> bool:
    """Returns whether `row` has a common column name, or a word above a column of numbers."""
    return not _NUMBER.fullmatch(row.cells[0]) and (
        any(map(is_common_name, row.cells)) or _has_word_above_numbers(row, rows_below)
    )


def _has_word_above_numbers(row: Row, rows_below: list[Row]) -> bool:
    full_rows = [other_row.cells for other_row in rows_below if len(other_row.cells) >= len(row.cells)]
    return any(
        re.fullmatch(r"[^\W\d]\D{2,}", name)
        and name.lower() not in _WORDS_AMONG_NUMBERS
        and len(values := [cell for cell in cells if cell]) > 1
        and all(_NUMBER.fullmatch(value) or value.lower() in _WORDS_AMONG_NUMBERS for value in values)
        for name, *cells in zip(row.cells[:50], *full_rows)
    )


def _count_titles(path: str, rows: list[Row], dialect: Dialect) -> int:
    """Returns the number of title rows above the header.

    A title has one cell, or differs from the table in width and is followed by an empty line.
    """
    width = mode(len(row.cells) for row in reversed(rows))
    if rows[0].cells[0].startswith(("#", "%")) and len(rows[0].cells) != width:
        return 1 + _count_titles(path, rows[1:], dialect)
    for index, row in enumerate(rows[1:MAX_TITLE_ROWS], 1):
        # A header has only words, and names every column, except perhaps the first.
        words = [cell for cell in row.nonempty_cells if not _NUMBER.fullmatch(cell)]
        column_count = max(len(other_row.nonempty_cells) for other_row in rows[index:])
        named_column_count = column_count if row.cells[0] else column_count - 1
        if len(words) < max(2, len(row.nonempty_cells), named_column_count) or len(row.cells) != width:
            continue
        is_separate = row.start > rows[index - 1].stop or dialect.delimiter == " "
        if _is_header(row, rows[index + 1 :]) and all(
            len(title.nonempty_cells) == 1
            or (is_separate and (len(title.nonempty_cells) < len(words) or len(title.cells) != width))
            for title in rows[:index]
        ):
            return index
        has_common_names = all(map(is_common_name, words[:2])) and not all(
            map(is_common_name, rows[0].cells[:2])
        )
        is_second_header = index == 1 and _has_word_above_numbers(row, rows[2:])
        if has_common_names or (is_second_header and not any(map(is_common_name, rows[0].cells))):
            raise InputError(
                f"{path}, row {row.start + 1}: {quote_value(dialect.delimiter.join(row.cells))} looks like "
                f"the header. Pass {format_option(path, 'skip-rows', row.start)} if it is, or "
                f"{format_option(path, 'skip-rows', rows[0].start)} if it is not"
            )
    return 0


def _is_commented_header(path: str, comment: Row, rows: list[Row], options: ReadOptions) -> bool:
    """Returns whether `comment`, the last one above `rows`, is the header, as in numpy's and SNAP's files."""
    if len(comment.cells) != len(rows[0].cells) or options.header is False or _is_header(rows[0], rows[1:]):
        return False
    if _is_header(comment, rows):
        return True
    if options.header or _NUMBER.fullmatch(rows[0].cells[0]):
        return False
    raise InputError(
        f"{path}: either row {comment.start + 1} or row {rows[0].start + 1} may be the header; pass "
        f"{format_option(path, 'skip-rows', comment.start)} or "
        f"{format_option(path, 'skip-rows', rows[0].start)}"
    )


def _has_header(path: str, rows: list[Row], dialect: Dialect, is_edge_table: bool) -> bool:
    """Returns whether the first row is a header, or raises InputError if that is ambiguous."""
    cells = rows[0].cells
    values = [cell for cell in cells if _NUMBER.fullmatch(cell) or _DATE_OR_EMAIL.match(cell)]
    range_start = int(values[0]) if values and values[0].isdecimal() and len(values[0]) < 9 else 0
    is_range = len(values) > 1 and values == [str(range_start + index) for index in range(len(values))]
    if _NUMBER.fullmatch(cells[0]):
        # pandas names columns 0, 1, 2 and so on by default.
        if not (is_range and range_start == 0 and values == cells and dialect.delimiter != " "):
            return False
        if rows[1:] and not any(_NUMBER.fullmatch(row.cells[0]) for row in rows[1:]):
            return True
    elif not values or is_range or any(map(is_common_name, cells)):
        return True
    elif not is_edge_table and all(map(_YEAR_OR_DATE.fullmatch, values)):  # as in `country,2020,2025`
        index = cells.index(values[0])
        cells_below = [cell for row in rows[1:] for cell in row.cells[index : index + 1] if cell]
        if 2 * sum(bool(_YEAR_OR_DATE.fullmatch(cell)) for cell in cells_below) < len(cells_below):
            return True
    raise make_header_error(path, dialect.delimiter.join(cells))


def _align_column_names(names: list[str], rows_below: list[Row]) -> list[str]:
    """Returns `names` with the width of the data rows, if only one of the two has a trailing delimiter."""
    width = mode(len(row.cells) for row in reversed(rows_below)) if rows_below else len(names)
    if width == len(names) + 1 and not any(row.cells[-1] for row in rows_below):
        return [*names, ""]
    return names if any(names[width:]) else names[:width]
