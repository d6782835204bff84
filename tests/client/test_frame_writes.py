"""Writes from pandas, Polars and Arrow tables equal the same writes from Nodes and pairs."""

import dataclasses
import datetime
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from nodekin import Client, InvalidArgumentError, Node, Ref, RelationInfo
from nodekin.frames.writes import build_edges_call
from nodekin_server.rpc.server import run_server
from nodekin_server.store.maintenance import build_store
from tests.support.fixtures import assert_close

pytestmark = pytest.mark.each_client

LIBRARIES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas with Arrow dtypes": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "arrow": lambda table: pa.concat_tables([table[:1], table[1:]]),
    "arrow batch": lambda table: table.to_batches()[0],
    "arrow views": lambda table: pa.table(pl.from_arrow(table)),
}
ITEMS = {
    "title": ["red cup", None, "old hat"],
    "id": [1, 2, 900],
    "brand": pa.array([None, "acme", "bolt"]).dictionary_encode(),
    "tags": [["a", "b"], None, []],
    "price": [float("nan"), None, 2.5],
    "added": pa.array([datetime.datetime(2024, 3, 1, 12), None, 0], pa.timestamp("us", "Asia/Tokyo")),
    "shelf": pa.nulls(3),
}


@pytest.fixture(params=LIBRARIES)
def create_frame(request):
    return lambda columns: LIBRARIES[request.param](pa.table(columns))


@pytest.fixture(scope="module")
def shop(get_fixture, tmp_path_factory):
    """A client of a server that the tests share, so each must use its own ids or change nothing."""
    store = tmp_path_factory.mktemp("frames") / "store"
    build_store(store, get_fixture("shop").model, get_fixture("shop").graph)
    with run_server(store) as server, Client(server.address) as client:
        yield client


def get_stored_columns(client, type_name, ids, names):
    hits = client.recommend(np.ones((1, 8)), type_name, len(ids), among=ids, columns=names)[0]
    columns_by_id = {hit.id: hit.columns for hit in hits}
    return [columns_by_id[str(node_id)] for node_id in ids]


def replace_schema(info, relation_fields, **schema_fields):
    """Returns `info` with one relation from user to movie, named rated."""
    relation = {"source": "user", "name": "rated", "target": "movie"} | relation_fields
    return dataclasses.replace(
        info,
        directed=schema_fields.get("directed", False),
        relations=[RelationInfo(relation["source"], "rated", relation["target"], False, 0)],
        schema=json.dumps({"relations": [relation]} | schema_fields),
    )


def build_request(frame, info, types=None, end_columns=(None, None), weights=None, times=None, features=None):
    call = build_edges_call("AddEdges", frame, info, types, None, end_columns, weights, times, features)
    return call.requests[0]


def test_upsert_of_a_frame_equals_upsert_of_nodes(get_fixture, serve, create_frame):
    frame_client, node_client = serve(get_fixture("shop")), serve(get_fixture("shop"))
    nodes = [Node(row.pop("id"), type="item", features=row) for row in pa.table(ITEMS).to_pylist()]
    embeddings = frame_client.upsert(create_frame(ITEMS), type="item")
    assert_close(embeddings, node_client.upsert(nodes))
    assert embeddings.created == 1
    names = [name for name in ITEMS if name != "id"]
    stored_columns = get_stored_columns(frame_client, "item", ITEMS["id"], names)
    assert stored_columns == get_stored_columns(node_client, "item", ITEMS["id"], names)
    assert stored_columns[0]["added"] == "2024-03-01T12:00:00Z"
    assert stored_columns[1] == dict.fromkeys(names) | {"brand": "acme"}


@pytest.mark.parametrize(
    "list_type", [pa.list_(pa.float32(), 6), pa.list_(pa.float64()), pa.list_(pa.int64())]
)
def test_upsert_reads_vector_columns(get_fixture, serve, create_frame, list_type):
    client, vectors = serve(get_fixture("plain")), [[1, 2, 3, 4, 5, 6], None, [0, 0, 0, 0, 0, 1]]
    client.upsert(create_frame({"id": ["n1", "n2", "new"], "x": pa.array(vectors, list_type)}))
    assert [row["x"] for row in get_stored_columns(client, "node", ["n1", "n2", "new"], ["x"])] == vectors


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"id": [801, 802], "price": pd.array([2**60 + 1, None], "Int64")}),
        pd.DataFrame({"id": [801.0, "802"], "price": [decimal.Decimal(2**60 + 1), pd.NA]}),
        pl.DataFrame({"id": pl.Series([801, 802], dtype=pl.Int128), "price": [2**60 + 1, None]}),
        pa.table({"id": [801.0, 802.0], "price": [2**60 + 1, None]}),
    ],
)
def test_upsert_keeps_large_integers_and_writes_float_ids_as_integers(shop, frame):
    shop.upsert([Node(node_id, type="item", features={"price": 1}) for node_id in (801, 802)])
    assert shop.upsert(frame, "item").created == 0
    assert get_stored_columns(shop, "item", [801, 802], ["price"]) == [{"price": 2**60 + 1}, {"price": None}]


