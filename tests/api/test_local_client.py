"""Tests the behavior that is specific to LocalClient. The tests marked `each_client` cover its methods."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodekin import (
    Client,
    DeadlineExceededError,
    FailedPreconditionError,
    Node,
    PermissionDeniedError,
    Ref,
    ServerError,
)
from nodekin_api import LocalClient, StateError, serve
from nodekin_server.rpc.servicer import Service
from nodekin_server.state.state import StoreState
from tests.support.fixtures import assert_close

QUERIES = [Node(type="user", neighbors=[Ref("1", "user"), Ref("2", "user")]), Ref("3", "user")]


def run_reads(client):
    return (
        client.embed(QUERIES).tolist(),
        client.recommend(QUERIES, "item"),
        list(client.recommend_each(iter(QUERIES), "item")),
        [explanation.neighbors for explanation in client.explain(QUERIES)],
        [(batch.ids, batch.embeddings.tolist()) for batch in client.export()],
    )


def test_reads_equal_those_of_a_server(store):
    with LocalClient(store) as client:
        local_results = run_reads(client)
    with serve(store) as server, Client(server.address) as client:
        assert run_reads(client) == local_results


def test_a_model_directory_embeds_but_does_not_recommend(get_fixture):
    with LocalClient(get_fixture("plain").model.directory) as client:
        assert client.embed([Node()]).shape == (1, 8)
        with pytest.raises(FailedPreconditionError, match="requires a store"):
            client.recommend([Node()])


def test_the_store_is_locked_until_close_and_keeps_its_writes(store):
    with LocalClient(store) as client:
        embeddings = client.upsert([Node("new", type="user", neighbors=[Ref("1", "user")])])
        with pytest.raises(StateError, match="in use"):
            LocalClient(store)
        paused_export = client.export()
        next(paused_export)
    client.close()
    for call in (client.info, lambda: next(paused_export)):
        with pytest.raises(FailedPreconditionError, match="closed"):
            call()
    with LocalClient(store, read_only=True) as client:
        assert_close(client.embed([Ref("new", "user")]), embeddings)
        with pytest.raises(PermissionDeniedError):
            client.delete(["new"], "user")


def test_close_waits_for_a_running_call(store, monkeypatch):
    client, started_event, resume_event, original_embed = (
        LocalClient(store),
        threading.Event(),
        threading.Event(),
        Service.Embed,
    )

    def embed_after_resume(servicer, request):
        started_event.set()
        resume_event.wait()
        return original_embed(servicer, request)

    monkeypatch.setattr(Service, "Embed", embed_after_resume)
    with ThreadPoolExecutor() as pool:
        embeddings = pool.submit(client.embed, QUERIES)
        started_event.wait()
        close_future = pool.submit(client.close)
        try:
            with pytest.raises(TimeoutError):
                close_future.result(0.2)
        finally:
            resume_event.set()
        assert len(embeddings.result()) == len(QUERIES)
        close_future.result()


def test_a_flush_ends_at_its_timeout(store, monkeypatch):
    resume_event, original_refresh = threading.Event(), StoreState.refresh_rows
    with LocalClient(store) as client:
        monkeypatch.setattr(
            StoreState,
            "refresh_rows",
            lambda state, **options: resume_event.wait() and original_refresh(state, **options),
        )
        client.delete(["1"], "item")
        try:
            with pytest.raises(DeadlineExceededError, match="Flush"):
                client.flush(timeout=0.2)
        finally:
            resume_event.set()
        assert client.flush().position == 1


def test_an_interrupt_during_a_write_leaves_the_client_usable(store, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    resume_event, apply_change = threading.Event(), StoreState.apply_change

    def apply_after_interrupt(state, *arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        resume_event.wait(10)
        return apply_change(state, *arguments)

    with LocalClient(store) as client:
        monkeypatch.setattr(StoreState, "apply_change", apply_after_interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.upsert([Node("first", type="user")])
        monkeypatch.undo()
        resume_event.set()
        assert client.upsert([Node("second", type="user")]).position == 2
        assert len(client.embed([Ref("first", "user"), Ref("second", "user")])) == 2


def test_an_unreferenced_client_releases_the_store(store):
    assert LocalClient(store).upsert([Node("new", type="user")]).position == 1
    with LocalClient(store) as client:
        assert client.info().position == 1


def test_an_unexpected_exception_is_the_cause_of_a_server_error(store, monkeypatch):
    with LocalClient(store) as client:
        monkeypatch.setattr(Service, "Embed", lambda servicer, request: 1 / 0)
        with pytest.raises(ServerError) as error_info:
            client.embed(QUERIES)
    assert isinstance(error_info.value.__cause__, ZeroDivisionError)


def test_a_script_without_a_main_guard_can_checkpoint_and_exit_without_closing(store, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, nodekin_api\n"
        "client = nodekin_api.LocalClient(sys.argv[1])\n"
        "client.delete(['1'], 'item')\n"
        "client.checkpoint()\n"
        "print('torch' in sys.modules)\n"
    )
    output = subprocess.check_output([sys.executable, script, store], text=True, timeout=300)
    assert output == "False\n"
