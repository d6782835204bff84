"""Fits a ranker for a trained model, and keeps it if it improves on the embedding alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.model.ranker import RankerConfig, RankerManifest
from nodekin_models.data.splits import GraphSplit
from nodekin_models.ranking import held_out_links
from nodekin_models.ranking.examples import Examples, QuerySet, ValidationEmbedder, label_candidates
from nodekin_models.ranking.later_events import EventReplay, select_half_lives
from nodekin_models.ranking.network import (
    ExampleMatrix,
    RankerNetwork,
    add_embedding,
    compute_scores,
    fit_graph_network,
)

MIN_TRAINING_QUERIES = 100  # with a relevant candidate
MIN_VALIDATION_NODES = 5
MAX_EMBEDDED_NODES = 100_000  # summed over the windows of a replay, unless one window has more
VALIDATION_K = 10


class RankerData(NamedTuple):
    """What a training task offers for fitting a ranker."""

    full_split: GraphSplit
    training_split: GraphSplit  # `full` without the validation nodes, if there are any
    embedder: ValidationEmbedder


class RankerOutcome(NamedTuple):
    """A ranker, or None, and a sentence that says why."""

    manifest: RankerManifest | None
    description: str
    network: RankerNetwork | None = None  # set if this training run fitted `manifest`


def fit_ranker(data: RankerData, seed: int) -> RankerOutcome:
    """Fits a ranker on later events if the predicted relation has times, and otherwise on held-out links."""
    graph, rng = data.full_split.graph, np.random.default_rng([seed, 3])
    config = RankerConfig(
        graph.schema.channels.index(data.full_split.channel),
        select_half_lives(graph, data.full_split.channel),
    )
    matrices, validation_examples, validation_nodes = [], [], set()
    for queries, is_validation in _iterate_queries(data, config, rng):
        queries = queries.select(np.isin(np.arange(len(queries.nodes)), queries.ground_truth.destinations))
        if len(queries.nodes) and is_validation:
            validation_examples.append(label_candidates(queries, data.embedder))
            validation_nodes.update(queries.nodes.tolist())
        elif len(queries.nodes):
            matrices.append(ExampleMatrix.from_examples(label_candidates(queries), rng))
    query_count = sum(len(matrix.gains) for matrix in matrices)
    if query_count < MIN_TRAINING_QUERIES or len(validation_nodes) < MIN_VALIDATION_NODES:
        return RankerOutcome(
            None,
            f"the model has no ranker, because the graph gives {query_count} training queries and "
            f"{len(validation_nodes)} validation nodes; a ranker needs "
            f"{MIN_TRAINING_QUERIES} and {MIN_VALIDATION_NODES}",
        )
    network = fit_graph_network(ExampleMatrix.concatenate(matrices), rng)
    add_embedding(
        network,
        ExampleMatrix.concatenate(
            [ExampleMatrix.from_examples(examples, rng) for examples in validation_examples]
        ),
    )
    recalls = np.concatenate([_compute_recalls(network, examples) for examples in validation_examples])
    ranked_recall, nearest_recall = recalls.mean(axis=0)
    comparison = (
        f"Recall@{VALIDATION_K} on {len(recalls):,} validation queries is {ranked_recall:.3f} with it, "
        f"and {nearest_recall:.3f} with the embedding alone"
    )
    if ranked_recall <= nearest_recall:
        return RankerOutcome(None, f"the model has no ranker, because it gives no gain: {comparison}")
    manifest = RankerManifest(config, network.to_weights())
    return RankerOutcome(manifest, f"fitted a ranker: {comparison}", network)


def find_top_candidates(offsets: IndexArray, scores: FloatArray, k: int) -> IndexArray:
    """Returns the rows [queries, k] of each query's best candidates, padded with -1."""
    order = np.lexsort((-scores, np.arange(len(offsets) - 1).repeat(np.diff(offsets))))
    positions = offsets[:-1, None] + np.arange(k)
    return np.append(order, -1)[np.where(positions < offsets[1:, None], positions, -1)]


def _iterate_queries(
    data: RankerData, config: RankerConfig, rng: np.random.Generator
) -> Iterator[tuple[QuerySet, bool]]:
    """Yields sets of queries, each with whether it is for validation."""
    if not config.half_lives:
        for queries in held_out_links.sample_training_queries(data.training_split, config, rng):
            yield queries, False
        yield (
            held_out_links.sample_validation_queries(data.full_split, data.training_split, config, rng),
            True,
        )
        return
    replay = EventReplay(data.full_split.graph, config, rng)
    stride = 1 + len(replay.times) * data.full_split.graph.count // MAX_EMBEDDED_NODES
    validation_times = replay.times[::-stride]
    for queries in replay.iterate_queries():
        yield queries.select(data.embedder.get_training_mask(queries)), False
        if queries.time in validation_times:
            yield queries.select(data.embedder.get_held_out_mask(queries)), True
    yield (
        _drop_anonymous_queries(held_out_links.sample_undated_queries(data.training_split, config, rng)),
        False,
    )
    if data.training_split is not data.full_split:
        queries = held_out_links.sample_validation_queries(data.full_split, data.training_split, config, rng)
        yield _drop_anonymous_queries(queries), True


def _drop_anonymous_queries(queries: QuerySet) -> QuerySet:
    """With times, an anonymous query should get what is trending, which random links do not show."""
    return queries.select(np.isin(np.arange(len(queries.nodes)), queries.sessions.destinations))


def _compute_recalls(network: RankerNetwork, examples: Examples) -> Array:
    """Returns [queries, 2]: the recall of the two stages, and of the embedding alone."""
    scores = compute_scores(network, examples.candidates.features)
    rows = find_top_candidates(examples.candidates.offsets, scores, VALIDATION_K)
    ranked_recalls = np.append(examples.gains, 0)[rows].sum(axis=1)
    return np.column_stack([ranked_recalls, examples.nearest_gains[:, :VALIDATION_K].sum(axis=1)])
