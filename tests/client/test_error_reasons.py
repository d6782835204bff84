from contextlib import closing

import numpy as np
import pytest

from nodekin import Client, InvalidArgumentError, NodekinError, UnavailableError
from nodekin_graph import errors
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.rpc import dispatcher
from nodekin_server.rpc.forwarding import ForwardedError, Writer
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store import replica
from nodekin_server.store.store import Store
from tests.server.test_observability import fetch_page
from tests.support.polling import wait_until

MISLEADING_TEXT = "the server said: message larger than max; nothing was stored, and reads go on"
CASES = [
    (errors.WriteRejectedError("reworded"), "WRITE_REJECTED", 3),
    (errors.UnavailableError("reworded"), "BACKEND_UNAVAILABLE", 1),
    (errors.UnavailableError(MISLEADING_TEXT), "BACKEND_UNAVAILABLE", 1),
    (errors.ExhaustedError(MISLEADING_TEXT), "CAPACITY_EXCEEDED", 3),
    (errors.StateError(MISLEADING_TEXT), None, 1),
]


def test_write_retries_depend_on_the_reason_and_not_on_the_text(get_fixture, serve, connect, monkeypatch):
    def fail_write(*_):
        attempts.append(error)
        raise error

    address, attempts = serve(get_fixture("plain")).address, []
    client = connect(address, retries=2)
    monkeypatch.setattr(Store, "write", fail_write)
    for error, reason, attempt_count in CASES:
        with pytest.raises(NodekinError) as error_info:
            client.delete(["n1"])
        assert (error_info.value.reason, str(error_info.value)) == (reason, str(error))
        assert attempts.count(error) == attempt_count


def test_worker_forwards_the_writers_reason(get_fixture, serve, monkeypatch):
    def fail_write(*_):
        raise errors.WriteRejectedError("reworded")

    monkeypatch.setattr(Store, "write", fail_write)
    with closing(Writer(serve(get_fixture("plain")).address)) as writer:
        with pytest.raises(ForwardedError):
            writer.call("Delete", pb.DeleteRequest())
        monkeypatch.setattr(
            "nodekin_server.rpc.servicer.StoreService.Checkpoint",
            lambda *_: writer.call("Delete", pb.DeleteRequest()),
        )
        with pytest.raises(UnavailableError, match=r"^reworded$") as error_info:
            serve(get_fixture("plain")).checkpoint()
    assert error_info.value.reason == "WRITE_REJECTED"


def test_oversized_messages_are_invalid_arguments(get_fixture, serve, connect, monkeypatch):
    client = connect(serve(get_fixture("plain"), message_bytes=1 << 20).address)
    with pytest.raises(InvalidArgumentError, match=f"the server's limit is {1 << 20}"):
        client.embed_subgraph(np.ones((1 << 17, 6)), [[], []])
    monkeypatch.setattr(dispatcher, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(InvalidArgumentError, match="the reply has"):
        client.embed_subgraph(np.ones((100, 6)), [[], []])


def test_database_outage_is_reported_regardless_of_its_message(store, postgres, monkeypatch):
    def get_gauges():
        lines = fetch_page(server.metrics_address, "/metrics")[1].splitlines()
        return [f"nodekin_{name}_failing 1.0" in lines for name in ("log", "checkpoint")]

    monkeypatch.setattr(replica, "_LOG_UNAVAILABLE_MESSAGE", "reworded")
    settings = Settings(log_url=postgres.create_database(), metrics_port=0)
    with run_server(store, settings) as server, Client(server.address, retries=0) as client:
        assert get_gauges() == [False, False]
        postgres.crash()
        try:
            wait_until(lambda: client.info().warning)
            assert get_gauges() == [True, False]
            with pytest.raises(UnavailableError, match=r"^reworded") as error_info:
                client.delete(["1"], "user")
            assert error_info.value.reason == "WRITE_REJECTED"
        finally:
            postgres.start()
        wait_until(lambda: get_gauges() == [False, False])
