"""Collects what the graph says about one query and each item near it, at a cost that no hub can raise."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit, jit_inline
from nodekin_graph.prefetch import prefetch_row
from nodekin_graph.ranking.event_lists import EventLists, find_first_entry
from nodekin_graph.ranking.interactions import TARGET, UNRELATED, sample_neighbors
from nodekin_graph.ranking.view import RankingQueries, RankingView

MAX_LINKS = 1024  # of a stored query's links, which are sampled
MAX_EVENTS = 512  # the latest of a stored query, and the latest of a session
MAX_SEEDS = 96  # of the query's latest items
MAX_SAMPLED_SEEDS = 256  # of its other links
MAX_WALK_SEEDS = 16
WALK_VISITS = 160  # of other queries, over all walk seeds
MAX_SEED_VISITS = 48
VISIT_ITEMS = 20  # read from each visited query
MAX_DIRECT_STEPS = 2048  # in a symmetric relation, over all seeds
MAX_ROWS = 8192  # exceeds the sum of those limits and the number of candidates
RANK_DECAY = 0.8  # the weight of the query's next earlier item

# The columns of `Evidence.values`.
(
    WALK,  # the share of the walks through a common query that end at the item
    RECENT_WALK,  # likewise, but only from the query's latest items
    FRESH_WALK,  # likewise, but only through recent events
    DIRECT,  # the share of the query's neighbors that are linked to the item
    OWN_TARGET_COUNT,
    OWN_AUXILIARY_COUNT,
    OWN_DECAYED_COUNT,
    OWN_AGE,  # in units of the shortest half-life
    IS_LINKED,
    SEED_NUMBER,  # 1 plus the item's index in `Seeds`, or 0
    IS_CANDIDATE,
) = range(11)
# The columns of `Seeds.weights` and of the table scores: all items, the latest few, and the recent ones.
PLAIN, LATEST, RECENT = range(3)


class Evidence(NamedTuple):
    """A hash table with a row for each item that a query reaches. The rows are in the order of insertion."""

    buckets: Array  # int16: 1 plus a row index, or 0
    items: IndexArray
    values: FloatArray
    row_count: IndexArray  # one element


class Seeds(NamedTuple):
    """The query's items from which others are predicted. The latest come first."""

    items: IndexArray
    weights: FloatArray
    link_count: int  # of the query, including those that are not seeds
    idle_time: float  # since the query's last event, in units of the shortest half-life; -1 without events
    is_undated: bool  # whether the ranker has times, and the query has only neighbors without one


@jit
def allocate_evidence() -> Evidence:
    """Returns an empty table."""
    values = np.empty((MAX_ROWS, IS_CANDIDATE + 1), np.float32)
    return Evidence(
        np.zeros(2 * MAX_ROWS, np.int16), np.empty(MAX_ROWS, np.int64), values, np.zeros(1, np.int64)
    )


@jit_inline
def get_row(evidence: Evidence, item: int) -> int:
    """Returns the row of `item`, which is added with zero values if it has none."""
    buckets, items, values, row_count = evidence
    bucket = (item * 0x9E3779B1 >> 15) & (2 * MAX_ROWS - 1)
    while buckets[bucket]:
        if items[buckets[bucket] - 1] == item:
            return int(buckets[bucket] - 1)
        bucket = (bucket + 1) & (2 * MAX_ROWS - 1)
    row = row_count[0]
    items[row], buckets[bucket], row_count[0] = item, row + 1, row + 1
    for column in range(IS_CANDIDATE + 1):
        values[row, column] = 0
    return int(row)


@jit
def _list_events(
    view: RankingView, queries: RankingQueries, query: int
) -> tuple[IndexArray, Array, Array, int]:
    """Returns the items, kinds and times of a query's events, latest first, and the session's length."""
    items, kinds, times = (
        np.empty(2 * MAX_EVENTS, np.int64),
        np.empty(2 * MAX_EVENTS, np.uint8),
        np.empty(2 * MAX_EVENTS),
    )
    count = 0
    for entry in range(queries.session_offsets[query + 1] - 1, queries.session_offsets[query] - 1, -1):
        kinds[count] = view.slot_kinds.of_queries[queries.session_slots[entry]]
        if kinds[count] != UNRELATED and count < MAX_EVENTS:
            items[count], times[count] = queries.session_items[entry], queries.session_times[entry]
            count += 1
    session_count, node, lists = count, queries.stored_nodes[query], view.query_events
    if node >= 0 and len(view.half_lives):
        for offset in range(min(lists.lengths[node], MAX_EVENTS)):
            entry = lists.starts[node] + lists.lengths[node] - 1 - offset
            items[count], kinds[count], times[count] = (
                lists.neighbors[entry],
                lists.kinds[entry],
                lists.times[entry],
            )
            count += 1
    return items[:count], kinds[:count], times[:count], session_count


