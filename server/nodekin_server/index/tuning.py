"""Chooses a type's index, and tunes it by measuring recall and cost on the store's embeddings."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import faiss
import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray, IndexArray, split_range
from nodekin_graph.similarity import Metric
from nodekin_graph.threads import get_thread_count
from nodekin_server.index.ivf import InvertedFile
from nodekin_server.index.list_bounds import DEFAULT_CONFIDENCE, MAX_SCORES, count_required_lists
from nodekin_server.index.pq import QuantizedVectors
from nodekin_server.index.rescore import SCORE_TOLERANCE, Hits
from nodekin_server.index.search import PASS_COST, PQ_CODE_COST, TUNED_K, VECTOR_COST, AllowedNodes, Index

MAX_EXACT_NODES = 4096
MIN_INVERTED_NODES = 10_000  # for fewer nodes, no inverted file is built for the cost comparison
COMPARED_K_VALUES = (TUNED_K, 100)  # indexes are compared by their costs for these
COMPARED_QUERY_COUNT = 50  # of each group
MIN_PQ_CONFIDENCE = 3.0
PQ_TARGET_RECALL = 0.997  # more candidates cost little, and a larger k has a lower recall
TARGET_RECALL = 0.993  # on the tuning queries, so that other queries reach 0.98
# This suffices if a query scans over a twelfth of the lists, because the alternative is exact search.
RELAXED_TARGET_RECALL = 0.987
MAX_CHEAP_PROBES = 32  # up to this mean probe count, a search is considered cheap
CONFIDENCES = (2.0, 2.5, 3.0, 3.5, DEFAULT_CONFIDENCE, 4.5, 5.0, 6.0, 7.0, 8.5, 10.0, 13.0, 16.0)
PINNED_OUTLIER_COUNT = 256  # the vectors farthest from the mean, which are scored for every query
MAX_MISSED_NODES = 64  # frequently missed nodes, which are also scored for every query
# The cost budgets for each tuning query, in scans of all the vectors. A smaller type counts as this many.
MIN_BUDGET_NODES = 200_000
GROUND_TRUTH_SCANS = 3
TUNING_SCANS = 0.5  # for each kind of index


class TuningQueries(NamedTuple):
    """A sample of one kind of query that the index will receive."""

    queries: FloatArray
    excluded: Adjacency


class _CostLimitError(Exception):
    """A search would exceed the remaining budget."""


class _CostMeter:
    """Sums the cost of searches, in codes scanned. Unlike a timer, it is deterministic."""

    def __init__(self, max_cost: float = np.inf) -> None:
        self.cost = 0.0
        self._max_cost = max_cost

    def record_cost(self, cost: float) -> None:
        """Adds `cost`, and raises `_CostLimitError` if the sum then exceeds `max_cost`."""
        self.cost += cost
        if self.cost > self._max_cost:
            raise _CostLimitError


def build_index(
    embeddings: FloatArray, start: int, stop: int, query_groups: list[TuningQueries], metric: Metric = "dot"
) -> Index:
    """Returns the cheapest index of the nodes in range(start, stop) that reaches the target recall.

    It is tuned on the even rows of each query group. Its `recall` is that of the worst group's odd rows.
    A kind of index is not used if tuning it exceeds a cost budget, so the cost is bounded for any data.
    """
    best_index = exact_index = Index(start, stop, metric)
    if stop - start <= MAX_EXACT_NODES or not query_groups:
        return exact_index
    try:
        tuner = _Tuner(exact_index, embeddings, query_groups)
    except _CostLimitError:
        return exact_index
    best_cost = PASS_COST + VECTOR_COST * (stop - start)
    if stop - start > MIN_INVERTED_NODES:
        with suppress(_CostLimitError):
            if (index := tuner.build_inverted_index()) and (cost := tuner.measure_cost(index)) < best_cost:
                best_cost, best_index = cost, index
    if PASS_COST + PQ_CODE_COST * (stop - start) < best_cost:
        with suppress(_CostLimitError):
            if (index := tuner.build_quantized_index()) and tuner.measure_cost(index) < best_cost:
                best_index = index
    return replace(best_index, record_cost=None)


class _Tuner:
    """Builds the approximate indexes of one type and metric. Any method may raise `_CostLimitError`."""

    def __init__(self, exact_index: Index, embeddings: FloatArray, query_groups: list[TuningQueries]) -> None:
        start, stop = exact_index.start, exact_index.stop
        self._exact_index = exact_index
        self._embeddings = embeddings
        self._query_groups = query_groups
        self._allowed_nodes = AllowedNodes(
            np.ones(stop, np.bool_), stop - start, partial(np.arange, start, stop)
        )
        query_count = sum(len(group.queries) for group in query_groups)
        self._scan_cost = max(stop - start, MIN_BUDGET_NODES) * query_count
        self._outlier_rows = _find_outliers(embeddings[start:stop])
        meter = _CostMeter(GROUND_TRUTH_SCANS * VECTOR_COST * self._scan_cost)
        self._ground_truths = self._search_groups(replace(exact_index, record_cost=meter.record_cost))

    def build_inverted_index(self) -> Index | None:
        """Returns an index with the lowest confidence that reaches the target recall.

        Returns None if the target needs so many probes that exact search is as fast.
        """
        index = self._create_index()
        index.inverted = inverted_file = self._build_vectors(InvertedFile)
        for index.confidence in CONFIDENCES:
            required_probe_counts = np.concatenate(
                [
                    count_required_lists(
                        inverted_file.estimate_bounds(group.queries, index.confidence),
                        hits.scores,
                        MAX_SCORES[index.metric],
                    )
                    for group, hits in zip(self._query_groups, self._ground_truths)
                ]
            )
            mean_probe_count = required_probe_counts.mean()
            # The default also covers queries unlike the tuning queries, so only slow searches go below it.
            if index.confidence < DEFAULT_CONFIDENCE and mean_probe_count <= MAX_CHEAP_PROBES:
                continue
            if 3 * mean_probe_count > inverted_file.list_count:
                break
            list_size = inverted_file.entry_count / inverted_file.list_count
            index.probe_count = _choose_probe_count(required_probe_counts, list_size)
            is_slow = mean_probe_count > max(MAX_CHEAP_PROBES, inverted_file.list_count // 12)
            if self._check_recall(index, RELAXED_TARGET_RECALL if is_slow else TARGET_RECALL):
                return index
        return None

    def build_quantized_index(self) -> Index | None:
        """Returns an index with the lowest confidence that reaches the target recall, if there is one."""
        index = self._create_index()
        index.quantized = self._build_vectors(QuantizedVectors)
        for index.confidence in CONFIDENCES:
            if index.confidence >= MIN_PQ_CONFIDENCE and self._check_recall(index, PQ_TARGET_RECALL):
                return index
        return None

    def measure_cost(self, index: Index) -> float:
        """Returns the cost of a query in codes scanned, as a geometric mean over `COMPARED_K_VALUES`."""
        return geometric_mean(self._measure_mean_cost(index, k) for k in COMPARED_K_VALUES)

    def _measure_mean_cost(self, index: Index, k: int) -> float:
        meter, query_count = _CostMeter(TUNING_SCANS * self._scan_cost), 0
        index = replace(index, record_cost=meter.record_cost)
        for queries, excluded_nodes in self._query_groups:
            rows = np.arange(min(len(queries), COMPARED_QUERY_COUNT))
            index.search_nodes(
                self._embeddings, queries[rows], k, excluded_nodes.select(rows), self._allowed_nodes
            )
            query_count += len(rows)
        return meter.cost / query_count

    def _create_index(self) -> Index:
        meter = _CostMeter(TUNING_SCANS * self._scan_cost)
        pinned_nodes = self._outlier_rows + self._exact_index.start
        return replace(self._exact_index, pinned_nodes=pinned_nodes, record_cost=meter.record_cost)

    def _build_vectors[Vectors: (InvertedFile, QuantizedVectors)](
        self, vectors_class: type[Vectors]
    ) -> Vectors:
        start, stop, metric = self._exact_index.start, self._exact_index.stop, self._exact_index.metric
        faiss.omp_set_num_threads(get_thread_count())
        vectors = vectors_class.build(self._embeddings[start:stop], start, self._outlier_rows, metric)
        vectors.fit_statistics(self._embeddings, self._outlier_rows + start)
        return vectors

    def _search_groups(self, index: Index) -> list[Hits]:
        return [
            index.search_nodes(self._embeddings, group.queries, TUNED_K, group.excluded, self._allowed_nodes)
            for group in self._query_groups
        ]

    def _check_recall(self, index: Index, target_recall: float) -> bool:
        """Sets `index.recall`, and returns whether it reaches the target. If not, pins the missed nodes."""
        hits_by_group = self._search_groups(index)
        recalls = list(map(compute_recall, hits_by_group, self._ground_truths))
        index.recall = min(float(query_recalls[1::2].mean()) for query_recalls in recalls)
        if min(query_recalls[::2].mean() for query_recalls in recalls) >= target_recall:
            return True
        if len(index.pinned_nodes) == len(self._outlier_rows):
            missed_nodes = _find_missed_nodes(hits_by_group, self._ground_truths)
            index.pinned_nodes = np.concatenate([missed_nodes, index.pinned_nodes])
        return False


def _choose_probe_count(required_probe_counts: IndexArray, list_size: float) -> int:
    """Returns the number of lists in the first pass that minimizes the mean cost of a query."""
    probe_counts = np.unique(
        np.quantile(required_probe_counts, np.linspace(0, 1, 21)).astype(np.int64).clip(2)
    )
    retry_costs = PASS_COST + 1.3 * required_probe_counts * list_size
    costs = [
        probe_count * list_size + np.mean(retry_costs * (required_probe_counts > probe_count))
        for probe_count in probe_counts
    ]
    return int(probe_counts[np.argmin(costs)])


def compute_recall(hits: Hits, ground_truth: Hits) -> FloatArray:
    """Returns each query's recall. A hit is correct if it scores at least the last exact hit's score."""
    last_scores = ground_truth.scores[
        np.arange(len(ground_truth.counts)), np.maximum(ground_truth.counts, 1) - 1
    ]
    min_scores = last_scores - SCORE_TOLERANCE * np.abs(last_scores)
    correct_counts = np.count_nonzero((hits.nodes >= 0) & (hits.scores >= min_scores[:, None]), axis=1)
    return np.where(ground_truth.counts > 0, correct_counts / np.maximum(ground_truth.counts, 1), 1).astype(
        np.float32
    )


def _find_missed_nodes(hits_by_group: list[Hits], ground_truths: list[Hits]) -> IndexArray:
    """Returns the nodes that the even-indexed queries miss most often.

    A hub without a large norm can be a top hit for queries that are far from its list.
    """
    missed_nodes = [
        np.setdiff1d(expected_nodes, actual_nodes)
        for hits, ground_truth in zip(hits_by_group, ground_truths)
        for actual_nodes, expected_nodes in zip(hits.nodes[::2], ground_truth.nodes[::2])
    ]
    nodes, miss_counts = np.unique(np.concatenate(missed_nodes), return_counts=True)
    frequent_indexes = np.flatnonzero((miss_counts > 2) & (nodes >= 0))
    return nodes[
        frequent_indexes[np.argsort(-miss_counts[frequent_indexes], kind="stable")[:MAX_MISSED_NODES]]
    ]


def _find_outliers(vectors: FloatArray) -> IndexArray:
    """Returns the rows farthest from the mean, which are top hits even for queries far from their list."""
    mean = vectors[:: max(1, len(vectors) // 10_000)].mean(axis=0)
    distances = [
        np.linalg.norm(vectors[start:stop] - mean, axis=1)
        for start, stop in split_range(0, len(vectors), 1 << 14)
    ]
    return np.sort(np.argsort(np.concatenate(distances))[-PINNED_OUTLIER_COUNT:])
