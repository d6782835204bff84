"""A mutable, model-independent graph of ids, raw values, edges and events."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nodekin_graph.adjacency import Adjacency, Links
from nodekin_graph.arrays import Array, BoolArray, IndexArray, ensure_capacity, split_range
from nodekin_graph.errors import UnknownNodeError, quote_value
from nodekin_graph.events import Events
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.graph import Graph
from nodekin_graph.ids import IdTable, unpack_ids
from nodekin_graph.parsing import get_arrow_type, to_vector_array
from nodekin_graph.schema import Column, Schema
from nodekin_graph.temporal.history import HistoryChange
from nodekin_graph.tombstones import NO_TOMBSTONES, Tombstones
from nodekin_server.commands import NO_PAIRS, Change, Pairs
from nodekin_server.mutable_graph.columns import MutableColumn, split_by_row
from nodekin_server.mutable_graph.edge_lists import EdgeLists, build_directions
from nodekin_server.mutable_graph.edges import MutableEdges
from nodekin_server.mutable_graph.events import MutableEvents, drop_events
from nodekin_server.mutable_graph.idempotency import IdempotencyWindow
from nodekin_server.mutable_graph.item_table import StoredItemTable
from nodekin_server.mutable_graph.stream_state import INITIAL_STREAM_STATE, StreamState
from nodekin_server.mutable_graph.tombstone_set import TombstoneSet

NO_NODES = np.empty(0, np.int64)
_EMPTY_MASK = np.empty(0, np.bool_)
_CHUNK_SIZE = 1 << 16


class ChangeSummary(NamedTuple):
    """The effect of one write on the graph."""

    named_nodes: IndexArray  # The node index of each id in the write, or -1 for an absent node.
    created: IndexArray = NO_NODES
    deleted: IndexArray = NO_NODES
    relinked_nodes: IndexArray = NO_NODES  # The nodes whose neighbor lists may have changed.
    edges_added: int = 0
    edges_removed: int = 0
    history_change: HistoryChange | None = None  # None if the write involves no events.
    tombstones: Tombstones = NO_TOMBSTONES
    skipped: int = 0  # The number of events that preceded a deletion or the retention cut.
    pairs: Pairs = NO_PAIRS  # The edges that may have been added or removed.


class MutableGraph:
    """The graph of a running store. A deleted node keeps its index until the next checkpoint, for reuse."""

    def __init__(
        self,
        schema: Schema,
        ids: IdTable,
        bounds: list[int],
        columns: list[pa.Table],
        edge_counts: list[int],
        edges: list[Adjacency],
        excluded_edges: list[Adjacency],
        events: Events | None,
        tombstones: Tombstones,
        stream_state: StreamState,
    ) -> None:
        """`excluded_edges`, those below `min_weight`, is an empty list if no relation has a threshold."""
        self.schema = schema
        self.ids = ids
        self.node_counts = np.diff(bounds)
        self.alive: BoolArray = np.arange(len(ids.types)) < ids.count
        self.columns = [
            {name: MutableColumn(table[name], first_node) for name in table.column_names}
            for table, first_node in zip(columns, bounds)
        ]
        self._edges = MutableEdges(schema, ids, edge_counts, edges, excluded_edges)
        self.edge_counts = self._edges.counts
        self.neighbors = self._edges.included.neighbors
        self.reverse_neighbors = self._edges.included.reverse_neighbors
        self._tombstones = TombstoneSet(tombstones, stream_state.tombstone_offset)
        self.events = None
        if events is not None:
            self.events = MutableEvents(schema, ids, events, self._tombstones, stream_state)
        self.history = self.events.history if self.events else None
        self.idempotency_window = IdempotencyWindow(stream_state.idempotency_keys)
        self.item_table = stream_state.item_table
        self._has_deleted_nodes = False

    @classmethod
    def from_graph(cls, graph: Graph, stream_state: StreamState) -> MutableGraph:
        """Builds the neighbor lists of `graph`. The result shares, and modifies, `graph.ids`."""
        return cls(
            graph.schema,
            graph.ids,
            graph.bounds,
            graph.columns,
            [len(edges.sources) for edges in graph.edges],
            build_directions(graph),
            build_directions(graph.to_excluded_graph()) if graph.schema.has_min_weights else [],
            graph.events,
            graph.tombstones,
            stream_state,
        )

    @property
    def edge_sets(self) -> list[EdgeLists]:
        """The aggregated edges and, if a relation has a `min_weight`, the edges below it, for reading."""
        return self._edges.edge_sets

    def find_nodes(self, packed_ids: Array, type_indexes: Array) -> IndexArray:
        """Returns the node index of each id, or -1 for one that is absent or deleted."""
        nodes = self.ids.find_ids(packed_ids, type_indexes)
        return np.where(self.alive[nodes], nodes, -1) if self._has_deleted_nodes else nodes

    def get_nodes_of_type(self, type_index: int) -> IndexArray:
        """Returns the indexes of the live nodes of a type, in ascending order."""
        node_count = self.ids.count
        return np.flatnonzero(self.alive[:node_count] & (self.ids.types[:node_count] == type_index))

    def count_links(self, nodes: IndexArray) -> IndexArray:
        """Returns the number of links that `get_links` gives for each node."""
        return self._edges.count_links(nodes)

    def get_links(self, nodes: IndexArray) -> Links:
        """Returns the other end of each incident edge, including those below `min_weight`."""
        return self._edges.get_links(nodes)

    def get_features(self, nodes: IndexArray) -> list[ColumnValues]:
        """Returns the raw values of `nodes` in every column of their types. The rows index `nodes`."""
        type_indexes = self.ids.types[nodes]
        features = []
        for type_index in set(type_indexes.tolist()):
            rows = np.flatnonzero(type_indexes == type_index)
            features += [
                ColumnValues(type_index, name, rows, column.take_values(nodes[rows]))
                for name, column in self.columns[type_index].items()
            ]
        return features

    def require_nodes(self, change: Change) -> None:
        """Raises `UnknownNodeError` unless every id of `change` is stored."""
        if len(unknown_indexes := np.flatnonzero(self.find_nodes(change.ids, change.types) < 0)):
            index = unknown_indexes[0]
            raise UnknownNodeError(
                f"no node of type {quote_value(self.schema.type_names[change.types[index]])} has the id "
                f"{quote_value(unpack_ids(change.ids)[index])}, and `create_missing` is false; "
                "nothing was stored, upsert the node first"
            )

    def apply_change(self, change: Change, position: int) -> ChangeSummary:
        """Applies a validated change, whose log position is `position`."""
        if change.key and not self.idempotency_window.record_key(change.key):
            return ChangeSummary(NO_NODES)  # Two replicas received the key at the same time.
        if change.column:
            self._add_column(*change.column)
            return ChangeSummary(NO_NODES)
        if change.item_table:
            channel, table = change.item_table
            self.item_table = StoredItemTable(
                table._replace(items=self.find_nodes(change.ids, change.types)), channel
            )
            return ChangeSummary(NO_NODES)
        previous_clock = self.history.latest if self.history else -np.inf
        is_addition = change.action in ("upsert", "add_edges")
        summary = self._apply_addition(change) if is_addition else self._apply_removal(change, position)
        if self.events:
            self.events.record_clock(previous_clock)
        self.item_table = self.item_table.record_write(
            summary.edges_added + summary.edges_removed, summary.deleted
        )
        return summary

    def to_stream_state(self) -> StreamState:
        """Returns the checkpoint state that `to_graph` omits, such as idempotency keys and `cut_time`."""
        keys = self.idempotency_window.to_array()
        item_table = self.item_table.map_items(self._renumber_nodes()[1])
        stream_state = INITIAL_STREAM_STATE._replace(
            idempotency_keys=keys, item_table=item_table, tombstone_offset=self._tombstones.position_offset
        )
        if not (events := self.events):
            return stream_state
        return stream_state._replace(
            cut_time=events.cut_time,
            max_clock=events.max_clock,
            undated_edge_keys=events.undated_edges.to_array(),
        )

    def to_graph(self) -> Graph:
        """Returns the current graph, with compacted node indexes and only tombstones for deleted nodes."""
        ids = IdTable.create_empty(self.schema.type_names)
        bounds, tables = [0], []
        nodes_by_type, new_indexes = self._renumber_nodes()
        for type_index, nodes in enumerate(nodes_by_type):
            chunks = [nodes[start:stop] for start, stop in split_range(0, len(nodes), _CHUNK_SIZE)]
            for chunk in chunks:
                ids.add_ids(self.ids.get_packed_ids(chunk), self.ids.types[chunk])
            bounds.append(ids.count)
            tables.append(self._collect_columns(type_index, chunks))
        events = None
        if self.history:
            events = self.history.events
            events = events._replace(sources=new_indexes[events.sources], targets=new_indexes[events.targets])
        edges = self._edges.included.to_edges(nodes_by_type, new_indexes)
        excluded_edges = (
            self._edges.excluded.to_edges(nodes_by_type, new_indexes) if self._edges.excluded else []
        )
        return Graph(
            self.schema,
            ids,
            bounds,
            tables,
            edges,
            events=events,
            excluded_edges=dict(enumerate(excluded_edges)),
            tombstones=self._tombstones.to_tombstones(),
        )

    def _renumber_nodes(self) -> tuple[list[IndexArray], IndexArray]:
        """Returns the live nodes of each type, and each node's index in `to_graph`, or -1."""
        nodes_by_type = list(map(self.get_nodes_of_type, range(len(self.schema.node_types))))
        new_indexes = np.full(self.ids.count, -1)
        new_indexes[np.concatenate(nodes_by_type)] = np.arange(self.node_counts.sum())
        return nodes_by_type, new_indexes

    def _add_column(self, type_index: int, column: Column) -> None:
        """Adds a column of nulls. If two replicas add the same name, the first log entry applies."""
        if not self.schema.node_types[type_index].find_column(column.name):
            # Requests are decoded without a lock, so the column must exist before the schema names it.
            empty_values = pa.chunked_array([], get_arrow_type(column))
            self.columns[type_index][column.name] = MutableColumn(empty_values, 0)
            self.schema = self.schema.with_column(type_index, column)

    def _apply_addition(self, change: Change) -> ChangeSummary:
        skipped_count = 0
        if self.events and change.events is not None:
            self.events.date_pending_deletions(change.events)
            is_skipped = self.events.get_skipped_mask(change, change.events)
            if skipped_count := int(np.count_nonzero(is_skipped)):
                change = drop_events(change, change.events, is_skipped)
        nodes = self.ids.add_ids(change.ids, change.types)
        created_nodes = self._create_nodes(nodes)
        self._set_features(nodes[: change.upserted_count], change.features)
        pairs = change.pairs.map_endpoints(nodes)
        has_edge = self._edges.contains_edges(pairs) if self.events else _EMPTY_MASK
        edge_counts = self._edges.set_edges(
            self._edges.add_stored_weights(pairs) if change.increment else pairs
        )
        summary = ChangeSummary(
            nodes, created_nodes, NO_NODES, self._get_destinations(pairs), *edge_counts, pairs=pairs
        )
        if not self.events or (events := change.events) is None:
            return summary
        events = events._replace(sources=nodes[events.sources], targets=nodes[events.targets])
        history_change = self.events.add_events(events, has_edge)
        return self._attach_history_change(summary._replace(skipped=skipped_count), history_change)

    def _create_nodes(self, nodes: IndexArray) -> IndexArray:
        """Marks `nodes` as alive, and returns the sorted, distinct nodes that were absent or deleted."""
        self.alive = ensure_capacity(self.alive, self.ids.count)
        self._edges.ensure_node_capacity(self.ids.count)
        created_nodes = nodes[~self.alive[nodes]]
        if len(created_nodes) > 1:
            created_nodes = np.unique(created_nodes)
        self.alive[created_nodes] = True
        np.add.at(self.node_counts, self.ids.types[created_nodes], 1)
        return created_nodes

    def _set_features(self, nodes: IndexArray, features: tuple[ColumnValues, ...]) -> None:
        if features and len(nodes) > 1 and len(np.unique(nodes)) < len(nodes):
            features = split_by_row(features, len(nodes))
        for type_index, name, rows, values in features:
            self.columns[type_index][name].set_values(
                nodes[rows], to_vector_array(values) if isinstance(values, np.ndarray) else values
            )

    def _apply_removal(self, change: Change, position: int) -> ChangeSummary:
        if change.action == "expire":
            assert change.time is not None
            return self._expire_events(change.time)
        nodes = self.find_nodes(change.ids, change.types)
        if change.action == "delete":
            return self._delete_nodes(change, nodes, position)
        pairs = change.pairs.map_endpoints(nodes)
        is_stored = (pairs.destinations >= 0) & (pairs.neighbors >= 0)
        pairs = pairs.select(is_stored)
        if not self.events:
            return self._remove_edges(nodes, pairs)
        if change.events is None:
            history_change = self.events.remove_pairs(pairs)
        else:
            events = pairs.to_events(self.schema, change.events.times[is_stored])
            history_change = self.events.history.remove_events(events, self.ids.hashes)
            pairs = self.events.release_emptied_pairs(history_change.removed)
        return self._attach_history_change(self._remove_edges(nodes, pairs), history_change)

    def _remove_edges(self, nodes: IndexArray, pairs: Pairs) -> ChangeSummary:
        removed_count = self._edges.remove_edges(pairs)
        return ChangeSummary(
            nodes, relinked_nodes=self._get_destinations(pairs), edges_removed=removed_count, pairs=pairs
        )

    def _delete_nodes(self, change: Change, nodes: IndexArray, position: int) -> ChangeSummary:
        default_time = self.events.deletion_time if self.events else -np.inf
        # An absent id gets a tombstone too: a model may hold its vector although the store lacks it.
        hashes = self.ids.compute_hashes(change.ids, change.types)
        tombstones = self._tombstones.record_deletions(
            hashes, position, default_time if change.time is None else change.time
        )
        deleted_nodes = np.unique(nodes[nodes >= 0])
        pairs, removed_count = self._edges.remove_incident_edges(deleted_nodes)
        self._drop_nodes(deleted_nodes)
        summary = ChangeSummary(
            nodes,
            deleted=deleted_nodes,
            relinked_nodes=self._get_destinations(pairs),
            edges_removed=removed_count,
            tombstones=tombstones,
            pairs=pairs,
        )
        if not self.events:
            return summary
        return self._attach_history_change(summary, self.events.remove_nodes(deleted_nodes))

    def _expire_events(self, cut_time: float) -> ChangeSummary:
        """Removes the events before `cut_time`, then edges with no events, then isolated featureless nodes.

        No tombstone is recorded, so a node that is created again keeps its learned vector.
        """
        assert self.events
        if cut_time > self.events.history.latest:  # The clock decreased after the cut was planned.
            return ChangeSummary(NO_NODES)
        self.events.cut_time = max(self.events.cut_time, cut_time)
        history_change = self.events.history.remove_before(cut_time)
        pairs = self.events.release_emptied_pairs(history_change.removed)
        summary = self._remove_edges(NO_NODES, pairs)
        nodes = np.union1d(pairs.destinations, pairs.neighbors)
        nodes = nodes[self.count_links(nodes) == 0]
        is_featureless = np.ones(len(nodes), np.bool_)
        for _, _, rows, values in self.get_features(nodes):
            is_featureless[rows] &= np.asarray(pa.array(values).is_null())
        self._drop_nodes(nodes[is_featureless])
        return self._attach_history_change(summary._replace(deleted=nodes[is_featureless]), history_change)

    def _drop_nodes(self, nodes: IndexArray) -> None:
        """Marks distinct live nodes that have no edges as deleted, and clears their values."""
        type_indexes = self.ids.types[nodes]
        self.alive[nodes] = False
        self._has_deleted_nodes = True
        np.subtract.at(self.node_counts, type_indexes, 1)
        for type_index, columns in enumerate(self.columns):
            for column in columns.values():
                column.clear_values(nodes[type_indexes == type_index])

    def _attach_history_change(self, summary: ChangeSummary, history_change: HistoryChange) -> ChangeSummary:
        """Returns `summary` with `history_change`. For a temporal model, the edge counts are event counts."""
        if not self.schema.temporal:
            return summary._replace(history_change=history_change)
        return summary._replace(
            relinked_nodes=NO_NODES,
            edges_added=len(history_change.added.times),
            edges_removed=len(history_change.removed.times),
            history_change=history_change,
        )

    def _get_destinations(self, pairs: Pairs) -> IndexArray:
        """Returns the nodes that aggregate over `pairs`: both ends of each, if the graph is undirected."""
        return pairs.destinations if self.schema.directed else np.concatenate(pairs[:2])

    def _collect_columns(self, type_index: int, node_chunks: list[IndexArray]) -> pa.Table:
        arrays = {}
        for name in (column.name for column in self.schema.node_types[type_index].columns):
            column = self.columns[type_index][name]
            arrays[name] = pa.chunked_array(list(map(column.take_values, node_chunks)), column.type)
        return pa.table(arrays)
