"""Idle and stalled calls cannot exhaust a server's call slots.

No result depends on elapsed time: a call counts as stalled only inside `treat_waiting_calls_as_stalled`,
and each step waits until the server has released the slots of the previous one.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nodekin import Client, Ref, ResourceExhaustedError
from nodekin_server.export.batches import EmbeddingBatch
from nodekin_server.rpc import call_slots, servicer
from nodekin_server.rpc.auth import AuthConfig, read_keys
from nodekin_server.rpc.call_slots import MAX_EXPORTS
from nodekin_server.rpc.server import Settings, run_server
from tests.support.polling import wait_until

KEY = "key-0123456789abcdef"
MAX_CALLS = 8
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
PUBLIC_METHODS = [
    REFLECTION,
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/inference.GRPCInferenceService/ServerLive",
]
SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING
BATCH_COUNT = 10
TIMEOUT_SECONDS = 120  # only a failing test reaches it


@pytest.fixture(autouse=True)
def long_timeouts(monkeypatch):
    """Raises the server's timeouts, so that none expires during a slow test."""
    for name in ("STALL_SECONDS", "EXPORT_QUEUE_SECONDS", "EXPORT_RELEASE_SECONDS"):
        monkeypatch.setattr(call_slots, name, TIMEOUT_SECONDS)
    monkeypatch.setattr(call_slots, "SWEEP_INTERVAL_SECONDS", 0.01)


@contextmanager
def treat_waiting_calls_as_stalled():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(call_slots, "STALL_SECONDS", 0)
        yield


@pytest.fixture
def wait_for_used_slots(monkeypatch):
    """A function that waits until the test's server has the given number of running handlers."""
    create_server, servers = grpc.server, []

    def record_server(*arguments, **options):
        servers.append(create_server(*arguments, **options))
        return servers[-1]

    monkeypatch.setattr(grpc, "server", record_server)
    # A client sees its call end before the handler returns, and grpcio has no public counter of handlers.
    return lambda handler_count: wait_until(lambda: servers[0]._state.active_rpc_count == handler_count)


@pytest.fixture
def open_idle_call():
    """A function that opens a call, which sends `messages` and then stays idle until the test ends."""
    with ExitStack() as stack:

        def open_call(address, method, messages=()):
            channel = stack.enter_context(grpc.insecure_channel(address))
            end_event = threading.Event()
            stack.callback(end_event.set)
            return channel.stream_stream(method)(itertools.chain(messages, iter(end_event.wait, True)))

        yield open_call


@pytest.fixture
def start_blocked_exports(monkeypatch):
    """A function that starts MAX_EXPORTS exports, reads one batch of each, and returns once all are blocked.

    Each batch is 1 MiB, and the clients' flow-control window is fixed at 64 KiB. By default gRPC grows the
    window from its estimate of the bandwidth-delay product, at times until it holds a whole export.
    """
    batch = EmbeddingBatch("node", ["a"], np.zeros((1, 1 << 18), np.float32))
    generated_indexes = []
    create_channel = grpc.insecure_channel

    def generate_batches(*_):
        for index in range(BATCH_COUNT):
            generated_indexes.append(index)
            yield batch

    def create_fixed_window_channel(target, options=()):
        return create_channel(target, [*options, ("grpc.http2.bdp_probe", 0)])

    def start_exports(client):
        exports = [client.export() for _ in range(MAX_EXPORTS)]
        for export in exports:
            next(export)
        wait_until(lambda: generated_indexes.count(1) == MAX_EXPORTS)
        return exports

    monkeypatch.setattr(servicer, "iterate_store_batches", generate_batches)
    monkeypatch.setattr(grpc, "insecure_channel", create_fixed_window_channel)
    return start_exports


def count_open_calls(calls):
    return sum(not call.done() for call in calls)


def assert_call_succeeds(address, **options):
    with Client(address, retries=0, **options) as client:
        assert client.embed([Ref("n1")], timeout=TIMEOUT_SECONDS).any()


def count_remaining_batches(export):
    """Reads `export` to its end. Returns None if the server has cancelled it."""
    try:
        return sum(1 for _ in export)
    except ResourceExhaustedError:
        return None


def assert_one_export_was_cancelled(exports):
    batch_counts = list(map(count_remaining_batches, exports))
    assert (batch_counts.count(None), batch_counts.count(BATCH_COUNT - 1)) == (1, MAX_EXPORTS - 1)


