"""The options of `recommend` that concern a query's neighbors: exclusion, times and sessions."""

import numpy as np
import pytest

from nodekin import InvalidArgumentError, Node, Reason, Ref, reads
from nodekin_graph.ids import unpack_ids
from nodekin_server.codec.nodes import decode_queries
from nodekin_server.codec.recommend import decode_recommend_options
from nodekin_server.engine.retrieval import Retriever
from nodekin_server.rpc.coalescing import concatenate_nodes, is_batchable
from tests.support.fixtures import assert_close, generate_plain_graph, generate_shop_rows

ITEM_IDS = {str(index) for index in range(40)}


def get_excluded_items(client, query, **options):
    return ITEM_IDS - {hit.id for hit in client.recommend([query], "item", 100, **options)[0]}


@pytest.mark.parametrize(
    "relations", [True, False, [], ["rated"], ["viewed"], ["viewed", "rated", "follows"]]
)
def test_neighbors_are_excluded_by_relation(get_fixture, serve, relations):
    client, rows = serve(get_fixture("shop")), generate_shop_rows()
    names = {"rated", "viewed"} & set(rows if relations is True else relations or ())
    stored_ids = {row[1] for name in names for row in rows[name] if row[0] == "3"}
    session_ids = {item for item, name in [("1", "rated"), ("2", "viewed")] if name in names}
    session = {"neighbors": ["1", "2"], "relations": ["rated", "viewed"]}
    nested_options = session | {"neighbors": [Node("1", type="item"), Node("2", type="item")]}
    for query, expected_ids in [
        (Ref("3", "user"), stored_ids),
        (Node(type="user", **session), session_ids),
        (Node(type="user", **nested_options), session_ids),
        (Ref("3", "user").with_neighbors(**session), stored_ids | session_ids),
    ]:
        assert get_excluded_items(client, query, exclude_neighbors=relations) == expected_ids


def test_the_query_node_is_always_excluded(get_fixture, serve):
    client, (x, edges) = serve(get_fixture("directed")), generate_plain_graph()
    neighbor_ids = {node_id for edge in edges if "n20" in edge for node_id in edge}
    for relations, excluded_ids in [(False, {"n20"}), (["to"], neighbor_ids)]:
        hits = client.recommend([Ref("n20")], k=100, exclude_neighbors=relations)[0]
        assert {hit.id for hit in hits} == set(x) - excluded_ids


def test_an_unknown_relation_is_rejected(get_fixture, serve):
    client = serve(get_fixture("shop"))
    with pytest.raises(InvalidArgumentError, match=r"unknown relation 'buy'.*'rated'"):
        client.recommend([Ref("3", "user")], "item", exclude_neighbors=["buy"])
    with pytest.raises(InvalidArgumentError, match="must be a list"):
        client.recommend([Ref("3", "user")], "item", exclude_neighbors="rated")


def test_neighbors_keep_their_order_and_times_when_requests_are_coalesced(get_fixture):
    queries = [
        Node(neighbors=["n9", "n2", "n9"], times=[3, 1, 2]),
        Node(neighbors=["n5", "n4"]),
        Node(neighbors=["n1"], times="1970-01-01T00:01:00"),
    ]
    schema = get_fixture("plain").graph.schema
    requests = [reads.build_recommend_call([query], rerank=False).requests[0] for query in queries]
    assert all(map(is_batchable, requests))
    coalesced_nodes = concatenate_nodes([decode_queries(request, schema)[0] for request in requests])
    batched_request = reads.build_recommend_call(queries).requests[0]
    for nodes in coalesced_nodes, decode_queries(batched_request, schema)[0]:
        assert unpack_ids(nodes.neighbors.ids) == ["n9", "n2", "n9", "n5", "n4", "n1"]
        assert nodes.neighbors.rows.tolist() == [0, 0, 0, 1, 1, 2]
        np.testing.assert_array_equal(nodes.neighbors.times, [3, 1, 2, np.nan, np.nan, 60])
    assert decode_recommend_options(batched_request, schema).rerank
    assert not decode_recommend_options(requests[0], schema).rerank


