"""A store keeps every acknowledged write through crashes, full disks and damaged files."""

import os
import resource
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nodekin import Client, FailedPreconditionError, Node, NotFoundError, Ref, ResourceExhaustedError
from nodekin_graph.errors import StateError
from nodekin_server.store import checkpoint_job, checkpointer
from nodekin_server.store.generations import Generation
from nodekin_server.store.maintenance import back_up_store, build_store, check_store, load_snapshot
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli_server
from tests.support.fault_injection import get_state_after, send_write, verify_kill_recovery
from tests.support.fixtures import assert_same, export_by_id
from tests.support.polling import wait_until


def export_store(directory):
    """Starts a server on a store, and returns its embeddings by (type, id)."""
    with serve_and_connect(directory) as client:
        return export_by_id(client)


def test_sigkill_during_writes_checkpoints_and_rollouts_loses_no_write(get_fixture, tmp_path):
    _, write_count = verify_kill_recovery(
        [get_fixture("shop"), get_fixture("shop", "gat")], tmp_path, kill_count=6
    )
    assert write_count > 20


@pytest.mark.parametrize("is_after_switch", [False, True], ids=["before the switch", "after it"])
def test_a_crash_at_a_generation_switch_loses_no_write(
    get_fixture, store, tmp_path, monkeypatch, is_after_switch
):
    """A copy of the directory simulates SIGKILL at the generation switch, which random kills rarely hit."""
    make_current = Generation.make_current

    def copy_store_and_make_current(generation):
        if is_after_switch:
            make_current(generation)
        shutil.copytree(store, tmp_path / "crashed")
        make_current(generation)

    with serve_and_connect(store) as client:
        for write_index in range(1, 10):
            send_write(client, write_index)
        monkeypatch.setattr(Generation, "make_current", copy_store_and_make_current)
        client.checkpoint()
    assert_same(
        export_store(tmp_path / "crashed"),
        get_state_after(9).compute_embeddings(get_fixture("shop"), tmp_path),
    )
    assert len(list((tmp_path / "crashed").glob("checkpoint-*"))) == 1


def test_the_next_checkpoint_removes_deleted_data_from_disk(store):
    def is_on_disk():
        return any(b"very-private" in path.read_bytes() for path in store.rglob("*") if path.is_file())

    with (
        run_cli_server("store --checkpoint-every 0.5", store.parent) as (address, _),
        Client(address) as client,
    ):
        client.upsert([Node("very-private-id", type="item", features={"title": "very-private words"})])
        client.checkpoint()
        assert is_on_disk()
        client.delete([Ref("very-private-id", "item")])
        wait_until(lambda: client.info().checkpoint_position == 2)
    assert not is_on_disk()
    with serve_and_connect(store) as client, pytest.raises(NotFoundError):
        client.embed([Ref("very-private-id", "item")])


def test_a_long_log_starts_a_checkpoint(store, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_LOG_ENTRIES", 5)
    with serve_and_connect(store) as client:
        for write_index in range(1, 6):
            send_write(client, write_index)
        wait_until(lambda: client.info().checkpoint_position == 5)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits the size of another process's files")
def test_a_full_disk_fails_the_write_and_the_checkpoint_and_loses_nothing(get_fixture, store, tmp_path):
    with run_cli_server("store", tmp_path) as (address, process), Client(address) as client:
        send_write(client, 1)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        with pytest.raises(ResourceExhaustedError, match="disk is full"):
            client.upsert([Node("failed", type="item")])
        with pytest.raises(FailedPreconditionError, match="checkpoint failed: File too large"):
            client.checkpoint()
        assert len(client.recommend(np.ones((1, 8)), "item", 100)[0]) == 41
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        send_write(client, 2)
        process.kill()
    assert_same(export_store(store), get_state_after(2).compute_embeddings(get_fixture("shop"), tmp_path))


def test_each_truncated_file_is_reported_or_unused_and_derived_files_are_rebuilt(
    get_fixture, store, tmp_path
):
    with run_cli_server("store", tmp_path) as (address, process), Client(address) as client:
        for write_index in range(1, 30):
            send_write(client, write_index)
        process.kill()
    expected, unused_names = get_state_after(29).compute_embeddings(get_fixture("shop"), tmp_path), set()
    for path in [file.relative_to(store) for file in store.rglob("*") if file.is_file()]:
        store_copy = shutil.copytree(store, tmp_path / f"truncated-{path.name}")
        os.truncate(store_copy / path, (store_copy / path).stat().st_size // 2)
        try:
            assert_same(export_store(store_copy), expected)
            unused_names.add(path.name)
            continue
        except StateError as error:
            message = str(error)
        assert path.name.removesuffix("-wal") in message
        if path.suffix == ".npy" and path.parent.name != "model":
            assert path.name in check_store(store_copy).repaired
            assert_same(export_store(store_copy), expected)
        else:
            with pytest.raises(StateError, match=path.stem):
                check_store(store_copy)
    assert not [name for name in unused_names if name != "lock" and not name.startswith("log-")]
    assert "log-000001.sqlite-wal" not in unused_names


def test_a_locked_store_rejects_other_writers_and_a_written_store_rejects_a_build(get_fixture, store):
    fixture = get_fixture("shop")
    with serve_and_connect(store) as client:
        with pytest.raises(StateError, match="in use"), serve_and_connect(store):
            pass
        with pytest.raises(StateError, match="in use"):
            build_store(store, fixture.model, fixture.graph)
        send_write(client, 1)
        assert check_store(store) == (1, None)
    with pytest.raises(StateError, match="has taken writes"):
        build_store(store, fixture.model, fixture.graph)


def test_backups_and_snapshots_are_consistent_during_writes_and_checkpoints(get_fixture, store, tmp_path):
    stop_event, positions = threading.Event(), []

    def send_writes():
        for write_index in range(1, 100_000):
            if stop_event.wait(0.01) or not send_write(client, write_index):
                return

    with run_cli_server("store --checkpoint-every 0.1", tmp_path) as (address, _), Client(address) as client:
        with ThreadPoolExecutor(1) as pool:
            write_future = pool.submit(send_writes)
            try:
                while Generation.read_current(store).number < 3 and len(positions) < 500:
                    positions.append(back_up_store(store, tmp_path / f"backup-{len(positions)}"))
                    state = load_snapshot(store)
                    assert state.graph.node_counts.sum() == len(get_state_after(state.position).nodes)
                    time.sleep(0.1)
            finally:
                stop_event.set()
        write_future.result()
    assert len(set(positions)) > 2
    for index in (0, len(positions) // 2, len(positions) - 1):
        assert_same(
            export_store(tmp_path / f"backup-{index}"),
            get_state_after(positions[index]).compute_embeddings(get_fixture("shop"), tmp_path),
        )


def test_a_starved_checkpoint_restarts_at_a_higher_priority(store, monkeypatch):
    monkeypatch.setattr(checkpoint_job, "STARVATION_GRACE_SECONDS", -100)
    with serve_and_connect(store) as client:
        send_write(client, 1)
        assert client.checkpoint().checkpoint_position == 1
