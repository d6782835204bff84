"""Answers evaluation scenarios in memory, with a model that is being trained and its ranker."""

from typing import NamedTuple

import numpy as np
import torch

from nodekin_graph.adjacency import Links, build_request_adjacency, get_links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking.item_table import EMPTY_TABLE, ItemTable
from nodekin_graph.ranking.state import build_view
from nodekin_graph.ranking.view import RankingView
from nodekin_models.data.splits import GraphSplit, Scenario
from nodekin_models.metrics.ranking import ScoreFunction, find_top_nodes
from nodekin_models.ranking.examples import QuerySet, ValidationEmbedder, label_candidates
from nodekin_models.ranking.fit import RankerOutcome, find_top_candidates
from nodekin_models.ranking.network import compute_scores


class ScenarioHits(NamedTuple):
    """The hits [queries, k] of one scenario, padded with -1."""

    ranked: IndexArray  # of the two stages; equal to `nearest` if there is no ranker
    nearest: IndexArray  # of the embedding alone


class MemoryRecommender:
    """Recommends as a store does, but with an exact search. Its first call fits the item-item table."""

    def __init__(self, embedder: ValidationEmbedder, ranker: RankerOutcome) -> None:
        self._embedder, self._ranker = embedder, ranker
        self._table: ItemTable | None = None

    def recommend_scenarios(
        self, scenarios: list[Scenario], k: int, time: float = np.inf
    ) -> list[ScenarioHits]:
        """Returns the hits of `scenarios`, which have the same split and candidates.

        Every query must be held out of the embedder's training. No event of the split may reach `time`.
        """
        queries = _to_queries(scenarios, self._build_view(scenarios[0].split), time)
        assert self._embedder.get_held_out_mask(queries).all()
        query_vectors, embeddings = self._embedder.embed_queries(queries)
        split_indexes = np.cumsum([len(scenario.query_nodes) for scenario in scenarios])[:-1]
        ranked_hits = nearest_hits = [
            _find_nearest_hits(scenario, vectors, embeddings, k)
            for scenario, vectors in zip(scenarios, np.split(query_vectors, split_indexes))
        ]
        if network := self._ranker.network:
            candidates = label_candidates(queries, _KnownEmbeddings(query_vectors, embeddings)).candidates
            rows = find_top_candidates(candidates.offsets, compute_scores(network, candidates.features), k)
            ranked_hits = np.split(np.append(candidates.items, -1)[rows], split_indexes)
        return list(map(ScenarioHits, ranked_hits, nearest_hits))

    def _build_view(self, split: GraphSplit) -> RankingView:
        graph, manifest = split.graph, self._ranker.manifest
        config = manifest.config if manifest else RankerConfig(graph.schema.channels.index(split.channel))
        view = build_view(graph, split.adjacency, config, self._table if manifest else EMPTY_TABLE)
        self._table = view.table
        return view


class _KnownEmbeddings(ValidationEmbedder):
    """Returns embeddings that have already been computed."""

    def __init__(self, query_vectors: FloatArray, embeddings: FloatArray) -> None:
        self._query_vectors, self._embeddings = query_vectors, embeddings

    def get_held_out_mask(self, queries: QuerySet) -> BoolArray:
        return np.ones(len(queries.nodes), np.bool_)

    def embed_queries(self, queries: QuerySet) -> tuple[FloatArray, FloatArray]:
        return self._query_vectors, self._embeddings


def _to_queries(scenarios: list[Scenario], view: RankingView, time: float) -> QuerySet:
    """Concatenates the queries of `scenarios`, without their ground truth."""
    contexts, query_count = [], 0
    for scenario in scenarios:
        contexts.append(scenario.context._replace(destinations=scenario.context.destinations + query_count))
        query_count += len(scenario.query_nodes)
    context_lists = build_request_adjacency(Links.concatenate(contexts), query_count)
    context, no_links = get_links(context_lists, np.arange(query_count)), Links.concatenate([])
    nodes, first = np.concatenate([scenario.query_nodes for scenario in scenarios]), scenarios[0]
    sessions = context if first.are_unseen else no_links
    return QuerySet(
        view, time, first.candidate_mask, nodes, first.split.visible[nodes], sessions, context, no_links
    )


def _find_nearest_hits(
    scenario: Scenario, query_vectors: FloatArray, embeddings: FloatArray, k: int
) -> IndexArray:
    def create_score_function(scenario: Scenario, candidates: IndexArray) -> ScoreFunction:
        keys = torch.from_numpy(embeddings[candidates])
        return lambda start, stop: torch.from_numpy(query_vectors[start:stop]) @ keys.T

    return find_top_nodes(scenario, create_score_function, k)
