"""The OpenAPI document, tested with a generated client and with schemathesis."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from nodekin import Node
from nodekin_api.http.routes import ROUTES
from tests.http.conftest import KEYS, USER
from tests.support.services import require_program

GENERATOR_DIRECTORY = Path(__file__).with_name("generated_client")
EXAMPLE_COUNT = int(os.environ.get("NODEKIN_FUZZ_EXAMPLES", 12))  # of each route


def test_a_generated_typescript_client_reads_and_writes(start_shop, keys_file, tmp_path):
    require_program(shutil.which("node"), "Node.js")
    require_program(
        (GENERATOR_DIRECTORY / "node_modules").is_dir(), "tests/http/generated_client/node_modules"
    )
    gateway = start_shop(keys_file=keys_file)
    expected_ids = [hit.id for hit in gateway.grpc.recommend([Node("generated", **USER)], "item", k=3)[0]]
    (tmp_path / "openapi.json").write_bytes(gateway.http.get("/openapi.json").content)
    arguments = [tmp_path / "openapi.json", tmp_path / "client", gateway.url, KEYS["write"]]
    results = json.loads(subprocess.check_output(["node", GENERATOR_DIRECTORY / "generate.js", *arguments]))
    assert [hit["id"] for hit in results["recommend"]["results"][0]] == expected_ids
    assert (results["upsert"]["created"], results["flush"]["position"], results["info"]["position"]) == (
        1,
        1,
        1,
    )
    assert results["rollback"]["code"] == "PERMISSION_DENIED"


def test_generated_requests_get_documented_responses(start_shop, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # schemathesis keeps a cache in the working directory
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    gateway = start_shop()
    document = gateway.http.get("/openapi.json").json()
    schema = schemathesis.openapi.from_dict(document)
    schema.validate()
    # Nearly all random names would be rejected by the first check, so valid ones are mixed in.
    for name, component in document["components"]["schemas"].items():
        properties = component.get("properties", {})
        for field, values in (("type", ["item", "user"]), ("relation", ["rated"]), ("relations", ["rated"])):
            if field in properties and name.endswith(("Request", "Node", "Graph")):
                properties[field] = {"anyOf": [{"enum": values}, properties[field]]}
    schema = schemathesis.openapi.from_dict(document)
    response_checks = [
        not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    successful_paths = set()
    for route in ROUTES:
        # A random timeout would be reported as a server error.
        strategy = schema[route.path][route.http_method].as_strategy(headers={"x-timeout-seconds": "60"})

        @given(strategy)
        @settings(
            max_examples=EXAMPLE_COUNT, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
        )
        def send_case(case):
            if case.call_and_validate(gateway.url, checks=response_checks).status_code == 200:
                successful_paths.add(case.path)

        send_case()
    assert {"/v1/embed", "/v1/info", "/v1/upsert", "/v1/export", "/v1/checkpoint"} <= successful_paths
    assert gateway.server.is_live
