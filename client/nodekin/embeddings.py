"""The array of embeddings, which keeps the id of its model through numpy operations."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nodekin.tabular import Columns, Tabular


class Embeddings(np.ndarray[tuple[int, ...], np.dtype[np.float32]], Tabular):
    """A float32 array [nodes, dim] with the id of the model that computed it.

    Views and copies keep `model`, and so do numpy results that are still vectors of this width, such as
    means and stacks. If the inputs came from several models, `model` lists their ids with commas.

    As a table, it has the columns query_index and embedding.
    """

    model: str = ""
    created: int = 0  # in the result of an upsert, the number of nodes that it created
    position: int = 0  # in the result of an upsert, its log position
    skipped: int = 0  # in the result of an upsert, as in `Written`

    def __array_finalize__(self, source: Any) -> None:
        self.model = getattr(source, "model", "")

    def __reduce__(self) -> tuple[Any, ...]:
        return to_embeddings, (np.asarray(self), self.model)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if return_scalar:
            return array[()]
        result = _propagate_model(np.asarray(array), context[1] if context else [self])
        if array is self:  # an in-place operation
            self.model = get_model_id([self, result])
            return self
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        inputs = [item for value in args for item in (value if type(value) in (list, tuple) else [value])]
        return _propagate_model(result, inputs) if type(result) is np.ndarray else result

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def _build_columns(self) -> Columns:
        rows = np.array(self, np.float32, order="C", ndmin=2)  # a copy, since Arrow and Polars share memory
        return {"query_index": np.arange(len(rows)), "embedding": rows}


def to_embeddings(rows: NDArray[np.float32], model: str) -> Embeddings:
    """Returns a view of `rows` that is tagged with the model id `model`."""
    embeddings = rows.view(Embeddings)
    embeddings.model = model
    return embeddings


def get_model_id(values: Iterable[Any]) -> str:
    """Returns the distinct model ids of the Embeddings among `values`, joined by commas."""
    tags = {value.model for value in values if isinstance(value, Embeddings) and value.model}
    return ",".join(sorted({model for tag in tags for model in tag.split(",")}))


def _propagate_model(result: NDArray[Any], inputs: Iterable[Any]) -> NDArray[Any]:
    """Tags `result` with the model of `inputs` if it holds vectors of their width, unlike scores or masks."""
    if not result.ndim or result.dtype.kind != "f":
        return result
    sources = [value for value in inputs if isinstance(value, Embeddings)]
    if sources and sources[0].shape[-1:] == result.shape[-1:]:
        return to_embeddings(result, get_model_id(sources))
    return result
