"""Reads the links between a ranker's two node types from the neighbor lists of a graph.

A *query* is a node of the predicted channel's destination type, and an *item* is one of its neighbor type.
In a graph with one type, every node is both. A link of the predicted relation is a *target* link, and a link
of another relation between the same types is an *auxiliary* link.
"""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, find_slot_end
from nodekin_graph.arrays import Array, IndexArray, jit_inline
from nodekin_graph.events import Events
from nodekin_graph.schema import Channel, Schema

UNRELATED, AUXILIARY, TARGET = range(3)  # the kinds of link


class SlotKinds(NamedTuple):
    """The kind of link in each slot of a query's list and of an item's list, and of each relation."""

    of_queries: Array
    of_items: Array
    of_relations: Array

    @classmethod
    def from_channel(cls, schema: Schema, channel: Channel) -> SlotKinds:
        """Returns the kinds for a ranker that predicts `channel`."""
        kinds = cls(*np.zeros((3, 256), np.uint8))
        for index, other in enumerate(schema.channels):
            if other.is_parallel_to(channel):
                kind = TARGET if other == channel else AUXILIARY
                kinds.of_queries[other.slot] = kind
                kinds.of_items[schema.mirror_slots[index]] = kind
                kinds.of_relations[other.relation] = kind
        return kinds


class Interactions(NamedTuple):
    """Events between queries and items."""

    queries: IndexArray
    items: IndexArray
    kinds: Array  # uint8
    times: Array

    @classmethod
    def from_events(cls, schema: Schema, channel: Channel, kinds: SlotKinds, events: Events) -> Interactions:
        """Returns the target and auxiliary `events` in order. A symmetric event counts in both directions."""
        ends = (events.targets, events.sources) if channel.forward else (events.sources, events.targets)
        interactions = cls(*ends, kinds.of_relations[events.relations], events.times)
        is_related = (interactions.kinds != UNRELATED) & (events.sources != events.targets)
        interactions = interactions if is_related.all() else interactions.select(is_related)
        if not schema.is_symmetric(schema.relations[channel.relation]):
            return interactions
        return cls._make(np.column_stack(pair).ravel() for pair in zip(interactions, interactions.reverse()))

    def reverse(self) -> Interactions:
        """Returns the events with their queries and items swapped."""
        return self._replace(queries=self.items, items=self.queries)

    def select(self, selector: Array | slice) -> Interactions:
        """Returns the events that a mask, an index array or a slice selects."""
        return Interactions._make(column[selector] for column in self)


@jit_inline
def sample_neighbors(
    adjacency: Adjacency, slot_kinds: Array, node: int, neighbors: IndexArray, kinds: Array
) -> tuple[int, int, int]:
    """Fills `neighbors` and `kinds` with a sample of a node's target and auxiliary links.

    Returns the sample's size, the number of such links and the number of target links. A stored list is
    ordered by a hash, so a prefix of each slot is a uniform sample that every replica agrees on.
    """
    list_start = adjacency.starts[node]
    list_end = list_start + adjacency.lengths[node]
    link_count = target_count = sample_size = 0
    for is_sampling in (False, True):
        start = list_start
        while start < list_end:
            end = find_slot_end(adjacency.slots, start, list_end)
            kind = slot_kinds[adjacency.slots[start]]
            if kind != UNRELATED and not is_sampling:
                link_count += end - start
                target_count += (end - start) * (kind == TARGET)
            elif kind != UNRELATED:
                slot_size = min(end - start, -(-len(neighbors) * (end - start) // link_count))
                for entry in range(start, start + min(slot_size, len(neighbors) - sample_size)):
                    neighbors[sample_size], kinds[sample_size] = adjacency.neighbors[entry], kind
                    sample_size += 1
            start = end
    return sample_size, link_count, target_count
