"""An immutable graph in memory: ids, raw feature columns and edges."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from nodekin_graph.adjacency import Adjacency, Links, build_stored_adjacency
from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray, jit
from nodekin_graph.events import Events
from nodekin_graph.ids import IdTable
from nodekin_graph.labels import Labels
from nodekin_graph.schema import Channel, Schema
from nodekin_graph.tombstones import NO_TOMBSTONES, Tombstones

MAX_WEIGHT = 1e30  # sums of weights must stay finite in float32


class Edges(NamedTuple):
    """The edges of one relation, as node indexes."""

    sources: IndexArray
    targets: IndexArray
    weights: FloatArray

    @classmethod
    def concatenate(cls, parts: list[Edges]) -> Edges:
        """Returns the edges of all `parts` in order. A single part is returned without a copy."""
        empty_edges = cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
        return parts[0] if len(parts) == 1 else cls._make(map(np.concatenate, zip(empty_edges, *parts)))

    def select(self, selector: Array | slice) -> Edges:
        """Returns the edges that `selector`, a mask, an index array or a slice, selects."""
        return Edges(self.sources[selector], self.targets[selector], self.weights[selector])


@dataclass(frozen=True)
class Graph:
    """Nodes, numbered consecutively by type, with their raw feature values and edges."""

    schema: Schema
    ids: IdTable
    bounds: list[int]  # type t has the nodes in range(bounds[t], bounds[t + 1])
    columns: list[pa.Table]  # by type: one row for each of its first nodes; later nodes have no values
    edges: list[Edges]  # by relation, without duplicates
    listed_counts: tuple[int, ...] = ()  # by type: the number of leading nodes that came from node tables
    held_out: BoolArray | None = None  # the nodes that training must not use
    labels: Labels | None = None
    # If `schema.keeps_events`: the distinct events in time order. Each one's pair is in `edges` or in
    # `excluded_edges`. An edge from a table without times has no event.
    events: Events | None = None
    groups: IndexArray | None = None  # in tables of many small graphs: each node's graph index, from 0
    # By relation: the edges below its `min_weight`. No layer aggregates them, but they exclude hits.
    excluded_edges: dict[int, Edges] = field(default_factory=dict)
    tombstones: Tombstones = NO_TOMBSTONES  # the deletions, if the graph comes from a store

    @property
    def count(self) -> int:
        """The number of nodes."""
        return self.ids.count

    def with_edges(self, edges: list[Edges]) -> Graph:
        """Returns a copy whose edges are replaced. It keeps all `events`."""
        return replace(self, edges=edges)

    def to_excluded_graph(self) -> Graph:
        """Returns the same nodes with only the edges below `min_weight`."""
        relation_indexes = range(len(self.schema.relations))
        return self.with_edges(
            [self.excluded_edges.get(index) or Edges.concatenate([]) for index in relation_indexes]
        )

    def with_events(self, events: Events) -> Graph:
        """Returns a copy with `events`, which are in time order, and with the edges derived from them.

        A temporal graph has one edge of weight 1 for each pair that has an event. In any other graph,
        `events` must be a subset of its events: an edge that loses all of its events is removed, and the
        other edges keep their weights.
        """
        edges, excluded_edges = [], {}
        for index, relation in enumerate(self.schema.relations):
            symmetric = self.schema.is_symmetric(relation)
            rows = _select_event_rows(events, index)
            if self.schema.temporal or self.events is None:
                edges.append(merge_duplicate_edges(rows, False, symmetric))
                continue
            previous_rows = _select_event_rows(self.events, index)
            removed_pairs = np.setdiff1d(
                _compute_pair_keys(previous_rows.sources, previous_rows.targets, symmetric),
                _compute_pair_keys(rows.sources, rows.targets, symmetric),
            )
            edges.append(_remove_pairs(self.edges[index], removed_pairs, symmetric))
            if index in self.excluded_edges:
                excluded_edges[index] = _remove_pairs(self.excluded_edges[index], removed_pairs, symmetric)
        return replace(self, edges=edges, excluded_edges=excluded_edges, events=events)

    def select_nodes(self, visible: BoolArray) -> Graph:
        """Returns the same nodes with only the edges and events whose two endpoints are `visible`."""
        if visible.all():
            return self
        edges = [edges.select(visible[edges.sources] & visible[edges.targets]) for edges in self.edges]
        if (events := self.events) is not None:
            events = events.select(visible[events.sources] & visible[events.targets])
        return replace(self.with_edges(edges), events=events)

    def get_main_channel(self) -> Channel:
        """Returns the channel of the default prediction task, whose destinations query their neighbors.

        It belongs to the relation with the most edges, and is that relation's primary channel if it has one.
        """
        return max(
            self.schema.channels,
            key=lambda channel: (len(self.edges[channel.relation].sources), channel.is_primary),
        )

    def hash_held_out_nodes(self) -> str:
        """Returns a hash of the set of held-out nodes, or "" if `held_out` is None."""
        hashes = self.ids.hashes[: self.count]
        return "" if self.held_out is None else xxhash.xxh3_64_hexdigest(np.sort(hashes[self.held_out]).data)

    def get_linked_mask(self) -> BoolArray:
        """Returns a mask of the nodes that have at least one edge."""
        is_linked = np.zeros(self.count, np.bool_)
        for edges in self.edges:
            is_linked[edges.sources] = is_linked[edges.targets] = True
        return is_linked

    def build_adjacency(self) -> Adjacency:
        """Builds, for each node, the list of the neighbors that it aggregates from."""
        return build_stored_adjacency(
            convert_edges_to_links(self.schema, self.edges), self.ids.hashes[: self.count]
        )

    def build_reversed_adjacency(self) -> Adjacency:
        """Builds, for each node, the list of the nodes that aggregate from it.

        In an undirected graph these are its neighbors.
        """
        return build_stored_adjacency(
            convert_edges_to_links(self.schema, self.edges).reverse(), self.ids.hashes[: self.count]
        )


def convert_edges_to_links(schema: Schema, edges: list[Edges]) -> Links:
    """Returns a link from each edge's target to its source, and in an undirected graph also the reverse."""
    link_chunks = []
    for channel in schema.channels:
        sources, targets, weights = edges[channel.relation]
        directions = [(targets, sources, weights) if channel.forward else (sources, targets, weights)]
        if schema.is_symmetric(schema.relations[channel.relation]):
            is_not_loop = sources != targets
            directions.append((sources[is_not_loop], targets[is_not_loop], weights[is_not_loop]))
        for destinations, neighbors, link_weights in directions:
            slots = np.full(len(destinations), channel.slot, np.uint8)
            link_chunks.append(Links(destinations, neighbors, slots, link_weights))
    return Links.concatenate(link_chunks)


