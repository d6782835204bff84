"""A FAISS inverted file over one type's embeddings, quantized to one byte per dimension."""

import math
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, split_range
from nodekin_graph.similarity import Metric, normalize_rows
from nodekin_server.index.list_bounds import ListStatistics

TRAINING_POINTS_PER_LIST = 40  # FAISS warns below 39
MAX_IMBALANCE_RATIO = 2  # the cost of scanning a typical vector's list is proportional to the imbalance
STATISTICS_SAMPLE_SIZE = 128  # vectors of each list

# FAISS uses BLAS only if the queries have this many values in all. Below its default of 128,000, a batch of
# 64 to 512 queries took three times as long.
faiss.cvar.distance_compute_blas_threshold = 2048


def get_faiss_metric(is_l2: bool) -> int:
    """Returns FAISS's constant for the L2 distance or for the inner product."""
    return int(faiss.METRIC_L2 if is_l2 else faiss.METRIC_INNER_PRODUCT)


def center_vectors(vectors: FloatArray, mean: FloatArray, metric: Metric) -> FloatArray:
    """Returns `vectors` minus `mean`. For the cosine, they are normalized first."""
    return (normalize_rows(vectors) if metric == "cosine" else vectors) - mean


def prepare_queries(queries: FloatArray, mean: FloatArray, metric: Metric) -> FloatArray:
    """Returns queries that rank the results of `center_vectors` as `queries` rank the original vectors."""
    return queries if metric == "dot" else center_vectors(queries, mean, metric)


