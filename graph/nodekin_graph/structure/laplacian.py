"""The first eigenvectors of the normalized Laplacian, I - D^-1/2 A D^-1/2 (Dwivedi and Bresson 2021).

A *basis* has shape [nodes, 3, vector_count]. Its middle axis is indexed by the three constants below.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import Array, FloatArray, IndexArray, split_range
from nodekin_graph.errors import InputError

ENTRIES = 0  # the node's entry in each eigenvector
CONTRIBUTIONS = 1  # the node's contribution to the entries of an unseen neighbor
EIGENVALUES = 2

# For a larger connected component, only the sparse solver is fast enough. It may miss a repeated eigenvalue.
MAX_DENSE_NODES = 1500
MAX_DENSE_BATCH_ELEMENTS = 1 << 22
EXTRA_VECTOR_COUNT = 4  # solved in addition, to detect whether the last requested eigenvalue repeats
MIN_GAP = 0.2  # an unseen node's entry is divided by 1 - eigenvalue, but by no less than this
MAX_SOLVER_ITERATIONS = 3000


def compute_eigenvectors(
    links: Links, node_count: int, vector_count: int, deterministic: bool = False
) -> FloatArray:
    """Returns the [node_count, 3, vector_count] basis: entries, contributions and eigenvalues.

    Each connected component has separate eigenvectors, which exclude the constant one and have a mean square
    of 1. A component with too few nodes is padded with zeros. With `deterministic`, a component that needs
    the sparse solver raises `InputError`.
    """
    edges = links.select((links.destinations != links.neighbors) & (links.weights > 0))
    matrix = scipy.sparse.csr_array(
        (edges.weights.astype(np.float64), (edges.destinations, edges.neighbors)), (node_count, node_count)
    )
    matrix = matrix.maximum(matrix.T)
    components = scipy.sparse.csgraph.connected_components(matrix, directed=False)[1]
    component_sizes = np.bincount(components)[components]
    if deterministic and component_sizes.max(initial=0) > MAX_DENSE_NODES:
        raise InputError(
            f"a graph has a connected component of {component_sizes.max()} nodes, but the encoding "
            f"`laplacian` allows at most {MAX_DENSE_NODES} connected nodes in a whole graph"
        )
    order = np.lexsort((components, component_sizes))
    degree_scaling = scipy.sparse.diags_array(np.maximum(matrix.sum(axis=1), 1e-300) ** -0.5)
    matrix = (degree_scaling @ matrix @ degree_scaling).tocsr()[order][:, order]
    basis = np.zeros((node_count, 3, vector_count), np.float32)
    for component_size, start, stop in _split_component_batches(component_sizes[order]):
        eigenvalues, component_vectors = _solve_batch(
            matrix[start:stop, start:stop], component_size, vector_count
        )
        nodes, width = order[start:stop], min(vector_count, component_size - 1)
        basis[nodes, ENTRIES, :width] = (component_vectors[:, :, :width] * component_size**0.5).reshape(
            -1, width
        )
        basis[nodes, EIGENVALUES, :width] = eigenvalues[:, :width].repeat(component_size, axis=0)
    gaps = 1 - basis[:, EIGENVALUES]
    degrees = np.diff(matrix.indptr)[np.argsort(order)]
    basis[:, CONTRIBUTIONS] = basis[:, ENTRIES] / np.copysign(np.maximum(np.abs(gaps), MIN_GAP), gaps)
    basis[:, CONTRIBUTIONS] /= np.sqrt(np.maximum(degrees, 1))[:, None]
    return basis


def extend_basis(links: Links, neighbor_basis: FloatArray, node_count: int) -> FloatArray:
    """Returns the basis of `node_count` unseen nodes, by the Nystrom formula.

    `neighbor_basis[i]` belongs to the neighbor of link i. Neighbors that have no basis are assumed to
    resemble those that do.
    """
    weights = links.weights * neighbor_basis[:, EIGENVALUES].any(axis=1).astype(np.float64)
    weights /= np.maximum(np.bincount(links.destinations, weights, node_count), 1e-300)[links.destinations]
    basis = np.zeros((node_count, *neighbor_basis.shape[1:]), np.float32)
    np.add.at(basis, links.destinations, neighbor_basis * weights[:, None, None].astype(np.float32))
    degrees = np.bincount(links.destinations, minlength=node_count)
    basis[:, ENTRIES] = basis[:, CONTRIBUTIONS] * np.sqrt(degrees)[:, None]
    return basis


def _split_component_batches(sorted_sizes: IndexArray) -> Iterator[tuple[int, int, int]]:
    """Yields (component_size, start, stop) for node ranges that hold whole components of one size above 1."""
    for component_size, first_node, node_count in zip(
        *np.unique(sorted_sizes, return_index=True, return_counts=True)
    ):
        if component_size > 1:
            batch_size = (
                max(1, MAX_DENSE_BATCH_ELEMENTS // component_size**2)
                if component_size <= MAX_DENSE_NODES
                else 1
            )
            for start, stop in split_range(first_node, first_node + node_count, component_size * batch_size):
                yield component_size, start, stop


def _solve_batch(matrix: Any, component_size: int, vector_count: int) -> tuple[Array, Array]:
    """Returns eigenvalues [components, k] and eigenvectors [components, component_size, k].

    `matrix` is block-diagonal, with the normalized adjacency of each component in one block.
    """
    if component_size <= MAX_DENSE_NODES:
        dense_matrix, entries = np.zeros((matrix.shape[0], component_size)), matrix.tocoo()
        dense_matrix[entries.row, entries.col % component_size] = entries.data
        eigenvalues, vectors = np.linalg.eigh(dense_matrix.reshape(-1, component_size, component_size))
    else:
        eigenvalues, vectors = _solve_sparse(
            matrix, component_size, min(vector_count + 1 + EXTRA_VECTOR_COUNT, component_size - 1)
        )
    eigenvalues, vectors = 1 - eigenvalues[:, -2::-1], vectors[:, :, -2::-1]
    # Eigenvectors with the same eigenvalue are defined only up to a rotation, so each is replaced by their
    # root mean square, which is invariant.
    is_equal = np.abs(eigenvalues[:, :, None] - eigenvalues[:, None, :vector_count]) < 1e-7
    multiplicities = is_equal.sum(axis=1, keepdims=True)
    magnitudes = np.sqrt(np.square(vectors) @ is_equal / multiplicities)
    return eigenvalues, np.where(multiplicities > 1, magnitudes, vectors[:, :, :vector_count])


def _solve_sparse(matrix: Any, component_size: int, vector_count: int) -> tuple[Array, Array]:
    """Returns the largest eigenvalues and their eigenvectors, as a batch of one component."""
    try:
        eigenvalues, vectors = scipy.sparse.linalg.eigsh(
            matrix,
            vector_count,
            which="LA",
            v0=np.random.default_rng(0).standard_normal(component_size),
            ncv=min(component_size, 4 * vector_count),
            maxiter=MAX_SOLVER_ITERATIONS,
            tol=1e-8 if component_size < 50_000 else 1e-4,
        )
    except scipy.sparse.linalg.ArpackNoConvergence:
        raise InputError(
            f"the Laplacian eigenvectors of a connected component of {component_size} nodes did not "
            f"converge in {MAX_SOLVER_ITERATIONS} iterations, which happens if eigenvalues are nearly equal, "
            "as in a long path graph; use another --encoding"
        ) from None
    return eigenvalues[None], vectors[None]
