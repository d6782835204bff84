"""Builds a FAISS HNSW index that is tuned for dot products, and measures recall against an exact search."""

import json
import time

import faiss
import numpy as np

from benchmarks.graphs import NEIGHBOR_COUNT
from benchmarks.latency import encode_features
from nodekin_graph.adjacency import Links, build_request_adjacency

K = 10
MIN_RECALL = 0.98  # both indexes are tuned to this recall, so that their times are comparable
MAX_EFFORT = 1024  # HNSW may never reach MIN_RECALL, because most short vectors get no incoming link


def embed_queries(state, synthetic_graph, query_count, seed):
    """Returns the embeddings, the features and the neighbors of `query_count` unseen nodes."""
    features, neighbors = synthetic_graph.sample_unseen_arrays(query_count, seed)
    x = encode_features(state.embedder, features)
    embeddings = state.embedder.embed_unseen(x, to_adjacency(neighbors), state.rows[:-1], state.view)
    return embeddings, features, neighbors


def to_adjacency(neighbors):
    """Converts a [query count, NEIGHBOR_COUNT] matrix of node indexes to an Adjacency."""
    destinations = np.arange(len(neighbors)).repeat(NEIGHBOR_COUNT)
    return build_request_adjacency(Links.create_unweighted(destinations, neighbors.ravel()), len(neighbors))


def _exclude_neighbors(candidates, neighbors):
    """Returns the first K candidates of each query that are not its neighbors."""
    return [
        [node for node in query_candidates if node not in excluded_nodes][:K]
        for query_candidates, excluded_nodes in zip(candidates.tolist(), map(set, neighbors.tolist()))
    ]


def search_index(index, queries, neighbors):
    """Returns each query's top K nodes in a FAISS index, excluding its neighbors."""
    return _exclude_neighbors(index.search(queries, K + NEIGHBOR_COUNT)[1], neighbors)


def search_exact(vectors, queries, neighbors):
    """Returns each query's exact top K nodes by dot product, excluding its neighbors."""
    candidates = faiss.knn(queries, vectors, K + NEIGHBOR_COUNT, faiss.METRIC_INNER_PRODUCT)[1]
    return _exclude_neighbors(candidates, neighbors)


def compute_recall(hit_lists, ground_truth):
    """Returns the mean recall@K of `hit_lists`."""
    return (
        float(
            np.mean(
                [len(set(hits) & set(expected_hits)) for hits, expected_hits in zip(hit_lists, ground_truth)]
            )
        )
        / K
    )


def find_min_effort(measure_recall, effort):
    """Raises `effort` in steps of 10% until `measure_recall(effort)` is MIN_RECALL, or up to MAX_EFFORT.

    The last call of `measure_recall` is with the effort that is returned.
    """
    while measure_recall(effort) < MIN_RECALL and effort < MAX_EFFORT:
        effort = min(max(effort + 1, int(effort * 1.1)), MAX_EFFORT)
    return effort


def ensure_index(state, synthetic_graph, model_name):
    """Returns the path of the cached index, whose efSearch is tuned, and the CPU seconds of its build.

    The vectors are centered. Without that, with FAISS's default efConstruction, or with the usual reduction
    of dot products to distances, HNSW needs several times the efSearch for MIN_RECALL, or never reaches it.
    """
    index_path = synthetic_graph.directory / f"{model_name}-hnsw.faiss"
    build_time_path = index_path.with_suffix(".json")
    if not build_time_path.exists():
        faiss.omp_set_num_threads(1)  # more threads would only add spin-waiting to the CPU time
        vectors = state.embeddings[: synthetic_graph.node_count]
        start = time.process_time()
        index = faiss.IndexHNSWFlat(vectors.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
        index.hnsw.efConstruction = 200
        index.add(vectors - vectors.mean(axis=0))
        build_seconds = time.process_time() - start
        queries, _, neighbors = embed_queries(state, synthetic_graph, 500, seed=5)
        ground_truth = search_exact(vectors, queries, neighbors)

        def measure_recall(effort):
            index.hnsw.efSearch = effort
            return compute_recall(search_index(index, queries, neighbors), ground_truth)

        index.hnsw.efSearch = find_min_effort(measure_recall, 16)
        faiss.write_index(index, str(index_path))
        build_time_path.write_text(json.dumps(build_seconds))
    return index_path, json.loads(build_time_path.read_text())
