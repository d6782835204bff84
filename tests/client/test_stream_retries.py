"""A stream that fails before its first reply is retried like a unary read."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import grpc
import pytest

from nodekin import AsyncClient, Client, DeadlineExceededError, NotFoundError, Ref, UnavailableError
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import ERROR_REASON, SERVICE, ErrorReason
from tests.support.polling import wait_until

IDS = [f"n{index}" for index in range(30)]


class MockReplica:
    """Recommends each query's own id and exports IDS, but fails each call after `reply_limit` replies."""

    def __init__(self, reply_limit=None, status=grpc.StatusCode.UNAVAILABLE, fails_before_reading=False):
        self.reply_limit = reply_limit
        self.status = status
        self.fails_before_reading = fails_before_reading
        self.call_count = 0
        handlers = {
            method: grpc.stream_stream_rpc_method_handler(self.handle_call)
            for method in ("Export", "Recommend", "RecommendEach")
        }
        self.server = grpc.server(
            ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def handle_call(self, requests, context):
        self.call_count += 1
        if self.fails_before_reading:
            self.abort_call(context)
        for index, reply in enumerate(self.iterate_replies(requests)):
            if index == self.reply_limit:
                self.abort_call(context)
            yield reply.SerializeToString()

    def iterate_replies(self, requests):
        for request in requests:
            if request:  # the export request is empty
                yield pb.RecommendReply(
                    counts=[1], ids=pb.RecommendRequest.FromString(request).nodes.ids, scores=[1]
                )
            else:
                yield from (pb.ExportReply(ids=[node_id]) for node_id in IDS)

    def abort_call(self, context):
        context.set_trailing_metadata(((ERROR_REASON, ErrorReason.BACKEND_UNAVAILABLE.value),))
        context.abort(self.status, "the replica is stale")


@pytest.fixture
def start_replica():
    with ExitStack() as stack:

        def start_server(**options):
            replica = MockReplica(**options)
            stack.callback(replica.server.stop, 0)
            return replica

        yield start_server


def stream_recommendations(client, node_ids=IDS):
    return (hit.id for (hit,) in client.recommend_each(map(Ref, node_ids), timeout=30))


def stream_export(client):
    return (node_id for batch in client.export(timeout=30) for node_id in batch.ids)


STREAMS = [stream_recommendations, stream_export]


@pytest.mark.parametrize("fails_before_reading", [False, True])
@pytest.mark.parametrize("stream_ids", STREAMS)
def test_stream_fails_over_from_a_stale_replica(start_replica, connect, stream_ids, fails_before_reading):
    stale_replica = start_replica(reply_limit=0, fails_before_reading=fails_before_reading)
    client = connect([stale_replica.address, start_replica().address])

    def has_failed_over_repeatedly():
        assert list(stream_ids(client)) == IDS
        return stale_replica.call_count >= 6

    wait_until(has_failed_over_repeatedly)


# With no request after the failing one, no write races with the status, which grpc.aio would then mask.
@pytest.mark.parametrize("stream_ids", [partial(stream_recommendations, node_ids=IDS[:3]), stream_export])
def test_stream_is_not_retried_after_its_first_reply(start_replica, connect, stream_ids):
    replica, received_ids = start_replica(reply_limit=2), []
    with pytest.raises(UnavailableError, match="stale"):
        received_ids.extend(stream_ids(connect(replica.address)))
    assert received_ids == IDS[:2]
    assert replica.call_count == 1


@pytest.mark.parametrize("stream_ids", STREAMS)
def test_stream_retries_follow_the_limit_and_the_status(start_replica, connect, stream_ids):
    for status, error_class, expected_call_count in (
        (grpc.StatusCode.UNAVAILABLE, UnavailableError, 3),
        (grpc.StatusCode.NOT_FOUND, NotFoundError, 1),
    ):
        replica = start_replica(reply_limit=0, status=status)
        with pytest.raises(error_class, match="stale"):
            list(stream_ids(connect(replica.address, retries=2)))
        assert replica.call_count == expected_call_count


def test_node_that_arrives_during_a_retry_is_sent_once(start_replica):
    """The failed attempt is still waiting for the first node when the next attempt starts."""

    def iterate_nodes():
        wait_until(lambda: replica.call_count >= 2)
        replica.fails_before_reading = False
        yield from map(Ref, IDS)

    async def iterate_nodes_asynchronously():
        for node in await asyncio.to_thread(list, iterate_nodes()):
            yield node

    async def collect_async_hits():
        async with AsyncClient(replica.address) as client:
            return [hits async for hits in client.recommend_each(iterate_nodes_asynchronously(), timeout=30)]

    replica = start_replica(fails_before_reading=True)
    with Client(replica.address) as client:
        assert [hit.id for (hit,) in client.recommend_each(iterate_nodes(), timeout=30)] == IDS
    replica = start_replica(fails_before_reading=True)
    assert [hit.id for (hit,) in asyncio.run(collect_async_hits())] == IDS


def test_timeout_applies_while_the_first_node_is_pending(start_replica):
    with Client(start_replica().address) as client, pytest.raises(DeadlineExceededError):
        next(client.recommend_each((time.sleep(1) or Ref(node_id) for node_id in IDS), timeout=0.1))


@pytest.mark.parametrize("valid_count", [0, 1, 3])
def test_exception_from_the_node_iterator_follows_the_earlier_hits(start_replica, connect, valid_count):
    def iterate_nodes():
        yield from map(Ref, IDS[:valid_count])
        raise KeyError("from the caller")

    results = []
    with pytest.raises(KeyError, match="from the caller"):
        results.extend(connect(start_replica().address).recommend_each(iterate_nodes(), timeout=30))
    assert [hit.id for (hit,) in results] == IDS[:valid_count]


def test_stream_of_no_nodes_is_empty(start_replica, connect):
    assert list(connect(start_replica().address).recommend_each([], timeout=30)) == []
