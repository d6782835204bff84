"""Keeps a ranker's data up to date with a store's graph."""

import numpy as np

from nodekin_graph.arrays import IndexArray
from nodekin_graph.model.directory import Model
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking.item_table import EMPTY_TABLE
from nodekin_graph.ranking.ranker import Ranker
from nodekin_graph.ranking.state import RankingState
from nodekin_server.mutable_graph.graph import NO_NODES, ChangeSummary, MutableGraph
from nodekin_server.state.filtered_top_items import FilteredTopItems
from nodekin_server.state.new_items import NewItems


class StoreRanking:
    """A model's ranker with the state that it reads. The lock of the `StoreState` guards it."""

    def __init__(self, model: Model, config: RankerConfig, graph: MutableGraph) -> None:
        self.ranker = Ranker(model.directory)
        self.config = config
        self.state = RankingState(graph.schema, config)
        self.node_types = (
            self.state.channel.destination,
            self.state.channel.neighbor,
        )  # of queries and items
        self._graph = graph
        if graph.history:
            self.state.add_events(graph.history.copy_events(), graph.ids.hashes)
        items = graph.get_nodes_of_type(self.state.channel.neighbor)
        self._update_state(items)
        self.new_items = NewItems(model.assets.known, bool(config.half_lives))
        self.new_items.record_write(graph.ids, items, NO_NODES)

    @property
    def new_item_share(self) -> float:
        """The fraction of the hits that is reserved for `new_items`."""
        return self.new_items.get_share(self.state.view, int(self._graph.node_counts[self.node_types[1]]))

    def record_write(self, summary: ChangeSummary) -> None:
        """Applies a write that was just made to the graph."""
        ids, nodes = self._graph.ids, [summary.pairs.destinations, summary.pairs.neighbors]
        if change := summary.history_change:
            nodes.append(self.state.add_events(change.added, ids.hashes))
            nodes.append(self.state.remove_events(change.removed, ids.hashes))
        changed_nodes = np.unique(np.concatenate(nodes))
        self._update_state(changed_nodes[ids.types[changed_nodes] == self.state.channel.neighbor])
        created_items = summary.created[ids.types[summary.created] == self.node_types[1]]
        self.new_items.record_write(ids, created_items, summary.deleted)

    def _update_state(self, changed_items: IndexArray) -> None:
        graph = self._graph
        lists = (graph.neighbors.adjacency, graph.reverse_neighbors.adjacency)
        clock = graph.history.latest if graph.history and graph.history.count else 0.0
        self.state.update_view(*lists, graph.ids.hashes, changed_items, clock)
        table = graph.item_table.table if graph.item_table.channel == self.config.channel else EMPTY_TABLE
        if table is not self.state.view.table:
            self.state.set_table(table)
        self.filtered_top_items = FilteredTopItems(self.state.view, graph.ids.hashes)
