"""Random neighbor sampling, for training and index tuning. Serving never samples at random."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, Links, find_slot_end, get_links
from nodekin_graph.arrays import Array, BoolArray, IndexArray, jit
from nodekin_graph.ids import mix_hash


class LinkSplit(NamedTuple):
    """The links of nodes that simulate unseen nodes."""

    context: Links  # the model's input
    targets: Links  # the links to predict


def sample_links(
    adjacency: Adjacency, nodes: IndexArray, fanout: int, is_excluded: BoolArray, seed: int
) -> Links:
    """Samples up to `fanout` neighbors for each node and slot, and drops those marked in `is_excluded`.

    The destinations of the result are indexes into `nodes`.
    """
    destinations, entries = _sample_entries(*adjacency[:4], nodes, fanout, is_excluded, seed)
    neighbors = adjacency.neighbors[entries].astype(np.int64)
    return Links(destinations, neighbors, adjacency.slots[entries], adjacency.weights[entries])


@jit
def _sample_entries(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    nodes: IndexArray,
    fanout: int,
    is_excluded: BoolArray,
    seed: int,
) -> tuple[IndexArray, IndexArray]:
    capacity = 0
    for node in nodes:
        if lengths[node]:
            capacity += min(lengths[node], fanout * (1 + slots[starts[node] + lengths[node] - 1]))
    destinations, entries = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    entry_count, random_state = 0, np.uint64(seed)
    for position, node in enumerate(nodes):
        slot_start, list_end = starts[node], starts[node] + lengths[node]
        while slot_start < list_end:
            slot_size = find_slot_end(slots, slot_start, list_end) - slot_start
            sample_count = min(slot_size, fanout)
            # A list is sorted by hash, so one draw from each stratum of it is an unbiased sample.
            for stratum in range(sample_count):
                low, high = stratum * slot_size // sample_count, (stratum + 1) * slot_size // sample_count
                random_state += np.uint64(0x9E3779B97F4A7C15)
                entry = slot_start + low + np.int64(mix_hash(random_state) >> np.uint64(1)) % (high - low)
                if not is_excluded[neighbors[entry]]:
                    destinations[entry_count], entries[entry_count] = position, entry
                    entry_count += 1
            slot_start += slot_size
    return destinations[:entry_count], entries[:entry_count]


def shuffle_positions(links: Links, rng: np.random.Generator) -> IndexArray:
    """Returns each link's position in a random permutation of the links of its destination."""
    order = np.argsort(links.destinations + rng.random(len(links.destinations)))
    link_counts = np.bincount(links.destinations)
    positions = np.empty(len(order), np.int64)
    positions[order] = np.arange(len(order)) - np.repeat(np.cumsum(link_counts) - link_counts, link_counts)
    return positions


def split_links(links: Links, slot: int, context_sizes: IndexArray, rng: np.random.Generator) -> LinkSplit:
    """Splits `links` at random. Destination i keeps up to `context_sizes[i]` links as context.

    Its other links in `slot` are the targets. At least one link in `slot` is left out of its context.
    """
    positions = shuffle_positions(links, rng)
    is_in_slot = links.slots == slot
    last_positions = np.full(len(context_sizes), -1)
    np.maximum.at(last_positions, links.destinations[is_in_slot], positions[is_in_slot])
    # The next link replaces a last link of `slot` that would be in the context.
    limits = context_sizes + ((last_positions >= 0) & (last_positions < context_sizes))
    is_context = positions < limits[links.destinations]
    is_context &= positions != last_positions[links.destinations]
    context, targets = links.select(is_context), links.select(~is_context & is_in_slot)
    if not is_in_slot.all():  # a context neighbor is never recommended, even if its relation is another one
        targets = targets.remove_pairs(context)
    return LinkSplit(context, targets)


def get_visible_links(adjacency: Adjacency, nodes: IndexArray, is_excluded: BoolArray) -> Links:
    """Returns the result of `get_links` without the neighbors marked in `is_excluded`."""
    links = get_links(adjacency, nodes)
    return links.select(~is_excluded[links.neighbors])


def sample_walk_ends(
    adjacency: Adjacency,
    start_nodes: IndexArray,
    step_counts: IndexArray,
    is_excluded: BoolArray,
    rng: np.random.Generator,
) -> IndexArray:
    """Returns the last node of a random walk of `step_counts[i]` steps from each `start_nodes[i]`.

    A step does not move if the node has no neighbors, or if the sampled one is marked in `is_excluded`.
    """
    nodes = start_nodes.copy()
    for step in range(step_counts.max(initial=0)):
        active_walks = np.flatnonzero((step_counts > step) & (adjacency.lengths[nodes] > 0))
        current_nodes = nodes[active_walks]
        entries = adjacency.starts[current_nodes] + rng.integers(adjacency.lengths[current_nodes])
        next_nodes = adjacency.neighbors[entries]
        nodes[active_walks] = np.where(is_excluded[next_nodes], current_nodes, next_nodes)
    return nodes
