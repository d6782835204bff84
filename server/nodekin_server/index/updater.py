"""Updates an index incrementally as embeddings change."""

import time
from contextlib import AbstractContextManager
from typing import Any

import faiss
import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, ensure_capacity, jit, jit_nogil
from nodekin_server.index.search import Index
from nodekin_server.index.tuning import MAX_EXACT_NODES, PINNED_OUTLIER_COUNT

# A vector is encoded again once it has moved by this fraction of its distance from the mean.
MAX_RELATIVE_DRIFT = 0.05
MIN_BATCH_SIZE = 64
MAX_BATCH_SIZE = 512  # writes wait while a batch is encoded
MAX_PENDING_NODES = 256  # every query scores the pending nodes, so any beyond this count are encoded
ACTIVE_SECONDS = 120.0  # an index is active for this long after a query
MAX_INACCURATE_FRACTION = 1 / 8  # of the checkpoint's nodes; if more stay pinned, a rebuild is due
REBUILD_FRACTION = 0.6  # of the checkpoint's nodes; adding or changing fewer never causes a rebuild


class IndexUpdater:
    """Tracks the nodes that are new or have drifted, which are pinned candidates until they are encoded."""

    def __init__(self, index: Index) -> None:
        self.last_query_time = -np.inf
        self._index = index
        self._tuned_confidence = index.confidence
        # In order: frequently missed nodes, outliers, nodes whose codes are inaccurate, and pending nodes.
        self._pinned_buffer = index.pinned_nodes.copy()
        self._pending_start = self._pending_stop = len(index.pinned_nodes)
        self._outlier_slice = slice(max(0, self._pending_start - PINNED_OUTLIER_COUNT), self._pending_start)
        self._max_node = index.stop - 1
        # By node: the distance that it has moved since it was encoded, or -inf while it is pinned.
        self._drift = empty_values = np.zeros(0, np.float32)
        if index.candidate_index:  # loads the kernel, so that the first write does not wait for it
            empty_nodes = self._pinned_buffer[:0]
            _accumulate_drift(
                empty_values, empty_values[None], empty_nodes, empty_values, empty_values, False, 0.0
            )

    @property
    def has_pending(self) -> bool:
        """Whether more than `MAX_PENDING_NODES` nodes are pending, so that `encode_batch` is required."""
        return self._index.candidate_index is not None and self._pending_count > MAX_PENDING_NODES

    @property
    def is_active(self) -> bool:
        """Whether a query has had to score pending nodes within the last `ACTIVE_SECONDS`."""
        return time.monotonic() - self.last_query_time < ACTIVE_SECONDS

    @property
    def needs_rebuild(self) -> bool:
        """Whether a newly trained and tuned index would substantially improve search cost or recall."""
        index = self._index
        node_count = index.stop - index.start
        if not index.candidate_index:
            pending_count = self._pending_count
            return pending_count > node_count // 2 and node_count + pending_count > MAX_EXACT_NODES
        if index.candidate_index.entry_count > (1 + REBUILD_FRACTION) * node_count:
            return True
        if self._pending_start - self._outlier_slice.stop > MAX_INACCURATE_FRACTION * node_count:
            return True
        if index.approximate_index and index.approximate_index.added_count > REBUILD_FRACTION * node_count:
            is_unbalanced = index.inverted is not None and index.inverted.is_unbalanced
            return is_unbalanced or index.confidence > self._tuned_confidence
        return bool(index.flat and index.flat.has_failed)

    @property
    def _pending_count(self) -> int:
        return self._pending_stop - self._pending_start

    def record_query(self) -> None:
        """Sets `last_query_time`, unless no node is pending, as during a server's warm-up."""
        if self._pending_stop > self._pending_start:
            self.last_query_time = time.monotonic()

    def record_changes(self, embeddings: FloatArray, nodes: IndexArray, distances: FloatArray) -> None:
        """Records that the distinct `nodes` moved by `distances`, which is infinite for a new node.

        No search may be running.
        """
        index = self._index
        if not len(nodes):
            return
        if index.candidate_index:
            self._drift = ensure_capacity(self._drift, len(embeddings))
            max_drift = 0.0 if index.flat and index.flat.is_current else MAX_RELATIVE_DRIFT
            mean, is_cosine = index.candidate_index.mean, index.metric == "cosine"
            self._add_pending_nodes(
                _accumulate_drift(self._drift, embeddings, nodes, distances, mean, is_cosine, max_drift)
            )
        else:  # an exact search scans the checkpoint's nodes in the embedding table, so only new ones count
            self._add_pending_nodes(nodes[nodes > self._max_node])
            self._max_node = max(self._max_node, int(nodes.max()))

    def encode_batch(self, embeddings: FloatArray, exclusive_lock: AbstractContextManager[None]) -> None:
        """Adds the most recent pending nodes to the index. `embeddings` must not change during the call.

        Searches can continue until the last step, which holds `exclusive_lock`.
        """
        candidate_index: Any = self._index.candidate_index
        faiss.omp_set_num_threads(1)
        batch_size = min(self._pending_count - MAX_PENDING_NODES + MIN_BATCH_SIZE, MAX_BATCH_SIZE)
        batch_start = self._pending_stop - batch_size
        nodes = self._pinned_buffer[batch_start : self._pending_stop].copy()
        encoded_vectors = candidate_index.encode(embeddings[nodes])
        outliers = self._pinned_buffer[self._outlier_slice]
        possible_outliers = np.union1d(outliers, nodes)
        norms = _compute_centered_norms(
            embeddings, possible_outliers, candidate_index.mean, self._index.metric == "cosine"
        )
        new_outliers = possible_outliers[np.argsort(norms)[len(norms) - len(outliers) :]]
        with exclusive_lock:
            candidate_index.add(encoded_vectors, nodes)
            self._drift[nodes] = 0
            outliers[:] = new_outliers
            self._set_pending_stop(batch_start)
            if self._index.quantized and not encoded_vectors.is_accurate.all():
                self._pin_nodes(nodes[~encoded_vectors.is_accurate])

    def _pin_nodes(self, nodes: IndexArray) -> None:
        """Makes `nodes`, which are not pending, candidates of every query until the next checkpoint."""
        pending_nodes = self._pinned_buffer[self._pending_start : self._pending_stop].copy()
        self._pending_stop = self._pending_start
        self._add_pending_nodes(np.concatenate([nodes, pending_nodes]))
        self._pending_start += len(nodes)
        self._drift[nodes] = -np.inf

    def _add_pending_nodes(self, nodes: IndexArray) -> None:
        if len(nodes):
            pending_stop = self._pending_stop + len(nodes)
            self._pinned_buffer = ensure_capacity(self._pinned_buffer, pending_stop)
            self._pinned_buffer[self._pending_stop : pending_stop] = nodes
            self._set_pending_stop(pending_stop)

    def _set_pending_stop(self, pending_stop: int) -> None:
        self._pending_stop = pending_stop
        self._index.pinned_nodes = self._pinned_buffer[:pending_stop]


