"""Estimates the difference between two models' scores on examples that share query nodes and items."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, IndexArray

MAX_ITEM_WEIGHT = 0.02  # relative to the number of query nodes, each of which has the weight 1


class PairedScores(NamedTuple):
    """The weighted mean scores of two models, and the standard error of their difference."""

    candidate_score: float
    serving_score: float
    standard_error: float


def compute_paired_scores(
    candidate_scores: Array, serving_scores: Array, queries: IndexArray, items: IndexArray
) -> PairedScores:
    """Averages the scores of examples, which are the pairs of `queries` and `items`.

    The examples of one item succeed or fail together, so an item's weight is capped and the standard error is
    clustered by both query node and item (Cameron, Gelbach and Miller, 2011).
    """
    _, query_indices, example_counts = np.unique(queries, return_inverse=True, return_counts=True)
    _, item_indices = np.unique(items, return_inverse=True)
    weights = 1 / example_counts[query_indices]
    max_item_weight = max(1, MAX_ITEM_WEIGHT * len(example_counts))
    weights *= np.minimum(1, max_item_weight / np.bincount(item_indices, weights))[item_indices]
    weights /= weights.sum()
    differences = candidate_scores - serving_scores
    residuals = weights * (differences - weights @ differences)
    _, pair_indices = np.unique(query_indices << 32 | item_indices, return_inverse=True)
    query_variance, item_variance, pair_variance = (
        _estimate_clustered_variance(residuals, indices)
        for indices in (query_indices, item_indices, pair_indices)
    )
    variance = max(query_variance + item_variance - pair_variance, query_variance, item_variance)
    return PairedScores(float(weights @ candidate_scores), float(weights @ serving_scores), variance**0.5)


def _estimate_clustered_variance(residuals: Array, cluster_indices: IndexArray) -> float:
    cluster_sums = np.bincount(cluster_indices, residuals)
    return float(cluster_sums @ cluster_sums * len(cluster_sums) / max(len(cluster_sums) - 1, 1))
