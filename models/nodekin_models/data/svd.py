"""The truncated SVD of a relation's adjacency matrix, which initializes the known vectors."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from nodekin_graph.arrays import Array, FloatArray, split_range
from nodekin_graph.graph import Graph

NODES_PER_DIMENSION = 4
MIN_LINKED_NODES = 128
DEGREE_POWER = 0.4  # an edge's entry is divided by each endpoint's degree to this power
SINGULAR_VALUE_POWER = 0.75  # each dimension of a vector is weighted by its singular value to this power
# By `Spectrum.shrinkage`: an additional power, for the eigenvalues below `shrinkage` times the smallest one.
SHRINKAGE_POWERS = {0.25: 0.0, 1.0: 0.0, 4.0: 0.25, 16.0: 1.25}
DEFAULT_SHRINKAGE = 1.0
DEFAULT_VECTOR_NORM = 0.15
CHUNK_SIZE = 1 << 16


def choose_spectral_rank(graph: Graph, max_rank: int) -> int:
    """Returns the width of the known vectors for `graph`.

    It is 0 for a small graph, where there is little to compress and a vector would only identify its node.
    """
    if np.count_nonzero(graph.get_linked_mask()) < MIN_LINKED_NODES:
        return 0
    return min(max_rank, _get_max_relation_rank(graph, get_largest_relation(graph)))


def get_largest_relation(graph: Graph) -> int:
    """Returns the index of the relation that has the most edges."""
    return int(np.argmax([len(edges.sources) for edges in graph.edges]))


def _get_max_relation_rank(graph: Graph, relation: int) -> int:
    endpoints = graph.edges[relation][:2]
    if graph.schema.is_symmetric(graph.schema.relations[relation]):
        endpoints = (np.concatenate(endpoints),) * 2
    return int(min(np.count_nonzero(np.bincount(nodes)) for nodes in endpoints)) // NODES_PER_DIMENSION


class SpectrumSide(NamedTuple):
    """The SVD factor of a relation's sources or of its targets."""

    matrix: Any  # CSR [nodes, nodes]: the edges from this side to the other, scaled by both degrees
    scales: FloatArray  # [nodes] each node's degree scaling
    vectors: Array  # float16 [nodes, rank]: the singular vectors, times the square root of the node count


