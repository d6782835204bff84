"""Request coalescing, request streams, and the load that `nodekin bench` generates."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nodekin import (
    AsyncClient,
    InvalidArgumentError,
    Node,
    NodekinError,
    NotFoundError,
    Ref,
    ResourceExhaustedError,
)
from nodekin_server.rpc import coalescing
from nodekin_server.rpc.scheduler import AdmissionController
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.fixtures import assert_close
from tests.support.polling import wait_until

NODES = [
    *(Ref(str(index), "user") for index in range(4)),
    *(
        Node(type="user", features={"age": 20 + index}, neighbors=ids, relations="rated", weights=[2, index])
        for index, ids in enumerate([["1", "2"], ["3", "9"], ["4", "1"]])
    ),
    Node(type="item", features={"title": "red cup", "tags": ["a"]}),
    Node(type="user"),
    Node("5", type="item", neighbors=["7"], relations="viewed"),
]


def assert_same_hits(actual, expected):
    assert [(hit.id, hit.columns) for hit in actual] == [(hit.id, hit.columns) for hit in expected]
    assert_close([hit.score for hit in actual], [hit.score for hit in expected])


@pytest.mark.parametrize("model", ["gat", "sage-lstm", "graphormer"])
def test_coalesced_calls_get_the_same_results_as_single_calls(get_fixture, serve, monkeypatch, model):
    client = serve(get_fixture("shop", model))
    calls = [
        (node, options)
        for node in NODES
        for options in ({}, {"k": 3, "where": {"shelf": "top"}, "columns": ["price"]})
    ]
    calls += [
        (Ref("absent", "user"), {}),
        (Node(type="user", features={"age": "old"}), {}),
        (NODES[0], {"exclude": ["1"]}),
    ]

    def get_hits_or_error(node, options):
        try:
            return client.recommend([node], "item", **options)[0]
        except NodekinError as error:
            return error

    expected_results = [get_hits_or_error(*call) for call in calls]
    acquire, concatenate_nodes = AdmissionController.acquire_permit, coalescing.concatenate_nodes
    controllers, batch_sizes = [], []
    resume_event = threading.Event()

    def hold_first_permit(self, *arguments):
        response = acquire(self, *arguments)
        if not controllers:
            controllers.append(self)
            resume_event.wait(30)
        return response

    def record_batch_size(batches):
        batch_sizes.append(len(batches))
        return concatenate_nodes(batches)

    monkeypatch.setattr("nodekin_server.rpc.scheduler.STALL_SECONDS", 30)
    monkeypatch.setattr(AdmissionController, "acquire_permit", hold_first_permit)
    monkeypatch.setattr(coalescing, "concatenate_nodes", record_batch_size)
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        pool.submit(get_hits_or_error, *calls[0])
        wait_until(lambda: controllers)
        futures = [pool.submit(get_hits_or_error, *call) for call in calls]
        wait_until(
            lambda: controllers[0].queue_length + sum(future.done() for future in futures) == len(calls)
        )
        resume_event.set()
    for future, expected in zip(futures, expected_results):
        if isinstance(expected, NodekinError):
            assert repr(future.result()) == repr(expected)
        else:
            assert_same_hits(future.result(), expected)
    assert max(batch_sizes) >= 5
    assert (controllers[0].small_read_count, controllers[0].queue_length) == (0, 0)


def test_internal_error_in_a_batch_fails_all_of_its_calls(get_fixture, serve, monkeypatch):
    client = serve(get_fixture("shop"))
    monkeypatch.setattr(coalescing, "concatenate_nodes", lambda batches: 1 / 0)

    def get_status_name(_):
        try:
            return client.recommend(NODES[:1], "item", timeout=20) and "OK"
        except NodekinError as error:
            return error.code.name

    with ThreadPoolExecutor(16) as pool:
        error_names = wait_until(lambda: set(pool.map(get_status_name, range(64))) - {"OK"})
    assert error_names == {"INTERNAL"}
    assert get_status_name(0) == "OK"


def test_stream_replies_in_order_until_the_first_error(get_fixture, serve):
    client = serve(get_fixture("shop"))
    expected = client.recommend(NODES, "item", 4, columns=["shelf"])

    async def collect_async_stream():
        async def generate_nodes():
            for node in NODES:
                yield node

        async with AsyncClient(client.address) as async_client:
            with pytest.raises(InvalidArgumentError):
                _ = [hits async for hits in async_client.recommend_each([NODES[0], "bare"], "item")]
            return [
                hits
                async for hits in async_client.recommend_each(generate_nodes(), "item", 4, columns=["shelf"])
            ]

    for hit_lists in (
        list(client.recommend_each(iter(NODES), "item", 4, columns=["shelf"])),
        asyncio.run(collect_async_stream()),
    ):
        for actual, hits in zip(hit_lists, expected, strict=True):
            assert_same_hits(actual, hits)
    for invalid_node, error_class in ((Ref("absent", "user"), NotFoundError), ("bare", InvalidArgumentError)):
        stream = client.recommend_each([*NODES[:2], invalid_node, NODES[0]], "item")
        assert [len(next(stream)) for _ in range(2)] == [10, 10]
        with pytest.raises(error_class):
            next(stream)
    with pytest.raises(InvalidArgumentError, match="colour"):
        next(client.recommend_each(NODES, "item", colour="red"))


def test_stream_options_can_be_iterators(get_fixture, serve):
    client = serve(get_fixture("shop"))
    top_ids = [hit.id for hit in client.recommend(NODES[:1], "item", 3)[0]]
    hit_lists = client.recommend_each(NODES[:1] * 2, "item", 3, exclude=iter(top_ids), timeout=float("inf"))
    assert [len({hit.id for hit in hits} - set(top_ids)) for hits in hit_lists] == [3, 3]


def test_async_stream_raises_the_servers_error(get_fixture, serve):
    address = serve(get_fixture("shop")).address
    nodes = [*NODES[:1] * 5, Ref("absent", "user"), *NODES[:1] * 3000]

    async def run_streams():
        async with AsyncClient(address) as client:
            for _ in range(30):
                with pytest.raises(NotFoundError):
                    _ = [hits async for hits in client.recommend_each(nodes, "item")]

    asyncio.run(run_streams())


def test_idle_streams_use_at_most_half_of_the_call_slots(get_fixture, serve):
    client = serve(get_fixture("shop"), max_calls=4)
    end_event = threading.Event()

    def yield_one_node_and_wait():
        yield NODES[0]
        end_event.wait()

    streams = [client.recommend_each(yield_one_node_and_wait(), "item") for _ in range(3)]
    try:
        assert [len(next(stream)) for stream in streams[:2]] == [10, 10]
        with pytest.raises(ResourceExhaustedError, match="streams"):
            next(streams[2])
        assert client.info().dim
        streams[0].close()
        wait_until(lambda: is_stream_accepted(client))
    finally:
        end_event.set()


def is_stream_accepted(client):
    with suppress(ResourceExhaustedError):
        return list(client.recommend_each(NODES[:1], "item"))


def test_bench_reports_each_load_and_stores_nothing(get_fixture, serve, tmp_path):
    client = serve(get_fixture("shop"))
    command = f"bench --address {client.address} --seconds 0.3 --neighbors 3"
    output = run_cli_checked(
        f"{command} --for user --type item --batch 2 --callers 1 --callers 4 --rate 100 --json", tmp_path
    )
    loads = list(map(json.loads, output.splitlines()))
    assert [(load["load"], load["failed"]) for load in loads] == [
        ("1 waiting", {}),
        ("4 waiting", {}),
        ("100 a second", {}),
    ]
    assert all(
        0 < load["p50_ms"] <= load["p99_ms"] and load["nodes_per_second"] == 2 * load["calls_per_second"]
        for load in loads
    )
    assert "4 waiting on a stream: p50" in run_cli_checked(f"{command} --stream --callers 4", tmp_path)
    assert "--for must be" in run_cli(f"{command} --for nobody", tmp_path).stderr
    assert client.info().position == 0