@jit
def collect_seeds(view: RankingView, queries: RankingQueries, query: int, evidence: Evidence) -> Seeds:
    """Records the query's own links and events in `evidence`, and returns its seeds."""
    values, node = evidence.values, queries.stored_nodes[query]
    linked_items, linked_kinds = np.empty(MAX_LINKS, np.int64), np.empty(MAX_LINKS, np.uint8)
    sample_size = link_count = 0
    if node >= 0:
        slot_kinds = view.slot_kinds.of_queries
        sample_size, link_count, _ = sample_neighbors(
            view.query_lists, slot_kinds, node, linked_items, linked_kinds
        )
    for item in linked_items[:sample_size]:
        values[get_row(evidence, item), IS_LINKED] = 1
    seed_items, weights = (
        np.empty(MAX_SEEDS + MAX_SAMPLED_SEEDS, np.int64),
        np.zeros((MAX_SEEDS + MAX_SAMPLED_SEEDS, 3), np.float32),
    )
    seed_count, added_count, idle_time = _collect_event_seeds(
        view, queries, query, evidence, sample_size < link_count, seed_items, weights
    )
    for index in range(0, sample_size, 1 + (sample_size - 1) // MAX_SAMPLED_SEEDS if sample_size else 1):
        row = get_row(evidence, linked_items[index])
        if not values[row, SEED_NUMBER]:
            seed_items[seed_count], weights[seed_count, PLAIN] = linked_items[index], 1
            seed_count += 1
            values[row, SEED_NUMBER] = seed_count
    is_undated = len(view.half_lives) > 0 and link_count == 0 and added_count > 0
    is_undated = is_undated and np.isnan(queries.session_times[queries.session_offsets[query]])
    return Seeds(
        seed_items[:seed_count], weights[:seed_count], link_count + added_count, idle_time, is_undated
    )


@jit
def _collect_event_seeds(
    view: RankingView,
    queries: RankingQueries,
    query: int,
    evidence: Evidence,
    has_unsampled_links: bool,
    seed_items: IndexArray,
    weights: FloatArray,
) -> tuple[int, int, float]:
    """Returns the number of seeds, the number of items that the session adds, and `Seeds.idle_time`."""
    items, kinds, times, session_count = _list_events(view, queries, query)
    values, half_lives = evidence.values, view.half_lives
    seed_count = added_count = 0
    idle_time, rank_weight = -1.0, 1.0
    for index, item in enumerate(items):
        row = get_row(evidence, item)
        is_first = not values[row, OWN_TARGET_COUNT] + values[row, OWN_AUXILIARY_COUNT]
        values[row, OWN_TARGET_COUNT if kinds[index] == TARGET else OWN_AUXILIARY_COUNT] += 1
        if index and times[index] != times[index - 1]:  # NaN differs from NaN, so then the order counts.
            rank_weight = RANK_DECAY**seed_count
        age = time_weight = 0.0
        if len(half_lives):
            age = 0.0 if np.isnan(times[index]) else max(view.clock - times[index], 0.0) / half_lives[0]
            idle_time = idle_time if index else age
            time_weight = np.exp2(min(idle_time - age, 0.0) * half_lives[0] / half_lives[-1])
            values[row, OWN_DECAYED_COUNT] += time_weight
        if not is_first:
            continue
        values[row, OWN_AGE] = age
        added_count += index < session_count and not values[row, IS_LINKED]
        # A stored event without a link is below `min_weight`, which makes it no evidence of interest.
        if seed_count < MAX_SEEDS and (
            index < session_count or values[row, IS_LINKED] or has_unsampled_links
        ):
            # A ranker that was fitted without times has no feature for recency, so this weight supplies it.
            is_plain = len(half_lives) or np.isnan(times[index])
            weights[seed_count, PLAIN] = 1 if is_plain else 0.5 + rank_weight
            weights[seed_count, LATEST] = rank_weight if len(half_lives) else 0
            weights[seed_count, RECENT] = time_weight
            seed_items[seed_count] = item
            seed_count += 1
            values[row, SEED_NUMBER] = seed_count
    return seed_count, added_count, idle_time


@jit_inline
def compute_table_scores(view: RankingView, seeds: Seeds, scores: FloatArray) -> None:
    """Sets `scores` [table rows, 3] to the weighted means of the seeds' rows of the item-item table."""
    scores.fill(0)
    plain_total = latest_total = recent_total = np.float32(1e-9)
    for weights in seeds.weights:
        plain_total += weights[PLAIN]
        latest_total += weights[LATEST]
        recent_total += weights[RECENT]
    for index, item in enumerate(seeds.items):
        row = view.table_rows[item] - 1
        if row < 0:
            continue
        weights = seeds.weights[index]
        plain, latest = weights[PLAIN] / plain_total, weights[LATEST] / latest_total
        recent = weights[RECENT] / recent_total
        for entry in range(view.table.columns.shape[1]):
            column, weight = view.table.columns[row, entry], view.table.weights[row, entry]
            scores[column, PLAIN] += plain * weight
            scores[column, LATEST] += latest * weight
            scores[column, RECENT] += recent * weight


@jit_inline
def _prefetch_lists(lists: Adjacency | EventLists, search_keys: Array, nodes: Array) -> None:
    """Prefetches the start of each node's list, so that the cache misses of a walk overlap."""
    for node in nodes:
        entry_count = min(lists.lengths[node], VISIT_ITEMS)
        prefetch_row(lists.neighbors, lists.starts[node], entry_count)
        prefetch_row(search_keys, lists.starts[node], entry_count)


@jit
def walk_links(view: RankingView, seeds: Seeds, node: int, evidence: Evidence) -> None:
    """Walks from each seed to a sample of its queries other than `node`, and to some of their items."""
    seed_count = min(len(seeds.items), 2 * MAX_WALK_SEEDS)
    visits = np.empty(min(WALK_VISITS // max(seed_count, 1), MAX_SEED_VISITS), np.int64)
    items, kinds = np.empty(VISIT_ITEMS, np.int64), np.empty(MAX_SEED_VISITS, np.uint8)
    for seed in range(seed_count):
        visit_count, _, _ = sample_neighbors(
            view.item_lists, view.slot_kinds.of_items, seeds.items[seed], visits, kinds
        )
        _prefetch_lists(view.query_lists, view.query_lists.slots, visits[:visit_count])
        for visited in visits[:visit_count]:
            if visited == node:
                continue
            item_count, _, _ = sample_neighbors(
                view.query_lists, view.slot_kinds.of_queries, visited, items, kinds
            )
            weight = seeds.weights[seed, PLAIN] / (seed_count * (visit_count + 1) * (item_count + 1))
            for item in items[:item_count]:
                evidence.values[get_row(evidence, item), WALK] += weight


@jit_inline
def walk_events(view: RankingView, seeds: Seeds, node: int, evidence: Evidence) -> None:
    """Walks from each seed to its latest events, and to the same queries' events around those times."""
    seed_count = min(len(seeds.items), MAX_WALK_SEEDS)
    max_visits = min(WALK_VISITS // max(seed_count, 1), MAX_SEED_VISITS)
    by_item, by_query, values = view.item_events, view.query_events, evidence.values
    total_latest_weight = 1e-9
    for seed in range(seed_count):
        total_latest_weight += seeds.weights[seed, LATEST]
    for seed in range(seed_count):
        item = seeds.items[seed]
        visit_count = min(by_item.lengths[item], max_visits)
        end = by_item.starts[item] + by_item.lengths[item]
        plain, latest = 1 / seed_count, seeds.weights[seed, LATEST] / total_latest_weight
        _prefetch_lists(by_query, by_query.times, by_item.neighbors[end - visit_count : end])
        for entry in range(end - visit_count, end):
            visited, time = by_item.neighbors[entry], by_item.times[entry]
            if visited == node:
                continue
            middle = find_first_entry(by_query, visited, time)
            start = max(middle - VISIT_ITEMS // 4, by_query.starts[visited])
            stop = min(start + VISIT_ITEMS, by_query.starts[visited] + by_query.lengths[visited])
            freshness = np.exp2(min(time - view.clock, 0.0) / view.half_lives[2])
            for other in range(start, stop):
                weight = 1 / ((visit_count + 1) * (abs(other - middle) + 4))
                row = get_row(evidence, by_query.neighbors[other])
                values[row, WALK] += plain * weight
                values[row, RECENT_WALK] += latest * weight
                values[row, FRESH_WALK] += plain * freshness * weight


@jit
def count_common_neighbors(view: RankingView, seeds: Seeds, evidence: Evidence) -> None:
    """Adds each seed's vote to a sample of its neighbors, with the weight of Adamic and Adar (2003)."""
    seed_count = min(len(seeds.items), MAX_SEEDS)
    neighbors = np.empty(MAX_DIRECT_STEPS, np.int64)
    kinds, remaining_steps = np.empty(MAX_DIRECT_STEPS, np.uint8), MAX_DIRECT_STEPS
    for seed in range(seed_count):
        sample = neighbors[: remaining_steps // (seed_count - seed)]
        size, link_count, _ = sample_neighbors(
            view.item_lists, view.slot_kinds.of_items, seeds.items[seed], sample, kinds
        )
        remaining_steps -= size
        weight = seeds.weights[seed, PLAIN] / (seed_count * np.log(link_count + 2))
        for item in sample[:size]:
            evidence.values[get_row(evidence, item), DIRECT] += weight
