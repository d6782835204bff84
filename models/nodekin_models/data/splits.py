"""Holds out nodes and edges, and turns them into ranking scenarios with known ground truth."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, get_links
from nodekin_graph.arrays import BoolArray, IndexArray
from nodekin_graph.graph import Edges, Graph
from nodekin_graph.sampling import get_visible_links, shuffle_positions
from nodekin_graph.schema import Channel
from nodekin_models.data.subgraphs import with_edge_events
from nodekin_models.data.targets import (
    get_target_channel,
    remove_pairs,
    select_distinct_neighbors,
    split_neighbors,
)

QUERY_COUNT = 1500  # per scenario; if few nodes are held out, each is queried repeatedly with different edges
TEST_FRACTION = 0.15
MAX_TEST_NODES = 1500
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_NODES = 300
MIN_QUERY_NODES = 5
QUERY_EDGE_COUNTS = (1, 3, 10)  # the input edges of an unseen query node, with one scenario for each count
NEW_ITEM_EDGE_COUNTS = (0, 3)  # the maximum edges of a new item, with two scenarios for each count


class GraphSplit:
    """The part of a graph that a method may use, and the channel whose links it must predict.

    Nodes that are not `visible` have no edges and are never candidates. `has_target` is True if the channel
    is that of a `target_relation`. The other relations between its types are then input for the baselines.
    """

    def __init__(self, graph: Graph, visible: BoolArray, channel: Channel, has_target: bool = False) -> None:
        self.graph = graph
        self.visible = visible
        self.channel = channel
        self.has_target = has_target

    @classmethod
    def from_target(cls, graph: Graph, visible: BoolArray, target_relation: str | None) -> GraphSplit:
        """Returns the split that predicts `target_relation`, or by default the largest relation."""
        return cls(graph, visible, get_target_channel(graph, target_relation), target_relation is not None)

    def with_graph(self, graph: Graph, visible: BoolArray) -> GraphSplit:
        """Returns a split of `graph` that predicts the same channel."""
        return GraphSplit(graph, visible, self.channel, self.has_target)

    @cached_property
    def adjacency(self) -> Adjacency:
        return self.graph.build_adjacency()

    def get_type_mask(self, type_index: int) -> BoolArray:
        """Returns a mask of the visible nodes of one type."""
        return np.asarray(self.visible & (self.graph.ids.types[: self.graph.count] == type_index))

    def hide_nodes(self, nodes: IndexArray) -> GraphSplit:
        """Returns a copy in which `nodes` are not visible and have no edges."""
        visible = self.visible.copy()
        visible[nodes] = False
        return self.with_graph(self.graph.select_nodes(visible), visible)


class Scenario(NamedTuple):
    """Ranking queries with their ground truth. Link destinations are indices into the query nodes."""

    name: str
    split: GraphSplit
    query_nodes: IndexArray  # a node may repeat
    are_unseen: bool  # if False, the query nodes are in `split`, and `context` holds their edges there
    context: Links  # the input edges of each query
    ground_truth: Links  # the held-out edges of each query
    candidate_mask: BoolArray
    new_items: BoolArray | None = None


def split_validation_nodes(
    full_split: GraphSplit, rng: np.random.Generator
) -> tuple[GraphSplit, list[Scenario]]:
    """Holds out a sample of query nodes, and returns the remaining graph and their scenarios.

    If the graph is too small for any scenario, nothing is held out.
    """
    query_nodes = _sample_query_nodes(full_split, VALIDATION_FRACTION, MAX_VALIDATION_NODES, rng)
    training_split = full_split.hide_nodes(query_nodes)
    scenarios = [
        scenario
        for scenario in _build_unseen_scenarios(full_split, training_split, query_nodes, rng)
        if len(np.unique(scenario.query_nodes[scenario.ground_truth.destinations])) >= MIN_QUERY_NODES
    ]
    return (training_split, scenarios) if scenarios else (full_split, [])


class Split:
    """Holds unseen query nodes, new items and a tenth of the remaining edges out of `training`.

    The events of a held-out edge are held out too. Edges below `min_weight` are removed too.
    """

    def __init__(
        self, full_split: GraphSplit, rng: np.random.Generator, held_out: BoolArray | None = None
    ) -> None:
        """Samples the split. If `held_out` is set, exactly those nodes are held out, and no other edges."""
        self._full = full_split
        self._rng = rng
        channel = full_split.channel
        if held_out is not None:
            query_nodes = np.flatnonzero(held_out & full_split.get_type_mask(channel.destination))
            self.query_nodes = rng.permutation(query_nodes)[:MAX_TEST_NODES]
            self.new_items = np.flatnonzero(held_out & full_split.get_type_mask(channel.neighbor))
            remaining_split = full_split.hide_nodes(np.flatnonzero(held_out))
            self.training = _create_split_with_events(
                full_split, remaining_split.graph, remaining_split.visible
            )
            return
        self.query_nodes = _sample_query_nodes(full_split, TEST_FRACTION, MAX_TEST_NODES, rng)
        self.new_items = _sample_new_items(full_split, self.query_nodes, rng)
        remaining_split = full_split.hide_nodes(np.concatenate([self.query_nodes, self.new_items]))
        main_edges = remaining_split.graph.edges[channel.relation]
        held_out_edges = main_edges.select(rng.random(len(main_edges.sources)) < 0.1)
        self.training = _create_split_with_events(
            full_split, remove_pairs(remaining_split.graph, held_out_edges), remaining_split.visible
        )

    def sample_scenarios(self) -> list[Scenario]:
        """Samples the scenarios of unseen nodes, known nodes and new items. Empty ones are omitted."""
        full_split, training_split, channel = self._full, self.training, self._full.channel
        scenarios = _build_unseen_scenarios(full_split, training_split, self.query_nodes, self._rng)
        name = f"known {full_split.graph.schema.type_names[channel.destination]}"
        known_mask = training_split.get_type_mask(channel.destination)
        item_mask = training_split.get_type_mask(channel.neighbor)
        scenarios.append(
            _build_known_scenario(name, full_split, training_split, known_mask, item_mask, self._rng)
        )
        if len(self.new_items):
            for edge_count in NEW_ITEM_EDGE_COUNTS:
                scenarios += self._build_new_item_scenarios(known_mask, edge_count)
        if not len(self.query_nodes):
            return []
        return [scenario for scenario in scenarios if len(scenario.ground_truth.destinations)]

    def _build_new_item_scenarios(self, known_mask: BoolArray, edge_count: int) -> list[Scenario]:
        """Returns one scenario that ranks only the new items, and one that ranks them among all items."""
        full_split, rng, channel = self._full, self._rng, self._full.channel
        item_type = full_split.graph.schema.type_names[channel.neighbor]
        is_new = np.zeros(full_split.graph.count, np.bool_)
        is_new[self.new_items] = True
        extended_split = _add_new_items(full_split, self.training, is_new, edge_count, rng)
        name = f"ranking only unseen {item_type}, {edge_count} edges"
        new_item_scenario = _build_known_scenario(name, full_split, extended_split, known_mask, is_new, rng)
        name = f"ranking every {item_type}, the unseen with {edge_count} edges"
        item_mask = extended_split.get_type_mask(channel.neighbor)
        all_item_scenario = _build_known_scenario(
            name, full_split, extended_split, known_mask, item_mask, rng
        )
        if channel.destination != channel.neighbor:
            all_item_scenario = _build_unseen_scenario(
                name, full_split, extended_split, self.query_nodes, QUERY_EDGE_COUNTS[-1], rng
            )
        return [new_item_scenario, all_item_scenario._replace(new_items=is_new)]


def _create_split_with_events(full_split: GraphSplit, graph: Graph, visible: BoolArray) -> GraphSplit:
    """Returns a split of `graph`, with only those events of `full_split` that belong to its edges."""
    return full_split.with_graph(with_edge_events(graph, full_split.graph.events), visible)


def _sample_query_nodes(
    split: GraphSplit, fraction: float, max_count: int, rng: np.random.Generator
) -> IndexArray:
    """Samples `fraction` of the query nodes with 2 or more edges, or none if below MIN_QUERY_NODES."""
    edges = split.graph.edges[split.channel.relation]
    has_edge = np.zeros(split.graph.count, np.bool_)
    has_edge[edges.sources] = has_edge[edges.targets] = True
    is_query = split.get_type_mask(split.channel.destination) & has_edge
    eligible_nodes = np.flatnonzero(is_query & (split.adjacency.lengths >= 2))
    sample_size = min(int(len(eligible_nodes) * fraction), max_count)
    return rng.choice(eligible_nodes, sample_size if sample_size >= MIN_QUERY_NODES else 0, replace=False)


def _sample_new_items(split: GraphSplit, query_nodes: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Samples a tenth of the items. Within one type, the unseen query nodes are also the new items."""
    if split.channel.destination == split.channel.neighbor:
        return query_nodes
    items = np.flatnonzero(split.get_type_mask(split.channel.neighbor))
    return rng.choice(items, min(len(items) // 10, 10 * MAX_TEST_NODES), replace=False)


def _build_unseen_scenarios(
    full_split: GraphSplit, split: GraphSplit, query_nodes: IndexArray, rng: np.random.Generator
) -> list[Scenario]:
    query_type = full_split.graph.schema.type_names[full_split.channel.destination]
    scenarios = []
    for edge_count in QUERY_EDGE_COUNTS:
        name = f"unseen {query_type}, {edge_count} {'edge' if edge_count == 1 else 'edges'}"
        scenarios.append(_build_unseen_scenario(name, full_split, split, query_nodes, edge_count, rng))
    return scenarios


def _build_unseen_scenario(
    name: str,
    full_split: GraphSplit,
    split: GraphSplit,
    query_nodes: IndexArray,
    edge_count: int,
    rng: np.random.Generator,
) -> Scenario:
    """Returns a scenario whose queries are outside `split`, and have `edge_count` input neighbors."""
    slot, item_mask = split.channel.slot, split.get_type_mask(split.channel.neighbor)
    item_links = select_distinct_neighbors(
        get_visible_links(full_split.adjacency, query_nodes, ~item_mask), slot
    )
    item_counts = np.bincount(item_links.destinations, minlength=len(query_nodes))
    target_counts = np.bincount(item_links.destinations[item_links.slots == slot], minlength=len(query_nodes))
    query_nodes = query_nodes[(item_counts > edge_count) & (target_counts > 0)]
    repeat_count = min(10, max(1, QUERY_COUNT // max(len(query_nodes), 1)))
    query_nodes = np.tile(query_nodes, repeat_count)
    links = get_visible_links(full_split.adjacency, query_nodes, ~split.visible)
    context, ground_truth = split_neighbors(links, slot, np.full(len(query_nodes), edge_count), rng)
    return Scenario(name, split, query_nodes, True, context, ground_truth, item_mask)


def _build_known_scenario(
    name: str,
    full_split: GraphSplit,
    split: GraphSplit,
    query_mask: BoolArray,
    candidate_mask: BoolArray,
    rng: np.random.Generator,
) -> Scenario:
    """Returns a scenario whose ground truth is the links of `full_split` that `split` lacks."""
    query_nodes = np.flatnonzero(query_mask & (full_split.adjacency.lengths > split.adjacency.lengths))
    query_nodes = rng.permutation(query_nodes)[: 20 * QUERY_COUNT]
    held_out_links = _get_slot_links(full_split, query_nodes, candidate_mask).remove_pairs(
        get_links(split.adjacency, query_nodes)
    )
    query_nodes = query_nodes[np.unique(held_out_links.destinations)[:QUERY_COUNT]]
    context = get_links(split.adjacency, query_nodes)
    ground_truth = _get_slot_links(full_split, query_nodes, candidate_mask).remove_pairs(context)
    return Scenario(name, split, query_nodes, False, context, ground_truth, candidate_mask)


def _add_new_items(
    full_split: GraphSplit,
    split: GraphSplit,
    is_new: BoolArray,
    max_edge_count: int,
    rng: np.random.Generator,
) -> GraphSplit:
    """Returns `split` as it would be after an upsert of the new items, each with a sample of its edges."""
    relation = split.channel.relation
    item_edges = full_split.graph.edges[relation]
    item_edges = item_edges.select(
        (is_new[item_edges.sources] & split.visible[item_edges.targets])
        | (is_new[item_edges.targets] & split.visible[item_edges.sources])
    )
    items = np.where(is_new[item_edges.sources], item_edges.sources, item_edges.targets)
    item_edges = item_edges.select(
        shuffle_positions(Links.create_unweighted(items, items), rng) < max_edge_count
    )
    edges = list(split.graph.edges)
    edges[relation] = Edges.concatenate([edges[relation], item_edges])
    return _create_split_with_events(full_split, split.graph.with_edges(edges), split.visible | is_new)


def _get_slot_links(split: GraphSplit, nodes: IndexArray, neighbor_mask: BoolArray) -> Links:
    """Returns the links of `nodes` in the predicted channel's slot whose neighbor is in `neighbor_mask`."""
    links = get_visible_links(split.adjacency, nodes, ~neighbor_mask)
    return links.select(links.slots == split.channel.slot)
