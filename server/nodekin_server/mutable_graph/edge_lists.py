"""A mutable set of edges, stored as neighbor lists in both directions."""

from collections.abc import Sequence

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, get_links
from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.graph import Edges, Graph
from nodekin_graph.ids import IdTable
from nodekin_graph.schema import Channel, Schema
from nodekin_server.commands import Pairs
from nodekin_server.mutable_graph.adjacency import MutableAdjacency


class EdgeLists:
    """`neighbors` lists the nodes that each node aggregates from. `reverse_neighbors` is its transpose."""

    def __init__(self, schema: Schema, ids: IdTable, directions: Sequence[Adjacency]) -> None:
        """`directions` is the result of `build_directions`."""
        self._schema = schema
        self._ids = ids
        self._directions = [MutableAdjacency(adjacency, ids.count) for adjacency in directions]
        self.neighbors = self._directions[0]
        self.reverse_neighbors = self._directions[-1]  # The same object if the graph is undirected.

    def ensure_node_capacity(self, node_count: int) -> None:
        """Ensures that the first `node_count` nodes have lists."""
        for direction in self._directions:
            direction.ensure_node_capacity(node_count)

    def count_links(self, nodes: IndexArray) -> IndexArray:
        """Returns the number of links that `get_links` gives for each node."""
        return np.asarray(
            sum(direction.adjacency.lengths[nodes].astype(np.int64) for direction in self._directions)
        )

    def get_links(self, nodes: IndexArray) -> Links:
        """Returns the other end of each incident edge, in either direction. Destinations index `nodes`."""
        return Links.concatenate([get_links(direction.adjacency, nodes) for direction in self._directions])

    def get_incident_pairs(self, nodes: IndexArray) -> Pairs:
        """Returns every edge that has one of `nodes` at either end."""
        links_by_direction = [get_links(direction.adjacency, nodes) for direction in self._directions]
        forward_links, *transposed_links = (
            links._replace(destinations=nodes[links.destinations]) for links in links_by_direction
        )
        links = Links.concatenate([forward_links, *(links.reverse() for links in transposed_links)])
        channels = self._schema.channel_by_slot[self._ids.types[links.destinations], links.slots]
        pairs = Pairs(links.destinations, links.neighbors, channels, links.weights)
        # In reverse order, so that removing them shifts no entry of a hub's list.
        return pairs.select(np.arange(len(channels))[::-1])

    def get_weights(self, pairs: Pairs) -> FloatArray:
        """Returns the stored weight of each edge, or NaN for one that does not exist."""
        slots = self._schema.slots.take(pairs.channels)
        links = Links(pairs.destinations, pairs.neighbors, slots, pairs.weights)
        return self.neighbors.get_weights(links, self._ids.hashes)

    def update_edges(self, pairs: Pairs, add: bool) -> Array:
        """Adds or removes both directions of each edge. Returns the channels of those added or removed."""
        if not len(pairs.destinations):
            return pairs.channels
        schema, hashes = self._schema, self._ids.hashes
        update_links = MutableAdjacency.set_links if add else MutableAdjacency.remove_links
        links = Links(pairs.destinations, pairs.neighbors, schema.slots.take(pairs.channels), pairs.weights)
        reversed_links = Links(
            pairs.neighbors, pairs.destinations, schema.mirror_slots.take(pairs.channels), pairs.weights
        )
        if schema.directed:
            is_changed = update_links(self.neighbors, links, hashes)
            update_links(self.reverse_neighbors, reversed_links, hashes)
        else:  # Each link is next to its reverse, so that (a, b) and a later (b, a) agree on the weight.
            is_changed = update_links(
                self.neighbors, Links(*map(_interleave_arrays, links, reversed_links)), hashes
            )[::2]
        return pairs.channels[is_changed]

    def to_edges(self, nodes_by_type: list[IndexArray], new_indexes: IndexArray) -> list[Edges]:
        """Returns the edges by relation, in `new_indexes`. `nodes_by_type` has every live node."""
        return [
            self._collect_edges(channel, nodes_by_type[channel.destination], new_indexes)
            for channel in self._schema.channels
            if channel.forward
        ]

    def _collect_edges(self, channel: Channel, nodes: IndexArray, new_indexes: IndexArray) -> Edges:
        """Returns each edge of a forward channel once. `nodes` are all the live nodes of its target type."""
        links = get_links(self.neighbors.adjacency, nodes)
        edges = Edges(new_indexes[links.neighbors], new_indexes[nodes][links.destinations], links.weights)
        mask = links.slots == channel.slot
        if self._schema.is_symmetric(self._schema.relations[channel.relation]):
            mask &= edges.sources <= edges.targets
        return edges.select(mask)


def build_directions(graph: Graph) -> list[Adjacency]:
    """Returns the graph's neighbor lists and, if it is directed, their transpose."""
    return [graph.build_adjacency(), *([graph.build_reversed_adjacency()] if graph.schema.directed else [])]


def _interleave_arrays(even_elements: Array, odd_elements: Array) -> Array:
    interleaved = np.empty(2 * len(even_elements), even_elements.dtype)
    interleaved[::2], interleaved[1::2] = even_elements, odd_elements
    return interleaved
