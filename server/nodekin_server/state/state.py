"""A store's contents in memory: the graph, one model's rows for it, and the indexes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, ensure_capacity, split_range
from nodekin_graph.device import CPU, Device
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.files.checksums import wrap_corruption_errors
from nodekin_server.checkpoint.index_files import read_indexes
from nodekin_server.checkpoint.npy import preload_pages
from nodekin_server.checkpoint.reader import Checkpoint
from nodekin_server.codec.changes import decode_logged_change
from nodekin_server.commands import Change
from nodekin_server.locks import ReadWriteLock
from nodekin_server.mutable_graph.filters import FilterCache
from nodekin_server.mutable_graph.graph import NO_NODES, ChangeSummary
from nodekin_server.state.invalidation import StaleRows
from nodekin_server.state.ranking import StoreRanking
from nodekin_server.state.row_updates import compare_rows, copy_rows
from nodekin_server.wal.entry import LogEntry

STEP_NODES = 64  # in one step of a refresh, for which a writer may have to wait
FULL_REFRESH_STEP_NODES = 4 * STEP_NODES  # when much of a level is stale, or may be
MIN_BULK_NODES = 1 << 15  # a level with this many stale rows is computed as in a build, in the larger steps
REPLAY_STEP_NODES = 128 * STEP_NODES
MAX_SYNCHRONOUS_NODES = 256  # an edge write with at most this many nodes recomputes them before it returns
# If more of a level is stale, marking the whole next level costs less than finding the dependent rows.
MAX_INCREMENTAL_FRACTION = 0.3
_NO_LOCK = nullcontext()


class StoreState:
    """The data that requests read. Readers hold `lock`, and only one thread at a time may modify it.

    `rows` has a table for each level. Level 0 is computed from the nodes' inputs alone, and the last level
    holds the embeddings. `embedder` must use the assets of `checkpoint.model`, in which deletions erase
    learned vectors.
    """

    def __init__(self, checkpoint: Checkpoint, embedder: Embedder, indexed: bool = True) -> None:
        self.checkpoint_metadata = checkpoint.metadata
        self.position = checkpoint.metadata.position
        self.replayed_position = self.position  # `replay` has refreshed all the writes up to this position
        self.replay_time = time.monotonic()  # when that replay started
        self.model = checkpoint.model
        self.embedder = embedder
        self.lock = ReadWriteLock()
        self._neighborhood = neighborhood = embedder.neighborhood
        with wrap_corruption_errors(checkpoint.directory):
            self.graph = checkpoint.map_graph()
            self.rows = checkpoint.map_rows()
            self.indexes = read_indexes(checkpoint, self.embeddings, indexed)
            self.family_state = neighborhood.load_state(self.graph.history, checkpoint.map_memory)
        self.filters = FilterCache(self.graph, self.model.assets.known)
        manifest = self.model.manifest
        self.ranking = None
        if manifest.ranker and indexed:
            self.ranking = StoreRanking(self.model, manifest.ranker.config, self.graph)
        self._inputs_depend_on_edges = manifest.sends_degree or manifest.structure.follows_edges
        self._last_level = len(self.rows) - 1
        levels = range(neighborhood.first_stale_level, len(self.rows))
        self._stale_rows = StaleRows(self.graph, levels, len(self.rows[0]), neighborhood.neighbor_limit)

    @property
    def embeddings(self) -> FloatArray:
        """The last table of `rows`."""
        return self.rows[-1]

    @property
    def backlog(self) -> int:
        """The number of rows, changed lists and events that await a refresh."""
        return self._stale_rows.size + self.deferred_work

    @property
    def deferred_work(self) -> int:
        """The number of events that await a replay, which can take several refresh rounds."""
        return self._neighborhood.count_deferred_work(self.family_state)

    @property
    def is_approximate(self) -> bool:
        """Whether a refresh round must be exact to cover all the writes so far."""
        return self._neighborhood.is_approximate(self.family_state)

    @property
    def replays_late_events(self) -> bool:
        """Whether the model has memory, so that a late event costs a replay of all later events."""
        return self._neighborhood.replays_late_events

    @property
    def view(self) -> GraphView:
        """The current graph. A write may invalidate the view."""
        return GraphView(
            self.graph.neighbors.adjacency, self.graph.ids.hashes, family_state=self.family_state
        )

    def validate_search_time(self, time: float) -> None:
        """Raises `InputError` if the indexes do not support a search at the query `time`."""
        self._neighborhood.validate_search_time(self.family_state, time)

    def warm_up(self, device: Device = CPU) -> None:
        """Preloads the rows and, on a GPU, copies the rows and indexes there. Call it before any write."""
        for table in self.rows:
            preload_pages(table[: self.graph.ids.count])
        self.embedder.backend.mirror_tables(self.rows[:-1], for_unseen_nodes=True)
        if device.name == "cuda":
            self.indexes.move_to(device.runtime, self.embeddings)

    def apply_change(self, change: Change, position: int) -> ChangeSummary:
        """Applies a write atomically and recomputes the nodes that it wrote. Other rows may remain stale."""
        with self.lock.lock_exclusively():
            summary = self._apply_to_graph(change, position)
            self._recompute_written_rows(*_get_written_nodes(change, summary))
        return summary

    def apply_entries(self, entries: Iterable[LogEntry]) -> None:
        """Applies log entries like `apply`, but in one batch, to a state that has no readers yet."""
        node_groups = [(NO_NODES, NO_NODES, NO_NODES)]
        for position, action, request in entries:
            change = decode_logged_change(action, request, self.graph.schema)
            node_groups.append(_get_written_nodes(change, self._apply_to_graph(change, position)))
        self._recompute_written_rows(*(np.unique(np.concatenate(groups)) for groups in zip(*node_groups)))

    def replay_entries(self, entries: Iterable[LogEntry], *, only_active_indexes: bool = False) -> None:
        """Applies log entries to a state that has no readers yet, and refreshes it completely."""
        self.replay_time = time.monotonic()
        for position, action, request in entries:
            change = decode_logged_change(action, request, self.graph.schema)
            created_nodes = self._apply_to_graph(change, position).created
            self._update_indexes(created_nodes, np.full(len(created_nodes), np.inf, np.float32))
        for _ in self._refresh_rows(REPLAY_STEP_NODES, is_exact=True):
            pass
        for _ in self._encode_pending_vectors(only_active=only_active_indexes):
            pass
        self.replayed_position = self.position

    def refresh_rows(self, step_nodes: int = STEP_NODES, *, is_exact: bool = True) -> Iterator[None]:
        """Runs one refresh round, which covers all the writes before its start.

        It yields after each step of at most `step_nodes` nodes. Writes may be applied between steps.
        Unless `is_exact`, a temporal model's embeddings are refreshed only to within a tolerance.

        An index that is not being queried is updated only until the next write, so that it causes no lag.
        Its results remain correct, because a search scores all the pending nodes.
        """
        start_position = self.position
        yield from self._refresh_rows(step_nodes, is_exact=is_exact)
        for _ in self._encode_pending_vectors(only_active=False):
            yield
            if self.position != start_position:
                return

    def _refresh_rows(self, step_nodes: int, *, is_exact: bool) -> Iterator[None]:
        stale_rows = self._stale_rows
        if is_exact and self.is_approximate:
            step_nodes = max(step_nodes, FULL_REFRESH_STEP_NODES)
        yield from self._neighborhood.refresh_state(stale_rows, self.family_state, is_exact=is_exact)
        relinked_nodes = stale_rows.changed_lists.take_marked()
        for start, stop in split_range(0, len(relinked_nodes), step_nodes):
            claimed_nodes = stale_rows.changed_lists.claim_nodes(relinked_nodes[start:stop])
            self._neighborhood.invalidate_list_dependents(stale_rows, claimed_nodes)
            yield
        for level in stale_rows.by_level:
            yield from self._refresh_level(level, step_nodes)
        yield from self._encode_pending_vectors(only_active=True)

    def _refresh_level(self, level: int, step_nodes: int) -> Iterator[None]:
        dirty_set = self._stale_rows.by_level[level]
        marked_nodes = dirty_set.take_marked()
        is_incremental = len(marked_nodes) <= MAX_INCREMENTAL_FRACTION * self.graph.ids.count
        is_bulk = len(marked_nodes) >= MIN_BULK_NODES
        if is_bulk or not is_incremental:
            step_nodes = max(step_nodes, FULL_REFRESH_STEP_NODES)
        for start, stop in split_range(0, len(marked_nodes), step_nodes):
            nodes = dirty_set.claim_nodes(marked_nodes[start:stop])
            rows = self._compute_rows(level, nodes, is_bulk=is_bulk)
            self._write_rows(
                level, nodes, rows, self.lock.lock_exclusively(), invalidates_dependents=is_incremental
            )
            yield
            yield from self._encode_pending_vectors(only_active=True)
        if not is_incremental and level < self._last_level:
            self._stale_rows.mark(level + 1, np.arange(self.graph.ids.count))

    def _encode_pending_vectors(self, *, only_active: bool) -> Iterator[None]:
        while self.indexes.encode_pending(
            self.embeddings, self.lock.lock_exclusively, only_active=only_active
        ):
            yield

    def _apply_to_graph(self, change: Change, position: int) -> ChangeSummary:
        """Applies a write to the graph and to level 0, and marks the rows that it makes stale."""
        graph, stale_rows = self.graph, self._stale_rows
        summary = graph.apply_change(change, position)
        self.position = position
        if self.ranking:
            self.ranking.record_write(summary)
        if len(summary.tombstones.hashes):
            self.model.erase_vectors(summary.tombstones)
        if graph.ids.count > len(self.rows[0]):
            self.rows = [ensure_capacity(table, graph.ids.count) for table in self.rows]
            self.embedder.backend.mirror_tables(self.rows[:-1], for_unseen_nodes=True)
            stale_rows.ensure_node_capacity(len(self.rows[0]))
        self._neighborhood.record_write(
            stale_rows, self.family_state, summary.relinked_nodes, summary.history_change
        )
        affected_nodes = np.concatenate([summary.relinked_nodes, summary.created])
        for dirty_set in stale_rows.by_level.values():
            dirty_set.mark(affected_nodes)
        nodes, features = self._find_changed_inputs(change, summary, affected_nodes)
        if len(nodes):
            self._write_rows(0, nodes, self._compute_first_rows(nodes, features))
        self.filters.record_changes(np.concatenate([nodes, summary.deleted]))
        return summary

    def _find_changed_inputs(
        self, change: Change, summary: ChangeSummary, affected_nodes: IndexArray
    ) -> tuple[IndexArray, list[ColumnValues]]:
        """Returns the nodes whose model inputs a write may have changed, and their features."""
        upserted_nodes, created_nodes = summary.named_nodes[: change.upserted_count], summary.created
        if self._inputs_depend_on_edges:
            nodes = np.union1d(upserted_nodes, affected_nodes)
            return nodes, self.graph.get_features(nodes)
        if upserted_nodes.size == created_nodes.size and (upserted_nodes == created_nodes).all():
            return upserted_nodes, list(change.features)  # the write itself contains all their features
        if not change.features:
            return np.unique(created_nodes), []
        nodes = np.union1d(upserted_nodes, created_nodes)
        return nodes, self.graph.get_features(nodes)

    def _recompute_written_rows(
        self, written_nodes: IndexArray, upserted_nodes: IndexArray, created_nodes: IndexArray
    ) -> None:
        *inner_levels, last_level = self._stale_rows.by_level
        if inner_levels:
            dependencies = self._neighborhood.find_upsert_dependencies(self.view, upserted_nodes)
            inner_nodes = np.concatenate([written_nodes, *dependencies])
            for level in inner_levels:
                self._recompute_stale_rows(level, inner_nodes)
        self._recompute_stale_rows(last_level, written_nodes, created_nodes)

    def _recompute_stale_rows(
        self, level: int, nodes: IndexArray, created_nodes: IndexArray = NO_NODES
    ) -> None:
        """Recomputes the rows of `nodes` that are stale at `level`. The caller holds the exclusive lock."""
        stale_nodes = self._stale_rows.by_level[level].claim_nodes(nodes)
        self._write_rows(
            level, stale_nodes, self._compute_rows(level, stale_nodes), created_nodes=created_nodes
        )

    def _compute_rows(self, level: int, nodes: IndexArray, *, is_bulk: bool = False) -> FloatArray:
        if level:
            embedder = self.embedder.bulk_embedder if is_bulk else self.embedder
            return embedder.compute_next_rows(level - 1, self.rows[level - 1], self.view, nodes)
        if not nodes.size:
            return self.rows[0][:0]
        return self._compute_first_rows(nodes, self.graph.get_features(nodes))

    def _compute_first_rows(self, nodes: IndexArray, features: list[ColumnValues]) -> FloatArray:
        ids = self.graph.ids
        x = self.embedder.layout.encode_features(ids.types[nodes], features, ids.hashes[nodes])
        return self.embedder.compute_first_rows(x, self.view, nodes)

    def _write_rows(
        self,
        level: int,
        nodes: IndexArray,
        rows: FloatArray,
        lock: AbstractContextManager[None] = _NO_LOCK,
        created_nodes: IndexArray = NO_NODES,
        invalidates_dependents: bool = True,
    ) -> None:
        """Stores the rows that changed, and marks their dependents. Only the copy is done under `lock`.

        `created_nodes` is sorted. The indexes receive those nodes even if their embeddings are unchanged.
        """
        table = self.rows[level]
        distances = compare_rows(table, nodes, rows, 0.0)
        changed_nodes = nodes[distances > 0]
        with lock:
            copy_rows(table, nodes, rows, distances)
            self.embedder.backend.update_rows(table, changed_nodes)
            if level == self._last_level:
                if created_nodes.size:
                    is_created = (
                        created_nodes[np.searchsorted(created_nodes, nodes) % created_nodes.size] == nodes
                    )
                    distances[is_created] = np.inf
                self._update_indexes(nodes, distances)
        if invalidates_dependents and level < self._last_level and changed_nodes.size:
            self._neighborhood.invalidate_row_dependents(self._stale_rows, level, changed_nodes)

    def _update_indexes(self, nodes: IndexArray, distances: FloatArray) -> None:
        self.indexes.record_changes(self.embeddings, nodes, self.graph.ids.types[nodes], distances)


def _get_written_nodes(change: Change, summary: ChangeSummary) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Returns the nodes to recompute before a write returns, and those that it upserted and created."""
    upserted_nodes = summary.named_nodes[: change.upserted_count]
    if not change.upserted_count and len(summary.named_nodes) <= MAX_SYNCHRONOUS_NODES:
        return summary.named_nodes[summary.named_nodes >= 0], upserted_nodes, summary.created
    return np.concatenate([upserted_nodes, summary.created]), upserted_nodes, summary.created
