"""A store that is built from a dump equals the dumped store, and reacts to later writes in the same way."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from nodekin import InvalidArgumentError, Node
from nodekin_api import InputError, LocalClient, UserError, build_store, dump_store, inspect_tables
from nodekin_graph.model.directory import Model
from nodekin_server.codec.changes import create_retention_cut
from nodekin_server.rpc import dump_stream
from nodekin_server.store import maintenance
from nodekin_server.store.generations import Generation, read_current_contents
from tests.server.test_erasure import find_files_containing, read_vectors, uses_learned_vector
from tests.support.fixtures import assert_same, export_by_id
from tests.support.timed_shop import build_timed_shop, get_all_records
from tests.temporal.conftest import START, get_temporal_fixture  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process_checkpoints")


def restore_store(source, model_directory, directory):
    dump_store(source, output_directory=directory / "dump")
    build_store(
        model_directory, config=directory / "dump/graph.toml", output_directory=directory / "restored"
    )
    return directory / "restored"


def assert_equal_stores(client, other_client):
    assert get_all_records(client) == get_all_records(other_client)
    assert_same(export_by_id(client), export_by_id(other_client))
    info, other_info = client.info(), other_client.info()
    for field in ("schema", "relations", "time", "model"):
        assert getattr(info, field) == getattr(other_info, field)


def test_a_dump_restores_values_edges_events_and_tombstones(get_fixture, tmp_path):
    fixture = get_fixture("shop")
    store, _ = build_timed_shop(fixture, tmp_path)
    increment = {"relation": "rated", "times": 9, "increment": True, "idempotency_key": "key"}
    with LocalClient(store) as client:
        client.add_column("item", "image", "vector", width=2)
        features = {
            "image": [1, 2],
            "price": 2**60 + 1,
            "added": "2024-01-01T00:00:00.000000001",
            "brand": "NA",
        }
        client.upsert(
            [Node(node_id, type="item", features=features) for node_id in ("1.0", "1.5e+10", "007")]
        )
        client.add_edges([("1", "1.0"), ("1", "1.0")], relation="rated", times=[3, 4], weights=[-2, -2])
        client.add_edges([("1", "007")], **increment)
        client.add_edges([("9", "2"), ("2", "9"), ("2", "2")], relation="follows", times=[5, 6, 7])
        client.delete(["5", "6"], "item")
        client.upsert([Node("5", type="item")])
        client._transport._servicer.store.write(*create_retention_cut(2), None)
        with LocalClient(restore_store(store, fixture.model.directory, tmp_path)) as restored_client:
            assert_equal_stores(client, restored_client)
            for each_client in (client, restored_client):
                late_pairs = [("1", "6"), ("1", "8"), ("1", "9")]
                assert each_client.add_edges(late_pairs, relation="rated", times=[8, 1, 8]).skipped == 2
                each_client.add_edges([("1", "007")], **increment)
                each_client.upsert([Node("6", type="item")])
                each_client.checkpoint()
            assert_equal_stores(client, restored_client)


def test_restored_edges_without_a_timestamp_remain_after_event_removal(get_fixture, tmp_path):
    fixture = get_fixture("shop")
    store, reference = build_timed_shop(fixture, tmp_path)
    with LocalClient(store) as client:
        client.delete([node_id for type_name, node_id in reference.nodes if type_name == "user"], "user")
        client.add_edges([("u", "a"), ("u", "b")], relation="rated")  # Without events, there is no clock.
        client.add_edges([("u", "a"), ("u", "c")], relation="rated", times=20)
    with LocalClient(restore_store(store, fixture.model.directory, tmp_path)) as client:
        client.remove_edges([("u", "a"), ("u", "c")], relation="rated", times=20)
        (record,) = client.get(["u"], "user")
    assert sorted((neighbor.id, neighbor.time) for neighbor in record.neighbors) == [("a", None), ("b", None)]


@pytest.mark.each_client
def test_a_client_downloads_the_dump_of_a_directed_store(get_fixture, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(dump_stream, "CHUNK_BYTES", 500)
    client = serve(fixture := get_fixture("directed"))
    client.add_edges([("n5", "n0"), ("new", "n1")])
    with LocalClient(restore_store(client, fixture.model.directory, tmp_path)) as restored_client:
        assert_equal_stores(client, restored_client)
    assert (tmp_path / "dump").stat().st_mode & 0o077 == 0
    with pytest.raises(InvalidArgumentError, match="not an empty directory"):
        client.dump(tmp_path / "dump")


def test_a_dump_restores_a_temporal_store_with_its_event_features(get_temporal_fixture, tmp_path):  # noqa: F811
    fixture = get_temporal_fixture("tgn")
    maintenance.build_store(tmp_path / "store", fixture.model, fixture.graph)
    with LocalClient(tmp_path / "store") as client:
        client.add_edges([("p1", "new")], times=START + 29, features=[[3.5]])
        with LocalClient(restore_store(client, fixture.model.directory, tmp_path)) as restored_client:
            assert_equal_stores(client, restored_client)


def test_a_dump_restores_an_empty_store(get_fixture, tmp_path):
    model_directory = get_fixture("shop").model.directory
    build_store(model_directory, output_directory=tmp_path / "store")
    with LocalClient(restore_store(tmp_path / "store", model_directory, tmp_path)) as client:
        assert [type_info.count for type_info in client.info().types.values()] == [0, 0]


@pytest.mark.parametrize("name", ["sage", "gps"])
def test_the_learned_vector_of_a_deleted_node_stays_erased(unpack_release, name):
    directory = unpack_release("1d15d0c")
    model_directory = directory / f"{name}-model"
    with LocalClient(directory / f"{name}-store") as client:
        client.delete(["u4"], "user")
        client.upsert([Node("u4", type="user")])
        with LocalClient(store := restore_store(client, model_directory, directory)) as restored_client:
            assert not uses_learned_vector(restored_client, "u4")
            assert_equal_stores(client, restored_client)
    for vector in read_vectors(model_directory, "u4"):
        assert any(vector)
        assert find_files_containing(store, vector) == []


def test_a_deletion_in_a_restored_store_erases_a_vector_that_was_learned_again(unpack_release):
    directory = unpack_release("1d15d0c")
    with LocalClient(store := directory / "sage-store") as client:
        client.delete(["u4"], "user")
        client.upsert([Node("u4", type="user")])
    tombstones = read_current_contents(Generation.read_current(store))[1].tombstones
    model = Model.open(directory / "sage-model")
    vars(model)["_node_assets"] = model._node_assets._replace(superseded=np.sort(tombstones.keys))
    model.copy_to(directory / "retrained")
    with LocalClient(restore_store(store, directory / "retrained", directory)) as client:
        assert uses_learned_vector(client, "u4")
        client.delete(["u4"], "user")
        client.checkpoint()
        assert not uses_learned_vector(client, "u4")


def test_a_dump_during_writes_and_checkpoints_has_exactly_the_writes_up_to_its_position(store, tmp_path):
    stop_event = threading.Event()

    def write_nodes():
        while not stop_event.is_set():
            if client.upsert([Node(f"new-{client.info().position + 1}", type="item")]).position % 20 == 0:
                client.checkpoint()

    with LocalClient(store) as client, ThreadPoolExecutor() as pool:
        future = pool.submit(write_nodes)
        try:
            positions = [dump_store(store, output_directory=tmp_path / str(index)) for index in range(8)]
        finally:
            stop_event.set()
        future.result()
    assert positions[-1] > 0
    for index, position in enumerate(positions):
        ids = pq.read_table(tmp_path / str(index) / "nodes-0-item.parquet")["id"].to_pylist()
        assert ids[40:] == [f"new-{write_index}" for write_index in range(1, position + 1)]


def test_a_failed_dump_leaves_no_files(store, tmp_path, monkeypatch):
    def iterate_failing_files(*_):
        yield "graph.toml", memoryview(b"partial")
        raise OSError("disk full")

    with pytest.raises(UserError, match="inside the store"):
        dump_store(store, output_directory=store / "dump")
    monkeypatch.setattr(dump_stream, "iterate_dump_files", iterate_failing_files)
    with pytest.raises(OSError, match="disk full"):
        dump_store(store, output_directory=tmp_path / "dump")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_an_incompatible_dump_is_rejected(get_fixture, store, tmp_path):
    dump_store(store, output_directory=(directory := tmp_path / "dump"))
    inspect_tables(config=directory / "graph.toml")

    def assert_rejected(message, graph_name="shop", **options):
        model_directory = get_fixture(graph_name).model.directory
        with pytest.raises(InputError, match=message):
            build_store(
                model_directory, config=directory / "graph.toml", output_directory=tmp_path / "new", **options
            )

    assert_rejected("the model has the types", "directed")
    assert_rejected("'min_weight' differ", min_weight=2)
    pq.write_table(pq.read_table(path := directory / "nodes-0-item.parquet").slice(1), path)
    assert_rejected("'0' is not in the node table")
    shutil.copy(directory / "tombstones.parquet", path)
    assert_rejected("nodes-0-item.parquet is not a valid file")
    manifest = msgspec.json.decode((directory / "dump.json").read_bytes())
    (directory / "dump.json").write_text(json.dumps(manifest | {"format": 2}))
    assert_rejected("upgrade nodekin")
