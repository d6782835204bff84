"""Describes stored nodes with a session as unseen nodes that have the same features, ids and neighbors."""

import numpy as np

from nodekin_graph.adjacency import Links, build_request_adjacency
from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.blocks import BlockOptions, NeighborLists, compute_degrees, iterate_blocks
from nodekin_server.commands import NO_NAMED_NEIGHBORS, NodeBatch
from nodekin_server.state.state import StoreState


def describe_sessions(state: StoreState, nodes: IndexArray, session_links: Links) -> tuple[NodeBatch, Links]:
    """Returns a row for each of the stored `nodes`, and the links that the rows aggregate.

    These are the stored links within `max_neighbors`, and `session_links`, whose destinations index `nodes`.
    """
    graph, sums_weights = state.graph, state.model.manifest.sends_degree
    stored_links, stored_degrees = _get_aggregated_links(state, nodes)
    links = Links.concatenate([stored_links, session_links])

    def compute_list_degrees(links: Links) -> FloatArray:
        adjacency = build_request_adjacency(links, len(nodes))
        return compute_degrees(adjacency, np.arange(len(nodes)), sums_weights, with_self=True)[:, 0]

    omitted_degrees = stored_degrees - compute_list_degrees(stored_links)
    # Explicit degrees select a slower path of the engine, so only a truncated list gets them.
    degrees = compute_list_degrees(links) + omitted_degrees if (omitted_degrees > 1e-4).any() else None
    types, ids, features = graph.ids.types[nodes], graph.ids.get_ids(nodes), graph.get_features(nodes)
    return NodeBatch(types, ids, None, features, NO_NAMED_NEIGHBORS, None, degrees), links


def _get_aggregated_links(state: StoreState, nodes: IndexArray) -> tuple[Links, FloatArray]:
    """Returns the links that the stored `nodes` aggregate, and the nodes' degrees over all their links."""
    manifest, neighbor_limit = state.model.manifest, state.embedder.neighborhood.neighbor_limit
    options = BlockOptions(
        manifest.schema.slot_count, neighbor_limit, all(manifest.self_terms), manifest.sends_degree
    )
    link_groups, degrees = [], np.empty(len(nodes), np.float32)
    for positions, block in iterate_blocks(NeighborLists(state.view.adjacency), nodes, options):
        rows, slots, columns = block.weights.nonzero()
        weights = block.weights[rows, slots, columns]
        link_groups.append(
            Links(positions[rows], block.neighbors[rows, columns], slots.astype(np.uint8), weights)
        )
        degrees[positions] = block.degrees[:, 0]
    return Links.concatenate(link_groups), degrees
