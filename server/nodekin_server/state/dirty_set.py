"""A set of nodes whose rows are stale."""

import numpy as np

from nodekin_graph.adjacency import Adjacency, find_slot_end
from nodekin_graph.arrays import Array, BoolArray, IndexArray, ensure_capacity, jit, jit_nogil


class DirtySet:
    """The stale nodes of one level. Marking is idempotent, so `size` never exceeds the node count."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._is_stale: BoolArray = np.zeros(capacity, np.bool_)
        self._newly_marked: list[IndexArray] = []

    def ensure_node_capacity(self, capacity: int) -> None:
        """Makes the set accept node indexes below `capacity`."""
        self._is_stale = ensure_capacity(self._is_stale, capacity)

    def mark(self, nodes: IndexArray) -> None:
        """Adds the nodes to the set."""
        self._record_marked(_set_flags(self._is_stale, nodes, True))

    def mark_with_destinations(
        self, nodes: IndexArray, adjacency: Adjacency, reverse_adjacency: Adjacency, neighbor_limit: int
    ) -> None:
        """Adds the nodes, and the destinations that aggregate one of them within `neighbor_limit`."""
        self._record_marked(
            _mark_destinations(self._is_stale, nodes, *reverse_adjacency[:3], *adjacency[:4], neighbor_limit)
        )

    def take_marked(self) -> IndexArray:
        """Returns the nodes marked since the last call, sorted. They remain stale until they are claimed."""
        node_batches, self._newly_marked = self._newly_marked, []
        return np.sort(np.concatenate(node_batches)) if node_batches else np.empty(0, np.int64)

    def claim_nodes(self, nodes: IndexArray) -> IndexArray:
        """Removes and returns the distinct stale nodes among `nodes`. The caller must recompute them."""
        claimed_nodes = _set_flags(self._is_stale, nodes, False)
        self.size -= len(claimed_nodes)
        return claimed_nodes

    def _record_marked(self, nodes: IndexArray) -> None:
        if node_count := len(nodes):
            self._newly_marked.append(nodes)
            self.size += node_count


@jit
def _set_flags(flags: BoolArray, nodes: IndexArray, value: bool) -> IndexArray:
    """Sets the nodes' flags to `value`, and returns the nodes whose flag changed."""
    changed_nodes, changed_count = np.empty(len(nodes), np.int64), 0
    for node in nodes:
        if flags[node] != value:
            flags[node] = value
            changed_nodes[changed_count] = node
            changed_count += 1
    return changed_nodes[:changed_count].copy()


@jit
def _is_within_limit(
    neighbors: Array, slots: Array, start: int, length: int, neighbor_limit: int, node: int
) -> bool:
    """Returns whether `node`, a member of the list, is in a slot's first `neighbor_limit` entries."""
    if length <= neighbor_limit:
        return True
    slot_start = start
    while slot_start < start + length:
        slot_end = find_slot_end(slots, slot_start, start + length)
        for entry in range(slot_start, min(slot_end, slot_start + neighbor_limit)):
            if neighbors[entry] == node:
                return True
        slot_start = slot_end
    return False


@jit_nogil
def _mark_destinations(
    is_stale: BoolArray,
    nodes: IndexArray,
    reverse_starts: IndexArray,
    reverse_lengths: Array,
    destinations: Array,
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    neighbor_limit: int,
) -> IndexArray:
    """Flags the nodes and the destinations that aggregate them, and returns those that were not yet stale."""
    max_marked_count = len(nodes)
    for node in nodes:
        max_marked_count += reverse_lengths[node]
    marked_nodes, marked_count = np.empty(min(max_marked_count, len(is_stale)), np.int64), 0
    for node in nodes:
        start = reverse_starts[node]
        for entry in range(start - 1, start + reverse_lengths[node]):  # the first iteration is for the node
            destination = node if entry < start else destinations[entry]
            if not is_stale[destination] and (
                destination == node
                or _is_within_limit(
                    neighbors, slots, starts[destination], lengths[destination], neighbor_limit, node
                )
            ):
                is_stale[destination] = True
                marked_nodes[marked_count] = destination
                marked_count += 1
    return marked_nodes[:marked_count].copy()