@pytest.mark.parametrize(
    ("method", "messages"), [*((name, []) for name in PUBLIC_METHODS), (REFLECTION, [b""])]
)
def test_idle_public_calls_get_a_quarter_of_the_slots(
    get_fixture, serve, open_idle_call, wait_for_used_slots, method, messages
):
    auth = AuthConfig(read_keys(f"read:{KEY}", ""))
    address = serve(get_fixture("plain"), max_calls=MAX_CALLS, auth=auth).address
    calls = []
    for call_count in range(1, 2 * MAX_CALLS + 1):
        calls.append(open_idle_call(address, method, messages))
        for _ in messages:
            next(calls[-1])
        wait_until(lambda: count_open_calls(calls) <= MAX_CALLS // 4)
        wait_for_used_slots(min(call_count, MAX_CALLS // 4))
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.CANCELLED}
    assert_call_succeeds(address, api_key=KEY)
    with grpc.insecure_channel(address) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == SERVING


def test_idle_reflection_stream_is_cancelled_but_health_watchers_are_not(
    get_fixture, open_idle_call, wait_for_used_slots
):
    with (
        run_server(get_fixture("plain").model.directory, Settings(max_calls=MAX_CALLS)) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub, watchers = health_pb2_grpc.HealthStub(channel), []
        for _ in range(2 * MAX_CALLS):
            watchers.append(stub.Watch(health_pb2.HealthCheckRequest(), TIMEOUT_SECONDS))
            assert next(watchers[-1]).status == SERVING
            wait_for_used_slots(0)
        with treat_waiting_calls_as_stalled():
            wait_until(open_idle_call(server.address, REFLECTION).done)
        server.health.set_ready(False)
        assert [next(watcher).status for watcher in watchers] == [NOT_SERVING] * len(watchers)


def test_watchers_that_disconnect_during_a_status_change_do_not_block_the_server(get_fixture):
    with (
        run_server(get_fixture("plain").model.directory) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = health_pb2_grpc.HealthStub(channel)
        for round_index in range(20):
            watchers = [stub.Watch(health_pb2.HealthCheckRequest(), TIMEOUT_SECONDS) for _ in range(16)]
            for watcher in watchers:
                next(watcher)
            thread = threading.Thread(target=server.health.set_ready, args=[round_index % 2], daemon=True)
            thread.start()
            for watcher in watchers:
                watcher.cancel()
            stub.Check(health_pb2.HealthCheckRequest(), TIMEOUT_SECONDS)
            thread.join(TIMEOUT_SECONDS)
            assert not thread.is_alive()


@pytest.mark.parametrize("method", ["Embed", "Upsert", "Export"])
def test_calls_without_a_message_are_cancelled_until_a_quarter_of_the_slots_is_free(
    get_fixture, serve, open_idle_call, wait_for_used_slots, method
):
    address = serve(get_fixture("plain"), max_calls=MAX_CALLS).address
    stream = open_idle_call(address, "/nodekin.v1.Nodekin/RecommendEach")
    calls = [open_idle_call(address, f"/nodekin.v1.Nodekin/{method}") for _ in range(MAX_CALLS - 1)]
    wait_for_used_slots(MAX_CALLS)
    max_idle_calls = MAX_CALLS * 3 // 4
    with treat_waiting_calls_as_stalled():
        wait_until(lambda: count_open_calls([stream, *calls]) <= max_idle_calls)
        wait_for_used_slots(max_idle_calls)
    assert_call_succeeds(address)
    assert count_open_calls([stream, *calls]) == max_idle_calls
    assert not stream.done()


def test_export_beyond_the_limit_cancels_one_stalled_export(get_fixture, serve, start_blocked_exports):
    client = serve(get_fixture("plain"))
    exports = start_blocked_exports(client)
    with treat_waiting_calls_as_stalled():
        assert len(list(client.export(timeout=TIMEOUT_SECONDS))) == BATCH_COUNT
    assert_one_export_was_cancelled(exports)


def test_exports_beyond_the_limit_wait_for_those_that_are_being_read(
    get_fixture, serve, start_blocked_exports, wait_for_used_slots
):
    client = serve(get_fixture("plain"))
    running_exports = start_blocked_exports(client)
    with ThreadPoolExecutor(2) as executor:
        queued_counts = executor.map(count_remaining_batches, [client.export() for _ in range(2)])
        wait_for_used_slots(MAX_EXPORTS + 2)
        assert list(map(count_remaining_batches, running_exports)) == [BATCH_COUNT - 1] * MAX_EXPORTS
        assert list(queued_counts) == [BATCH_COUNT] * 2


def test_stalled_exports_leave_a_slot_for_other_calls(
    get_fixture, serve, start_blocked_exports, wait_for_used_slots
):
    client = serve(get_fixture("plain"), max_calls=MAX_EXPORTS)
    exports = start_blocked_exports(client)
    with treat_waiting_calls_as_stalled():
        wait_for_used_slots(MAX_EXPORTS - 1)
    assert_call_succeeds(client.address)  # inside the block, its arrival could cancel a second export
    assert_one_export_was_cancelled(exports)
