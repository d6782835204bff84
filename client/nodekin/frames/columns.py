"""Reads the columns of a pandas, Polars or Arrow table as numpy arrays."""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nodekin.errors import InvalidArgumentError


class DataFrame(Protocol):
    """A pandas or Polars DataFrame, or an Arrow Table or RecordBatch."""

    @property
    def columns(self) -> Any: ...


class Column(NamedTuple):
    """A column without its missing values, whose removal keeps nullable integers exact."""

    name: str
    is_present: NDArray[np.bool_]  # per row of the table
    values: NDArray[Any]  # per present row; timestamps are in UTC

    def require_values(self, is_selected: NDArray[np.bool_] | None = None) -> NDArray[Any]:
        """Returns the values of the selected rows, by default all, after checking that none is missing."""
        is_missing = ~self.is_present if is_selected is None else is_selected & ~self.is_present
        if is_missing.any():
            raise InvalidArgumentError(
                f"column {self.name!r} has no value in {is_missing.sum()} rows, "
                f"starting at row {is_missing.argmax()}; drop those rows or fill them in"
            )
        return self.values if is_selected is None else self.values[is_selected[self.is_present]]


ColumnReader = Callable[[Any], tuple[NDArray[np.bool_], NDArray[Any]]]  # returns (is_present, values)


class Frame:
    """A uniform view of a DataFrame. The named levels of a pandas index are its first columns."""

    def __init__(self, table: Any) -> None:
        named_series, self._read_series = _list_series(table)
        self._series_by_name = dict(named_series)
        self.names = [name for name, _ in named_series]
        if len(self._series_by_name) < len(self.names):
            raise InvalidArgumentError(f"the DataFrame's column names must be unique, got {self.names}")

    def find_name(self, name: object) -> str | None:
        """Returns the column whose name matches `name`, or None."""
        return None if name is None else match_name(str(name), self.names)

    def require_name(self, name: object, parameter: str) -> str:
        """Returns the column whose name matches `name`, the value of `parameter`, or raises."""
        if (match := self.find_name(name)) is None:
            raise InvalidArgumentError(
                f"`{parameter}` is {name!r}, but the DataFrame has no such column; its columns: {self.names}"
            )
        return match

    def read_column(self, name: str) -> Column:
        """Returns the column with exactly this name. NaN counts as missing."""
        is_present, values = self._read_series(self._series_by_name[name])
        if values.ndim == 1 and values.dtype.kind == "f" and (is_nan := np.isnan(values)).any():
            is_present = is_present.copy()
            is_present[np.flatnonzero(is_present)[is_nan]] = False
            values = values[~is_nan]
        return Column(name, is_present, values)


def normalize_name(name: str) -> str:
    """Returns a column name without case, whitespace and underscores, which the server also ignores."""
    return re.sub(r"[\s_]+", "", name.casefold())


def match_name(name: str, candidates: Iterable[str]) -> str | None:
    """Returns the candidate that equals `name`, or else the only one with the same normalized form."""
    matches = [candidate for candidate in candidates if normalize_name(candidate) == normalize_name(name)]
    if name in matches:
        return name
    return matches[0] if len(matches) == 1 else None


def _list_series(table: Any) -> tuple[list[tuple[str, Any]], ColumnReader]:
    """Returns (name, series) for each column, and the reader for the library of `table`."""
    # A table of a library can exist only if the caller has imported that library.
    pandas, polars, pyarrow = map(sys.modules.get, ("pandas", "polars", "pyarrow"))
    if pandas and isinstance(table, pandas.DataFrame):
        index_series = [
            (name, table.index.get_level_values(level).to_series())
            for level, name in enumerate(table.index.names)
            if name is not None and name not in table.columns
        ]
        return [(str(name), series) for name, series in (*index_series, *table.items())], _read_pandas_series
    if polars and isinstance(table, polars.DataFrame):
        return [(series.name, series) for series in table.get_columns()], _read_polars_series
    if pyarrow and isinstance(table, pyarrow.Table | pyarrow.RecordBatch):
        arrays = zip(table.column_names, table.columns)
        # Arrow stores an unnamed pandas index under this prefix.
        return [entry for entry in arrays if not entry[0].startswith("__index_level_")], _read_arrow_array
    raise InvalidArgumentError(
        "expected a pandas or Polars DataFrame, or an Arrow Table or RecordBatch, got a "
        f"{type(table).__module__}.{type(table).__name__}; collect or convert it first"
    )


def _read_pandas_series(series: Any) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    if getattr(series.dtype, "tz", None):
        series = series.dt.tz_convert(None)
    is_present = series.notna().to_numpy()
    return is_present, (series if is_present.all() else series[is_present]).to_numpy()


def _read_polars_series(series: Any) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    present = series.drop_nulls()
    is_int128 = str(series.dtype).endswith("Int128")  # numpy has no such dtype
    return series.is_not_null().to_numpy(), np.array(
        present.to_list(), object
    ) if is_int128 else present.to_numpy()


def _read_arrow_array(array: Any) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    is_present = array.is_valid().to_numpy(zero_copy_only=False)
    try:
        return is_present, array.drop_null().to_numpy(zero_copy_only=False)
    except NotImplementedError:  # Arrow lacks kernels for the view types, which Polars exports
        return is_present, np.fromiter(array.to_pylist(), object)[is_present]
