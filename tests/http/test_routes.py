"""Each route returns what the method of `Client` with its name returns over gRPC."""

import dataclasses
import inspect
import json
import shutil

import msgspec
import numpy as np
import pytest

from nodekin import Client, FailedPreconditionError, Node, Ref
from nodekin_api.http import gateway_client, requests
from nodekin_api.http.routes import ROUTES
from nodekin_export import save_model
from nodekin_models.families.builder import create_model
from nodekin_models.recipe import Recipe
from nodekin_server.engine import text_search
from tests.http.conftest import USER, serve_http
from tests.support.fixtures import WIDTH, assert_close, assert_same, export_by_id, generate_shop_rows

# `recommend_each` is `recommend` on a persistent connection, and `read_after` is the position headers.
METHODS_WITHOUT_ROUTE = {"close", "recommend_each", "read_after"}
# The timeout is a header, and the files of a dump are in the response.
PARAMETERS_WITHOUT_FIELD = {"self", "timeout", "output_directory"}
DATAFRAME_PARAMETERS = {
    "upsert": {"type", "id_column"},
    "add_edges": {"source_column", "target_column"},
    "remove_edges": {"source_column", "target_column"},
}
CLIENT_USER = Node(**USER)


def test_every_method_and_keyword_of_the_client_has_an_http_counterpart():
    route_by_name = {route.function.__name__: route for route in ROUTES}
    methods = {name: method for name, method in vars(Client).items() if not name.startswith("_")}
    assert set(route_by_name) == set(methods) - METHODS_WITHOUT_ROUTE | {"search"}
    for name in set(methods) - METHODS_WITHOUT_ROUTE:
        route, parameters = route_by_name[name], inspect.signature(methods[name]).parameters
        omitted_names = PARAMETERS_WITHOUT_FIELD | DATAFRAME_PARAMETERS.get(name, set())
        expected = {key: value.default for key, value in parameters.items() if key not in omitted_names}
        if name == "recommend":
            del expected["queries"]
            expected |= {"nodes": None, "vectors": None}
        fields = msgspec.structs.fields(route.body_type) if route.body_type else ()
        defaults = {
            field.name: inspect.Parameter.empty if field.required else field.default for field in fields
        }
        assert defaults == expected, f"the body of /v1/{name} differs from the parameters of Client.{name}"
        assert route.timeout == (parameters["timeout"].default or 60), name
    node_fields = {field.name for field in dataclasses.fields(Node)}
    assert set(requests.Node.__struct_fields__) == node_fields | {"stored"}


@pytest.mark.parametrize(
    "options",
    [
        {"k": 3},
        {"where": {"$or": [{"brand": {"ne": "acme"}}, {"price": {"is_null": True}}]}},
        {"where": [{"tags": "a"}, None], "exclude": [["3"], [4, "5"]], "negative": ["6"]},
        {"among": ["1", "2", "3", "4"], "exclude_neighbors": ["viewed"], "rerank": False},
        {"boost": [[{"shelf": "top"}, 2]], "max_per": {"brand": 2}, "diversity": 0.3, "offset": 2},
        {"metric": "cosine", "new": 1, "max_new": 2, "skip_unknown": True},
        {"columns": ["title", "tags", "price", "added"], "explain": True},
    ],
    ids=str,
)
def test_recommend_equals_the_client(shop, options):
    stored_user = {"id": 3, "type": "user", "stored": True, "neighbors": ["7"], "relations": "viewed"}
    response = shop.call("recommend", nodes=[USER, stored_user], type="item", **options)
    queries = [CLIENT_USER, Ref("3", "user").with_neighbors(["7"], relations="viewed")]
    expected = shop.grpc.recommend(queries, type="item", **options)

    def convert_hit(hit):
        fields = hit._replace(reason=hit.reason and hit.reason._asdict())._asdict()
        return {name: value for name, value in fields.items() if value is not None}

    assert all(expected)
    assert response == {
        "results": [list(map(convert_hit, hits)) for hits in expected],
        "model": expected.model,
    }


