"""Turns queries with known ground truth into labelled candidates, through the serving feature routine."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency
from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray, split_range
from nodekin_graph.ranking.features import (
    NEAREST_COUNT,
    Candidates,
    compute_candidates,
    set_embedding_features,
)
from nodekin_graph.ranking.view import NO_LISTS, Eligibility, RankingQueries, RankingView

MAX_SCORES_PER_CHUNK = 1 << 24


class QuerySet(NamedTuple):
    """Queries against one state of a graph. The destinations of the links are indexes into `nodes`."""

    view: RankingView
    time: float  # of the prediction; later events are not in `view`
    item_mask: BoolArray
    nodes: IndexArray
    is_stored: BoolArray  # whether a query has its node's links in `view`, besides its session
    sessions: Links  # grouped by query, each from its earliest link to its latest
    excluded: Links
    ground_truth: Links  # distinct, and not excluded

    def select(self, mask: BoolArray) -> QuerySet:
        """Returns the queries in `mask`."""
        new_indexes = np.cumsum(mask) - 1
        sessions, excluded, ground_truth = (
            links._replace(destinations=new_indexes[links.destinations]).select(mask[links.destinations])
            for links in (self.sessions, self.excluded, self.ground_truth)
        )
        return QuerySet(*self[:3], self.nodes[mask], self.is_stored[mask], sessions, excluded, ground_truth)


class ValidationEmbedder(ABC):
    """Embeds the queries whose ground truth the model was not trained on."""

    @abstractmethod
    def get_held_out_mask(self, queries: QuerySet) -> BoolArray:
        """Returns the mask of those queries."""

    def get_training_mask(self, queries: QuerySet) -> BoolArray:
        """Returns the mask of the queries whose ground truth is not validation data."""
        return ~self.get_held_out_mask(queries)

    @abstractmethod
    def embed_queries(self, queries: QuerySet) -> tuple[FloatArray, FloatArray]:
        """Returns the embeddings of held-out `queries`, and of every node, from what `queries.view` has."""


class Examples(NamedTuple):
    """Labelled candidates."""

    candidates: Candidates
    gains: FloatArray  # by candidate: the fraction of its query's ground truth that it is
    nearest_gains: FloatArray  # [queries, count]: likewise, for the hits of the embedding alone


def label_candidates(queries: QuerySet, embedder: ValidationEmbedder | None = None) -> Examples:
    """Returns the examples of `queries`. Without `embedder`, the embedding features are zero."""
    query_count, sessions = len(queries.nodes), queries.sessions
    rows = np.arange(query_count)
    excluded = Links.concatenate([queries.excluded, Links.create_unweighted(rows, queries.nodes)])
    eligibility = Eligibility(
        0, np.empty(0, np.uint8), queries.item_mask, build_request_adjacency(excluded, query_count), NO_LISTS
    )
    ranking_queries = RankingQueries(
        np.where(queries.is_stored, queries.nodes, -1),
        np.searchsorted(sessions.destinations, np.arange(query_count + 1)),
        sessions.neighbors,
        sessions.slots,
        np.full(len(sessions.slots), np.nan),
    )
    if embedder is None:
        nearest_items = _sample_items(query_count, queries.item_mask, excluded)
        candidates = compute_candidates(queries.view, ranking_queries, eligibility, nearest_items)
    else:
        query_vectors, embeddings = embedder.embed_queries(queries)
        nearest_items = _find_nearest_items(query_vectors, embeddings, queries.item_mask, excluded)
        candidates = compute_candidates(queries.view, ranking_queries, eligibility, nearest_items)
        set_embedding_features(candidates, query_vectors, embeddings, queries.view.has_query_features)
    return Examples(
        candidates,
        _compute_gains(queries, rows.repeat(np.diff(candidates.offsets)), candidates.items),
        _compute_gains(queries, rows[:, None], nearest_items),
    )


def _sample_items(query_count: int, item_mask: BoolArray, excluded: Links) -> IndexArray:
    """Returns random items in the role of the index's candidates, with -1 for an excluded one.

    Otherwise an unpopular item would be a candidate only if it co-occurs, and would look relevant in itself.
    """
    items = np.random.default_rng(0).choice(np.flatnonzero(item_mask), (query_count, NEAREST_COUNT))
    keys = (np.arange(query_count)[:, None] << 32) + items
    return np.where(np.isin(keys, (excluded.destinations << 32) + excluded.neighbors), -1, items)


def _compute_gains(queries: QuerySet, rows: IndexArray, items: IndexArray) -> Array:
    ground_truth = queries.ground_truth
    is_relevant = np.isin((rows << 32) + items, (ground_truth.destinations << 32) + ground_truth.neighbors)
    relevant_counts = np.bincount(ground_truth.destinations, minlength=len(queries.nodes))
    return np.asarray(is_relevant / np.maximum(relevant_counts, 1)[rows], np.float32)


def _find_nearest_items(
    query_vectors: FloatArray, embeddings: FloatArray, item_mask: BoolArray, excluded: Links
) -> IndexArray:
    """Returns the result of an exact search, padded with -1."""
    chunks, penalties = [], torch.from_numpy(np.where(item_mask, 0, -np.inf).astype(np.float32))
    for start, stop in split_range(0, len(query_vectors), 1 + MAX_SCORES_PER_CHUNK // len(item_mask)):
        scores = torch.addmm(
            penalties, torch.from_numpy(query_vectors[start:stop]), torch.from_numpy(embeddings).T
        )
        links = excluded.select((excluded.destinations >= start) & (excluded.destinations < stop))
        scores[links.destinations - start, links.neighbors] = -torch.inf
        top_scores, top_items = scores.topk(min(NEAREST_COUNT, len(item_mask)))
        chunks.append(np.where(top_scores.isfinite().numpy(), top_items.numpy(), -1))
    return np.concatenate(chunks)


def select_entries(adjacency: Adjacency, mask: BoolArray) -> Adjacency:
    """Returns contiguous lists with only the entries in `mask`."""
    offsets = np.concatenate([[0], np.cumsum(mask)])
    starts = offsets[adjacency.starts]
    lengths = (offsets[adjacency.starts + adjacency.lengths] - starts).astype(np.int32)
    return Adjacency(starts, lengths, *(column[mask] for column in adjacency[2:]))
