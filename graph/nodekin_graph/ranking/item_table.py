"""The item-item table: a truncated EASE model (Steck 2019) of the items with the most links.

Its size and the cost of fitting it do not depend on the size of the graph. The other items have few links
each, so a query's walk through the live graph covers them.
"""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, FloatArray, HashArray, IndexArray, jit_nogil, split_range
from nodekin_graph.ranking.interactions import UNRELATED

MAX_ITEMS = 3072
ROW_LENGTH = 96  # 128 entries a row gave the recall of the full matrix on three data sets, to within 3%
MAX_LINKS = 2_000_000  # beyond this, the table is fitted on a sample of the queries
MAX_QUERY_LINKS = 512  # of one query, whose cost is quadratic in their number
RIDGE = 60.0  # the penalty of an item's weights is this plus its own count


class ItemTable(NamedTuple):
    """Row i holds the weights with which a link to `items[i]` predicts links to `items[columns[i]]`."""

    items: IndexArray  # node indexes; -1 for an item that has been deleted
    columns: Array  # uint16 [items, row length]
    weights: FloatArray  # [items, row length]


EMPTY_TABLE = ItemTable(np.empty(0, np.int64), np.empty((0, 0), np.uint16), np.empty((0, 0), np.float32))


class TableSample(NamedTuple):
    """The links on which a table is fitted. They share no memory with the graph."""

    items: IndexArray
    links: IndexArray  # (query << 16) | index into `items`


def sample_table_links(
    link_counts: Array, item_lists: Adjacency, slot_kinds: Array, hashes: HashArray, is_symmetric: bool
) -> TableSample:
    """Selects the items with the highest `link_counts`, and copies their links.

    If the relation `is_symmetric`, each item is linked to itself, so that it co-occurs with its neighbors.
    """
    items = np.flatnonzero(link_counts >= 2)
    if len(items) > MAX_ITEMS:
        items = items[link_counts[items] >= np.partition(link_counts[items], -MAX_ITEMS)[-MAX_ITEMS]]
    items = items[np.lexsort((hashes[items], -link_counts[items]))[:MAX_ITEMS]]
    link_count = int(link_counts[items].sum())
    max_hash = np.uint64((2**64 - 1) * min(MAX_LINKS, link_count) // max(link_count, 1))
    links = np.empty(link_count + len(items), np.int64)
    sample_size = _copy_links(item_lists, slot_kinds, hashes, max_hash, items, is_symmetric, links)
    return TableSample(items, links[:sample_size])


@jit_nogil
def _copy_links(
    lists: Adjacency,
    slot_kinds: Array,
    hashes: HashArray,
    max_hash: np.uint64,
    items: IndexArray,
    has_self_links: bool,
    links: IndexArray,
) -> int:
    link_count = 0
    for index, item in enumerate(items):
        if has_self_links and hashes[item] <= max_hash:
            links[link_count] = item << 16 | index
            link_count += 1
        for entry in range(lists.starts[item], lists.starts[item] + lists.lengths[item]):
            query = np.int64(lists.neighbors[entry])
            if slot_kinds[lists.slots[entry]] != UNRELATED and hashes[query] <= max_hash:
                links[link_count] = query << 16 | index
                link_count += 1
    return link_count


def fit_item_table(sample: TableSample) -> ItemTable:
    """Returns the largest entries of each row of -P / diag(P), where P inverts the penalized Gram matrix."""
    from scipy.linalg import lapack  # a server without a ranker never imports scipy

    item_count = len(sample.items)
    if item_count < 2:
        return EMPTY_TABLE
    gram = np.zeros((item_count, item_count), np.float32)
    _accumulate_gram(np.unique(sample.links), gram)
    gram[np.diag_indices(item_count)] = 2 * gram.diagonal() + RIDGE
    factor, _ = lapack.spotrf(gram.T, lower=True, overwrite_a=True)
    inverse = lapack.spotri(factor, lower=True, overwrite_c=True)[0].T  # its lower triangle is zero
    row_length = min(ROW_LENGTH, item_count - 1)
    columns, weights = (np.empty((item_count, row_length), dtype) for dtype in (np.uint16, np.float32))
    for start, stop in split_range(0, item_count, 256):
        rows = (inverse[start:stop] + inverse[:, start:stop].T) / -inverse.diagonal()
        np.fill_diagonal(rows[:, start:stop], 0)
        columns[start:stop] = np.sort(np.argpartition(-np.abs(rows), row_length)[:, :row_length])
        weights[start:stop] = np.take_along_axis(rows, columns[start:stop], axis=1)
    return ItemTable(sample.items, columns, weights)


@jit_nogil
def _accumulate_gram(sorted_links: IndexArray, gram: FloatArray) -> None:
    """Fills the upper triangle with co-occurrence counts, in which a query with n links counts 1 / sqrt(n).

    The counts are scaled so that the mean link counts 1.
    """
    start, total_weight = 0, 0.0
    for stop in range(1, len(sorted_links) + 1):
        if stop < len(sorted_links) and sorted_links[stop] >> 16 == sorted_links[start] >> 16:
            continue
        step = 1 + (stop - start - 1) // MAX_QUERY_LINKS
        weight = np.float32((stop - start) ** -0.5)
        total_weight += float(weight) * (stop - start)
        for first in range(start, stop, step):
            row = gram[sorted_links[first] & 0xFFFF]
            for second in range(first, stop, step):
                row[sorted_links[second] & 0xFFFF] += weight
        start = stop
    if total_weight:
        gram *= np.float32(len(sorted_links) / total_weight)
