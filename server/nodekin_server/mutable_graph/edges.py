"""The edges of a mutable graph: those that layers aggregate, and those below `min_weight`."""

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.graph import MAX_WEIGHT
from nodekin_graph.ids import IdTable
from nodekin_graph.schema import Schema
from nodekin_server.commands import Pairs
from nodekin_server.mutable_graph.edge_lists import EdgeLists


class MutableEdges:
    """Keeps each edge in `included` or in `excluded`, according to its weight.

    `counts`, which is by relation, and the counts that the methods return cover only `included`.
    """

    def __init__(
        self,
        schema: Schema,
        ids: IdTable,
        edge_counts: list[int],
        included_directions: list[Adjacency],
        excluded_directions: list[Adjacency],
    ) -> None:
        """`excluded_directions` is an empty list if no relation has a `min_weight`."""
        self._schema = schema
        self.counts = np.array(edge_counts, np.int64)
        self.included = EdgeLists(schema, ids, included_directions)
        self.excluded = EdgeLists(schema, ids, excluded_directions) if excluded_directions else None
        self.edge_sets = [self.included, self.excluded] if self.excluded else [self.included]

    def ensure_node_capacity(self, node_count: int) -> None:
        """Ensures that the first `node_count` nodes have lists."""
        for edges in self.edge_sets:
            edges.ensure_node_capacity(node_count)

    def count_links(self, nodes: IndexArray) -> IndexArray:
        """Returns the number of links that `get_links` gives for each node."""
        return np.asarray(sum(edges.count_links(nodes) for edges in self.edge_sets))

    def get_links(self, nodes: IndexArray) -> Links:
        """Returns the other end of each incident edge, including those below `min_weight`."""
        return Links.concatenate([edges.get_links(nodes) for edges in self.edge_sets])

    def contains_edges(self, pairs: Pairs) -> BoolArray:
        """Returns the mask of the edges that exist, including those below `min_weight`."""
        return ~np.isnan(self._get_weights(pairs))

    def add_stored_weights(self, increments: Pairs) -> Pairs:
        """Returns each edge once, with its stored weight plus its `increments`, which have one relation."""
        _, first_indexes, edge_indexes = np.unique(
            self._compute_keys(increments), return_index=True, return_inverse=True
        )
        pairs = increments.select(first_indexes)
        total_weights = np.bincount(edge_indexes, increments.weights, len(first_indexes))
        total_weights = total_weights + np.nan_to_num(self._get_weights(pairs))
        return pairs._replace(weights=total_weights.clip(-MAX_WEIGHT, MAX_WEIGHT).astype(np.float32))

    def set_edges(self, pairs: Pairs) -> tuple[int, int]:
        """Adds edges or replaces their weights. Returns the numbers of edges added and removed."""
        removed_count = 0
        if self.excluded:
            pairs, removed_count = self._exclude_edges(pairs, self.excluded)
        return self._update_included_edges(pairs, add=True), removed_count

    def remove_edges(self, pairs: Pairs) -> int:
        """Removes `pairs`, and returns the number of edges removed from `included`."""
        if self.excluded:
            self.excluded.update_edges(pairs, add=False)
        return self._update_included_edges(pairs, add=False)

    def remove_incident_edges(self, nodes: IndexArray) -> tuple[Pairs, int]:
        """Removes every edge of `nodes`. Returns the included pairs, with duplicates, and the edge count."""
        if self.excluded:
            self.excluded.update_edges(self.excluded.get_incident_pairs(nodes), add=False)
        pairs = self.included.get_incident_pairs(nodes)
        return pairs, self._update_included_edges(pairs, add=False)

    def _get_weights(self, pairs: Pairs) -> FloatArray:
        """Returns the stored weight of each edge, or NaN for one that does not exist."""
        weights = self.included.get_weights(pairs)
        return np.fmax(weights, self.excluded.get_weights(pairs)) if self.excluded else weights

    def _compute_keys(self, pairs: Pairs) -> IndexArray:
        """Returns an integer for each of `pairs`, which identifies the edge within its relation."""
        first_nodes, second_nodes = pairs[:2] if self._schema.directed else np.sort(pairs[:2], axis=0)
        return np.asarray((first_nodes << 32) | second_nodes)

    def _exclude_edges(self, pairs: Pairs, excluded_edges: EdgeLists) -> tuple[Pairs, int]:
        """Moves the pairs below `min_weight` to `excluded_edges`, and removes the other pairs from it.

        Returns those other pairs, and the number of aggregated edges that were removed.
        """
        # The last weight of an edge decides which of the two sets holds it.
        keys = np.stack([self._compute_keys(pairs), self._schema.channel_relations[pairs.channels]])
        _, reversed_indexes = np.unique(keys[:, ::-1], axis=1, return_index=True)
        pairs = pairs.select(len(pairs.destinations) - 1 - reversed_indexes)
        is_excluded = pairs.weights < self._schema.min_weights[pairs.channels]
        included_pairs, excluded_pairs = pairs.select(~is_excluded), pairs.select(is_excluded)
        excluded_edges.update_edges(included_pairs, add=False)
        excluded_edges.update_edges(excluded_pairs, add=True)
        return included_pairs, self._update_included_edges(excluded_pairs, add=False)

    def _update_included_edges(self, pairs: Pairs, add: bool) -> int:
        """Adds or removes aggregated edges, and returns the number added or removed."""
        channels = self.included.update_edges(pairs, add)
        if len(channels):
            changed_counts = np.bincount(
                self._schema.channel_relations.take(channels), minlength=len(self.counts)
            )
            self.counts += changed_counts if add else -changed_counts
        return len(channels)
