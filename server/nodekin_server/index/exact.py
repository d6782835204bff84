"""Exact search of a batch of queries over any set of nodes, in bounded memory."""

import faiss
import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, split_range
from nodekin_graph.similarity import Metric, normalize_rows
from nodekin_server.index.ivf import get_faiss_metric

CHUNK_SIZE = 4096  # vectors; a copy of this many fits in the CPU cache


def find_nearest(
    embeddings: FloatArray, nodes: IndexArray, queries: FloatArray, candidate_count: int, metric: Metric
) -> IndexArray:
    """Returns [queries, candidate_count]: the top `nodes` for each query, best first, padded with -1."""
    heap = faiss.ResultHeap(len(queries), candidate_count, keep_max=metric != "l2")
    for start, stop in split_range(0, len(nodes), CHUNK_SIZE):
        vectors = embeddings[nodes[start:stop]]
        vectors = normalize_rows(vectors) if metric == "cosine" else vectors
        scores, rows = faiss.knn(
            queries, vectors, min(candidate_count, len(vectors)), get_faiss_metric(metric == "l2")
        )
        heap.add_result(scores, nodes[start + rows])
    heap.finalize()
    return np.asarray(heap.I)