@pytest.mark.parametrize(
    ("frame", "id_column"),
    [
        (pd.DataFrame({"Age": [41], "ID": ["u"]}), None),
        (pd.DataFrame({"person": ["u"], "age": [41]}), None),
        (pd.DataFrame({"age": [41], "person": ["u"]}), "person"),
        (pd.DataFrame({"age": [41], "person": ["u"]}).set_index("person"), None),
        (pd.DataFrame({"age": [41], "id": ["u"]}).set_index("id", drop=False), None),
        (pd.DataFrame({"age": [41], "id": ["u"]}).set_index(["age", "id"]), None),
        (pa.Table.from_pandas(pd.DataFrame({"id": ["u"], "age": [41]}, index=["unnamed"])), None),
    ],
)
def test_upsert_selects_the_id_column(shop, frame, id_column):
    shop.delete(["u"], "user")
    assert shop.upsert(frame, "user", id_column=id_column).created == 1
    assert get_stored_columns(shop, "user", ["u"], ["age"]) == [{"age": 41}]


def test_upsert_uses_the_schemas_id_column_and_skips_ignored_columns(shop, monkeypatch):
    info = shop.info()
    schema = {"node_types": [{"name": "user", "id_column": "userId", "ignored_columns": ["id", "notes"]}]}
    monkeypatch.setattr(shop, "info", lambda timeout: dataclasses.replace(info, schema=json.dumps(schema)))
    shop.upsert(pd.DataFrame({"id": [0], "notes": ["none"], "user_id": ["v"], "age": [42]}), "user")
    assert get_stored_columns(shop, "user", ["v"], ["age"]) == [{"age": 42}]


@pytest.mark.parametrize("ages", [[None, 1, None], [1, None, 2], [None, 2, 1], [2, 1, None]])
def test_last_row_of_a_repeated_id_wins(shop, ages):
    shop.upsert(pl.DataFrame({"id": ["w"] * 3, "age": ages}), "user")
    assert get_stored_columns(shop, "user", ["w"], ["age"]) == [{"age": ages[-1]}]


def test_empty_frames_write_nothing(shop):
    for frame in (pd.DataFrame({"id": [], "age": []}), pl.DataFrame({"id": [], "age": []})):
        assert shop.upsert(frame, "user").shape == (0, 8)
    assert shop.add_edges(pa.table({"user": [], "item": [], "stars": []}), relation="rated").created == 0


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        (pd.DataFrame({"id": [1], "colour": ["red"]}), {}, "type 'item' has no column 'colour'"),
        (pd.DataFrame({"id": [1]}), {"type": None}, r"`type` must be one of \['item', 'user'\], got None"),
        (pd.DataFrame({"id": [1]}), {"id_column": "sku"}, "`id_column` is 'sku', but"),
        (pd.DataFrame({"title": ["cup"]}, index=["7"]), {}, "has no id column 'id'"),
        (pd.DataFrame({"title": ["cup"]}).reset_index(), {}, "has no id column 'id'"),
        (pd.DataFrame({"id": [1, None]}), {}, "'id' has no value in 1 rows, starting at row 1"),
        (pd.DataFrame({"id": [1.5]}), {}, "float64 value 1.5"),
        (pd.DataFrame({"id": np.float32([2**24 + 1])}), {}, "below 16777216"),
        (pd.DataFrame({"id": [True]}), {}, "strings or integers, got bool"),
        (pd.DataFrame({"id": [b"1"]}), {}, "id column 'id': an id must be"),
        (pd.DataFrame([[1, 2, 3]], columns=["id", "price", "price"]), {}, "must be unique"),
        (pd.DataFrame({"id": [1], "price": [datetime.timedelta(1)]}), {}, "'price' holds durations"),
        (pl.DataFrame({"id": [1], "price": [{"a": 1}]}), {}, "feature 'price'"),
        (pl.DataFrame({"id": [1, 2], "price": ["3", "free"]}), {}, "'free' is not a number"),
        (pl.LazyFrame({"id": [1]}), {}, "LazyFrame; collect"),
        ([Node("1")], {}, "apply only to a DataFrame"),
    ],
)
@pytest.mark.filterwarnings("ignore:Determining the column names")
def test_invalid_upsert_is_rejected_with_its_cause(shop, nodes, options, message):
    position = shop.info().position
    with pytest.raises(InvalidArgumentError, match=message):
        shop.upsert(nodes, **{"type": "item"} | options)
    assert shop.info().position == position


def test_edges_of_a_frame_equal_edges_of_pairs(get_fixture, serve, create_frame):
    frame_client, pair_client = serve(get_fixture("shop")), serve(get_fixture("shop"))
    frame = create_frame({"note": ["a", None], "stars": [5, 1], "item": [1.0, 2.0], "user": ["new", "new"]})
    pairs, query = [("new", 1), ("new", 2)], [Ref("new", "user")]
    write_result = frame_client.add_edges(frame, relation="rated")
    assert write_result == pair_client.add_edges(pairs, relation="rated", weights=[5, 1])
    frame_client.flush()
    pair_client.flush()
    assert_close(frame_client.embed(query), pair_client.embed(query))
    assert frame_client.remove_edges(frame, ("item", "user"), relation="rated").edges_removed == 2


