"""A replica that cannot follow its log is not ready, and clients fail over to the others."""

import shutil
import sqlite3
from contextlib import ExitStack, closing, contextmanager

import pytest

from nodekin import Client, InvalidArgumentError, Node, NotFoundError, Ref, UnavailableError
from nodekin_graph import errors
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store.maintenance import back_up_store, load_snapshot
from nodekin_server.store.replica import trim_shared_log
from nodekin_server.wal import postgres as postgres_log
from nodekin_server.wal import sqlite
from nodekin_server.wal.postgres import PostgresLog
from tests.conftest import serve_and_connect
from tests.server.test_observability import fetch_page, get_health
from tests.server.test_replicas import RESTORE_TO_START
from tests.server.test_write_order import assert_delayed_request_is_dropped
from tests.support.cli_runner import run_cli_server
from tests.support.fault_injection import send_write
from tests.support.polling import wait_until
from tests.support.services import connect_to_worker, find_free_port, get_workers
from tests.support.tcp_proxy import StallingProxy

USER = Ref("1", "user")


@contextmanager
def run_replica(store, log_url):
    settings = Settings(log_url=log_url, metrics_port=0)
    with run_server(store, settings) as server, Client(server.address, retries=0) as client:
        yield server, client


def wait_for_readiness(server, is_ready):
    """Waits until /readyz matches `is_ready`, and returns the liveness and the readiness."""
    wait_until(lambda: (fetch_page(server.metrics_address, "/readyz")[0] == 200) == is_ready, 20)
    return get_health(server.address, server.metrics_address)


def test_a_replica_behind_the_trimmed_log_serves_no_deleted_node(store, log_url, postgres, tmp_path):
    other_store = shutil.copytree(store, tmp_path / "other")
    with (
        closing(StallingProxy(postgres.port)) as proxy,
        run_replica(store, log_url.replace(str(postgres.port), str(proxy.port))) as (server, stale_client),
        serve_and_connect(other_store, log_url=log_url) as other_client,
    ):
        proxy.stall_at(b"\0")
        assert proxy.stalled.wait(10)
        other_client.delete([USER])
        back_up_store(other_store, tmp_path / "backup")
        trim_shared_log(tmp_path / "backup", log_url)
        proxy.release()
        assert wait_for_readiness(server, False) == [True, False]
        with pytest.raises(UnavailableError, match=r"trimmed past write 0.*newer backup"):
            stale_client.embed([USER])
        assert "nodekin_log_failing 1.0" in fetch_page(server.metrics_address, "/metrics")[1]
        with Client([server.address, other_client.address]) as client:
            for index in range(4):
                with pytest.raises(NotFoundError):
                    client.embed([USER])
                assert client.upsert([Node(f"n{index}", type="item")]).position == 2 + index


def test_every_worker_of_a_diverged_replica_rejects_reads_until_the_log_is_restored(store, log_url, postgres):
    metrics_address = f"127.0.0.1:{find_free_port()}"
    arguments = f"store --workers 2 --log {log_url} --metrics-port {metrics_address.partition(':')[2]}"
    with run_cli_server(arguments, store.parent) as (address, process), ExitStack() as stack:
        clients = [connect_to_worker(worker, address, stack, retries=0) for worker in get_workers(process)]

        def wait_for_workers(status):
            for client in clients:
                with (
                    client._transport.pool.acquire_channel() as channel
                ):  # This connection reaches one worker.
                    check_health = channel.grpc_channel.unary_unary("/grpc.health.v1.Health/Check")
                    wait_until(lambda check_health=check_health: check_health(b"") == bytes([8, status]), 20)

        send_write(clients[1], 1)
        postgres.query(
            log_url,
            "CREATE TABLE saved_log AS TABLE nodekin_log; CREATE TABLE saved_head AS TABLE nodekin_log_head;"
            + RESTORE_TO_START,
        )
        wait_for_workers(status=2)  # NOT_SERVING
        assert [fetch_page(metrics_address, path)[0] for path in ("/livez", "/readyz")] == [200, 503]
        for client in clients:
            with pytest.raises(UnavailableError, match="lost writes"):
                client.embed([USER])
            with pytest.raises(UnavailableError, match="lost writes"):
                next(iter(client.export()))
        postgres.query(
            log_url,
            "INSERT INTO nodekin_log SELECT * FROM saved_log WHERE position > 0;"
            "UPDATE nodekin_log_head SET (position, digest) = (SELECT position, digest FROM saved_head)",
        )
        wait_for_workers(status=1)  # SERVING
        assert fetch_page(metrics_address, "/readyz")[0] == 200
        assert [len(client.embed([USER])) for client in clients] == [1, 1]
        for _ in range(4):  # Each connection reaches either the writer or the worker that forwards to it.
            assert_delayed_request_is_dropped(address)


@pytest.mark.parametrize(("action", "payload"), [("upsert", b"\xff"), ("unknown_action", b"")])
def test_an_entry_that_cannot_be_applied_makes_the_replica_report_a_failure(store, log_url, action, payload):
    with run_replica(store, log_url) as (server, client), closing(PostgresLog(log_url)) as shared_log:
        shared_log.append(action, payload)
        assert wait_for_readiness(server, False) == [False, False]
        with pytest.raises(UnavailableError, match="could not be applied"):
            client.embed([USER])


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("sqlite.SqliteLog.extend", sqlite3.DataError("string or blob too big")),
        ("sqlite.SqliteLog.extend", errors.ExhaustedError("the disk is full")),
        ("postgres.PostgresLog.read", MemoryError()),
        ("postgres.PostgresLog.read", errors.UnavailableError("statement timeout")),
    ],
)
def test_a_replica_is_not_ready_while_it_cannot_copy_an_entry(store, log_url, target, error):
    def raise_error(*_):
        raise error

    with run_replica(store, log_url) as (server, client), closing(PostgresLog(log_url)) as shared_log:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(f"nodekin_server.wal.{target}", raise_error)
            shared_log.append("delete", b"\n\x011\x12\x04user")
            assert wait_for_readiness(server, False) == [True, False]
            with pytest.raises(UnavailableError):
                client.embed([USER])
        assert wait_for_readiness(server, True) == [True, True]
        with pytest.raises(NotFoundError):
            client.embed([USER])


def test_a_write_above_sqlites_value_limit_reaches_every_replica(store, log_url, monkeypatch, tmp_path):
    """The limits are scaled down from 10**9 bytes in SQLite and 1 GiB in PostgreSQL."""
    connect = sqlite3.connect

    def connect_with_limit(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    monkeypatch.setattr(sqlite, "MAX_ROW_BYTES", 9000)
    monkeypatch.setattr(postgres_log, "MAX_PAYLOAD_BYTES", 11_000)
    other_store, title = shutil.copytree(store, tmp_path / "other"), "0123456789" * 1050
    with (
        serve_and_connect(store, log_url=log_url) as client,
        serve_and_connect(other_store, log_url=log_url) as other_client,
    ):
        client.upsert([Node("large", type="item", features={"title": title})])
        with pytest.raises(InvalidArgumentError, match="11000 bytes"):
            client.upsert([Node("too-large", type="item", features={"title": title * 2})])
        assert other_client.delete([USER]).position == 2
    with serve_and_connect(other_store, log_url=log_url) as client:
        hits = client.recommend([Node(type="user")], "item", 100, columns=["title"])[0]
        assert [hit.columns["title"] for hit in hits if hit.id == "large"] == [title]
        assert client.upsert([Node("next", type="item")]).position == 3
    assert load_snapshot(other_store).position == 3
