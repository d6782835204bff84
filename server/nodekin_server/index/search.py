"""Top-k search over the nodes of one type, with adaptive effort for each query."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import faiss
import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray, split_range
from nodekin_graph.backends.accelerator import Runtime
from nodekin_graph.errors import UserError
from nodekin_graph.similarity import METRICS, Metric, to_search_keys
from nodekin_server.index.exact import find_nearest
from nodekin_server.index.gpu_flat import FaissVectors, FlatIndex
from nodekin_server.index.ivf import InvertedFile, get_faiss_metric
from nodekin_server.index.list_bounds import (
    DEFAULT_CONFIDENCE,
    MAX_SCORES,
    count_required_lists,
    select_best_lists,
)
from nodekin_server.index.pq import QuantizedVectors
from nodekin_server.index.rescore import TOO_FEW_CANDIDATES, Hits, rescore_candidates

TUNED_K = 10  # the k for which an index is tuned
MAX_BATCH_SIZE = 1024  # queries, since each has a bound for every list
MAX_CPU_NODES = 4096  # a CPU scans this many within the fixed latency of a GPU call
PQ_EXTRA_COUNT = 64  # candidates, which cost far less than the retries that they prevent for a small k
# Costs, in units of one code scanned in the inverted file.
PQ_CODE_COST = 0.08  # a product-quantized code
BOUND_COST = 0.5  # the score bound of a list
PASS_COST = 1500  # the Python calls of one pass
VECTOR_COST = 1.5  # a vector scanned sequentially by FAISS
CANDIDATE_COST = 6  # a vector fetched and scored

logger = logging.getLogger("nodekin")


class AllowedNodes(NamedTuple):
    """The nodes of a type that may be returned."""

    mask: BoolArray  # by node index; undefined for the nodes of other types
    size: int
    nodes: Callable[[], IndexArray]  # returns their indexes, which can take a pass over the mask

    @classmethod
    def from_mask(cls, mask: BoolArray) -> AllowedNodes:
        """Returns the nodes in `mask`. Their indexes are cached if they take less memory than the mask."""
        node_count = int(np.count_nonzero(mask))
        get_nodes = partial(np.flatnonzero, mask)
        return cls(mask, node_count, cache(get_nodes) if 8 * node_count < len(mask) else get_nodes)


def _get_margin(k: int) -> int:
    """Returns how many candidates to add to k, since quantization and rounding can swap adjacent ranks."""
    return k // 4 + 10


class _Effort(NamedTuple):
    depth: float  # the number of candidates to generate
    extra_count: int  # further candidates, which compensate for excluded nodes
    probe_count: int  # the number of lists to scan, or 0 without an inverted file

    def increase_effort(self, retry_reason: int, required_probe_count: int) -> _Effort:
        """Returns a retry's effort, for a nonzero `retry_reason` or because more lists are required."""
        depth, extra_count, probe_count = self
        if retry_reason:
            depth = 4 * depth + extra_count
        if retry_reason == TOO_FEW_CANDIDATES:
            probe_count = _scale_probe_count(probe_count, depth / self.depth)
        elif required_probe_count > probe_count:
            probe_count = _increase_probe_count(probe_count, required_probe_count)
        return _Effort(depth, extra_count, probe_count)


