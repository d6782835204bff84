"""The types with which a caller identifies and describes nodes and graphs."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Id = str | int  # an integer is equivalent to its decimal string
Time = float | str | datetime.date | np.datetime64
Times = Time | Sequence[Time] | NDArray[Any]  # one time for all edges, or one per edge


@dataclass(frozen=True, slots=True)
class Ref:
    """A reference to a stored node. `type` may be omitted if only one type is possible."""

    id: Id
    type: str | None = None

    def with_neighbors(
        self,
        neighbors: Sequence[Id | Ref],
        *,
        relations: Sequence[str] | str | None = None,
        weights: Sequence[float] | None = None,
        times: Times | None = None,
    ) -> SessionRef:
        """Returns a query for the stored node with additional neighbors, such as those of a session.

        Nothing is written. The parameters have the meaning of the fields of `Node`.
        """
        return SessionRef(
            self.id, self.type, neighbors=neighbors, relations=relations, weights=weights, times=times
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionRef(Ref):
    """A stored node with additional neighbors that apply to one read, as `Ref.with_neighbors` returns it."""

    neighbors: Sequence[Id | Ref]
    relations: Sequence[str] | str | None = None
    weights: Sequence[float] | None = None
    times: Times | None = None


@dataclass(frozen=True, slots=True)
class Node:
    """A node that the request describes.

    features: raw values by column name, as in the tables. A value that is None or omitted is missing.
        If the type has one vector column, the vector alone is also accepted.
    neighbors: the nodes that it aggregates from: Refs, Nodes, or plain ids if only one type is possible.
    weights: one per neighbor, if the model was trained with weights.
    relations: one per neighbor or one for all, if several relations join the same two types.
    degree: its true number of neighbors, if `neighbors` is a sample.
    times: the event time of each neighbor, or one time for all. An upsert needs a relation with times.
    """

    id: Id | None = None
    _: KW_ONLY
    type: str | None = None
    features: Mapping[str, Any] | ArrayLike | None = None
    neighbors: Sequence[Id | Ref | Node] = ()
    weights: Sequence[float] | None = None
    relations: Sequence[str] | str | None = None
    degree: int | None = None
    times: Times | None = None


class Graph(NamedTuple):
    """A whole graph. Its fields have the meaning of the parameters of `Client.embed_subgraph`."""

    x: Mapping[str, Any] | ArrayLike
    edge_index: ArrayLike
    weights: ArrayLike | None = None
    type: str | list[str] | None = None
    relations: str | list[str] | None = None
