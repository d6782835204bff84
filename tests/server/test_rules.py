"""The rules of `recommend` and its compound filters, compared with plain Python and with pandas."""

import itertools
import json
import shlex
from collections import Counter
from unittest.mock import Mock, patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodekin import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    Node,
    NotFoundError,
    Ref,
    reads,
)
from nodekin_graph.errors import InputError
from nodekin_graph.similarity import normalize_rows
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec.recommend import decode_recommend_options
from nodekin_server.engine import rules
from nodekin_server.engine.retrieval import Retriever
from nodekin_server.engine.selection import DIVERSITY_WINDOW, Selection
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import export_by_id, generate_shop_rows

QUERIES = [Node(type="user", features={"age": 20}), Ref("3", "user"), Ref("5", "item")]
ALL = 1000


def generate_new_items():
    rng = np.random.default_rng(0)
    return {
        f"new{index}": {
            "brand": [None, "acme", "bolt", "core"][rng.integers(4)],
            "price": [None, *range(1, 20)][rng.integers(20)],
            "tags": [None, ["a"], ["b", "c"], ["d", "e"]][rng.integers(4)],
        }
        for index in range(120)
    }


NEW_ITEMS = generate_new_items()
ITEMS = NEW_ITEMS | {
    row[0]: {"brand": row[2] or None, "price": row[4] or None, "tags": row[3].split("|")}
    for row in generate_shop_rows()["items"]
}
FRAME = pd.DataFrame.from_dict(ITEMS, orient="index")


