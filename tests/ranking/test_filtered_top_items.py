"""A filter that rejects the store's top items gets its own."""

from unittest.mock import Mock

from nodekin_graph.ranking.item_statistics import FIRST_TIME
from nodekin_graph.ranking.trending import NEWEST
from nodekin_server.index.search import AllowedNodes
from nodekin_server.state.filtered_top_items import FilteredTopItems
from tests.ranking.test_state import HASHES, NODE_COUNT, SCHEMAS, USER_COUNT, build_state


def build_view():
    """Returns a view in which an item's only event has the item's index as its time."""
    return build_state(
        SCHEMAS["two types"], {(0, item, 0, item) for item in range(USER_COUNT, NODE_COUNT)}
    ).view


def select_items_before(view, time):
    first_times = view.statistics[:, FIRST_TIME]
    allowed_nodes = AllowedNodes.from_mask((first_times > 0) & (first_times < time))
    return allowed_nodes._replace(nodes=Mock(wraps=allowed_nodes.nodes))


def test_each_filter_is_scanned_once():
    view = build_view()
    top_items = FilteredTopItems(view, HASHES)
    filters = {time: select_items_before(view, time) for time in (200, 300, 600)}
    for _ in range(3):
        for time, allowed_nodes in filters.items():
            items = top_items.get_view(allowed_nodes).top_items[NEWEST]
            assert items[allowed_nodes.mask[items]][0] == time - 1
    assert [allowed_nodes.nodes.call_count for allowed_nodes in filters.values()] == [1, 1, 0]
