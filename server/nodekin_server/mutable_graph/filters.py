"""Caches the masks of the nodes that satisfy a recommendation's conditions, and the codes for `max_per`."""

import threading
from collections import deque
from functools import partial

import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import IndexArray, ensure_capacity
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_server.commands import Where
from nodekin_server.index.search import AllowedNodes
from nodekin_server.mutable_graph.graph import MutableGraph
from nodekin_server.mutable_graph.predicates import compile_filter
from nodekin_server.mutable_graph.value_codes import ValueCodes

MAX_CACHE_BYTES = 64 << 20
MIN_CACHE_ENTRIES = 4  # This many masks are kept even if they exceed `MAX_CACHE_BYTES`.
MAX_CACHE_ENTRIES = 1024
JOURNAL_LENGTH = 10_000  # A mask that is older than this many writes is recomputed for all nodes.

type _CacheKey = tuple[int, Where, bool]


class _CacheEntry:
    def __init__(self, type_index: int, where: Where, only_new: bool) -> None:
        self.type_index = type_index
        self.only_new = only_new
        self.evaluate_filter = compile_filter(where)
        self.version = -JOURNAL_LENGTH - 1  # Older than the journal, so the first update tests every node.
        self.allowed_nodes = AllowedNodes.from_mask(np.zeros(0, np.bool_))
        self.lock = threading.Lock()


class _CodesEntry:
    def __init__(self, value_type: pa.DataType) -> None:
        self.value_type = value_type
        self.version = -JOURNAL_LENGTH - 1
        self.codes = ValueCodes()
        self.lock = threading.Lock()


class FilterCache:
    """An LRU cache of filter masks. An update tests only the nodes written since the mask's last use."""

    def __init__(self, graph: MutableGraph, known_vectors: NodeVectors | None) -> None:
        self._graph = graph
        self._known_vectors = known_vectors
        self._lock = threading.Lock()
        self._entries: dict[_CacheKey, _CacheEntry] = {}  # The most recently used is last.
        self._codes_entries: dict[tuple[int, str], _CodesEntry] = {}  # By type index and column name.
        self._journal: deque[IndexArray] = deque(maxlen=JOURNAL_LENGTH)  # The nodes of each recent write.
        self._version = 0  # The number of writes that were added to the journal.

    def record_changes(self, nodes: IndexArray) -> None:
        """Records that a write created, updated or deleted `nodes`. No read may be running."""
        if len(nodes) and (self._entries or self._codes_entries):
            self._journal.append(nodes)
            self._version += 1

    def get_allowed_nodes(self, type_index: int, where: Where, only_new: bool = False) -> AllowedNodes:
        """Returns the live nodes of a type that satisfy every condition in `where`.

        With `only_new`, it keeps only the nodes that `NodeVectors.are_new` accepts.
        """
        graph = self._graph
        if not where and not only_new:
            return AllowedNodes(
                graph.alive, int(graph.node_counts[type_index]), partial(graph.get_nodes_of_type, type_index)
            )
        key = (type_index, where, only_new)
        max_entries = min(MAX_CACHE_ENTRIES, max(MIN_CACHE_ENTRIES, MAX_CACHE_BYTES // len(graph.alive)))
        with self._lock:
            entry = self._entries.pop(key, None) or _CacheEntry(*key)
            self._entries[key] = entry
            while len(self._entries) > max_entries:
                del self._entries[next(iter(self._entries))]
        with entry.lock:
            if entry.version != self._version:
                self._update_entry(entry)
            return entry.allowed_nodes

    def get_value_codes(self, type_index: int, column_name: str) -> ValueCodes:
        """Returns the current codes of a column, for the live nodes of its type."""
        graph, key = self._graph, (type_index, column_name)
        column = graph.columns[type_index][column_name]
        with self._lock:
            entry = self._codes_entries.get(key)
            if not entry or entry.value_type != column.type:  # A write can convert a column to text.
                entry = self._codes_entries[key] = _CodesEntry(column.type)
        with entry.lock:
            if entry.version != self._version:
                nodes = self._get_written_nodes(type_index, entry.version)
                if nodes is None:
                    nodes, entry.codes = graph.get_nodes_of_type(type_index), ValueCodes()
                entry.codes.set_values(nodes, column.take_values(nodes), len(graph.alive))
                entry.version = self._version
            return entry.codes

    def _get_written_nodes(self, type_index: int, version: int) -> IndexArray | None:
        """Returns the type's nodes that were written after `version`, or None if the journal is too short."""
        write_count = self._version - version
        if write_count > len(self._journal):
            return None
        nodes = np.concatenate(
            [self._journal[-journal_offset] for journal_offset in range(1, write_count + 1)]
        )
        return np.asarray(nodes[self._graph.ids.types[nodes] == type_index])

    def _update_entry(self, entry: _CacheEntry) -> None:
        graph = self._graph
        nodes = self._get_written_nodes(entry.type_index, entry.version)
        if nodes is None:
            nodes = graph.get_nodes_of_type(entry.type_index)
            mask = np.zeros(len(graph.alive), np.bool_)
        else:
            mask = ensure_capacity(entry.allowed_nodes.mask, len(graph.alive))
        is_allowed = graph.alive[nodes]
        if entry.only_new and self._known_vectors:
            is_allowed &= self._known_vectors.are_new(graph.ids.hashes[nodes])
        mask[nodes] = is_allowed & entry.evaluate_filter(graph.columns[entry.type_index], nodes)
        entry.allowed_nodes = AllowedNodes.from_mask(mask)
        entry.version = self._version
