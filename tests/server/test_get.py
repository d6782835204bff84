"""`get` reads back stored values and edges, in pages that neither repeat nor skip."""

import asyncio
from unittest.mock import Mock

import numba
import pytest

from nodekin import AsyncClient, FailedPreconditionError, InvalidArgumentError, Node, Ref
from nodekin.records import start_paged_read
from nodekin_api import LocalClient
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec import records
from nodekin_server.mutable_graph import edge_pages
from tests.support.fixtures import generate_plain_graph
from tests.support.reference_store import ENDS
from tests.support.timed_shop import build_timed_shop, get_all_records

pytestmark = pytest.mark.usefixtures("in_process_checkpoints")


@pytest.mark.parametrize("page_size", [1, 7, 2000])
def test_every_edge_is_returned_with_its_weight_and_times(get_fixture, tmp_path, monkeypatch, page_size):
    monkeypatch.setattr(records, "MAX_PAGE_SIZE", page_size)
    store, reference = build_timed_shop(get_fixture("shop"), tmp_path)
    with LocalClient(store) as client:
        client.add_edges([("1", "2")] * 20, relation="rated", times=range(20, 0, -1), weights=[1] * 20)
        for time in range(1, 21):
            reference.add_event("rated", "1", "2", time)
        actual = get_all_records(client)
    expected = {node: [] for node in reference.nodes}
    for key, weight in reference.edges.items():
        times = sorted(time for event_key, time in reference.events if event_key == key)
        endpoints = list(zip(ENDS[key[0]], key[1:]))
        for node, (type_name, node_id) in (endpoints, endpoints[::-1]):
            expected[node].append((node_id, type_name, key[0], weight, max(times, default=None), times, None))
    assert {node: sorted(record.neighbors) for node, record in actual.items()} == {
        node: sorted(neighbors) for node, neighbors in expected.items()
    }


@pytest.mark.each_client
def test_values_are_returned_and_an_absent_node_is_none(get_fixture, serve):
    client = serve(get_fixture("shop"))
    features = {"title": "cup", "tags": ["a", "b"], "price": 2**60 + 1, "added": "2024-05-06T00:00:00Z"}
    client.upsert([Node("new", type="item", features=features, neighbors=["1"], relations="viewed")])
    client.delete(["3"], "item")
    record, *missing_records = client.get(["new", Ref("new", "user"), 3, ""], "item")
    assert missing_records == [None] * 3
    assert record[:3] == ("new", "item", features | {"brand": None, "shelf": None})
    assert [neighbor[:3] for neighbor in record.neighbors] == [("1", "user", "viewed")]
    assert client.get([Ref("new", "item")] * 300, neighbors=False) == [record._replace(neighbors=[])] * 300
    assert client.get([]) == []
    with pytest.raises(InvalidArgumentError, match="a type is needed"):
        client.get(["1"])
    with pytest.raises(InvalidArgumentError, match="`page_token` is 'zz'"):
        client._transport.send("Get", pb.GetRequest(ids=["1"], types=["item"], page_token="zz"), 10)


@pytest.mark.parametrize("page_size", [3, 2000])
def test_a_directed_graph_returns_both_directions(get_fixture, serve, monkeypatch, page_size):
    async def get_records(ids):
        async with AsyncClient(client.address) as async_client:
            return await async_client.get(ids)

    monkeypatch.setattr(records, "MAX_PAGE_SIZE", page_size)
    client = serve(get_fixture("directed"))
    x, edges = generate_plain_graph()
    for record in asyncio.run(get_records(list(x))):
        expected = [(target, "out") for source, target in edges if source == record.id]
        expected += [(source, "in") for source, target in edges if target == record.id]
        assert sorted((neighbor.id, neighbor.direction) for neighbor in record.neighbors) == sorted(expected)
        assert record.features["x"] == x[record.id].tolist()


def test_writes_and_a_checkpoint_between_pages_neither_repeat_nor_skip_an_edge(get_fixture, tmp_path):
    store, _ = build_timed_shop(get_fixture("shop"), tmp_path)
    stable_pairs = [(f"stable-{index}", "hub") for index in range(100)]
    with LocalClient(store) as client:
        client.add_edges(stable_pairs, relation="rated")
        paged_read, page_count = start_paged_read(["hub"], "item", True), 0
        while request := paged_read.build_request():
            request.page_size = 20
            reply = client._transport.send("Get", request, 10)
            assert len(reply.records[0].neighbor_ids) <= 20
            paged_read.add_reply(reply)
            page_count += 1
            # Every edge crosses `min_weight`, and other edges enter and leave the list.
            client.add_edges(stable_pairs, relation="rated", weights=[1 + 4 * (page_count % 2 == 0)] * 100)
            client.add_edges([(f"{page_count}-{index}", "hub") for index in range(9)], relation="rated")
            client.delete([f"{page_count - 1}-{index}" for index in range(9)], "user")
            if page_count == 2:
                client.checkpoint()
        ids = [neighbor.id for neighbor in paged_read.records[0].neighbors]
        assert page_count >= 5
        assert len(ids) == len(set(ids))
        assert set(ids) >= {user for user, _ in stable_pairs}

        paged_read = start_paged_read(["hub", "1"], "item", True)
        (request := paged_read.build_request()).page_size = 20
        paged_read.add_reply(client._transport.send("Get", request, 10))
        client.delete(["hub"], "item")
        paged_read.add_reply(client._transport.send("Get", paged_read.build_request(), 10))
        assert paged_read.records == [None, *client.get(["1"], "item")]


def test_a_model_without_a_store_rejects_get(get_fixture):
    with (
        LocalClient(get_fixture("shop").model.directory) as client,
        pytest.raises(FailedPreconditionError, match="requires a store"),
    ):
        client.get(["1"], "item")


def test_the_kernel_of_get_is_loaded_before_the_first_call(store, monkeypatch):
    kernel = Mock(wraps=edge_pages._find_entries)
    monkeypatch.setattr(edge_pages, "_find_entries", kernel)
    with LocalClient(store) as client:
        assert kernel.called
        client.get(["1"], "item")
    assert len({tuple(map(numba.typeof, call.args)) for call in kernel.call_args_list}) == 1
