"""Graph transformers, in which each layer aggregates a node's attention set."""

from collections.abc import Iterator
from typing import override

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import IndexArray, split_range
from nodekin_graph.backends.base import Backend
from nodekin_graph.blocks import Block, NeighborLists, iterate_blocks
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighbor_order import sort_neighbors
from nodekin_graph.neighborhoods.base import InvalidationTracker
from nodekin_graph.neighborhoods.local import LocalNeighborhood
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_graph.structure.attention_sets import build_attention_sets
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.encodings import StructuralEncoder

SETS_PER_CHUNK = 8192
SCRATCH_VALUES_PER_ENTRY = 16  # an estimate of the temporary values for one entry of a set


class AttentionNeighborhood(LocalNeighborhood):
    """Computes like a local model whose lists are attention sets. Sets are built on demand, never stored."""

    _aggregates_only_edges = False

    def __init__(self, manifest: Manifest, backend: Backend, encodings: StructuralEncoder | None) -> None:
        super().__init__(manifest, backend, encodings)
        limits = manifest.structure.sets
        assert limits is not None
        self.uses_structure = True
        self.scratch_width = SCRATCH_VALUES_PER_ENTRY * limits.size
        self._depends_on_distant_lists = True
        # A search's first hop uses the neighbor limit, not the fan-out. A reverse search therefore stops one
        # hop short, and `mark_with_destinations` takes that hop.
        self._reverse_limits = limits._replace(hops=limits.hops - 1)

    @classmethod
    @override
    def supports_manifest(cls, manifest: Manifest) -> bool:
        return manifest.structure.sets is not None

    @override
    def get_neighbor_lists(self, view: GraphView, nodes: IndexArray) -> tuple[NeighborLists, IndexArray]:
        if not view.is_stored:  # `expand_request_view` has already built the sets
            return super().get_neighbor_lists(view, nodes)
        attention_sets = build_attention_sets(
            self.manifest, CombinedGraph(view.adjacency, view.hashes), nodes
        )
        return attention_sets, np.arange(len(nodes))

    @override
    def iterate_blocks(
        self, layer: int, view: GraphView, nodes: IndexArray
    ) -> Iterator[tuple[IndexArray, Block]]:
        options = self._request_options[layer]  # the neighbor limit was applied when the sets were built
        for start, stop in split_range(0, len(nodes), SETS_PER_CHUNK):
            attention_sets, set_indexes = self.get_neighbor_lists(view, nodes[start:stop])
            for chunk_positions, block in iterate_blocks(attention_sets, set_indexes, options):
                positions = chunk_positions + start
                block = block._replace(degrees=view.compute_degrees(nodes[positions], self.manifest))
                if self.manifest.reads_in_order:
                    block = sort_neighbors(block, view.hashes, options.slot_count)
                yield positions, block

    @override
    def expand_request_view(
        self,
        view: GraphView,
        stored_nodes: IndexArray,
        graph: CombinedGraph,
        targets: IndexArray | None,
        graph_sizes: IndexArray | None,
    ) -> tuple[GraphView, IndexArray]:
        row_count = len(view.adjacency.starts)
        if targets is None or graph_sizes is not None:
            all_rows = -1 - np.arange(row_count)
            attention_sets, extra_channels = build_attention_sets(
                self.manifest, graph, all_rows, graph_sizes=graph_sizes
            )
        else:
            attention_sets, extra_channels = self._build_required_sets(graph, np.unique(targets))
        members = attention_sets.neighbors
        stored_members = np.unique(members[members >= 0]).astype(np.int64)
        table_rows = np.where(members < 0, -1 - members, row_count + np.searchsorted(stored_members, members))
        adjacency = attention_sets._replace(neighbors=table_rows.astype(np.int32))
        hashes = np.concatenate([view.hashes[:row_count], graph.stored_hashes[stored_members]])
        return view._replace(
            adjacency=adjacency, hashes=hashes, extra_channels=extra_channels
        ), stored_members

    @override
    def invalidate_list_dependents(self, tracker: InvalidationTracker, relinked: IndexArray) -> None:
        super().invalidate_list_dependents(tracker, relinked)
        roots = tracker.find_search_roots(relinked, self._reverse_limits, must_expand=True)
        for level in range(1, len(self._widths)):
            tracker.mark_with_destinations(level, roots)

    @override
    def invalidate_row_dependents(self, tracker: InvalidationTracker, level: int, nodes: IndexArray) -> None:
        roots = tracker.find_search_roots(nodes, self._reverse_limits, must_expand=False)
        tracker.mark_with_destinations(level + 1, roots)

    @override
    def _build_unseen_lists(self, adjacency: Adjacency, store_view: GraphView) -> NeighborLists:
        graph = CombinedGraph(store_view.adjacency, store_view.hashes, adjacency)
        return build_attention_sets(self.manifest, graph, -1 - np.arange(len(adjacency.starts)))

    def _build_required_sets(self, graph: CombinedGraph, targets: IndexArray) -> NeighborLists:
        """Returns a set for each request row. It is empty if the distinct `targets` do not depend on it."""
        rows = targets
        attention_sets, extra_channels = build_attention_sets(self.manifest, graph, -1 - rows)
        for _ in range(self.manifest.architecture.layers - 1):
            reached_rows = np.union1d(rows, -1 - attention_sets.neighbors[attention_sets.neighbors < 0])
            if len(reached_rows) > len(rows):
                rows = reached_rows
                attention_sets, extra_channels = build_attention_sets(self.manifest, graph, -1 - rows)
        starts, lengths = np.zeros_like(graph.request.starts), np.zeros_like(graph.request.lengths)
        starts[rows], lengths[rows] = attention_sets.starts, attention_sets.lengths
        return NeighborLists(attention_sets._replace(starts=starts, lengths=lengths), extra_channels)