class InvertedFile:
    """An approximate index that generates candidates for a search.

    Vectors are centered on their mean, which preserves the ranking and balances the lists. The cosine is
    searched as the distance between unit vectors, which needs far fewer probes than their inner product.
    For dot products, a vector is assigned to a list by its direction, and each centroid is scaled to the
    larger norms of its list, because those vectors score highest. On trained embeddings this reduces the
    probes to a quarter.
    """

    def __init__(
        self, index: Any, nodes: range, mean: FloatArray, metric: Metric, mapped_file: Array | None = None
    ) -> None:
        self.mean = mean
        self._index = index
        self._metric = metric
        self._mapped_file = mapped_file  # keeps alive the memory that `index` points into
        self.list_count: int = index.nlist
        centroids = index.quantizer.reconstruct_n()
        self._centroids = normalize_rows(centroids) if metric == "dot" else centroids
        # Added vectors have a second index: mapped lists cannot grow, and the 8-bit codes could clip them.
        self._added_index = faiss.IndexIVFScalarQuantizer(
            index.quantizer, index.d, index.nlist, faiss.ScalarQuantizer.QT_bf16, index.metric_type, False
        )
        self._added_index.is_trained = True
        self._added_index.set_direct_map_type(faiss.DirectMap.Hashtable)  # for removals in constant time
        # A node's bit is cleared when `_added_index` replaces its code in `index`, which then skips it.
        self._current_bitmap = np.full(nodes.stop // 8 + 1, 255, np.uint8)
        self._current_selector = faiss.IDSelectorBitmap(self._current_bitmap)
        self._replaced_count = 0
        self._nodes = nodes
        self._search_parameters: dict[tuple[int, bool], Any] = {}
        self._statistics = ListStatistics(self.list_count, mean, metric)
        # `_added_statistics` is separate, so that a new cluster is not averaged into its list's statistics.
        self._added_statistics = ListStatistics(self.list_count, mean, metric)
        self.entry_count: int = index.ntotal  # without the replaced codes
        self.added_count = 0  # a node counts each time that it is added

    @property
    def is_unbalanced(self) -> bool:
        """Whether the added vectors are concentrated in far fewer lists than the checkpoint's vectors."""
        added_imbalance = self._added_index.invlists.imbalance_factor()
        return bool(added_imbalance > MAX_IMBALANCE_RATIO * self._index.invlists.imbalance_factor())

    @classmethod
    def build(
        cls, vectors: FloatArray, first_node: int, outlier_rows: IndexArray, metric: Metric
    ) -> InvertedFile:
        """Indexes `vectors` as the nodes from `first_node` on. Training skips the `outlier_rows`."""
        vector_count, dim = vectors.shape
        list_count = max(1, min(int(2 * math.sqrt(vector_count)), vector_count // TRAINING_POINTS_PER_LIST))
        inlier_rows = np.delete(np.arange(vector_count), outlier_rows)
        sample = vectors[
            np.sort(
                np.random.default_rng(0).permutation(inlier_rows)[: list_count * TRAINING_POINTS_PER_LIST]
            )
        ]
        sample = normalize_rows(sample) if metric == "cosine" else sample
        mean = sample.mean(axis=0)
        index = faiss.index_factory(dim, f"IVF{list_count},SQ8", get_faiss_metric(metric != "dot"))
        index.by_residual = False
        index.cp.min_points_per_centroid = 1
        index.train(sample - mean)
        nodes = range(first_node, first_node + vector_count)
        inverted_file = cls(index, nodes, mean, metric)
        # The range of a sample would clip thousands of vectors, and those have the highest dot products.
        chunks = (
            inverted_file._center_vectors(vectors[rows])
            for rows in np.array_split(inlier_rows, 1 + (vector_count >> 16))
        )
        index.sq.train(np.concatenate([[chunk.min(axis=0), chunk.max(axis=0)] for chunk in chunks]))
        # By list: the count, sum and sum of squares of the vectors' projections onto its centroid.
        moments = np.zeros((3, list_count))
        for start, stop in split_range(0, vector_count, 1 << 14):
            centered_vectors, list_indexes, projections = inverted_file.encode(vectors[start:stop])
            _add_codes(
                index, centered_vectors, list_indexes, np.arange(first_node + start, first_node + stop)
            )
            moments += [np.bincount(list_indexes, projections**power, list_count) for power in range(3)]
        if metric == "dot":
            means, mean_squares = moments[1:] / np.maximum(moments[0], 1)
            norms = means + np.sqrt(np.maximum(mean_squares - means**2, 0))
            index.quantizer.reset()
            index.quantizer.add(inverted_file._centroids * np.maximum(norms, 1e-6 * norms.max())[:, None])
        return cls(index, nodes, mean, metric)

    @classmethod
    def read(cls, path: Path, mean: FloatArray, metric: Metric, nodes: range) -> InvertedFile:
        """Memory-maps an index of `nodes`, so that workers share its lists. Raises ValueError if invalid."""
        mapped_file = np.asarray(np.memmap(path, np.uint8, "c"))
        # An index can refer to another file for its lists. FAISS rejects that with this reader and flag.
        reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(mapped_file), len(mapped_file))
        index = faiss.read_index(reader, faiss.IO_FLAG_ONDISK_SAME_DIR)
        if type(index) is not faiss.IndexIVFScalarQuantizer or index.d != len(mean):
            raise ValueError(
                f"{path.name}: expected an IndexIVFScalarQuantizer of dimension {len(mean)}, "
                f"got {type(index).__name__} of dimension {index.d}"
            )
        for list_index in range(index.nlist):
            ids = _get_list_nodes(index, list_index)
            if len(ids) and not nodes.start <= ids.min() <= ids.max() < nodes.stop:
                raise ValueError(
                    f"{path.name}: list {list_index} has nodes from {ids.min()} to {ids.max()}; "
                    f"expected {nodes.start} to {nodes.stop - 1}, the nodes of its type"
                )
        return cls(index, nodes, mean, metric, mapped_file)

    def fit_statistics(self, embeddings: FloatArray, pinned_nodes: IndexArray) -> None:
        """Fits each list's statistics to a sample without `pinned_nodes`. Call it before any search."""
        rng = np.random.default_rng(0)  # a stride could skip a whole cluster whose ids are periodic
        for start, stop in split_range(0, self.list_count, 64):
            nodes_by_list = [_get_list_nodes(self._index, index) for index in range(start, stop)]
            samples_by_list = [rng.permutation(nodes)[:STATISTICS_SAMPLE_SIZE] for nodes in nodes_by_list]
            nodes = np.concatenate(samples_by_list)
            list_indexes = np.arange(start, stop).repeat(list(map(len, samples_by_list)))
            is_probed = ~np.isin(nodes, pinned_nodes)
            if is_probed.any():
                self._statistics.add_vectors(
                    self._center_vectors(embeddings[nodes[is_probed]]), list_indexes[is_probed]
                )

    def write(self, path: Path) -> None:
        """Writes the index without the added vectors, through Python so that a full disk raises OSError."""
        with path.open("wb") as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))

    def encode(self, vectors: FloatArray) -> tuple[FloatArray, IndexArray, FloatArray]:
        """Returns the centered vectors, the list of each, and its score against that list's centroid.

        This is the slow part of adding vectors, and it may run concurrently with searches.
        """
        centered_vectors = self._center_vectors(vectors)
        scores, list_indexes = faiss.knn(centered_vectors, self._centroids, 1, self._index.metric_type)
        return centered_vectors, list_indexes[:, 0], scores[:, 0]

    def add(self, encoded_vectors: tuple[FloatArray, IndexArray, FloatArray], nodes: IndexArray) -> None:
        """Adds the result of `encode` for the distinct `nodes`, and drops their earlier codes.

        No search may be running.
        """
        centered_vectors, list_indexes, _ = encoded_vectors
        self._added_index.remove_ids(faiss.IDSelectorArray(len(nodes), faiss.swig_ptr(nodes)))
        _add_codes(self._added_index, centered_vectors, list_indexes, nodes)
        self._added_statistics.add_vectors(centered_vectors, list_indexes)
        self._replaced_count += _clear_bits(self._current_bitmap, nodes[nodes < self._nodes.stop])
        self.entry_count = len(self._nodes) - self._replaced_count + self._added_index.ntotal
        self.added_count += len(nodes)

    def estimate_bounds(self, queries: FloatArray, confidence: float) -> FloatArray:
        """Returns [queries, lists]: a score that a list's vectors are unlikely to exceed."""
        queries = prepare_queries(queries, self.mean, self._metric)
        bounds = np.empty((len(queries), self.list_count), np.float32)
        bounds.fill(-np.inf)
        self._statistics.update_bounds(queries, confidence, bounds)
        if self.added_count:
            self._added_statistics.update_bounds(queries, confidence, bounds)
        return bounds

    def count_codes(self, list_indexes: IndexArray) -> int:
        """Returns the total size of the checkpoint's lists at `list_indexes`, where -1 is padding."""
        list_sizes = np.array([*map(self._index.invlists.list_size, range(self.list_count)), 0])
        return int(list_sizes[list_indexes].sum())

    def find_candidates(
        self, queries: FloatArray, candidate_count: int, list_indexes: IndexArray
    ) -> IndexArray:
        """Returns [queries, candidate_count] nodes from each query's lists, best first, padded with -1."""
        queries = prepare_queries(queries, self.mean, self._metric)
        parameters = self._get_search_parameters(list_indexes.shape[1], self._replaced_count > 0)
        scores, nodes = _search_lists(self._index, queries, candidate_count, list_indexes, parameters)
        if not self.added_count:
            return nodes
        parameters = self._get_search_parameters(list_indexes.shape[1], False)
        added_scores, added_nodes = _search_lists(
            self._added_index, queries, candidate_count, list_indexes, parameters
        )
        scores, nodes = np.hstack([scores, added_scores]), np.hstack([nodes, added_nodes])
        order = np.argsort(-scores if self._metric == "dot" else scores)[:, :candidate_count]
        return np.take_along_axis(nodes, order, 1)

    def _get_search_parameters(self, probe_count: int, skips_replaced: bool) -> Any:
        if (key := (probe_count, skips_replaced)) not in self._search_parameters:
            selector = self._current_selector if skips_replaced else None
            self._search_parameters[key] = faiss.SearchParametersIVF(nprobe=probe_count, sel=selector)
        return self._search_parameters[key]

    def _center_vectors(self, vectors: FloatArray) -> FloatArray:
        return center_vectors(vectors, self.mean, self._metric)