class Spectrum(NamedTuple):
    """The truncated SVD of one relation's degree-normalized adjacency matrix."""

    values: FloatArray  # the singular values, in descending order
    sources: SpectrumSide
    targets: SpectrumSide  # equal to `sources` for an undirected relation within one type
    # How strongly the known vectors and the teacher discount the components with small singular values.
    shrinkage: float = DEFAULT_SHRINKAGE

    @classmethod
    def from_relation(cls, graph: Graph, relation: int, rank: int) -> Spectrum:
        """Computes up to `rank` components, ignoring edge weights.

        An undirected relation within one type gets self-edges, so that direct neighbors get similar vectors.
        """
        node_count = graph.count
        is_symmetric = graph.schema.is_symmetric(graph.schema.relations[relation])
        endpoints = [nodes.astype(np.int32) for nodes in graph.edges[relation][:2]]
        ones = np.ones(len(endpoints[0]), np.float32)
        matrix = scipy.sparse.csr_array((ones, endpoints), (node_count, node_count))
        if is_symmetric:
            matrix = matrix + matrix.T
            matrix = (matrix + scipy.sparse.diags_array(np.diff(matrix.indptr) > 0, dtype=np.float32)).tocsr()
        row_degrees = np.diff(matrix.indptr)
        row_scales = _compute_degree_scales(row_degrees)
        column_scales = _compute_degree_scales(np.bincount(matrix.indices, minlength=node_count))
        matrix.data[:] = np.repeat(row_scales, row_degrees) * column_scales[matrix.indices]
        transposed_matrix = matrix if is_symmetric else matrix.T.tocsr()
        singular_values, left_vectors, right_vectors = _compute_svd(
            matrix, transposed_matrix, min(rank, _get_max_relation_rank(graph, relation))
        )
        return cls(
            singular_values,
            SpectrumSide(matrix, row_scales, left_vectors),
            SpectrumSide(transposed_matrix, column_scales, right_vectors),
        )

    def compute_node_vectors(self, rank: int, median_norm: float = DEFAULT_VECTOR_NORM) -> FloatArray:
        """Returns initial known vectors [nodes, rank]. A node with no edge in the relation gets zeros."""
        vectors = np.zeros((len(self.sources.scales), rank), np.float32)
        weights = (self.values / self.values.max(initial=0)) ** SINGULAR_VALUE_POWER
        threshold = self.values.min(initial=np.inf) * self.shrinkage**0.5
        weights *= np.minimum(self.values / threshold, 1) ** SHRINKAGE_POWERS[self.shrinkage]
        for side in (self.sources, self.targets):
            nodes = np.flatnonzero(np.diff(side.matrix.indptr))
            norms = np.linalg.norm(side.vectors[nodes[:: 1 + len(nodes) // CHUNK_SIZE]] * weights, axis=1)
            # The median alone is close to zero if the singular vectors cover only a small part of the graph.
            scale = median_norm / max(np.median(norms), 0.2 * norms.mean(), 1e-9)
            for start, stop in split_range(0, len(nodes), CHUNK_SIZE):
                vectors[nodes[start:stop], : len(weights)] = side.vectors[nodes[start:stop]] * weights * scale
        return vectors


def _compute_degree_scales(degrees: Array) -> FloatArray:
    # Without the added half of the median degree, each small connected component would take a dimension.
    return np.asarray((degrees + np.median(degrees[degrees > 0]) / 2) ** -DEGREE_POWER, np.float32)


def _compute_svd(matrix: Any, transposed_matrix: Any, rank: int) -> tuple[FloatArray, Array, Array]:
    """Returns the singular values, left vectors and right vectors, through the smaller side's Gram matrix."""
    node_count = matrix.shape[0]
    nonzero_rows = np.flatnonzero(np.diff(matrix.indptr))
    row_count = len(nonzero_rows)
    if np.count_nonzero(np.diff(transposed_matrix.indptr)) < row_count:
        singular_values, right_vectors, left_vectors = _compute_svd(transposed_matrix, matrix, rank)
        return singular_values, left_vectors, right_vectors
    left_vectors = np.zeros((node_count, rank), np.float16)
    if not rank:
        return np.ones(0, np.float32), left_vectors, left_vectors
    rows = matrix[nonzero_rows]
    gram_operator = scipy.sparse.linalg.LinearOperator(
        (row_count, row_count), lambda vector: rows @ (rows.T @ vector), dtype=np.float32
    )
    initial_vector = np.random.default_rng(0).standard_normal(row_count, np.float32)
    eigenvalues, vectors = scipy.sparse.linalg.eigsh(
        gram_operator, rank, v0=initial_vector, ncv=min(row_count, rank * 3 // 2 + 20), tol=0.02
    )
    singular_values = np.sqrt(np.maximum(eigenvalues[::-1], 1e-6 * eigenvalues.max()))
    vectors *= node_count**0.5  # brings the entries near 1, which float16 represents well
    left_vectors[nonzero_rows] = vectors[:, ::-1]
    if transposed_matrix is matrix:
        return singular_values, left_vectors, left_vectors
    return singular_values, left_vectors, ((rows.T @ vectors)[:, ::-1] / singular_values).astype(np.float16)


def fill_missing_vectors(vectors: FloatArray, graph: Graph) -> None:
    """Replaces each zero row of `vectors`, in place, with the mean of its neighbors' nonzero vectors."""
    has_vector = np.asarray(vectors.any(axis=1))
    destination_chunks, neighbor_chunks = [], []
    for edges in graph.edges:
        for destinations, neighbors in ((edges.sources, edges.targets), (edges.targets, edges.sources)):
            is_usable = ~has_vector[destinations] & has_vector[neighbors]
            destination_chunks.append(destinations[is_usable])
            neighbor_chunks.append(neighbors[is_usable])
    nodes, rows, neighbor_counts = np.unique(
        np.concatenate(destination_chunks), return_inverse=True, return_counts=True
    )
    weights = (1 / neighbor_counts[rows]).astype(np.float32)
    averaging_matrix = scipy.sparse.csr_array(
        (weights, (rows, np.concatenate(neighbor_chunks))), (len(nodes), len(vectors))
    )
    vectors[nodes] = averaging_matrix @ vectors


def add_aligned_vectors(vectors: FloatArray, initial_vectors: FloatArray) -> None:
    """Replaces each zero row of `vectors`, in place, with a linear map of its row of `initial_vectors`.

    An SVD of the current graph has another basis than the learned `vectors`. The map is fitted on the nodes
    that have both kinds.
    """
    has_vector, has_initial_vector = vectors.any(axis=1), initial_vectors.any(axis=1)
    nodes = np.flatnonzero(has_vector & has_initial_vector)
    nodes = nodes[:: 1 + len(nodes) // CHUNK_SIZE]
    alignment, *_ = np.linalg.lstsq(initial_vectors[nodes], vectors[nodes], rcond=1e-3)
    new_nodes = np.flatnonzero(~has_vector & has_initial_vector)
    vectors[new_nodes] = initial_vectors[new_nodes] @ alignment
