"""A server with several worker processes."""

import os
import shutil
import urllib.request
from contextlib import ExitStack, closing

import pytest

from nodekin import InvalidArgumentError, Node, PermissionDeniedError, Ref
from nodekin_graph.errors import UnavailableError
from nodekin_server.rpc import forwarding
from nodekin_server.store.maintenance import load_snapshot
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli, run_cli_server, run_python
from tests.support.fault_injection import get_state_after, send_write
from tests.support.fixtures import assert_close, assert_same
from tests.support.polling import wait_until
from tests.support.reference_store import embed_stored_nodes
from tests.support.services import connect_to_worker, find_free_port, get_workers

ADMIN_KEY = "an-admin-key-for-tests"
READ_KEY = "a-read-key-for-tests"


def test_workers_behave_as_one_server_and_are_restarted(get_fixture, store, tmp_path):
    shutil.copytree(get_fixture("shop", "gat").model.directory, tmp_path / "models" / "next")
    environment = os.environ | {"NODEKIN_KEYS": f"admin:{ADMIN_KEY},read:{READ_KEY}"}
    metrics_port = find_free_port()
    arguments = f"store --workers 2 --models models --metrics-port {metrics_port}"
    with run_cli_server(arguments, tmp_path, env=environment) as (address, process), ExitStack() as stack:
        clients = [
            connect_to_worker(worker, address, stack, api_key=ADMIN_KEY) for worker in get_workers(process)
        ]
        for worker in get_workers(process):
            assert ADMIN_KEY not in f"{worker.cmdline()} {worker.environ()}"

        def assert_embeddings_match(fixture, write_count):
            expected = get_state_after(write_count).compute_embeddings(fixture, tmp_path)
            for client in clients:
                assert_same(embed_stored_nodes(client, list(expected)), expected)

        for write_index in range(1, 21):
            send_write(clients[write_index % 2], write_index)
            assert [client.info().position for client in clients] == [write_index] * 2
        clients[0].flush()
        assert_embeddings_match(get_fixture("shop"), 20)
        clients[1].rollout("next")
        assert_embeddings_match(get_fixture("shop", "gat"), 20)
        with pytest.raises(InvalidArgumentError, match="unknown type"):
            clients[1].upsert([Node("a", type="none")])
        with pytest.raises(PermissionDeniedError):
            connect_to_worker(get_workers(process)[1], address, stack, api_key=READ_KEY).delete(["1"], "user")
        with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as reply:
            assert 'nodekin_calls_total{code="OK",method="Upsert"} 15.0' in reply.read().decode()
        second_server_result = run_cli(f"serve store --workers 2 --port {address.split(':')[1]}", tmp_path)
        assert "cannot listen" in second_server_result.stderr

        writer, follower = get_workers(process)
        writer.kill()
        assert clients[1].info().position == 20
        wait_until(lambda: not writer.is_running())
        send_write(clients[1], 21)  # waits for the restarted writer
        follower.kill()
        wait_until(lambda: not follower.is_running() and len(get_workers(process)) == 2)
        clients = [
            connect_to_worker(worker, address, stack, api_key=ADMIN_KEY) for worker in get_workers(process)
        ]
        send_write(clients[1], 22)
        clients[1].flush()
        assert_embeddings_match(get_fixture("shop", "gat"), 22)
        workers = get_workers(process)
    assert process.returncode == 0
    assert not any(worker.is_running() for worker in workers)
    assert load_snapshot(store).position == 22


def test_replica_workers_wait_for_a_position_and_exit_with_their_parent(store, postgres, tmp_path):
    url = postgres.create_database()
    other_store = shutil.copytree(store, tmp_path / "other")
    with (
        run_cli_server(f"store --workers 2 --log {url}", tmp_path) as (address, process),
        serve_and_connect(other_store, log_url=url) as other_replica,
        ExitStack() as stack,
    ):
        workers = get_workers(process)
        client = connect_to_worker(workers[1], address, stack)
        for index in range(20):
            embeddings = other_replica.upsert([Node(f"new-{index}", type="item", features={"price": index})])
            client.read_after(embeddings.position)
            assert_close(client.embed([Ref(f"new-{index}", "item")]), embeddings)
        process.kill()
        wait_until(lambda: all(not worker.is_running() or worker.status() == "zombie" for worker in workers))


INITIALIZER_MODULE = """
import os, sys
from pathlib import Path

def initialize_worker():
    print("a library's banner, listening on nothing", flush=True)
    if Path("started").exists() and os.environ["FOLLOWER_STATUS"]:
        sys.exit(int(os.environ["FOLLOWER_STATUS"]))
    Path("started").touch()
"""
# Like a script that wraps `main()`, it has no `if __name__ == "__main__"`.
SUPERVISOR_SCRIPT = """
import os, signal, sys
from pathlib import Path
from initializer import initialize_worker
from nodekin import Client
from nodekin_graph.errors import StateError
from nodekin_server.rpc.settings import Settings
from nodekin_server.supervisor import run_workers

def stop_supervisor(readiness):
    with Client(readiness.address) as client:
        print("dim", client.info().dim)
    os.kill(os.getpid(), signal.SIGTERM)

os.environ["FOLLOWER_STATUS"] = sys.argv[2]
try:
    run_workers(Path(sys.argv[1]), Settings, ("127.0.0.1", 0), 2, stop_supervisor, initialize_worker)
except StateError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("directory", "follower_status", "expected_output"),
    [
        ("store", "", "dim 8"),
        ("store", "7", "worker 1 exited with status 7 before it was ready"),
        ("absent", "", "absent is neither a store nor a model: no such directory"),
    ],
)
def test_unguarded_script_gets_the_workers_readiness_or_error_and_none_of_their_output(
    store, tmp_path, directory, follower_status, expected_output
):
    (tmp_path / "initializer.py").write_text(INITIALIZER_MODULE)
    (tmp_path / "script.py").write_text(SUPERVISOR_SCRIPT)
    result = run_python(["script.py", directory, follower_status], tmp_path)
    assert (result.returncode, result.stdout) == (0, f"{expected_output}\n"), result.stderr


def test_startup_error_of_the_workers_is_printed_once(tmp_path):
    result = run_cli("serve absent --workers 3 --port 0", tmp_path)
    assert (result.returncode, result.stderr.count("no such directory")) == (1, 1)


def test_forwarded_call_times_out_if_no_writer_is_listening(tmp_path, monkeypatch):
    monkeypatch.setattr(forwarding, "WRITER_TIMEOUT_SECONDS", 0.1)
    with (
        closing(forwarding.Writer(f"unix:{tmp_path}/none")) as writer,
        pytest.raises(UnavailableError, match="writer process is unavailable"),
    ):
        writer.wait_for_position(1)
