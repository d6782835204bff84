"""The baselines of a replay, each of which is fitted on the graph before one window.

A half-life is a fraction of a fixed time span, and infinity means that events do not decay.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.targets import estimate_target_rates, get_channel_links, get_parallel_slots
from nodekin_models.evaluation import item_models
from nodekin_models.evaluation.item_models import MAX_ITEM_COUNT, ItemModel, SparseMatrix

TRENDING = "trending"
OWN_HISTORY = "own history"
# The matrix that EASE factorizes has at most this many rows, so that one fit takes a few seconds.
MAX_FACTORIZED_SIZE = 4000
QUICK_ITEM_COUNT = 1000  # the items that item-kNN and EASE model in a quick replay
MIN_DECAYED_WEIGHT = 1e-3  # a pair whose events have decayed further is left out of the training matrix


class FittedBaseline(NamedTuple):
    """A baseline that can score some of the items."""

    items: IndexArray
    # Takes query nodes and the half-life of their own events, and returns the scores [queries, items].
    compute_scores: Callable[[IndexArray, float], FloatArray]


class PastInteractions:
    """The edges and events between the query type and the item type, in the relations parallel to the target.

    `query_nodes` are the nodes that will be scored, and `time_span` is the unit of the half-lives.
    """

    def __init__(self, past_split: GraphSplit, query_nodes: IndexArray, time_span: float) -> None:
        graph, target_channel = past_split.graph, past_split.channel
        assert graph.events is not None
        self.query_nodes = query_nodes
        self.is_truncated = False  # whether `build_training_matrix` has left out an item
        self._shape = (graph.count, graph.count)
        self._has_one_type = target_channel.destination == target_channel.neighbor
        self._hashes = graph.ids.hashes
        self.target_rates = estimate_target_rates(graph, target_channel) if past_split.has_target else None
        slots = get_parallel_slots(graph.schema, target_channel)
        channels = [
            channel
            for channel in graph.schema.channels
            if channel.destination == target_channel.destination and channel.slot in slots
        ]
        self._target_edges = self._to_binary_matrix([get_channel_links(graph, target_channel)])
        self._edges = self._to_binary_matrix([get_channel_links(graph, channel) for channel in channels])
        events = graph.events
        events = events.select(np.isin(events.relations, [channel.relation for channel in channels]))
        queries, items, times = (*(events[1::-1] if target_channel.forward else events[:2]), events.times)
        if graph.schema.is_symmetric(graph.schema.relations[target_channel.relation]):
            queries, items, times = (
                np.hstack([queries, items]),
                np.hstack([items, queries]),
                np.tile(times, 2),
            )
        self._queries, self._items = queries, items
        self._ages = (times.max(initial=-np.inf) - times) / time_span
        min_ages = np.full(graph.count, np.inf)
        np.minimum.at(min_ages, queries, self._ages)
        self._relative_ages = self._ages - min_ages[queries]  # relative to the query node's latest event

    def count_recent_events(self, half_life: float, counts_target_pairs: bool) -> Array:
        """Returns each item's decayed number of events, or of pairs in the target relation."""
        if counts_target_pairs:
            return np.asarray(self._decay_edges(self._target_edges, half_life).sum(axis=0))
        return np.bincount(self._items, np.exp2(-self._ages / half_life), minlength=self._shape[1])

    def build_training_matrix(
        self, half_life: float, max_item_count: int | None = None
    ) -> tuple[IndexArray, SparseMatrix]:
        """Returns the most popular items, and a matrix [active nodes, those items] of decayed weights.

        `max_item_count` replaces the default limit, which is the only one that sets `is_truncated`.
        """
        matrix = self._decay_edges(self._edges, half_life)
        matrix.data[matrix.data < MIN_DECAYED_WEIGHT] = 0
        matrix.eliminate_zeros()
        matrix = matrix.sqrt()  # so that the products in the Gram matrix decay with `half_life`
        rows = np.flatnonzero(np.diff(matrix.indptr))
        item_weights = matrix.sum(axis=0)
        default_item_count = MAX_ITEM_COUNT if len(rows) <= MAX_FACTORIZED_SIZE else MAX_FACTORIZED_SIZE
        items = self.select_top_items(item_weights, max_item_count or default_item_count)
        self.is_truncated |= not max_item_count and len(items) < int(np.count_nonzero(item_weights))
        if self._has_one_type:  # each node is one of its items, so that direct neighbors co-occur with it
            matrix = matrix.maximum(scipy.sparse.diags_array(matrix.max(axis=1).toarray()))
        return items, matrix[rows[np.argsort(self._hashes[rows])]][:, items]

    def build_query_matrix(self, nodes: IndexArray, half_life: float, counts_repeats: bool) -> SparseMatrix:
        """Returns the decayed weights [nodes, all nodes] of their items, capped at 1 unless repeats count."""
        edges = self._edges[nodes]
        if half_life == np.inf and not counts_repeats:
            return edges
        rows = np.full(self._shape[0], -1)
        rows[nodes] = np.arange(len(nodes))
        event_indexes = np.flatnonzero(rows[self._queries] >= 0)
        weights = np.exp2(-self._relative_ages[event_indexes] / half_life).astype(np.float32)
        indexes = (rows[self._queries[event_indexes]], self._items[event_indexes])
        matrix = scipy.sparse.csr_array((weights, indexes), edges.shape)
        return matrix * edges if counts_repeats else matrix.minimum(edges)

    def select_top_items(self, scores: Array, max_count: int) -> IndexArray:
        """Returns the nodes with the highest positive `scores`, best first. The id hash breaks ties."""
        items = np.flatnonzero(scores > 0)
        return items[np.lexsort((self._hashes[items], -scores[items]))[:max_count]]

    def _decay_edges(self, edges: SparseMatrix, half_life: float) -> SparseMatrix:
        """Returns each edge's sum of decayed events, at most 1."""
        if half_life == np.inf:
            return edges.copy()
        weights = np.exp2(-self._ages / half_life).astype(np.float32)
        return scipy.sparse.csr_array((weights, (self._queries, self._items)), self._shape).minimum(edges)

    def _to_binary_matrix(self, link_groups: list[tuple[IndexArray, IndexArray]]) -> SparseMatrix:
        queries, items = map(np.concatenate, zip(*link_groups))
        return scipy.sparse.csr_array((np.ones(len(items), np.float32), (queries, items)), self._shape).sign()


