"""Neighbor lists as padded tables, in buckets of similar degree.

Exported graphs contain no scatter operator: it is slow in ONNX Runtime and not deterministic on CUDA.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, find_slot_end, sort_by_keys
from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, jit_nogil
from nodekin_graph.prefetch import prefetch_row

NO_NEIGHBOR_LIMIT = 2**31 - 1
MIN_NODES_WITHOUT_GIL = 256  # from this node count, a loop runs long enough to justify releasing the GIL
PREFETCH_DISTANCE = 8  # in neighbor lists


class Block(NamedTuple):
    """The neighbor lists of B nodes, padded to a common width W."""

    neighbors: IndexArray  # [B, W] row indexes into a table. Padding is row 0, because Gather mishandles -1.
    weights: FloatArray  # [B, channels, W] an edge's weight in its slot and 0 in the others; then any extras
    degrees: FloatArray  # [B, 1] over all the node's neighbors, including those beyond the neighbor limit

    def copy_rows(self, nodes: slice = slice(None)) -> Block:
        """Returns a block of the selected nodes that shares no memory with this one."""
        return Block(self.neighbors[nodes].copy(), self.weights[nodes].copy(), self.degrees[nodes].copy())


class NeighborLists(NamedTuple):
    """Neighbor lists with optional extra channels for each entry. Lists with extras are never truncated."""

    lists: Adjacency
    extra_channels: FloatArray | None = None  # [entries, channels - slots]


class BlockOptions(NamedTuple):
    """Selects the entries of a list that are aggregated, and bounds the size of a block."""

    slot_count: int
    neighbor_limit: int = NO_NEIGHBOR_LIMIT  # the maximum number of entries in each slot
    skip_self: bool = False
    sums_weights: bool = False  # a degree is then the total weight of the edges to other nodes, not a count
    block_entries: int = 4096
    block_padding: int = 512  # a new block starts when the padding would exceed this many entries


def iterate_blocks(
    neighbor_lists: NeighborLists, nodes: IndexArray, options: BlockOptions
) -> Iterator[tuple[IndexArray, Block]]:
    """Yields blocks, each with the positions in `nodes` that it covers.

    If one block covers all the nodes, it has them in their original order.
    """
    adjacency = neighbor_lists.lists
    plan_blocks = _plan_blocks_without_gil if len(nodes) >= MIN_NODES_WITHOUT_GIL else _plan_blocks
    order, block_stops = plan_blocks(
        adjacency.starts,
        adjacency.lengths,
        adjacency.slots,
        nodes,
        options.neighbor_limit,
        options.block_entries,
        options.block_padding,
    )
    start = 0
    for stop in block_stops.tolist():
        positions = order[start:stop]
        yield positions, build_block(neighbor_lists, nodes[positions], options)
        start = stop


def build_block(neighbor_lists: NeighborLists, nodes: IndexArray, options: BlockOptions) -> Block:
    """Returns the lists of `nodes` as one block, padded to the longest of them."""
    adjacency, extra_channels = neighbor_lists
    pad_lists = _pad_lists_without_gil if len(nodes) >= MIN_NODES_WITHOUT_GIL else _pad_lists
    slot_count, neighbor_limit, skip_self, sums_weights, _, _ = options
    if extra_channels is None:
        return Block(*pad_lists(*adjacency, nodes, slot_count, neighbor_limit, skip_self, sums_weights))
    channel_count = slot_count + extra_channels.shape[1]
    block = Block(*pad_lists(*adjacency, nodes, channel_count, NO_NEIGHBOR_LIMIT, False, sums_weights))
    _copy_extras(block.weights, adjacency.starts, adjacency.lengths, nodes, extra_channels)
    return block


def compute_degrees(
    adjacency: Adjacency, nodes: IndexArray, sums_weights: bool, with_self: bool = False
) -> FloatArray:
    """Returns [nodes, 1] list lengths, or total edge weights if `sums_weights`.

    A total weight includes self-edges only if `with_self`.
    """
    return _compute_degrees(*adjacency[:3], adjacency.weights, nodes, sums_weights, with_self)


@jit
def _copy_extras(
    weights: FloatArray, starts: IndexArray, lengths: Array, nodes: IndexArray, extra_channels: FloatArray
) -> None:
    first_channel = weights.shape[1] - extra_channels.shape[1]
    for row, node in enumerate(nodes):
        for column in range(lengths[node]):
            for extra_channel in range(extra_channels.shape[1]):
                weights[row, first_channel + extra_channel, column] = extra_channels[
                    starts[node] + column, extra_channel
                ]


@jit
def _compute_degrees(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    weights: FloatArray,
    nodes: IndexArray,
    sums_weights: bool,
    with_self: bool,
) -> FloatArray:
    degrees = np.empty((len(nodes), 1), np.float32)
    for row, node in enumerate(nodes):
        if sums_weights:
            total_weight = 0.0
            for entry in range(starts[node], starts[node] + lengths[node]):
                total_weight += weights[entry] * (with_self or neighbors[entry] != node)
            degrees[row, 0] = total_weight
        else:
            degrees[row, 0] = lengths[node]
    return degrees


@jit
def _count_limited_entries(slots: Array, start: int, length: int, neighbor_limit: int) -> int:
    """Returns the length of a list after each of its slots is truncated to `neighbor_limit` entries."""
    if length <= neighbor_limit:
        return length
    entry_count, slot_start = 0, start
    while slot_start < start + length:
        slot_end = find_slot_end(slots, slot_start, start + length)
        entry_count += min(slot_end - slot_start, neighbor_limit)
        slot_start = slot_end
    return entry_count


@jit
def _plan_blocks(
    starts: IndexArray,
    lengths: Array,
    slots: Array,
    nodes: IndexArray,
    neighbor_limit: int,
    max_entries: int,
    max_padding: int,
) -> tuple[IndexArray, IndexArray]:
    """Returns the positions in `nodes` sorted by list width, and where in that order each block stops."""
    widths, order = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for position, node in enumerate(nodes):
        widths[position] = max(_count_limited_entries(slots, starts[node], lengths[node], neighbor_limit), 1)
        order[position] = position
    sort_by_keys(widths, order)
    block_stops = np.empty(len(nodes), np.int64)
    block_count, block_start, entry_count = 0, 0, 0
    for position in range(len(nodes)):
        width = widths[position]
        padded_entry_count = (position + 1 - block_start) * width
        padding_count = padded_entry_count - entry_count - width
        if position > block_start and (padded_entry_count > max_entries or padding_count > max_padding):
            block_stops[block_count] = position
            block_count += 1
            block_start, entry_count = position, 0
        entry_count += width
    if len(nodes):
        block_stops[block_count] = len(nodes)
        block_count += 1
    return np.arange(len(nodes)) if block_count == 1 else order, block_stops[:block_count]


@jit
def _pad_lists(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    weights: FloatArray,
    nodes: IndexArray,
    channel_count: int,
    neighbor_limit: int,
    skip_self: bool,
    sums_weights: bool,
) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Returns the fields of a `Block`."""
    width = 1
    for node in nodes:
        width = max(width, _count_limited_entries(slots, starts[node], lengths[node], neighbor_limit))
    padded_neighbors = np.zeros((len(nodes), width), np.int64)
    padded_weights = np.zeros((len(nodes), channel_count, width), np.float32)
    for row, node in enumerate(nodes):
        # The nodes are sorted by width, so consecutive lists are far apart in memory.
        prefetched_node = nodes[min(row + PREFETCH_DISTANCE, len(nodes) - 1)]
        start, length = starts[prefetched_node], min(lengths[prefetched_node], width)
        prefetch_row(neighbors, start, length)
        prefetch_row(weights, start, length)
        prefetch_row(slots, start, length)
        column, slot_start, stop = 0, starts[node], starts[node] + lengths[node]
        while slot_start < stop:
            slot_end = find_slot_end(slots, slot_start, stop)
            slot = slots[slot_start]
            # Unsigned indexes skip numba's test for negative ones. A slice would add reference counting.
            for entry in range(np.uint64(slot_start), np.uint64(min(slot_end, slot_start + neighbor_limit))):
                if not (skip_self and neighbors[entry] == node):
                    padded_neighbors[row, np.uint64(column)] = neighbors[entry]
                    padded_weights[row, slot, np.uint64(column)] = weights[entry]
                    column += 1
            slot_start = slot_end
    degrees = _compute_degrees(starts, lengths, neighbors, weights, nodes, sums_weights, False)
    return padded_neighbors, padded_weights, degrees


@jit_nogil
def _plan_blocks_without_gil(*arguments: Any) -> tuple[IndexArray, IndexArray]:
    return _plan_blocks(*arguments)


@jit_nogil
def _pad_lists_without_gil(*arguments: Any) -> tuple[IndexArray, FloatArray, FloatArray]:
    return _pad_lists(*arguments)
