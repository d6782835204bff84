"""Similarity metrics for embeddings. A higher score is always better, so `l2` is the negative distance."""

from typing import Literal, get_args

import numpy as np

from nodekin_graph.arrays import FloatArray

Metric = Literal["dot", "cosine", "l2"]
METRICS: tuple[Metric, ...] = get_args(Metric)


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Returns `vectors` with each row scaled to unit length. A zero row stays zero."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30), np.float32)


def to_search_keys(vectors: FloatArray, metric: Metric) -> FloatArray:
    """Transforms candidates so that their dot products with `to_search_queries` rank them by `metric`."""
    if metric == "l2":
        return np.column_stack([vectors, np.einsum("ij,ij->i", vectors, vectors) / -2])
    return normalize_rows(vectors) if metric == "cosine" else vectors


def to_search_queries(vectors: FloatArray, metric: Metric) -> FloatArray:
    """Transforms queries to match `to_search_keys`: for `l2`, it appends a column of ones."""
    return np.column_stack([vectors, np.ones(len(vectors), np.float32)]) if metric == "l2" else vectors
