"""A cache of every node's encoded features, for training and evaluation."""

import warnings

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray, split_range
from nodekin_graph.features.layout import InputLayout
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import CHUNK_NODES

MAX_SPARSE_DENSITY = 0.1  # encoded words and categories are mostly zeros, and far cheaper in CSR format


class Inputs:
    """The feature columns of an input layout, encoded once for all nodes.

    They are stored as a sparse matrix if a sample of the `visible` nodes is sparse.
    """

    def __init__(self, graph: Graph, layout: InputLayout, visible: BoolArray) -> None:
        self.width = layout.feature_width
        self.type_width = layout.type_width
        nodes = np.flatnonzero(visible)
        sample = layout.encode_unseen(graph, nodes[:: 1 + len(nodes) // 200])[:, : self.width]
        ranges = split_range(0, graph.count, CHUNK_NODES)
        chunks = (layout.encode_span(graph, start, stop)[:, : self.width] for start, stop in ranges)
        if np.mean(sample != 0) < MAX_SPARSE_DENSITY:
            self._rows = scipy.sparse.vstack([scipy.sparse.csr_array(chunk) for chunk in chunks], "csr")
        else:
            self._rows = np.empty((graph.count, self.width), np.float32)
            for (start, stop), chunk in zip(ranges, chunks):
                self._rows[start:stop] = chunk

    def get_arrays(self) -> list[Array]:
        """Returns the underlying arrays, for hashing."""
        rows = self._rows
        return [rows] if isinstance(rows, np.ndarray) else [rows.indptr, rows.indices, rows.data]

    def get_dense_rows(self, nodes: IndexArray) -> FloatArray:
        """Returns the features of `nodes` as a new dense array."""
        rows = self._rows[nodes]
        return rows if isinstance(rows, np.ndarray) else np.asarray(rows.toarray())

    def get_input_rows(self, nodes: IndexArray, vectors: FloatArray) -> FloatArray:
        """Returns complete input rows: the features, the known `vectors` and the missing-vector flag."""
        if not vectors.shape[1]:
            return self.get_dense_rows(nodes)
        return np.column_stack([self.get_dense_rows(nodes), vectors, ~vectors.any(axis=1)])

    def get_input_range(self, all_vectors: Array, start: int, stop: int) -> FloatArray:
        """Returns the complete rows of nodes `start` to `stop`. `all_vectors` has a row for every node."""
        vectors = all_vectors[start:stop].astype(np.float32, copy=False)
        return self.get_input_rows(np.arange(start, stop), vectors)

    def get_tensor(self, nodes: IndexArray) -> Tensor:
        """Returns the features of `nodes` as a tensor, which is sparse if the cache is."""
        rows = self._rows[nodes]
        if isinstance(rows, np.ndarray):
            return torch.from_numpy(rows)
        with warnings.catch_warnings(action="ignore"):  # torch warns that CSR tensors are in beta
            offsets, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
            return torch.sparse_csr_tensor(offsets, columns, values, rows.shape)
