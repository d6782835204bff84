"""The compiled loops that insert and remove links in sorted neighbor lists.

`starts`, `lengths`, `neighbors`, `slots` and `weights` are the arrays of an `Adjacency`, and the parameters
that start with `link_` are the arrays of a `Links`.
"""

from typing import Any, cast

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nodekin_graph.adjacency import compute_sort_key, sort_by_keys
from nodekin_graph.arrays import Array, BoolArray, FloatArray, HashArray, IndexArray, jit, jit_nogil

_FIRST_INDEX = cast(int, np.int64(0))  # For a literal 0, numba would compile each callee once more.


@jit
def find_key_position(
    neighbors: Array, slots: Array, hashes: HashArray, start: int, end: int, destination: int, key: np.uint64
) -> int:
    """Returns the first entry in `start:end` whose sort key is at least `key`, or `end`."""
    while start < end:
        middle = (start + end) // 2
        if compute_sort_key(hashes, destination, neighbors[middle], slots[middle]) < key:
            start = middle + 1
        else:
            end = middle
    return start


@jit
def _locate_link(
    neighbors: Array,
    slots: Array,
    hashes: HashArray,
    start: int,
    end: int,
    destination: int,
    neighbor: int,
    slot: int,
) -> tuple[int, bool]:
    """Returns a link's index or insertion point in `start:end`, and whether the link exists."""
    key = compute_sort_key(hashes, destination, neighbor, slot)
    low = find_key_position(neighbors, slots, hashes, start, end, destination, key)
    while low < end and compute_sort_key(hashes, destination, neighbors[low], slots[low]) == key:
        if neighbors[low] == neighbor:
            return low, True
        low += 1
    return low, False


@jit
def _locate_links(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    hashes: HashArray,
    link_nodes: IndexArray,
    link_neighbors: IndexArray,
    link_slots: Array,
) -> tuple[IndexArray, BoolArray]:
    """Returns each link's offset or insertion point in its node's list, and whether the link exists."""
    offsets, exists = np.empty(len(link_nodes), np.int64), np.empty(len(link_nodes), np.bool_)
    for link, node in enumerate(link_nodes):
        start, end = starts[node], starts[node] + lengths[node]
        entry, exists[link] = _locate_link(
            neighbors, slots, hashes, start, end, node, link_neighbors[link], link_slots[link]
        )
        offsets[link] = entry - start
    return offsets, exists


@jit
def get_link_weights(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    weights: FloatArray,
    hashes: HashArray,
    link_nodes: IndexArray,
    link_neighbors: IndexArray,
    link_slots: Array,
) -> FloatArray:
    """Returns the weight of each link, or NaN for one that does not exist."""
    offsets, exists = _locate_links(
        starts, lengths, neighbors, slots, hashes, link_nodes, link_neighbors, link_slots
    )
    link_weights = np.full(len(link_nodes), np.nan, np.float32)
    for link, node in enumerate(link_nodes):
        if exists[link]:
            link_weights[link] = weights[starts[node] + offsets[link]]
    return link_weights


