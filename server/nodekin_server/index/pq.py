"""A full scan of one type's embeddings, product-quantized to two bits per dimension.

A code costs about a tenth as much to scan as a vector or an 8-bit code. For a mid-size type that is cheaper
than selecting inverted lists, and the cost barely depends on the data or on the number of hits.
"""

from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray, ensure_capacity, split_range
from nodekin_graph.similarity import Metric, normalize_rows
from nodekin_server.index.ivf import center_vectors, get_faiss_metric, prepare_queries

FILE_SIGNATURE = b"IxPT"  # the first bytes of an IndexPreTransform
SAMPLE_SIZE = 4096  # vectors; FAISS trains 16 centroids on at most this many
TRAINING_ITERATIONS = 10


class EncodedVectors(NamedTuple):
    """The result of `QuantizedVectors.encode`."""

    rotated_vectors: FloatArray
    codes: Array
    is_accurate: BoolArray  # False for a vector outside the range of the codebooks


class QuantizedVectors:
    """An approximate index that generates candidates for a search. A changed code is overwritten in place.

    Vectors are centered, and then rotated at random so that each pair of dimensions has a similar variance.
    """

    def __init__(self, index: Any, nodes: range, mean: FloatArray, metric: Metric) -> None:
        self.mean = mean
        self.added_count = 0  # a node counts each time that it is added
        self._index = index
        self._metric = metric
        self._nodes = nodes
        self._rotation = faiss.downcast_VectorTransform(index.chain.at(0))
        self._scan_index = faiss.downcast_index(index.index)
        self._packer = self._scan_index.get_CodePacker()
        self._max_squared_error = np.inf
        self._node_by_position = np.arange(nodes.start, nodes.stop)
        # The positions are offset by 1, so that 0 means absent.
        self._position_by_node = np.concatenate([np.zeros(nodes.start, np.int64), np.arange(len(nodes)) + 1])

    @property
    def entry_count(self) -> int:
        """The number of codes."""
        return int(self._scan_index.ntotal)

    @classmethod
    def build(
        cls, vectors: FloatArray, first_node: int, outlier_rows: IndexArray, metric: Metric
    ) -> QuantizedVectors:
        """Indexes `vectors` as the nodes from `first_node` on. Training skips the `outlier_rows`."""
        vector_count, dim = vectors.shape
        sample = vectors[_sample_nodes(range(vector_count), outlier_rows)]
        sample = normalize_rows(sample) if metric == "cosine" else sample
        mean, pair_count = sample.mean(axis=0), (dim + 1) // 2
        scan_index = faiss.IndexPQFastScan(2 * pair_count, pair_count, 4, get_faiss_metric(metric != "dot"))
        scan_index.pq.cp.niter, scan_index.pq.cp.min_points_per_centroid = TRAINING_ITERATIONS, 1
        index = faiss.IndexPreTransform(faiss.RandomRotationMatrix(dim, 2 * pair_count), scan_index)
        index.train(sample - mean)
        for start, stop in split_range(0, vector_count, 1 << 14):
            index.add(center_vectors(vectors[start:stop], mean, metric))
        return cls(index, range(first_node, first_node + vector_count), mean, metric)

    @classmethod
    def read(cls, path: Path, mean: FloatArray, metric: Metric, nodes: range) -> QuantizedVectors:
        """Reads an index of `nodes` whose file starts with FILE_SIGNATURE. Raises ValueError if invalid."""
        with path.open("rb") as file:  # with this reader and flag, FAISS opens no other file
            index = faiss.read_index(faiss.PyCallbackIOReader(file.read), faiss.IO_FLAG_ONDISK_SAME_DIR)
        scan_index = faiss.downcast_index(index.index)
        actual_layout = type(scan_index).__name__, index.chain.size(), index.d, scan_index.ntotal
        if actual_layout != (expected_layout := ("IndexPQFastScan", 1, len(mean), len(nodes))):
            raise ValueError(
                f"{path.name}: expected {expected_layout} as the index's class, transform count, "
                f"dimension and vector count, got {actual_layout}"
            )
        return cls(index, nodes, mean, metric)

    def fit_statistics(self, embeddings: FloatArray, pinned_nodes: IndexArray) -> None:
        """Sets the largest acceptable quantization error to that of a sample without `pinned_nodes`."""
        sample = embeddings[_sample_nodes(self._nodes, pinned_nodes)]
        self._max_squared_error = float(self._quantize_vectors(sample)[2].max())

    def write(self, path: Path) -> None:
        """Writes the index, through Python so that a full disk raises OSError."""
        with path.open("wb") as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))

    def encode(self, vectors: FloatArray) -> EncodedVectors:
        """Quantizes `vectors`. This is the slow part of adding them, and it may run during searches."""
        rotated_vectors, codes, squared_errors = self._quantize_vectors(vectors)
        return EncodedVectors(rotated_vectors, codes, squared_errors <= self._max_squared_error)

    def add(self, encoded_vectors: EncodedVectors, nodes: IndexArray) -> None:
        """Stores the result of `encode` for the distinct `nodes`. No search may be running."""
        scan_index, previous_entry_count = self._scan_index, self.entry_count
        self._position_by_node = ensure_capacity(self._position_by_node, int(nodes.max()) + 1)
        positions = self._position_by_node[nodes] - 1
        is_new = positions < 0
        packed_codes = scan_index.codes.get()
        for code, position in zip(encoded_vectors.codes[~is_new], positions[~is_new].tolist()):
            self._packer.pack_1_c(faiss.swig_ptr(code), position, packed_codes)
        if is_new.any():
            scan_index.add(encoded_vectors.rotated_vectors[is_new])
            self._node_by_position = np.concatenate([self._node_by_position, nodes[is_new]])
            self._position_by_node[nodes[is_new]] = np.arange(previous_entry_count, self.entry_count) + 1
        self.added_count += len(nodes)

    def find_candidates(self, queries: FloatArray, candidate_count: int) -> IndexArray:
        """Returns [queries, candidate_count] nodes, best first, padded with -1."""
        queries = np.ascontiguousarray(prepare_queries(queries, self.mean, self._metric))
        scores = np.empty((len(queries), candidate_count), np.float32)
        positions = np.empty((len(queries), candidate_count), np.int64)
        self._index.search_c(
            len(queries), faiss.swig_ptr(queries), candidate_count, *map(faiss.swig_ptr, (scores, positions))
        )
        return np.where(positions >= 0, self._node_by_position[positions], -1)

    def _quantize_vectors(self, vectors: FloatArray) -> tuple[FloatArray, Array, FloatArray]:
        """Returns the rotated vectors, their codes and their squared quantization errors."""
        rotated_vectors = self._rotation.apply(center_vectors(vectors, self.mean, self._metric))
        codes = self._scan_index.pq.compute_codes(rotated_vectors)
        errors = self._scan_index.pq.decode(codes) - rotated_vectors
        return rotated_vectors, codes, np.vecdot(errors, errors)


def _sample_nodes(nodes: range, excluded_nodes: IndexArray) -> IndexArray:
    candidates = np.setdiff1d(np.arange(nodes.start, nodes.stop), excluded_nodes, assume_unique=True)
    return np.sort(np.random.default_rng(0).permutation(candidates)[:SAMPLE_SIZE])
