"""Structural encodings: values that describe a node's position in the graph and follow its features."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.arrays import FloatArray, HashArray, IndexArray
from nodekin_graph.errors import StateError
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.model.config import DEGREE_LEVELS
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.random_walk import compute_return_probabilities

_DEGREE_LEVELS = np.array(DEGREE_LEVELS)


class EncodingInput(NamedTuple):
    """The nodes to encode: either some stored nodes, or all the rows of a request."""

    graph: CombinedGraph
    nodes: IndexArray
    degrees: FloatArray  # [nodes, 1]
    hashes: HashArray | None  # of the ids; None if no node has one
    is_whole_graphs: bool = False  # the rows are whole graphs, independent of the training graph


class StructuralEncoder:
    """Computes a manifest's encodings. `basis` holds the Laplacian basis of the training graph, by id."""

    def __init__(self, manifest: Manifest, basis: NodeVectors | None) -> None:
        self._schema = manifest.schema
        self._config = manifest.structure
        self._basis = basis
        self._centers = np.array(self._config.centers, np.float32)
        self._scales = np.array(self._config.scales, np.float32)

    def __call__(self, encoding_input: EncodingInput) -> FloatArray:
        """Returns [nodes, structure.width] encodings, standardized and compressed by arcsinh."""
        return np.asarray(np.arcsinh((self.encode_raw(encoding_input) - self._centers) / self._scales))

    def encode_raw(self, encoding_input: EncodingInput) -> FloatArray:
        """Returns the concatenated encodings before standardization."""
        encoders = {
            "degree": self._encode_degree,
            "random-walk": self._encode_random_walk,
            "laplacian": self._encode_laplacian,
            "signature": self._encode_signature,
        }
        return np.hstack(
            [encoders[name](encoding_input) for name in self._config.encodings], dtype=np.float32
        )

    def _encode_degree(self, encoding_input: EncodingInput) -> FloatArray:
        return np.asarray(encoding_input.degrees >= _DEGREE_LEVELS, np.float32)

    def _encode_signature(self, encoding_input: EncodingInput) -> FloatArray:
        """Returns the bits of each id's hash as 1 and -1, or zeros for a node without an id."""
        hashes = (
            np.zeros(len(encoding_input.nodes), np.uint64)
            if encoding_input.hashes is None
            else encoding_input.hashes
        )
        bits = (hashes[:, None] >> np.arange(64, dtype=np.uint64)) & np.uint64(1)
        return np.asarray((2.0 * bits - 1) * (hashes > 0)[:, None], np.float32)

    def _encode_random_walk(self, encoding_input: EncodingInput) -> FloatArray:
        schema, limits = self._schema, self._config.walks
        assert limits is not None
        return compute_return_probabilities(
            encoding_input.graph, encoding_input.nodes, limits, schema.slot_count, schema.directed
        )

    def _encode_laplacian(self, encoding_input: EncodingInput) -> FloatArray:
        """Returns the absolute eigenvector entries, which are invariant to sign, and the eigenvalues."""
        # This import is deferred because scipy is slow to load.
        from nodekin_graph.structure.laplacian import EIGENVALUES, ENTRIES, compute_eigenvectors, extend_basis

        graph, nodes = encoding_input.graph, encoding_input.nodes
        is_stored = bool(len(nodes)) and nodes[0] >= 0
        adjacency, rows = (graph.stored, nodes) if is_stored else (graph.request, -1 - nodes)
        if self._config.pooling and is_stored:
            raise StateError(
                "a model that was trained on whole graphs with the encoding `laplacian` cannot embed stored "
                "nodes, because a store cannot maintain each graph's eigenvectors; "
                "serve the model directory without a store, and call embed_graphs"
            )
        if encoding_input.is_whole_graphs or self._config.pooling:
            links = get_links(adjacency, rows)
            row_links = Links(links.destinations, -1 - links.neighbors, links.slots, links.weights)
            basis = compute_eigenvectors(
                row_links.select(links.neighbors < 0),
                len(nodes),
                self._config.eigenvectors,
                deterministic=True,
            )
        else:
            hashes = (
                np.zeros(len(nodes), np.uint64) if encoding_input.hashes is None else encoding_input.hashes
            )
            basis = self._get_training_basis(hashes)
            unseen_indexes = np.flatnonzero(~basis[:, EIGENVALUES].any(axis=1))
            links = get_links(adjacency, rows[unseen_indexes])
            neighbor_basis = self._get_training_basis(graph.get_hashes(links.neighbors))
            basis[unseen_indexes] = extend_basis(links, neighbor_basis, len(unseen_indexes))
        return np.hstack([np.abs(basis[:, ENTRIES]), basis[:, EIGENVALUES]])

    def _get_training_basis(self, hashes: HashArray) -> FloatArray:
        """Returns the [nodes, 3, eigenvectors] basis that training computed, with zeros for unseen ids."""
        basis = np.zeros((len(hashes), 3 * self._config.eigenvectors), np.float32)
        if self._basis:
            self._basis.copy_vectors(hashes, basis)
        return basis.reshape(len(hashes), 3, self._config.eigenvectors)
