import json
from pathlib import Path

import pytest

from nodekin import Client, Node, Ref
from nodekin_api.datasets import write_demo_tables
from nodekin_api.table_arguments import resolve_tables
from nodekin_cli.options.tables import TableOptions
from nodekin_server.store.maintenance import build_store
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from tests.conftest import serve_and_connect
from tests.server.test_export import read_export
from tests.support.cli_runner import run_cli, run_cli_checked, run_cli_server
from tests.support.fixtures import (
    assert_close,
    assert_same,
    export_by_id,
    generate_shop_rows,
    write_csv,
    write_shop_tables,
)

TABLES = "--nodes item=items.csv --edges user:item=purchases.csv"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    write_demo_tables(directory)
    output = run_cli_checked(f"train {TABLES} --model gat --dim 16 --epochs 1 --out model", directory)
    assert "'name': text" in output
    run_cli_checked(f"build model {TABLES} --out store", directory)
    (directory / "full").mkdir()
    (directory / "full" / "notes.txt").write_text("not a model")
    (directory / "bad.toml").write_text("[[edges]]\nfile = 'purchases.csv'\nwieght = 'w'\n")
    return directory


def test_query_commands_and_exports_match_the_client(directory):
    with run_cli_server("store", directory) as (address, process), Client(address) as client:
        output = run_cli_checked(
            f"embed item-3 item-4 --type item --address {address}", directory
        ).splitlines()
        assert_close(
            list(map(json.loads, output)), client.embed([Ref("item-3", "item"), Ref("item-4", "item")])
        )
        output = run_cli_checked(
            f"embed --type item -f price=3 -f 'name=red tent' --address {address}", directory
        )
        assert_close(
            [json.loads(output)],
            client.embed([Node(type="item", features={"price": 3, "name": "red tent"})]),
        )
        output = run_cli_checked(
            f"recommend --for user -n item-1 --type item -k 3 --address {address}", directory
        ).splitlines()
        hits = client.recommend([Node(type="user", neighbors=["item-1"])], "item", 3)[0]
        assert [json.loads(line)["id"] for line in output] == [hit.id for hit in hits]
        assert (
            json.loads(run_cli_checked(f"info --address {address}", directory))["types"]["item"]["count"]
            == 240
        )
        for source in ("store", f"model {TABLES}", f"--address {address}"):
            run_cli_checked(f"export {source} --out out.parquet", directory)
            assert_same(read_export(directory / "out.parquet"), export_by_id(client))
            (directory / "out.parquet").unlink()
        failed_result = run_cli(f"embed gone --type item --address {address}", directory)
        assert (failed_result.returncode, failed_result.stderr) == (1, "error: unknown item id 'gone'\n")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --edges absent.csv --out new", "absent.csv: no such file"),
        ("train --nodes items.csv --out new", "needs an edge table"),
        ("train --edges user=purchases.csv --out new", "SOURCE:[RELATION:]TARGET=FILE"),
        ("train --nodes items.csv --edges user:item=purchases.csv --out new", "--nodes TYPE=FILE"),
        (f"train {TABLES} --out full", "notes.txt"),
        (f"train {TABLES} --model sag --out new", "unknown model 'sag'"),
        (f"train {TABLES} --dim 0 --out new", "`dim`, got 0"),
        ("train --config bad.toml --out new", "wieght"),
        ("train --config absent.toml --out new", "absent.toml"),
        (f"build absent {TABLES} --out new", "absent is not a model"),
        (f"build model {TABLES} --out model", "not part of a store"),
        ("build model --nodes film=items.csv --out new", "no type 'film'"),
        ("build model --nodes item=purchases.csv --out new", "purchases.csv"),
        ("serve full", "neither a store nor a model"),
        ("export store --out out.csv", ".parquet, .npy or .faiss"),
        ("export model --out out.parquet", "model is a model, so the export needs tables"),
    ],
)
def test_invalid_input_prints_one_message_and_changes_no_file(directory, command, message):
    paths_before = sorted(directory.rglob("*"))
    result = run_cli(command, directory)
    assert result.returncode == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert sorted(directory.rglob("*")) == paths_before


