"""Assigns each row of an edge table to the relation that its relation column names."""

import logging
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import IndexArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.parsing import TEXT_TYPE, CellError, parse_strings, reject_nulls
from nodekin_graph.schema import DEFAULT_RELATION, MAX_RELATIONS, Relation, normalize_column_name
from nodekin_tables.config import EdgeTable, Tables
from nodekin_tables.table_file import TableFile


def find_relation_column(
    spec: EdgeTable, file: TableFile, tables: Tables, known_relations: list[Relation]
) -> str | None:
    """Returns the relation column of `file`, or None if all of its rows belong to one relation.

    `known_relations` are the relations of a model or a store between the table's two types.
    """
    if spec.relation != DEFAULT_RELATION:
        _validate_named_relation(spec, file, known_relations)
        return None
    if spec.relation_column:
        return file.require_column(spec.relation_column)
    names = [tables.relation_column, *(relation.relation_column for relation in known_relations)]
    return next(filter(None, (file.find_column(name) for name in names if name)), None)


def group_rows_by_relation(file: TableFile, column: str) -> dict[str, IndexArray]:
    """Returns the ascending row indexes of each value of `column`, in the order of the values."""
    values = pa.chunked_array(file.parse_chunks(column, _parse_relation_names), TEXT_TYPE)
    distinct_names = values.unique()
    if len(distinct_names) > MAX_RELATIONS:
        raise InputError(
            f"{file.path}: the relation column {quote_value(column)} has {len(distinct_names):,} "
            f"distinct values, such as {format_list(distinct_names[:3].to_pylist())}; "
            f"expected at most {MAX_RELATIONS}. "
            "Pass the column that holds the event type as --relation-column"
        )
    codes = np.asarray(pc.index_in(values, distinct_names), np.uint8)
    return {
        name: np.flatnonzero(codes == code)
        for name, code in sorted(zip(distinct_names.to_pylist(), range(len(distinct_names))))
    }


def warn_of_similar_values(file: TableFile, column: str, rows_by_name: dict[str, IndexArray]) -> None:
    """Logs a warning for values that differ only in case, spacing, Unicode form or trailing punctuation."""
    first_names: dict[str, str] = {}
    for name, rows in rows_by_name.items():
        stem = re.sub(r"(?<=\w)[\0.,;!]+$", "", normalize_column_name(unicodedata.normalize("NFKC", name)))
        if (similar_name := first_names.setdefault(stem, name)) != name:
            logging.getLogger(__name__).warning(
                f"{file.path}: the relation column {quote_value(column)} has {quote_value(similar_name)} in "
                f"{len(rows_by_name[similar_name]):,} rows and {quote_value(name)} in {len(rows):,}, "
                "which become separate relations; if they are one event type, spell them identically"
            )


def reject_unknown_values(
    file: TableFile, column: str, rows_by_name: dict[str, IndexArray], known_relations: list[Relation]
) -> None:
    """Raises InputError, with the first such row, if a value names none of `known_relations`."""
    known_names = [relation.name for relation in known_relations]
    for name, rows in rows_by_name.items():
        if name not in known_names:
            with file.locate_errors(column):
                raise CellError(
                    int(rows[0]),
                    f"{quote_value(name)}, which is in {len(rows):,} rows, is not a relation of the model; "
                    f"expected one of {format_list(known_names)}. Remove those rows, or train a new model "
                    "with --relation-column on tables that have them",
                )


def _validate_named_relation(spec: EdgeTable, file: TableFile, known_relations: list[Relation]) -> None:
    """Raises InputError if `spec.relation` conflicts with a relation column of `spec` or of `file`."""
    if spec.relation_column:
        raise InputError(
            f"{file.path} has both relation = {spec.relation!r} and relation_column = "
            f"{spec.relation_column!r}; expected only one of them"
        )
    for relation in known_relations:
        saved_column = relation.relation_column if relation.name == spec.relation else None
        if column := saved_column and file.find_column(saved_column):
            names = pa.chunked_array(file.parse_chunks(column, parse_strings), TEXT_TYPE).unique()
            if other_names := sorted(set(names.drop_null().to_pylist()) - {spec.relation}):
                raise InputError(
                    f"{file.path} is given as relation {quote_value(spec.relation)}, but its relation column "
                    f"{quote_value(column)} has {format_list(other_names)}; omit the relation, as in "
                    f"--edges {spec.source}:{spec.target}=FILE"
                )


def _parse_relation_names(values: pa.Array) -> pa.Array:
    names = parse_strings(values)
    reject_nulls(names, "the relation is empty; fill it in, or skip such rows with --skip-incomplete")
    return names
