"""Compares `export --top-k` with the batch `recommend` of `implicit`, on the same embeddings."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.graphs import get_medium_graph
from benchmarks.measurement import format_microseconds, print_header, print_row
from nodekin_api import export_recommendations
from nodekin_graph.threads import THREADS_VARIABLE
from nodekin_server.store.maintenance import load_snapshot

K = 20
SAMPLE_SIZE = 4000  # queries for `implicit`, whose cost is the same for each
THREAD_COUNT = 1


def recommend_with_implicit(state, nodes):
    """Returns the exact top K of `nodes`, without themselves and their neighbors, and the CPU seconds."""
    from implicit.cpu.als import AlternatingLeastSquares

    node_count = state.graph.ids.count
    links = state.graph.get_links(nodes)
    rows = np.concatenate([links.destinations, np.arange(len(nodes))])
    columns = np.concatenate([links.neighbors, nodes])
    exclusion_matrix = csr_matrix((np.ones(len(rows), np.float32), (rows, columns)), (len(nodes), node_count))
    model = AlternatingLeastSquares(factors=state.embeddings.shape[1], num_threads=THREAD_COUNT)
    model.user_factors = model.item_factors = np.array(state.embeddings[:node_count])
    start_time = time.process_time()
    hits, _ = model.recommend(nodes, exclusion_matrix, N=K)
    return hits, time.process_time() - start_time


def measure_recall(path, ids, nodes, exact_hits):
    """Returns the fraction of `exact_hits` that the export in `path` has for the queries `nodes`."""
    query_ids = ids.get_ids(nodes)
    table = pq.read_table(path, filters=[("query_id", "in", query_ids)])
    exported_pairs = set(zip(table["query_id"].to_pylist(), table["id"].to_pylist()))
    exact_pairs = zip(np.repeat(query_ids, K).tolist(), ids.get_ids(exact_hits.ravel().astype(np.int64)))
    return np.mean([pair in exported_pairs for pair in exact_pairs])


def compare_top_k_export(options):
    """Prints the CPU time for each query, and the export's recall against the exact hits of `implicit`."""
    store_directory = get_medium_graph(options.work).ensure_store("sage")
    state = load_snapshot(store_directory)
    nodes = np.random.default_rng(0).choice(state.graph.ids.count, SAMPLE_SIZE, replace=False)
    os.environ[THREADS_VARIABLE], previous_count = str(THREAD_COUNT), os.environ.get(THREADS_VARIABLE, "")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(THREAD_COUNT):
        path = Path(directory, "hits.parquet")
        start_time = time.process_time()
        result = export_recommendations(store_directory, output=path, k=K, rerank=False, device="cpu")
        export_seconds = (time.process_time() - start_time) / result.query_count
        exact_hits, implicit_seconds = recommend_with_implicit(state, nodes)
        recall = measure_recall(path, state.graph.ids, nodes, exact_hits)
    os.environ[THREADS_VARIABLE] = previous_count
    implicit_seconds /= SAMPLE_SIZE
    title = f"Top {K} of {result.query_count:,} nodes of width {state.embeddings.shape[1]}, on one thread"
    print_header(title, "method", "queries timed", "CPU per query", "speedup", f"recall@{K}")
    print_row("`implicit`", f"{SAMPLE_SIZE:,}", format_microseconds(implicit_seconds), "1.0x", "1")
    speedup = f"{implicit_seconds / export_seconds:.1f}x"
    print_row(
        "`export --top-k`",
        f"{result.query_count:,}",
        format_microseconds(export_seconds),
        speedup,
        f"{recall:.4f}",
    )
