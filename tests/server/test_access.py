"""API keys, roles and TLS."""

import asyncio

import grpc
import pytest
import trustme

from nodekin import (
    AsyncClient,
    Client,
    InvalidArgumentError,
    Node,
    PermissionDeniedError,
    Ref,
    Tls,
    UnauthenticatedError,
    UnavailableError,
)
from nodekin_graph.errors import InputError
from nodekin_protos.wire import SERVICE
from nodekin_server.rpc.auth import AuthConfig, read_keys
from nodekin_server.rpc.server import Settings, run_server

KEYS = {role: f"{role}-0123456789abcdef" for role in ("read", "write", "admin")}
KEYS_TEXT = "# one key for each role\n" + "\n".join(
    f"{role}:{key}  # a comment" for role, key in KEYS.items()
)
READ_METHODS = {"Embed", "Recommend", "RecommendEach", "Predict", "Explain", "Get", "Export", "Info"}
WRITE_METHODS = {"Upsert", "AddEdges", "RemoveEdges", "Delete", "Flush"}
ADMIN_METHODS = {"AddColumn", "Dump", "Checkpoint", "Rollout", "Rollback"}


def get_authorized_methods(address, key):
    """Returns the methods that pass authorization, and then fail to parse an invalid message."""
    metadata = [("authorization", f"Bearer {key}")] if key else []
    codes = {}
    with grpc.insecure_channel(address) as channel:
        for method in SERVICE.methods:
            call = channel.unary_stream(f"/{SERVICE.full_name}/{method.name}")(b"\xff", metadata=metadata)
            codes[method.name] = call.code().name
    assert set(codes.values()) <= {"INVALID_ARGUMENT", "UNAUTHENTICATED", "PERMISSION_DENIED"}
    return {name for name, code in codes.items() if code == "INVALID_ARGUMENT"}


def test_each_role_authorizes_exactly_its_methods(get_fixture, serve):
    address = serve(get_fixture("plain"), auth=AuthConfig(read_keys(KEYS_TEXT, "keys"))).address
    for key in (None, "wrong-0123456789abcdef", KEYS["admin"][:-1], KEYS["admin"] + "0"):
        assert get_authorized_methods(address, key) == set()
    assert get_authorized_methods(address, KEYS["read"]) == READ_METHODS
    assert get_authorized_methods(address, KEYS["write"]) == READ_METHODS | WRITE_METHODS
    assert get_authorized_methods(address, KEYS["admin"]) == READ_METHODS | WRITE_METHODS | ADMIN_METHODS
    with Client(address) as anonymous_client, Client(address, api_key=KEYS["read"]) as read_client:
        with pytest.raises(UnauthenticatedError, match="requires an API key"):
            anonymous_client.info()
        with pytest.raises(PermissionDeniedError, match="the write role, got one with the read role"):
            read_client.delete(["n1"])
        assert read_client.embed([Ref("n1")]).any()
        assert sum(len(batch.ids) for batch in read_client.export()) == 60


def test_read_only_server_rejects_writes_with_an_admin_key(get_fixture, serve):
    auth = AuthConfig(read_keys(KEYS_TEXT, "keys"), read_only=True)
    assert (
        get_authorized_methods(serve(get_fixture("plain"), auth=auth).address, KEYS["admin"]) == READ_METHODS
    )


@pytest.mark.parametrize(
    "text", ["", "secret-0123456789abcdef", "read:secret", "root:secret-0123456789abcdef"]
)
def test_invalid_key_file_is_rejected_without_quoting_a_key(text):
    with pytest.raises(InputError, match=r"keys\.txt") as error_info:
        read_keys(text, "keys.txt")
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_non_loopback_host_requires_keys_or_no_keys(tmp_path, host):
    with pytest.raises(InputError, match="--no-keys"), run_server(tmp_path, Settings(host)):
        pass
    AuthConfig(no_keys=True).require_safe_on(host)
    AuthConfig(read_keys(KEYS_TEXT, "keys")).require_safe_on(host)


def test_client_sends_no_key_to_a_remote_host_unless_tls_is_set():
    for address in ("nodekin.invalid:50051", "127.0.0.1.invalid:50051"):
        with pytest.raises(InvalidArgumentError, match="unencrypted"):
            AsyncClient(address, api_key=KEYS["read"])  # it does not connect until its first call
        AsyncClient(address, api_key=KEYS["read"], tls=False)


@pytest.fixture
def pem_paths(tmp_path):
    """Maps names to the PEM files of a CA, its server and client, and an untrusted CA and client."""
    authority, other_authority = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    other_authority.cert_pem.write_to_path(tmp_path / "other-ca.pem")
    for name, signer in (("server", authority), ("client", authority), ("untrusted", other_authority)):
        certificate = signer.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}-key.pem")
    return {path.stem: path for path in tmp_path.glob("*.pem")}


@pytest.mark.parametrize("is_mutual", [False, True])
def test_tls_accepts_only_trusted_peers(get_fixture, pem_paths, is_mutual):
    def is_call_successful(tls):
        with Client(server.address, tls=tls, retries=0) as client:
            try:
                return len(client.embed([Node()])) == 1
            except UnavailableError:
                return False

    async def count_async_embeddings():
        async with AsyncClient(server.address, tls=trusted_tls) as client:
            return len(await client.embed([Node()]))

    auth = AuthConfig(
        cert=pem_paths["server"],
        cert_key=pem_paths["server-key"],
        client_ca=pem_paths["ca"] if is_mutual else None,
    )
    trusted_tls = Tls(pem_paths["ca"], pem_paths["client"], pem_paths["client-key"])
    with run_server(get_fixture("plain").model.directory, Settings(auth=auth)) as server:
        assert (is_call_successful(trusted_tls), asyncio.run(count_async_embeddings())) == (True, 1)
        assert (is_call_successful(None), is_call_successful(Tls(pem_paths["other-ca"]))) == (False, False)
        for tls in (
            Tls(pem_paths["ca"]),
            Tls(pem_paths["ca"], pem_paths["untrusted"], pem_paths["untrusted-key"]),
        ):
            assert is_call_successful(tls) != is_mutual


def test_invalid_certificate_options_are_rejected(pem_paths):
    for auth, message in (
        (
            AuthConfig(cert=pem_paths["server"], cert_key=pem_paths["client-key"]),
            "not a PEM certificate and its unencrypted private key",
        ),
        (
            AuthConfig(
                cert=pem_paths["server"], cert_key=pem_paths["server-key"], client_ca=pem_paths["client-key"]
            ),
            "no PEM certificate",
        ),
        (AuthConfig(client_ca=pem_paths["ca"]), "requires both --tls-cert and --tls-key"),
    ):
        with pytest.raises(InputError, match=message):
            auth.load_credentials()
