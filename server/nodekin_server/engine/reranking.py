"""The second stage of retrieval: orders the candidates of the index and the graph with the model's ranker."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, split_range
from nodekin_graph.ranking.candidates import EMBEDDING_SOURCE, SOURCES
from nodekin_graph.ranking.features import (
    NEAREST_COUNT,
    Candidates,
    compute_candidates,
    set_embedding_features,
)
from nodekin_graph.ranking.ranker import CONTRIBUTION_NAMES
from nodekin_graph.ranking.view import NO_LISTS, Eligibility, RankingQueries, RankingView
from nodekin_graph.similarity import normalize_rows
from nodekin_server.commands import Reasons, RecommendOptions
from nodekin_server.engine.new_item_share import insert_new_items
from nodekin_server.engine.queries import Queries, RankedHits
from nodekin_server.index.search import AllowedNodes
from nodekin_server.state.ranking import StoreRanking
from nodekin_server.state.state import StoreState

MAX_BATCH_SIZE = 256  # queries, each of which has a few hundred rows of features
MAX_LISTED_CANDIDATES = 256  # with `among`, or a filter that this few nodes pass, they are all ranked
NEGATIVE_PENALTY = 1.0  # for each standard deviation of similarity to the negative examples


class Reranker(NamedTuple):
    """Retrieves in two stages. `search_index` is the first, with the parameters of `retrieve_hits`."""

    state: StoreState
    ranking: StoreRanking
    options: RecommendOptions
    search_index: Callable[[Queries, int, AllowedNodes], RankedHits]

    def retrieve_hits(self, queries: Queries, depth: int, allowed_nodes: AllowedNodes) -> RankedHits:
        """Works like `Retriever.retrieve_hits`. The ranked candidates do not depend on `depth`."""
        if len(queries.vectors) > MAX_BATCH_SIZE:
            row_ranges = split_range(0, len(queries.vectors), MAX_BATCH_SIZE)
            batches = (queries.select(np.arange(*row_range)) for row_range in row_ranges)
            return RankedHits.concatenate(
                [self.retrieve_hits(batch, depth, allowed_nodes) for batch in batches]
            )
        return self.prepare_retrieval(queries, allowed_nodes)(depth)

    def prepare_retrieval(self, queries: Queries, allowed_nodes: AllowedNodes) -> Callable[[int], RankedHits]:
        """Scores the candidates of one batch, and returns a function from a depth to the hits."""
        candidates = self._find_candidates(queries, allowed_nodes)
        scores = self.ranking.ranker.compute_scores(candidates.features)
        penalties = None
        if queries.negative_vectors is not None:
            penalties = _compute_penalties(candidates, queries.negative_vectors, self.state.embeddings)
            scores = scores + penalties
        return partial(self._select_hits, queries, allowed_nodes, candidates, scores, penalties)

    def _select_hits(
        self,
        queries: Queries,
        allowed_nodes: AllowedNodes,
        candidates: Candidates,
        scores: FloatArray,
        penalties: FloatArray | None,
        depth: int,
    ) -> RankedHits:
        rows, nodes, top_scores, is_full = _select_top_candidates(
            candidates.offsets, candidates.items, scores, depth
        )
        reasons = self._explain_hits(candidates, rows, penalties) if self.options.explain else None
        hits = RankedHits(nodes, top_scores, reasons)
        if not is_full:
            self._append_nearest_hits(queries, hits, allowed_nodes)
        if (share := self.ranking.new_item_share) and queries.among is None:
            find_new_items = partial(self._find_new_items, queries, allowed_nodes)
            if self.ranking.config.half_lives:  # a new item's events say more about it than its embedding
                find_new_items = partial(self._select_new_candidates, candidates, scores)
            phases = self._compute_phases(candidates)
            insert_new_items(hits, self.ranking.new_items.mask, share, phases, find_new_items)
        return hits

    def _compute_phases(self, candidates: Candidates) -> Array:
        """Returns a number in [0, 1) for each query, which is a hash of its set of candidates."""
        sums = np.cumulative_sum(self.state.graph.ids.hashes[candidates.items], include_initial=True)
        return np.asarray((np.diff(sums[candidates.offsets]) >> np.uint64(32)) / 2**32)

    def _find_new_items(
        self, queries: Queries, allowed_nodes: AllowedNodes, rows: IndexArray, count: int
    ) -> IndexArray:
        node_count = self.state.graph.ids.count
        new_nodes = AllowedNodes.from_mask(
            allowed_nodes.mask[:node_count] & self.ranking.new_items.mask[:node_count]
        )
        return self.search_index(queries.select(rows), count, new_nodes).nodes

    def _select_new_candidates(
        self, candidates: Candidates, scores: FloatArray, rows: IndexArray, count: int
    ) -> IndexArray:
        new_rows = np.flatnonzero(self.ranking.new_items.mask[candidates.items])
        offsets = new_rows.searchsorted(candidates.offsets)
        return _select_top_candidates(offsets, candidates.items[new_rows], scores[new_rows], count)[1][rows]

    def _find_candidates(self, queries: Queries, allowed_nodes: AllowedNodes) -> Candidates:
        is_listed = queries.among is not None or allowed_nodes.size <= MAX_LISTED_CANDIDATES
        nearest_hits = self.search_index(
            queries, MAX_LISTED_CANDIDATES if is_listed else NEAREST_COUNT, allowed_nodes
        )
        eligibility = Eligibility(
            self.options.type,
            self.state.graph.ids.types,
            allowed_nodes.mask,
            queries.excluded,
            queries.among or NO_LISTS,
        )
        view = self._get_view(allowed_nodes)
        candidates = compute_candidates(
            view, self._to_ranking_queries(queries), eligibility, nearest_hits.nodes
        )
        set_embedding_features(candidates, queries.vectors, self.state.embeddings, view.has_query_features)
        return candidates

    def _get_view(self, allowed_nodes: AllowedNodes) -> RankingView:
        if allowed_nodes.size == self.state.graph.node_counts[self.options.type]:
            return self.ranking.state.view
        return self.ranking.filtered_top_items.get_view(allowed_nodes)

    def _to_ranking_queries(self, queries: Queries) -> RankingQueries:
        """Returns the queries with their sessions: the request's neighbors that reach `min_weight`."""
        schema, (links, times) = self.state.graph.schema, queries.get_neighbors()
        if schema.has_min_weights:
            channels = schema.channel_by_slot[self.ranking.state.channel.destination, links.slots]
            is_included = links.weights >= schema.min_weights[channels]
            links, times = links.select(is_included), times[is_included]
        offsets, order = _order_sessions(links.destinations, times, len(queries.vectors))
        if order is not None:
            links, times = links.select(order), times[order]
        return RankingQueries(queries.stored_nodes, offsets, links.neighbors, links.slots, times)

    def _explain_hits(
        self, candidates: Candidates, rows: IndexArray, penalties: FloatArray | None
    ) -> Reasons:
        """Returns the reasons of the candidates at `rows`, relative to the mean candidate of each query."""
        offsets, _, sources, features = candidates
        is_hit, names = rows >= 0, CONTRIBUTION_NAMES
        hit_rows, hit_queries = rows[is_hit], is_hit.nonzero()[0]
        sums = np.cumsum(np.pad(features, ((1, 0), (0, 0))), axis=0, dtype=np.float64)[offsets]
        means = np.diff(sums, axis=0) / np.maximum(np.diff(offsets), 1)[:, None]
        values = self.ranking.ranker.compute_contributions(
            features[hit_rows], means[hit_queries].astype(np.float32)
        )
        if penalties is not None:
            values, names = np.column_stack([values, penalties[hit_rows]]), (*names, "negative")
        hit_sources = np.full(rows.shape, EMBEDDING_SOURCE, np.uint8)
        contributions = np.full((*rows.shape, len(names)), np.nan, np.float32)
        hit_sources[is_hit], contributions[is_hit] = sources[hit_rows], values
        return Reasons(SOURCES, hit_sources, names, contributions)

    def _append_nearest_hits(self, queries: Queries, hits: RankedHits, allowed_nodes: AllowedNodes) -> None:
        """Fills each row of `hits` in embedding order, with scores that continue from its last one."""
        nodes, scores, reasons = hits
        counts = np.count_nonzero(nodes >= 0, axis=1)
        rows = np.flatnonzero(counts < nodes.shape[1])
        positions, columns = np.nonzero(nodes[rows] >= 0)
        remaining_queries = queries.select(rows).exclude_links(
            Links.create_unweighted(positions, nodes[rows[positions], columns])
        )
        nearest = self.search_index(remaining_queries, int(nodes.shape[1] - counts.min()), allowed_nodes)
        columns = counts[rows, None] + np.arange(nearest.nodes.shape[1])
        is_appended = (nearest.nodes >= 0) & (columns < nodes.shape[1])
        positions = is_appended.nonzero()[0]
        indexes = (rows[positions], columns[is_appended])
        last_scores = scores[rows, counts[rows] - 1]
        nodes[indexes] = nearest.nodes[is_appended]
        scores[indexes] = last_scores[positions] + (
            nearest.scores[is_appended] - nearest.scores[positions, 0]
        )
        if reasons:
            reasons.contributions[*indexes, CONTRIBUTION_NAMES.index("embedding")] = scores[indexes]


