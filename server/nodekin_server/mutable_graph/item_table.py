"""A store's item-item table. Only log entries change it, so every replica has the same one at a position."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import IndexArray
from nodekin_graph.ranking.item_table import EMPTY_TABLE, ItemTable

# A table is fitted again once the edges added or removed since then exceed both of these.
MAX_CHANGED_FRACTION = 0.03
MIN_CHANGED_EDGES = 500


class StoredItemTable(NamedTuple):
    """A table with the channel that it predicts. No model determines it, so a rollout keeps it."""

    table: ItemTable = EMPTY_TABLE
    channel: int = -1
    changed_edge_count: int = 0  # since the table was stored
    is_logged: bool = True  # False if a rollout fitted it, which each replica does at another position

    def is_outdated(self, edge_count: int) -> bool:
        """Returns whether the table should be fitted again, in a graph with `edge_count` edges."""
        max_count = max(MIN_CHANGED_EDGES, MAX_CHANGED_FRACTION * edge_count)
        return not self.is_logged or self.changed_edge_count >= max_count

    def record_write(self, changed_edge_count: int, deleted_nodes: IndexArray) -> StoredItemTable:
        """Returns the table after a write. A node that is created again does not get its row back."""
        table = self.table
        if len(deleted_nodes) and (is_deleted := np.isin(table.items, deleted_nodes)).any():
            table = table._replace(items=np.where(is_deleted, -1, table.items))
        return StoredItemTable(
            table, self.channel, self.changed_edge_count + changed_edge_count, self.is_logged
        )

    def map_items(self, new_indexes: IndexArray) -> StoredItemTable:
        """Returns the table with each node n replaced by `new_indexes[n]`."""
        items = self.table.items.copy()
        items[items >= 0] = new_indexes[items[items >= 0]]
        return self._replace(table=self.table._replace(items=items))
