"""Converts results to pandas, Polars and Arrow tables. Each library is imported at its first use."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An array keeps its type even if it is empty: dtype object means strings, and 2-D means float32 vectors.
# The type of a list is inferred from its values.
Columns = dict[str, NDArray[Any] | list[Any]]


class Tabular:
    """A result that converts to a table. Its class documents the columns."""

    __slots__ = ()

    def _build_columns(self) -> Columns:
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame`. A vector column holds one numpy array per row."""
        pandas = _import_library("pandas", "to_pandas")
        columns = self._build_columns()
        for name, values in columns.items():
            if isinstance(values, np.ndarray) and values.ndim == 2:
                columns[name] = np.fromiter(values, object, len(values))
            elif isinstance(values, list) and _has_only_integers(values):
                columns[name] = pandas.array(values, "Int64")  # with a None, pandas would round to floats
        return pandas.DataFrame(columns)

    def to_polars(self) -> Any:
        """Returns a `polars.DataFrame`. Embeddings have the type Array(Float32, dim)."""
        polars = _import_library("polars", "to_polars")
        return polars.DataFrame(
            [
                polars.Series(name, values.tolist(), polars.String)
                if isinstance(values, np.ndarray) and values.dtype == object
                else polars.Series(name, values)
                for name, values in self._build_columns().items()
            ]
        )

    def to_arrow(self) -> Any:
        """Returns a `pyarrow.Table`. Embeddings have the type fixed_size_list<float32>[dim]."""
        pyarrow = _import_library("pyarrow", "to_arrow")
        columns = self._build_columns()
        return pyarrow.table({name: _to_arrow_array(pyarrow, values) for name, values in columns.items()})


def _import_library(name: str, method: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(
            f"{method}() requires {name}; install it with `pip install {name}`", name=name
        ) from error


def _has_only_integers(values: list[Any]) -> bool:
    return set(map(type, values)) - {type(None)} == {int}


def _to_arrow_array(pyarrow: Any, values: NDArray[Any] | list[Any]) -> Any:
    if isinstance(values, list):
        return pyarrow.array(values)
    if values.ndim == 2:
        return pyarrow.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
    return pyarrow.array(values, pyarrow.string() if values.dtype == object else None)