@jit_nogil
def _compute_centered_norm(
    embeddings: FloatArray, node: int, mean: FloatArray, is_cosine: bool
) -> np.float32:
    """Returns a node's distance from `mean`. For the cosine, `mean` is scaled by the node's norm."""
    scale, sum_of_squares = np.float32(1), np.float32(0)
    if is_cosine:
        for column in range(len(mean)):
            sum_of_squares += embeddings[node, column] * embeddings[node, column]
        scale, sum_of_squares = np.sqrt(sum_of_squares), np.float32(0)
    for column in range(len(mean)):
        difference = embeddings[node, column] - scale * mean[column]
        sum_of_squares += difference * difference
    return np.float32(np.sqrt(sum_of_squares))


@jit
def _compute_centered_norms(
    embeddings: FloatArray, nodes: IndexArray, mean: FloatArray, is_cosine: bool
) -> FloatArray:
    norms = np.empty(len(nodes), np.float32)
    for position, node in enumerate(nodes):
        norms[position] = _compute_centered_norm(embeddings, node, mean, is_cosine)
    return norms


@jit
def _accumulate_drift(
    drift: FloatArray,
    embeddings: FloatArray,
    nodes: IndexArray,
    distances: FloatArray,
    mean: FloatArray,
    is_cosine: bool,
    max_relative_drift: float,
) -> IndexArray:
    """Adds `distances` to `drift[nodes]`. Returns the nodes that become pending, whose drift is now -inf."""
    drifted_nodes, drifted_count = np.empty(len(nodes), np.int64), 0
    for position, node in enumerate(nodes):
        if distances[position] and drift[node] >= 0:
            drift[node] += distances[position]
            if drift[node] > max_relative_drift * _compute_centered_norm(embeddings, node, mean, is_cosine):
                drift[node] = -np.inf
                drifted_nodes[drifted_count] = node
                drifted_count += 1
    return drifted_nodes[:drifted_count]