@intrinsic  # type: ignore[untyped-decorator]
def _move_bytes(_: Any, target_address: Any, source_address: Any, byte_count: Any) -> Any:
    """Emits a call to `memmove`."""

    def generate_call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memmove(builder, *pointers, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate_call


@jit
def _move_elements(array: Array, source_index: int, target_index: int, element_count: int) -> None:
    """Copies `element_count` elements within a contiguous `array`. The two ranges may overlap."""
    address, item_size = np.intp(array.ctypes.data), array.itemsize
    _move_bytes(
        address + target_index * item_size, address + source_index * item_size, element_count * item_size
    )


@jit
def _move_entries(
    neighbors: Array,
    slots: Array,
    weights: FloatArray,
    source_index: int,
    target_index: int,
    entry_count: int,
) -> None:
    _move_elements(neighbors, source_index, target_index, entry_count)
    _move_elements(slots, source_index, target_index, entry_count)
    _move_elements(weights, source_index, target_index, entry_count)


@jit
def _find_run_end(keys: Array, start: int, stop: int) -> int:
    """Returns the first index in `start:stop` whose key differs from `keys[start]`, or else `stop`."""
    end = start + 1
    while end < stop and keys[end] == keys[start]:
        end += 1
    return end


@jit
def _sort_insertions(
    indexes: IndexArray,
    hashes: HashArray,
    link_nodes: IndexArray,
    link_neighbors: IndexArray,
    link_slots: Array,
) -> None:
    """Sorts link `indexes` in place by node, then by sort key, then by neighbor, then by index."""
    node_keys, keys = link_nodes[indexes].astype(np.uint64), np.empty(len(indexes), np.uint64)
    sort_by_keys(node_keys, indexes)
    for position, link in enumerate(indexes):
        keys[position] = compute_sort_key(hashes, link_nodes[link], link_neighbors[link], link_slots[link])
    start = _FIRST_INDEX
    while start < len(indexes):
        stop = _find_run_end(node_keys, start, len(indexes))
        sort_by_keys(keys[start:stop], indexes[start:stop])
        while start < stop:  # Duplicate links have equal keys, as do neighbors whose hashes collide.
            end = _find_run_end(keys, start, stop)
            if end - start > 1:
                for position in range(start, end):
                    keys[position] = (link_neighbors[indexes[position]] << 32) | indexes[position]
                sort_by_keys(keys[start:end], indexes[start:end])
            start = end


@jit
def _merge_duplicates(
    indexes: IndexArray,
    link_nodes: IndexArray,
    link_neighbors: IndexArray,
    link_slots: Array,
    is_new: BoolArray,
) -> IndexArray:
    """Returns the last of each run of equal links in sorted `indexes`, and sets `is_new` for the first."""
    distinct_count = 0
    for link in indexes:
        previous_link = indexes[max(distinct_count - 1, 0)]
        if (
            distinct_count == 0
            or link_nodes[link] != link_nodes[previous_link]
            or link_neighbors[link] != link_neighbors[previous_link]
            or link_slots[link] != link_slots[previous_link]
        ):
            is_new[link] = True
            distinct_count += 1
        indexes[distinct_count - 1] = link
    return indexes[:distinct_count]


@jit
def _plan_capacities(nodes: IndexArray, lengths: Array, capacities: Array) -> IndexArray:
    """Returns the capacity with which each list must be relocated, or 0 if its insertions fit.

    `nodes` has the node of each insertion, sorted. A node's result is at its first index in `nodes`.
    """
    new_capacities = np.zeros(len(nodes), np.int64)
    run_start = _FIRST_INDEX
    while run_start < len(nodes):
        insertion_count, list_length = (
            _find_run_end(nodes, run_start, len(nodes)) - run_start,
            lengths[nodes[run_start]],
        )
        if list_length + insertion_count > capacities[nodes[run_start]]:
            new_capacities[run_start] = list_length + max(list_length + 4, insertion_count)
        run_start += insertion_count
    return new_capacities


@jit_nogil
def set_links(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    weights: FloatArray,
    capacities: Array,
    entry_count: int,
    hashes: HashArray,
    link_nodes: IndexArray,
    link_neighbors: IndexArray,
    link_slots: Array,
    link_weights: FloatArray,
    is_new: BoolArray,
) -> int:
    """Updates the links that exist and inserts the others. Returns the new `entry_count`, of entries in use.

    If that exceeds `len(neighbors)`, nothing was inserted: repeat the call with longer arrays.
    """
    offsets, exists = _locate_links(
        starts, lengths, neighbors, slots, hashes, link_nodes, link_neighbors, link_slots
    )
    insertions = np.empty(len(link_nodes), np.int64)
    insertion_count = 0
    for link, node in enumerate(link_nodes):
        if exists[link]:
            weights[starts[node] + offsets[link]] = link_weights[link]
        else:
            insertions[insertion_count] = link
            insertion_count += 1
    _sort_insertions(insertions[:insertion_count], hashes, link_nodes, link_neighbors, link_slots)
    insertions = _merge_duplicates(
        insertions[:insertion_count], link_nodes, link_neighbors, link_slots, is_new
    )
    nodes = link_nodes[insertions]
    run_start = _FIRST_INDEX
    new_capacities = _plan_capacities(nodes, lengths, capacities)
    required_count = entry_count + int(new_capacities.sum())
    while run_start < len(nodes) and required_count <= len(neighbors):
        node, run_end = nodes[run_start], _find_run_end(nodes, run_start, len(nodes))
        if new_capacities[run_start]:
            _move_entries(neighbors, slots, weights, starts[node], entry_count, lengths[node])
            starts[node], capacities[node] = entry_count, new_capacities[run_start]
            entry_count += new_capacities[run_start]
        end = starts[node] + lengths[node]
        for shift in range(run_end - run_start, 0, -1):  # In reverse order, so that each entry moves once.
            link = insertions[run_start + shift - 1]
            entry = starts[node] + offsets[link]
            _move_entries(neighbors, slots, weights, entry, entry + shift, end - entry)
            target_index, end = entry + shift - 1, entry
            neighbors[target_index], slots[target_index] = link_neighbors[link], link_slots[link]
            weights[target_index] = link_weights[link]
        lengths[node] += run_end - run_start
        run_start = run_end
    return required_count


@jit
def remove_links(
    starts: IndexArray,
    lengths: Array,
    neighbors: Array,
    slots: Array,
    weights: FloatArray,
    capacities: Array,
    hashes: HashArray,
    link_nodes: IndexArray,
    link_neighbors: IndexArray,
    link_slots: Array,
) -> BoolArray:
    """Removes the links that exist, and returns their mask. Of duplicate links, the first is set."""
    offsets, exists = _locate_links(
        starts, lengths, neighbors, slots, hashes, link_nodes, link_neighbors, link_slots
    )
    entries, removals = np.empty(len(link_nodes), np.int64), np.empty(len(link_nodes), np.int64)
    removal_count = 0
    for link, node in enumerate(link_nodes):
        if exists[link]:
            entries[removal_count], removals[removal_count] = starts[node] + offsets[link], link
            removal_count += 1
    keys = entries[:removal_count].view(np.uint64)
    sort_by_keys(
        keys, removals[:removal_count]
    )  # Lists do not overlap, so this also groups the links by node.
    is_removed = np.zeros(len(link_nodes), np.bool_)
    run_start = _FIRST_INDEX
    shift = 0
    while run_start < removal_count:
        node, run_end = link_nodes[removals[run_start]], _find_run_end(keys, run_start, removal_count)
        is_removed[removals[run_start:run_end].min()] = True
        is_last_of_node = run_end == removal_count or link_nodes[removals[run_end]] != node
        start = entries[run_start] + 1
        shift += 1
        end = starts[node] + lengths[node] if is_last_of_node else entries[run_end]
        _move_entries(neighbors, slots, weights, start, start - shift, end - start)
        if is_last_of_node:
            capacities[node] = max(capacities[node], lengths[node])
            lengths[node] -= shift
            shift = 0
        run_start = run_end
    return is_removed


@jit_nogil
def remove_links_nogil(*arguments: Any) -> BoolArray:
    """Runs `remove_links` without the GIL. It is separate because numba's cache ignores compiler options."""
    return remove_links(*arguments)
