"""Selects the neighbors of a query that must not be among its hits."""

import numpy as np

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.arrays import Array, IndexArray
from nodekin_graph.schema import Schema
from nodekin_server.commands import NodeBatch
from nodekin_server.mutable_graph.graph import MutableGraph


def _select_relations(links: Links, types: Array, relations: tuple[int, ...], schema: Schema) -> Links:
    """Returns the links of `relations`. `types[i]` is the node type that defines the slot of link i."""
    is_selected = np.zeros(len(schema.relations), np.bool_)
    is_selected[list(relations)] = True
    return links.select(is_selected[schema.channel_relations][schema.channel_by_slot[types, links.slots]])


def get_stored_links(graph: MutableGraph, nodes: IndexArray, relations: tuple[int, ...] | None) -> Links:
    """Returns the other end of each edge of `nodes` in `relations`, or in any relation if that is None.

    Edges below `min_weight` are included, and the destinations index `nodes`.
    """
    if relations is None:
        return graph.get_links(nodes)
    schema, types, link_groups = graph.schema, graph.ids.types, []
    for edges in graph.edge_sets if relations else ():
        links = get_links(edges.neighbors.adjacency, nodes)
        link_groups.append(_select_relations(links, types[nodes][links.destinations], relations, schema))
        if schema.directed:  # a transposed list has the slots of its entries' types
            links = get_links(edges.reverse_neighbors.adjacency, nodes)
            link_groups.append(_select_relations(links, types[links.neighbors], relations, schema))
    return Links.concatenate(link_groups)


def select_request_links(
    nodes: NodeBatch,
    links: Links,
    row_nodes: IndexArray | None,
    relations: tuple[int, ...] | None,
    schema: Schema,
) -> Links:
    """Returns the links from each row to the stored node with its id, and to its neighbors in `relations`.

    `links` are those to the neighbors that the request lists by id. If the rows have ids, `row_nodes` has the
    stored node with each row's id, or -1.
    """
    if row_nodes is not None and nodes.links is not None:
        links = Links.concatenate([links, nodes.links._replace(neighbors=row_nodes[nodes.links.neighbors])])
    if relations is not None:
        links = _select_relations(links, nodes.types[links.destinations], relations, schema)
    if row_nodes is None:
        return links
    links = Links.concatenate([links, Links.create_unweighted(np.arange(len(row_nodes)), row_nodes)])
    return links.select(links.neighbors >= 0)