type FitFunction = Callable[[PastInteractions, float, Sequence[Any]], Iterator[FittedBaseline]]


class Setting(NamedTuple):
    """One configuration of a baseline. Settings that differ only in `query_half_life` share one fit."""

    fit: FitFunction  # takes `half_life` and several values of `parameter`
    half_life: float
    parameter: Any
    query_half_life: float


def fit_trending(
    interactions: PastInteractions, half_life: float, parameters: Sequence[bool]
) -> Iterator[FittedBaseline]:
    """Yields rankings by decayed counts, whose `items` are in that order. See `count_recent_events`."""
    for counts_target_pairs in parameters:
        items = interactions.select_top_items(
            interactions.count_recent_events(half_life, counts_target_pairs), MAX_ITEM_COUNT
        )
        yield FittedBaseline(items, partial(_score_by_rank, len(items)))


def fit_own_history(
    interactions: PastInteractions, half_life: float, parameters: Sequence[bool]
) -> Iterator[FittedBaseline]:
    """Yields rankings of the items in each query node's history. A parameter is `counts_repeats`."""
    items = np.unique(interactions.build_query_matrix(interactions.query_nodes, np.inf, False).indices)

    def compute_scores(counts_repeats: bool, nodes: IndexArray, query_half_life: float) -> FloatArray:
        return np.asarray(
            interactions.build_query_matrix(nodes, query_half_life, counts_repeats)[:, items].toarray()
        )

    for counts_repeats in parameters:
        yield FittedBaseline(items, partial(compute_scores, counts_repeats))


def _fit_item_models(
    fit_models: Callable[[SparseMatrix, Sequence[Any]], Iterator[ItemModel]],
    interactions: PastInteractions,
    half_life: float,
    parameters: Sequence[Any],
    max_item_count: int | None = None,
) -> Iterator[FittedBaseline]:
    items, matrix = interactions.build_training_matrix(half_life, max_item_count)
    target_rates = 1 if interactions.target_rates is None else interactions.target_rates[items]

    def compute_scores(model: ItemModel, nodes: IndexArray, query_half_life: float) -> FloatArray:
        return model(interactions.build_query_matrix(nodes, query_half_life, False)[:, items]) * target_rates

    if not len(items):
        yield from (FittedBaseline(items, partial(_score_by_rank, 0)) for _ in parameters)
        return
    for model in fit_models(matrix, parameters):
        yield FittedBaseline(items, partial(compute_scores, model))


