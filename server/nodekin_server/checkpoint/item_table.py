"""A checkpoint's item-item table, which is primary data because the log entry that set it is gone."""

import numpy as np
import pyarrow as pa

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.graph import Graph
from nodekin_graph.model.ranker import RankerConfig, RankerManifest
from nodekin_graph.ranking.item_table import ItemTable
from nodekin_graph.ranking.state import build_view
from nodekin_server.checkpoint.metadata import ItemTableMetadata
from nodekin_server.checkpoint.validation import validate_array
from nodekin_server.mutable_graph.item_table import StoredItemTable


def ensure_item_table(
    stored: StoredItemTable, ranker: RankerManifest | None, graph: Graph, adjacency: Adjacency, position: int
) -> StoredItemTable:
    """Returns `stored`, or a table that is fitted on `graph` if `ranker` predicts another channel."""
    if ranker is None or ranker.config.channel == stored.channel:
        return stored
    channel = ranker.config.channel
    return StoredItemTable(
        build_view(graph, adjacency, RankerConfig(channel)).table, channel, 0, is_logged=not position
    )


def to_arrow(table: ItemTable) -> pa.Table:
    """Returns one row for each entry of `table`."""
    items = table.items.repeat(table.columns.shape[1])
    return pa.table({"items": items, "columns": table.columns.ravel(), "weights": table.weights.ravel()})


def from_arrow(arrow_table: pa.Table, metadata: ItemTableMetadata, node_count: int) -> StoredItemTable:
    """Reverses `to_arrow`. Raises `ValueError` if an index is out of range."""
    items, columns, weights = (column.to_numpy() for column in arrow_table.columns)
    shape = (metadata.item_count, len(items) // max(metadata.item_count, 1))
    validate_array("item-table.arrow", items + 1, np.int64, max_value=node_count)
    validate_array("item-table.arrow", columns, np.uint16, max_value=metadata.item_count - 1)
    table = ItemTable(
        items[:: max(shape[1], 1)].copy(),
        columns.reshape(shape).copy(),
        weights.astype(np.float32).reshape(shape),
    )
    return StoredItemTable(table, metadata.channel, metadata.changed_edge_count, metadata.is_logged)