def test_options_extend_a_config_file_with_relative_paths(tmp_path):
    (tmp_path / "graph.toml").write_text(
        "directed = true\nweight = 'a'\n[[nodes]]\nfile = 'n.csv'\ntype = 'item'\n"
    )
    options = TableOptions(config=tmp_path / "graph.toml", edges=["u:likes:item=day=1/e.csv"], weight="b")
    edges = EdgeTable(str(Path("day=1/e.csv")), "u", "item", "likes")
    assert resolve_tables(**options.to_keywords()).tables == Tables(
        (NodeTable(str(tmp_path / "n.csv"), "item"),), (edges,), True, weight="b"
    )


def test_an_empty_store_filled_by_ingest_equals_a_build(get_fixture, tmp_path):
    fixture, rows = get_fixture("shop"), generate_shop_rows()
    rows["rated"] += rows["rated"][:20]  # repeated rows sum
    rows["users"].append(("isolated", ""))
    expected_graph = fixture.load(write_shop_tables(tmp_path, rows))
    build_store(tmp_path / "built", fixture.model, expected_graph)
    run_cli_checked(f"build {fixture.model.directory} --out store", tmp_path)
    node_options = "--nodes item=items.csv --nodes user=users.csv"
    edge_options = "--edges user:rated:item=rated.csv --edges user:viewed:item=viewed.csv"
    edge_options += " --edges user:follows:user=follows.csv"
    with (
        run_cli_server("store", tmp_path) as (address, _),
        Client(address) as client,
        serve_and_connect(tmp_path / "built") as built_client,
    ):
        assert client.recommend([Node(type="user")], "item") == [[]]
        for table_options in (edge_options, f"{node_options} {edge_options}"):
            run_cli_checked(f"ingest {table_options} --address {address}", tmp_path)
        assert_same(export_by_id(client), export_by_id(built_client))
        write_csv(tmp_path / "prices.csv", "id,price", [("1", 99)])
        run_cli_checked(f"ingest --nodes item=prices.csv --address {address}", tmp_path)
        hits = client.recommend([Node(type="user")], "item", where={"price": 99}, columns=["title"])[0]
        assert [hit.columns["title"] for hit in hits] == [rows["items"][1][1]]


def test_writes_retraining_and_a_rollout_through_the_cli(directory, tmp_path):
    run_cli_checked(f"backup {directory / 'store'} --out store", tmp_path)
    (tmp_path / "models").mkdir()
    with run_cli_server("store --models models", tmp_path) as (address, _), Client(address) as client:

        def run_command(command):
            return run_cli_checked(f"{command} --address {address}", tmp_path)

        first_model_id = client.info().model
        assert (
            json.loads(run_command("upsert kazoo --type item -f department=toys -f price=2"))["created"] == 1
        )
        assert json.loads(run_command("add-edges ana kazoo ana item-1"))["edges_added"] == 2
        assert json.loads(run_command("remove-edges kazoo ana --types item:user"))["edges_removed"] == 1
        assert json.loads(run_command("delete item-2 --type item"))["deleted"] == 1
        assert "write 4" in run_command("flush")
        hit = json.loads(
            run_command(
                "recommend ana --for user --type item --where 'price<3' --where department=toys --show price"
            )
        )
        assert (hit["id"], hit["columns"]) == ("kazoo", {"price": 2})
        output = run_cli_checked("train --store store --out models/second", tmp_path)
        assert "user: 601 nodes" in output
        assert "trained gat for 1 epochs" in output
        assert first_model_id not in run_command("rollout second")
        assert first_model_id in run_command("rollback")
        assert "valid, as of write 4" in run_cli_checked("check store", tmp_path)


def test_inspect_writes_a_config_that_reads_the_tables_the_same_way(tmp_path):
    (tmp_path / "items.csv").write_bytes("Our shop\nsku;price;label\ncafé;3,5;a\ntea;2;b\n".encode("cp1252"))
    (tmp_path / "sold.txt").write_text("u1 café 2\nu1 café 1\nu2 gone 1\n")
    table_options = "--nodes item=items.csv --edges user:item=sold.txt --weight 3"
    assert "--charset items.csv=windows-1252" in run_cli(f"inspect {table_options}", tmp_path).stderr
    options = "--charset items.csv=windows-1252 --header sold.txt=no"
    output = run_cli_checked(f"inspect {table_options} {options} --write-config graph.toml", tmp_path)
    for expected_text in (
        "1 are only in edges, such as 'gone'",
        "'price': number",
        "1 rows repeat",
        "1 have no edges",
    ):
        assert expected_text in output
    assert run_cli_checked("inspect --config graph.toml", tmp_path) == output
