"""Admission control, retries, and the limits on a request."""

import asyncio
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from nodekin import (
    AsyncClient,
    Client,
    DeadlineExceededError,
    InvalidArgumentError,
    Node,
    Ref,
    ResourceExhaustedError,
    UnavailableError,
)
from nodekin_graph.errors import ExhaustedError
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.engine.embed import Engine
from nodekin_server.rpc import scheduler
from nodekin_server.rpc.server import Settings, run_server
from tests.support.fuzzing import send_mutated_requests
from tests.support.polling import wait_until


class EmbedBarrier(threading.Event):
    """Blocks each call of `Engine.embed` until it is set, and records the calls."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.calls = []
        original_embed = Engine.embed_nodes

        def embed_after_barrier(*arguments):
            self.calls.append(arguments)
            self.wait(30)
            return original_embed(*arguments)

        monkeypatch.setattr(Engine, "embed_nodes", embed_after_barrier)


def test_calls_beyond_max_calls_are_rejected_and_retried(get_fixture, serve, monkeypatch):
    client = serve(get_fixture("plain"), max_calls=2)
    barrier = EmbedBarrier(monkeypatch)
    with ThreadPoolExecutor(3) as pool, Client(client.address, retries=0) as client_without_retries:
        blocked_calls = [pool.submit(client.embed, [Node()]) for _ in range(2)]
        wait_until(lambda: len(barrier.calls) == 2)
        with pytest.raises(ResourceExhaustedError):
            client_without_retries.add_edges([("a", "b")])
        # The blocked calls are released during the client's first backoff.
        monkeypatch.setattr("nodekin.connection.random.uniform", lambda *_: barrier.set() or 1)
        assert client.add_edges([("a", "b")]).created == 2
        assert [len(call.result()) for call in blocked_calls] == [1, 1]


def test_expired_or_cancelled_call_is_not_executed(get_fixture, serve, monkeypatch):
    admission = scheduler.AdmissionController(1)
    monkeypatch.setattr(scheduler, "MAX_EXTRA_PERMITS", 0)
    monkeypatch.setattr("nodekin_server.rpc.server.AdmissionController", lambda _: admission)
    client = serve(get_fixture("plain"))
    barrier = EmbedBarrier(monkeypatch)
    with ThreadPoolExecutor(1) as pool, grpc.insecure_channel(client.address) as channel:
        blocked_call = pool.submit(client.embed, [Node()])
        wait_until(lambda: barrier.calls)
        with pytest.raises((ResourceExhaustedError, DeadlineExceededError)):
            client.embed([Node()], timeout=0.1)
        wait_until(lambda: not admission.queue_length)
        cancelled_call = channel.unary_unary("/nodekin.v1.Nodekin/Embed").future(b"")
        wait_until(lambda: admission.queue_length)
        cancelled_call.cancel()
        channel.unary_unary("/nodekin.v1.Nodekin/Info")(b"")  # follows the cancellation on its connection
        barrier.set()
        blocked_call.result()
        wait_until(lambda: not admission.queue_length)
    client.embed([Node()])
    assert len(barrier.calls) == 2


def test_overloaded_queue_rejects_new_calls_and_is_served_in_order(monkeypatch):
    monkeypatch.setattr(scheduler, "OVERLOAD_QUEUE_LENGTH", 3)
    monkeypatch.setattr(scheduler, "OVERLOAD_WAIT_SECONDS", 0)
    monkeypatch.setattr(scheduler, "MAX_EXTRA_PERMITS", 0)
    admission = scheduler.AdmissionController(1)
    served_indexes = []

    def run_call(index):
        admission.acquire_permit(60)
        served_indexes.append(index)
        admission.release_permit()

    admission.acquire_permit(60)
    with ThreadPoolExecutor(3) as pool:
        for index in range(3):
            pool.submit(run_call, index)
            wait_until(lambda: admission.queue_length > index)  # noqa: B023
        with pytest.raises(ExhaustedError):
            admission.acquire_permit(60)
        admission.release_permit()
    assert served_indexes == [0, 1, 2]


def test_long_reads_cause_a_limited_number_of_extra_permits():
    admission = scheduler.AdmissionController(1)
    for _ in range(1 + scheduler.MAX_EXTRA_PERMITS):
        admission.acquire_permit(60)
    with pytest.raises(ExhaustedError):
        admission.acquire_permit(0.1)


def test_one_asyncio_gather_does_not_overload_a_server(get_fixture, serve):
    async def send_concurrent_embed_calls():
        async with AsyncClient(address, retries=0) as client:
            return await asyncio.gather(*(client.embed([Ref("n1")]) for _ in range(600)))

    address = serve(get_fixture("plain")).address
    assert len(asyncio.run(send_concurrent_embed_calls())) == 600


def test_only_reads_are_retried_if_the_server_is_unreachable(get_fixture, monkeypatch):
    with run_server(get_fixture("plain").model.directory) as server:
        backoffs = []
    monkeypatch.setattr("nodekin.connection.random.uniform", lambda *_: backoffs.append(1) or 0)
    with Client(server.address, retries=3) as client:
        for call, attempt_count in ((client.info, 4), (lambda: client.delete(["a"]), 1)):
            backoffs.clear()
            with pytest.raises(UnavailableError):
                call()
            assert len(backoffs) == attempt_count


def test_each_limit_in_info_is_enforced(get_fixture, serve):
    client = serve(get_fixture("plain"), message_bytes=1 << 20)
    limits = client.info().limits
    assert limits["k"] >= 10_000
    assert len(client.recommend([Node()], k=limits["k"])[0]) == 60
    assert client.embed([Node(neighbors=["n1"] * limits["neighbors"])]).any()
    for call in (
        lambda: client.recommend([Node()], k=limits["k"] + 1),
        lambda: client.embed([Node(neighbors=["n1"] * (limits["neighbors"] + 1))]),
        lambda: client.embed([Ref("x" * (limits["id_bytes"] + 1))]),
        lambda: client.embed([Node(neighbors=["x" * (limits["id_bytes"] + 1)])], skip_unknown=True),
        lambda: client.delete(["é" * limits["id_bytes"]]),
        lambda: client.embed_subgraph(np.ones((limits["nodes"] + 1, 0)), [[], []]),
        lambda: client.embed_subgraph(np.ones((limits["message_bytes"] // 20, 6)), [[], []]),
        lambda: client.embed_subgraph(np.ones((limits["message_bytes"] // 4, 6)), [[], []]),
    ):
        with pytest.raises(InvalidArgumentError):
            call()


def test_nesting_beyond_the_models_layers_does_not_change_the_embedding(get_fixture, serve):
    def create_nested_node(depth):
        node = Node(features=np.ones(6))
        for _ in range(depth):
            node = Node(features=np.ones(6), neighbors=[node])
        return [node]

    client = serve(get_fixture("plain"))
    np.testing.assert_allclose(
        client.embed(create_nested_node(5000)), client.embed(create_nested_node(3)), atol=1e-5
    )


@pytest.mark.parametrize(
    "message",
    [
        pb.RecommendRequest(nodes=pb.Nodes(count=1_000_000)),
        pb.RecommendRequest(nodes=pb.Nodes(count=1), targets=[0] * 100_000),
        pb.RecommendRequest(nodes=pb.Nodes(count=8000, features=[pb.Column(name="x", missing=True)] * 2000)),
        pb.RecommendRequest(nodes=pb.Nodes(links=pb.Links(sources=[0] * 200_000, targets=[0] * 200_000))),
        pb.RecommendRequest(nodes=pb.Nodes(count=8000), exclude=pb.IdLists(ids=["n1"] * 20_000)),
    ],
    ids=["empty nodes", "targets", "columns", "links", "excluded"],
)
def test_small_request_allocates_little_memory(get_fixture, serve, message):
    with grpc.insecure_channel(serve(get_fixture("plain")).address) as channel:
        tracemalloc.start()
        code = channel.unary_unary("/nodekin.v1.Nodekin/Recommend").future(message.SerializeToString()).code()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert code.name == ("OK" if message.exclude.ids else "INVALID_ARGUMENT")
    assert peak_bytes < 30 << 20


def test_queries_that_are_searched_in_chunks_get_the_same_hits(get_fixture, serve, monkeypatch):
    client = serve(get_fixture("plain"))
    queries = [Ref("n0"), Node(neighbors=["n2"]), Ref("n3"), Ref("n0")]
    option_sets = [{"exclude": ["n50"]}, {"among": [["n50", "n1"], ["n2", "n3"], [], ["n55"]]}, {"new": 1}]
    expected = [client.recommend(queries, **options) for options in option_sets]
    monkeypatch.setattr("nodekin_server.engine.recommend.MAX_EXCLUDED", 2)
    assert [client.recommend(queries, **options) for options in option_sets] == expected


def test_compressed_request_is_rejected(get_fixture):
    with (
        run_server(get_fixture("plain").model.directory, Settings()) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        request = pb.EmbedRequest(nodes=pb.Nodes(ids=["a" * 1000])).SerializeToString()
        call = channel.unary_unary("/nodekin.v1.Nodekin/Embed")
        assert call.future(request).code().name == "OK"
        assert call.future(request, compression=grpc.Compression.Gzip).code().name == "UNIMPLEMENTED"


def test_malformed_requests_do_not_affect_valid_ones(get_fixture, serve):
    codes = send_mutated_requests(serve(get_fixture("shop")).address, 1000)
    assert {"INVALID_ARGUMENT", "NOT_FOUND", "OK"} <= set(codes)
    assert set(codes) <= {"INVALID_ARGUMENT", "NOT_FOUND", "OK", "FAILED_PRECONDITION"}