def test_the_reason_of_a_nearest_neighbor_is_its_embedding_score(get_fixture, serve):
    client = serve(get_fixture("shop"))
    queries = [Ref("3", "user"), Ref("4", "user")]
    for hits in client.recommend(queries, "item", 3, explain=True):
        assert [hit.reason for hit in hits] == [Reason("embedding", {"embedding": hit.score}) for hit in hits]
    assert client.recommend(queries, "item")[0][0].reason is None
    assert client.recommend(queries, "item", explain=True, among=[]) == [[], []]


def test_queries_carry_their_stored_node_and_their_request_neighbors(get_fixture, serve, monkeypatch):
    client, original_retrieve, calls = serve(get_fixture("plain")), Retriever.retrieve_hits, []

    def record_queries(retriever, queries, *arguments):
        (links, times), ids = queries.get_neighbors(), retriever.state.graph.ids
        neighbors = list(zip(links.destinations.tolist(), ids.get_ids(links.neighbors), times.tolist()))
        calls.append((ids.get_ids(queries.stored_nodes[queries.stored_nodes >= 0]), neighbors))
        return original_retrieve(retriever, queries, *arguments)

    monkeypatch.setattr(Retriever, "retrieve_hits", record_queries)
    queries = [
        Node("n1", neighbors=["n9", "absent", "n2"], times=[3, 4, 1]),
        Ref("n3").with_neighbors(["n5"], times=7),
        Ref("n4").with_neighbors(["n7", "n6"], times=[8, 9]),
    ]
    client.recommend(queries, where=[None, {"x": {"is_null": False}}, None], skip_unknown=True)
    assert calls == [
        (["n4"], [(0, "n9", 3), (0, "n2", 1), (1, "n7", 8), (1, "n6", 9)]),
        (["n3"], [(0, "n5", 7)]),
    ]


@pytest.mark.parametrize("model", ["sage", "gcn", "gat"])
def test_a_session_that_repeats_an_aggregated_neighbor_changes_nothing(get_fixture, serve, model):
    """The graph has `max_neighbors=4`, so this also covers the degrees of truncated lists and a self-edge."""
    client = serve(get_fixture("directed", model))
    refs = [Ref(f"n{index}") for index in range(1, 59)]
    pairs = [
        (ref, ref.with_neighbors([explanation.neighbors[1].id]))
        for ref, explanation in zip(refs, client.explain(refs))
        if len(explanation.neighbors) > 1
    ]
    refs, sessions = zip(*pairs)
    assert_close(client.embed(sessions), client.embed(refs))
    assert_close(client.embed(sessions[-1:]), client.embed(refs[-1:]))


@pytest.mark.parametrize("model", ["sage", "gps"])
def test_a_session_is_aggregated_with_the_stored_neighbors(get_fixture, serve, model):
    client, (x, edges) = serve(get_fixture("plain", model)), generate_plain_graph()
    neighbor_ids = list({node_id for edge in edges if "n45" in edge for node_id in edge} - {"n45"})
    ref, session_ids = Ref("n45"), ["n59", "n2"]
    unseen_node = Node("n45", features=x["n45"], neighbors=neighbor_ids + session_ids)
    queries = [ref.with_neighbors([]), ref.with_neighbors(session_ids), Node(neighbors=[Node()]), ref]
    embeddings = client.embed([*queries, ref.with_neighbors(["absent"])], skip_unknown=True)
    assert_close(embeddings[[0, 3, 4]], client.embed([ref] * 3))
    assert_close(embeddings[1], client.embed([unseen_node])[0])
    assert not np.allclose(embeddings[1], embeddings[0], atol=1e-3)
    hit_lists = client.recommend([queries[1], unseen_node], k=100)
    assert [hit.id for hit in hit_lists[0]] == [hit.id for hit in hit_lists[1]]
    assert client.info().position == 0
    with pytest.raises(InvalidArgumentError, match="additional neighbors"):
        client.explain(queries[1:2])