def merge_duplicate_edges(rows: Edges, weighted: bool, symmetric: bool) -> Edges:
    """Returns one edge for each pair in `rows`, sorted by pair. Its weight is the sum if `weighted`, else 1.

    If `symmetric`, the rows (a, b, w) and (b, a, w) describe one edge, and w is counted once.
    """
    pairs = _compute_pair_keys(rows.sources, rows.targets, symmetric)
    if not weighted:
        pairs.sort()
        if (pairs[1:] == pairs[:-1]).any():
            pairs = pairs[_find_run_starts(pairs)]
        sources = pairs >> 32
        targets = np.bitwise_and(pairs, 0xFFFFFFFF, out=pairs)
        return Edges(sources, targets, np.ones(len(pairs), np.float32))
    if not len(pairs):
        return rows
    order = np.lexsort((rows.weights, pairs))
    is_reversed = (pairs >> 32 != rows.sources)[order]
    pairs, weights = pairs[order], rows.weights[order]
    # Rows with the same pair and weight count as often as they occur in their more frequent direction.
    run_starts = _find_run_starts(pairs, weights)
    reversed_counts = np.add.reduceat(is_reversed.astype(np.int64), run_starts)
    occurrence_counts = np.maximum(reversed_counts, np.diff(run_starts, append=len(pairs)) - reversed_counts)
    pairs = pairs[run_starts]
    pair_starts = _find_run_starts(pairs)
    weight_sums = np.add.reduceat(weights[run_starts].astype(np.float64) * occurrence_counts, pair_starts)
    return Edges(pairs[pair_starts] >> 32, pairs[pair_starts] & 0xFFFFFFFF, weight_sums.astype(np.float32))


def select_max_by_key(rows: Edges, keys: Array | None, symmetric: bool) -> Edges:
    """Returns the edges of `merge_duplicate_edges`, each with the weight of its row with the largest key.

    If the `keys` are equal or None, the last row is selected.
    """
    pairs = _compute_pair_keys(rows.sources, rows.targets, symmetric)
    order = np.lexsort((pairs,) if keys is None else (keys, pairs))[::-1]
    selected_rows = order[_find_run_starts(pairs[order])][::-1]
    pairs = pairs[selected_rows]
    return Edges(pairs >> 32, pairs & 0xFFFFFFFF, rows.weights[selected_rows])


def find_edge_indexes(edges: Edges, sources: IndexArray, targets: IndexArray, symmetric: bool) -> IndexArray:
    """Returns the first index in `edges` of each (source, target) pair, all of which must occur there."""
    pairs = _compute_pair_keys(edges.sources, edges.targets, symmetric)
    order = np.argsort(pairs, kind="stable")
    return order[np.searchsorted(pairs[order], _compute_pair_keys(sources, targets, symmetric))]


def _select_event_rows(events: Events, relation_index: int) -> Edges:
    """Returns a row of weight 1 for each event of one relation."""
    relation_events = events.select(events.relations == relation_index)
    return Edges(
        relation_events.sources, relation_events.targets, np.ones(len(relation_events.times), np.float32)
    )


def _remove_pairs(edges: Edges, pair_keys: IndexArray, symmetric: bool) -> Edges:
    return edges.select(~np.isin(_compute_pair_keys(edges.sources, edges.targets, symmetric), pair_keys))


@jit
def _compute_pair_keys(sources: IndexArray, targets: IndexArray, symmetric: bool) -> IndexArray:
    """Returns (source << 32) | target for each edge. If `symmetric`, the smaller index is the source."""
    keys = np.empty(len(sources), np.int64)
    for i, (source, target) in enumerate(zip(sources, targets)):
        keys[i] = (min(source, target) << 32) | max(source, target) if symmetric else (source << 32) | target
    return keys


def _find_run_starts(*columns: Array) -> IndexArray:
    """Returns the index of each row that differs from the previous row in any of `columns`."""
    is_start = np.zeros(len(columns[0]), np.bool_)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(is_start)
