"""The options `where`, `exclude`, `among` and `columns` of `recommend`."""

import datetime

import numpy as np
import pytest

from nodekin import InvalidArgumentError, Node, NotFoundError, Ref, reads
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect
from tests.support.fixtures import ITEM_COLUMNS, generate_shop_rows

pytestmark = pytest.mark.each_client

ITEMS = {row[0]: dict(zip(ITEM_COLUMNS.split(","), row)) for row in generate_shop_rows()["items"]}
QUERIES = [Node(type="user", features={"age": age}) for age in (20, 45, 70)]


@pytest.fixture(scope="module")
def client(get_fixture, tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    build_store(directory, get_fixture("shop").model, get_fixture("shop").graph)
    with serve_and_connect(directory) as client:
        yield client


def recommend_ids(client, k=100, **options):
    return [[hit.id for hit in hits] for hits in client.recommend(QUERIES, "item", k, **options)]


@pytest.mark.parametrize(
    ("where", "predicate"),
    [
        ({"brand": "NA"}, lambda item: item["brand"] == "NA"),
        ({"brand": ["acme", "bolt"]}, lambda item: item["brand"] in ("acme", "bolt")),
        ({"brand": []}, lambda item: False),
        ({"price": 9.0}, lambda item: item["price"] == 9),
        ({"price": {"gt": 4, "lte": 12.5}}, lambda item: item["price"] != "" and 4 < item["price"] <= 12),
        ({"added": {"lt": datetime.date(2024, 5, 1)}}, lambda item: item["added"] < "2024-05"),
        ({"tags": {"has": "a"}, "shelf": "top"}, lambda item: "a" in item["tags"] and item["shelf"] == "top"),
        ({"tags": {"a", "b"}}, lambda item: "a" in item["tags"] or "b" in item["tags"]),
        ({"tags": {"all": ["a", "b"]}}, lambda item: "a" in item["tags"] and "b" in item["tags"]),
        ({"title": ITEMS["3"]["title"]}, lambda item: item["title"] == ITEMS["3"]["title"]),
    ],
)
def test_where_returns_the_top_hits_that_satisfy_the_condition(client, where, predicate):
    assert recommend_ids(client, 5, where=where) == [
        [node_id for node_id in hit_ids if predicate(ITEMS[node_id])][:5] for hit_ids in recommend_ids(client)
    ]


@pytest.mark.parametrize("split_size", [2048, 2])
def test_exclude_and_among_apply_to_all_queries_or_to_each(client, monkeypatch, split_size):
    monkeypatch.setattr(reads, "SPLIT_NODES", split_size)
    ranked_ids, selected_ids = recommend_ids(client), ["5", Ref("9", "item"), 11, "5"]
    assert recommend_ids(client, 5, exclude=[hit_ids[:30] for hit_ids in ranked_ids]) == [
        hit_ids[30:35] for hit_ids in ranked_ids
    ]
    assert recommend_ids(client, exclude=[*selected_ids, "absent"]) == [
        [node_id for node_id in hit_ids if node_id not in ("5", "9", "11")] for hit_ids in ranked_ids
    ]
    assert recommend_ids(client, among=selected_ids, exclude=["9"]) == [
        [node_id for node_id in hit_ids if node_id in ("5", "11")] for hit_ids in ranked_ids
    ]
    assert recommend_ids(client, 2, among=[ranked_ids[0][::-1], [], ranked_ids[2][7:]]) == [
        ranked_ids[0][:2],
        [],
        ranked_ids[2][7:9],
    ]
    assert recommend_ids(client, among=[]) == [[], [], []]
    assert recommend_ids(client, among=["absent", "1"], skip_unknown=True) == [["1"]] * 3
    with pytest.raises(NotFoundError, match="absent"):
        recommend_ids(client, among=["absent"])


@pytest.mark.parametrize("k", [1, 40])
def test_hits_include_the_requested_columns(client, k):
    for hit in client.recommend(QUERIES[:1], "item", k, columns=["brand", "price", "tags", "added"])[0]:
        item = ITEMS[hit.id]
        assert hit.columns == {
            "brand": item["brand"] or None,
            "price": item["price"] or None,
            "tags": item["tags"].split("|"),
            "added": f"{item['added']}T00:00:00Z",
        }


def test_a_vector_column_is_returned_as_written(get_fixture, serve):
    client = serve(get_fixture("plain"))
    client.upsert([Node("n1", features=[1.0, 2, 3, 4, 5, 6]), Node("n2", features={"x": None})])
    hits = client.recommend(np.ones((1, 8)), among=["n1", "n2"], columns=["x"])[0]
    assert {hit.id: hit.columns["x"] for hit in hits} == {"n1": [1, 2, 3, 4, 5, 6], "n2": None}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"colour": "red"}}, "no column 'colour'"),
        ({"where": {"price": "cheap"}}, "'cheap' is not a number"),
        ({"where": {"brand": {"gt": "a"}}}, "takes no range"),
        ({"where": {"price": {"above": 1}}}, "use eq, in"),
        ({"where": {"price": None}}, "not None"),
        ({"columns": ["colour"]}, "no column 'colour'"),
        ({"exclude": [["1"]]}, "1 lists for 3 queries"),
        ({"among": [Ref("1", "user")]}, "not of the type"),
    ],
)
def test_invalid_options_are_rejected(client, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        recommend_ids(client, **options)
