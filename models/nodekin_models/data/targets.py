"""The relation that a model predicts, and the pairs of nodes that are held out with all of their edges.

Serving excludes a query's neighbors in every relation from its hits. A pair can therefore be predicted only
while it has no edge at all: a held-out purchase must be removed with the view of the same item.
"""

import numpy as np

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph, merge_duplicate_edges
from nodekin_graph.sampling import LinkSplit, split_links
from nodekin_graph.schema import Channel, Schema

PRIOR_PAIR_COUNT = 10  # a node's target rate is smoothed with this many pairs at the mean rate


def find_relation(schema: Schema, name: str) -> int:
    """Returns the index of the relation that NAME or SOURCE:NAME:TARGET identifies. Raises InputError."""
    matches = [relation for relation in schema.relations if name in (relation.name, str(relation))]
    if len(matches) != 1:
        raise InputError(
            f"--target-relation {quote_value(name)} matches {len(matches)} relations; expected the name or "
            f"the SOURCE:NAME:TARGET of one of {format_list(matches or schema.relations, 20)}"
        )
    return schema.relations.index(matches[0])


def get_target_channel(graph: Graph, target_relation: str | None) -> Channel:
    """Returns the channel to predict: that of `target_relation`, or by default of the largest relation."""
    if target_relation is None:
        return graph.get_main_channel()
    relation = find_relation(graph.schema, target_relation)
    edges = graph.edges[relation]
    if not (edges.sources != edges.targets).any():
        raise InputError(
            f"--target-relation {quote_value(target_relation)} has no edge between two different nodes, "
            "so there is nothing to predict; choose another relation"
        )
    channels = (channel for channel in graph.schema.channels if channel.relation == relation)
    return max(channels, key=lambda channel: channel.is_primary)


def get_parallel_slots(schema: Schema, channel: Channel) -> list[int]:
    """Returns the slots of the channels with the types and the direction of `channel`, including its own."""
    return [other_channel.slot for other_channel in schema.channels if other_channel.is_parallel_to(channel)]


def merge_parallel_relations(graph: Graph, relation_index: int) -> Graph:
    """Returns a graph in which one relation has the pairs of every relation between the same two types."""
    schema, edges = graph.schema, list(graph.edges)
    rows = Edges.concatenate([edges[index] for index in _list_parallel_relations(schema, relation_index)])
    edges[relation_index] = merge_duplicate_edges(
        rows, False, schema.is_symmetric(schema.relations[relation_index])
    )
    return graph.with_edges(edges)


def merge_parallel_events(schema: Schema, events: Events, target_relation: str | None) -> Events:
    """Moves the events between the two types of `target_relation`, if it is set, into that relation.

    Negative samples from the result include the nodes that have no event in `target_relation`.
    """
    if target_relation is None:
        return events
    relation = find_relation(schema, target_relation)
    is_parallel = np.isin(events.relations, _list_parallel_relations(schema, relation))
    return events._replace(relations=np.where(is_parallel, relation, events.relations))


def _list_parallel_relations(schema: Schema, relation_index: int) -> list[int]:
    end_types = [(relation.source, relation.target) for relation in schema.relations]
    return [index for index, types in enumerate(end_types) if types == end_types[relation_index]]


def get_channel_links(graph: Graph, channel: Channel) -> tuple[IndexArray, IndexArray]:
    """Returns the destination and the neighbor of each of the channel's links, without self-edges."""
    edges = graph.edges[channel.relation]
    sources, targets = edges.select(edges.sources != edges.targets)[:2]
    if graph.schema.is_symmetric(graph.schema.relations[channel.relation]):
        return np.concatenate([sources, targets]), np.concatenate([targets, sources])
    return (targets, sources) if channel.forward else (sources, targets)


def estimate_target_rates(graph: Graph, channel: Channel) -> FloatArray:
    """Returns, for each node, the probability that a link to it in a parallel relation is also in `channel`.

    For views and purchases, this is each item's conversion rate.
    """
    target_counts, pair_counts = (
        np.bincount(get_channel_links(counted_graph, channel)[1], minlength=graph.count)
        for counted_graph in (graph, merge_parallel_relations(graph, channel.relation))
    )
    prior_count = PRIOR_PAIR_COUNT * target_counts.sum() / max(int(pair_counts.sum()), 1)
    return np.asarray((target_counts + prior_count) / (pair_counts + PRIOR_PAIR_COUNT), np.float32)


def compute_pair_keys(schema: Schema, rows: Edges | Events) -> IndexArray:
    """Returns a key for each row's two nodes, which is the same in every relation."""
    first_nodes, second_nodes = rows.sources.astype(np.int64), rows.targets.astype(np.int64)
    if not schema.directed:
        first_nodes, second_nodes = (
            np.minimum(first_nodes, second_nodes),
            np.maximum(first_nodes, second_nodes),
        )
    return np.asarray(first_nodes << 32 | second_nodes)


def remove_pairs(graph: Graph, pairs: Edges | Events) -> Graph:
    """Returns `graph` without the edges, in any relation, between the two nodes of each row of `pairs`."""
    keys = compute_pair_keys(graph.schema, pairs)
    return graph.with_edges(
        [edges.select(~np.isin(compute_pair_keys(graph.schema, edges), keys)) for edges in graph.edges]
    )


def select_distinct_neighbors(links: Links, slot: int) -> Links:
    """Returns one link for each (destination, neighbor) pair, which is the one in `slot` if there is one."""
    if (is_in_slot := links.slots == slot).all():
        return links
    order = np.argsort(~is_in_slot, kind="stable")
    _, first_indices = np.unique((links.destinations << 32 | links.neighbors)[order], return_index=True)
    return links.select(np.sort(order[first_indices]))


def split_neighbors(
    links: Links, slot: int, context_sizes: IndexArray, rng: np.random.Generator
) -> LinkSplit:
    """Works like `split_links`, but counts neighbors, and keeps all the links to one neighbor together."""
    distinct_links = select_distinct_neighbors(links, slot)
    split = split_links(distinct_links, slot, context_sizes, rng)
    if len(distinct_links.slots) == len(links.slots):
        return split
    return split._replace(context=links.remove_pairs(distinct_links.remove_pairs(split.context)))


def select_target_events(schema: Schema, events: Events, target_relation: str | None) -> Events:
    """Returns the events that a temporal model predicts, in time order. By default, these are all `events`.

    With `target_relation`, there is one for each pair in that relation, at the time of the pair's first event
    in any relation. At its own time, a view a moment earlier would reveal it.
    """
    if target_relation is None:
        return events
    relation = find_relation(schema, target_relation)
    _, first_rows, pair_indices = np.unique(
        compute_pair_keys(schema, events), return_index=True, return_inverse=True
    )
    is_target: BoolArray = events.relations == relation
    pairs, target_rows = np.unique(pair_indices[is_target], return_index=True)
    targets = events.select(is_target).select(target_rows)._replace(times=events.times[first_rows[pairs]])
    return targets.select(np.argsort(first_rows[pairs]))
