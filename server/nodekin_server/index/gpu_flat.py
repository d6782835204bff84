"""An exact search on a GPU, which generates candidates instead of the inverted file."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import faiss
import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, ensure_capacity, split_range
from nodekin_graph.backends.accelerator import DeviceVectors
from nodekin_graph.errors import ExhaustedError, StateError
from nodekin_graph.similarity import Metric, to_search_keys, to_search_queries

SCRATCH_BYTES = 256 << 20  # FAISS's default is 1.5 GiB

logger = logging.getLogger("nodekin")


@cache
def _get_gpu_executor() -> tuple[ThreadPoolExecutor, Any]:
    """Returns the single-thread executor for all FAISS GPU calls, and the GPU resources that it owns.

    FAISS's GPU objects are not thread-safe, even for searching.
    """
    if not hasattr(faiss, "StandardGpuResources"):
        raise StateError("this build of FAISS has no GPU support; uninstall faiss-cpu and install faiss-gpu")
    if not faiss.get_num_gpus():
        raise StateError("FAISS finds no usable GPU: faiss.get_num_gpus() returned 0")
    executor = ThreadPoolExecutor(1, "nodekin-faiss")
    resources = executor.submit(faiss.StandardGpuResources).result()
    executor.submit(resources.setTempMemory, SCRATCH_BYTES).result()
    return executor, resources


class FaissVectors(DeviceVectors):
    """Vectors in a FAISS flat GPU index, which cannot remove or overwrite them and ignores selectors."""

    max_hits = 2048
    can_overwrite = False

    def __init__(self, width: int) -> None:
        self._executor, resources = _get_gpu_executor()
        # The index is held in a list, so that `__del__` can free it on the executor's thread.
        self._index = [self._executor.submit(faiss.GpuIndexFlatIP, resources, width).result()]

    def write_vectors(self, positions: IndexArray, vectors: FloatArray) -> None:
        self._executor.submit(self._index[0].add, vectors).result()

    def search_top_k(self, queries: FloatArray, k: int) -> IndexArray:
        positions: IndexArray = self._executor.submit(self._index[0].search, queries, k).result()[1]
        return positions

    def __del__(self) -> None:
        with suppress(RuntimeError, AttributeError):  # at interpreter exit, or if `__init__` failed
            self._executor.submit(self._index.clear)


class FlatIndex:
    """Generates candidates from a copy of a type's embeddings on a device.

    If the device cannot overwrite vectors, a node's outdated ones remain and can appear among the candidates.
    """

    def __init__(
        self, vectors: DeviceVectors, embeddings: FloatArray, start: int, stop: int, metric: Metric
    ) -> None:
        self._vectors = vectors
        self._metric = metric
        self.entry_count = 0
        self.is_current = vectors.can_overwrite  # if so, even the smallest change is sent to the device
        self.has_failed = False
        self._node_by_position = np.empty(0, np.int64)
        self._position_by_node = np.empty(0, np.int64)  # offset by 1, so that 0 means absent
        sample = embeddings[start : stop : 1 + (stop - start) // 10_000]
        self.mean = (to_search_keys(sample, metric) if metric == "cosine" else sample).mean(axis=0)
        for chunk_start, chunk_stop in split_range(start, stop, 1 << 17):
            self._put_keys(
                self.encode(embeddings[chunk_start:chunk_stop]), np.arange(chunk_start, chunk_stop)
            )
        self._run_self_test(embeddings[start:stop], start)

    def encode(self, vectors: FloatArray) -> FloatArray:
        """Returns keys whose inner product with a prepared query ranks `vectors` by the metric."""
        return to_search_keys(vectors - self.mean if self._metric == "l2" else vectors, self._metric)

    def add(self, keys: FloatArray, nodes: IndexArray) -> None:
        """Adds the result of `encode` for `nodes`.

        A logged write must not fail, so after a device error the CPU searches until the next checkpoint.
        """
        try:
            if not self.has_failed:
                self._put_keys(keys, nodes)
        except (RuntimeError, MemoryError) as error:
            self.has_failed = True
            logger.warning(
                "adding %d vectors to the GPU index failed; the CPU searches until the next checkpoint",
                len(nodes),
                exc_info=error,
            )

    def find_candidates(self, queries: FloatArray, candidate_count: int) -> IndexArray | None:
        """Returns [queries, candidate_count] nodes, or None after a device failure or above its limit."""
        if self.has_failed or candidate_count > min(self._vectors.max_hits, self.entry_count):
            return None
        try:
            positions = self._vectors.search_top_k(self._prepare_queries(queries), candidate_count)
        except (RuntimeError, MemoryError) as error:
            # FAISS raises a plain RuntimeError for every failure, so only its text identifies this one.
            if "memory" not in str(error).lower() and "alloc" not in str(error).lower():
                raise
            raise ExhaustedError(
                f"the GPU has too little free memory to search {len(queries)} queries for {candidate_count} "
                "candidates each; retry, or reduce k or the number of queries"
            ) from None
        return np.where(positions >= 0, self._node_by_position[positions], -1)

    def _prepare_queries(self, queries: FloatArray) -> FloatArray:
        return np.ascontiguousarray(
            to_search_queries(queries - self.mean if self._metric == "l2" else queries, self._metric)
        )

    def _put_keys(self, keys: FloatArray, nodes: IndexArray) -> None:
        self._position_by_node = ensure_capacity(self._position_by_node, int(nodes.max()) + 1)
        positions = (
            self._position_by_node[nodes] - 1 if self._vectors.can_overwrite else np.full(len(nodes), -1)
        )
        is_appended = positions < 0
        entry_count = self.entry_count + int(np.count_nonzero(is_appended))
        positions[is_appended] = np.arange(self.entry_count, entry_count)
        self._vectors.write_vectors(positions, np.ascontiguousarray(keys))
        self._node_by_position = ensure_capacity(self._node_by_position, entry_count)
        self._node_by_position[positions] = nodes
        self._position_by_node[nodes] = positions + 1
        self.entry_count = entry_count

    def _run_self_test(self, vectors: FloatArray, first_node: int) -> None:
        """Raises StateError unless the device's best candidates score as high as a CPU scan of a sample."""
        queries = vectors[:: 1 + len(vectors) // 8]
        candidates = self.find_candidates(queries, min(4, len(vectors)))
        assert candidates is not None
        sample = self.encode(vectors[:: 1 + len(vectors) // 20_000])
        for query, nodes in zip(self._prepare_queries(queries), candidates):
            cpu_score = (sample @ query).max()
            gpu_score = (self.encode(vectors[nodes - first_node]) @ query).max()
            if not gpu_score >= cpu_score - 1e-3 * abs(cpu_score) - 1e-6:  # also fails for NaN
                raise StateError(
                    f"the GPU index failed its self-test: its best hit scores {gpu_score:g}, "
                    f"but the CPU found {cpu_score:g}"
                )
