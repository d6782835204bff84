"""Chooses the source and target columns of an edge table: by option, header name or position."""

import re
from collections.abc import Sequence

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.read_options import format_option
from nodekin_graph.schema import normalize_column_name
from nodekin_protos.column_names import END_NAME_PAIRS, is_id_column_of_type
from nodekin_tables.column_names import is_row_id_name
from nodekin_tables.table_file import TableFile

OptionalNames = Sequence[str | None]  # column names; usually those of the source and the target

_ID_SUFFIX = r"\W?(id|uuid|guid|key|code|no|number|idx|index)?"
_EDGE_ATTRIBUTE = re.compile(
    r"(?i)(unix|event)?_?(timestamp|datetime|time|date)|ts|\w+_at|rating|weight|score"
)


def find_end_columns(
    file: TableFile,
    end_types: Sequence[str],
    requested_names: OptionalNames,
    saved_names: OptionalNames,
    reserved_names: OptionalNames,
) -> list[str]:
    """Returns the source and target columns of `file`, whose node types are `end_types`.

    `requested_names` come from options, and `saved_names` from the relation's first table. The columns in
    `reserved_names`, such as the weight, are never chosen.
    """
    requested_names = [name and file.require_column(name) for name in requested_names]
    if requested_names[0] and requested_names[0] == requested_names[1]:
        raise InputError(
            f"{file.path}: --source-column and --target-column are both {quote_value(requested_names[0])}; "
            "expected two different columns"
        )
    unavailable_names = {*requested_names, *(name and file.find_column(name) for name in reserved_names)}
    candidates = [name for name in file.column_names if name not in unavailable_names]
    ends_by_position = _fill_missing_ends(file, requested_names, candidates)
    ends_by_name = _match_names(file, end_types, requested_names, saved_names, candidates)
    unmatched_names = [name for name in candidates if name not in ends_by_name]
    if all(ends_by_name) or (any(ends_by_name) and len(unmatched_names) == 1):
        return _fill_missing_ends(file, ends_by_name, unmatched_names)
    if not any(ends_by_name) and _are_ends_swapped(ends_by_position, end_types):
        return ends_by_position[::-1]
    if problem := _find_contradiction(file, end_types, ends_by_name, ends_by_position, candidates):
        raise InputError(
            f"{file.path}: {problem}. Select the end columns of {end_types[0]}:{end_types[1]} with "
            f"{format_option(file.path, 'source-column', 'COLUMN')} and "
            f"{format_option(file.path, 'target-column', 'COLUMN')}; "
            f"its columns: {format_list(file.column_names)}"
        )
    return ends_by_position


def _fill_missing_ends(file: TableFile, end_columns: OptionalNames, candidates: list[str]) -> list[str]:
    """Replaces each None in `end_columns` with the next of `candidates`."""
    remaining_candidates = iter(candidates)
    filled_ends = [name or next(remaining_candidates, None) for name in end_columns]
    if None in filled_ends:
        raise InputError(
            f"{file.path}: an edge table needs two columns, but its first row has "
            f"{format_list(file.column_names)}; if the delimiter was not detected, pass --delimiter"
        )
    return [str(name) for name in filled_ends]


def _match_names(
    file: TableFile,
    end_types: Sequence[str],
    requested_names: OptionalNames,
    saved_names: OptionalNames,
    candidates: list[str],
) -> OptionalNames:
    """Returns the column that each end's name identifies, or None."""
    matches = [name and file.find_column(name) for name in saved_names]
    matches = [name if name in candidates else None for name in matches]
    if end_types[0] == end_types[1] and not all(matches):
        matches = [None, None]
    end_columns = [name or match for name, match in zip(requested_names, matches)]
    if end_types[0] != end_types[1]:
        for index, type_name in enumerate(end_types):
            names = [
                name for name in candidates if name not in end_columns and _is_id_of_type(name, type_name)
            ]
            names = [name for name in names if name in candidates[:2]] or names
            if not end_columns[index] and len(names) == 1:
                end_columns[index] = names[0]
    if any(end_columns):
        return end_columns
    informative_names = [
        name for name in candidates if not is_row_id_name(name) and not _EDGE_ATTRIBUTE.fullmatch(name)
    ]
    return next(
        (pair for pair in _find_generic_pairs(file) if set(pair) == set(informative_names[:2])), end_columns
    )


def _find_generic_pairs(file: TableFile) -> list[OptionalNames]:
    """Returns the pairs of columns such as `source` and `target` that `file` has."""
    pairs: list[OptionalNames] = [[file.find_column(name) for name in pair] for pair in END_NAME_PAIRS]
    return [pair for pair in pairs if all(pair)]


def _find_contradiction(
    file: TableFile,
    end_types: Sequence[str],
    ends_by_name: OptionalNames,
    ends_by_position: list[str],
    candidates: list[str],
) -> str:
    """Returns why the header contradicts `ends_by_position`, or an empty string."""
    is_same_type = end_types[0] == end_types[1]
    for type_name, other_type, match, name in zip(end_types, end_types[::-1], ends_by_name, ends_by_position):
        if match and match != name:
            return (
                f"column {quote_value(match)} holds the ids of {quote_value(type_name)}, but no column "
                "name identifies the other end"
            )
        if match or _mentions_type(name, type_name):
            continue
        if not name:
            return "one of the first two columns has no name, and may be row numbers"
        if len(candidates) > 2 and is_row_id_name(name) and _is_row_counter(file, name):
            return f"column {quote_value(name)} holds row numbers"
        if (
            (len(candidates) > 2 and _EDGE_ATTRIBUTE.fullmatch(name))
            or (not any(ends_by_name) and _mentions_type(name, other_type))
            or sum(_is_id_of_type(candidate, type_name) for candidate in candidates)
            > (1 if is_same_type else 0)
            or (
                is_same_type and sum(_mentions_type(candidate, type_name) for candidate in candidates[:3]) > 1
            )
            or (not any(ends_by_name) and _find_generic_pairs(file))
        ):
            return (
                f"by position, column {quote_value(name)} would hold the ids of {quote_value(type_name)}, "
                "but the header suggests otherwise"
            )
    return ""


def _are_ends_swapped(names: list[str], end_types: Sequence[str]) -> bool:
    return all(
        _mentions_type(name, other_type) and not _mentions_type(name, type_name)
        for name, type_name, other_type in zip(names, end_types, end_types[::-1])
    )


def _is_id_of_type(name: str, type_name: str) -> bool:
    """Returns whether `name` is like `movie`, `movieId` or `id_movie`, for the type `movie` or `movies`."""
    return is_id_column_of_type(normalize_column_name(name), normalize_column_name(type_name), _ID_SUFFIX)


def _mentions_type(name: str, type_name: str) -> bool:
    """Returns whether one word of `name` is the type, as in `movie_title`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(_is_id_of_type(word, type_name) for word in (name, *words))


def _is_row_counter(file: TableFile, name: str) -> bool:
    """Returns whether the first values of the column `name` count up from 0 or 1."""
    values = [str(value) for value in file.read_column(name)[:100].to_pylist()]
    return len(values) > 1 and any(
        values == [str(start + index) for index in range(len(values))] for start in (0, 1)
    )
