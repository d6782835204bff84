"""Neighbor lists: for each destination node, the neighbors that it aggregates from."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, HashArray, IndexArray, jit
from nodekin_graph.ids import mix_hash

NO_HASHES = np.empty(0, np.uint64)
_MAX_RANK_SORT_LENGTH = 32  # the longest list that `_sort_by_rank` accepts


class Links(NamedTuple):
    """Directed links in any order: `destinations[i]` aggregates from `neighbors[i]`."""

    destinations: IndexArray
    neighbors: IndexArray
    slots: Array  # uint8: the slot of the link's channel at the destination
    weights: FloatArray

    @classmethod
    def concatenate(cls, parts: list[Links]) -> Links:
        """Returns the links of all `parts` in order. A single part is returned without a copy."""
        if len(parts) == 1:
            return parts[0]
        empty_links = cls.create_unweighted(np.empty(0, np.int64), np.empty(0, np.int64))
        return cls(*(np.concatenate(columns) for columns in zip(empty_links, *parts)))

    @classmethod
    def create_unweighted(cls, destinations: IndexArray, neighbors: IndexArray) -> Links:
        """Returns links that all have slot 0 and weight 1."""
        link_count = len(destinations)
        return cls(destinations, neighbors, np.zeros(link_count, np.uint8), np.ones(link_count, np.float32))

    def reverse(self) -> Links:
        """Returns the links with destinations and neighbors swapped, and the same slots and weights."""
        return Links(self.neighbors, self.destinations, self.slots, self.weights)

    def remove_pairs(self, excluded: Links) -> Links:
        """Returns the links whose (destination, neighbor) pair is not in `excluded`, in any slot."""
        excluded_pairs = (excluded.destinations << 32) | excluded.neighbors
        return self.select(~np.isin((self.destinations << 32) | self.neighbors, excluded_pairs))

    def select(self, selector: Array) -> Links:
        """Returns the links that `selector`, a mask or an index array, selects."""
        return Links(
            self.destinations[selector],
            self.neighbors[selector],
            self.slots[selector],
            self.weights[selector],
        )


class Adjacency(NamedTuple):
    """Neighbor lists. The list of node n is the `lengths[n]` entries from `starts[n]`, sorted by slot.

    Lists need not be contiguous, so one list can move and grow without moving the others.
    """

    starts: IndexArray  # [nodes]
    lengths: Array  # int32 [nodes]
    neighbors: Array  # int32 [entries]
    slots: Array  # uint8 [entries]
    weights: FloatArray  # [entries]

    @classmethod
    def allocate(cls, node_count: int, entry_count: int) -> Adjacency:
        """Returns uninitialized arrays, which the caller must fill."""
        return cls(
            np.empty(node_count, np.int64),
            np.empty(node_count, np.int32),
            np.empty(entry_count, np.int32),
            np.empty(entry_count, np.uint8),
            np.empty(entry_count, np.float32),
        )

    def select(self, nodes: IndexArray) -> Adjacency:
        """Returns an adjacency whose list i is the list of `nodes[i]`. The entries are not copied."""
        return self._replace(starts=self.starts[nodes], lengths=self.lengths[nodes])


def build_stored_adjacency(links: Links, hashes: HashArray) -> Adjacency:
    """Builds one list for each node in `hashes`.

    Each list is sorted by `compute_sort_key`, so that the neighbors that a hub keeps under `max_neighbors`
    come first in their slot.
    """
    return Adjacency(*_group_links(len(hashes), *links, hashes, 0))


def build_request_adjacency(
    links: Links, node_count: int, merge_from: int = 0, hashes: HashArray = NO_HASHES
) -> Adjacency:
    """Builds the lists of the `node_count` nodes of a request.

    A repeated neighbor whose index is at least `merge_from` is kept once in each slot, with its maximum
    weight. With `hashes`, the lists are sorted like stored lists; otherwise by slot and neighbor index.
    """
    return Adjacency(*_group_links(node_count, *links, hashes, merge_from))


@jit
def compute_sort_key(hashes: HashArray, destination: int, neighbor: int, slot: int) -> np.uint64:
    """Returns an entry's sort key in a stored list: its slot, then a fixed hash of both (type, id) pairs."""
    pair_hash = mix_hash(hashes[destination] * np.uint64(0x9E3779B97F4A7C15) + hashes[neighbor])
    return (np.uint64(slot) << np.uint64(56)) | (pair_hash >> np.uint64(8))