def test_embeddings_are_exact_and_can_be_queries(shop):
    item = {"id": "new", "type": "item", "features": {"title": "red cup", "tags": ["a"], "price": None}}
    stored_item = {"id": "1", "type": "item", "stored": True}
    nested_user = {"type": "user", "neighbors": [item, stored_item], "relations": "rated", "weights": [2, 3]}
    response = shop.call("embed", nodes=[item, stored_item, nested_user])
    client_user = Node(**nested_user | {"neighbors": [Node(**item), Ref("1", "item")]})
    expected = shop.grpc.embed([Node(**item), Ref("1", "item"), client_user])
    assert response == {"embeddings": expected.tolist(), "model": expected.model}
    results = shop.call("recommend", vectors=response["embeddings"], type="item", model=expected.model)[
        "results"
    ]
    assert [hit["id"] for hit in results[2]] == [hit.id for hit in shop.grpc.recommend(expected, "item")[2]]
    mismatch = shop.http.post(
        "/v1/recommend", json={"vectors": expected.tolist(), "type": "item", "model": "old"}
    )
    assert (mismatch.status_code, mismatch.json()["reason"]) == (409, "MODEL_MISMATCH")


def test_explain_info_and_export_equal_the_client(shop):
    (explanation,) = shop.call("explain", nodes=[USER])["explanations"]
    (expected,) = shop.grpc.explain([CLIENT_USER])
    assert explanation["neighbors"] == [neighbor._asdict() for neighbor in expected.neighbors]
    assert_close(explanation["weights"], expected.weights)
    assert shop.http.get("/v1/info").json() == dataclasses.asdict(shop.grpc.info())
    batches = list(map(json.loads, shop.http.post("/v1/export", json={}).iter_lines()))
    exported_embeddings = {
        (batch["type"], key): row for batch in batches for key, row in zip(batch["ids"], batch["embeddings"])
    }
    assert_same(exported_embeddings, export_by_id(shop.grpc))


def test_subgraphs_graphs_and_labels_equal_the_client(get_fixture, tmp_path):
    graph = get_fixture("plain").graph
    recipe = Recipe(dim=8, layers=1, task="label")
    save_model(
        *create_model(graph, np.ones(graph.count, bool), recipe, labels=("a", "b")), tmp_path / "model"
    )
    x, edge_index = np.random.default_rng(0).random((3, WIDTH)).tolist(), [[1, 2], [0, 0]]
    graphs = [{"x": x, "edge_index": edge_index}, {"x": x[:1], "edge_index": []}]
    client_graphs = [(x, edge_index), (x[:1], [])]
    with serve_http(tmp_path / "model") as gateway:
        client = gateway.grpc
        response = gateway.call("embed_subgraph", x=x, edge_index=edge_index, targets=[0])
        assert response["embeddings"] == client.embed_subgraph(x, edge_index, [0]).tolist()
        assert (
            gateway.call("embed_graphs", graphs=graphs)["embeddings"]
            == client.embed_graphs(client_graphs).tolist()
        )
        response = gateway.call("embed_graphs", graphs=graphs, pool=False)
        assert response["node_counts"] == [3, 1]
        assert (
            response["embeddings"] == np.concatenate(client.embed_graphs(client_graphs, pool=False)).tolist()
        )
        predictions = gateway.call("predict", nodes=[{"features": x[0]}])["predictions"]
        assert predictions == [client.predict([Node(features=x[0])])[0]._asdict()]
        with pytest.raises(FailedPreconditionError) as error_info:
            client.predict_graphs(client_graphs)
        response = gateway.http.post("/v1/predict_graphs", json={"graphs": graphs})
        assert (response.status_code, response.json()["error"]) == (409, str(error_info.value))
        assert gateway.http.post("/v1/search", json={}).status_code == 409


def test_writes_equal_those_of_the_client(start_shop, serve, get_fixture, tmp_path):
    shutil.copytree(get_fixture("shop", "gat").model.directory, tmp_path / "models" / "next")
    gateway, client = start_shop(models=tmp_path / "models"), serve(get_fixture("shop"))
    item = {"id": "new", "type": "item", "features": {"title": "é", "price": 2**53 + 1}}
    response = gateway.call("upsert", nodes=[item, {"id": "bare", "type": "user"}])
    expected = client.upsert([Node(**item), Node("bare", type="user")])
    assert (response["created"], response["position"]) == (2, 1)
    assert_close(response["embeddings"], expected)
    edges = {"edges": [["1", "new"], [2, 3]], "types": ["user", "item"], "relation": "rated"}
    increment = edges | {"weights": [2, 3], "increment": True, "idempotency_key": "order-1"}
    for name, body in (
        ("add_edges", increment),
        ("add_edges", increment),
        ("remove_edges", edges | {"edges": [[2, 3]]}),
        ("delete", {"nodes": ["4"], "type": "item"}),
        ("flush", {}),
    ):
        assert gateway.call(name, **body) == dataclasses.asdict(getattr(client, name)(**body))
    assert_same(export_by_id(gateway.grpc), export_by_id(client))
    (hit,) = gateway.call("recommend", nodes=[USER], type="item", among=["new"], columns=["price"])[
        "results"
    ][0]
    assert hit["columns"] == {"price": 2**53 + 1}
    assert gateway.call("delete", nodes=[{"id": "bare", "type": "user"}], type="item")["deleted"] == 1
    info = gateway.call("checkpoint")
    assert info["checkpoint_position"] == info["position"] > 0
    assert gateway.call("rollout", name="next")["architecture"] == "gat"
    assert gateway.call("rollback")["model"] == info["model"]


