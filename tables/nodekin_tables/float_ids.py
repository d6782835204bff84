"""Reads the id `17850.0` as `17850`. pandas writes integers that way in a column that has a missing value.

An id that a model or a store already holds keeps its stored spelling.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import BoolArray
from nodekin_graph.ids import IdTable, pack_ids
from nodekin_graph.model.directory import Model
from nodekin_graph.model.id_spelling import FLOAT_ID_PATTERN
from nodekin_graph.parsing import is_text
from nodekin_tables.table_file import TableFile
from nodekin_tables.values.arrow import may_contain_substring

_WHOLE_NUMBER = r"^\s*-?(0|[1-9]\d*)(\.0+)?\s*$"


class KnownIds(NamedTuple):
    """Looks up the ids of a model or a store. The first argument of each function is a type name."""

    contains: Callable[[str, list[str]], BoolArray]  # returns a mask of the ids that exist
    sample: Callable[[str], list[str]] = lambda type_name: []  # returns some ids that exist


def has_integer_ids(
    type_name: str, columns: Sequence[tuple[TableFile, str]], known_ids: KnownIds | None
) -> bool:
    """Returns whether an id such as `1.0` is read as `1`, when `known_ids` has neither spelling.

    `columns` are all id columns of the type, as (file, name). The result is True if each column with such ids
    has only whole numbers, and `known_ids` does not mostly use the float spelling.
    """
    float_ids: list[str] = []
    for file, name in columns:
        ids = _find_float_ids(file, name)
        if ids is None:
            continue
        is_typed_text = not file.layout and is_text(file.read_column(name).type)  # its spelling is intended
        if is_typed_text or (
            file.layout and not pc.all(pc.match_substring_regex(ids.texts, _WHOLE_NUMBER)).as_py()
        ):
            return False
        float_ids += ids.spellings
    if not known_ids or not float_ids:
        return True
    float_count = known_ids.contains(type_name, float_ids).sum()
    integer_count = known_ids.contains(type_name, _strip_fractions(float_ids)).sum()
    if float_count or integer_count:
        return bool(float_count <= integer_count)
    sample = pa.array(known_ids.sample(type_name), pa.string())
    return not pc.all(_is_float_id(sample)).as_py()


def normalize_ids(
    file: TableFile, name: str, type_name: str, as_integers: bool, known_ids: KnownIds | None
) -> TableFile:
    """Returns `file` with ids such as `1.0` in the column `name` replaced by their integer form.

    The spelling in `known_ids` takes precedence. Other ids follow `as_integers`, from `has_integer_ids`.
    """
    ids = _find_float_ids(file, name)
    if ids is None:
        return file
    integer_ids = _strip_fractions(ids.spellings)
    is_integer = np.full(len(integer_ids), as_integers)
    if known_ids:
        is_integer |= known_ids.contains(type_name, integer_ids)
        is_integer &= ~known_ids.contains(type_name, ids.spellings)
    replacements = pa.array(integer_ids, ids.texts.type, mask=~is_integer)
    texts = pc.coalesce(replacements.take(pc.index_in(ids.texts, ids.values)), ids.texts)
    return replace(file, table=file.table.set_column(file.column_names.index(name), name, texts))


def get_known_ids(model: Model) -> KnownIds:
    """Returns a lookup of the nodes for which `model` has a learned vector or a Laplacian encoding."""
    schema = model.manifest.schema

    def contains_ids(type_name: str, ids: list[str]) -> BoolArray:
        if not (node_vectors := model.assets.known or model.assets.basis):
            return np.zeros(len(ids), np.bool_)
        types = np.full(len(ids), schema.get_type_index(type_name), np.uint8)
        hashes = IdTable.create_empty(schema.type_names).compute_hashes(pack_ids(ids), types)
        return node_vectors.contains_hashes(hashes)

    return KnownIds(contains_ids)


class _FloatIds(NamedTuple):
    texts: pa.ChunkedArray  # the whole column
    values: pa.Array  # its distinct float-spelled ids

    @property
    def spellings(self) -> list[str]:
        return list(pc.utf8_trim_whitespace(self.values).to_pylist())


def _find_float_ids(file: TableFile, name: str) -> _FloatIds | None:
    texts = file.read_column(name)
    if pa.types.is_decimal(texts.type):
        texts = pa.chunked_array([_format_decimals(chunk) for chunk in texts.chunks], pa.string())
    if not may_contain_substring(texts, b"."):
        return None
    values = texts.filter(pc.match_substring(texts, ".0")).unique()
    values = values.filter(_is_float_id(values))
    return _FloatIds(texts, values) if len(values) else None


def _format_decimals(decimals: pa.Array) -> pa.Array:
    """Converts decimals to text. Arrow formats a zero with a scale of 7 or more as `0E-7`, and so on."""
    return pc.replace_substring_regex(decimals.cast(pa.string()), r"^0E-\d+$", "0.0")


def _is_float_id(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.match_substring_regex(texts, FLOAT_ID_PATTERN)


def _strip_fractions(ids: list[str]) -> list[str]:
    return [node_id.partition(".")[0] for node_id in ids]
