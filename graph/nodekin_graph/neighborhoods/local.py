"""Message-passing models, in which each layer aggregates a node's direct neighbors."""

from collections.abc import Sequence
from typing import Any, ClassVar, override

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray, HashArray, IndexArray
from nodekin_graph.blocks import Block, NeighborLists, build_block, compute_degrees, iterate_blocks
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighbor_order import sort_neighbors
from nodekin_graph.neighborhoods.base import Neighborhood
from nodekin_graph.neighborhoods.view import GraphView

_FIRST_ROW = np.zeros(1, np.int64)


class LocalNeighborhood(Neighborhood):
    """Runs the back end on padded blocks of neighbor lists. A stored node's embedding is a table lookup."""

    _aggregates_only_edges: ClassVar[bool] = True  # if not, the length of a list is not the node's degree

    @classmethod
    @override
    def supports_manifest(cls, manifest: Manifest) -> bool:
        return manifest.channels == manifest.schema.slot_count  # an entry has no extra channels

    @classmethod
    @override
    def supports_partitioning(cls, manifest: Manifest) -> bool:
        return cls._aggregates_only_edges and manifest.structure.walks is None

    @override
    def compute_next_rows(
        self, layer: int, table: FloatArray, view: GraphView, nodes: IndexArray
    ) -> FloatArray:
        rows = np.empty((len(nodes), self._widths[layer + 1]), np.float32)
        for positions, block in self.iterate_blocks(layer, view, nodes):
            rows[positions] = self.backend.compute_next_rows(layer, table, nodes[positions], block)
        return rows

    @override
    def write_next_rows(
        self, out: FloatArray, layer: int, table: FloatArray, view: GraphView, nodes: IndexArray
    ) -> None:
        for positions, block in self.iterate_blocks(layer, view, nodes):
            self.backend.write_next_rows(out, layer, table, nodes[positions], block)

    @override
    def requires_subgraph(
        self, *, has_store: bool, has_inline_edges: bool, has_degrees: bool, has_ids: bool
    ) -> bool:
        if has_inline_edges or has_degrees or not has_store:
            return True
        return has_ids and self.manifest.structure.reads_ids

    @override
    def embed_stored(
        self, tables: Sequence[FloatArray], state: Any, nodes: IndexArray, time: float | None
    ) -> FloatArray:
        return tables[-1][nodes]

    @override
    def embed_unseen(
        self,
        x: FloatArray,
        adjacency: Adjacency,
        tables: Sequence[FloatArray],
        store_view: GraphView,
        hashes: HashArray | None = None,
        time: float | None = None,
    ) -> FloatArray:
        if self.encodings:
            x = self._append_unseen_encodings(x, adjacency, store_view, hashes)
        neighbor_lists = self._build_unseen_lists(adjacency, store_view)
        row_count = len(x)
        if row_count == 1:  # the most frequent request needs no block plan
            block = build_block(neighbor_lists, _FIRST_ROW, self._block_options)
            return self._embed_unseen_block(x, adjacency, _FIRST_ROW, tables, block, store_view)
        embeddings = np.empty((row_count, self._widths[-1]), np.float32)
        for rows, block in iterate_blocks(neighbor_lists, np.arange(row_count), self._block_options):
            if len(rows) == row_count:  # a single block is in the order of the request
                return self._embed_unseen_block(x, adjacency, rows, tables, block, store_view)
            embeddings[rows] = self._embed_unseen_block(x[rows], adjacency, rows, tables, block, store_view)
        return embeddings

    @override
    def find_upsert_dependencies(self, view: GraphView, nodes: IndexArray) -> list[IndexArray]:
        # After an upsert, a node's neighbors aggregate it, and it aggregates their changed rows.
        return [block.neighbors.ravel() for _, block in self.iterate_blocks(0, view, nodes)]

    def _build_unseen_lists(self, adjacency: Adjacency, store_view: GraphView) -> NeighborLists:
        """Returns the neighbor lists of the unseen nodes whose edges are in `adjacency`."""
        return NeighborLists(adjacency)

    def _embed_unseen_block(
        self,
        x: FloatArray,
        adjacency: Adjacency,
        rows: IndexArray,
        tables: Sequence[FloatArray],
        block: Block,
        store_view: GraphView,
    ) -> FloatArray:
        options = self._block_options
        if options.sums_weights or not self._aggregates_only_edges:
            # Row i is not stored node i, so no edge is a self-edge.
            block = block._replace(
                degrees=compute_degrees(adjacency, rows, options.sums_weights, with_self=True)
            )
        if self.manifest.reads_in_order:
            block = sort_neighbors(block, store_view.hashes, options.slot_count)
        return self.backend.embed_unseen(x, tables, block)
