"""Stores on a real tmpfs that is full or read-only. A SIGBUS would kill pytest, so servers are processes."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodekin import Client, FailedPreconditionError, Node, ResourceExhaustedError
from nodekin_graph.errors import StateError
from nodekin_server.rpc.auth import AuthConfig
from nodekin_server.store import checkpointer
from nodekin_server.store.checkpoint_job import write_next_checkpoint
from nodekin_server.store.maintenance import back_up_store, build_store, check_store
from tests.conftest import serve_and_connect
from tests.support.checkpoints import replace_checkpoint_job
from tests.support.cli_runner import run_cli_server
from tests.support.disks import fill_file_system
from tests.support.fault_injection import get_state_after, send_write
from tests.support.fixtures import assert_same, export_by_id
from tests.support.polling import wait_until

READ_ONLY = AuthConfig(read_only=True)


@pytest.fixture
def tmpfs(tmp_path):
    (mount_point := tmp_path / "tmpfs").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", mount_point]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def run_script(script, directory, **environment):
    """Runs `script` in a new process, with the names `directory` and `fill_file_system` defined."""
    prelude = "import pathlib, sys; from tests.support.disks import fill_file_system\n"
    prelude += "directory = pathlib.Path(sys.argv[1])\n"
    command = [sys.executable, "-c", prelude + script, directory]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | environment, check=True)


def copy_store_with_writes(store, destination, shutdown):
    """Copies a store with five writes. After a crash, they are in the log's -wal file."""
    with serve_and_connect(store) as client:
        for write_index in range(1, 6):
            send_write(client, write_index)
        if shutdown != "clean":
            excluded_names = ["*-shm"] if shutdown == "crash, without -shm" else []
            shutil.copytree(store, destination, ignore=shutil.ignore_patterns(*excluded_names))
    if shutdown == "clean":
        shutil.copytree(store, destination)
    return destination


def test_the_unused_capacity_of_an_array_needs_no_disk_space(tmpfs):
    script = """
import numpy as np
from nodekin_server.checkpoint.npy import map_array, write_chunks

path, rows = directory / "rows.npy", np.arange(700 * 8, dtype=np.float32).reshape(700, 8)
write_chunks(path, np.float32, (9001, 8), [rows])
fill_file_system(directory)
array = map_array(path)
assert (array[:700] == rows).all() and not array[700:].any()
array += 1
assert (array[:700] == rows + 1).all() and (array[700:] == 1).all()
assert not np.load(path)[700:].any()
"""
    run_script(script, tmpfs)


def test_a_server_starts_on_a_full_tmpfs_and_accepts_writes_once_there_is_space(
    get_fixture, tmpfs, in_process_checkpoints
):
    """Replaying the second write fills spare rows, which are holes in the checkpoint's files."""
    build_store(tmpfs / "store", get_fixture("shop").model, get_fixture("shop").graph)
    nodes = [Node(f"new-{index}", type="item") for index in range(4000)]
    with serve_and_connect(tmpfs / "store") as client:
        client.upsert(nodes[:3500])
        client.checkpoint()
        client.upsert(nodes[3500:3900])
    fill_file_system(tmpfs)
    with run_cli_server("store", tmpfs) as (address, _), Client(address, retries=0) as client:
        assert client.info().types["item"].count == 40 + 3900
        with pytest.raises(ResourceExhaustedError, match="disk is full"):
            client.upsert(nodes[3900:])
        (tmpfs / "filler").unlink()
        assert client.upsert(nodes[3900:]).position == 3


def test_the_shared_files_of_workers_reserve_their_space(tmpfs):
    script = """
import errno, grpc
from nodekin_protos.wire import SERVICE
from nodekin_server.rpc.metrics import Metrics
from nodekin_server.store.shared_status import SharedStatus

status, metrics = SharedStatus(directory / "status"), Metrics()
fill_file_system(directory)
status.checkpoint_warning = "a warning"
for method in SERVICE.methods:
    for code in grpc.StatusCode:
        metrics.record_call(method.name, code.name, 0, 0.1, [(method.name, 0.1)])
assert metrics.registry.get_sample_value("nodekin_calls_total", {"method": "Info", "code": "OK"}) == 1
try:
    SharedStatus(directory / "second-status")
except OSError as error:
    sys.exit(error.errno != errno.ENOSPC)
sys.exit("no error")
"""
    run_script(script, tmpfs, PROMETHEUS_MULTIPROC_DIR=str(tmpfs))


@pytest.mark.parametrize("shutdown", ["clean", "crash", "crash, without -shm"])
@pytest.mark.parametrize("condition", ["full", "read-only"])
def test_a_read_only_server_writes_no_file(get_fixture, store, tmpfs, tmp_path, condition, shutdown):
    copied_store = copy_store_with_writes(store, tmpfs / "store", shutdown)
    if condition == "full":
        fill_file_system(tmpfs)
    else:
        (copied_store / "lock").unlink()
        subprocess.run(["mount", "-o", "remount,ro", tmpfs], check=True)
        with pytest.raises(StateError, match="--read-only"), serve_and_connect(copied_store):
            pass
    with serve_and_connect(copied_store, auth=READ_ONLY) as client:
        assert_same(
            export_by_id(client), get_state_after(5).compute_embeddings(get_fixture("shop"), tmp_path)
        )
    assert back_up_store(copied_store, tmp_path / "backup") == check_store(copied_store).position == 5


def test_read_only_servers_share_a_store_and_exclude_a_writer(store):
    with serve_and_connect(store, auth=READ_ONLY), serve_and_connect(store, auth=READ_ONLY) as client:
        assert client.info().position == 0
        with pytest.raises(StateError, match="in use"), serve_and_connect(store):
            pass
    with (
        serve_and_connect(store),
        pytest.raises(StateError, match="in use"),
        serve_and_connect(store, auth=READ_ONLY),
    ):
        pass


def test_a_failed_manual_checkpoint_sets_the_warning_and_is_retried(store, monkeypatch):
    def write_unless_disk_is_full(*arguments):
        if is_disk_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_next_checkpoint(*arguments)

    is_disk_full = True
    monkeypatch.setattr(checkpointer, "RETRY_SECONDS", 0.1)
    replace_checkpoint_job(monkeypatch, write_unless_disk_is_full)
    with serve_and_connect(store) as client:
        send_write(client, 1)
        with pytest.raises(FailedPreconditionError, match="No space left"):
            client.checkpoint()
        assert client.info().warning == "the checkpoint failed: No space left on device"
        is_disk_full = False
        wait_until(lambda: not client.info().warning)
        assert client.info().checkpoint_position == 1
