"""The checkpoint state outside the graph on which the effect of later writes depends."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import HashArray
from nodekin_server.mutable_graph.idempotency import NO_KEYS
from nodekin_server.mutable_graph.item_table import StoredItemTable


class StreamState(NamedTuple):
    """The state that the graph and its events do not determine."""

    cut_time: float  # Earlier events have expired.
    max_clock: float  # The high-water mark of the clock, the default deletion time.
    undated_edge_keys: HashArray  # See `UndatedEdges.to_array`.
    idempotency_keys: HashArray  # See `IdempotencyWindow.to_array`.
    item_table: StoredItemTable
    # Added to the log position of each new tombstone, so that it follows those of a restored dump.
    tombstone_offset: int = 0


INITIAL_STREAM_STATE = StreamState(-np.inf, -np.inf, np.empty(0, np.uint64), NO_KEYS, StoredItemTable())
