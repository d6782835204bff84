"""Reads the edges of a node in pages, in the order of their sort keys.

A key depends only on the ids of an edge's endpoints and on its relation. A cursor therefore stays valid on
every replica and after a checkpoint, and an edge that crosses `min_weight` keeps its position.
"""

import numpy as np

from nodekin_graph.adjacency import compute_sort_key
from nodekin_graph.arrays import Array, HashArray, IndexArray, jit
from nodekin_server.commands import EdgeCursor, EdgePage, Pairs
from nodekin_server.mutable_graph.adjacency_kernels import find_key_position
from nodekin_server.mutable_graph.graph import MutableGraph


def read_edge_page(graph: MutableGraph, node: int, cursor: EdgeCursor, max_size: int) -> EdgePage:
    """Returns the edges of `node` from `cursor`, in one direction, with a `size` of at most `max_size`."""
    keys, neighbors, pairs = _read_entries(graph, node, cursor, max_size + 1)
    edge_count, rows, times = _read_times(graph, pairs, max_size)
    is_new = (keys[rows] != cursor.key) | (times > cursor.time)
    rows, times = rows[is_new], times[is_new]
    if len(times) > max_size:  # They belong to one edge, and only the earliest need sorting.
        rows, times = rows[: max_size + 1], np.partition(times, max_size)[: max_size + 1]
    order = np.lexsort((times, rows))
    times = times[order[:max_size]]
    next_cursor = None
    if len(order) > max_size:  # The page has one edge, with more times than fit.
        next_cursor = EdgeCursor(cursor.direction, int(keys[0]), float(times[-1]))
    elif edge_count < len(keys):
        next_cursor = EdgeCursor(cursor.direction, int(keys[edge_count - 1]) + 1)
    elif graph.schema.directed and not cursor.direction:
        next_cursor = EdgeCursor(direction=1)
    neighbors = neighbors[:edge_count]
    return EdgePage(
        graph.ids.get_ids(neighbors),
        graph.ids.types[neighbors],
        graph.schema.channel_relations[pairs.channels[:edge_count]],
        pairs.weights[:edge_count],
        np.bincount(rows[order[:max_size]], minlength=edge_count),
        times,
        next_cursor,
    )


def _read_entries(
    graph: MutableGraph, node: int, cursor: EdgeCursor, max_count: int
) -> tuple[HashArray, IndexArray, Pairs]:
    """Returns the ascending keys, the other endpoints and the edges of at most `max_count` entries."""
    parts, min_key = [], np.uint64(cursor.key)
    for edges in graph.edge_sets:
        lists = (edges.reverse_neighbors if cursor.direction else edges.neighbors).adjacency
        start, keys = _find_entries(*lists[:4], graph.ids.hashes, node, min_key, max_count)
        parts.append([keys, *(column[start : start + len(keys)] for column in lists[2:])])
    keys, neighbors, slots, weights = map(np.concatenate, zip(*parts))
    order = np.argsort(keys, kind="stable")[:max_count]
    neighbors, nodes = neighbors[order].astype(np.int64), np.full(len(order), node)
    destinations, sources = (neighbors, nodes) if cursor.direction else (nodes, neighbors)
    channels = graph.schema.channel_by_slot[graph.ids.types[destinations], slots[order]]
    return keys[order], neighbors, Pairs(destinations, sources, channels, weights[order])


def _read_times(graph: MutableGraph, pairs: Pairs, max_size: int) -> tuple[int, IndexArray, Array]:
    """Returns how many of `pairs` fit in a page, and the row in `pairs` and the time of each event.

    The first edge is always included, even if its events exceed `max_size`.
    """
    if not graph.history or not len(pairs.channels):
        return min(len(pairs.channels), max_size), np.empty(0, np.int64), np.empty(0)
    edges = pairs.to_events(graph.schema, np.zeros(len(pairs.channels)))
    sizes = np.maximum(graph.history.count_pair_events(*edges[:3]), 1)
    edge_count = max(1, int(np.count_nonzero(sizes.cumsum() <= max_size)))
    return edge_count, *graph.history.get_pair_times(*edges.select(slice(edge_count))[:3])


@jit
def _find_entries(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    hashes: HashArray,
    node: int,
    min_key: np.uint64,
    max_count: int,
) -> tuple[int, HashArray]:
    """Returns the first entry of the node's list whose key is at least `min_key`, and the keys from there."""
    end = starts[node] + lengths[node]
    low = find_key_position(neighbors, slots, hashes, starts[node], end, node, min_key)
    keys = np.empty(min(end - low, max_count), np.uint64)
    for index in range(len(keys)):
        keys[index] = compute_sort_key(hashes, node, neighbors[low + index], slots[low + index])
    return low, keys
