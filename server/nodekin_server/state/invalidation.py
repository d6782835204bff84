"""Tracks the stale rows of a store. The model's `Neighborhood` decides which rows a change invalidates."""

import numpy as np

from nodekin_graph.arrays import IndexArray
from nodekin_graph.model.config import SearchLimits
from nodekin_graph.structure.bfs import CombinedGraph, count_search_hops
from nodekin_server.mutable_graph.graph import MutableGraph
from nodekin_server.state.dirty_set import DirtySet


class StaleRows:
    """A dirty set for each level that can be stale. It implements `InvalidationTracker`."""

    def __init__(self, graph: MutableGraph, levels: range, capacity: int, neighbor_limit: int) -> None:
        self.by_level = {level: DirtySet(capacity) for level in levels}
        self.changed_lists = DirtySet(capacity)  # nodes whose lists a distant node's search may have followed
        self._graph = graph
        self._neighbor_limit = neighbor_limit
        self._visited = DirtySet(0)  # empty between calls of `find_search_roots`

    @property
    def size(self) -> int:
        """The number of stale rows, plus the changed lists whose dependents are not yet marked."""
        row_count = sum(dirty_set.size for dirty_set in self.by_level.values())
        return row_count + self.changed_lists.size

    def ensure_node_capacity(self, capacity: int) -> None:
        """Makes the sets accept node indexes below `capacity`."""
        for dirty_set in (*self.by_level.values(), self.changed_lists):
            dirty_set.ensure_node_capacity(capacity)

    def mark(self, level: int, nodes: IndexArray) -> None:
        """Marks the nodes' rows at `level` as stale."""
        self.by_level[level].mark(nodes)

    def mark_with_destinations(self, level: int, nodes: IndexArray) -> None:
        """Marks the rows at `level` of the nodes and of those that aggregate them as direct neighbors."""
        graph = self._graph
        self.by_level[level].mark_with_destinations(
            nodes, graph.neighbors.adjacency, graph.reverse_neighbors.adjacency, self._neighbor_limit
        )

    def queue_changed_lists(self, nodes: IndexArray) -> None:
        """Adds the nodes to `changed_lists`."""
        self.changed_lists.mark(nodes)

    def find_search_roots(self, nodes: IndexArray, limits: SearchLimits, *, must_expand: bool) -> IndexArray:
        """Returns the nodes whose bounded search may visit, or if `must_expand` expand, one of `nodes`.

        This reverse BFS stops at a node whose own search ends before that distance. A search that passes
        through that node includes its whole search, so it also ends early. Only the current graph is needed,
        because a search is unaffected by the change until it reaches the nearest changed list.
        """
        graph, visited_set = self._graph, self._visited
        stored_graph = CombinedGraph(graph.neighbors.adjacency, graph.ids.hashes)
        visited_set.ensure_node_capacity(graph.ids.count)
        visited_set.mark(nodes)
        frontier = visited_set.take_marked()
        visited_groups, root_groups = [frontier], [frontier]
        for hop_count in range(2 if must_expand else 1, limits.hops + 1):
            if not len(frontier):
                break
            visited_set.mark_with_destinations(
                frontier, stored_graph.stored, graph.reverse_neighbors.adjacency, limits.fanout
            )
            frontier = visited_set.take_marked()
            visited_groups.append(frontier)
            if hop_count > limits.min_hops:
                hop_limits = limits._replace(hops=hop_count)
                hop_counts = count_search_hops(stored_graph, frontier, hop_limits, graph.schema.slot_count)
                frontier = frontier[hop_counts == hop_count]
            root_groups.append(frontier)
        visited_set.claim_nodes(np.concatenate(visited_groups))
        return np.concatenate(root_groups)
