"""The shared routine that computes nodes layer by layer, for requests, stores, exports and validation.

A *row* is the vector that a node sends to its neighbors at a layer. `tables[layer]` holds the rows of all
nodes. Family-specific behavior is delegated to a `Neighborhood`.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency, get_links
from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.backends.base import Backend
from nodekin_graph.blocks import Block, BlockOptions, NeighborLists, build_block
from nodekin_graph.features.layout import InputLayout
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighborhoods import get_neighborhood_class
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.encodings import EncodingInput, StructuralEncoder

__all__ = ["Embedder", "GraphView"]


class Embedder:
    """Runs one model on one back end. It holds no graph, so threads and stores can share it."""

    def __init__(self, manifest: Manifest, backend: Backend, layout: InputLayout) -> None:
        self.manifest = manifest
        self.backend = backend
        self.layout = layout
        self.layers = manifest.architecture.layers
        self.dim = manifest.architecture.dim
        self.widths = (*manifest.row_widths, self.dim)  # by level
        self.input_width = layout.width + manifest.structure.width
        self.encodings = StructuralEncoder(manifest, layout.basis) if manifest.structure.encodings else None
        self.neighborhood = get_neighborhood_class(manifest)(manifest, backend, self.encodings)

    @cached_property
    def bulk_embedder(self) -> Embedder:
        """The same model on a back end that is optimized for whole graphs."""
        return Embedder(self.manifest, self.backend.to_bulk_backend(), self.layout)

    def validate_widths(self) -> None:
        """Raises `ValueError` unless each stage returns rows of the width in the manifest.

        The compiled loops rely on those widths and check no bounds.
        """
        x, nodes = np.zeros((1, self.input_width), np.float32), np.zeros(1, np.int64)
        empty_lists = NeighborLists(build_request_adjacency(Links.concatenate([]), 1))
        block = build_block(empty_lists, nodes, BlockOptions(self.manifest.channels))
        tables = [self.backend.compute_first_rows(x, block.degrees)]
        for layer in range(self.layers):
            tables.append(self.backend.compute_next_rows(layer, tables[-1], nodes, block))
        tables.append(self.backend.embed_unseen(x, tables[:-1], block))
        shapes = [table.shape for table in tables]
        expected_shapes = [(1, width) for width in (*self.widths, self.dim)]
        if shapes != expected_shapes:
            raise ValueError(
                f"the model's stages return shapes {shapes} for one node, "
                f"but its manifest specifies {expected_shapes}"
            )

    def build_inputs(
        self, x: FloatArray, view: GraphView, nodes: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        """Returns the nodes' features with their structural encodings appended, and their degrees."""
        degrees = view.compute_degrees(nodes, self.manifest)
        if view.encodings is not None:
            return np.hstack([x, view.encodings[nodes]]), degrees
        if self.encodings:
            graph = CombinedGraph(view.adjacency, view.hashes)
            x = np.hstack([x, self.encodings(EncodingInput(graph, nodes, degrees, view.hashes[nodes]))])
        return x, degrees

    def compute_first_rows(self, x: FloatArray, view: GraphView, nodes: IndexArray) -> FloatArray:
        """Returns the nodes' rows at level 0. `x[i]` holds the encoded features of `nodes[i]`."""
        return self.backend.compute_first_rows(*self.build_inputs(x, view, nodes))

    def compute_next_rows(
        self, layer: int, table: FloatArray, view: GraphView, nodes: IndexArray
    ) -> FloatArray:
        """Returns the output of `layer` for `nodes`. `table` has the layer's input row of every node."""
        return self.neighborhood.compute_next_rows(layer, table, view, nodes)

    def write_rows(
        self, out: FloatArray, level: int, source: FloatArray, view: GraphView, nodes: IndexArray
    ) -> None:
        """Writes the nodes' rows at `level` into `out[nodes]`.

        `source` holds the nodes' encoded features at level 0, and otherwise the previous level's whole table.
        """
        if level:
            self.neighborhood.write_next_rows(out, level - 1, source, view, nodes)
        else:
            self.backend.write_first_rows(out, nodes, *self.build_inputs(source, view, nodes))

    def iterate_blocks(
        self, layer: int, view: GraphView, nodes: IndexArray
    ) -> Iterator[tuple[IndexArray, Block]]:
        """Yields the neighbor blocks of `nodes` at `layer`, each with its positions in `nodes`."""
        return self.neighborhood.iterate_blocks(layer, view, nodes)

    def find_source_rows(self, view: GraphView, nodes: IndexArray) -> IndexArray:
        """Returns a superset of the rows that the nodes aggregate, possibly with duplicates."""
        neighbor_lists, list_indexes = self.neighborhood.get_neighbor_lists(view, nodes)
        return get_links(neighbor_lists.lists, list_indexes).neighbors

    def embed_unseen(
        self, x: FloatArray, adjacency: Adjacency, tables: Sequence[FloatArray], store_view: GraphView
    ) -> FloatArray:
        """Returns the embeddings of unseen nodes without ids, whose neighbors are all stored.

        List i of `adjacency` belongs to `x[i]`, and `tables` has the stored input rows of each layer.
        """
        return self.neighborhood.embed_unseen(x, adjacency, tables, store_view)

    def describe_unseen(self, adjacency: Adjacency, graph: CombinedGraph) -> EncodingInput:
        """Returns the input of `encodings` for unseen nodes without ids, whose neighbors are all stored."""
        return self.neighborhood.describe_unseen(adjacency, graph)

    def iterate_request_tables(
        self, x: FloatArray, view: GraphView, targets: IndexArray, stored_rows: Sequence[FloatArray]
    ) -> Iterator[FloatArray]:
        """Yields each layer's input table for the nodes in `x`, and then their embeddings.

        The nodes may aggregate one another. Neighbor len(x) + i is `stored_rows[layer][i]`. Above level 0,
        only the rows on which `targets` depend are computed, and the others are zero.
        """
        required_by_layer = [np.unique(targets)]
        for _ in range(self.layers - 1):
            sources = self.find_source_rows(view, required_by_layer[0])
            required_by_layer.insert(0, np.union1d(required_by_layer[0], sources[sources < len(x)]))
        rows = self.compute_first_rows(x, view, np.arange(len(x)))
        for layer, nodes in enumerate(required_by_layer):
            table = np.concatenate([rows, stored_rows[layer]]) if stored_rows else rows
            yield table
            rows = np.zeros((len(x), self.widths[layer + 1]), np.float32)
            rows[nodes] = self.compute_next_rows(layer, table, view, nodes)
        yield rows

    def predict_labels(self, embeddings: FloatArray) -> FloatArray:
        """Returns [embeddings, labels] probabilities."""
        if not len(embeddings):
            return np.empty((0, len(self.manifest.labels)), np.float32)
        return self.backend.predict_labels(embeddings)
