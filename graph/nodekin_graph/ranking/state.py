"""The data that a ranker keeps beside a graph. Apart from the item-item table, the graph determines it."""

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import HashArray, IndexArray, ensure_capacity
from nodekin_graph.events import Events
from nodekin_graph.graph import Graph
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking import item_statistics
from nodekin_graph.ranking.clock import GAP_HALF_LIFE, compute_clock
from nodekin_graph.ranking.event_lists import MutableEventLists
from nodekin_graph.ranking.interactions import Interactions, SlotKinds
from nodekin_graph.ranking.item_table import (
    EMPTY_TABLE,
    ItemTable,
    TableSample,
    fit_item_table,
    sample_table_links,
)
from nodekin_graph.ranking.trending import TRENDING_NOW, TopItems
from nodekin_graph.ranking.view import RankingView
from nodekin_graph.schema import Schema


class RankingState:
    """Keeps the event lists, the item statistics and the top items up to date, and offers them as `view`."""

    view: RankingView  # set by `update`

    def __init__(self, schema: Schema, config: RankerConfig) -> None:
        self.channel = channel = schema.channels[config.channel]
        self._schema = schema
        self._slot_kinds = SlotKinds.from_channel(schema, channel)
        self._is_symmetric = schema.is_symmetric(schema.relations[channel.relation])
        self._has_query_features = any(
            column.feature for column in schema.node_types[channel.destination].columns
        )
        self._half_lives = np.array(config.half_lives, np.float64)
        self._query_events = MutableEventLists()
        self._item_events = self._query_events if self._is_symmetric else MutableEventLists()
        self._statistics = item_statistics.allocate_statistics(0, self._half_lives)
        self._top_items: TopItems | None = None
        self._table = EMPTY_TABLE
        self._table_rows = np.zeros(0, np.int16)

    def add_events(self, events: Events, hashes: HashArray) -> IndexArray:
        """Records distinct new events, and returns their items, which the next `update` must include."""
        interactions = self._select_interactions(events, hashes)
        if len(interactions.times):
            self._query_events.add_events(interactions, hashes)
            if not self._is_symmetric:
                self._item_events.add_events(interactions.reverse(), hashes)
            item_statistics.count_events(self._statistics, self._half_lives, interactions, 1)
        return interactions.items

    def remove_events(self, events: Events, hashes: HashArray) -> IndexArray:
        """Reverses `add_events`, and returns the items likewise."""
        interactions = self._select_interactions(events, hashes)
        if len(interactions.times):
            self._query_events.remove_events(interactions, hashes)
            if not self._is_symmetric:
                self._item_events.remove_events(interactions.reverse(), hashes)
            item_statistics.count_events(self._statistics, self._half_lives, interactions, -1)
            items = np.unique(interactions.items)
            item_statistics.update_time_range(
                self._statistics, self._half_lives, self._item_events.lists, items
            )
        return interactions.items

    def update_view(
        self,
        query_lists: Adjacency,
        item_lists: Adjacency,
        hashes: HashArray,
        items: IndexArray,
        clock: float,
    ) -> None:
        """Completes a write that may have changed the links or events of the sorted, distinct `items`.

        `query_lists` has the nodes that each node aggregates from, and `item_lists` is its transpose.
        """
        self._ensure_node_capacity(len(hashes))
        item_statistics.count_links(self._statistics, item_lists, self._slot_kinds.of_items, items)
        if self._top_items is None:
            self._top_items = TopItems(self._statistics, self._half_lives, hashes)
        elif len(items):
            self._top_items.update_items(self._statistics, hashes, items)
        if len(self._half_lives):
            trending_items, max_gap = self._top_items.items[TRENDING_NOW], self._half_lives[GAP_HALF_LIFE]
            clock = compute_clock(self._item_events.lists, trending_items, float(clock), max_gap)
        self.view = RankingView(
            query_lists,
            item_lists,
            self._slot_kinds,
            self._query_events.lists,
            self._item_events.lists,
            self._statistics,
            self._top_items.items,
            self._table,
            self._table_rows,
            self._half_lives,
            clock,
            self._is_symmetric,
            self._has_query_features,
        )

    def sample_table_links(self, hashes: HashArray) -> TableSample:
        """Returns the input of `fit_item_table`."""
        link_counts = self._statistics[:, item_statistics.LINK_COUNT]
        slot_kinds = self._slot_kinds.of_items
        return sample_table_links(link_counts, self.view.item_lists, slot_kinds, hashes, self._is_symmetric)

    def set_table(self, table: ItemTable) -> None:
        """Replaces the item-item table."""
        self._table_rows[self._table.items[self._table.items >= 0]] = 0
        rows = np.flatnonzero(table.items >= 0)
        self._table_rows[table.items[rows]] = rows + 1
        self._table = table
        self.view = self.view._replace(table=table)

    def _select_interactions(self, events: Events, hashes: HashArray) -> Interactions:
        self._ensure_node_capacity(len(hashes))
        events = events if len(self._half_lives) else events.select(slice(0))
        return Interactions.from_events(self._schema, self.channel, self._slot_kinds, events)

    def _ensure_node_capacity(self, node_count: int) -> None:
        if node_count > len(self._table_rows):
            self._table_rows = ensure_capacity(self._table_rows, node_count)
            self._statistics = ensure_capacity(self._statistics, len(self._table_rows))
            for event_lists in (self._query_events, self._item_events) if len(self._half_lives) else ():
                event_lists.ensure_node_capacity(len(self._table_rows))


def build_view(
    graph: Graph, adjacency: Adjacency, config: RankerConfig, table: ItemTable | None = None
) -> RankingView:
    """Returns the view of a store of `graph`, whose lists are `adjacency`. By default it fits a new table."""
    state, hashes, clock = RankingState(graph.schema, config), graph.ids.hashes[: graph.count], 0.0
    if graph.events and len(graph.events.times):
        state.add_events(graph.events, hashes)
        clock = float(graph.events.times[-1])
    item_lists = graph.build_reversed_adjacency() if graph.schema.directed else adjacency
    state.update_view(
        adjacency, item_lists, hashes, np.arange(*graph.bounds[state.channel.neighbor :][:2]), clock
    )
    state.set_table(table or fit_item_table(state.sample_table_links(hashes)))
    return state.view
