"""The bounded set that a node attends to: the neighbors that it aggregates, then the nearest other nodes.

Each entry has `slot_count + 2` extra channels: its distance, the fraction of its shortest paths' edges in
each slot, and the mean log weight of those edges.
"""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, FloatArray, HashArray, IndexArray, jit, jit_nogil
from nodekin_graph.blocks import NO_NEIGHBOR_LIMIT, NeighborLists
from nodekin_graph.ids import mix_hash
from nodekin_graph.model.config import FAR, SearchLimits
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.structure.bfs import (
    BfsResult,
    CombinedGraph,
    allocate_bfs_result,
    clear_buckets,
    count_root_entries,
    find_bucket,
    run_bfs,
)

_NO_GRAPH_BOUNDS = np.empty((0, 2), np.int64)


class _SetOptions(NamedTuple):
    slot_count: int
    neighbor_limit: int
    skip_self: bool


def build_attention_sets(
    manifest: Manifest,
    graph: CombinedGraph,
    nodes: IndexArray,
    aliases: IndexArray | None = None,
    graph_sizes: IndexArray | None = None,
) -> NeighborLists:
    """Returns the attention sets of `nodes`: list i belongs to `nodes[i]`.

    An entry that is not a direct neighbor has weight 0, so a local layer ignores it. `aliases` are the stored
    nodes that request rows represent. With `graph_sizes`, the nodes are consecutive whole graphs, and full
    attention also covers the other connected components of a node's graph.
    """
    limits = manifest.structure.sets
    assert limits is not None
    slot_count = manifest.schema.slot_count
    neighbor_limit = manifest.max_neighbors or NO_NEIGHBOR_LIMIT
    root_entry_counts = count_root_entries(graph, nodes, min(neighbor_limit * slot_count, NO_NEIGHBOR_LIMIT))
    if graph_sizes is None:
        graph_bounds = _NO_GRAPH_BOUNDS
        capacity = int(root_entry_counts.sum()) + len(nodes) * limits.size
    else:  # for each node, the start and stop rows of its graph
        graph_stops = np.cumsum(graph_sizes)
        graph_bounds = np.column_stack([graph_stops - graph_sizes, graph_stops]).repeat(graph_sizes, axis=0)
        capacity = int(root_entry_counts.sum() + graph_sizes @ np.minimum(graph_sizes, limits.size))
    attention_sets = Adjacency.allocate(len(nodes), capacity)
    extra_channels = np.empty((capacity, slot_count + 2), np.float32)
    bfs_result = allocate_bfs_result(int(root_entry_counts.max(initial=0)), limits, slot_count)
    options = _SetOptions(slot_count, neighbor_limit, manifest.self_terms[0])
    aliases = nodes if aliases is None else aliases
    entry_count = _write_sets(
        graph, nodes, aliases, graph_bounds, limits, options, bfs_result, attention_sets, extra_channels
    )
    entry_columns = (column[:entry_count] for column in attention_sets[2:])
    return NeighborLists(
        Adjacency(attention_sets.starts, attention_sets.lengths, *entry_columns), extra_channels[:entry_count]
    )


@jit_nogil
def _write_sets(
    graph: CombinedGraph,
    nodes: IndexArray,
    aliases: IndexArray,
    graph_bounds: IndexArray,
    limits: SearchLimits,
    options: _SetOptions,
    bfs_result: BfsResult,
    attention_sets: Adjacency,
    extra_channels: FloatArray,
) -> int:
    """Writes each node's set into `attention_sets` and `extra_channels`, and returns the entry count."""
    capacity, last_slot = len(bfs_result.nodes), options.slot_count - 1
    path_sums = np.empty((capacity, options.slot_count + 2), np.float64)
    tie_keys = np.empty(capacity, np.uint64)
    # For each entry of one set: its position in `bfs_result.nodes`, or -1 if it receives no attention.
    positions = np.empty(capacity + limits.size, np.int64)
    stop = 0
    for row, node in enumerate(nodes):
        node_count, edge_count, _ = run_bfs(
            graph, node, aliases[row], options.neighbor_limit, limits, bfs_result
        )
        _sum_shortest_paths(graph, bfs_result, node_count, edge_count, path_sums, tie_keys)
        start, next_position = stop, 1
        for edge in range(edge_count):
            if bfs_result.edge_destinations[edge]:  # the root's edges come first
                break
            position = bfs_result.edge_neighbors[edge]
            if position or not options.skip_self:
                attention_sets.neighbors[stop] = bfs_result.nodes[position]
                attention_sets.slots[stop] = bfs_result.edge_slots[edge]
                attention_sets.weights[stop] = bfs_result.edge_weights[edge]
                is_first_edge_to_node = position == next_position
                positions[stop - start] = position if is_first_edge_to_node else -1
                next_position += is_first_edge_to_node
                stop += 1
        for position in _select_nearest(
            bfs_result, next_position, node_count, limits.size, path_sums, tie_keys
        ):
            attention_sets.neighbors[stop] = bfs_result.nodes[position]
            attention_sets.slots[stop], attention_sets.weights[stop] = last_slot, 0
            positions[stop - start] = position
            stop += 1
        _write_path_channels(extra_channels, start, stop, positions, bfs_result.distances, path_sums)
        if len(graph_bounds) and graph_bounds[row, 1] - graph_bounds[row, 0] <= limits.size <= limits.hops:
            stop = _append_unreachable_rows(
                attention_sets, extra_channels, stop, bfs_result, graph_bounds[row], last_slot
            )
        attention_sets.starts[row], attention_sets.lengths[row] = start, stop - start
        clear_buckets(bfs_result, node_count)
    return stop


