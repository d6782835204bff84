"""Detects the dialect of delimited text with CleverCSV."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from nodekin_graph.read_options import ReadOptions

PLACEHOLDER = "\x1f"  # replaces a multi-byte delimiter, which no CSV reader accepts
_DELIMITERS = ("\t", "::", ";", ",", "|")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

LineReader = Callable[[], Iterable[str]]  # returns the lines that follow a sample, lazily


class Dialect(NamedTuple):
    """The delimiter, quote character and escape character of a file."""

    delimiter: str
    quote: str | None = '"'
    escape: str | None = None

    def parse_lines(self, lines: Iterable[str], strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yields the number of lines consumed so far, and the cells of each row."""
        delimiter, quote, escape = self
        if delimiter == " ":
            lines = (line.replace("\t", " ").strip() for line in lines)
        elif len(delimiter.encode()) > 1:
            lines = (line.replace(self.delimiter, PLACEHOLDER) for line in lines)
            delimiter, quote = PLACEHOLDER, None
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quotechar=quote,
            escapechar=escape,
            skipinitialspace=True,
            strict=strict,
        )
        return ((reader.line_num, cells) for cells in reader)


def detect_dialect(lines: list[str], read_rest: LineReader, options: ReadOptions) -> Dialect:
    """Returns the dialect of the sample `lines`. `options` override detection.

    The delimiter is a space if no other one is found. Quoting follows RFC 4180 unless the sample violates it.
    """
    delimiter = _DELIMITER_NAMES.get(options.delimiter or "", options.delimiter)
    candidates = [delimiter] if delimiter else _find_delimiters(lines)
    quote = None if options.quote == "none" else options.quote or '"'
    dialect = Dialect(candidates[0], quote, options.escape)
    # CleverCSV does not see a sample of uniform width: it would prefer the `|` of a tags column to commas.
    for candidate in candidates:
        widths = _find_row_widths(dialect._replace(delimiter=candidate), lines, read_rest)
        if len(widths) == 1 and (widths != {1} or len(candidates) == 1):
            return dialect._replace(delimiter=candidate)

    import clevercsv  # this import takes about 0.2 s

    sample = "".join(lines).replace("::", PLACEHOLDER)
    detected_dialect = clevercsv.Detector().detect(
        sample, [text.replace("::", PLACEHOLDER) for text in candidates]
    )
    if detected_dialect and detected_dialect.delimiter:
        dialect = dialect._replace(delimiter=detected_dialect.delimiter.replace(PLACEHOLDER, "::"))
    if detected_dialect and not (
        options.quote or options.escape or _find_row_widths(dialect, lines, read_rest)
    ):
        if detected_dialect.escapechar == "\\":
            return dialect._replace(escape="\\")
        if dialect.delimiter == "\t" and not detected_dialect.quotechar:
            return dialect._replace(quote=None)
    return dialect


def _find_delimiters(lines: list[str]) -> list[str]:
    """Returns the delimiters that occur in the first line, then those that occur in most lines."""
    first_line_delimiters = [delimiter for delimiter in _DELIMITERS if lines and delimiter in lines[0]]
    frequent_delimiters = [
        delimiter
        for delimiter in _DELIMITERS
        if 2 * sum(delimiter in line for line in lines) >= max(len(lines), 3)
    ]
    return list(dict.fromkeys(first_line_delimiters + frequent_delimiters)) or [" "]


def _find_row_widths(dialect: Dialect, lines: list[str], read_rest: LineReader) -> set[int]:
    """Returns the distinct widths of the rows that start in `lines`, or none if their quoting is invalid.

    The last row continues in `read_rest()` if `lines` ends inside a quoted cell.
    """
    widths = set()
    try:
        for line_count, cells in dialect.parse_lines(chain(lines, read_rest()), strict=True):
            widths.add(len(cells))
            if line_count >= len(lines):
                break
    except csv.Error:
        return set()
    return widths - {0}