@pytest.fixture(scope="module")
def client(get_fixture, tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    build_store(directory, get_fixture("shop").model, get_fixture("shop").graph)
    with serve_and_connect(directory) as client:
        client.upsert(
            [
                Node(item_id, type="item", features=features | {"title": f"red {'cup ' * index}"[:60]})
                for index, (item_id, features) in enumerate(NEW_ITEMS.items())
            ]
        )
        client.flush()
        yield client


def recommend_ids(client, k, queries=QUERIES, **options):
    return [[hit.id for hit in hits] for hits in client.recommend(queries, "item", k, **options)]


def evaluate_filter(where):
    """Returns the mask of the rows of FRAME that satisfy `where`."""
    mask = pd.Series(True, FRAME.index)
    for key, operand in where.items():
        if key == "$not":
            mask &= ~evaluate_filter(operand)
        elif key in ("$or", "$and"):
            match_counts = sum(evaluate_filter(nested_filter).astype(int) for nested_filter in operand)
            mask &= match_counts >= (1 if key == "$or" else len(operand))
        else:
            for operator, value in operand.items():
                mask &= evaluate_condition(FRAME[key], operator, value)
    return mask


def evaluate_condition(column, operator, value):
    if operator == "is_null":
        return column.isna() == value
    if operator in ("gt", "lte"):
        return column > value if operator == "gt" else column <= value
    is_match = column.explode().isin(value if isinstance(value, list) else [value]).groupby(level=0).any()
    return is_match[column.index] if operator in ("eq", "in") else ~is_match[column.index] & column.notna()


def build_conditions(values, comparisons=()):
    operands = dict.fromkeys(["eq", "ne", *comparisons], values) | {"is_null": st.booleans()}
    operands |= dict.fromkeys(["in", "not_in"], st.lists(values, max_size=3))
    pairs = st.one_of([st.tuples(st.just(name), operand) for name, operand in operands.items()])
    return st.lists(pairs, min_size=1, max_size=2).map(dict)


COLUMN_FILTERS = st.one_of(
    st.fixed_dictionaries({"brand": build_conditions(st.sampled_from(["acme", "bolt", "NA", "absent"]))}),
    st.fixed_dictionaries({"price": build_conditions(st.integers(0, 20), ["gt", "lte"])}),
    st.fixed_dictionaries({"tags": build_conditions(st.sampled_from("abe"))}),
)
FILTERS = st.recursive(
    COLUMN_FILTERS,
    lambda filters: st.one_of(
        st.fixed_dictionaries({"$not": filters}),
        st.fixed_dictionaries({"$or": st.lists(filters, max_size=3)}),
        st.fixed_dictionaries({"$and": st.lists(filters, max_size=2)}),
        st.tuples(filters, filters).map(lambda pair: pair[0] | pair[1]),
    ),
    max_leaves=6,
)


@given(first_filter=FILTERS, second_filter=FILTERS)
def test_filters_select_the_same_rows_as_pandas(client, first_filter, second_filter):
    rankings = recommend_ids(client, ALL)
    for where in (
        first_filter,
        [first_filter, second_filter, first_filter],
        [second_filter, None, first_filter],
    ):
        masks = [evaluate_filter(item or {}) for item in (where if isinstance(where, list) else [where] * 3)]
        expected = [[item for item in ranking if mask[item]] for ranking, mask in zip(rankings, masks)]
        assert recommend_ids(client, ALL, where=where) == expected


def test_a_cached_compound_filter_follows_writes(get_fixture, serve):
    client = serve(get_fixture("shop"))
    where = {"$not": {"$or": [{"price": {"lt": 100}}, {"price": {"is_null": True}}]}}
    assert recommend_ids(client, 5, QUERIES[:1], where=where) == [[]]
    client.upsert([Node(item, type="item", features={"price": 200}) for item in ("1", "2", "3", "new")])
    client.upsert([Node("2", type="item", features={"price": None})])
    client.delete(["3"], "item")
    assert sorted(*recommend_ids(client, 5, QUERIES[:1], where=where)) == ["1", "new"]


def test_filters_follow_their_queries_when_a_call_is_split(client, monkeypatch):
    options = {"where": [{"brand": "acme"}, {"brand": "bolt"}, None], "negative": [["1"], [], ["2"]]}
    expected = recommend_ids(client, 3, **options)
    monkeypatch.setattr(reads, "MAX_QUERY_FILTERS", 2)
    assert recommend_ids(client, 3, **options) == expected
    assert client.recommend([], "item", max_per={"brand": 1}, explain=True) == []


@pytest.mark.parametrize("max_per", [{"brand": 1}, {"brand": 2, "price": 1}, {"tags": 2}, {"tags": 40}])
def test_max_per_keeps_the_best_hits_of_each_value(client, max_per):
    for ranking, hit_ids in zip(recommend_ids(client, ALL), recommend_ids(client, 12, max_per=max_per)):
        count_by_value, expected = Counter(), []
        for item in ranking:
            values = {column: ITEMS[item][column] for column in max_per if ITEMS[item][column]}
            keys = [(column, value) for column in values for value in np.ravel(values[column])]
            if all(count_by_value[key] < max_per[key[0]] for key in keys):
                count_by_value.update(keys)
                expected.append(item)
        assert hit_ids == expected[:12]


def test_max_per_follows_writes(get_fixture, serve):
    client = serve(get_fixture("shop"))

    def count_hits(column):
        return len(*recommend_ids(client, ALL, QUERIES[:1], max_per={column: 1}, among=["1", "2", "3"]))

    assert count_hits("price") > 1
    client.upsert([Node(item, type="item", features={"price": 5, "tags": ["x", "x"]}) for item in "123"])
    assert (count_hits("price"), count_hits("tags")) == (1, 1)
    client.upsert([Node("1", type="item", features={"price": None, "tags": []})])
    assert (count_hits("price"), count_hits("tags")) == (2, 2)
    client.delete(["2"], "item")
    client.add_edges([("0", "2")], ("user", "item"), relation="viewed")  # recreates it without values
    assert (count_hits("price"), count_hits("tags")) == (3, 3)
    client.upsert([Node("4", type="item", features={"price": 2**53 + 1})])  # converts the column to text
    client.upsert([Node("1", type="item", features={"price": 5})])
    assert count_hits("price") == 2


@pytest.mark.parametrize("boost_amount", [0.05, 1.0, 1000.0, -1000.0])
def test_a_boost_reorders_the_whole_ranking(client, boost_amount):
    boost = [({"price": 7}, boost_amount), ({"brand": "core", "price": {"gt": 15}}, 0.5)]
    amounts = boost_amount * (FRAME.price == 7) + 0.5 * ((FRAME.brand == "core") & (FRAME.price > 15))
    results = client.recommend(QUERIES, "item", 4, boost=boost, explain=True)
    for ranking, hits in zip(client.recommend(QUERIES, "item", ALL), results):
        scores = {hit.id: hit.score for hit in ranking}
        expected = sorted((score + amounts[item] for item, score in scores.items()), reverse=True)[:4]
        assert [hit.score for hit in hits] == pytest.approx(expected, abs=1e-3)
        for hit in hits:
            expected_contributions = {"embedding": scores[hit.id], "boost": amounts[hit.id]}
            assert hit.reason.contributions == pytest.approx(expected_contributions, abs=1e-5)
    assert list(results.to_pandas())[5:] == ["reason_source", "contribution_embedding", "contribution_boost"]


@pytest.mark.parametrize("diversity", [0.3, 0.9])
def test_diversity_is_maximal_marginal_relevance(client, diversity):
    embeddings = export_by_id(client)
    directions = dict(zip(ITEMS, normalize_rows(np.array([embeddings["item", item] for item in ITEMS]))))
    results = recommend_ids(client, 8, diversity=diversity)
    assert results != recommend_ids(client, 8)
    for ranking, hit_ids in zip(client.recommend(QUERIES, "item", ALL), results):
        for position, item in enumerate(hit_ids):
            window = [hit for hit in ranking if hit.id not in hit_ids[:position]][:DIVERSITY_WINDOW]
            values = {
                hit.id: (1 - diversity)
                * (hit.score - window[-1].score)
                / (window[0].score - window[-1].score)
                - diversity
                * max([-1, *(directions[hit.id] @ directions[other_id] for other_id in hit_ids[:position])])
                for hit in window
            }
            assert values[item] == pytest.approx(max(values.values()), abs=1e-5)


@pytest.mark.parametrize(("new", "max_new"), [(0, 0), (0, 2), (2, 2), (1, 3), (5, None)])
def test_each_page_has_between_new_and_max_new_new_nodes(client, new, max_new):
    for row, remaining_ids in enumerate(recommend_ids(client, ALL)):
        for offset in 0, 5, 10:
            new_ids = [item for item in remaining_ids if item in NEW_ITEMS]
            candidate_ids = [
                item
                for item in remaining_ids
                if item not in new_ids[:new] + new_ids[max_new:] * (max_new is not None)
            ]
            page = [item for item in remaining_ids if item in new_ids[:new] + candidate_ids[: 5 - new]]
            hit_ids = recommend_ids(client, 5, new=new, max_new=max_new, offset=offset)[row]
            assert sorted(hit_ids) == sorted(page)
            remaining_ids = [item for item in remaining_ids if item not in page]


RULES = {
    "max_per": {"brand": 9},
    "boost": [({"tags": "a"}, 0.7)],
    "diversity": 0.4,
    "negative": ["7"],
    "where": {"price": {"ne": 3}},
    "new": 2,
}
RULE_SETS = [
    {name: RULES[name] for name in names}
    for count in (0, 1, 2, 5, 6)
    for names in itertools.combinations(RULES, count)
]


@pytest.mark.parametrize("options", RULE_SETS, ids=lambda options: "+".join(options))
def test_pages_neither_repeat_nor_skip(client, options):
    pages = [recommend_ids(client, 7, offset=offset, **options) for offset in range(0, 28, 7)]
    sequences = [list(itertools.chain(*query_pages)) for query_pages in zip(*pages)]
    assert all(len(set(sequence)) == 28 for sequence in sequences)
    assert recommend_ids(client, 7, offset=10, **options) == [sequence[10:17] for sequence in sequences]
    assert recommend_ids(client, 7, QUERIES[1:2], offset=7, **options) == pages[1][1:2]
    assert recommend_ids(client, 7, offset=500, **options) == [[], [], []]
    if "new" not in options:  # it applies to each page
        assert recommend_ids(client, 28, **options) == sequences


@pytest.mark.parametrize("options", [{}, {"boost": RULES["boost"], "diversity": 0.2}, {"new": 1}])
def test_paging_is_consistent_if_a_shallow_search_misses_the_best_hit(client, monkeypatch, options):
    (ranking,) = recommend_ids(client, ALL, QUERIES[:1])
    original_retrieve = Retriever.retrieve_hits

    def retrieve_approximate_hits(retriever, queries, depth, allowed_nodes):
        if depth >= min(100, allowed_nodes.size):
            return original_retrieve(retriever, queries, depth, allowed_nodes)
        return original_retrieve(retriever, queries, depth + 1, allowed_nodes).select(np.s_[:, 1:])

    monkeypatch.setattr(Retriever, "retrieve_hits", retrieve_approximate_hits)
    pages = [
        recommend_ids(client, 9, QUERIES[:1], offset=offset, **options)[0] for offset in range(0, 170, 9)
    ]
    assert "boost" in options or ranking[0] not in pages[0]  # a boost needs a deep search at once
    assert sorted(itertools.chain(*pages)) == sorted(ranking)


def test_rules_apply_to_the_candidates_of_among(client):
    ranking = recommend_ids(client, ALL, QUERIES[:1])[0][::3]
    assert recommend_ids(client, 4, QUERIES[:1], among=ranking, offset=30) == [ranking[30:34]]
    assert len(*recommend_ids(client, ALL, QUERIES[:1], among=ranking, diversity=0.5)) == len(ranking)


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_negative_example_is_excluded_and_moves_the_query_away(client, metric):
    vectors = client.embed(QUERIES[:2])
    example = client.embed([Ref("7", "item")])[0]
    direction = example * np.linalg.norm(vectors[0]) / np.linalg.norm(example)
    vectors[0] -= 0.5 * (example - vectors[0] if metric == "l2" else direction)
    options = {"metric": metric, "exclude_neighbors": False}
    actual = client.recommend(QUERIES[:2], "item", ALL, negative=[["7"], []], **options)
    for hits, expected in zip(actual, client.recommend(vectors, "item", ALL, exclude=[["7"], []], **options)):
        scores = {hit.id: hit.score for hit in hits}
        assert scores == pytest.approx({hit.id: hit.score for hit in expected}, abs=1e-4)
    with pytest.raises(NotFoundError, match="absent"):
        recommend_ids(client, 5, negative=["absent"])
    assert recommend_ids(client, 5, negative=["absent"], skip_unknown=True) == recommend_ids(client, 5)


@pytest.mark.parametrize("kind", ["number", "category", "text"])
def test_a_boolean_operand_matches_a_stored_boolean(get_fixture, serve, kind):
    client = serve(get_fixture("shop"))
    client.add_column("item", "on_sale", kind)
    values = {"1": True, "2": "true", "3": "True", "4": False}
    client.upsert([Node(key, type="item", features={"on_sale": value}) for key, value in values.items()])
    for condition, expected in ((True, "123"), ({"ne": True}, "4"), ([False], "4"), ({"ne": False}, "123")):
        (ids,) = recommend_ids(client, 5, [Node(type="user")], where={"on_sale": condition})
        assert sorted(ids) == list(expected)


def test_the_rules_stop_when_the_call_ends(client, monkeypatch):
    is_active, select = Mock(side_effect=[True, True, False]), Selection.select
    monkeypatch.setattr(rules, "is_call_active", is_active)
    with (
        patch.object(Selection, "select", autospec=True, side_effect=select) as select_spy,
        pytest.raises(DeadlineExceededError, match="while its rules were applied"),
    ):
        recommend_ids(client, 1, max_new=1, offset=100)
    assert select_spy.call_count == 2
    assert is_active.call_args.args[0].time_remaining() > 0  # it is the context of the call


def nest_filter(depth):
    return {"$not": nest_filter(depth - 1)} if depth else {"price": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": nest_filter(9)}, "levels of nesting; the limit is 8"),
        ({"where": {"$or": [{"price": 1}] * 101}}, "101 conditions"),
        ({"where": {"$or": {"price": 1}}}, "must be a list of filters"),
        ({"where": {"$not": [{"price": 1}]}}, "must be a mapping"),
        ({"where": {"price": {"is_null": "yes"}}}, "True or False"),
        ({"where": {"$or": [{"colour": 1}]}}, "no column 'colour'"),
        ({"where": {"price": None}}, "use the operator `is_null`"),
        ({"where": {"$OR": [{"price": 1}]}}, r"use `\$or`"),
        ({"where": [{"price": 1}]}, "1 filters for 3 queries"),
        ({"boost": {"price": 1}}, "pairs"),
        ({"boost": [({"price": 1}, float("nan"))]}, "is nan"),
        ({"boost": [({"price": 1}, 1)] * 17}, "the limit is 16"),
        ({"max_per": {"brand": 0}}, "at least 1"),
        ({"max_per": {"colour": 1}}, "no column 'colour'"),
        ({"diversity": 1.5}, "from 0 to 1"),
        ({"diversity": float("nan")}, "from 0 to 1"),
        ({"new": 2, "max_new": 1}, "at least `new`"),
        ({"offset": -1}, "must not be negative"),
        ({"offset": 10**12}, "at most 10000"),
    ],
)
def test_invalid_rules_are_rejected(client, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        recommend_ids(client, 5, **options)


def test_the_server_limits_the_nesting_of_filters(get_fixture):
    request = reads.build_recommend_call(QUERIES, "item", where=nest_filter(8)).requests[0]
    decode_recommend_options(request, schema := get_fixture("shop").graph.schema)
    request.where.add(any_of=request.filters)
    with pytest.raises(InputError, match="levels of nesting"):
        decode_recommend_options(request, schema)


def test_a_client_detects_a_server_that_ignores_an_option():
    old_reply = pb.RecommendReply(counts=[0])
    for options in {"where": {"price": {"gt": 1}}}, {"rerank": False}, {"new": 1}:
        call = reads.build_recommend_call(QUERIES[:1], **options)
        assert call.decode([old_reply]) == [[]]
        assert not call.requests[0].filters
    for options in {"where": {"price": {"ne": 1}}}, {"where": [{}]}, {"negative": ["1"]}, {"max_new": 0}:
        for decode in (
            reads.build_recommend_call(QUERIES[:1], **options).decode,
            reads.create_stream_codec("item", 1, options)[1],
        ):
            with pytest.raises(FailedPreconditionError, match="upgrade the server"):
                decode([old_reply])


def test_the_command_passes_the_rules_to_the_client(client, tmp_path):
    compound_filter = {"$not": {"price": 3}}
    output = run_cli_checked(
        f"recommend 3 --for user --type item -k 4 --address {client.address} --where brand!=NA|core "
        f"--where {shlex.quote(json.dumps(compound_filter))} --boost tags=a:0.7 --max-per brand=5 --explain "
        "--diversity 0.4 --negative 7 --new 1 --max-new 2 --offset 4 --exclude-relation viewed --no-rerank",
        tmp_path,
    )
    (hits,) = client.recommend(
        QUERIES[1:2],
        "item",
        4,
        **RULES
        | {
            "where": compound_filter | {"brand": {"not_in": ["NA", "core"]}},
            "max_per": {"brand": 5},
            "new": 1,
        },
        max_new=2,
        offset=4,
        exclude_neighbors=["viewed"],
        explain=True,
    )
    records = [json.loads(line) for line in output.splitlines()]
    assert len(records) == 4
    assert [(record["id"], record["reason"]) for record in records] == [
        (hit.id, hit.reason._asdict()) for hit in hits
    ]
