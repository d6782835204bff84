"""The ranker's live data equals that of a fresh build, and its table equals EASE."""

import numpy as np
import pandas
import pytest

from nodekin_graph.adjacency import Links, build_request_adjacency, build_stored_adjacency
from nodekin_graph.events import Events
from nodekin_graph.ids import mix_hashes
from nodekin_graph.model.ranker import RankerConfig
from nodekin_graph.ranking import item_statistics, item_table
from nodekin_graph.ranking.clock import MAX_OUTLIERS
from nodekin_graph.ranking.features import compute_candidates
from nodekin_graph.ranking.state import RankingState
from nodekin_graph.ranking.trending import LIST_LENGTH, POPULAR, TRENDING, weigh_trending_items
from nodekin_graph.ranking.view import NO_LISTS, Eligibility, RankingQueries
from nodekin_graph.schema import NodeType, Relation, Schema

NODE_COUNT = 700
USER_COUNT = 100
HASHES = mix_hashes(np.arange(1, NODE_COUNT + 1, dtype=np.uint64))
HALF_LIVES = (1.0, 4.0, 16.0, 64.0, 256.0)
SCHEMAS = {
    "two types": Schema(
        (NodeType("user"), NodeType("item")),
        (Relation("user", "buy", "item"), Relation("user", "view", "item")),
    ),
    "one type": Schema(
        (NodeType("node"),), (Relation("node", "buy", "node"), Relation("node", "view", "node"))
    ),
}


def create_state(schema):
    channel = next(index for index, channel in enumerate(schema.channels) if channel.is_primary)
    return RankingState(schema, RankerConfig(channel, HALF_LIVES))


def to_events(rows):
    sources, targets, relations, times = np.array(list(rows), np.int64).reshape(-1, 4).T.copy()
    return Events(
        sources, targets, relations, times.astype(np.float64), np.empty((len(times), 0), np.float32)
    )


def update_state(state, rows, items):
    """Completes a write after which the graph has the events `rows`. Each relation's slot is its index."""
    events = to_events(rows)
    links = Links(*events[:2], events.relations.astype(np.uint8), np.ones(len(rows), np.float32))
    lists = build_stored_adjacency(Links.concatenate([links, links.reverse()]), HASHES)
    state.update_view(lists, lists, HASHES, np.unique(items), events.times.max(initial=0))


def build_state(schema, rows):
    state = create_state(schema)
    update_state(state, rows, state.add_events(to_events(rows), HASHES))
    return state


def read_lists(lists):
    return [
        [array[start : start + length].tolist() for array in lists[2:]]
        for start, length in zip(lists.starts[:NODE_COUNT], lists.lengths)
    ]


def sample_rows(rng, count):
    """Returns (user, item, relation, time) rows in any order, many of which have the same time."""
    items = USER_COUNT + ((NODE_COUNT - USER_COUNT) * rng.random(count) ** 2).astype(int)
    columns = (
        rng.integers(USER_COUNT, size=count),
        items,
        rng.integers(2, size=count),
        rng.integers(60, size=count),
    )
    return set(zip(*(column.tolist() for column in columns)))


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_any_order_of_writes_gives_the_state_of_a_fresh_build(schema):
    rng = np.random.default_rng(0)
    rows, state = set(), build_state(schema, set())
    for step in range(24):
        if step % 3 == 2:
            top_items = state.view.top_items[step % 4, : rng.choice([1, 200])].tolist()
            removed = {row for row in sorted(rows) if row[1] in top_items or rng.random() < 0.1}
            rows -= removed
            update_state(state, rows, state.remove_events(to_events(removed), HASHES))
        else:
            added = sample_rows(rng, rng.choice([1, 30, 1500])) - rows
            rows |= added
            update_state(state, rows, state.add_events(to_events(added), HASHES))
        view, expected = state.view, build_state(schema, rows).view
        assert read_lists(view.query_events) == read_lists(expected.query_events)
        assert read_lists(view.item_events) == read_lists(expected.item_events)
        np.testing.assert_allclose(view.statistics, expected.statistics, rtol=1e-9, atol=1e-9)
        np.testing.assert_array_equal(view.top_items, expected.top_items)