def _compute_penalties(
    candidates: Candidates, negative_vectors: FloatArray, embeddings: FloatArray
) -> FloatArray:
    """Returns a negative term for each candidate that is unusually similar to the negative examples."""
    penalties = np.zeros(len(candidates.items), np.float32)
    for vector, start, stop in zip(negative_vectors, candidates.offsets, candidates.offsets[1:]):
        if stop - start > 1 and vector.any():
            similarities = normalize_rows(embeddings[candidates.items[start:stop]]) @ vector
            deviations = (similarities - similarities.mean()) / max(similarities.std(), 1e-30)
            penalties[start:stop] = -NEGATIVE_PENALTY * np.maximum(deviations, 0)
    return penalties


def _order_sessions(
    destinations: IndexArray, times: FloatArray, query_count: int
) -> tuple[IndexArray, IndexArray | None]:
    """Returns each session's offset, and the permutation that sorts each by time unless no time is given."""
    offsets = destinations.searchsorted(np.arange(query_count + 1))
    return offsets, None if np.isnan(times).all() else np.lexsort((times, destinations))


@jit
def _select_top_candidates(
    offsets: IndexArray, items: IndexArray, scores: FloatArray, depth: int
) -> tuple[IndexArray, IndexArray, FloatArray, bool]:
    """Returns the rows, the items and the scores [queries, depth] of the best candidates, padded with -1.

    The last result is whether no padding was needed. In a tie, the earlier candidate wins.
    """
    shape, is_full = (len(offsets) - 1, depth), True
    rows, top_items, top_scores = np.full(shape, -1), np.full(shape, -1), np.zeros(shape, np.float32)
    for query in range(shape[0]):
        count = 0
        for row in range(offsets[query], offsets[query + 1]):
            if count == depth and scores[row] <= top_scores[query, depth - 1]:
                continue
            count = min(count + 1, depth)
            position = count - 1
            while position and top_scores[query, position - 1] < scores[row]:
                rows[query, position] = rows[query, position - 1]
                top_scores[query, position] = top_scores[query, position - 1]
                position -= 1
            rows[query, position], top_scores[query, position] = row, scores[row]
        for position in range(count):
            top_items[query, position] = items[rows[query, position]]
        is_full = is_full and count == depth
    return rows, top_items, top_scores, is_full
