"""Tracks the items that a model was not trained on, and the share of the hits that they should get."""

import numpy as np

from nodekin_graph.arrays import BoolArray, IndexArray, ensure_capacity
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.ids import IdTable
from nodekin_graph.ranking.trending import weigh_trending_items
from nodekin_graph.ranking.view import RankingView

EXPOSURE = 0.7  # the reserved share of the hits, relative to the expected share of the next events
MAX_SHARE = 0.12


class NewItems:
    """With times, an item is new if it had no edge during training, and otherwise if it was in no table.

    Without times, the items that were listed without an edge cannot be told from unpopular ones.
    """

    def __init__(self, known_vectors: NodeVectors | None, has_times: bool) -> None:
        self.mask: BoolArray = np.zeros(0, np.bool_)  # by node
        self._known_vectors = known_vectors
        self._has_times = has_times
        self._count = 0
        self._share: float | None = None  # cached until the next write

    def record_write(self, ids: IdTable, created_items: IndexArray, deleted_nodes: IndexArray) -> None:
        """Applies a write that was just made to the graph."""
        self._share = None
        self.mask = ensure_capacity(self.mask, ids.count)
        if (known := self._known_vectors) and (len(created_items) or len(deleted_nodes)):
            hashes = ids.hashes[created_items]
            self.mask[created_items] = (
                known.are_new(hashes) if self._has_times else ~known.contains_hashes(hashes)
            )
            self._count += int(self.mask[created_items].sum() - self.mask[deleted_nodes].sum())

    def get_share(self, view: RankingView, item_count: int) -> float:
        """Returns the reserved share, from the trending items' recent events or else from the catalog."""
        if (share := self._share) is None:
            share = self._count / max(item_count, 1)
            if self._count and self._has_times:
                items, weights = weigh_trending_items(
                    view.top_items, view.statistics, view.half_lives, view.clock
                )
                share = float(weights @ self.mask[items])
            share = self._share = min(EXPOSURE * share, MAX_SHARE)
        return share
