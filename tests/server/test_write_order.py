"""A write that timed out or was cancelled is never stored after the same caller's next write."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from nodekin import Client, DeadlineExceededError, Node, NotFoundError, Ref, UnavailableError
from nodekin_graph.call_context import current_call
from nodekin_server.rpc import servicer
from nodekin_server.store.store import Store
from nodekin_server.wal import postgres as postgres_log
from tests.conftest import serve_and_connect
from tests.support.polling import wait_until
from tests.support.tcp_proxy import StallingProxy

NODE = Node("abandoned-node", type="item")


@pytest.fixture
def proxied_replicas(store, log_url, postgres):
    """A proxy, a client of a replica that connects to the database through it, and a client of another."""
    other_store = shutil.copytree(store, store.with_name("other"))
    with ExitStack() as stack:
        proxy = stack.enter_context(closing(StallingProxy(postgres.port)))
        proxied_url = log_url.replace(f":{postgres.port}/", f":{proxy.port}/")
        proxied_client = stack.enter_context(serve_and_connect(store, log_url=proxied_url))
        stack.callback(proxy.release)
        yield proxy, proxied_client, stack.enter_context(serve_and_connect(other_store, log_url=log_url))


def assert_deleted(*clients):
    for client in clients:
        client.flush()  # It waits for the writes that the server is still processing.
        with pytest.raises(NotFoundError):
            client.embed([Ref(NODE.id, "item")])


@pytest.mark.parametrize(
    ("marker", "is_large"),
    [(b"nextval", False), (b"abandoned", False), (b"abandoned", True), (b"COMMIT\0", True)],
    ids=["taking a token", "with a token", "before the row lock", "holding the row lock"],
)
def test_a_write_that_timed_out_does_not_undo_a_later_delete(proxied_replicas, monkeypatch, marker, is_large):
    proxy, proxied_client, other_client = proxied_replicas
    monkeypatch.setattr(postgres_log, "LOCK_HOLD_SECONDS", 0.8)
    if is_large:
        monkeypatch.setattr(postgres_log, "MAX_OPTIMISTIC_BYTES", 30)
    proxy.stall_at(marker)
    with pytest.raises(DeadlineExceededError):
        proxied_client.upsert([Node(NODE.id, type="item", features={"title": "x" * 30})], timeout=0.5)
    assert proxy.stalled.wait(10)
    other_client.delete([NODE.id], "item", timeout=10)
    proxy.release()
    if marker == b"COMMIT\0":  # The database has closed the connection that held the lock.
        assert proxy.stalled_connection_closed.wait(10)
    else:
        assert_deleted(proxied_client)
    assert_deleted(other_client)


def test_a_statement_that_outlives_its_connection_does_not_undo_a_later_delete(monkeypatch, request):
    """The replica closes the connection before the caller's deadline, as it does when it is killed."""
    monkeypatch.setattr(postgres_log, "STATEMENT_TIMEOUT_SECONDS", 1.0)
    proxy, proxied_client, other_client = request.getfixturevalue("proxied_replicas")
    for _ in range(8):  # psycopg then has prepared the statement, and sends it in one packet.
        proxied_client.upsert([NODE])
    proxy.stall_at(b"abandoned")
    with pytest.raises(UnavailableError, match="may or may not be stored"):
        proxied_client.upsert([NODE])
    other_client.delete([NODE.id], "item")
    proxy.release()
    assert proxy.stalled_connection_closed.wait(10)
    assert_deleted(other_client)


@pytest.mark.parametrize("attempt_count", [1, 2], ids=["under the row lock", "with a new token"])
def test_a_stalled_write_is_stored_once_if_its_caller_waits(proxied_replicas, monkeypatch, attempt_count):
    monkeypatch.setattr(postgres_log, "OPTIMISTIC_ATTEMPTS", attempt_count)
    proxy, proxied_client, other_client = proxied_replicas
    other_client.upsert([Node("first", type="item")])
    proxy.stall_at(b"abandoned")
    with ThreadPoolExecutor(1) as pool:
        stalled_write = pool.submit(proxied_client.upsert, [NODE])
        assert proxy.stalled.wait(10)
        assert other_client.upsert([Node("second", type="item")]).position == 2
        proxy.release()
        assert stalled_write.result().position == 3
    assert other_client.flush().position == 3


def test_a_single_server_drops_a_write_that_arrives_out_of_order(store, monkeypatch):
    decode_change, contexts, finished_contexts = servicer.decode_change, [], []
    original_write = Store.write

    def decode_change_slowly(action, *arguments):
        if action == "upsert":
            contexts.append(current_call.get())
            wait_until(lambda: finished_contexts)
        return decode_change(action, *arguments)

    def record_write(*arguments):
        try:
            return original_write(*arguments)
        finally:
            finished_contexts.append(current_call.get())

    monkeypatch.setattr(servicer, "decode_change", decode_change_slowly)
    monkeypatch.setattr(Store, "write", record_write)
    with serve_and_connect(store) as client:
        with pytest.raises(DeadlineExceededError):
            client.upsert([NODE], timeout=0.3)
        client.delete([NODE.id], "item")
        wait_until(lambda: contexts[0] in finished_contexts)
        assert_deleted(client)


def assert_delayed_request_is_dropped(address):
    """Delays a write, so that it reaches the server with its whole timeout and then its cancellation."""
    with (
        closing(StallingProxy(int(address.rpartition(":")[2]))) as proxy,
        Client(f"127.0.0.1:{proxy.port}") as proxied_client,
        Client(address) as direct_client,
    ):
        proxied_client.info()
        proxy.stall_at(b"abandoned")
        with pytest.raises(DeadlineExceededError):
            proxied_client.upsert([NODE], timeout=0.3)
        direct_client.delete([NODE.id], "item")
        proxy.release()
        assert_deleted(proxied_client, direct_client)


def test_a_request_that_the_network_delayed_past_its_timeout_is_dropped(store):
    with serve_and_connect(store) as client:
        assert_delayed_request_is_dropped(client.address)
