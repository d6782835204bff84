"""The client wheel, the Node.js client, the Dockerfile and the Kubernetes example."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import grimp
import kubernetes_validate
import pytest
import typer.main
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nodekin import Node
from nodekin_cli.main import app
from nodekin_server.rpc.auth import AuthConfig, read_keys
from tests.packaging.test_install import ROOT, run_command_checked
from tests.support.services import require_program


def test_the_clients_wheel_needs_only_its_three_libraries(get_fixture, serve, tmp_path):
    run_command_checked(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT / "client"
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory := tmp_path / "site")
    wheel_metadata = next(site_directory.glob("*.dist-info/METADATA")).read_text()
    assert re.findall(r"Requires-Dist: (\w+)", wheel_metadata) == ["grpcio", "numpy", "protobuf"]
    for name in ("grpc", "google", "numpy", "numpy.libs", "typing_extensions.py"):
        (site_directory / name).symlink_to(Path(sysconfig.get_path("purelib")) / name)
    client = serve(get_fixture("plain"))
    code = f"import nodekin; print(nodekin.Client('{client.address}').recommend([nodekin.Node()])[0][0].id)"
    assert (
        run_command_checked(sys.executable, "-S", "-c", code, cwd=site_directory).strip()
        == client.recommend([Node()])[0][0].id
    )
    assert f"\nVersion: {client.info().version}\n" in wheel_metadata


def test_the_node_js_client_matches_the_python_client(get_fixture, serve):
    require_program(shutil.which("node"), "Node.js")
    require_program((ROOT / "client/node/node_modules").is_dir(), "client/node/node_modules")
    key = "0123456789abcdef"
    fixture = get_fixture("plain")
    address = serve(fixture, auth=AuthConfig(read_keys(f"read:{key}", ""))).address
    environment = os.environ | {"NODEKIN_ADDRESS": address, "NODEKIN_API_KEY": key}
    output = json.loads(
        run_command_checked(
            "node", ROOT / "client/node/recommend.js", "node", "node", "n1", "n2", env=environment
        )
    )
    client = serve(fixture)
    node = Node(neighbors=["n1", "n2"])
    assert [hit["id"] for hit in output["hits"]] == [hit.id for hit in client.recommend([node])[0]]
    assert output["embedding"] == client.embed([node])[0].tolist()


def test_the_dockerfile_passes_its_linter():
    assert (
        subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "server/Dockerfile"]).returncode
        == 0
    )


@pytest.mark.parametrize(
    ("device", "runtime"), [("cpu", {"onnxruntime", "faiss-cpu"}), ("gpu", {"onnxruntime-gpu", "faiss-gpu"})]
)
def test_the_image_installs_one_runtime_and_no_torch(device, runtime):
    names = set(
        re.findall(
            r"(?m)^[\w-]+", run_command_checked(sys.executable, ROOT / "server/requirements.py", device)
        )
    )
    assert {name for name in names if name.startswith(("onnxruntime", "faiss", "torch"))} == runtime
    assert {"grpcio", "numba", "typer"} < names


def list_installed_distributions(requirement_lines):
    """Returns the names of the required distributions, and of those that they require without extras."""
    pending_requirements, names = list(requirement_lines), set()
    while pending_requirements:
        requirement = Requirement(pending_requirements.pop())
        name = canonicalize_name(requirement.name)
        if name not in names and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            names.add(name)
            pending_requirements += metadata.requires(name) or []
    return names


def test_the_image_has_every_library_that_serve_build_and_export_can_import():
    packages = (
        "nodekin",
        "nodekin_api",
        "nodekin_cli",
        "nodekin_graph",
        "nodekin_protos",
        "nodekin_server",
        "nodekin_tables",
    )
    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    imported_modules = {
        module.partition(".")[0]
        for command in ("serve", "build", "export")
        for module in graph.find_upstream_modules(f"nodekin_cli.commands.{command}")
    }
    providers = metadata.packages_distributions()
    device = "gpu" if "onnxruntime-gpu" in providers["onnxruntime"] else "cpu"
    requirement_lines = run_command_checked(
        sys.executable, ROOT / "server/requirements.py", device
    ).splitlines()
    installed_distributions = list_installed_distributions(requirement_lines)
    missing_modules = {
        module
        for module in imported_modules - {*packages, *sys.stdlib_module_names}
        if installed_distributions.isdisjoint(map(canonicalize_name, providers.get(module, [])))
    }
    assert missing_modules == {
        "nodekin_models",
        "ray",
    }  # for --backend torch and --ray, which the image omits


def test_the_kubernetes_example_is_valid_and_sets_existing_options():
    text = (ROOT / "server/kubernetes.yaml").read_text()
    latest_version = kubernetes_validate.utils.latest_version()
    kinds = [
        kubernetes_validate.validate(resource, latest_version, strict=True) and resource["kind"]
        for resource in yaml.safe_load_all(text)
    ]
    assert kinds == ["Service", "StatefulSet"]
    parameters = typer.main.get_command(app).commands["serve"].params
    variables = {parameter.envvar or f"NODEKIN_{parameter.name.upper()}" for parameter in parameters}
    used_names = set(re.findall(r"NODEKIN_[A-Z_]+\b", text + (ROOT / "server/Dockerfile").read_text()))
    assert {"NODEKIN_KEYS_FILE", "NODEKIN_HOST"} < used_names <= variables