@jit
def _write_path_channels(
    extra_channels: FloatArray,
    start: int,
    stop: int,
    positions: IndexArray,
    distances: Array,
    path_sums: Array,
) -> None:
    for entry in range(start, stop):
        position = positions[entry - start]
        distance = distances[position] if position > 0 else 0
        extra_channels[entry, 0] = min(distance, FAR - 1)
        for column in range(1, extra_channels.shape[1]):
            extra_channels[entry, column] = (
                path_sums[position, column] / (path_sums[position, 0] * distance) if distance else 0
            )


@jit
def _append_unreachable_rows(
    attention_sets: Adjacency,
    extra_channels: FloatArray,
    stop: int,
    bfs_result: BfsResult,
    row_bounds: IndexArray,
    slot: int,
) -> int:
    """Appends the unvisited request rows within `row_bounds`, and returns the new `stop`."""
    for row in range(row_bounds[0], row_bounds[1]):
        if not bfs_result.buckets[find_bucket(bfs_result.buckets, bfs_result.nodes, -1 - row)]:
            attention_sets.neighbors[stop], attention_sets.slots[stop], attention_sets.weights[stop] = (
                -1 - row,
                slot,
                0,
            )
            extra_channels[stop] = 0
            extra_channels[stop, 0] = FAR
            stop += 1
    return stop


@jit
def _sum_shortest_paths(
    graph: CombinedGraph,
    bfs_result: BfsResult,
    node_count: int,
    edge_count: int,
    path_sums: Array,
    tie_keys: HashArray,
) -> None:
    """Writes, for each visited node, its number of shortest paths and the sums of their edges' attributes.

    The columns of `path_sums` are the path count, the edge count in each slot, and the sum of log weights.
    All shortest paths contribute, because choosing one would depend on the order of the nodes. `tie_keys`
    receives a hash of each node and its predecessors.
    """
    width, distances = path_sums.shape[1], bfs_result.distances
    for position in range(node_count):
        node = bfs_result.nodes[position]
        tie_keys[position] = 0
        if position and (node >= 0 or len(graph.request_hashes)):
            tie_keys[position] = graph.stored_hashes[node] if node >= 0 else graph.request_hashes[-1 - node]
        for column in range(width):
            path_sums[position, column] = 0
    path_sums[0, 0] = 1
    for edge in range(edge_count):
        parent, child = bfs_result.edge_destinations[edge], bfs_result.edge_neighbors[edge]
        weight = bfs_result.edge_weights[edge]
        if distances[child] == distances[parent] + 1:
            for column in range(width):
                path_sums[child, column] += path_sums[parent, column]
            path_sums[child, 1 + bfs_result.edge_slots[edge]] += path_sums[parent, 0]
            path_sums[child, width - 1] += path_sums[parent, 0] * np.log(weight) if weight != 1 else 0
            tie_keys[child] += mix_hash(tie_keys[parent])


@jit
def _select_nearest(
    bfs_result: BfsResult, start: int, node_count: int, set_size: int, path_sums: Array, tie_keys: HashArray
) -> IndexArray:
    """Returns the positions from `start` that fit in a set of `set_size` nodes.

    From the last frontier, it selects the nodes with the most shortest paths, and breaks ties by hash.
    """
    selected_positions = np.arange(start, max(start, min(node_count, set_size)))
    if node_count <= set_size or not len(selected_positions):
        return selected_positions
    frontier_start = start
    while bfs_result.distances[frontier_start] < bfs_result.distances[node_count - 1]:
        frontier_start += 1
    top_positions, top_count = (
        selected_positions[frontier_start - start :],
        0,
    )  # a view, which an insertion sort fills
    if not len(top_positions):
        return selected_positions
    for position in range(frontier_start, node_count):
        path_rank = np.uint64(255 - min(path_sums[position, 0], 255))
        key = (path_rank << np.uint64(56)) | (mix_hash(tie_keys[position]) >> np.uint64(8))
        tie_keys[position] = key
        if top_count < len(top_positions) or key < tie_keys[top_positions[-1]]:
            top_count = min(top_count + 1, len(top_positions))
            index = top_count - 1
            while index and key < tie_keys[top_positions[index - 1]]:
                top_positions[index] = top_positions[index - 1]
                index -= 1
            top_positions[index] = position
    return selected_positions
