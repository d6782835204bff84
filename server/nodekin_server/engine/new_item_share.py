"""Gives the items that were created after training a share of the ranked hits.

Without times, a ranker cannot distinguish a new item from an unpopular one, because both have few edges.
"""

from collections.abc import Callable

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, IndexArray, jit
from nodekin_graph.ranking.candidates import NEW_SOURCE
from nodekin_graph.ranking.ranker import CONTRIBUTION_NAMES
from nodekin_server.engine.queries import RankedHits


def insert_new_items(
    hits: RankedHits,
    is_new: BoolArray,
    share: float,
    phases: Array,
    find_new_items: Callable[[IndexArray, int], IndexArray],
) -> None:
    """Makes the first n `hits` of query i include floor(n * share + phases[i]) new items, if they exist.

    `find_new_items` takes query rows and a count, and returns the best new items of each. An inserted hit
    gets the score of the hit that it displaces. No choice depends on the length of `hits`.
    """
    quotas = (np.arange(1, hits.nodes.shape[1] + 1) * share + phases[:, None]).astype(np.int64)
    rows = np.flatnonzero((np.cumsum(is_new[hits.nodes] & (hits.nodes >= 0), axis=1) < quotas).any(axis=1))
    if not len(rows):
        return
    for row, new_items in zip(rows.tolist(), find_new_items(rows, int(quotas.max()))):
        nodes, columns, is_inserted = _merge_items(hits.nodes[row], new_items, is_new, quotas[row])
        hits.nodes[row], hits.scores[row] = nodes, hits.scores[row, columns]
        if reasons := hits.reasons:
            reasons.sources[row] = np.where(is_inserted, NEW_SOURCE, reasons.sources[row, columns])
            reasons.contributions[row] = np.where(
                is_inserted[:, None], np.nan, reasons.contributions[row, columns]
            )
            reasons.contributions[row, is_inserted, CONTRIBUTION_NAMES.index("baseline")] = hits.scores[
                row, is_inserted
            ]


@jit
def _merge_items(
    items: IndexArray, new_items: IndexArray, is_new: BoolArray, quotas: IndexArray
) -> tuple[IndexArray, IndexArray, BoolArray]:
    """Returns the merged items, the column of `items` that each reached, and which were inserted."""
    merged, columns = np.full(len(items), -1), np.zeros(len(items), np.int64)
    is_inserted, taken_new_items = np.zeros(len(items), np.bool_), {-1}
    column = new_column = 0
    for position in range(len(items)):
        while items[column] >= 0 and items[column] in taken_new_items:
            column += 1
        if items[column] < 0:
            break
        while new_column < len(new_items) and new_items[new_column] in taken_new_items:
            new_column += 1
        is_due = len(taken_new_items) - 1 < quotas[position] and not is_new[items[column]]
        is_inserted[position] = is_due and new_column < len(new_items)
        merged[position] = new_items[new_column] if is_inserted[position] else items[column]
        columns[position] = column
        column += not is_inserted[position]
        if is_new[merged[position]]:
            taken_new_items.add(merged[position])
    return merged, columns, is_inserted
