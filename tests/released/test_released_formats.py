"""Models and stores of every released format give the results that their release served."""

import json

import pytest

from nodekin import Ref
from nodekin_api import LocalClient
from nodekin_graph.model.directory import Model
from nodekin_server.store.maintenance import check_store
from tests.conftest import serve_and_connect
from tests.released.write_fixtures import TABLES, read_results, send_writes
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import assert_same

RELEASED_STORES = [("93cbed5", "sage"), ("1d15d0c", "sage"), ("1d15d0c", "gps"), ("1d15d0c", "tgn")]


def assert_results_equal(client, results_path):
    actual, expected = read_results(client), json.loads(results_path.read_text())
    assert_same(actual.pop("embeddings"), expected.pop("embeddings"))
    assert actual == expected


@pytest.mark.parametrize(("commit", "name"), RELEASED_STORES)
def test_a_released_store_serves_the_same_results_before_and_after_a_checkpoint(unpack_release, commit, name):
    directory = unpack_release(commit)
    store_directory, results_path = directory / f"{name}-store", directory / f"{name}-results.json"
    assert check_store(store_directory).repaired is None
    with serve_and_connect(store_directory) as client:
        assert_results_equal(client, results_path)
        client.checkpoint()
    with serve_and_connect(store_directory) as client:
        assert_results_equal(client, results_path)


@pytest.mark.parametrize(("commit", "name"), RELEASED_STORES)
def test_a_released_model_keeps_its_id_and_builds_an_equal_store(unpack_release, commit, name):
    directory = unpack_release(commit)
    expected = json.loads((directory / f"{name}-results.json").read_text())
    assert Model.open(directory / f"{name}-model").id == expected["model"]
    run_cli_checked(f"build {name}-model {TABLES} --out rebuilt", directory)
    with serve_and_connect(directory / "rebuilt") as client:
        for round_index in range(2):
            send_writes(client, round_index, is_temporal=name == "tgn")
        assert_same(read_results(client)["embeddings"], expected["embeddings"])


def test_a_released_store_with_a_time_column_keeps_its_edges_without_timestamps(unpack_release, monkeypatch):
    run_checkpoints_in_process(monkeypatch)
    directory = unpack_release("1d15d0c")
    # With `--time`, that release wrote the same files, apart from the column's name in the schema.
    (metadata_path,) = directory.glob("sage-store/checkpoint-*/checkpoint.json")
    metadata = json.loads(metadata_path.read_text())
    metadata["schema"]["relations"][0]["time_column"] = "time"
    metadata.pop("checksum", None)
    metadata_path.write_text(json.dumps(metadata))
    with LocalClient(directory / "sage-store", retention=20) as client:
        assert_results_equal(client, directory / "sage-results.json")
        edge_count = client.info().relations[0].count
        client.add_edges([(f"u{time}-later", "i1") for time in range(40)], ("user", "item"), times=range(40))
        (relation,) = client.checkpoint().relations
        assert (relation.count, relation.event_count) == (edge_count + 21, 21)


def test_released_replicas_follow_their_released_log(unpack_release, postgres):
    directory, url = unpack_release("1d15d0c"), postgres.create_database()
    postgres.query(url, (directory / "replica-log.sql").read_text())
    with (
        serve_and_connect(directory / "replica-store", log_url=url) as current_client,
        serve_and_connect(directory / "lagging-store", log_url=url) as lagging_client,
    ):
        for client in (current_client, lagging_client):
            assert_results_equal(client, directory / "replica-results.json")
        lagging_client.read_after(current_client.add_edges([("u-later", "i1")], ("user", "item")).position)
        assert lagging_client.embed([Ref("u-later", "user")]).shape == (1, 8)
