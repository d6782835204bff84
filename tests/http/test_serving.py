"""Overload, timeouts, cancellation, metrics, shutdown and workers on the HTTP port."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from nodekin_graph.call_context import current_call
from nodekin_server.export.batches import EmbeddingBatch
from nodekin_server.rpc import call_slots, servicer
from nodekin_server.store.store import Store
from tests.http.conftest import KEYS, USER, build_key_header
from tests.http.test_access import connect_socket
from tests.support.cli_runner import run_cli_server
from tests.support.polling import wait_until
from tests.support.services import get_workers, require_program


def format_empty_post(name):
    return f"POST /v1/{name} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\r\n".encode()


@pytest.fixture
def blocked_flushes(monkeypatch):
    """Makes each flush append its context to `calls`, and wait until `release` is set."""
    flushes = SimpleNamespace(calls=[], release=threading.Event())

    def wait_for_release(_):
        flushes.calls.append(current_call.get())
        assert flushes.release.wait(60)
        return 0

    monkeypatch.setattr(Store, "flush", wait_for_release)
    yield flushes
    flushes.release.set()


def test_a_request_beyond_max_calls_is_rejected_and_a_disconnect_cancels(start_shop, blocked_flushes):
    gateway = start_shop(max_calls=1)
    with connect_socket(gateway) as connection:
        connection.sendall(format_empty_post("flush"))
        (call,) = wait_until(lambda: blocked_flushes.calls)
        response = gateway.http.get("/v1/info")
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert call.is_active()
    wait_until(lambda: not call.is_active())
    blocked_flushes.release.set()
    wait_until(lambda: gateway.http.get("/v1/info").is_success)


def test_the_timeout_header_sets_the_deadline(start_shop, blocked_flushes):
    gateway = start_shop()
    response = gateway.http.post("/v1/flush", json={}, headers={"x-timeout-seconds": "0.2"})
    assert (response.status_code, response.json()["code"]) == (504, "DEADLINE_EXCEEDED")
    for text in ("0", "nan", "soon"):
        assert gateway.http.get("/v1/info", headers={"x-timeout-seconds": text}).status_code == 400


def test_shutdown_waits_for_a_running_request(start_shop, blocked_flushes):
    gateway = start_shop()

    def is_port_closed():
        try:
            connect_socket(gateway).close()
        except ConnectionError:
            return True

    with ThreadPoolExecutor() as pool:
        response = pool.submit(gateway.call, "flush")
        wait_until(lambda: blocked_flushes.calls)
        stop_future = pool.submit(gateway.server.stop)
        wait_until(is_port_closed)
        blocked_flushes.release.set()
        assert (response.result()["position"], stop_future.result()) == (0, None)


def test_requests_are_counted_and_internal_errors_are_only_logged(start_shop, monkeypatch, caplog):
    gateway = start_shop(metrics_port=0)
    gateway.call("recommend", nodes=[USER], type="item")
    for body in ({"k": "3"}, {"nodes": [USER], "where": {"price": {}}}, {"nodes": [USER], "type": "absent"}):
        assert gateway.http.post("/v1/recommend", json=body).status_code == 400
    monkeypatch.setattr(Store, "flush", lambda _: {}["secret"])
    with caplog.at_level(logging.ERROR, "nodekin"):
        response = gateway.http.post("/v1/flush", json={}, headers={"x-request-id": "trace-1"})
    assert (response.status_code, response.headers["x-request-id"]) == (500, "trace-1")
    assert ("secret" in response.text, "secret" in caplog.text) == (False, True)
    assert [record.request_id for record in caplog.records] == ["trace-1"]
    lines = gateway.http.get(f"http://{gateway.server.metrics_address}/metrics").text.splitlines()
    assert {
        "nodekin_calls_received_total 5.0",
        'nodekin_calls_total{code="OK",method="Recommend"} 1.0',
        'nodekin_calls_total{code="INVALID_ARGUMENT",method="Recommend"} 3.0',
        'nodekin_calls_total{code="INTERNAL",method="Flush"} 1.0',
        'nodekin_stage_seconds_count{stage="wait"} 1.0',
    } <= set(lines)
    assert gateway.http.get("/metrics").status_code == 404


def test_the_metrics_port_supports_head_compression_and_openmetrics(start_shop):
    gateway = start_shop(metrics_port=0)
    url = f"http://{gateway.server.metrics_address}"
    assert [gateway.http.head(f"{url}{path}").status_code for path in ("/readyz", "/v1/info")] == [200, 404]
    response = gateway.http.get(f"{url}/metrics", headers={"accept": "application/openmetrics-text"})
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    assert (response.headers["content-encoding"], response.text.splitlines()[-1]) == ("gzip", "# EOF")


def test_a_failed_export_ends_with_an_incomplete_response(shop, monkeypatch):
    def generate_batches(*_):
        yield EmbeddingBatch("item", ["a"], np.zeros((1, 8), np.float32))
        raise OSError

    monkeypatch.setattr(servicer, "iterate_store_batches", generate_batches)
    with shop.http.stream("POST", "/v1/export", json={}) as response:
        lines = map(json.loads, response.iter_lines())
        assert (next(lines)["ids"], next(lines)["code"]) == (["a"], "INTERNAL")
        with pytest.raises(httpx.RemoteProtocolError):
            next(lines)


def test_a_stalled_or_abandoned_export_releases_its_permit(start_shop, monkeypatch):
    running_types = []

    def generate_batches(_, type_name):
        running_types.append(type_name)
        try:
            while not type_name:
                yield EmbeddingBatch("item", ["a" * (1 << 20)], np.zeros((1, 8), np.float32))
        finally:
            running_types.remove(type_name)

    monkeypatch.setattr(servicer, "iterate_store_batches", generate_batches)
    monkeypatch.setattr(call_slots, "MAX_EXPORTS", 1)
    monkeypatch.setattr(call_slots, "STALL_SECONDS", 0.2)
    gateway = start_shop()
    for is_abandoned in (True, False):
        with connect_socket(gateway) as connection:
            connection.sendall(format_empty_post("export"))
            assert connection.recv(12) == b"HTTP/1.1 200"
            assert running_types == [""]
            if is_abandoned:
                connection.close()
            else:
                assert gateway.http.post("/v1/export", json={"type": "item"}).status_code == 200
            wait_until(lambda: not running_types)


def test_every_worker_serves_http_and_forwards_writes(store, keys_file, tmp_path):
    require_program(shutil.which("curl"), "curl")
    arguments = f"store --workers 2 --http-port 0 --keys-file {keys_file} --http-allowed-host a --device cpu"
    with run_cli_server(arguments, tmp_path) as (_, process), ExitStack() as stack:
        url = "http://" + re.search(r"HTTP on (\S+)$", process.stdout.readline())[1]

        def try_connection(worker):
            client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, verify=False))
            address = (
                client.get("/v2/health/ready").extensions["network_stream"].get_extra_info("client_addr")
            )
            return any(connection.raddr == address for connection in worker.net_connections()) and client

        clients = [
            wait_until(lambda worker=worker: try_connection(worker)) for worker in get_workers(process)
        ]
        for index, client in enumerate(clients * 2):
            client.headers.update(build_key_header("write"))
            body = {"nodes": [USER | {"id": f"new-{index}"}]}
            assert client.post("/v1/upsert", json=body).json()["position"] == index + 1
        for client in clients:
            body = {"text": "new", "type": "user"}
            response = client.post("/v1/search", json=body, headers={"x-fresh-position": "4"})
            assert len(response.json()["results"]) == 4
            assert client.post("/v1/delete", json={"nodes": ["1"], "type": "absent"}).status_code == 400
        # A follower waits for the position in this header, whereas the writer has no need to read it.
        assert clients[1].get("/v1/info", headers={"x-after-position": "-1"}).status_code == 400
        command = ["curl", "--silent", "--noproxy", "*", f"{url}/v1/embed", "--json", '{"nodes": []}']
        assert json.loads(subprocess.check_output(command))["code"] == "UNAUTHENTICATED"
    assert process.returncode == 0


def test_the_demo_serves_its_console_until_it_is_interrupted(store, tmp_path):
    # Training and the examples are replaced for speed; tests/packaging/test_install.py runs them.
    code = f"""
import shutil, signal
from nodekin_cli.commands import demo
from nodekin_cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
demo._run_command = lambda _, path: shutil.copytree({str(store)!r}, path + "/store", dirs_exist_ok=True)
demo._print_examples = lambda *_: None
main()
"""
    environment = os.environ | {"TMPDIR": str(tmp_path), "NODEKIN_KEYS": f"read:{KEYS['read']}"}
    command = [sys.executable, "-c", code, "demo", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = "http://" + next(line for line in process.stdout if "HTTP on" in line).split()[-1]
            assert "nodekin console" in httpx.get(url, trust_env=False).text
            assert httpx.get(f"{url}/v1/info", trust_env=False).json()["has_store"]
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, list(tmp_path.glob("nodekin-demo-*"))) == (0, [])


def test_the_framework_is_imported_only_for_an_http_port():
    modules = "nodekin, nodekin_cli.main, nodekin_api.serving, nodekin_server.rpc.server"
    code = f"import sys, {modules}; print({{'litestar', 'uvicorn'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
