"""`1.0` in a CSV file is the node `1`, except for a model or a store that holds `1.0`."""

import numpy as np
import pandas
import pytest

from nodekin import Client, Ref
from nodekin_api.table_arguments import resolve_tables
from nodekin_graph.features.node_vectors import KNOWN_FILES
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import ModelFixture, assert_same, export_by_id

SUFFIXES = {"floats": ".0", "integers": ""}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `orders.csv`, whose ids are like `1.0`, and one model for each user id format."""
    directory, rng = tmp_path_factory.mktemp("float-ids"), np.random.default_rng(0)
    items = [f"i{index}" for index in rng.integers(0, 150, 1500)]
    orders = pandas.DataFrame({"user": np.arange(1500) % 150 + 0.0, "item": items})
    orders.to_csv(directory / "orders.csv", index=False)
    orders.astype(str).to_parquet(directory / "orders.parquet")  # its string ids are not normalized
    for name, suffix in (("floats", "parquet"), ("integers", "csv")):
        ModelFixture.create(
            directory / name, resolve_tables(edges={("user", "item"): directory / f"orders.{suffix}"}).tables
        )
        (directory / name / "model").rename(directory / f"{name}-model")
    return directory


def build_orders_store(directory, name, store_directory):
    table_set = resolve_tables(edges={("user", "item"): directory / "orders.csv"})
    build_store(
        store_directory, *table_set.load_model_and_graph(directory / f"{name}-model", new_graph=False)
    )
    return store_directory


def get_user_ids(client):
    return {node_id for type_name, node_id in export_by_id(client) if type_name == "user"}


@pytest.mark.parametrize("name", SUFFIXES)
def test_build_and_ingest_keep_the_id_format_of_the_model(directory, tmp_path, name):
    (tmp_path / "new.csv").write_text("user,item\n900.0,i1\n")
    (tmp_path / "mixed.csv").write_text("user,item\n5.0,i1\n900.0,i2\n901.0,i2\n")
    with run_server(build_orders_store(directory, name, tmp_path / "store"), Settings()) as server:
        for file_name in ("new.csv", "mixed.csv"):
            run_cli_checked(f"ingest --edges user:item={file_name} --address {server.address}", tmp_path)
        with Client(server.address) as client:
            assert get_user_ids(client) == {f"{index}{SUFFIXES[name]}" for index in [*range(150), 900, 901]}


@pytest.mark.parametrize(("old_id_format", "new_id_format"), [("floats", "integers"), ("integers", "floats")])
def test_rollout_matches_ids_in_the_other_format(
    directory, tmp_path, monkeypatch, old_id_format, new_id_format
):
    run_checkpoints_in_process(monkeypatch)
    results = {}
    for name in (old_id_format, new_id_format):
        with serve_and_connect(
            build_orders_store(directory, name, tmp_path / name), models=directory
        ) as client:
            client.delete([Ref(f"7{SUFFIXES[name]}", "user")])
            model_id = client.rollout(f"{new_id_format}-model").model
            results[name] = (
                model_id,
                {(key[0], key[1].removesuffix(".0")): row for key, row in export_by_id(client).items()},
            )
    assert results[old_id_format][0] == results[new_id_format][0]
    assert_same(results[old_id_format][1], results[new_id_format][1])
    hashes, vectors = (
        np.load(next((tmp_path / old_id_format).glob(f"*/model/{file_name}"))) for file_name in KNOWN_FILES
    )
    assert vectors.any(axis=1).sum() == len(hashes) - 1  # only the deleted user's vector is erased
