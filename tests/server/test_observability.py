"""Metrics, health probes and the JSON log."""

import json
import os
import re
import subprocess
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from nodekin import Client, Node, NodekinError, NotFoundError, Ref, UnauthenticatedError
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.rpc.warmup import warm_up_reads
from nodekin_server.state.state import StoreState
from nodekin_server.store.maintenance import build_store
from tests.support.cli_runner import COMMAND, run_cli
from tests.support.polling import wait_until
from tests.support.services import find_free_port


def fetch_page(address, path):
    """Returns the status code and body of an HTTP GET, without a proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}") as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def get_health(address, http_address):
    """Returns [is live, is ready], and asserts that gRPC and HTTP report the same."""
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        states = [
            check(health_pb2.HealthCheckRequest(service=name)).status
            == health_pb2.HealthCheckResponse.SERVING
            for name in ("liveness", "readiness")
        ]
    assert states == [fetch_page(http_address, path)[0] == 200 for path in ("/livez", "/readyz")]
    return states


@pytest.fixture
def store(get_fixture, tmp_path):
    build_store(tmp_path / "store", get_fixture("plain").model, get_fixture("plain").graph)
    return tmp_path / "store"


def test_metrics_count_calls_and_time_their_stages(store):
    with run_server(store, Settings(metrics_port=0)) as server, Client(server.address) as client:
        client.recommend([Node(neighbors=["n1"])])
        client.upsert([Node("new", neighbors=["n1"])])
        with pytest.raises(NotFoundError):
            client.embed([Ref("absent")])
        families = text_string_to_metric_families(fetch_page(server.metrics_address, "/metrics")[1])
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert (
        values["nodekin_calls_total", "OK", "Recommend"]
        == values["nodekin_calls_total", "NOT_FOUND", "Embed"]
        == 1
    )
    assert (values["nodekin_calls_received_total",], values["nodekin_nodes", "node"]) == (3, 61)
    assert (values["nodekin_index_recall", "node"], values["nodekin_log_writes",]) == (1, 1)
    assert values["process_resident_memory_bytes",] > 1e7
    seconds_by_stage = {
        key[1]: value for key, value in values.items() if key[0] == "nodekin_stage_seconds_sum"
    }
    assert set(seconds_by_stage) == {"wait", "read", "embed", "search", "log", "apply", "reply"}
    call_seconds = sum(value for key, value in values.items() if key[0] == "nodekin_call_seconds_sum")
    assert 0 < sum(seconds_by_stage.values()) <= call_seconds


def test_server_is_live_during_warmup_and_not_after_a_failed_write(store, monkeypatch):
    port = find_free_port()
    warmup_codes = []

    def record_health_and_warm_up(servicer):
        warmup_codes.extend(fetch_page(f"127.0.0.1:{port}", path)[0] for path in ("/livez", "/readyz"))
        warm_up_reads(servicer)

    monkeypatch.setattr("nodekin_server.rpc.startup.warm_up_reads", record_health_and_warm_up)
    with run_server(store, Settings(metrics_port=port)) as server, Client(server.address) as client:
        assert warmup_codes == [200, 503]
        assert get_health(server.address, server.metrics_address) == [True, True]
        monkeypatch.setattr(StoreState, "apply_change", lambda *_: 1 / 0)
        with pytest.raises(NodekinError) as error_info:
            client.delete(["n1"])
        assert error_info.value.request_id in str(error_info.value)
        assert get_health(server.address, server.metrics_address) == [False, False]


def test_server_configured_by_environment_variables_logs_json_and_drains(store):
    key, unknown_key = "valid-0123456789abcdef", "unknown-0123456789abcdef"
    settings = {"FOLDER": str(store), "PORT": "0", "METRICS_PORT": "0", "LOG_CALLS": "1", "DRAIN": "2"}
    environment = os.environ | {
        f"NODEKIN_{name}": value for name, value in (settings | {"KEYS": f"write:{key}"}).items()
    }
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "serve"], env=environment, **pipe_options) as process:
        try:
            ready_line = process.stdout.readline()
            http_address, address = re.findall(r"127\.0\.0\.1:\d+", ready_line)
            (store.parent / "key").write_text(f"{key}\n")
            assert run_cli(f"info --address {address} --api-key-file key", store.parent).returncode == 0
            with (
                Client(address, api_key=unknown_key) as unauthorized_client,
                pytest.raises(UnauthenticatedError) as error_info,
            ):
                unauthorized_client.info()
            with grpc.insecure_channel(address) as channel:
                metadata = [("authorization", f"Bearer {key}"), ("x-request-id", 'a"b')]
                channel.unary_unary("/nodekin.v1.Nodekin/Embed")(b"", metadata=metadata)
            with Client(address, api_key=key, retries=0) as client:
                process.terminate()
                wait_until(lambda: fetch_page(http_address, "/readyz")[0] == 503)
                assert client.add_edges([("a", "b")]).created == 2
                assert get_health(address, http_address) == [True, False]
            log = process.communicate()[1]
        finally:
            process.kill()
    assert process.returncode == 0
    record_by_request_id = {record.get("request_id"): record for record in map(json.loads, log.splitlines())}
    assert (
        record_by_request_id['a"b']["method"],
        record_by_request_id[error_info.value.request_id]["code"],
    ) == (
        "Embed",
        "UNAUTHENTICATED",
    )
    assert "0123456789abcdef" not in log + ready_line
