"""Scores events against negative samples, and computes average precision."""

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.events import Events
from nodekin_graph.temporal.memory import Timeline


def sample_targets(events: Events, population: Events, rng: np.random.Generator) -> IndexArray:
    """Samples one negative for each event, uniformly from the targets of its relation in `population`."""
    negatives = np.empty(len(events.times), np.int64)
    for relation in np.unique(events.relations):
        in_relation = events.relations == relation
        candidates = np.unique(population.targets[population.relations == relation])
        negatives[in_relation] = rng.choice(candidates, np.count_nonzero(in_relation))
    return negatives


def score_pairs(
    timeline: Timeline, table: FloatArray, events: Events, target_arrays: list[IndexArray]
) -> list[Array]:
    """Returns, for each of `target_arrays`, each event's source-target score at the event's time."""
    sources = timeline.embed_nodes(table, events.sources, events.times)
    return [
        (sources * timeline.embed_nodes(table, targets, events.times)).sum(axis=1)
        for targets in target_arrays
    ]


def compute_average_precision(positive_scores: Array, negative_scores: Array) -> float:
    """Returns the average precision. Equal scores form one threshold, so their order has no effect."""
    scores = np.concatenate([positive_scores, negative_scores])
    thresholds, ranks = np.unique(-scores.astype(np.float64), return_inverse=True)
    positive_counts = np.bincount(ranks[: len(positive_scores)], minlength=len(thresholds))
    precisions = positive_counts.cumsum() / np.bincount(ranks).cumsum()
    return float(positive_counts @ precisions / len(positive_scores))
