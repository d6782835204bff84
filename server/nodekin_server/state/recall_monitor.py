"""Measures the recall of the approximate indexes as they change, and raises `confidence` if it drops."""

import logging
import threading
import time
from collections.abc import Callable

import faiss
import numpy as np

from nodekin_graph.adjacency import Links, build_request_adjacency, get_links
from nodekin_graph.arrays import FloatArray, IndexArray, split_range
from nodekin_server.index.exact import find_nearest
from nodekin_server.index.index_set import get_query_types
from nodekin_server.index.search import TUNED_K, Index
from nodekin_server.index.tuning import CONFIDENCES, compute_recall
from nodekin_server.state.state import StoreState

POLL_SECONDS = 0.25
MAX_CPU_FRACTION = 0.03  # of one core
MIN_RECALL = 0.985
GROUP_SIZE = 128  # queries
LOCKED_BATCH_SIZE = 8  # queries searched while writers wait
MAX_PINNED_NODES = 4096  # an index with more awaits encoding, and searching it would delay writers

logger = logging.getLogger("nodekin")


class RecallMonitor:
    """A thread that measures an index again whenever vectors have been added to it."""

    def __init__(self, get_state: Callable[[], StoreState]) -> None:
        self._get_state = get_state
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._monitor_indexes, name="nodekin-recall", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stops the thread after its current measurement."""
        self._stopping.set()
        self._thread.join()

    def _monitor_indexes(self) -> None:
        faiss.omp_set_num_threads(1)
        delay_seconds = 0.0
        while not self._stopping.wait(max(delay_seconds, POLL_SECONDS)):
            start_time = time.thread_time()
            try:
                measure_changed_indexes(self._get_state())
            except Exception:
                logger.exception(
                    "the recall monitor failed; until a restart, info() reports the last `recall`"
                )
                return
            delay_seconds = (time.thread_time() - start_time) / MAX_CPU_FRACTION


def measure_changed_indexes(state: StoreState) -> None:
    """Sets each changed index's `recall` to that of its worst group of queries."""
    for type_index, indexes in enumerate(state.indexes.by_type):
        for index in indexes:
            approximate_index, is_within_pin_limit = (
                index.approximate_index,
                len(index.pinned_nodes) <= MAX_PINNED_NODES,
            )
            if (
                approximate_index
                and is_within_pin_limit
                and approximate_index.added_count > index.measured_added_count
            ):
                index.measured_added_count = approximate_index.added_count
                _measure_index(state, type_index, index)


def _measure_index(state: StoreState, type_index: int, index: Index) -> None:
    """Sets `index.recall`, and raises `index.confidence` until the recall reaches `MIN_RECALL`."""
    with state.lock:
        nodes = state.graph.get_nodes_of_type(type_index)
        node_groups = _sample_query_groups(state, type_index, index)
        query_groups = [state.embeddings[group] for group in node_groups]
    if not query_groups:
        return
    # This scan holds no lock. It only generates candidates, which are rescored with the index's hits.
    nearest_nodes = find_nearest(state.embeddings, nodes, np.concatenate(query_groups), TUNED_K, index.metric)
    candidate_groups = np.split(
        nearest_nodes, np.cumsum([len(group) for group in node_groups[:-1]], dtype=np.int64)
    )
    while True:
        index.recall = min(
            _measure_recall(state, type_index, index, queries, candidates)
            for queries, candidates in zip(query_groups, candidate_groups)
        )
        if index.recall >= MIN_RECALL or index.confidence >= CONFIDENCES[-1]:
            return
        index.confidence = next(value for value in CONFIDENCES if value > index.confidence)


def _sample_query_groups(state: StoreState, type_index: int, index: Index) -> list[IndexArray]:
    """Samples all query nodes, those created since the checkpoint, and the neighbors of new indexed nodes."""
    graph = state.graph
    rng = np.random.default_rng(state.position)
    first_new_node = state.checkpoint_metadata.bounds[-1]

    def sample_nodes(nodes: IndexArray) -> IndexArray:
        return rng.choice(nodes, min(len(nodes), GROUP_SIZE), replace=False)

    query_types = get_query_types(graph.schema, state.model.manifest.metric, type_index)[index.metric]
    query_nodes = np.concatenate([graph.get_nodes_of_type(query_type) for query_type in query_types])
    indexed_nodes = graph.get_nodes_of_type(type_index)
    neighbors = get_links(
        graph.neighbors.adjacency, sample_nodes(indexed_nodes[indexed_nodes >= first_new_node])
    ).neighbors
    node_groups = (
        query_nodes,
        query_nodes[query_nodes >= first_new_node],
        neighbors[np.isin(graph.ids.types[neighbors], query_types)],
    )
    return [sample_nodes(group) for group in node_groups if len(group)]


def _measure_recall(
    state: StoreState, type_index: int, index: Index, queries: FloatArray, candidates: IndexArray
) -> float:
    """Returns the mean recall of the index, against an exact ranking of its hits and `candidates`."""
    recalls = []
    for start, stop in split_range(0, len(queries), LOCKED_BATCH_SIZE):
        query_batch = queries[start:stop]
        excluded_nodes = build_request_adjacency(Links.concatenate([]), stop - start)
        with state.lock:
            allowed_nodes = state.filters.get_allowed_nodes(type_index, ())
            hits = index.search_nodes(state.embeddings, query_batch, TUNED_K, excluded_nodes, allowed_nodes)
            nodes = np.union1d(candidates[start:stop], hits.nodes)
            expected_hits = index.rank_nodes(
                state.embeddings, query_batch, hits.nodes.shape[1], excluded_nodes, allowed_nodes.mask, nodes
            )
        recalls.append(compute_recall(hits, expected_hits))
    return float(np.concatenate(recalls).mean())
