"""Reads delimited text strictly, and with every column as text, so that `007` stays `007`."""

import codecs
import csv
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.read_options import ReadOptions
from nodekin_tables.formats.delimited.body import parse_body
from nodekin_tables.formats.delimited.footers import drop_last_lines, reject_footnote
from nodekin_tables.formats.delimited.headers import TextLayout, detect_layout
from nodekin_tables.formats.delimited.rows import open_text, read_sample
from nodekin_tables.formats.streams import BLOCK_BYTES


def read_delimited(
    path: str, content: pa.Buffer, options: ReadOptions, is_edge_table: bool
) -> tuple[pa.Table, TextLayout]:
    """Parses the UTF-8 `content` of the file `path`. Without a header, columns are named by position."""
    csv.field_size_limit(BLOCK_BYTES)
    if content[:3].to_pybytes() == codecs.BOM_UTF8:
        content = content[3:]
    if options.skip_last:
        content = drop_last_lines(content, options.skip_last)
    lines = read_sample(content, options.skip_rows or 0)
    layout = detect_layout(
        path, lines, lambda: islice(open_text(content), len(lines), None), options, is_edge_table
    )
    body = content[len("".join(lines[: layout.data_start]).encode()) :]
    if options.skip_last is None:
        reject_footnote(path, body, layout.dialect)
    table = _drop_empty_rows(parse_body(path, body, layout))
    if layout.dialect.delimiter == " ":  # a comment may have as many words as the table has columns
        is_comment = pc.is_in(table[0], pa.array(["#", "%"]))
        if pc.any(is_comment).as_py():
            table = table.filter(pc.invert(is_comment))
    return table.rename_columns(layout.column_names or table.column_names), layout


def _drop_empty_rows(table: pa.Table) -> pa.Table:
    if not table[0].null_count:
        return table
    return table.filter(reduce(pc.or_, (column.is_valid() for column in table.columns)))
