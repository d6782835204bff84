"""Recommendations, compared with an exact search over the exported embeddings."""

import numpy as np
import pytest

from nodekin import InvalidArgumentError, Node, Ref
from tests.support.fixtures import export_by_id, generate_plain_graph, generate_shop_rows

pytestmark = pytest.mark.each_client


def compute_exact_hits(client, query, type_name, k, excluded_ids=()):
    """Returns the `k` best pairs of an id and a score by dot product."""
    hits = [
        (node_id, float(embedding @ query))
        for (node_type, node_id), embedding in export_by_id(client).items()
        if node_type == type_name and node_id not in excluded_ids
    ]
    return sorted(hits, key=lambda hit: -hit[1])[:k]


def assert_hits_equal(hits, expected):
    assert [hit.id for hit in hits] == [node_id for node_id, _ in expected]
    assert [hit.score for hit in hits] == pytest.approx([score for _, score in expected], abs=1e-4)


@pytest.mark.parametrize("k", [1, 10, 10**6])
def test_hits_are_the_top_k_by_dot_product_excluding_the_node_and_its_neighbors(
    get_fixture, model_name, serve, k
):
    client = serve(get_fixture("plain", model_name))
    _, edges = generate_plain_graph()
    queries = [Node(neighbors=["n3", "n4"]), Ref("n0"), Node(id="n5", neighbors=[Node(id="n6")]), Node()]
    excluded_ids = [
        {"n3", "n4"},
        {node_id for edge in edges if "n0" in edge for node_id in edge},
        {"n5", "n6"},
        set(),
    ]
    for index, (vector, hits) in enumerate(zip(client.embed(queries), client.recommend(queries, k=k))):
        assert_hits_equal(hits, compute_exact_hits(client, vector, "node", k, excluded_ids[index]))
        assert_hits_equal(client.recommend([queries[index]], k=k)[0], [(hit.id, hit.score) for hit in hits])


def test_vectors_are_accepted_as_queries(get_fixture, serve):
    client, vectors = serve(get_fixture("shop")), np.random.default_rng(0).standard_normal((3, 8))
    for queries in (vectors, vectors.tolist()):
        for vector, hits in zip(vectors, client.recommend(queries, type="item", k=5), strict=True):
            assert_hits_equal(hits, compute_exact_hits(client, vector, "item", 5))
            assert {hit.type for hit in hits} == {"item"}


def test_an_id_is_excluded_only_within_its_type(get_fixture, serve):
    rows = generate_shop_rows()
    neighbor_ids = {row[1] for row in rows["rated"] + rows["viewed"] if row[0] == "3"}
    hits = serve(get_fixture("shop")).recommend([Ref("3", "user")], type="item", k=100)[0]
    assert {hit.id for hit in hits} == {row[0] for row in rows["items"]} - neighbor_ids


def test_directed_edges_exclude_hits_in_both_directions(get_fixture, serve):
    x, edges = generate_plain_graph()
    hits = serve(get_fixture("directed")).recommend([Ref("n20")], k=100)[0]
    assert {hit.id for hit in hits} == set(x) - {
        node_id for edge in edges if "n20" in edge for node_id in edge
    }


def test_hits_can_be_reserved_for_new_nodes(get_fixture, serve):
    client, vectors = serve(get_fixture("shop")), np.random.default_rng(0).standard_normal((9, 8))
    assert client.recommend(vectors, "item", 5, new=2) == client.recommend(vectors, "item", 5)  # no new nodes
    new_ids = [f"new{index}" for index in range(4)]
    client.upsert(
        [Node(node_id, type="item", features={"price": 100 + index}) for index, node_id in enumerate(new_ids)]
    )
    for vector, hits in zip(vectors, client.recommend(vectors, "item", 5, new=2, exclude=["new0"])):
        ranked_hits = compute_exact_hits(client, vector, "item", 99, ["new0"])
        reserved_hits = [hit for hit in ranked_hits if hit[0] in new_ids][:2]
        other_hits = [hit for hit in ranked_hits if hit not in reserved_hits][:3]
        assert_hits_equal(hits, [hit for hit in ranked_hits if hit in reserved_hits + other_hits])
    client.delete(["new1"], "item")
    for options in ({"where": {"price": {"lt": 103}}}, {"among": [*"0123456", "new0", "new2"]}):
        for hits in client.recommend(vectors, "item", 4, new=3, **options):
            assert (len(hits), {hit.id for hit in hits} & set(new_ids)) == (4, {"new0", "new2"})
    for invalid_count in (6, -1):
        with pytest.raises(InvalidArgumentError):
            client.recommend(vectors, "item", 5, new=invalid_count)
