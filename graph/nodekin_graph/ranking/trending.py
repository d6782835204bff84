"""The most popular, the trending and the newest items, kept exact under writes without a scan."""

import numpy as np

from nodekin_graph.arrays import Array, HashArray, IndexArray, jit, jit_inline
from nodekin_graph.ranking.item_statistics import (
    DECAYED_COUNTS,
    EVENT_COUNT,
    FIRST_TIME,
    LAST_TIME,
    LINK_COUNT,
    TARGET_LINK_COUNT,
)

LIST_LENGTH = 256
# The orders. Without times, only the first exists.
POPULAR, NEWEST, TRENDING_NOW, TRENDING = range(4)
_NOW_HALF_LIFE, _TRENDING_HALF_LIFE = 1, 3  # indexes of half-lives


def count_orders(half_lives: Array) -> int:
    """Returns the number of orders that a ranker with `half_lives` has."""
    return TRENDING + 1 if len(half_lives) else POPULAR + 1


@jit_inline
def compute_key(statistics: Array, half_lives: Array, order: int, item: int) -> float:
    """Returns an item's sort key, or negative infinity if it has no link. A key changes only with its row."""
    if not statistics[item, LINK_COUNT] or (order != POPULAR and not statistics[item, EVENT_COUNT]):
        return -np.inf
    if order == POPULAR:
        return float(statistics[item, TARGET_LINK_COUNT] + 0.01 * statistics[item, LINK_COUNT])
    if order == NEWEST:
        return float(statistics[item, FIRST_TIME])
    index = _NOW_HALF_LIFE if order == TRENDING_NOW else _TRENDING_HALF_LIFE
    # Rounding removes the effect of the order in which the events were summed.
    log_count = np.rint(np.log2(statistics[item, DECAYED_COUNTS + index]) * 4096) / 4096
    return float(log_count + statistics[item, LAST_TIME] / half_lives[index])


@jit_inline
def _insert_item(
    items: IndexArray, keys: Array, length: int, hashes: HashArray, item: int, key: float
) -> int:
    """Inserts into a sorted list unless it is full of better items. Returns the new length."""
    position = length
    while position and (
        keys[position - 1] < key or (keys[position - 1] == key and hashes[items[position - 1]] < hashes[item])
    ):
        if position < len(items):
            items[position], keys[position] = items[position - 1], keys[position - 1]
        position -= 1
    if position < len(items):
        items[position], keys[position] = item, key
    return min(length + 1, len(items))


@jit
def find_top_items(
    statistics: Array, half_lives: Array, hashes: HashArray, nodes: IndexArray, order_count: int, length: int
) -> tuple[IndexArray, Array]:
    """Returns the best of `nodes` and their keys, as [orders, length]. A short row ends with -1."""
    items, keys = np.full((order_count, length), -1), np.full((order_count, length), -np.inf)
    for order in range(order_count):
        row_items, row_keys, row_length = items[order], keys[order], 0
        for node in nodes[::-1]:  # A higher index is often a newer item, which would move every earlier one.
            key = compute_key(statistics, half_lives, order, node)
            if key > -np.inf and key >= row_keys[-1]:
                row_length = _insert_item(row_items, row_keys, row_length, hashes, node, key)
    return items, keys


@jit
def _update_lists(
    items: IndexArray,
    keys: Array,
    is_complete: Array,
    statistics: Array,
    half_lives: Array,
    hashes: HashArray,
    changed_items: IndexArray,
) -> bool:
    """Reinserts the sorted `changed_items`. Returns False if a list has become too short to be exact."""
    is_exact = True
    for order in range(len(items)):
        row_items, row_keys, length, last_key, last_hash = items[order], keys[order], 0, -np.inf, hashes[0]
        for position in range(len(row_items)):
            item, key = row_items[position], row_keys[position]
            if item < 0:
                break
            last_key, last_hash = key, hashes[item]
            row_items[position], row_keys[position] = -1, -np.inf
            index = np.searchsorted(changed_items, item)
            if index == len(changed_items) or changed_items[index] != item:
                row_items[length], row_keys[length] = item, key
                length += 1
        for item in changed_items:
            key = compute_key(statistics, half_lives, order, item)
            # Below the last listed item, an unlisted one may be better.
            is_listed = (
                is_complete[order] or key > last_key or (key == last_key and hashes[item] >= last_hash)
            )
            if key > -np.inf and is_listed:
                length = _insert_item(row_items, row_keys, length, hashes, item, key)
        is_complete[order] &= length < len(row_items)
        is_exact &= is_complete[order] or length >= LIST_LENGTH
    return is_exact


def weigh_trending_items(
    top_items: IndexArray, statistics: Array, half_lives: Array, clock: float
) -> tuple[IndexArray, Array]:
    """Returns the items in the order TRENDING, and the fraction of their recent events that each has."""
    items = top_items[TRENDING][top_items[TRENDING] >= 0]
    times = np.minimum(statistics[items, LAST_TIME], clock)
    decays = np.exp2((times - times.max(initial=-np.inf)) / half_lives[_TRENDING_HALF_LIFE])
    counts = statistics[items, DECAYED_COUNTS + _TRENDING_HALF_LIFE] * decays
    return items, counts / max(counts.sum(), 1)


class TopItems:
    """The first LIST_LENGTH items of each order. Longer lists are kept, so that few removals need a scan."""

    def __init__(self, statistics: Array, half_lives: Array, hashes: HashArray) -> None:
        self._half_lives = half_lives
        self._scan_items(statistics, hashes)

    def update_items(self, statistics: Array, hashes: HashArray, changed_items: IndexArray) -> None:
        """Records that the rows of the sorted, distinct `changed_items` have changed."""
        lists = (self._items, self._keys, self._is_complete)
        if _update_lists(*lists, statistics, self._half_lives, hashes, changed_items):
            self.items = self._items[:, :LIST_LENGTH].copy()
        else:
            self._scan_items(statistics, hashes)

    def _scan_items(self, statistics: Array, hashes: HashArray) -> None:
        nodes, order_count = np.flatnonzero(statistics[:, LINK_COUNT]), count_orders(self._half_lives)
        self._items, self._keys = find_top_items(
            statistics, self._half_lives, hashes, nodes, order_count, LIST_LENGTH * 3 // 2
        )
        self._is_complete = self._items[:, -1] < 0  # whether a list has every item
        self.items = self._items[:, :LIST_LENGTH].copy()  # [orders, LIST_LENGTH], padded with -1
