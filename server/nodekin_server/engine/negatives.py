"""Moves query vectors away from negative examples, as in Rocchio's relevance feedback."""

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray
from nodekin_graph.similarity import Metric, normalize_rows

NEGATIVE_WEIGHT = 0.5  # relative to the query


def subtract_negatives(
    vectors: FloatArray, negative_lists: Adjacency, embeddings: FloatArray, metric: Metric
) -> FloatArray:
    """Returns each vector i moved away from the mean embedding of the nodes in list i of `negative_lists`.

    Except under `l2`, the negative embeddings are normalized, because a norm encodes popularity.
    """
    adjusted_vectors = vectors.copy()
    mean_by_start: dict[int, FloatArray] = {}  # so that a list which the queries share is averaged once
    for row in np.flatnonzero(negative_lists.lengths).tolist():
        start, vector = int(negative_lists.starts[row]), vectors[row]
        if start not in mean_by_start:
            negative_embeddings = embeddings[
                negative_lists.neighbors[start : start + negative_lists.lengths[row]]
            ]
            mean_by_start[start] = (
                negative_embeddings if metric == "l2" else normalize_rows(negative_embeddings)
            ).mean(axis=0)
        mean_embedding = mean_by_start[start]
        adjusted_vectors[row] -= NEGATIVE_WEIGHT * (
            mean_embedding - vector if metric == "l2" else mean_embedding * np.linalg.norm(vector)
        )
    return adjusted_vectors
