"""A treap for each node, which orders the node's entries by time and then by key.

An entry's priority is a hash of its index, so each operation takes logarithmic time in the node's degree for
any order of insertion. Each entry also links to its predecessor, so that the latest entries are read without
a search. Entry 0 is the null entry.
"""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, HashArray, IndexArray, jit
from nodekin_graph.temporal.event_tables import hash_integers

OLDER, NEWER, PREVIOUS = range(3)  # the columns of `links`: the two children, and the predecessor
ROOT, NEWEST = range(2)  # the columns of `node_entries`


class Treaps(NamedTuple):
    """The arrays of all treaps. The last is by node, and the others are by entry."""

    destinations: Array
    times: Array
    keys: HashArray
    links: Array
    node_entries: Array


@jit
def build_treaps(treaps: Treaps, entry_count: int) -> None:
    """Inserts all entries, which are sorted by time and key, into empty treaps in linear time."""
    links, node_entries = treaps.links, treaps.node_entries
    parents = np.zeros(entry_count, np.int32)  # valid on the path from each root to its newest entry
    for entry in range(1, entry_count):
        node, priority = treaps.destinations[entry], hash_integers(entry, 0)
        parent = links[entry, PREVIOUS] = node_entries[node, NEWEST]
        while parent and hash_integers(parent, 0) < priority:
            links[entry, OLDER] = parent
            parent = parents[parent]
        parents[entry] = parent
        node_entries[node, NEWEST] = entry
        if parent:
            links[parent, NEWER] = entry
        else:
            node_entries[node, ROOT] = entry


@jit
def _get_side(times: Array, keys: HashArray, entry: int, other_entry: int) -> int:
    """Returns the side of `other_entry` on which `entry` belongs.

    The index orders the two copies of an event that one change removes and adds again.
    """
    is_newer = (times[entry], keys[entry], entry) > (times[other_entry], keys[other_entry], other_entry)
    return NEWER if is_newer else OLDER


@jit
def insert_entries(treaps: Treaps, entries: IndexArray) -> None:
    """Inserts entries whose links are zero."""
    destinations, times, keys, links, node_entries = treaps
    for entry in entries:
        node, priority = destinations[entry], hash_integers(entry, 0)
        predecessor = successor = parent = parent_side = 0
        older_parent, older_side, newer_parent, newer_side = entry, OLDER, entry, NEWER
        other_entry, is_splitting = node_entries[node, ROOT], False
        while other_entry:
            side = _get_side(times, keys, entry, other_entry)
            child = links[other_entry, side]
            if side == NEWER:
                predecessor = other_entry
            else:
                successor = other_entry
            is_splitting = is_splitting or hash_integers(other_entry, 0) < priority
            if not is_splitting:
                parent, parent_side = other_entry, side
            elif side == NEWER:  # the rest of the path is split into the two subtrees of `entry`
                links[older_parent, older_side] = other_entry
                older_parent, older_side = other_entry, NEWER
            else:
                links[newer_parent, newer_side] = other_entry
                newer_parent, newer_side = other_entry, OLDER
            other_entry = child
        links[older_parent, older_side] = links[newer_parent, newer_side] = 0
        links[entry, PREVIOUS] = predecessor
        if parent:
            links[parent, parent_side] = entry
        else:
            node_entries[node, ROOT] = entry
        if successor:
            links[successor, PREVIOUS] = entry
        else:
            node_entries[node, NEWEST] = entry


@jit
def remove_entries(treaps: Treaps, entries: IndexArray) -> None:
    """Removes distinct entries that are in their treaps."""
    destinations, times, keys, links, node_entries = treaps
    for entry in entries:
        node = destinations[entry]
        links[0, OLDER] = node_entries[node, ROOT]  # the null entry serves as the root's parent
        successor, parent, side = 0, 0, OLDER
        while links[parent, side] != entry:
            parent = links[parent, side]
            side = _get_side(times, keys, entry, parent)
            if side == OLDER:
                successor = parent
        older_subtree = links[entry, OLDER]
        newer_subtree = other_entry = links[entry, NEWER]
        while other_entry:
            successor, other_entry = other_entry, links[other_entry, OLDER]
        while older_subtree and newer_subtree:  # merges the two subtrees
            if hash_integers(older_subtree, 0) > hash_integers(newer_subtree, 0):
                links[parent, side] = older_subtree
                parent, side, older_subtree = older_subtree, NEWER, links[older_subtree, NEWER]
            else:
                links[parent, side] = newer_subtree
                parent, side, newer_subtree = newer_subtree, OLDER, links[newer_subtree, OLDER]
        links[parent, side] = max(older_subtree, newer_subtree)
        node_entries[node, ROOT] = links[0, OLDER]
        if successor:
            links[successor, PREVIOUS] = links[entry, PREVIOUS]
        else:
            node_entries[node, NEWEST] = links[entry, PREVIOUS]


@jit
def collect_entries(
    times: Array,
    links: Array,
    node_entries: Array,
    nodes: IndexArray,
    stop_times: Array,
    min_times: Array,
    max_entries: int,
) -> IndexArray:
    """Returns [nodes, max_entries]: each node's newest entries in [min_time, stop_time), padded with 0."""
    entries = np.zeros((len(nodes), max_entries), np.int64)
    for row, node in enumerate(nodes):
        entry = node_entries[node, NEWEST] if node < len(node_entries) else 0
        if entry and times[entry] >= stop_times[row]:
            entry, other_entry = 0, node_entries[node, ROOT]
            while other_entry:
                if times[other_entry] < stop_times[row]:
                    entry, other_entry = other_entry, links[other_entry, NEWER]
                else:
                    other_entry = links[other_entry, OLDER]
        column = 0
        while entry and column < max_entries and times[entry] >= min_times[row]:
            entries[row, column] = entry
            entry = links[entry, PREVIOUS]
            column += 1
    return entries
