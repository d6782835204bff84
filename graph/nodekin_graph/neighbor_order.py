"""The order in which an order-sensitive layer, such as the LSTM, aggregates neighbors: by their hashes."""

import numpy as np
import xxhash

from nodekin_graph.adjacency import Adjacency, get_links
from nodekin_graph.arrays import BoolArray, FloatArray, HashArray
from nodekin_graph.blocks import Block
from nodekin_graph.ids import mix_hashes


def sort_neighbors(block: Block, hashes: HashArray, slot_count: int) -> Block:
    """Returns the block with each node's neighbors sorted by hash. Padding and edges of weight 0 come last.

    `hashes` has one element for each row of the table that the block indexes.
    """
    has_weight = block.weights[:, :slot_count].any(axis=1)
    keys = np.where(has_weight, hashes[block.neighbors] >> 1, np.uint64(1 << 63))
    order = keys.argsort(axis=1, kind="stable")
    rows = np.arange(len(keys))[:, None]
    weights = np.take_along_axis(block.weights, order[:, None], axis=2)
    return Block(block.neighbors[rows, order], weights, block.degrees)


def compute_content_hashes(
    x: FloatArray, adjacency: Adjacency, hashes: HashArray, is_anonymous: BoolArray, round_count: int
) -> HashArray:
    """Returns a copy of `hashes` in which each row of `x` without an id is hashed by its content.

    The hash covers the row's features, and each round mixes in the hashes of its neighbors. Two nodes that
    a round does not distinguish send the same row at that layer, so their order does not matter.
    """
    nodes = np.flatnonzero(is_anonymous)
    hashes = hashes.copy()
    features = x[nodes] + np.float32(0)  # adding 0 turns -0.0 into 0.0
    hashes[nodes] = [xxhash.xxh3_64_intdigest(row.data) for row in features]
    links = get_links(adjacency, nodes)
    edge_keys = (links.weights.view(np.uint32).astype(np.uint64) << 8) + links.slots
    for _ in range(round_count):
        hash_sums = hashes[nodes]
        np.add.at(hash_sums, links.destinations, mix_hashes(hashes[links.neighbors] + mix_hashes(edge_keys)))
        hashes[nodes] = mix_hashes(hash_sums)
    return hashes