@jit
def _group_links(
    node_count: int,
    destinations: IndexArray,
    neighbors: IndexArray,
    slots: Array,
    weights: FloatArray,
    hashes: HashArray,
    merge_from: int,
) -> tuple[Array, ...]:
    """Returns the fields of an `Adjacency`, with sorted lists whose duplicates are merged."""
    starts, lengths, order = _sort_by_destination(node_count, destinations)
    out_neighbors = np.empty(len(destinations), np.int32)
    out_slots, out_weights = np.empty_like(slots), np.empty_like(weights)
    keys = np.empty(max(lengths.max() if node_count else 0, 2 * _MAX_RANK_SORT_LENGTH), np.uint64)
    for node in range(node_count):
        link_indexes = order[starts[node] : starts[node] + lengths[node]]
        for i, link_index in enumerate(link_indexes):
            if len(hashes):
                keys[i] = compute_sort_key(hashes, node, neighbors[link_index], slots[link_index])
            else:  # the low byte makes the keys of a short list distinct
                keys[i] = (np.int64(slots[link_index]) << 56) | (neighbors[link_index] << 8) | (i & 255)
        if len(hashes) or len(link_indexes) > _MAX_RANK_SORT_LENGTH:
            sort_by_keys(keys, link_indexes)
        else:
            _sort_by_rank(keys, link_indexes)
        start = end = starts[node]
        for link_index in link_indexes:
            neighbor, slot, last_entry = neighbors[link_index], slots[link_index], end - 1
            if (
                end > start
                and out_neighbors[last_entry] == neighbor >= merge_from
                and out_slots[last_entry] == slot
            ):
                out_weights[last_entry] = max(out_weights[last_entry], weights[link_index])
            else:
                out_neighbors[end], out_slots[end], out_weights[end] = neighbor, slot, weights[link_index]
                end += 1
        lengths[node] = end - start
    return starts, lengths, out_neighbors, out_slots, out_weights


@jit
def _sort_by_destination(node_count: int, destinations: IndexArray) -> tuple[IndexArray, Array, IndexArray]:
    """Counting sort. Returns each destination's start and link count, and the sorted link indexes."""
    link_count = len(destinations)
    starts, lengths = np.empty(node_count, np.int64), np.zeros(node_count, np.int32)
    order = np.arange(link_count)
    is_sorted, run_start = True, 0
    # Count runs of equal destinations, because a request lists each node's links consecutively.
    for link_index in range(1, link_count + 1):
        if link_index == link_count or destinations[link_index] != destinations[run_start]:
            lengths[destinations[run_start]] += link_index - run_start
            is_sorted = is_sorted and (
                link_index == link_count or destinations[link_index] > destinations[run_start]
            )
            run_start = link_index
    end = 0
    for node in range(node_count):
        end += lengths[node]
        starts[node] = end - lengths[node] if is_sorted else end
    if not is_sorted:
        for link_index in range(link_count):  # fills each list from its end
            starts[destinations[link_index]] -= 1
            order[starts[destinations[link_index]]] = link_index
    return starts, lengths, order


@jit
def _sort_by_rank(keys: Array, values: IndexArray) -> None:
    """Sorts `values` in place by their distinct `keys`. It counts the smaller keys, which needs no branch.

    `keys` must have 2 * _MAX_RANK_SORT_LENGTH elements: those after the keys are scratch space.
    """
    value_count = len(values)
    for i in range(value_count):
        keys[_MAX_RANK_SORT_LENGTH + i] = values[i]
    keys[value_count:_MAX_RANK_SORT_LENGTH] = np.uint64(2**64 - 1)
    for i in range(value_count):
        rank, key = 0, keys[i]
        for j in range(_MAX_RANK_SORT_LENGTH):
            rank += keys[j] < key
        values[rank] = keys[_MAX_RANK_SORT_LENGTH + i]


@jit
def sort_by_keys(keys: Array, values: IndexArray) -> None:
    """Sorts `values` and their `keys` in place with Shell sort.

    Most lists are short, and on those numba's argsort spends most of its time allocating.
    """
    gap = 1
    while gap * 9 < len(values):
        gap = gap * 9 // 4 + 1
    while gap:
        for i in range(gap, len(values)):
            key, value, j = keys[i], values[i], i
            while j >= gap and keys[j - gap] > key:
                keys[j], values[j] = keys[j - gap], values[j - gap]
                j -= gap
            keys[j], values[j] = key, value
        gap = 0 if gap == 1 else max(1, gap * 4 // 9)


@jit
def find_slot_end(slots: Array, start: int, end: int) -> int:
    """Returns the end of the run of entries in the sorted `slots[start:end]` that equal `slots[start]`."""
    slot, low = slots[start], start
    if slots[end - 1] == slot:
        return end
    while end - low > 1:
        middle = (low + end) // 2
        if slots[middle] == slot:
            low = middle
        else:
            end = middle
    return end


@jit
def _list_entries(starts: IndexArray, lengths: Array, nodes: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Returns, for every entry in the lists of `nodes`, its node's index in `nodes` and its entry index."""
    entry_count = 0
    for node in nodes:
        entry_count += lengths[node]
    destinations, entries = np.empty(entry_count, np.int64), np.empty(entry_count, np.int64)
    output_index = 0
    for position, node in enumerate(nodes):
        for entry in range(starts[node], starts[node] + lengths[node]):
            destinations[output_index], entries[output_index] = position, entry
            output_index += 1
    return destinations, entries


def get_links(adjacency: Adjacency, nodes: IndexArray) -> Links:
    """Returns the complete lists of `nodes` as links whose destinations are indexes into `nodes`."""
    destinations, entries = _list_entries(adjacency.starts, adjacency.lengths, nodes)
    neighbors = adjacency.neighbors[entries].astype(np.int64)
    return Links(destinations, neighbors, adjacency.slots[entries], adjacency.weights[entries])
