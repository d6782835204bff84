"""Computes the candidates of a batch of queries, and their features. Fitting and serving both call it."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit_inline, jit_nogil
from nodekin_graph.prefetch import prefetch_row
from nodekin_graph.ranking import evidence as pair
from nodekin_graph.ranking import item_statistics as item
from nodekin_graph.ranking.candidates import MAX_GRAPH_CANDIDATES, CandidateList, select_candidates
from nodekin_graph.ranking.evidence import Evidence, Seeds
from nodekin_graph.ranking.view import Eligibility, RankingQueries, RankingView

# The group of each feature, in the order of the columns. A fitted ranker depends on that order.
FEATURE_GROUPS = (
    *["query"] * 7,
    *["co-occurrence"] * 8,
    *["popularity"] * 3,
    *["trend"] * (item.HALF_LIFE_COUNT + 2),
    "age",
    *["history"] * 5,
    *["embedding"] * 3,
)
FEATURE_COUNT = len(FEATURE_GROUPS)
_CO_OCCURRENCE, _POPULARITY, _TREND, _AGE, _HISTORY, EMBEDDING_COLUMN = map(
    FEATURE_GROUPS.index, ("co-occurrence", "popularity", "trend", "age", "history", "embedding")
)
_LINK_COUNT, _IDLE_TIME, _IS_ANONYMOUS, _INVERSE_LINK_COUNT, _IS_UNDATED, _SEED_AGE, _SEED_TREND = range(7)
NEAREST_COUNT = 24  # candidates from the index
_MAX_AGE = 1e6  # in units of the shortest half-life


class Candidates(NamedTuple):
    """The candidates of query i are the rows `offsets[i] : offsets[i + 1]` of the other arrays."""

    offsets: IndexArray
    items: IndexArray
    sources: Array  # uint8 indexes into `candidates.SOURCES`
    features: FloatArray  # the embedding columns are zero until `set_embedding_features` is called


@jit_nogil
def compute_candidates(
    view: RankingView, queries: RankingQueries, eligibility: Eligibility, nearest_items: IndexArray
) -> Candidates:
    """Returns the graph's candidates and the eligible `nearest_items` [queries, count], with features."""
    query_count, nearest_count = nearest_items.shape
    capacity = query_count * (MAX_GRAPH_CANDIDATES + nearest_count)
    candidates = CandidateList(
        np.empty(capacity, np.int64), np.empty(capacity, np.uint8), np.zeros(1, np.int64)
    )
    offsets, features = np.zeros(query_count + 1, np.int64), np.zeros((capacity, FEATURE_COUNT), np.float32)
    evidence, table_scores = pair.allocate_evidence(), np.empty((len(view.table.items), 3), np.float32)
    for query, node in enumerate(queries.stored_nodes):
        evidence.buckets[:], evidence.row_count[0] = 0, 0
        seeds = pair.collect_seeds(view, queries, query, evidence)
        pair.compute_table_scores(view, seeds, table_scores)
        if len(view.half_lives):
            pair.walk_events(view, seeds, node, evidence)
        else:
            pair.walk_links(view, seeds, node, evidence)
        if view.is_symmetric:
            pair.count_common_neighbors(view, seeds, evidence)
        # A constant embedding proposes nothing useful, unless the index lists all the eligible items.
        is_constant = seeds.link_count == 0 and not view.has_query_features
        is_listed = nearest_count > NEAREST_COUNT or len(eligibility.among.starts) > 0
        nearest = nearest_items[query, : 0 if is_constant and not is_listed else nearest_count]
        select_candidates(view, eligibility, query, evidence, table_scores, nearest, candidates)
        start, stop = offsets[query], candidates.length[0]
        offsets[query + 1] = stop
        _set_pair_features(
            view, seeds, evidence, table_scores, candidates.items[start:stop], features[start:stop]
        )
        _set_query_features(view, seeds, features[start:stop])
        _set_item_features(view, candidates.items[start:stop], features[start:stop])
    count = offsets[-1]
    return Candidates(offsets, candidates.items[:count], candidates.sources[:count], features[:count])


@jit_inline
def _compute_signed_log(value: float) -> np.float32:
    """Returns the signed logarithm of 1 + |value|. Most values are zero, which costs no logarithm."""
    return np.float32(np.sign(value) * np.log(np.float32(1 + abs(value))) if value else 0)


@jit_inline
def _set_query_features(view: RankingView, seeds: Seeds, features: FloatArray) -> None:
    """The mean age and trend of undated seeds tell a session of current items from favorites of any age."""
    age = trend = 0.0
    for node in seeds.items[: len(seeds.items) * seeds.is_undated]:
        statistics, half_lives = view.statistics[node], view.half_lives
        if statistics[item.EVENT_COUNT]:
            decay = np.exp2((statistics[item.LAST_TIME] - view.clock) / half_lives[2])
            age += float(
                _compute_signed_log(min((view.clock - statistics[item.FIRST_TIME]) / half_lives[0], _MAX_AGE))
            )
            trend += float(_compute_signed_log(4 * decay * statistics[item.DECAYED_COUNTS + 2]))
    link_count, idle_time = (
        _compute_signed_log(seeds.link_count),
        _compute_signed_log(min(max(seeds.idle_time, 0), _MAX_AGE)),
    )
    for row in features:
        row[_LINK_COUNT], row[_IDLE_TIME], row[_IS_ANONYMOUS] = link_count, idle_time, seeds.link_count == 0
        row[_INVERSE_LINK_COUNT], row[_IS_UNDATED] = 1 / (1 + seeds.link_count), seeds.is_undated
        row[_SEED_AGE], row[_SEED_TREND] = age / max(len(seeds.items), 1), trend / max(len(seeds.items), 1)