def test_the_statistics_and_the_top_items_equal_those_of_pandas():
    rows = sample_rows(np.random.default_rng(1), 5000)
    view = build_state(SCHEMAS["two types"], rows).view
    log = pandas.DataFrame(sorted(rows), columns=["user", "item", "relation", "time"])
    counts = (2 ** ((log.time - log.time.max()) / HALF_LIVES[3])).groupby(log.item).sum()
    statistics = view.statistics[counts.index]
    decay = 2 ** ((statistics[:, item_statistics.LAST_TIME] - view.clock) / HALF_LIVES[3])
    np.testing.assert_allclose(statistics[:, item_statistics.DECAYED_COUNTS + 3] * decay, counts)
    np.testing.assert_array_equal(statistics[:, item_statistics.FIRST_TIME], log.groupby("item").time.min())
    np.testing.assert_allclose(counts[view.top_items[TRENDING]], counts.nlargest(LIST_LENGTH), rtol=1e-3)
    buyer_counts = log[log.relation == 0].groupby("item").user.nunique()
    np.testing.assert_array_equal(buyer_counts[view.top_items[POPULAR]], buyer_counts.nlargest(LIST_LENGTH))


def test_the_table_has_the_largest_weights_of_a_ridge_regression_for_each_item(monkeypatch):
    monkeypatch.setattr(item_table, "MAX_ITEMS", 150)
    rows = sample_rows(np.random.default_rng(2), 5000)
    state = build_state(SCHEMAS["two types"], rows)
    table = item_table.fit_item_table(state.sample_table_links(HASHES))
    matrix = np.zeros((USER_COUNT, NODE_COUNT))
    matrix[*to_events(rows)[:2]] = 1
    link_counts = state.view.statistics[:, item_statistics.LINK_COUNT]
    np.testing.assert_array_equal(link_counts[table.items], np.sort(link_counts)[::-1][:150])
    matrix = matrix[:, table.items]
    user_weights = matrix.sum(axis=1) ** -0.5
    gram = matrix.T @ (matrix * user_weights[:, None]) * matrix.sum() / (user_weights @ matrix.sum(axis=1))
    penalized_gram, expected = gram + np.diag(gram.diagonal() + item_table.RIDGE), np.zeros_like(gram)
    for column in range(len(gram)):
        others = np.arange(len(gram)) != column
        expected[others, column] = np.linalg.solve(penalized_gram[others][:, others], gram[others, column])
    np.testing.assert_allclose(table.weights, np.take_along_axis(expected, table.columns, 1), atol=1e-5)
    largest_weights = np.sort(np.abs(expected))[:, -item_table.ROW_LENGTH :]
    np.testing.assert_allclose(np.sort(np.abs(table.weights)), largest_weights, atol=1e-5)


def compute_anonymous_features(view):
    """Returns the features of each candidate of a query without neighbors, by item."""
    no_items = np.empty(0, np.int64)
    queries = RankingQueries(
        np.array([-1]), np.zeros(2, np.int64), no_items, np.empty(0, np.uint8), np.empty(0)
    )
    is_item, excluded = np.arange(NODE_COUNT) >= USER_COUNT, build_request_adjacency(Links.concatenate([]), 1)
    eligibility = Eligibility(0, np.empty(0, np.uint8), is_item, excluded, NO_LISTS)
    candidates = compute_candidates(view, queries, eligibility, no_items[None])
    return dict(zip(candidates.items.tolist(), candidates.features))


def test_a_few_events_in_the_far_future_do_not_change_the_trends_of_other_items():
    rows = {row for row in sample_rows(np.random.default_rng(3), 3000) if row[1] < NODE_COUNT - 3}
    outliers = {(index, NODE_COUNT - 1 - index % 3, 0, 1000 * (index + 1)) for index in range(MAX_OUTLIERS)}
    expected_view, view = (build_state(SCHEMAS["two types"], log).view for log in (rows, rows | outliers))
    assert view.clock == expected_view.clock == 59
    expected_features, features = map(compute_anonymous_features, (expected_view, view))
    common_items = features.keys() & expected_features.keys()
    assert len(common_items) > 30
    assert np.isfinite(list(features.values())).all()
    for item in common_items:
        np.testing.assert_array_equal(features[item], expected_features[item])
    items, weights = weigh_trending_items(view.top_items, view.statistics, view.half_lives, view.clock)
    assert weights[items >= NODE_COUNT - 3].sum() < 0.01


def test_the_clock_advances_after_a_pause_once_enough_events_follow_it():
    rows = sample_rows(np.random.default_rng(3), 3000)
    rows |= {(user, NODE_COUNT - 1, 0, 1000 + user) for user in range(MAX_OUTLIERS + 1)}
    assert build_state(SCHEMAS["two types"], rows).view.clock == 1000 + MAX_OUTLIERS
