"""Queries that predict randomly held-out links, whatever their times."""

import numpy as np

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.arrays import IndexArray
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking.state import build_view
from nodekin_graph.ranking.view import RankingView
from nodekin_graph.sampling import get_visible_links
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.targets import get_channel_links, remove_pairs, split_neighbors
from nodekin_models.ranking.examples import QuerySet

UNSEEN_FRACTION = 0.15  # of the query nodes
HELD_OUT_EDGE_FRACTION = 0.1
QUERY_COUNT = 3000  # of each kind
UNDATED_QUERY_COUNT = 1000
MAX_REPEATS = 24  # of one unseen node, each time with other links
MAX_CONTEXT_SIZE = 64
MAX_QUERY_LINKS = 2000  # a node with more is never a query, because its links would dominate the cost


def sample_training_queries(
    split: GraphSplit, config: RankerConfig, rng: np.random.Generator
) -> list[QuerySet]:
    """Holds nodes and edges out of `split`, and returns queries that predict them from the rest."""
    nodes = _list_query_nodes(split)
    unseen_nodes = _sample_unseen_nodes(nodes, rng)
    remaining = split.hide_nodes(unseen_nodes)
    edges = remaining.graph.edges[split.channel.relation]
    held_out_edges = edges.select(rng.random(len(edges.sources)) < HELD_OUT_EDGE_FRACTION)
    remaining = remaining.with_graph(remove_pairs(remaining.graph, held_out_edges), remaining.visible)
    view = build_view(remaining.graph, remaining.adjacency, config)
    stored_nodes = rng.permutation(nodes[remaining.visible[nodes]])[:QUERY_COUNT]
    item_mask = remaining.get_type_mask(split.channel.neighbor)
    context = get_links(remaining.adjacency, stored_nodes)
    links = get_visible_links(split.adjacency, stored_nodes, ~item_mask)
    ground_truth = links.select(links.slots == split.channel.slot).remove_pairs(context)
    is_stored = np.ones(len(stored_nodes), np.bool_)
    no_links = Links.concatenate([])
    return [
        sample_unseen_queries(split, remaining, view, unseen_nodes, rng),
        QuerySet(view, np.inf, item_mask, stored_nodes, is_stored, no_links, context, ground_truth),
    ]


def sample_undated_queries(split: GraphSplit, config: RankerConfig, rng: np.random.Generator) -> QuerySet:
    """Holds nodes out of `split`, and returns queries that predict some of their links from the others.

    A ranker with times needs them too: neighbors without times may be a session, or favorites of any age.
    """
    unseen_nodes = _sample_unseen_nodes(_list_query_nodes(split), rng)
    remaining = split.hide_nodes(unseen_nodes)
    view = build_view(remaining.graph, remaining.adjacency, config)
    queries = sample_unseen_queries(split, remaining, view, unseen_nodes, rng)
    return queries.select(np.arange(len(queries.nodes)) < UNDATED_QUERY_COUNT)


def sample_validation_queries(
    full: GraphSplit, split: GraphSplit, config: RankerConfig, rng: np.random.Generator
) -> QuerySet:
    """Returns queries of the nodes that `split` hides."""
    nodes, view = _list_query_nodes(full), build_view(split.graph, split.adjacency, config)
    return sample_unseen_queries(full, split, view, nodes[~split.visible[nodes]], rng)


def sample_unseen_queries(
    full: GraphSplit, split: GraphSplit, view: RankingView, nodes: IndexArray, rng: np.random.Generator
) -> QuerySet:
    """Returns queries in which `nodes`, which `split` hides, get some of their links and predict the rest."""
    nodes = np.tile(nodes, min(MAX_REPEATS, QUERY_COUNT // max(len(nodes), 1)))
    context_sizes = (MAX_CONTEXT_SIZE ** rng.uniform(-0.15, 1, len(nodes))).astype(np.int64)
    links = get_visible_links(full.adjacency, nodes, ~split.visible)
    context, ground_truth = split_neighbors(links, split.channel.slot, context_sizes, rng)
    item_mask, is_stored = split.get_type_mask(split.channel.neighbor), np.zeros(len(nodes), np.bool_)
    return QuerySet(view, np.inf, item_mask, nodes, is_stored, context, context, ground_truth)


def _sample_unseen_nodes(nodes: IndexArray, rng: np.random.Generator) -> IndexArray:
    return rng.permutation(nodes)[: min(QUERY_COUNT, int(UNSEEN_FRACTION * len(nodes)))]


def _list_query_nodes(split: GraphSplit) -> IndexArray:
    link_counts = np.bincount(get_channel_links(split.graph, split.channel)[0], minlength=split.graph.count)
    return np.flatnonzero((link_counts >= 2) & (split.adjacency.lengths <= MAX_QUERY_LINKS))
