"""The inputs of the ranking kernels: the state of a graph, and a batch of queries."""

from typing import NamedTuple

from nodekin_graph.adjacency import Adjacency, find_slot_end
from nodekin_graph.arrays import Array, BoolArray, IndexArray, jit_inline
from nodekin_graph.ranking.event_lists import EventLists
from nodekin_graph.ranking.interactions import SlotKinds
from nodekin_graph.ranking.item_table import ItemTable


class RankingView(NamedTuple):
    """What a ranker reads of a graph at one moment. A write invalidates it."""

    query_lists: Adjacency
    item_lists: Adjacency
    slot_kinds: SlotKinds
    query_events: EventLists  # The event lists are not read if `half_lives` is empty.
    item_events: EventLists
    statistics: Array
    top_items: IndexArray  # see `TopItems.items`
    table: ItemTable
    table_rows: Array  # int16 by node: 1 plus its row in `table`, or 0
    half_lives: Array
    clock: float  # see `compute_clock`
    is_symmetric: bool  # whether a neighbor's neighbors are items too
    has_query_features: bool  # whether the embedding of a query without links depends on the query


class RankingQueries(NamedTuple):
    """A batch of queries. Each is a stored node, a session of neighbors from the request, both or neither."""

    stored_nodes: IndexArray  # -1 for an unseen node
    session_offsets: IndexArray  # [queries + 1]
    session_items: IndexArray  # each session is ordered from its earliest neighbor to its latest
    session_slots: Array  # uint8
    session_times: Array  # NaN if the request gave none


class Eligibility(NamedTuple):
    """The nodes that may be candidates. The lists are by query, and sorted by slot and then by node."""

    item_type: int
    types: (
        Array  # by node; in a directed graph, a walk can reach another type. Empty if `mask` excludes those
    )
    mask: BoolArray
    excluded: Adjacency
    among: Adjacency  # if it has lists, only their nodes are eligible


NO_LISTS = Adjacency.allocate(0, 0)


@jit_inline
def _is_listed(lists: Adjacency, query: int, node: int) -> bool:
    start = lists.starts[query]
    list_end = start + lists.lengths[query]
    while start < list_end:
        low = start
        high = start = find_slot_end(lists.slots, start, list_end)
        while high - low > 1:
            middle = (low + high) // 2
            if lists.neighbors[middle] <= node:
                low = middle
            else:
                high = middle
        if lists.neighbors[low] == node:
            return True
    return False


@jit_inline
def is_eligible(eligibility: Eligibility, query: int, node: int) -> bool:
    """Returns whether `node` may be a hit of `query`. Its cost is logarithmic in the length of the lists."""
    if node < 0 or not eligibility.mask[node] or _is_listed(eligibility.excluded, query, node):
        return False
    if len(eligibility.types) and eligibility.types[node] != eligibility.item_type:
        return False
    return not len(eligibility.among.starts) or _is_listed(eligibility.among, query, node)
