"""Sorted neighbor lists that support insertion and removal."""

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links
from nodekin_graph.arrays import BoolArray, FloatArray, HashArray, ensure_capacity
from nodekin_server.mutable_graph.adjacency_kernels import (
    get_link_weights,
    remove_links,
    remove_links_nogil,
    set_links,
)

# A removal of at most this many links keeps the GIL, since reacquiring it can take longer than the removal.
MAX_LINKS_WITH_GIL = 16


class MutableAdjacency:
    """Keeps an adjacency in the order of a full build. A full list moves to the end, with twice the capacity.

    A call with k links sorts them and then shifts each affected list once: O(k log k + those lists' lengths).
    """

    def __init__(self, adjacency: Adjacency, node_count: int) -> None:
        self.adjacency = adjacency
        self._capacities = np.zeros(len(adjacency.starts), np.int32)  # 0 means the list's length.
        last_node = node_count - 1
        self._entry_count = (
            int(adjacency.starts[last_node] + adjacency.lengths[last_node]) if node_count else 0
        )

    def ensure_node_capacity(self, node_count: int) -> None:
        """Ensures that the first `node_count` nodes have lists. New lists are empty."""
        if node_count > len(self._capacities):
            starts, lengths = (ensure_capacity(array, node_count) for array in self.adjacency[:2])
            self.adjacency = self.adjacency._replace(starts=starts, lengths=lengths)
            self._capacities = ensure_capacity(self._capacities, node_count)

    def get_weights(self, links: Links, hashes: HashArray) -> FloatArray:
        """Returns the stored weight of each of `links`, or NaN for one that does not exist."""
        return get_link_weights(*self.adjacency, hashes, *links[:3])

    def set_links(self, links: Links, hashes: HashArray) -> BoolArray:
        """Adds `links` or updates their weights, in order. Returns the mask of those that were new."""
        is_new = np.zeros(len(links.destinations), np.bool_)
        while True:
            entry_count = set_links(
                *self.adjacency, self._capacities, self._entry_count, hashes, *links, is_new
            )
            if entry_count <= len(self.adjacency.neighbors):
                self._entry_count = entry_count
                return is_new
            self.adjacency = Adjacency(
                *self.adjacency[:2], *(ensure_capacity(array, entry_count) for array in self.adjacency[2:])
            )

    def remove_links(self, links: Links, hashes: HashArray) -> BoolArray:
        """Removes `links`, and returns the mask of those that existed."""
        kernel = remove_links if len(links.destinations) <= MAX_LINKS_WITH_GIL else remove_links_nogil
        return kernel(*self.adjacency, self._capacities, hashes, *links[:3])
