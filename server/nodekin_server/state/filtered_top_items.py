"""The top items among those that pass a filter, for a filter that rejects the store's own top items."""

from nodekin_graph.arrays import HashArray, IndexArray
from nodekin_graph.ranking.trending import find_top_items
from nodekin_graph.ranking.view import RankingView
from nodekin_server.index.search import AllowedNodes

MIN_TOP_ITEMS = 10  # if fewer of the store's top items pass a filter, the filter's own top items are found
FILTERED_TOP_ITEMS = 64
MAX_CACHE_ENTRIES = 16  # each keeps its filter's mask in memory


class FilteredTopItems:
    """Caches the top items of each filter for one view, because finding them scans the filter's nodes."""

    def __init__(self, view: RankingView, hashes: HashArray) -> None:
        self._view = view
        self._hashes = hashes
        # By the `id` of the allowed nodes, which the entry keeps from being reused.
        self._entries: dict[int, tuple[AllowedNodes, IndexArray]] = {}

    def get_view(self, allowed_nodes: AllowedNodes) -> RankingView:
        """Returns the view, with other top items if too few are allowed. Readers may call it concurrently."""
        view = self._view
        if (allowed_nodes.mask[view.top_items] | (view.top_items < 0)).sum(axis=1).min() >= MIN_TOP_ITEMS:
            return view
        if entry := self._entries.get(id(allowed_nodes)):
            return view._replace(top_items=entry[1])
        nodes, order_count = allowed_nodes.nodes(), len(view.top_items)
        top_items, _ = find_top_items(
            view.statistics, view.half_lives, self._hashes, nodes, order_count, FILTERED_TOP_ITEMS
        )
        if len(self._entries) >= MAX_CACHE_ENTRIES:
            self._entries.clear()
        self._entries[id(allowed_nodes)] = allowed_nodes, top_items
        return view._replace(top_items=top_items)
