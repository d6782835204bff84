"""Measures nodekin's index on trained embeddings: for each catalog size, and against FAISS HNSW."""

import time

import faiss
import numpy as np

from benchmarks import hnsw
from benchmarks.graphs import NEIGHBOR_COUNT, get_large_graph, get_medium_graph
from benchmarks.measurement import format_microseconds, measure_interleaved_medians, print_header, print_row
from nodekin_graph.adjacency import Links, build_request_adjacency
from nodekin_graph.device import CPU
from nodekin_server.index.search import AllowedNodes, Index
from nodekin_server.index.tuning import TuningQueries, build_index, compute_recall
from nodekin_server.store.generations import Generation
from nodekin_server.store.reader import load_state

QUERY_COUNT = 1000
CATALOG_SIZES = (1000, 4000, 5000, 14_000, 20_000, 50_000, 200_000, 1_000_000)
K_VALUES = (10, 100)


class _NodekinIndex:
    """A newly built nodekin index of `vectors`, with the CPU seconds of its build."""

    def __init__(self, vectors, tuning_queries, tuning_neighbors):
        self._vectors = vectors
        self._allowed = AllowedNodes.from_mask(np.ones(len(vectors), np.bool_))
        start = time.process_time()
        query_group = TuningQueries(tuning_queries, hnsw.to_adjacency(tuning_neighbors))
        self._index = build_index(vectors, 0, len(vectors), [query_group])
        self.build_seconds = time.process_time() - start

    def search_nodes(self, queries, exclusions):
        """Returns each query's top K nodes that are not in its list in the Adjacency `exclusions`."""
        return self._index.search_nodes(
            self._vectors, queries, hnsw.K, exclusions, self._allowed
        ).nodes.tolist()

    def set_parameters(self, confidence, probe_count):
        """Sets the search parameters that trade time for recall."""
        self._index.confidence = confidence
        self._index.probe_count = probe_count

    def tune_parameters(self, queries, neighbors, max_probe_count):
        """Returns the lowest confidence and probe count with which `queries` reach `hnsw.MIN_RECALL`."""
        ground_truth = hnsw.search_exact(self._vectors, queries, neighbors)

        def to_parameters(effort):
            return effort / 10, min(max_probe_count, max(2, effort // 5))

        def measure_recall(effort):
            self.set_parameters(*to_parameters(effort))
            return hnsw.compute_recall(self.search_nodes(queries, hnsw.to_adjacency(neighbors)), ground_truth)

        return to_parameters(hnsw.find_min_effort(measure_recall, 1))


def compare_indexes(options):
    """Prints the recall, query time and build time of both indexes, on the medium and the large graph."""
    for synthetic_graph in (get_medium_graph(options.work), get_large_graph(options.work)):
        _compare_on_graph(synthetic_graph)
    report_catalog_sizes(synthetic_graph)


def report_catalog_sizes(synthetic_graph):
    """Prints the chosen index, and its recall and query time, for the first nodes of a graph as a catalog."""
    state = _load_sage_state(synthetic_graph)
    tuning_queries, queries = (
        hnsw.embed_queries(state, synthetic_graph, QUERY_COUNT, seed)[0] for seed in (5, 6)
    )
    columns = [f"k = {k}: {name}" for k in K_VALUES for name in ("recall", "time", "exact search")]
    print_header("One query by catalog size, on one thread", "vectors", "index", *columns)
    for size in CATALOG_SIZES:
        if size <= synthetic_graph.node_count:
            vectors = state.embeddings[:size]
            index = build_index(
                vectors, 0, size, [TuningQueries(tuning_queries, _exclude_nothing(QUERY_COUNT))]
            )
            cells = [cell for k in K_VALUES for cell in _measure_against_exact(index, vectors, queries, k)]
            print_row(f"{size:,}", index.kind, *cells)


def _load_sage_state(synthetic_graph):
    return load_state(Generation.read_current(synthetic_graph.ensure_store("sage")), CPU)[0]


def _exclude_nothing(query_count):
    return build_request_adjacency(Links.concatenate([]), query_count)


def _measure_against_exact(index, vectors, queries, k):
    """Returns the formatted recall of `index`, and the mean CPU time of one query with it and without it."""
    allowed_nodes = AllowedNodes.from_mask(np.ones(len(vectors), np.bool_))
    results, times, exclusions = [], [], _exclude_nothing(1)
    for searched_index, timed_count in ((index, len(queries)), (Index(0, len(vectors)), 100)):
        results.append(
            searched_index.search_nodes(vectors, queries, k, _exclude_nothing(len(queries)), allowed_nodes)
        )
        start_time = time.thread_time()
        for query in queries[:timed_count, None]:
            searched_index.search_nodes(vectors, query, k, exclusions, allowed_nodes)
        times.append(format_microseconds((time.thread_time() - start_time) / timed_count))
    return f"{compute_recall(*results).mean():.3f}", *times


def _time_queries(index, hnsw_index, queries, exclusions, batch_size):
    """Returns the median seconds per query of nodekin's index and of HNSW."""
    batches = [
        (queries[start : start + batch_size], exclusions.select(np.arange(start, start + batch_size)))
        for start in range(0, QUERY_COUNT, batch_size)
    ]
    functions = [
        lambda batch: index.search_nodes(*batch),
        lambda batch: hnsw_index.search(batch[0], hnsw.K + NEIGHBOR_COUNT),
    ]
    return [seconds / batch_size for seconds in measure_interleaved_medians(functions, batches)]


def _compare_on_graph(synthetic_graph):
    state = _load_sage_state(synthetic_graph)
    vectors = state.embeddings[: synthetic_graph.node_count]
    served_index = state.indexes.by_type[0][0]
    hnsw_path, hnsw_build_seconds = hnsw.ensure_index(state, synthetic_graph, "sage")
    tuning_queries, _, tuning_neighbors = hnsw.embed_queries(state, synthetic_graph, QUERY_COUNT, seed=5)
    queries, _, neighbors = hnsw.embed_queries(state, synthetic_graph, QUERY_COUNT, seed=6)
    index = _NodekinIndex(vectors, tuning_queries, tuning_neighbors)
    hnsw_index = faiss.read_index(str(hnsw_path))
    ground_truth, exclusions = hnsw.search_exact(vectors, queries, neighbors), hnsw.to_adjacency(neighbors)
    tuned_parameters = index.tune_parameters(tuning_queries, tuning_neighbors, served_index.probe_count)
    columns = "index", "recall@10", "time per query", "in batches of 100", "CPU time to build"
    print_header(f"Searching {len(vectors):,} trained vectors on one thread", *columns)
    hnsw_recall = hnsw.compute_recall(hnsw.search_index(hnsw_index, queries, neighbors), ground_truth)
    for label, parameters in (
        (f"nodekin, tuned to recall {hnsw.MIN_RECALL}", tuned_parameters),
        ("nodekin, as served", (served_index.confidence, served_index.probe_count)),
    ):
        index.set_parameters(*parameters)
        time_pairs = [
            _time_queries(index, hnsw_index, queries, exclusions, batch_size) for batch_size in (1, 100)
        ]
        print_row(
            label,
            f"{hnsw.compute_recall(index.search_nodes(queries, exclusions), ground_truth):.3f}",
            *(
                f"{format_microseconds(seconds)}, {hnsw_seconds / seconds:.1f}x"
                for seconds, hnsw_seconds in time_pairs
            ),
            f"{index.build_seconds:.1f} s, {hnsw_build_seconds / index.build_seconds:.0f}x",
        )
    print_row(
        f"HNSW, efSearch {hnsw_index.hnsw.efSearch}",
        f"{hnsw_recall:.3f}",
        *(format_microseconds(hnsw_seconds) for _, hnsw_seconds in time_pairs),
        f"{hnsw_build_seconds:.0f} s",
    )
