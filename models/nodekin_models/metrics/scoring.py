"""Scores scenarios with a model, through the same embedding routine that serving uses."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch

from nodekin_graph.adjacency import Adjacency, build_request_adjacency
from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import TableSink, embed_graph
from nodekin_graph.similarity import to_search_keys, to_search_queries
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.splits import GraphSplit, Scenario
from nodekin_models.metrics.ranking import RankingMetrics, ScoreFunction, compute_ranking_metrics


def compute_row_tables(
    embedder: Embedder,
    inputs: Inputs,
    graph: Graph,
    adjacency: Adjacency,
    vectors: Array,
    sink: TableSink | None = None,
) -> list[FloatArray]:
    """Returns the table of rows that each layer aggregates. `vectors` holds every node's known vector."""
    encode = partial(inputs.get_input_range, vectors)
    return embed_graph(embedder, graph, adjacency, sink, threads=1, encode=encode, levels=embedder.layers)


class ModelScorer:
    """A `Scorer` for scenarios that have the same `split`. The constructor computes all the embeddings."""

    def __init__(self, embedder: Embedder, inputs: Inputs, scenarios: list[Scenario], vectors: Array) -> None:
        graph, adjacency = scenarios[0].split.graph, scenarios[0].split.adjacency
        view = GraphView(adjacency, graph.ids.hashes)
        tables = compute_row_tables(embedder, inputs, graph, adjacency, vectors)
        self._metric = embedder.manifest.metric
        self._unseen_embeddings = {}
        for scenario in scenarios:
            if scenario.are_unseen:
                zero_vectors = np.zeros((len(scenario.query_nodes), vectors.shape[1]), np.float32)
                x = inputs.get_input_rows(scenario.query_nodes, zero_vectors)
                request_adjacency = build_request_adjacency(scenario.context, len(x))
                self._unseen_embeddings[scenario.name] = embedder.embed_unseen(
                    x, request_adjacency, tables, view
                )
        del tables[:-1]  # frees memory for the embeddings
        embedder.backend.mirror_tables(tables)
        self._embeddings = embedder.compute_next_rows(
            embedder.layers - 1, tables[0], view, np.arange(graph.count)
        )

    def __call__(self, scenario: Scenario, candidates: IndexArray) -> ScoreFunction:
        if scenario.are_unseen:
            query_embeddings = self._unseen_embeddings[scenario.name]
        else:
            query_embeddings = self._embeddings[scenario.query_nodes]
        queries = torch.from_numpy(to_search_queries(query_embeddings, self._metric))
        keys = torch.from_numpy(to_search_keys(self._embeddings[candidates], self._metric))
        return lambda start, stop: queries[start:stop] @ keys.T


def group_by_split(scenarios: list[Scenario]) -> dict[GraphSplit, list[Scenario]]:
    """Groups the scenarios that can use the same embeddings or fitted baselines."""
    groups = defaultdict(list)
    for scenario in scenarios:
        groups[scenario.split].append(scenario)
    return groups


def compute_model_metrics(
    embedder: Embedder, inputs: Inputs, scenarios: list[Scenario], vectors: Array
) -> dict[str, RankingMetrics]:
    """Returns a model's metrics by scenario name. `vectors` holds every node's known vector."""
    metrics: dict[str, RankingMetrics] = {}
    for split_scenarios in group_by_split(scenarios).values():
        scorer = ModelScorer(embedder, inputs, split_scenarios, vectors)
        metrics |= {scenario.name: compute_ranking_metrics(scenario, scorer) for scenario in split_scenarios}
    return metrics
