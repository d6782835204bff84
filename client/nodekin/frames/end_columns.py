"""Selects the source and target columns of an edge DataFrame. It raises rather than guess."""

from collections.abc import Sequence

from nodekin.errors import InvalidArgumentError
from nodekin.frames.columns import Frame, match_name, normalize_name
from nodekin.frames.schema import EdgeLayout
from nodekin_protos.column_names import END_NAME_PAIRS, is_id_column_of_type

EndColumns = Sequence[str | None]  # (source, target); None is an end that is not identified


def select_end_columns(
    frame: Frame, layout: EdgeLayout, requested_columns: EndColumns, reserved_columns: Sequence[str | None]
) -> tuple[str, str]:
    """Returns the source and target columns. `reserved_columns`, such as the weights, are never defaults."""
    candidates = [name for name in frame.names if name not in reserved_columns]
    columns_by_type = _find_columns_by_type(layout, candidates)
    default_columns = columns_by_type if any(columns_by_type) else _find_columns_by_order(layout, candidates)
    source, target = (
        default_column if name is None else frame.require_name(name, parameter)
        for name, default_column, parameter in zip(
            requested_columns, default_columns, ("source_column", "target_column")
        )
    )
    if source is None or target is None or source == target:
        raise InvalidArgumentError(
            f"cannot identify two distinct id columns for types={layout.types} (source: {source!r}, target: "
            f"{target!r}); pass `source_column` and `target_column` from {frame.names}"
        )
    if layout.types[0] != layout.types[1] and (source == columns_by_type[1] or target == columns_by_type[0]):
        raise InvalidArgumentError(
            f"source_column={source!r} and target_column={target!r} are in the opposite order of "
            f"types={layout.types}; swap the columns, or pass types={layout.types[::-1]}"
        )
    return source, target


def _find_columns_by_type(layout: EdgeLayout, candidates: list[str]) -> EndColumns:
    """Returns the columns whose names identify an end: the name in `layout.end_columns`, or the type's."""
    schema_columns = (
        [None, None]
        if _is_positional_pair(layout.end_columns)
        else _match_pair(layout.end_columns, candidates)
    )
    if layout.types[0] == layout.types[1]:
        return schema_columns if all(schema_columns) else [None, None]
    unused_columns = [name for name in candidates if name not in schema_columns]
    return [
        name or _find_id_column(type_name, unused_columns)
        for name, type_name in zip(schema_columns, layout.types)
    ]


def _find_columns_by_order(layout: EdgeLayout, candidates: list[str]) -> EndColumns:
    """Returns a pair of columns whose names give only their order, such as `source` and `target`."""
    schema_columns = _match_pair(layout.end_columns, candidates)
    if all(schema_columns):
        # With reversed types, `source` could mean the source of the first table or that of this call.
        return [None, None] if layout.is_reversed else schema_columns
    for pair in END_NAME_PAIRS:
        if all(columns := _match_pair(pair, candidates)):
            return columns
    if len(candidates) == 2 and (layout.is_symmetric or _are_consecutive(*candidates)):
        return candidates
    return [None, None]


def _match_pair(names: EndColumns, candidates: list[str]) -> list[str | None]:
    return [name and match_name(name, candidates) for name in names]


def _find_id_column(type_name: str, candidates: list[str]) -> str | None:
    """Returns the only column with a name like `movie`, `movieId` or `id_movie`, for the type `movie`."""
    type_name = normalize_name(type_name)
    matches = [name for name in candidates if is_id_column_of_type(normalize_name(name), type_name)]
    return matches[0] if len(matches) == 1 else None


def _is_positional_pair(names: EndColumns) -> bool:
    """Returns whether the names, in either order, describe positions and not types."""
    first_name, second_name = sorted(normalize_name(name or "") for name in names)
    return any(first_name in pair or second_name in pair for pair in END_NAME_PAIRS) or _are_consecutive(
        first_name, second_name
    )


def _are_consecutive(first_name: str, second_name: str) -> bool:
    """Returns whether the last character increments, as in 0 and 1, `a` and `b`, or `node1` and `node2`."""
    return bool(first_name) and second_name == first_name[:-1] + chr(ord(first_name[-1]) + 1)
