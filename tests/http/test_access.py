"""API keys, TLS, and the defaults that block cross-origin requests to a server without keys."""

import socket
import ssl

import httpx
import pytest
import trustme

from nodekin_api import InputError, StateError, serve
from nodekin_api.http import kserve, routes
from nodekin_server.rpc import http_server
from tests.http.conftest import USER, build_key_header
from tests.server.test_access import ADMIN_METHODS, READ_METHODS, WRITE_METHODS

ORIGIN = "https://shop.example"
PREFLIGHT_HEADERS = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "content-type,authorization",
}
PUBLIC_METHODS = {"ServerLive", "ServerReady", "ModelReady"}


def connect_socket(gateway):
    host, port = gateway.server.http_address.split(":")
    return socket.create_connection((host, port), timeout=30)


def get_authorized_methods(gateway, headers):
    """Returns the RPCs whose routes pass authorization. No body is valid, so nothing is written."""
    methods = set()
    for route in (*routes.ROUTES, *kserve.KSERVE_ROUTES):
        path = route.path.replace("{name:str}", "nodekin").replace("{version:str}", "1")
        response = gateway.http.request(route.http_method, path, json=[], headers=headers)
        assert response.status_code in (200, 400, 401, 403)
        if response.status_code < 401:
            methods.add(route.rpc_name)
    return methods


@pytest.mark.parametrize("read_only", [False, True])
def test_each_role_authorizes_exactly_its_routes(start_shop, keys_file, read_only):
    gateway = start_shop(keys_file=keys_file, read_only=read_only)
    expected = set(PUBLIC_METHODS)
    for headers in ({}, {"authorization": "Bearer wrong-0123456789abcdef"}):
        assert get_authorized_methods(gateway, headers) == expected
    expected |= READ_METHODS - {"RecommendEach"} | {"Search", "ModelInfer", "ModelMetadata", "ServerMetadata"}
    for role, methods in (("read", set()), ("write", WRITE_METHODS), ("admin", ADMIN_METHODS)):
        expected |= set() if read_only else methods
        assert get_authorized_methods(gateway, build_key_header(role)) == expected
    assert gateway.http.get("/v1/info").headers["www-authenticate"] == "Bearer"
    named_host = build_key_header("read") | {"host": "nodekin.example"}
    assert gateway.http.get("/v1/info", headers=named_host).status_code == 200
    with connect_socket(gateway) as connection:  # the body is neither requested nor awaited
        connection.sendall(
            b"POST /v1/embed HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize(
    "content_type", [None, "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"]
)
def test_a_content_type_that_needs_no_preflight_is_rejected(shop, content_type):
    headers = {"origin": ORIGIN} | ({"content-type": content_type} if content_type else {})
    paths = [route.path for route in routes.ROUTES if route.http_method == "POST"]
    for path in (*paths, "/v2/models/nodekin/infer"):
        assert (
            shop.http.post(path, content='{"nodes": ["1"], "type": "item"}', headers=headers).status_code
            == 415
        )
    assert shop.grpc.info().position == 0


def test_only_configured_origins_pass_a_preflight(shop, start_shop):
    def get_allowed_origin(gateway, origin, method="OPTIONS"):
        response = gateway.http.request(method, "/v1/embed", headers=PREFLIGHT_HEADERS | {"origin": origin})
        return response.headers.get("access-control-allow-origin")

    gateway = start_shop(http_cors_origin=f"{ORIGIN}/")
    for method in ("OPTIONS", "POST"):  # a page can read errors too
        assert get_allowed_origin(shop, ORIGIN, method) is None
        assert get_allowed_origin(gateway, ORIGIN, method) == ORIGIN
        for origin in (f"{ORIGIN}.evil.example", "https://shopxexample", "null"):
            assert get_allowed_origin(gateway, origin, method) is None
    preflight = gateway.http.options("/v1/embed", headers=PREFLIGHT_HEADERS | {"origin": ORIGIN})
    assert {"content-type", "authorization"} <= set(
        preflight.headers["access-control-allow-headers"].lower().split(", ")
    )


def test_a_server_without_keys_accepts_only_known_host_names(start_shop):
    gateway = start_shop(http_allowed_host=["Nodekin.Example"])
    status_by_host = {
        **dict.fromkeys(("localhost:8080", "LOCALHOST", "127.0.0.1", "[::1]:80", "nodekin.example:1"), 200),
        **dict.fromkeys(("evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80"), 403),
    }
    for host, status in status_by_host.items():
        assert gateway.http.post("/v1/flush", json={}, headers={"host": host}).status_code == status, host


def test_a_body_above_the_limit_is_rejected_with_or_without_a_length(shop):
    content = b'{"nodes": []}'.ljust(1 << 20)
    headers = {"content-type": "application/json"}
    for body, status in ((content, 200), (content + b" ", 413), (iter([content, b" "]), 413)):
        assert shop.http.post("/v1/embed", content=body, headers=headers).status_code == status
    response = shop.http.post("/v1/embed", content=b"", headers=headers | {"content-encoding": "gzip"})
    assert response.status_code == 415


def test_headers_are_limited_in_size_and_time(shop, monkeypatch):
    request_start = b"GET /v1/info HTTP/1.1\r\nhost: localhost\r\nx-padding: "
    with connect_socket(shop) as connection:
        connection.sendall(request_start.ljust(http_server.MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
    monkeypatch.setattr(http_server, "HEADER_TIMEOUT_SECONDS", 0.1)
    for content in (b"", request_start):
        with connect_socket(shop) as connection:
            connection.sendall(content)
            assert connection.recv(12) == b""


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls_accepts_only_trusted_peers(start_shop, tmp_path, is_mutual):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls_options = {"tls_cert": tmp_path / "server.pem", "tls_key": tmp_path / "server.pem"}
    gateway = start_shop(**tls_options, tls_client_ca=tmp_path / "ca.pem" if is_mutual else None)

    def is_call_successful(scheme, signer):
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        if signer:
            signer.issue_cert("client.example").configure_cert(context)
        url = f"{scheme}://{gateway.server.http_address}/v1/embed"
        try:
            return httpx.post(url, json={"nodes": [USER]}, verify=context, trust_env=False).is_success
        except httpx.TransportError:
            return False

    assert (is_call_successful("https", authority), is_call_successful("http", None)) == (True, False)
    assert [is_call_successful("https", signer) for signer in (None, trustme.CA())] == [not is_mutual] * 2


def test_invalid_options_are_rejected_before_the_store_opens(shop, tmp_path):
    used_port = int(shop.server.http_address.split(":")[1])
    for options, error_class, message in (
        ({"http_port": used_port}, StateError, "choose another --http-port"),
        ({"http_port": used_port, "port": used_port}, InputError, "must differ from --port"),
        ({"http_port": 0, "http_cors_origin": "*"}, InputError, "every web page"),
        ({"http_port": 0, "http_cors_origin": "shop.example"}, InputError, "not an origin"),
    ):
        with pytest.raises(error_class, match=message):
            serve(tmp_path, **options)
