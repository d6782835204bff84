from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import pytest

import nodekin_api
from nodekin import Client
from nodekin_server.store.maintenance import build_store
from tests.support.checkpoints import run_checkpoints_in_process

KEYS = {role: f"{role}-0123456789abcdef" for role in ("read", "write", "admin")}
USER = {"type": "user", "neighbors": ["1", "2"], "relations": "rated"}


def build_key_header(role):
    return {"authorization": f"Bearer {KEYS[role]}"}


@contextmanager
def serve_http(directory, **options):
    """Serves `directory`, and yields the server with its `url`, an `http` client and a `grpc` client."""
    with (
        nodekin_api.serve(directory, http_port=0, device="cpu", **options) as server,
        httpx.Client(base_url=(url := f"http://{server.http_address}"), trust_env=False, timeout=60) as http,
        Client(server.address, api_key=KEYS["admin"]) as grpc,
    ):

        def call_route(name, /, **body):
            response = http.post(f"/v1/{name}", json=body)
            assert response.status_code == 200, response.text
            return response.json()

        yield SimpleNamespace(server=server, url=url, http=http, grpc=grpc, call=call_route)


@pytest.fixture(scope="module")
def shop(get_fixture, tmp_path_factory):
    """A server of the shop without keys. Tests must not write to it."""
    directory = tmp_path_factory.mktemp("http") / "store"
    build_store(directory, get_fixture("shop").model, get_fixture("shop").graph)
    with serve_http(directory, http_max_body_mib=1) as gateway:
        yield gateway


@pytest.fixture
def start_shop(store, monkeypatch):
    """A function that serves a new store of the shop with the options of `nodekin_api.serve`."""
    run_checkpoints_in_process(monkeypatch)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serve_http(store, **options))


@pytest.fixture
def keys_file(tmp_path):
    (tmp_path / "keys.txt").write_text("\n".join(f"{role}:{key}" for role, key in KEYS.items()))
    return tmp_path / "keys.txt"
