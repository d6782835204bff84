"""Scores candidates exactly and selects the top k, skipping excluded and filtered nodes."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray, jit, jit_nogil
from nodekin_graph.prefetch import prefetch_row
from nodekin_graph.similarity import METRICS

PREFETCH_DISTANCE = 8  # rows
SCORE_TOLERANCE = 1e-6  # relative; scores that differ by less are tied, given the rounding of float32
MAX_LATE_HIT_FRACTION = 0.04
MIN_LATE_HIT_RANK = 10  # fewer hits are too small a sample
# Why a query needs more candidates.
TOO_FEW_CANDIDATES, NOISY_ORDER = 1, 2
_DOT, _COSINE = METRICS.index("dot"), METRICS.index("cosine")


class Hits(NamedTuple):
    """The result of a search."""

    counts: IndexArray  # [queries]
    nodes: IndexArray  # [queries, k] best first; only the first `counts[i]` of row i are valid
    scores: FloatArray  # [queries, k]


@jit_nogil
def _compute_scores(
    query: FloatArray, embeddings: FloatArray, nodes: IndexArray, metric_index: int
) -> FloatArray:
    """Returns the score of each of `nodes`. `metric_index` is an index into METRICS.

    The loops index `embeddings` directly, because creating a view of a row costs as much as scoring it.
    """
    scores = np.empty(len(nodes), np.float32)
    dim = len(query)
    query_norm = np.sqrt(np.sum(query * query)) if metric_index == _COSINE else np.float32(0)
    for position, node in enumerate(nodes):
        prefetch_row(embeddings, nodes[min(position + PREFETCH_DISTANCE, len(nodes) - 1)], dim)
        dot_product, sum_of_squares = np.float32(0), np.float32(0)
        if metric_index == _DOT:
            for i in range(dim):
                dot_product += query[i] * embeddings[node, i]
            scores[position] = dot_product
        elif metric_index == _COSINE:
            for i in range(dim):
                dot_product += query[i] * embeddings[node, i]
                sum_of_squares += embeddings[node, i] * embeddings[node, i]
            scores[position] = dot_product / max(query_norm * np.sqrt(sum_of_squares), np.float32(1e-30))
        else:
            for i in range(dim):
                sum_of_squares += (query[i] - embeddings[node, i]) * (query[i] - embeddings[node, i])
            scores[position] = -np.sqrt(sum_of_squares)
    return scores


@jit
def _add_to_set(buckets: Array, node: int) -> bool:
    """Adds `node` to an open-addressing hash set, where 0 is an empty bucket. Returns whether it is new."""
    mask = len(buckets) - 1
    bucket = (node * 0x9E3779B1 >> 7) & mask
    while buckets[bucket]:
        if buckets[bucket] == node + 1:
            return False
        bucket = (bucket + 1) & mask
    buckets[bucket] = node + 1
    return True


@jit
def _replace_heap_root(
    nodes: IndexArray, scores: FloatArray, heap_size: int, node: int, score: np.float32
) -> None:
    """Replaces the root of a min-heap of `heap_size` hits. In a tie, the higher node index ranks lower."""
    position = 0
    while 2 * position + 1 < heap_size:
        child_position = 2 * position + 1
        if child_position + 1 < heap_size and (scores[child_position + 1], -nodes[child_position + 1]) < (
            scores[child_position],
            -nodes[child_position],
        ):
            child_position += 1
        if (score, -node) <= (scores[child_position], -nodes[child_position]):
            break
        nodes[position], scores[position] = nodes[child_position], scores[child_position]
        position = child_position
    nodes[position], scores[position] = node, score


@jit
def _is_order_noisy(scores: FloatArray, k: int, last_hit_score: float) -> bool:
    """Returns whether `last_hit_score` is within the approximation error of the last candidates' scores.

    `scores` are exact, and in the order of the approximate scores. In a perfect order they would only
    decrease, so their increases estimate the approximation error.
    """
    if len(scores) < k + 4:
        return False
    score_increases = np.sort(scores[k:] - scores[k - 1 : -1])
    # The upper quartile, because stale codes are outliers.
    score_error = max(score_increases[3 * len(score_increases) // 4], np.float32(0))
    threshold = scores[len(scores) - len(score_increases) // 3 :].max() + 2 * score_error
    return bool(last_hit_score < threshold - SCORE_TOLERANCE * abs(threshold))  # ties are not noise


@jit
def _has_late_hits(scores: FloatArray, k: int, last_hit_score: float) -> bool:
    """Returns whether the last third of the candidates has more than `MAX_LATE_HIT_FRACTION` of the hits.

    Coarse codes are always noisy, so this test replaces `_is_order_noisy`, with the same parameters.
    """
    threshold = last_hit_score
    if k < MIN_LATE_HIT_RANK <= len(scores):
        threshold = min(threshold, np.sort(scores)[-MIN_LATE_HIT_RANK])
    late_scores = scores[len(scores) - len(scores) // 3 :]
    late_hit_count = np.count_nonzero(late_scores > threshold + SCORE_TOLERANCE * abs(threshold))
    return bool(late_hit_count > MAX_LATE_HIT_FRACTION * k)


@jit_nogil
def rescore_candidates(
    embeddings: FloatArray,
    allowed_mask: BoolArray,
    queries: FloatArray,
    candidates: IndexArray,
    pinned_nodes: IndexArray,
    excluded_starts: IndexArray,
    excluded_lengths: Array,
    excluded_nodes: Array,
    k: int,
    metric_index: int,
    margin: int,
    is_coarse: bool,
) -> tuple[IndexArray, IndexArray, FloatArray, Array]:
    """Selects, for each query i, the top k distinct allowed nodes of `candidates[i]` and `pinned_nodes`.

    A candidate of -1 is padding. `excluded_starts`, `excluded_lengths` and `excluded_nodes` are the fields
    of an Adjacency with the nodes to skip for each query. `is_coarse` is set for product quantization.

    Returns the fields of Hits, and each query's retry reason: TOO_FEW_CANDIDATES if it lacks
    k + `margin` eligible ones, NOISY_ORDER if their approximate order is unreliable, and otherwise 0.
    """
    hit_counts = np.zeros(len(queries), np.int64)
    retry_reasons = np.zeros(len(queries), np.uint8)
    nodes = np.full((len(queries), k), -1, np.int64)
    scores = np.full((len(queries), k), -np.inf, np.float32)
    max_candidate_count = candidates.shape[1]
    eligible_nodes = np.empty(max_candidate_count + len(pinned_nodes), np.int64)
    for i in range(len(queries)):
        bucket_count = 16
        while bucket_count < 2 * (excluded_lengths[i] + max_candidate_count + len(pinned_nodes)):
            bucket_count *= 2
        seen_nodes = np.zeros(bucket_count, np.int32)
        eligible_count = allowed_count = 0
        for entry_index in range(excluded_starts[i], excluded_starts[i] + excluded_lengths[i]):
            _add_to_set(seen_nodes, excluded_nodes[entry_index])
        for node in candidates[i]:
            if node >= 0 and allowed_mask[node]:
                allowed_count += 1
                if _add_to_set(seen_nodes, node):
                    eligible_nodes[eligible_count] = node
                    eligible_count += 1
        candidate_count = eligible_count
        heap_nodes, heap_scores = nodes[i], scores[i]
        for node in pinned_nodes:
            if node >= 0 and allowed_mask[node]:
                eligible_nodes[eligible_count] = node
                eligible_count += 1
        exact_scores = _compute_scores(queries[i], embeddings, eligible_nodes[:eligible_count], metric_index)
        for position, score in enumerate(exact_scores):
            node = eligible_nodes[position]
            if (score, -node) > (heap_scores[0], -heap_nodes[0]) and (
                position < candidate_count or _add_to_set(seen_nodes, node)
            ):
                _replace_heap_root(heap_nodes, heap_scores, k, node, score)
                hit_counts[i] = min(hit_counts[i] + 1, k)
        # Excluded candidates move the hits to later ranks, where coarse codes need a wider margin.
        if candidate_count < k + margin + 4 * is_coarse * (allowed_count - candidate_count):
            retry_reasons[i] = TOO_FEW_CANDIDATES
        elif is_coarse:
            retry_reasons[i] = NOISY_ORDER * _has_late_hits(exact_scores[:candidate_count], k, heap_scores[0])
        else:
            retry_reasons[i] = NOISY_ORDER * _is_order_noisy(
                exact_scores[:candidate_count], k, heap_scores[0]
            )
        for last_position in range(k - 1, 0, -1):  # heapsort, which leaves the best hit first
            node, score = heap_nodes[0], heap_scores[0]
            _replace_heap_root(
                heap_nodes, heap_scores, last_position, heap_nodes[last_position], heap_scores[last_position]
            )
            heap_nodes[last_position], heap_scores[last_position] = node, score
    return hit_counts, nodes, scores, retry_reasons