@jit_inline
def _set_pair_features(
    view: RankingView,
    seeds: Seeds,
    evidence: Evidence,
    table_scores: FloatArray,
    items: IndexArray,
    features: FloatArray,
) -> None:
    for node in items:
        prefetch_row(view.statistics, node, view.statistics.shape[1])
    for index, node in enumerate(items):
        row, values = features[index], evidence.values[pair.get_row(evidence, node)]
        table_row = view.table_rows[node]
        if table_row:
            for column in range(3):
                row[_CO_OCCURRENCE + column] = _compute_signed_log(300 * table_scores[table_row - 1, column])
            row[_CO_OCCURRENCE + 3] = 1
        row[_CO_OCCURRENCE + 4] = _compute_signed_log(1000 * values[pair.WALK])
        row[_CO_OCCURRENCE + 5] = _compute_signed_log(1000 * values[pair.RECENT_WALK])
        row[_CO_OCCURRENCE + 6] = _compute_signed_log(1000 * values[pair.FRESH_WALK])
        row[_CO_OCCURRENCE + 7] = _compute_signed_log(100 * values[pair.DIRECT])
        target_count, auxiliary_count = values[pair.OWN_TARGET_COUNT], values[pair.OWN_AUXILIARY_COUNT]
        if len(view.half_lives) and target_count + auxiliary_count:
            row[_HISTORY], row[_HISTORY + 1] = 1, _compute_signed_log(min(values[pair.OWN_AGE], _MAX_AGE))
            row[_HISTORY + 2], row[_HISTORY + 3] = (
                _compute_signed_log(target_count),
                _compute_signed_log(auxiliary_count),
            )
            row[_HISTORY + 4] = _compute_signed_log(values[pair.OWN_DECAYED_COUNT])


@jit_inline
def _set_item_features(view: RankingView, items: IndexArray, features: FloatArray) -> None:
    half_lives = view.half_lives
    for index, node in enumerate(items):
        row, statistics = features[index], view.statistics[node]
        row[_POPULARITY] = _compute_signed_log(statistics[item.LINK_COUNT])
        row[_POPULARITY + 1] = _compute_signed_log(statistics[item.TARGET_LINK_COUNT])
        if not len(half_lives) or not statistics[item.EVENT_COUNT]:
            continue
        row[_POPULARITY + 2] = _compute_signed_log(statistics[item.EVENT_COUNT])
        idle_time = max(view.clock - statistics[item.LAST_TIME], 0.0)  # an outlier follows the clock
        for column, half_life in enumerate(half_lives):
            decay = np.exp2(np.float32(-idle_time / half_life))
            row[_TREND + column] = _compute_signed_log(4 * decay * statistics[item.DECAYED_COUNTS + column])
            if column == item.TARGET_HALF_LIFE:
                row[_AGE - 2] = _compute_signed_log(4 * decay * statistics[item.DECAYED_TARGET_COUNT])
        row[_AGE - 1] = _compute_signed_log(min(idle_time / half_lives[0], _MAX_AGE))
        age = max(view.clock - statistics[item.FIRST_TIME], 0.0)
        row[_AGE] = _compute_signed_log(min(age / half_lives[0], _MAX_AGE))


@jit_nogil
def set_embedding_features(
    candidates: Candidates, query_vectors: FloatArray, embeddings: FloatArray, has_query_features: bool
) -> None:
    """Sets the dot product, standardized over a query's candidates, and its products with two features.

    The scale and the offset of a dot product depend on the query, and say nothing about an item.
    """
    offsets, items, _, features = candidates
    dim = embeddings.shape[1]
    for query in range(len(query_vectors)):
        start, stop = offsets[query], offsets[query + 1]
        if start < stop and features[start, _IS_ANONYMOUS] and not has_query_features:
            continue  # Its embedding is a constant, whose standardized scores would be noise.
        total = squared_total = 0.0
        for index in range(start, stop):
            prefetch_row(embeddings, items[min(index + 8, stop - 1)], dim)
            score = np.float32(0)
            for column in range(dim):
                score += query_vectors[query, column] * embeddings[items[index], column]
            features[index, EMBEDDING_COLUMN] = score
            total += float(score)
        mean = total / max(stop - start, 1)
        for index in range(start, stop):
            squared_total += (features[index, EMBEDDING_COLUMN] - mean) ** 2
        # The floor keeps rounding errors from ordering candidates with equal embeddings.
        deviation = np.sqrt(squared_total / max(stop - start, 1)) + 1e-3 * abs(mean) + 1e-30
        for index in range(start, stop):
            score = (features[index, EMBEDDING_COLUMN] - mean) / deviation
            features[index, EMBEDDING_COLUMN] = score
            features[index, EMBEDDING_COLUMN + 1] = score * features[index, _INVERSE_LINK_COUNT]
            features[index, EMBEDDING_COLUMN + 2] = score * features[index, _IS_UNDATED]
