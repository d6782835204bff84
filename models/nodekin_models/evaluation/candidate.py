"""Scores a retrained model and the serving model on the same queries, for a paired test."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.arrays import Array, IndexArray
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.embedder import Embedder
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import Comparison
from nodekin_graph.sampling import shuffle_positions
from nodekin_graph.similarity import to_search_keys, to_search_queries
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.data.examples import to_edge_order
from nodekin_models.data.holdout import Holdout
from nodekin_models.data.splits import QUERY_COUNT, GraphSplit, Scenario
from nodekin_models.data.targets import merge_parallel_events, remove_pairs
from nodekin_models.families.builder import ModelBundle
from nodekin_models.metrics.events import sample_targets, score_pairs
from nodekin_models.metrics.paired import compute_paired_scores
from nodekin_models.metrics.ranking import TOP_K, ScoreFunction, find_top_nodes

MAX_EVENT_COUNT = 3000
NEGATIVE_COUNT = 10  # for each event


class ExampleScorer(NamedTuple):
    """Examples, each with a query node and an item, and a function that returns a model's score for each."""

    metric: str
    queries: IndexArray
    items: IndexArray
    compute_scores: Callable[[Embedder], Array]


def compare_models(
    candidate: ModelBundle, serving_model: Model, graph: Graph, holdout: Holdout
) -> Comparison:
    """Scores both models on the examples of `holdout`, which must have at least 2 query nodes."""
    network, manifest, assets = candidate
    create_scorer = _SCORER_FACTORIES[manifest.family]
    scorer = create_scorer(graph, holdout, manifest.target_relation, np.random.default_rng(0))
    scores = compute_paired_scores(
        scorer.compute_scores(Embedder(manifest, TorchBackend(network), manifest.build_layout(assets))),
        scorer.compute_scores(open_cpu_embedder(serving_model)),
        scorer.queries,
        scorer.items,
    )
    return Comparison(
        serving_model_id=serving_model.id,
        metric=scorer.metric,
        candidate_score=scores.candidate_score,
        serving_score=scores.serving_score,
        standard_error=scores.standard_error,
        query_count=len(np.unique(scorer.queries)),
        ground_truth=holdout.description,
        is_held_out=holdout.training_graph is not None,
    )


def _create_link_scorer(
    graph: Graph, holdout: Holdout, target_relation: str | None, rng: np.random.Generator
) -> ExampleScorer:
    """Returns a scorer of whether each held-out link is among its query's top hits."""
    scenario = _build_scenario(graph, holdout, target_relation, rng)
    links = scenario.ground_truth
    return ExampleScorer(
        f"Recall@{TOP_K}", links.destinations, links.neighbors, partial(_find_hits, scenario)
    )


def _build_scenario(
    graph: Graph, holdout: Holdout, target_relation: str | None, rng: np.random.Generator
) -> Scenario:
    """Returns a scenario in which each query node must rank the later half of its examples.

    The earlier half stays in the graph, as a store receives edges that its model was not trained on. Only the
    items that have a training edge are ranked.
    """
    examples = holdout.examples
    query_nodes = np.sort(rng.permutation(np.unique(examples.sources))[:QUERY_COUNT])
    examples = examples.select(np.isin(examples.sources, query_nodes))
    examples = examples.select(
        np.lexsort((rng.random(len(examples.times)), examples.times, examples.sources))
    )
    _, starts, example_counts = np.unique(examples.sources, return_index=True, return_counts=True)
    examples = examples.select(
        np.arange(example_counts.sum()) >= np.repeat(starts + example_counts // 2, example_counts)
    )
    full_split = GraphSplit.from_target(graph, np.ones(graph.count, np.bool_), target_relation)
    split = full_split.with_graph(
        remove_pairs(graph, to_edge_order(graph.schema, examples)), full_split.visible
    )
    context = get_links(split.adjacency, query_nodes)
    ground_truth = Links.create_unweighted(np.searchsorted(query_nodes, examples.sources), examples.targets)
    item_mask = (
        split.get_type_mask(split.channel.neighbor) & (holdout.training_graph or graph).get_linked_mask()
    )
    return Scenario("", split, query_nodes, False, context, ground_truth, item_mask)


def _find_hits(scenario: Scenario, embedder: Embedder) -> Array:
    """Returns 1 for each ground-truth link that is in its query's top k, and 0 for the others."""
    split, ground_truth, metric = scenario.split, scenario.ground_truth, embedder.manifest.metric
    (embeddings,) = embed_graph(embedder, split.graph, split.adjacency, threads=1, last_only=True)

    def create_score_function(scenario: Scenario, candidates: IndexArray) -> ScoreFunction:
        queries = torch.from_numpy(to_search_queries(embeddings[scenario.query_nodes], metric))
        keys = torch.from_numpy(to_search_keys(embeddings[candidates], metric))
        return lambda start, stop: queries[start:stop] @ keys.T

    top_nodes = find_top_nodes(scenario, create_score_function)
    is_found = (top_nodes[ground_truth.destinations] == ground_truth.neighbors[:, None]).any(axis=1)
    return np.asarray(is_found, np.float64)


def _create_event_scorer(
    graph: Graph, holdout: Holdout, target_relation: str | None, rng: np.random.Generator
) -> ExampleScorer:
    """Returns a scorer of each sampled event's reciprocal rank, given the events before it."""
    assert graph.events is not None
    examples = holdout.examples
    # The sample has an event of every source, up to the limit, before it has a second one of any.
    positions = shuffle_positions(Links.create_unweighted(examples.sources, examples.targets), rng)
    events = examples.select(np.lexsort((rng.random(len(positions)), positions))[:MAX_EVENT_COUNT])
    population = merge_parallel_events(graph.schema, graph.events, target_relation)
    target_arrays = [
        events.targets,
        *(sample_targets(events, population, rng) for _ in range(NEGATIVE_COUNT)),
    ]
    adjacency = graph.build_adjacency()

    def compute_scores(embedder: Embedder) -> Array:
        state = embedder.neighborhood.build_state(graph)
        (table,) = embed_graph(embedder, graph, adjacency, threads=1, levels=1, family_state=state)
        positive_scores, *negative_scores = score_pairs(state.timeline, table, events, target_arrays)
        ranks = 1 + (np.array(negative_scores) >= positive_scores).sum(axis=0)
        return np.asarray(1 / ranks)

    metric = f"MRR among {NEGATIVE_COUNT} random negatives"
    return ExampleScorer(metric, events.sources, events.targets, compute_scores)


# By `Manifest.family`.
_SCORER_FACTORIES = {
    "local": _create_link_scorer,
    "transformer": _create_link_scorer,
    "temporal": _create_event_scorer,
}