@dataclass
class Index:
    """The index of one node type for one metric. Without `inverted` or `quantized`, it is exact.

    FAISS never filters a vector: deleted and filtered nodes are dropped during rescoring.
    """

    start: int  # the type's nodes in the checkpoint are range(start, stop)
    stop: int
    metric: Metric = "dot"
    inverted: InvertedFile | None = None
    probe_count: int = 0  # lists to scan in the first pass, for TUNED_K hits
    recall: float = 1.0  # at the last measurement
    pinned_nodes: IndexArray = field(default_factory=lambda: np.empty(0, np.int64))  # scored for every query
    flat: FlatIndex | None = None  # on a GPU
    gpu_error: str = ""  # why `flat` could not be created
    # With `inverted`, that of the lists' bounds, in standard deviations. With `quantized`, a factor by which
    # the candidate count is multiplied. In both cases, a higher value gives a higher recall.
    confidence: float = DEFAULT_CONFIDENCE
    quantized: QuantizedVectors | None = None
    measured_added_count: int = 0  # the `added_count` of `approximate_index` when `recall` was measured
    record_cost: Callable[[float], None] | None = None  # is called before each scan, and may raise

    @property
    def approximate_index(self) -> InvertedFile | QuantizedVectors | None:
        """The structure that generates approximate candidates on the CPU, if any."""
        return self.inverted or self.quantized

    @property
    def candidate_index(self) -> FlatIndex | InvertedFile | QuantizedVectors | None:
        """The structure that generates candidates, or None if the embeddings are scanned directly."""
        return self.flat or self.approximate_index

    @property
    def kind(self) -> str:
        """The name that `info()` reports: "gpu", "ivf", "pq" or "exact"."""
        if self.flat and not self.flat.has_failed:
            return "gpu"
        return "ivf" if self.inverted else "pq" if self.quantized else "exact"

    def move_to(self, runtime: Runtime, embeddings: FloatArray) -> None:
        """Moves the search to the GPU, unless the CPU is faster. A failure only sets `gpu_error`."""
        if self.stop - self.start <= MAX_CPU_NODES:
            return
        width = to_search_keys(embeddings[:1], self.metric).shape[1]
        try:
            vectors = runtime.create_vector_index(width) or FaissVectors(width)
            self.flat = FlatIndex(vectors, embeddings, self.start, self.stop, self.metric)
        except (UserError, RuntimeError, MemoryError) as error:
            first_line = str(error).strip().partition("\n")[0]
            self.gpu_error = f"the search runs on the CPU: {first_line[:300]}"
            logger.warning(self.gpu_error)
            return
        self.inverted = self.quantized = None
        self.recall = 1.0
        self.pinned_nodes = self.pinned_nodes[:0]

    def search_nodes(
        self,
        embeddings: FloatArray,
        queries: FloatArray,
        k: int,
        excluded_nodes: Adjacency,
        allowed_nodes: AllowedNodes,
    ) -> Hits:
        """Returns the top k `allowed_nodes` for each query i, without those in list i of `excluded_nodes`.

        A query has fewer than k hits only if fewer nodes are eligible.
        """
        if len(queries) > MAX_BATCH_SIZE:
            batches = (np.arange(*row_range) for row_range in split_range(0, len(queries), MAX_BATCH_SIZE))
            hits = [
                self.search_nodes(embeddings, queries[rows], k, excluded_nodes.select(rows), allowed_nodes)
                for rows in batches
            ]
            return Hits(*map(np.concatenate, zip(*hits)))
        faiss.omp_set_num_threads(1)  # a per-thread setting; concurrent callers provide the parallelism
        k = max(1, min(k, allowed_nodes.size))
        entry_count = self.candidate_index.entry_count if self.candidate_index else self.stop - self.start
        # Filtered, deleted and outdated entries also occupy positions among the candidates.
        depth = (k + _get_margin(k)) * (1 + 1.6 * max(0, entry_count / max(allowed_nodes.size, 1) - 1))
        # If more top nodes than this are excluded, the hits rank so low that a retry must probe more lists.
        extra_candidate_count = min(max(excluded_nodes.lengths.tolist(), default=0), 3 * k + 2)
        probe_count = _scale_probe_count(self.probe_count, depth / (TUNED_K + _get_margin(TUNED_K)))
        if self.quantized:
            depth, extra_candidate_count = self.confidence * (depth + extra_candidate_count), PQ_EXTRA_COUNT
        effort = _Effort(depth, extra_candidate_count, probe_count if self.inverted else 0)
        return self._search_adaptively(embeddings, queries, k, excluded_nodes, allowed_nodes, effort)

    def rank_nodes(
        self,
        embeddings: FloatArray,
        queries: FloatArray,
        k: int,
        excluded_nodes: Adjacency,
        mask: BoolArray,
        nodes: IndexArray,
    ) -> Hits:
        """Scores all `nodes` that are in `mask` and not `excluded_nodes`, and returns each query's top k."""
        no_candidates = np.empty((len(queries), 0), np.int64)
        metric_index = METRICS.index(self.metric)
        hit_counts, top_nodes, scores, _ = rescore_candidates(
            embeddings, mask, queries, no_candidates, nodes, *excluded_nodes[:3], k, metric_index, 0, False
        )
        return Hits(hit_counts, top_nodes, scores)

    def _search_adaptively(
        self,
        embeddings: FloatArray,
        queries: FloatArray,
        k: int,
        excluded_nodes: Adjacency,
        allowed_nodes: AllowedNodes,
        effort: _Effort,
    ) -> Hits:
        """Searches with `effort`, and retries the queries that need more candidates or more probes."""
        candidates, bounds = self._find_candidates(embeddings, queries, allowed_nodes, effort)
        if self.record_cost:
            scored_count = allowed_nodes.size if candidates is None else candidates.shape[1]
            self.record_cost((PASS_COST + CANDIDATE_COST * scored_count) * len(queries))
        if candidates is None:
            return self.rank_nodes(
                embeddings, queries, k, excluded_nodes, allowed_nodes.mask, allowed_nodes.nodes()
            )
        metric_index, margin = METRICS.index(self.metric), _get_margin(k)
        hit_counts, nodes, scores, retry_reasons = rescore_candidates(
            embeddings,
            allowed_nodes.mask,
            queries,
            candidates,
            self.pinned_nodes,
            *excluded_nodes[:3],
            k,
            metric_index,
            margin,
            self.quantized is not None,
        )
        required_probe_counts = [0] * len(queries)
        if bounds is not None:
            required_probe_counts = count_required_lists(bounds, scores, MAX_SCORES[self.metric]).tolist()
        retry_rows_by_effort: dict[_Effort, list[int]] = {}
        for row, (retry_reason, required_count) in enumerate(
            zip(retry_reasons.tolist(), required_probe_counts)
        ):
            if retry_reason or required_count > effort.probe_count:
                retry_rows_by_effort.setdefault(
                    effort.increase_effort(retry_reason, required_count), []
                ).append(row)
        for next_effort, row_list in retry_rows_by_effort.items():
            rows = np.array(row_list)
            hit_counts[rows], nodes[rows], scores[rows] = self._search_adaptively(
                embeddings, queries[rows], k, excluded_nodes.select(rows), allowed_nodes, next_effort
            )
        return Hits(hit_counts, nodes, scores)

    def _find_candidates(
        self, embeddings: FloatArray, queries: FloatArray, allowed_nodes: AllowedNodes, effort: _Effort
    ) -> tuple[IndexArray | None, FloatArray | None]:
        """Returns the candidates, or None if scoring all `allowed_nodes` is cheaper, and any list bounds."""
        candidate_count = int(effort.depth) + effort.extra_count
        # Generating candidates must cost less than it saves, compared with scoring every allowed node.
        cost_budget = CANDIDATE_COST * (allowed_nodes.size - 2 * candidate_count)
        if self.approximate_index:
            cost_budget -= len(self.pinned_nodes)  # one that is not allowed costs about as much as a code
        if self.quantized:
            if (scan_cost := PQ_CODE_COST * self.quantized.entry_count) > cost_budget:
                return None, None
            if self.record_cost:
                self.record_cost(scan_cost * len(queries))
            return self.quantized.find_candidates(queries, candidate_count), None
        if not (inverted_file := self.inverted):
            if self.record_cost:
                self.record_cost(VECTOR_COST * allowed_nodes.size * len(queries))
            arguments = embeddings, queries, candidate_count, allowed_nodes, cost_budget
            return self._find_exact_candidates(*arguments), None
        list_fraction = effort.probe_count / inverted_file.list_count
        if list_fraction > 1 or inverted_file.entry_count * list_fraction > cost_budget:
            return None, None
        bounds = inverted_file.estimate_bounds(queries, self.confidence)
        list_indexes = select_best_lists(bounds, effort.probe_count)
        if self.record_cost:
            self.record_cost(BOUND_COST * bounds.size + inverted_file.count_codes(list_indexes))
        return inverted_file.find_candidates(queries, candidate_count, list_indexes), bounds

    def _find_exact_candidates(
        self,
        embeddings: FloatArray,
        queries: FloatArray,
        candidate_count: int,
        allowed_nodes: AllowedNodes,
        cost_budget: float,
    ) -> IndexArray | None:
        """Returns [queries, candidate_count] nodes, or None if scoring all `allowed_nodes` is cheaper."""
        if self.flat:
            return self.flat.find_candidates(queries, candidate_count) if cost_budget > 0 else None
        if self.metric == "cosine" or self.start == self.stop:  # only a batch amortizes the vectors' copy
            if len(queries) < 8 or cost_budget <= 0:
                return None
            return find_nearest(embeddings, allowed_nodes.nodes(), queries, candidate_count, self.metric)
        if VECTOR_COST * (self.stop - self.start) > cost_budget or candidate_count >= self.stop - self.start:
            return None
        vectors = embeddings[self.start : self.stop]
        rows: IndexArray = faiss.knn(
            queries, vectors, candidate_count, get_faiss_metric(self.metric == "l2")
        )[1]
        return rows + self.start


def _scale_probe_count(probe_count: int, depth_ratio: float) -> int:
    """Returns the number of lists that provide `depth_ratio` times the candidates of `probe_count` lists."""
    return round(probe_count * math.pow(max(1, depth_ratio), 0.8))


def _increase_probe_count(probe_count: int, required_probe_count: int) -> int:
    """Returns the probe count of a retry, from a few distinct values so that retries can be batched.

    The factor is at most 8, because the higher scores of a retry reduce `required_probe_count`.
    """
    for factor in (2, 3, 4, 6):
        if factor * probe_count >= required_probe_count:
            return factor * probe_count
    return 8 * probe_count