def _get_list_nodes(index: Any, list_index: int) -> IndexArray:
    list_size = index.invlists.list_size(list_index)
    return (
        faiss.rev_swig_ptr(index.invlists.get_ids(list_index), list_size)
        if list_size
        else np.empty(0, np.int64)
    )


def _add_codes(index: Any, centered_vectors: FloatArray, list_indexes: IndexArray, nodes: IndexArray) -> None:
    index.add_core(len(nodes), *map(faiss.swig_ptr, (centered_vectors, nodes, list_indexes)))


@jit
def _clear_bits(bitmap: Array, indexes: IndexArray) -> int:
    """Clears the bits at `indexes`, and returns how many of them were set."""
    cleared_count = 0
    for index in indexes:
        cleared_count += bitmap[index >> 3] >> (index & 7) & 1
        bitmap[index >> 3] &= ~(1 << (index & 7))
    return cleared_count


def _search_lists(
    index: Any, queries: FloatArray, candidate_count: int, list_indexes: IndexArray, parameters: Any
) -> tuple[FloatArray, IndexArray]:
    scores, nodes = (
        np.empty((len(queries), candidate_count), np.float32),
        np.empty((len(queries), candidate_count), np.int64),
    )
    list_scores = np.zeros(list_indexes.shape, np.float32)  # only residual codes would use them
    # The Python wrapper's checks cost a fifth of a search.
    pointers = map(faiss.swig_ptr, (list_indexes, list_scores, scores, nodes))
    index.search_preassigned_c(
        len(queries), faiss.swig_ptr(queries), candidate_count, *pointers, False, parameters
    )
    return scores, nodes
