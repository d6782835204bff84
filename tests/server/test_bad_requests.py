"""Invalid requests get a status and a message that identify the cause."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodekin import FailedPreconditionError, InvalidArgumentError, Node, NodekinError, NotFoundError, Ref
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect


@pytest.fixture(scope="module")
def clients(get_fixture, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stores")
    for name in ("shop", "plain"):
        build_store(directory / name, get_fixture(name).model, get_fixture(name).graph)
    with (
        serve_and_connect(directory / "shop") as shop_client,
        serve_and_connect(directory / "plain") as plain_client,
    ):
        yield {"shop": shop_client, "plain": plain_client}


def create_rating_user(weights):
    return Node(type="user", neighbors=["1"], relations="rated", weights=weights)


@pytest.mark.parametrize(
    ("fixture_name", "node", "message"),
    [
        ("plain", Node(features=[1.0, 2.0]), "2 numbers, but its width must be 6"),
        ("plain", Node(features=[np.nan] * 6), "NaN"),
        ("plain", Node(features=[3e38] * 6), "too large"),
        ("plain", Node(features={"y": 1}), "no column 'y'; its columns: 'x'"),
        ("plain", Node(features={"x": {"a": 1}}), "feature 'x'"),
        ("plain", Node(type="nod"), "unknown type 'nod'; the types are 'node'"),
        ("plain", Node(neighbors="n1"), "must be a list"),
        ("plain", Node(neighbors=[1.5]), "string or an integer"),
        ("plain", Node(neighbors=["a\0b"]), "NUL"),
        ("plain", Node(neighbors=["n1"], weights=[2]), "trained without --weight"),
        ("plain", "n1", "a stored id is Ref"),
        ("shop", Node(), "a type is needed"),
        ("shop", Node(type="user", neighbors=["1"]), "several kinds of neighbor"),
        ("shop", Node(type="item", neighbors=[Ref("1", "item")]), "cannot have neighbors of type 'item'"),
        ("shop", Node(type="user", features={"age": "old"}), "feature 'age': 'old' is not a number"),
        ("shop", Node(type="user", features={"age": float("inf")}), "infinite"),
        ("shop", Node(type="item", features=[1.0]), "by name"),
        ("shop", create_rating_user([np.nan]), "weight is nan"),
        ("shop", create_rating_user([-1]), "weight is -1"),
        ("shop", create_rating_user([1, 2]), "1 neighbors, 2 weights"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_invalid_node_is_rejected_with_the_cause(clients, fixture_name, node, message):
    with pytest.raises(InvalidArgumentError, match=message) as error_info:
        clients[fixture_name].embed([node])
    assert error_info.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.recommend([Node()], k=0), "at least 1"),
        (lambda client: client.recommend([Node()], type="film"), "unknown type 'film'"),
        (lambda client: client.recommend(np.ones((1, 3))), "width 3"),
        (lambda client: client.recommend(np.full((1, 8), np.nan)), "NaN"),
        (lambda client: client.recommend(np.ones(8)), "shape"),
        (lambda client: client.embed(Node()), "`nodes` must be a list"),
        (
            lambda client: client.embed_subgraph(np.ones((2, 6)), [[0], [2]]),
            "edge_index holds rows from 0 to 2",
        ),
        (lambda client: client.embed_subgraph(np.ones((2, 6)), [[0], [1]], [-1]), "targets"),
        (lambda client: client.embed_subgraph(np.ones((2, 6)), [[0, 1]] * 3), r"\[2, edges\]"),
        (lambda client: list(client.export("film")), "unknown type"),
    ],
)
def test_invalid_argument_is_rejected_with_the_cause(clients, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(clients["plain"])


@pytest.mark.parametrize("node", [Ref("07"), Node(neighbors=["n1", "07"]), Ref("07" + "9" * 4000)])
def test_unknown_id_is_not_found(clients, node):
    with pytest.raises(NotFoundError, match="unknown node id '07"):
        clients["plain"].embed([node])


def test_model_without_a_store_reports_that_it_has_none(get_fixture):
    with serve_and_connect(get_fixture("plain").model.directory) as client:
        with pytest.raises(FailedPreconditionError, match="no store"):
            client.recommend([Node()])
        with pytest.raises(NotFoundError, match="no store"):
            client.embed([Node(neighbors=["n1"])])


def generate_short_lists(strategy):
    return st.lists(strategy, max_size=3)


def generate_messages(message_class, **fields):
    return st.fixed_dictionaries({}, optional=fields).map(lambda values: message_class(**values))


rows = generate_short_lists(st.integers(0, 3))
ids = generate_short_lists(st.sampled_from(["1", "2", "", "\0"]))
types = generate_short_lists(st.sampled_from(["user", "item"]))
relations = generate_short_lists(st.sampled_from(["rated", "follows", ""]))
floats = generate_short_lists(st.floats(width=32))
matrices = generate_messages(pb.Matrix, width=st.integers(0, 2), values=floats, data=st.binary(max_size=8))
columns = generate_messages(
    pb.Column,
    name=st.sampled_from(["age", "tags", "added", "brand", "title", ""]),
    rows=rows,
    numbers=floats,
    texts=generate_short_lists(st.sampled_from(["", "1", "a|b", "2024-13-01"])),
    tags=generate_short_lists(generate_messages(pb.Tags, values=ids)),
    vectors=matrices,
)
node_messages = generate_messages(
    pb.Nodes,
    count=st.integers(0, 3),
    types=types,
    ids=ids,
    stored=generate_short_lists(st.booleans()),
    features=generate_short_lists(columns),
    neighbors=generate_messages(
        pb.Neighbors,
        ids=ids,
        counts=rows,
        types=types,
        relations=relations,
        weights=floats,
        packed_ids=ids.map("\0".join),
    ),
    links=generate_messages(pb.Links, sources=rows, targets=rows, relations=relations, weights=floats),
    degrees=generate_short_lists(st.integers(-2, 9)),
)


@given(st.lists(node_messages, min_size=10, max_size=10), rows, st.booleans())
def test_arbitrary_requests_cause_no_internal_error_and_affect_no_other_call(
    clients, messages, targets, skip_unknown
):
    client = clients["shop"]
    valid_nodes = [Ref("1", "user"), Node(type="item")]
    expected = client.recommend(valid_nodes, "item")
    with grpc.insecure_channel(client.address) as channel, ThreadPoolExecutor(1) as pool:
        concurrent_call = pool.submit(client.recommend, valid_nodes, "item")
        for nodes in messages:
            if not nodes.types:
                nodes.types.append("user")
            request = pb.RecommendRequest(
                nodes=nodes, targets=targets, skip_unknown=skip_unknown, type="item"
            )
            call = channel.unary_unary("/nodekin.v1.Nodekin/Recommend").future(request.SerializeToString())
            assert call.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
        assert concurrent_call.result() == expected


def test_internal_error_text_is_not_sent_to_the_caller(clients, monkeypatch):
    monkeypatch.setattr("nodekin_server.rpc.servicer.decode_queries", lambda *_: {}["secret"])
    with pytest.raises(NodekinError) as error_info:
        clients["plain"].embed([Node()])
    assert error_info.value.code == grpc.StatusCode.INTERNAL
    assert "secret" not in str(error_info.value)
