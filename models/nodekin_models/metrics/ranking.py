"""Ranks a scenario's candidates by a scorer, and computes top-k metrics."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import BoolArray, IndexArray, split_range
from nodekin_models.data.splits import Scenario

TOP_K = 20
MAX_SCORES_PER_CHUNK = 1 << 24

# Takes `start` and `stop`, and returns the scores [stop - start, candidates] of that range of queries.
type ScoreFunction = Callable[[int, int], Tensor]
# Takes a scenario and its candidates.
type Scorer = Callable[[Scenario, IndexArray], ScoreFunction]


class RankingMetrics(NamedTuple):
    """The top-k metrics of one scorer in one scenario. The field names are keys of the JSON output."""

    recall: float  # the mean fraction of a query's ground truth that is in its top k
    ndcg: float
    coverage: float  # the fraction of the candidates that is in any query's top k
    new_shown: float | None  # the fraction of all top-k hits that are new items
    new_wanted: float | None  # the fraction of the ground truth that is new items


class PooledHits:
    """The hits and the ground truth of the queries of one or more scenarios."""

    def __init__(self) -> None:
        self.top_nodes: list[IndexArray] = []  # by scenario
        self.candidate_count = 0  # in the scenario that has the most
        self.query_count = 0
        self._ground_truths: list[Links] = []

    def add_hits(self, scenario: Scenario, top_nodes: IndexArray) -> None:
        """Adds the hits [queries, k] of a scenario, which are padded with -1."""
        ground_truth = scenario.ground_truth
        self._ground_truths.append(
            ground_truth._replace(destinations=ground_truth.destinations + self.query_count)
        )
        self.top_nodes.append(top_nodes)
        self.candidate_count = max(self.candidate_count, int(np.count_nonzero(scenario.candidate_mask)))
        self.query_count += len(top_nodes)

    def compute_metrics(self, new_items: BoolArray | None = None) -> RankingMetrics:
        """Returns the metrics. Recall and NDCG average over the queries that have ground truth."""
        top_nodes, ground_truth = np.concatenate(self.top_nodes), Links.concatenate(self._ground_truths)
        k = top_nodes.shape[1]
        hit_keys = (np.arange(len(top_nodes))[:, None] << 32) + top_nodes
        is_relevant = np.isin(hit_keys, (ground_truth.destinations << 32) + ground_truth.neighbors)
        relevant_counts = np.bincount(ground_truth.destinations, minlength=len(top_nodes))
        is_relevant = is_relevant[relevant_counts > 0]
        relevant_counts = relevant_counts[relevant_counts > 0]
        discounts = 1 / np.log2(np.arange(k) + 2)
        ideal_dcg = np.cumsum(discounts)[np.minimum(relevant_counts, k) - 1]
        hits = top_nodes[top_nodes >= 0]
        return RankingMetrics(
            recall=float(np.mean(is_relevant.sum(axis=1) / relevant_counts)),
            ndcg=float(np.mean(is_relevant @ discounts / ideal_dcg)),
            coverage=len(np.unique(hits)) / self.candidate_count,
            new_shown=None if new_items is None else float(new_items[hits].mean()),
            new_wanted=None if new_items is None else float(new_items[ground_truth.neighbors].mean()),
        )


def compute_hit_metrics(scenario: Scenario, top_nodes: IndexArray) -> RankingMetrics:
    """Returns the metrics of the hits [queries, k] in one scenario."""
    hits = PooledHits()
    hits.add_hits(scenario, top_nodes)
    return hits.compute_metrics(scenario.new_items)


def compute_ranking_metrics(scenario: Scenario, scorer: Scorer) -> RankingMetrics:
    """Returns the metrics of the top TOP_K candidates by `scorer`."""
    return compute_hit_metrics(scenario, find_top_nodes(scenario, scorer))


def find_top_nodes(scenario: Scenario, scorer: Scorer, k: int = TOP_K) -> IndexArray:
    """Returns each query's top `k` by exact search, excluding the query node and its input neighbors.

    The shape is [queries, k]. A row ends with -1 if too few candidates remain.
    """
    # Shuffling breaks ties at random, so that the row order of the input files cannot affect the metrics.
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(scenario.candidate_mask))
    candidate_indices = np.full(len(scenario.candidate_mask), -1)
    candidate_indices[candidates] = np.arange(len(candidates))
    query_count = len(scenario.query_nodes)
    excluded_rows = np.concatenate([scenario.context.destinations, np.arange(query_count)])
    excluded_columns = candidate_indices[np.concatenate([scenario.context.neighbors, scenario.query_nodes])]
    compute_scores, chunks = scorer(scenario, candidates), []
    for start, stop in split_range(0, query_count, max(1, MAX_SCORES_PER_CHUNK // len(candidates))):
        scores = compute_scores(start, stop)
        in_chunk = (excluded_rows >= start) & (excluded_rows < stop) & (excluded_columns >= 0)
        scores[excluded_rows[in_chunk] - start, excluded_columns[in_chunk]] = -torch.inf
        top_hits = scores.topk(min(k, len(candidates)))
        chunks.append(np.where(top_hits.values.isfinite().numpy(), candidates[top_hits.indices.numpy()], -1))
    return np.pad(np.concatenate(chunks), ((0, 0), (0, max(0, k - len(candidates)))), constant_values=-1)
