"""The types that calls return, apart from Embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nodekin.embeddings import Embeddings
from nodekin.tabular import Columns, Tabular


class Reason(NamedTuple):
    """Why a hit was returned."""

    source: str  # what proposed the hit as a candidate, such as "embedding"
    contributions: dict[str, float]  # to the hit's score, by feature name


class Hit(NamedTuple):
    """A recommended node."""

    id: str
    type: str
    score: float  # higher is better
    columns: dict[str, Any] | None = None  # the requested columns; a missing value is None
    reason: Reason | None = None  # set by `explain=True`


class Recommendations(list[list[Hit]], Tabular):
    """One list of hits per query, best first.

    As a table, it has one row per hit, with the columns query_index, rank (1 is best), id, type, score and
    the requested columns. A requested column with one of those five names gets the prefix `stored_`.
    With `explain=True`, the columns `reason_source` and `contribution_<feature>` precede the requested ones.
    """

    model: str = ""
    column_names: Sequence[str] = ()  # of the requested columns

    def _build_columns(self) -> Columns:
        hits = list(chain.from_iterable(self))
        query_indexes = _repeat_indexes(map(len, self))
        columns: Columns = {
            "query_index": query_indexes,
            "rank": np.arange(1, len(hits) + 1) - np.searchsorted(query_indexes, query_indexes),
            "id": np.array([hit.id for hit in hits], object),
            "type": np.array([hit.type for hit in hits], object),
            "score": np.array([hit.score for hit in hits], np.float32),
        }
        if reasons := [hit.reason for hit in hits if hit.reason]:
            columns["reason_source"] = np.array([reason.source for reason in reasons], object)
            for name in dict.fromkeys(chain.from_iterable(reason.contributions for reason in reasons)):
                columns[f"contribution_{name}"] = [reason.contributions.get(name) for reason in reasons]
        for name in self.column_names:
            values = [(hit.columns or {}).get(name) for hit in hits]
            while name in columns:
                name = f"stored_{name}"
            columns[name] = _unify_numbers(values)
        return columns


class Prediction(NamedTuple):
    """The predicted labels of one node or graph."""

    label: str  # the most probable label
    probability: float  # of `label`
    labels: list[str]  # for a multi-label model, all with a probability above 0.5; otherwise [label]
    probabilities: dict[str, float]  # of every label


class Predictions(list[Prediction], Tabular):
    """One prediction per node or graph.

    As a table, it has the columns query_index, label, probability, labels, and `probability_<label>` for
    each of the model's labels.
    """

    model: str = ""

    def _build_columns(self) -> Columns:
        columns: Columns = {
            "query_index": np.arange(len(self)),
            "label": np.array([prediction.label for prediction in self], object),
            "probability": np.array([prediction.probability for prediction in self], np.float32),
            "labels": [prediction.labels for prediction in self],
        }
        for label in self[0].probabilities if self else ():
            probabilities = [prediction.probabilities[label] for prediction in self]
            columns[f"probability_{label}"] = np.array(probabilities, np.float32)
        return columns


class Neighbor(NamedTuple):
    """A node that contributes to an explained embedding."""

    id: str | None  # None for a `Node` without an id
    type: str
    relation: str | None  # None for the node itself, and for a non-adjacent node in an attention set
    weight: float  # the mean over layers and heads


class _ExplanationFields(NamedTuple):  # a NamedTuple cannot have another base class
    neighbors: list[Neighbor]  # the node itself, then the nodes that it aggregates from, by descending weight
    weights: list[NDArray[np.float32]]  # per layer: [heads, len(neighbors)]


class Explanation(_ExplanationFields, Tabular):
    """The aggregation weights of one node. As a table, it has the columns id, type, relation and weight."""

    __slots__ = ()

    def _build_columns(self) -> Columns:
        return _build_neighbor_columns(self.neighbors)


class Explanations(list[Explanation], Tabular):
    """One explanation per node. As a table, it has the columns query_index, id, type, relation and weight."""

    def _build_columns(self) -> Columns:
        neighbor_lists = [explanation.neighbors for explanation in self]
        neighbor_columns = _build_neighbor_columns(list(chain.from_iterable(neighbor_lists)))
        return {"query_index": _repeat_indexes(map(len, neighbor_lists)), **neighbor_columns}


class StoredNeighbor(NamedTuple):
    """An edge of a stored node, with the node at its other end."""

    id: str
    type: str
    relation: str
    weight: float
    time: float | None  # of the edge's latest event, or None if it has no event
    times: list[float]  # of all its events, ascending
    direction: Literal["in", "out"] | None  # "out" if the neighbor is the edge's target; None if undirected


class Record(NamedTuple):
    """The stored data of one node."""

    id: str
    type: str
    features: dict[str, Any]  # every column of the type; a missing value is None
    neighbors: list[StoredNeighbor]


class _ExportBatchFields(NamedTuple):
    type: str
    ids: list[str]
    embeddings: Embeddings  # one row per id
    model: str


class ExportBatch(_ExportBatchFields, Tabular):
    """The embeddings of some nodes of one type. As a table, it has the columns type, id and embedding."""

    __slots__ = ()

    def _build_columns(self) -> Columns:
        return {
            "type": np.full(len(self.ids), self.type, object),
            "id": np.array(self.ids, object),
            "embedding": np.array(self.embeddings),
        }


@dataclass(frozen=True)
class Written:
    """The result of a write."""

    position: int  # the number of writes that the store has committed
    model: str
    created: int  # node count
    deleted: int  # node count
    edges_added: int
    edges_removed: int
    skipped: int = 0  # the events that were dated before an endpoint's deletion, or before the retention cut


@dataclass(frozen=True)
class TypeInfo:
    """The size, columns and index of a node type."""

    count: int
    columns: dict[str, str]  # column kinds by name
    index: str | None  # "exact", "pq", "ivf" or "gpu"; None without a store
    recall: float | None  # recall@10, measured when the index was built


@dataclass(frozen=True)
class RelationInfo:
    """The node types and edge count of a relation."""

    source: str
    name: str
    target: str
    weighted: bool
    count: int
    event_count: int = 0  # 0 unless the relation has a time column


@dataclass(frozen=True)
class Info:
    """The model, store and limits of a server."""

    version: str
    model: str  # a hash of the model's files
    architecture: str
    layers: int
    dim: int
    metric: str
    labels: list[str]  # the classes of `predict`
    backend: str
    device: str
    device_reason: str  # a description of the device, or the reason why no GPU is used
    has_store: bool
    directed: bool
    types: dict[str, TypeInfo]
    relations: list[RelationInfo]
    limits: dict[str, int]
    position: int  # the number of writes that the store has committed
    checkpoint_position: int  # the number of writes that the checkpoint includes
    backlog: int  # the number of rows that are known to need a refresh
    backlog_seconds: float  # the age of the oldest write that is not yet fully refreshed
    previous_model: str | None  # the model that `rollback` would restore
    warning: str | None  # why the last background checkpoint failed, or why a replica rejects writes
    schema: str = field(repr=False)  # the types, columns and relations of the tables, as JSON
    time: float | None = None  # the store's clock, which is the time of its latest event
    comparison: str | None = None  # set by `rollout`: how the new model scored against the previous one


def _repeat_indexes(counts: Iterable[int]) -> NDArray[np.int64]:
    """Returns each index i, repeated counts[i] times."""
    count_array = np.fromiter(counts, np.int64)
    return np.repeat(np.arange(len(count_array)), count_array)


def _unify_numbers(values: list[Any]) -> list[Any]:
    """Converts exact numbers to Decimal, unless int64 or float64 holds all of them without rounding."""
    present = [value for value in values if value is not None]
    if not any(isinstance(value, int | Decimal) for value in present):
        return values
    if all(isinstance(value, int) and -(2**63) <= value < 2**63 for value in present):
        return values
    return [None if value is None else Decimal(str(value)) for value in values]


def _build_neighbor_columns(neighbors: list[Neighbor]) -> Columns:
    return {
        "id": np.array([neighbor.id for neighbor in neighbors], object),
        "type": np.array([neighbor.type for neighbor in neighbors], object),
        "relation": np.array([neighbor.relation for neighbor in neighbors], object),
        "weight": np.array([neighbor.weight for neighbor in neighbors], np.float32),
    }
