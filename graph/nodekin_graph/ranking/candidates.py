"""Selects a query's candidates from its evidence, the item-item table and the top items."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, jit_inline
from nodekin_graph.ranking import evidence as columns
from nodekin_graph.ranking.evidence import LATEST, PLAIN, RECENT, Evidence, get_row
from nodekin_graph.ranking.trending import NEWEST, POPULAR, TRENDING, TRENDING_NOW
from nodekin_graph.ranking.view import Eligibility, RankingView, is_eligible

SOURCES = ("history", "co-occurrence", "trending", "popular", "new", "embedding")
_HISTORY, _CO_OCCURRENCE, _TRENDING, _POPULAR, NEW_SOURCE, EMBEDDING_SOURCE = range(len(SOURCES))
# The source and the candidate count of each step. A candidate has the source of the first that proposes it.
_STEPS = (
    (_HISTORY, 32),
    (_CO_OCCURRENCE, 48),
    (_CO_OCCURRENCE, 24),
    (_CO_OCCURRENCE, 24),
    (_TRENDING, 24),
    (_TRENDING, 24),
    (_POPULAR, 24),
    (NEW_SOURCE, 16),
)
_HISTORY_STEP, _TABLE_STEP, _WALK_STEP, _DIRECT_STEP, _FIRST_TOP_STEP = range(5)
_ORDERS = (TRENDING_NOW, TRENDING, POPULAR, NEWEST)  # of the last steps
MAX_GRAPH_CANDIDATES = sum(count for _, count in _STEPS)


class CandidateList(NamedTuple):
    """The candidates of a batch, concatenated in query order. The arrays have spare capacity."""

    items: IndexArray
    sources: Array  # uint8 indexes into SOURCES
    count: IndexArray  # one element


@jit_inline
def _add_candidates(candidates: CandidateList, evidence: Evidence, items: IndexArray, source: int) -> None:
    for item in items:
        if item < 0:
            continue
        row = get_row(evidence, item)
        if not evidence.values[row, columns.IS_CANDIDATE]:
            evidence.values[row, columns.IS_CANDIDATE] = 1
            candidates.items[candidates.count[0]], candidates.sources[candidates.count[0]] = item, source
            candidates.count[0] += 1


@jit
def _select_best(
    eligibility: Eligibility, query: int, items: IndexArray, scores: FloatArray, count: int
) -> IndexArray:
    """Returns up to `count` eligible items with the highest positive scores. In a tie, the first one wins."""
    best_items, best_scores = np.full(count, -1), np.zeros(count, np.float32)
    for index, item in enumerate(items):
        score = scores[index]
        if score > best_scores[count - 1] and is_eligible(eligibility, query, item):
            position = count - 1
            while position and best_scores[position - 1] < score:
                best_items[position] = best_items[position - 1]
                best_scores[position] = best_scores[position - 1]
                position -= 1
            best_items[position], best_scores[position] = item, score
    return best_items


@jit
def _score_proposals(
    view: RankingView, evidence: Evidence, table_scores: FloatArray, step: int, scores: FloatArray
) -> IndexArray:
    """Returns the items that one of `_STEPS` selects from, and writes their scores to `scores`."""
    if step == _TABLE_STEP:
        for row in range(len(table_scores)):
            scores[row] = table_scores[row, PLAIN] + table_scores[row, RECENT] + table_scores[row, LATEST] / 2
        return view.table.items
    if step >= _FIRST_TOP_STEP:
        order = _ORDERS[step - _FIRST_TOP_STEP]
        items = view.top_items[order] if order < len(view.top_items) else view.top_items[0, :0]
        for position in range(len(items)):
            scores[position] = len(items) - position
        return items
    values = evidence.values
    for row in range(evidence.row_count[0]):
        if step == _HISTORY_STEP:
            event_count = values[row, columns.OWN_TARGET_COUNT] + values[row, columns.OWN_AUXILIARY_COUNT]
            scores[row] = (
                values[row, columns.OWN_DECAYED_COUNT] + (values[row, columns.IS_LINKED] + event_count) / 1000
            )
        elif step == _WALK_STEP:
            scores[row] = (
                values[row, columns.WALK] + values[row, columns.RECENT_WALK] + values[row, columns.FRESH_WALK]
            )
        else:
            scores[row] = values[row, columns.DIRECT]
    return evidence.items[: evidence.row_count[0]]


@jit
def select_candidates(
    view: RankingView,
    eligibility: Eligibility,
    query: int,
    evidence: Evidence,
    table_scores: FloatArray,
    nearest_items: IndexArray,
    candidates: CandidateList,
) -> None:
    """Appends the distinct candidates of one query. `nearest_items`, from the index, are eligible or -1."""
    scores = np.empty(max(columns.MAX_ROWS, len(table_scores)), np.float32)
    for step, (source, count) in enumerate(_STEPS):
        items = _score_proposals(view, evidence, table_scores, step, scores)
        _add_candidates(candidates, evidence, _select_best(eligibility, query, items, scores, count), source)
    _add_candidates(candidates, evidence, nearest_items, np.int64(EMBEDDING_SOURCE))
