"""Assigns the rows of an edge DataFrame to relations."""

import numpy as np
from numpy.typing import NDArray

from nodekin.errors import InvalidArgumentError
from nodekin.frames.columns import Frame
from nodekin.frames.schema import EdgeLayout, find_edge_layouts
from nodekin.frames.values import encode_ids
from nodekin.results import Info

TIME_WINDOW = 3600.0  # in the store's time unit; an hour is far below the server's default lateness bound

type RowGroup = tuple[EdgeLayout, NDArray[np.intp]]


def select_layouts(
    frame: Frame, info: Info, types: tuple[str, str] | None, relation: str | None
) -> tuple[list[EdgeLayout], str | None]:
    """Returns the relations that the rows may belong to, and the column that selects among them, if any."""
    layouts = find_edge_layouts(info, types, relation)
    columns = {
        (name, layout.types) for layout in layouts if (name := frame.find_name(layout.relation_column))
    }
    if len(columns) == 1:
        ((column, column_types),) = columns
        return [layout for layout in layouts if layout.types == column_types], column
    if len(layouts) == 1:
        return layouts, None
    names = [f"{relation.source}:{relation.name}:{relation.target}" for relation in info.relations]
    saved_column = next(filter(None, (layout.relation_column for layout in layouts)), None)
    alternative = f", or add the relation column {saved_column!r}" if saved_column and not columns else ""
    raise InvalidArgumentError(
        f"types={types!r} and relation={relation!r} match {len(layouts)} relations, expected 1; "
        f"the relations: {names}. Pass the `types` and `relation` of one of them{alternative}"
    )


def group_rows_by_relation(frame: Frame, layouts: list[EdgeLayout], column: str) -> list[RowGroup]:
    """Returns each of `layouts` that `column` names, with the indexes of its rows. There is at least one."""
    values = np.array([value.strip() for value in encode_ids(frame.read_column(column))], object)
    groups = [(layout, np.asarray(values == layout.relation)) for layout in layouts]
    if not (is_known := np.logical_or.reduce([mask for _, mask in groups])).all():
        row = is_known.argmin()
        raise InvalidArgumentError(
            f"the relation column {column!r} has {values[row]!r:.60} in row {row}; expected one of "
            f"{[layout.relation for layout in layouts]}. Drop such rows, or omit `relation` if it is set"
        )
    groups = [(layout, mask) for layout, mask in groups if mask.any()] or groups[:1]
    return [(layout, np.flatnonzero(mask)) for layout, mask in groups]


def split_by_time_window(groups: list[RowGroup], times: NDArray[np.float64]) -> list[RowGroup]:
    """Splits `groups` into consecutive time windows, so that writing one relation makes no other too late."""
    if not np.isfinite(times).all():
        raise InvalidArgumentError(f"`times` must be finite, got {times[~np.isfinite(times)][0]}")
    windows = (times - times.min()) // TIME_WINDOW
    parts = []
    for layout, row_indexes in groups:
        sorted_rows = row_indexes[np.argsort(windows[row_indexes], kind="stable")]
        boundaries = np.flatnonzero(np.diff(windows[sorted_rows])) + 1
        parts += [(layout, window_rows) for window_rows in np.split(sorted_rows, boundaries)]
    return sorted(parts, key=lambda part: windows[part[1][0]])