def test_both_clients_write_frames(shop, connect):
    client, frame = connect(shop.address), pl.DataFrame({"person": ["x"], "product": [3], "score": [2]})
    options = {"relation": "rated", "source_column": "person", "target_column": "product"}
    assert client.upsert(frame[["person"]], "user").shape == (1, 8)
    assert client.add_edges(frame, weights="score", **options).edges_added == 1
    assert client.remove_edges(frame, **options).edges_removed == 1
    with pytest.raises(InvalidArgumentError, match="apply only to a DataFrame"):
        client.add_edges([("x", 3)], **options)
    with pytest.raises(InvalidArgumentError, match="match 2 relations"):
        client.add_edges(frame, ("user", "item"))


FRIENDS = {"target": "user", "headers": ["follower", "followee"]}


@pytest.mark.parametrize(
    ("relation", "names", "options", "expected"),
    [
        ({"headers": ["viewer", "film"]}, "film rating viewer", {}, "viewer film"),
        ({"headers": ["viewer", "film"]}, "viewer film", {"types": ("movie", "user")}, "film viewer"),
        ({"headers": ["viewer", "film"]}, "source target Film user_id", {}, "user_id Film"),
        ({}, "id movieId userId", {}, "userId movieId"),
        ({}, "userId film", {"end_columns": (None, "film")}, "userId film"),
        ({}, "film person", {"end_columns": ("person", "film")}, "person film"),
        ({}, "target source rating", {}, "source target"),
        ({}, "0 1", {}, "0 1"),
        ({"headers": ["1", "2"]}, "0 1", {}, "0 1"),
        ({"headers": ["a", "b"]}, "b c a", {}, "a b"),
        ({"weight_column": "stars"}, "stars column_0 column_1", {}, "column_0 column_1"),
        (FRIENDS, "followee follower", {}, "follower followee"),
        (FRIENDS, "user friend", {}, "user friend"),
        ({}, "film person", {}, "cannot identify"),
        ({}, "m u", {}, "cannot identify"),
        ({}, "userId rating", {}, "cannot identify"),
        ({}, "userId movie movieId", {}, "cannot identify"),
        ({"headers": ["1", "2"]}, "0 1 2", {}, "cannot identify"),
        ({"headers": ["source", "target"]}, "source target", {"types": ("movie", "user")}, "cannot identify"),
        ({}, "userId movieId", {"end_columns": ("movieId", None)}, "cannot identify"),
        (FRIENDS, "id user friend", {}, "cannot identify"),
        ({}, "userId movieId", {"end_columns": ("movieId", "userId")}, "opposite order"),
        ({}, "userId movieId", {"types": ("user", "film")}, "match 0 relations"),
        ({}, "userId movieId", {"weights": "rating"}, "`weights` is 'rating', but"),
        ({}, "userId movieId", {"times": "when"}, "`times` is 'when', but"),
    ],
)
def test_endpoint_columns_are_selected_by_name_or_rejected(shop, relation, names, options, expected):
    info = replace_schema(shop.info(), relation)
    frame = pd.DataFrame({name: [1 if name == "stars" else name] for name in names.split()})
    if set(expected.split()) <= set(names.split()):
        request = build_request(frame, info, **options)
        assert [*request.sources, *request.targets] == expected.split()
        assert request.source_type == options.get("types", ["user"])[0]
    else:
        with pytest.raises(InvalidArgumentError, match=expected):
            build_request(frame, info, **options)


def test_directed_edges_within_one_type_require_named_endpoint_columns(shop):
    info = replace_schema(shop.info(), FRIENDS, directed=True)
    with pytest.raises(InvalidArgumentError, match="cannot identify"):
        build_request(pd.DataFrame({"friend": [1], "user": [2]}), info)


def test_times_and_event_features_come_from_columns(shop, create_frame):
    relation = {"time_column": "when"}
    info = replace_schema(shop.info(), relation, temporal=True, event_columns=["size", "price"])
    timestamps = pa.array([1_500_000, 60_000_000], pa.timestamp("us", "Asia/Tokyo"))
    frame = create_frame(
        {
            "user": [1, 2],
            "movie": [3, 4],
            "when": timestamps,
            "step": [7, 8],
            "price": [5, None],
            "size": [1, 2],
        }
    )
    for options in ({}, {"times": "when", "features": ["price", "size"]}, {"features": [[1, 5], [2, 0]]}):
        request = build_request(frame, info, **options)
        assert request.times == [1.5, 60]
        assert np.frombuffer(request.features.data, np.float32).tolist() == [1, 5, 2, 0]
    assert build_request(frame, info, times="step").times == [7, 8]
    assert build_request(frame, info, times="1970-01-02").times == [86400] * 2
    assert build_request(frame, info, times=[3, 4], weights=[5, 6]).weights == [5, 6]
    assert build_request(frame, replace_schema(shop.info(), relation)).times == [1.5, 60]
    with pytest.raises(InvalidArgumentError, match="'price' has no value in 1 rows"):
        build_request(frame, info, weights="price")
