"""The nodes that a model was trained on, each with a frozen vector for its position in the training graph."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, FloatArray, HashArray, jit_nogil
from nodekin_graph.graph import Graph
from nodekin_graph.prefetch import prefetch_row

KNOWN_FILES = ("known-hashes.npy", "known-vectors.npy")
BASIS_FILES = ("laplacian-hashes.npy", "laplacian-vectors.npy")
SUPERSEDED_FILE = "superseded-tombstones.npy"
MAX_AGREEMENT_EDGES = 20_000  # sampled from each relation
MIN_AGREEMENT_EDGES = 30
PREFETCH_DISTANCE = 8  # in vectors
# The value of every float16, indexed by its bits. numba has no float16, and numpy converts it slowly.
_FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class Agreement(NamedTuple):
    """The cosine similarity of the endpoints of an edge, minus that of random endpoints."""

    mean: float
    standard_error: float


class NodeVectors(NamedTuple):
    """Vectors by node hash. A node that is not listed, or that had no edges, has the zero vector."""

    hashes: HashArray  # the sorted hashes of (type, id)
    vectors: Array  # float16 [len(hashes), rank]

    @classmethod
    def from_arrays(cls, hashes: HashArray, vectors: Array) -> NodeVectors:
        """Sorts the rows by hash, and converts `vectors` to float16."""
        order = np.argsort(hashes)
        return cls(hashes[order], vectors.astype(np.float16)[order])

    @classmethod
    def read(cls, directory: Path, file_names: tuple[str, str], rank: int) -> NodeVectors:
        """Maps the two files copy-on-write, so that `erase` does not change them."""
        hashes, vectors = (np.asarray(np.load(directory / name, mmap_mode="c")) for name in file_names)
        if hashes.dtype != np.uint64:
            raise ValueError(f"{file_names[0]}: expected uint64, got {hashes.dtype}")
        if vectors.dtype != np.float16 or vectors.shape != (*hashes.shape, rank):
            raise ValueError(
                f"{file_names[1]}: expected float16 with shape {(*hashes.shape, rank)}, "
                f"got {vectors.dtype} with shape {vectors.shape}"
            )
        return cls(hashes, vectors)

    def write(self, directory: Path, file_names: tuple[str, str]) -> None:
        """Writes the hashes and the vectors to one .npy file each."""
        for name, array in zip(file_names, self):
            np.save(directory / name, array)

    def contains_hashes(self, hashes: HashArray) -> BoolArray:
        """Returns a mask of the `hashes` that are listed, even with a zero vector."""
        return is_in_sorted(hashes, self.hashes)

    def erase_vectors(self, hashes: HashArray) -> None:
        """Zeroes the vectors of `hashes` in place, so that those nodes are embedded as unseen nodes."""
        self.vectors[np.searchsorted(self.hashes, hashes[self.contains_hashes(hashes)])] = 0

    def are_new(self, hashes: HashArray) -> BoolArray:
        """Returns a mask of the `hashes` with no nonzero vector or, if the rank is 0, that are not listed."""
        if not self.vectors.size:
            return ~self.contains_hashes(hashes)
        # The first dimensions suffice to distinguish a learned vector from the zero vector.
        prefixes = self._replace(vectors=self.vectors[:, :8])
        return ~prefixes.copy_vectors(hashes, np.empty((len(hashes), prefixes.vectors.shape[1]), np.float32))

    def copy_vectors(self, hashes: HashArray, out: FloatArray, first_column: int = 0) -> BoolArray:
        """Copies the vector of `hashes[i]`, if it is listed, to `out[i]` starting at `first_column`.

        Returns a mask of the rows that received a nonzero vector.
        """
        vector_bits = self.vectors.view(np.uint16)
        return _copy_vectors(self.hashes, vector_bits, _FLOAT16_VALUES, hashes, out, first_column)

    def measure_agreement(self, graph: Graph) -> Agreement:
        """Measures the agreement on a sample of the edges that join two distinct nodes with vectors.

        With too few such edges, the standard error is infinite.
        """
        rng = np.random.default_rng(0)
        relation_differences = [np.empty(0)]
        for edges in graph.edges:
            edge_count = len(edges.sources)
            sample = edges.select(rng.choice(edge_count, min(edge_count, MAX_AGREEMENT_EDGES), replace=False))
            vectors = np.zeros((2, len(sample.sources), self.vectors.shape[1]), np.float32)
            self.copy_vectors(graph.ids.hashes[sample.sources], vectors[0])
            self.copy_vectors(graph.ids.hashes[sample.targets], vectors[1])
            vectors = vectors[:, vectors.any(axis=2).all(axis=0) & (sample.sources != sample.targets)]
            sources, targets = vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
            relation_differences.append((sources * (targets - np.roll(targets, 1, axis=0))).sum(axis=1))
        differences = np.concatenate(relation_differences)
        if len(differences) < MIN_AGREEMENT_EDGES:
            return Agreement(0.0, np.inf)
        return Agreement(float(differences.mean()), float(differences.std() / np.sqrt(len(differences))))


def is_in_sorted(hashes: HashArray, sorted_hashes: HashArray) -> BoolArray:
    """Returns the result of np.isin, in time proportional to len(hashes) * log(len(sorted_hashes))."""
    return np.searchsorted(sorted_hashes, hashes) < np.searchsorted(sorted_hashes, hashes, "right")


@jit_nogil
def _copy_vectors(
    sorted_hashes: HashArray,
    vector_bits: Array,
    float16_values: FloatArray,
    hashes: HashArray,
    out: FloatArray,
    first_column: int,
) -> BoolArray:
    is_nonzero = np.zeros(len(hashes), np.bool_)
    rows = np.searchsorted(sorted_hashes, hashes)
    for i, row in enumerate(rows):
        prefetch_row(vector_bits, rows[min(i + PREFETCH_DISTANCE, len(rows) - 1)], vector_bits.shape[1])
        if row < len(sorted_hashes) and sorted_hashes[row] == hashes[i]:
            source, target = vector_bits[row], out[i, first_column:]
            magnitude_bits = 0
            for column in range(len(source)):
                target[column] = float16_values[source[column]]
                magnitude_bits |= source[column] & 0x7FFF  # all bits except the sign
            is_nonzero[i] = magnitude_bits != 0
    return is_nonzero