def _score_by_rank(item_count: int, nodes: IndexArray, query_half_life: float) -> FloatArray:
    return np.tile(np.arange(item_count, 0, -1, dtype=np.float32), (len(nodes), 1))


_fit_item_knn = partial(_fit_item_models, item_models.fit_item_knn)
_fit_ease = partial(_fit_item_models, item_models.fit_ease)
_fit_als = partial(_fit_item_models, item_models.fit_als)
_fit_small_item_knn = partial(_fit_item_knn, max_item_count=QUICK_ITEM_COUNT)
_fit_small_ease = partial(_fit_ease, max_item_count=QUICK_ITEM_COUNT)
_NO_DECAY = [np.inf]
_QUERY_HALF_LIVES = [np.inf, 1 / 8, 1 / 64, 1 / 1024]
_PENALTIES = [15.0, 60.0, 250.0, 1000.0, 4000.0]


def _build_grid(fit: FitFunction, *axes: Sequence[Any]) -> list[Setting]:
    return [Setting(fit, *values) for values in product(*axes)]


def build_setting_grids(quick: bool = False) -> dict[str, list[Setting]]:
    """Returns the settings of each baseline. `quick` selects smaller grids and smaller item models."""
    trending_half_lives = [np.inf, *(2.0**-power for power in range(1, 12, 2 if quick else 1))]
    grids = {TRENDING: _build_grid(fit_trending, trending_half_lives, [True, False], _NO_DECAY)}
    if quick:
        grids["item-kNN"] = _build_grid(_fit_small_item_knn, _NO_DECAY, [(0.5, 50)], _QUERY_HALF_LIVES)
        grids["EASE"] = _build_grid(_fit_small_ease, _NO_DECAY, _PENALTIES[2:3], _NO_DECAY)
        grids["recency EASE"] = _build_grid(
            _fit_small_ease, _NO_DECAY, _PENALTIES[2:3], _QUERY_HALF_LIVES[1:]
        )
    else:
        knn_settings = [(0.5, 50), (0.25, 500), (0.0, 50)]
        grids["item-kNN"] = _build_grid(_fit_item_knn, [np.inf, 1 / 32], knn_settings, _QUERY_HALF_LIVES)
        grids["EASE"] = _build_grid(_fit_ease, _NO_DECAY, _PENALTIES, _NO_DECAY)
        grids["recency EASE"] = [
            *_build_grid(_fit_ease, _NO_DECAY, _PENALTIES, _QUERY_HALF_LIVES[1:]),
            *_build_grid(_fit_ease, [1 / 8, 1 / 32, 1 / 128], _PENALTIES[:4], _QUERY_HALF_LIVES),
        ]
        if find_spec("implicit"):
            als_settings = [(3.0, 3.0), (3.0, 12.0), (3.0, 50.0), (15.0, 100.0)]
            grids["ALS"] = _build_grid(_fit_als, [np.inf, 1 / 16], als_settings, _QUERY_HALF_LIVES[:2])
    history_half_lives = [np.inf, *(2.0**-power for power in range(1, 12, 2))]
    return grids | {OWN_HISTORY: _build_grid(fit_own_history, _NO_DECAY, [True, False], history_half_lives)}


def fit_settings(
    interactions: PastInteractions, settings: Sequence[Setting]
) -> Iterator[tuple[Setting, FittedBaseline]]:
    """Yields each distinct setting with its baseline. They share Gram matrices and factorizations."""
    groups: dict[tuple[FitFunction, float], dict[Any, list[Setting]]] = defaultdict(lambda: defaultdict(list))
    for setting in dict.fromkeys(settings):
        groups[setting.fit, setting.half_life][setting.parameter].append(setting)
    for (fit, half_life), settings_by_parameter in groups.items():
        for group, baseline in zip(
            settings_by_parameter.values(), fit(interactions, half_life, [*settings_by_parameter])
        ):
            yield from ((setting, baseline) for setting in group)