@pytest.mark.parametrize(
    ("name", "content", "status", "message"),
    [
        ("embed", '{"nodes": [{"id": "x", "type": "item", "stored": true}]}', 404, "'x'"),
        ("embed", '{"nodes": [{"id": "1", "type": "item"}]}', 400, 'add `"stored": true`'),
        ("embed", '{"nodes": [{"stored": true}]}', 400, "must have an `id`"),
        ("embed", '{"nodes": [{"neigbors": []}]}', 400, "unknown field `neigbors` - at `$.nodes[0]`"),
        ("embed", '{"nodes": [{"type": "item", "features": {"price": {}}}]}', 400, "feature 'price' must be"),
        ("embed", '{"nodes": [', 400, "truncated"),
        ("embed", b'{"nodes": [{"id": "\xff"}]}', 400, "invalid request body"),
        ("embed", '{"nodes": [' + '{"neighbors": [' * 2000 + "]}" * 2001, 400, "nested too deeply"),
        ("recommend", '{"nodes": [], "k": "3"}', 400, "Expected `int`, got `str` - at `$.k`"),
        ("recommend", "{}", 400, "either `nodes` or `vectors`, got neither"),
        ("upsert", '{"nodes": [{"id": "1", "stored": true}]}', 400, "only its neighbors"),
        ("rollback", "", 409, "no earlier model"),
        ("absent", "{}", 404, "see /openapi.json"),
        ("info", "{}", 405, "no route for POST"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_error_has_a_status_and_names_its_cause(shop, name, content, status, message):
    response = shop.http.post(f"/v1/{name}", content=content, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert message in response.json()["error"]


def test_a_split_read_is_complete_unless_its_results_exceed_the_limit(shop, monkeypatch):
    body = {"nodes": [{"type": "user"}] * 5000}
    assert len(shop.call("embed", **body)["embeddings"]) == 5000
    monkeypatch.setattr(gateway_client, "MAX_REPLY_BYTES", 100_000)
    response = shop.http.post("/v1/embed", json=body)
    assert (response.status_code, "fewer queries" in response.json()["error"]) == (400, True)


def test_search_equals_a_scan_of_the_tables_and_follows_writes(start_shop, monkeypatch):
    monkeypatch.setattr(text_search, "CHUNK_SIZE", 16)
    gateway, rows = start_shop(), generate_shop_rows()
    linked_ids = [row[1] for row in rows["rated"] + rows["viewed"]]

    def search_ids(text, k=100):
        return [hit["id"] for hit in gateway.call("search", text=text, type="item", k=k)["results"]]

    for text in ("", "RED", "cup  bolt", "3 top", ".*"):
        fields_by_id = {row[0]: " ".join([*row[:3], row[6]]) for row in rows["items"]}
        expected = [
            key
            for key, fields in fields_by_id.items()
            if all(word in fields for word in text.lower().split())
        ]
        assert search_ids(text) == sorted(expected, key=linked_ids.count, reverse=True)
    assert [search_ids(text, k=1) for text in ("1", "2", "3")] == [["1"], ["2"], ["3"]]
    gateway.grpc.upsert([Node("new", type="item", features={"title": "Éclair"})])
    gateway.grpc.delete(["1"], "item")
    assert (search_ids("éCL"), "1" in search_ids("1")) == (["new"], False)
    monkeypatch.setattr(text_search, "MAX_SCANNED_NODES", 5)
    assert (len(search_ids("")), search_ids("éCL"), search_ids("new")[0]) == (5, [], "new")
