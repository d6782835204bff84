import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import psutil
import pytest

from nodekin import Client, Node, Ref
from nodekin_server.export import batches
from tests.support.polling import wait_until


class DnsHandler(socketserver.BaseRequestHandler):
    """Answers each A query with the server's `hosts`, and any other query with no records."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(0, 12) + 5]
        hosts = self.server.hosts if question[-4:-2] == b"\0\1" else []
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(hosts), 0, 0)
        records = [struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(host) for host in hosts]
        self.server.query_count += 1
        connection.sendto(header + question + b"".join(records), self.client_address)


@pytest.fixture
def dns(get_fixture, serve, monkeypatch):
    """A DNS server whose `target` names one nodekin server, on `service_port`."""
    monkeypatch.setattr("nodekin.connection.DNS_CHANNEL_MAX_AGE_SECONDS", 0.02)
    for variable in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(variable, raising=False)
    with socketserver.UDPServer(("127.0.0.1", 0), DnsHandler) as server:
        server.hosts, server.query_count = ["127.0.0.1"], 0
        server.service_port = int(serve(get_fixture("plain")).address.rpartition(":")[2])
        server.target = f"dns://127.0.0.1:{server.server_address[1]}/nodekin.test.:{server.service_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def call_until_resolved_again(dns, call, query_count=20):
    expected_query_count = dns.query_count + query_count
    wait_until(lambda: call() and dns.query_count >= expected_query_count)


def test_client_uses_an_added_replica_and_drops_a_removed_one(get_fixture, serve, dns, connect):
    client, added_fixture = connect(dns.target), get_fixture("plain", "gat")
    assert client.info().model == get_fixture("plain").model.id
    serve(added_fixture, host="127.0.0.2", port=dns.service_port)
    dns.hosts = ["127.0.0.1", "127.0.0.2"]
    wait_until(lambda: client.info().model == added_fixture.model.id, 20)
    dns.hosts = ["127.0.0.2"]
    wait_until(lambda: {client.info().model for _ in range(20)} == {added_fixture.model.id}, 20)


def test_client_keeps_its_connection_while_the_name_does_not_resolve(dns, connect):
    client = connect(dns.target, retries=0)
    client.info()
    dns.hosts = []
    call_until_resolved_again(dns, lambda: client.delete(["absent"]), query_count=4)
    assert client.info().has_store


def test_export_outlives_the_channel_max_age_and_old_connections_close(dns, connect, monkeypatch):
    def count_connections():
        remote_addresses = [connection.raddr for connection in psutil.Process().net_connections()]
        return sum(address[1] == dns.service_port for address in remote_addresses if address)

    monkeypatch.setattr(batches, "BATCH_BYTES", 1000)
    client = connect(dns.target, retries=0)
    export = client.export()
    first_batch = next(export)
    call_until_resolved_again(dns, client.info)
    assert len(first_batch.ids) < sum(len(batch.ids) for batch in (first_batch, *export)) == 60
    wait_until(lambda: client.info() and count_connections() <= 3, 20)  # current, replacement, retired


def test_streams_and_concurrent_writes_survive_channel_replacement(dns):
    def write_nodes(thread_index):
        call_until_resolved_again(dns, lambda: client.upsert([Node(f"new-{thread_index}")]).size, 40)

    queries = SimpleQueue()
    with Client(dns.target, retries=0) as client, ThreadPoolExecutor(4) as executor:
        stream = client.recommend_each(iter(queries.get, None))
        queries.put(Ref("n1"))
        assert len(next(stream)) == 10
        list(executor.map(write_nodes, range(4)))
        queries.put(Ref("new-3"))
        queries.put(None)
        assert [len(hits) for hits in stream] == [10]
