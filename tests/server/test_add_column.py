"""`add_column` extends the schema of a live store."""

import shutil
from contextlib import ExitStack

import pandas
import pytest

from nodekin import InvalidArgumentError, Node, PermissionDeniedError, Ref
from nodekin_api import LocalClient, train
from nodekin_api.retraining import plan_retraining
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec.changes import decode_change
from nodekin_server.store.maintenance import load_snapshot
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli_server
from tests.support.fixtures import assert_same, export_by_id
from tests.support.services import connect_to_worker, get_workers

pytestmark = pytest.mark.usefixtures("in_process_checkpoints")


def set_stock(client, stock_by_id):
    client.upsert(
        [Node(key, type="item", features={"in_stock": value}) for key, value in stock_by_id.items()]
    )


def get_stock(client):
    (hits,) = client.recommend(
        [Node(type="user")], "item", where={"in_stock": {"gt": 0}}, columns=["in_stock"]
    )
    return {hit.id: hit.columns["in_stock"] for hit in hits}


def test_a_column_is_usable_immediately_and_survives_every_generation_switch(get_fixture, store, tmp_path):
    shutil.copytree(get_fixture("shop", "gat").model.directory, tmp_path / "models" / "next")
    expected_stock = {"1": 5, "2": 5, "3": 7}
    with LocalClient(store) as client:
        embeddings = export_by_id(client)
        assert [client.add_column("item", name, "number").position for name in ("in_stock", "InStock")] == [
            1,
            1,
        ]
        assert (get_stock(client), client.info().types["item"].columns["in_stock"]) == ({}, "number")
        set_stock(client, {"1": 5})
        client.upsert(pandas.DataFrame({"id": ["2", "3", "4"], "in_stock": [5, 7, 0]}), "item")
        rules = {
            "boost": [({"in_stock": {"gt": 0}}, 1000)],
            "max_per": {"in_stock": 1},
            "columns": ["in_stock"],
        }
        (hits,) = client.recommend([Node(type="user")], "item", 3, **rules)
        assert sorted(hit.columns["in_stock"] or 0 for hit in hits) == [0, 5, 7]
        assert_same(export_by_id(client), embeddings)
    with LocalClient(store, read_only=True) as client:
        assert get_stock(client) == expected_stock
        with pytest.raises(PermissionDeniedError, match="read-only"):
            client.add_column("item", "other", "number")
    with LocalClient(store, models=tmp_path / "models") as client:
        for switch_generation in (client.checkpoint, lambda: client.rollout("next"), client.rollback):
            switch_generation()
            assert get_stock(client) == expected_stock


def test_each_kind_stores_its_values_and_invalid_columns_are_rejected(store):
    values = {
        "category": "a",
        "tags": ["a", "b"],
        "text": "a b",
        "date": "2024-01-02T00:00:00Z",
        "vector": [1, 2],
    }
    with LocalClient(store) as client:
        for kind in values:
            client.add_column("user", kind, kind, width=2 * (kind == "vector"))
        client.upsert([Node("new", type="user", features=values)])
        client.checkpoint()
        new_record, old_record = client.get(["new", "1"], "user")
        assert new_record.features == values | {"age": None}
        assert [old_record.features[kind] for kind in values] == [None] * len(values)
        for arguments, message in (
            (("user", "Age", "text"), "already has the column 'age' as a number, not a text"),
            (("user", "id", "number"), "is the id column"),
            (("user", "size", "integer"), "`kind` must be one of"),
            (("user", "size", "vector"), "`width` must be from 1"),
            (("user", "$or", "number"), "column name"),
            (("user", "", "number"), "column name"),
            (("none", "size", "number"), "unknown type"),
        ):
            with pytest.raises(InvalidArgumentError, match=message):
                client.add_column(*arguments)
        assert client.info().position == len(values) + 1


def test_the_first_of_two_conflicting_log_entries_applies(store):
    graph = load_snapshot(store).graph
    requests = [pb.AddColumnRequest(type="item", name="size", kind=kind) for kind in ("text", "number")]
    for position, change in enumerate(
        [decode_change("add_column", request, graph.schema) for request in requests]
    ):
        graph.apply_change(change, position + 1)
    assert [column.kind for column in graph.schema.node_types[0].columns if column.name == "size"] == ["text"]


def test_a_replica_accepts_a_column_that_another_has_just_added(store, log_url, tmp_path):
    store_copy = shutil.copytree(store, tmp_path / "copy")
    with (
        serve_and_connect(store, log_url=log_url) as first_client,
        serve_and_connect(store_copy, log_url=log_url) as second_client,
    ):
        for index in range(10):
            first_client.add_column("item", f"column-{index}", "number")
            second_client.upsert([Node("1", type="item", features={f"column-{index}": index})])
        first_client.add_column("item", "size", "text")
        with pytest.raises(InvalidArgumentError, match="already has the column"):
            second_client.add_column("item", "size", "number")
        first_client.read_after(position := second_client.delete(["2"], "item").position)
        assert first_client.dump(tmp_path / "dump") == position
        assert first_client.get(["1"], "item") == second_client.get(["1"], "item")


def test_every_worker_serves_an_added_column(store, tmp_path):
    with run_cli_server("store --workers 2", tmp_path) as (address, process), ExitStack() as stack:
        clients = [connect_to_worker(worker, address, stack) for worker in get_workers(process)]
        clients[1].add_column("item", "in_stock", "number")
        set_stock(clients[1], {"1": 5})
        for index, client in enumerate(clients):
            assert get_stock(client) == {"1": 5}
            assert client.get([Ref("1", "item")])[0].features["in_stock"] == 5
            assert client.dump(tmp_path / f"dump-{index}") == 2


def test_a_model_that_is_trained_from_scratch_reads_an_added_column(store, tmp_path):
    def get_added_features(from_scratch):
        with plan_retraining(store, {}, from_scratch) as plan:
            assert plan.is_warm_start != from_scratch
            return [column.name for column in plan.graph.schema.node_types[0].columns[6:] if column.feature]

    with LocalClient(store, models=tmp_path) as client:
        for name in ("in_stock", "empty", "hidden"):
            client.add_column("item", name, "number", filter_only=name == "hidden")
        client.upsert(pandas.DataFrame({"id": range(40), "in_stock": range(40), "hidden": 1}), "item")
        assert (get_added_features(from_scratch=False), get_added_features(from_scratch=True)) == (
            [],
            ["in_stock"],
        )
        options = {"epochs": 1, "compare": False, "ranker": False}
        train(store=store, from_scratch=True, output_directory=tmp_path / "next", **options)
        client.rollout("next", force=True)
        embeddings = client.embed([Node(type="item", features={"in_stock": value}) for value in (1, 30)])
        assert abs(embeddings[0] - embeddings[1]).max() > 1e-4
        assert get_added_features(from_scratch=False) == ["in_stock"]
