"""Detects id columns that were read without error, but would silently add, lose or disconnect nodes."""

import re
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.ids import IdTable, pack_ids
from nodekin_graph.parsing import CellError, is_text, reject_values
from nodekin_protos.column_names import ROW_NUMBER_COLUMNS
from nodekin_tables.column_names import is_common_name
from nodekin_tables.edges import EdgeFile
from nodekin_tables.formats.delimited.headers import make_header_error
from nodekin_tables.nodes import NodeFile
from nodekin_tables.table_file import TableFile
from nodekin_tables.values.arrow import may_contain_substring

ID_SAMPLE_SIZE = 1000
MIN_NODES_FOR_OVERLAP_CHECK = 20  # with fewer rows in the node tables, all may lack edges by coincidence
NO_OVERLAP_HINT = "check --id, the order of the source and target columns, and the format of the ids"

# The node index of each row of an end column, by (table, 0 for the source or 1 for the target).
EndNodes = dict[tuple[EdgeFile, int], IndexArray]


def validate_id_column(ids: IdTable, type_index: int, file: TableFile, name: str) -> None:
    """Checks the column `name` for a misread header and for duplicate spellings, against all of `ids`."""
    if file.layout and file.has_column_names and name:
        _reject_misread_header(ids, type_index, file, name)
    _reject_float_duplicates(ids, type_index, file, name)


def _reject_misread_header(ids: IdTable, type_index: int, file: TableFile, name: str) -> None:
    """Rejects a repeated header, which would add a node, and a data row that was read as the header."""
    is_node = ids.find_ids(pack_ids([name]), np.array([type_index], np.uint8))[0] >= 0
    if is_node and len(file.column_names) > 1:
        matches = (
            pc.equal(pc.utf8_trim_whitespace(file.table[header]), header) for header in file.column_names[:2]
        )
        with file.locate_errors(name):
            problem = "is in a row that repeats the header; remove the row"
            reject_values(file.table[name], reduce(pc.and_, matches), problem)
    # A header such as `u1` above ids such as `u2` is probably an id too.
    template = re.sub(r"\d+", "0", name)
    id_templates = [re.sub(r"\d+", "0", text or "") for text in file.read_column(name)[:20].to_pylist()]
    is_data = ("0" in template and template in id_templates) or (is_node and not is_common_name(name))
    if is_data and file.options.header is None:
        raise make_header_error(file.path, name)


def _reject_float_duplicates(ids: IdTable, type_index: int, file: TableFile, name: str) -> None:
    """Rejects an id such as `2.0` that `normalize_ids` left in a column of numbers, if `2` is also a node."""
    texts = file.read_column(name)
    if not may_contain_substring(texts, b"."):
        return
    if not pc.all(pc.match_substring_regex(texts[:ID_SAMPLE_SIZE], r"^\s*-?\d+(\.\d+)?\s*$")).as_py():
        return
    float_ids = texts.filter(pc.match_substring_regex(texts, r"^\s*-?\d+\.0+\s*$")).unique().to_pylist()
    integer_ids = [text.strip().partition(".")[0] for text in float_ids]
    is_node = ids.find_ids(pack_ids(integer_ids), np.full(len(integer_ids), type_index, np.uint8)) >= 0
    if is_node.any():
        index = int(is_node.argmax())
        with file.locate_errors(name):
            raise CellError(
                pc.index(texts, float_ids[index]).as_py(),
                f"the ids {float_ids[index].strip()} and {integer_ids[index]} would be different nodes; "
                "save ids as integers",
            )


def require_complete_joins(node_files: list[NodeFile], node_count: int) -> None:
    """Rejects partial tables that are joined by id, unless each of them has all `node_count` nodes.

    A missing row would become empty cells, and an empty cell clears the stored value.
    """
    for node_file in node_files:
        row_count = sum(
            len(other_file.node_offsets)
            for other_file in node_files
            if other_file.is_concatenated_with(node_file)
        )
        if node_file.value_columns and row_count < node_count:
            raise InputError(
                f"{node_file.file.path} has {row_count} of the {node_count} ids in the tables that it is "
                "joined with, which would clear stored values; ingest the tables separately"
            )


def require_id_overlap(
    ids: IdTable, node_files: list[NodeFile], listed_stop: int, end_nodes: EndNodes
) -> None:
    """Rejects edges whose ids of one type do not match its node tables, whose nodes are below `listed_stop`.

    A wrong id column or another spelling, such as `012` for `12`, would leave linked nodes without features.
    """
    sample = np.concatenate([nodes[:: 1 + len(nodes) // 10_000] for nodes in end_nodes.values()])
    row_count = sum(len(node_file.node_offsets) for node_file in node_files)
    if not len(sample) or row_count < MIN_NODES_FOR_OVERLAP_CHECK:
        return
    # Row numbers match many small integer ids by chance.
    has_row_numbers = any(node_file.id_column in ROW_NUMBER_COLUMNS for node_file in node_files)
    overlap_fraction = float(np.mean(sample < listed_stop))
    if overlap_fraction >= (1 if has_row_numbers else 0.5):
        return
    edge_ids = pa.array(ids.get_ids(sample))
    for node_file in node_files:
        _reject_wrong_id_column(node_file, edge_ids, max(0.9, overlap_fraction))
    if all(not len(nodes) or nodes.min() >= listed_stop for nodes in end_nodes.values()):
        edge_file, end_index = next(key for key, nodes in end_nodes.items() if len(nodes))
        file, name = edge_file.file, edge_file.end_columns[end_index]
        raise InputError(
            f"{file.path}: no id in column {quote_value(name)}, such as "
            f"{quote_value(file.read_column(name)[0])}, is in the node table of type "
            f"{quote_value(edge_file.end_types[end_index])}; {NO_OVERLAP_HINT}"
        )


def _reject_wrong_id_column(node_file: NodeFile, edge_ids: pa.Array, max_fraction: float) -> None:
    """Raises InputError if a column other than the id column contains over `max_fraction` of `edge_ids`."""
    for name in node_file.value_columns:
        values = node_file.file.read_column(name)
        if not (is_text(values.type) or pa.types.is_integer(values.type)):
            continue
        if np.mean(pc.is_in(edge_ids, values.cast(pa.string()).combine_chunks())) > max_fraction:
            raise InputError(
                f"{node_file.file.path}: most ids of the edges are in column {quote_value(name)}, and not in "
                f"the id column {quote_value(node_file.id_column)}; pass --id {quote_value(name)}"
            )
