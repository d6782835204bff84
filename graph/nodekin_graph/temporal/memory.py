"""Embeds nodes at a given time from an event history, and maintains the node memory of a TGN."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, FloatArray, IndexArray, ensure_capacity, jit, split_range
from nodekin_graph.backends.base import Backend
from nodekin_graph.blocks import Block, BlockOptions, NeighborLists, iterate_blocks
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.temporal.entry_index import EntryIndex
from nodekin_graph.temporal.history import History, HistoryChange
from nodekin_graph.temporal.replay import ReplayQueue

BLOCK_ENTRIES = 4096  # in one call of the back end
BLOCKS_PER_GATHER = 16
MEMORY_TOLERANCE = 0.01  # in any element of a memory, which lies between -1 and 1
BUILD_STEP_EVENTS = 1 << 15
MAX_SYNCHRONOUS_EVENTS = 64  # a change that invalidates at most this many other events replays them at once


class EventBatch(NamedTuple):
    """The events of B nodes, each at its own time. Column 0 is the node, and the rest are neighbors."""

    nodes: IndexArray  # [B, 1 + W]
    versions: IndexArray  # [B, 1 + W] the entries that index the memory of those nodes
    weights: FloatArray  # [B, channels, W]: 1 in the event's slot, then its two ages, then its features


class Timeline:
    """A history together with the memory that one temporal model derives from it.

    `memory[entry]` is a *version*: the memory of the entry's destination after that time. It is set for the
    *head* entry of each node and time, which is the one with the greatest key. A read therefore finds the
    memory at any time and changes nothing. Simultaneous events all start from the memory before their
    time, so they do not affect one another.

    A version depends on the number of events in the whole graph since its node's previous event, so a late or
    a removed event invalidates nearly every later version. Those wait in `replay_queue`.
    """

    def __init__(
        self,
        manifest: Manifest,
        backend: Backend,
        history: History,
        map_memory: Callable[[int, int], FloatArray] | None = None,
    ) -> None:
        """`map_memory(row_count, width)` returns the saved memory. Without it, the history is replayed."""
        assert manifest.structure.temporal is not None
        self.history = history
        self.entries = EntryIndex(history)
        self.replay_queue = ReplayQueue(self.entries.order)
        self._config = manifest.structure.temporal
        self.manifest = manifest
        self.backend = backend
        shape = (self.entries.count, self._config.memory)
        self.memory = map_memory(*shape) if map_memory else np.zeros(shape, np.float32)
        if self._config.memory and not map_memory:
            self.replay_queue.invalidate_after(-np.inf)
            self._replay_history()

    def apply_change(self, change: HistoryChange) -> IndexArray:
        """Applies the history's latest `change`, and returns the nodes that it updates synchronously.

        The versions of the changed events are computed now, even from stale inputs, so reads reflect them.
        """
        entry_index, queue = self.entries, self.replay_queue
        entry_index.apply_change(change)
        entries = entry_index.get_event_entries(
            np.concatenate([change.added_indexes, change.removed_indexes, change.updated_indexes])
        )
        self.memory = ensure_capacity(self.memory, entry_index.count)
        if not self._config.memory or not len(entries):
            return entry_index.get_destinations(entries)
        start_time = float(entry_index.times[entries].min())
        later_count = entry_index.order.count_events_after(start_time)
        # Of the later events, those that were just added are computed in any case.
        invalidated_count = later_count - np.count_nonzero(change.added.times > start_time)
        if len(change.removed_indexes) or invalidated_count:
            if queue.size or invalidated_count > MAX_SYNCHRONOUS_EVENTS:
                queue.invalidate_after(start_time)
            else:
                later_events = entry_index.order.indexes[self.history.count - later_count :]
                entries = np.concatenate([entries, entry_index.get_event_entries(later_events)])
        self._compute_versions(entry_index.find_heads(entries))
        return entry_index.get_destinations(entries)

    def replay_events(self, event_indexes: Array) -> IndexArray:
        """Recomputes the versions of events from `replay_queue`.

        Returns the nodes whose current memory has changed by more than `MEMORY_TOLERANCE`.
        """
        entry_index = self.entries
        heads = entry_index.find_heads(entry_index.get_event_entries(event_indexes))
        nodes = entry_index.get_destinations(heads)
        is_current = self.find_versions(nodes, np.full(len(nodes), np.inf)) == heads
        previous_memory = self.memory[heads[is_current]]
        self._compute_versions(heads)
        distances = np.abs(self.memory[heads[is_current]] - previous_memory).max(axis=1)
        return np.asarray(nodes[is_current][distances > MEMORY_TOLERANCE])

    def build_messages(self, heads: IndexArray) -> EventBatch:
        """Returns the events that determine each head entry's version.

        Their ages are measured from the node's previous event.
        """
        entry_index = self.entries
        nodes, times = entry_index.get_destinations(heads), entry_index.times[heads]
        entries = entry_index.get_entries_before(
            nodes, np.nextafter(times, np.inf), self._config.history, times
        )
        previous_entries = entry_index.get_entries_before(nodes, times, 1)
        return self._build_batch(nodes, times, entries, previous_entries.repeat(entries.shape[1], axis=1))

    def gather_events(self, nodes: IndexArray, times: Array) -> EventBatch:
        """Returns the latest events of each node strictly before its time; with windows, of each window."""
        config = self._config
        if not config.windows:
            entries = self.entries.get_entries_before(nodes, times, config.history)
            return self._build_batch(nodes, times, entries, entries)
        window_starts = (np.floor(times / config.window)[:, None] - np.arange(config.windows)) * config.window
        # Rounding can put the start of the current window after the query's time.
        window_starts = np.minimum(window_starts, times[:, None])
        window_stops = np.column_stack([times, window_starts[:, :-1]])
        entries = self.entries.get_entries_before(
            nodes.repeat(config.windows), window_stops.ravel(), config.history, window_starts.ravel()
        ).reshape(len(nodes), config.windows * config.history)
        order = np.argsort(entries == 0, axis=1, kind="stable")
        entries = np.take_along_axis(entries, order, axis=1)
        batch = self._build_batch(nodes, times, entries, entries)
        window_ages = order[:, : batch.weights.shape[2]] // config.history
        batch.weights[:, self.manifest.schema.slot_count + 1] = window_ages  # replaces the age in events
        return batch

    def embed_nodes(self, table: FloatArray, nodes: IndexArray, times: Array) -> FloatArray:
        """Returns the embedding of `nodes[i]` at `times[i]`. `table` has every node's row, without memory."""
        embeddings = np.empty((len(nodes), self.manifest.architecture.dim), np.float32)
        last_layer = len(self.manifest.row_widths) - 1
        block_size = max(1, BLOCK_ENTRIES // (self._config.history * (self._config.windows or 1)))
        for chunk_start, chunk_stop in split_range(0, len(nodes), BLOCKS_PER_GATHER * block_size):
            chunk = self.gather_events(nodes[chunk_start:chunk_stop], times[chunk_start:chunk_stop])
            for start, stop in split_range(0, chunk_stop - chunk_start, block_size):
                block_nodes = chunk.nodes[start:stop]
                rows = self.gather_rows(table, block_nodes.ravel(), chunk.versions[start:stop].ravel())
                row_indexes = np.arange(block_nodes.size).reshape(block_nodes.shape)
                degrees = np.zeros((stop - start, 1), np.float32)
                block = Block(row_indexes[:, 1:].copy(), chunk.weights[start:stop], degrees)
                embeddings[chunk_start + start : chunk_start + stop] = self.backend.compute_next_rows(
                    last_layer, rows, row_indexes[:, 0], block
                )
        return embeddings

    def embed_unseen(self, x: FloatArray, adjacency: Adjacency, table: FloatArray, time: float) -> FloatArray:
        """Returns the embeddings of unseen nodes. Each neighbor counts as an event just before `time`."""
        manifest, slot_count = self.manifest, self.manifest.schema.slot_count
        embeddings = np.empty((len(x), manifest.architecture.dim), np.float32)
        extra_channels = np.zeros((len(adjacency.neighbors), manifest.channels - slot_count), np.float32)
        neighbor_lists = NeighborLists(adjacency, extra_channels)
        for positions, block in iterate_blocks(neighbor_lists, np.arange(len(x)), BlockOptions(slot_count)):
            neighbors = block.neighbors.ravel()
            versions = self.find_versions(neighbors, np.full(len(neighbors), time))
            tables = [self.gather_rows(table, neighbors, versions)] * len(manifest.row_widths)
            block = block._replace(neighbors=np.arange(len(neighbors)).reshape(block.neighbors.shape))
            embeddings[positions] = self.backend.embed_unseen(x[positions], tables, block)
        return embeddings

    def _replay_history(self) -> None:
        self.replay_queue.start_pass()
        while len(events := self.replay_queue.take_events(BUILD_STEP_EVENTS)):
            self._compute_versions(self.entries.find_heads(self.entries.get_event_entries(events)))

    def _compute_versions(self, heads: IndexArray) -> None:
        """Computes the versions of sorted `heads`. Those that do not depend on one another form one batch."""
        if not len(heads):
            return
        _, versions, weights = self.build_messages(heads)
        depths = _compute_dependency_depths(heads, versions, np.argsort(self.entries.times[heads]))
        order = np.argsort(depths, kind="stable")
        self._write_versions(heads[order], versions[order], weights[order], np.bincount(depths))

    def _write_versions(
        self, heads: IndexArray, versions: IndexArray, weights: FloatArray, batch_sizes: IndexArray
    ) -> None:
        """Runs the memory layer on consecutive batches, each of which may depend on the earlier ones."""
        row_width = self.manifest.row_widths[0]
        memory_start = row_width - self._config.memory
        batch_stops = np.cumsum(batch_sizes).tolist()
        row_indexes = np.arange(batch_sizes.max() * versions.shape[1]).reshape(-1, versions.shape[1])
        node_rows, neighbor_rows = row_indexes[:, 0].copy(), row_indexes[:, 1:].copy()
        table = np.zeros((row_indexes.size, row_width), np.float32)
        degrees = np.zeros((len(row_indexes), 1), np.float32)
        for start, stop in zip([0, *batch_stops], batch_stops):
            input_versions, batch_size = versions[start:stop].ravel(), stop - start
            table[: len(input_versions), memory_start:] = self.memory[input_versions]
            block = Block(neighbor_rows[:batch_size], weights[start:stop], degrees[:batch_size])
            rows = self.backend.compute_next_rows(0, table, node_rows[:batch_size], block)
            self.memory[heads[start:stop]] = rows[:, memory_start:]

    def _build_batch(
        self, nodes: IndexArray, times: Array, entries: IndexArray, age_entries: IndexArray
    ) -> EventBatch:
        """Returns `entries` as a batch. Each one's age is that of the same element of `age_entries`."""
        history, entry_index, slot_count = self.history, self.entries, self.manifest.schema.slot_count
        batch_nodes, weights = _encode_entries(
            nodes,
            times,
            entries,
            age_entries,
            (entry_index.neighbors, entry_index.slots, entry_index.times),
            entry_index.order.times,
            self._config.unit,
            slot_count,
            self.manifest.channels,
        )
        if history.count and history.schema.event_columns:
            entries = entries[:, : weights.shape[2]]
            features = history.features[entry_index.event_indexes[entries]]
            weights[:, slot_count + 2 :] = np.arcsinh(features).transpose(0, 2, 1) * (entries > 0)[:, None]
        versions = self.find_versions(batch_nodes.ravel(), times.repeat(batch_nodes.shape[1]))
        return EventBatch(batch_nodes, versions.reshape(batch_nodes.shape), weights)

    def find_versions(self, nodes: IndexArray, times: Array) -> IndexArray:
        """Returns the version of the memory of each `nodes[i]` at `times[i]`."""
        if not self._config.memory:
            return np.zeros_like(nodes)
        return self.entries.get_entries_before(nodes, times, 1)[:, 0]

    def gather_rows(self, table: FloatArray, nodes: IndexArray, versions: IndexArray) -> FloatArray:
        """Returns copies of the nodes' rows, with the memory `versions` in the last columns."""
        rows = table.take(nodes, axis=0)
        if self._config.memory:
            rows[:, -self._config.memory :] = self.memory[versions]
        return rows


@jit
def _encode_entries(
    nodes: IndexArray,
    times: Array,
    entries: IndexArray,
    age_entries: IndexArray,
    entry_columns: tuple[Array, Array, Array],
    event_times: Array,
    time_unit: float,
    slot_count: int,
    channel_count: int,
) -> tuple[IndexArray, FloatArray]:
    """Returns the `nodes` and `weights` of an `EventBatch`, without the events' features.

    The two ages are the elapsed time and the number of the graph's other events since. The second keeps its
    meaning when the event rate changes. Times are subtracted in float64. `event_times` is sorted.
    """
    neighbors, slots, entry_times = entry_columns
    width = max(1, int((entries > 0).sum(axis=1).max())) if len(nodes) else 1
    batch_nodes = np.zeros((len(nodes), 1 + width), np.int64)
    weights = np.zeros((len(nodes), channel_count, width), np.float32)
    for row, node in enumerate(nodes):
        batch_nodes[row] = node
        event_count = _count_smaller_values(event_times, times[row])
        for column in range(width):
            entry, age_entry = entries[row, column], age_entries[row, column]
            if entry:
                batch_nodes[row, 1 + column] = neighbors[entry]
                weights[row, slots[entry], column] = 1
                if age_entry:
                    elapsed_time = times[row] - entry_times[age_entry]
                    elapsed_events = event_count - _count_smaller_values(event_times, entry_times[age_entry])
                    weights[row, slot_count, column] = np.log1p(elapsed_time / time_unit)
                    weights[row, slot_count + 1, column] = np.log(elapsed_events)
    return batch_nodes, weights


@jit
def _count_smaller_values(values: Array, value: float) -> int:
    """Returns the number of sorted `values` below `value`. It compiles faster than `np.searchsorted`."""
    start, length = 0, len(values)
    while length > 1:
        half = length // 2
        start += half if values[start + half - 1] < value else 0
        length -= half
    return start + (1 if length and values[start] < value else 0)


@jit
def _compute_dependency_depths(heads: IndexArray, versions: IndexArray, time_order: IndexArray) -> IndexArray:
    """Returns a depth from 0 for each head, greater than the depths of the heads among its `versions`.

    `heads` must be sorted, and `time_order` must sort them by time.
    """
    depths = np.zeros(len(heads), np.int64)
    for row in time_order:
        for version in versions[row]:
            input_row = _count_smaller_values(heads, version)
            if input_row < len(heads) and heads[input_row] == version:
                depths[row] = max(depths[row], depths[input_row] + 1)
    return depths
