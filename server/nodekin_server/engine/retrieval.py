"""The retrieval stage of a recommendation, which is the only stage that uses the indexes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import get_links
from nodekin_graph.similarity import Metric
from nodekin_server.commands import Reasons, RecommendOptions
from nodekin_server.engine.queries import Queries, RankedHits
from nodekin_server.engine.reranking import Reranker
from nodekin_server.index.search import AllowedNodes
from nodekin_server.state.state import StoreState


class Retriever(NamedTuple):
    """Ranks the stored nodes for the queries of one request. The caller must hold the lock of `state`."""

    state: StoreState
    options: RecommendOptions

    def retrieve_hits(self, queries: Queries, depth: int, allowed_nodes: AllowedNodes) -> RankedHits:
        """Returns the best `depth` of `allowed_nodes` for each query, with non-increasing scores.

        The arrays are [queries, at most depth]. A query has fewer than `depth` hits only if no other node is
        eligible. The hits have reasons if `options.explain` is set.
        """
        state, options, types = self.state, self.options, queries.types
        if options.metric or types is None or not len(types):
            metric = options.metric or state.model.manifest.metric
            return self._retrieve_nearest(queries, depth, allowed_nodes, metric)
        query_types = set(types.tolist())
        if len(query_types) == 1:
            return self._retrieve_for_type(queries, depth, allowed_nodes, query_types.pop())
        rows_by_type = {query_type: np.flatnonzero(types == query_type) for query_type in query_types}
        hits = RankedHits.concatenate(
            [
                self._retrieve_for_type(queries.select(rows), depth, allowed_nodes, query_type)
                for query_type, rows in rows_by_type.items()
            ]
        )
        return hits.select(np.argsort(np.concatenate(list(rows_by_type.values()))))

    def prepare_retrieval(self, query: Queries, allowed_nodes: AllowedNodes) -> Callable[[int], RankedHits]:
        """Returns `retrieve` for one query as a function of the depth. The ranker runs only once."""
        if query.types is not None and (reranker := self._get_reranker(int(query.types[0]))):
            return reranker.prepare_retrieval(query, allowed_nodes)
        return partial(self.retrieve_hits, query, allowed_nodes=allowed_nodes)

    def _retrieve_for_type(
        self, queries: Queries, depth: int, allowed_nodes: AllowedNodes, query_type: int
    ) -> RankedHits:
        """Retrieves for queries of one type, which determines the default metric."""
        if reranker := self._get_reranker(query_type):
            return reranker.retrieve_hits(queries, depth, allowed_nodes)
        metric = self.state.indexes.default_metrics[self.options.type][query_type]
        return self._retrieve_nearest(queries, depth, allowed_nodes, metric)

    def _get_reranker(self, query_type: int) -> Reranker | None:
        """Returns the second stage, or None if it does not apply to the request and `query_type`."""
        state, options, ranking = self.state, self.options, self.state.ranking
        if options.metric or not options.rerank or not ranking:
            return None
        if ranking.node_types != (query_type, options.type):
            return None
        metric = state.indexes.default_metrics[options.type][query_type]
        return Reranker(state, ranking, options, partial(self._search_index, metric=metric))

    def _retrieve_nearest(
        self, queries: Queries, depth: int, allowed_nodes: AllowedNodes, metric: Metric
    ) -> RankedHits:
        hits = self._search_index(queries, depth, allowed_nodes, metric)
        if self.options.explain:
            return hits._replace(reasons=Reasons.from_embedding_scores(hits.scores))
        return hits

    def _search_index(
        self, queries: Queries, depth: int, allowed_nodes: AllowedNodes, metric: Metric
    ) -> RankedHits:
        """Searches one index or, with `among`, scores exactly the listed candidates."""
        vectors, excluded_nodes, embeddings = queries.vectors, queries.excluded, self.state.embeddings
        index = self.state.indexes.get_index(self.options.type, metric)
        if queries.among is None:
            _, nodes, scores = index.search_nodes(embeddings, vectors, depth, excluded_nodes, allowed_nodes)
            return RankedHits(nodes, scores)
        all_rows = np.arange(len(vectors))
        is_shared = self.options.among and self.options.among.counts is None
        parts = []
        for rows in [all_rows] if is_shared or not len(all_rows) else all_rows[:, None]:
            candidates = get_links(queries.among, rows[:1]).neighbors
            _, nodes, scores = index.rank_nodes(
                embeddings, vectors[rows], depth, excluded_nodes.select(rows), allowed_nodes.mask, candidates
            )
            parts.append(RankedHits(nodes, scores))
        return RankedHits.concatenate(parts)
