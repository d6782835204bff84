"""Queries use cosine where no relation joins their type to the hits' type, unless `metric=` is given."""

import random

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nodekin import InvalidArgumentError, Node, Ref
from nodekin_server.store.generations import Generation
from tests.support.fixtures import export_by_id, generate_shop_rows, write_shop_tables
from tests.support.index_checks import force_index_kind


def compute_best_scores(client, query, type_name, metric, excluded_ids=()):
    embeddings = export_by_id(client)
    candidate_vectors = np.array(
        [vector for key, vector in embeddings.items() if key[0] == type_name and key[1] not in excluded_ids]
    )
    if metric == "dot":
        return np.sort(candidate_vectors @ np.asarray(query))[::-1][:10]
    distances = np.sort(
        cdist([query], candidate_vectors, {"cosine": "cosine", "l2": "euclidean"}[metric])[0]
    )[:10]
    return 1 - distances if metric == "cosine" else -distances


@pytest.fixture(params=["exact", "ivf"])
def client(request, get_fixture, serve, tmp_path, monkeypatch):
    rows, rng = generate_shop_rows(), random.Random(0)
    if request.param == "ivf":
        force_index_kind(monkeypatch, "ivf", max_exact_nodes=1000)
        rows["items"] += [
            (f"x{index}", *rng.choice(rows["items"][:40])[1:4], rng.uniform(1, 20), "2024-01-01", "top")
            for index in range(6000)
        ]
    client = serve(get_fixture("shop"), write_shop_tables(tmp_path / "tables", rows))
    has_cosine_index = (
        Generation.read_current(tmp_path / "store-0").checkpoint_path / "index-0-cosine.faiss"
    ).exists()
    assert (client.info().types["item"].index, has_cosine_index) == (request.param, request.param == "ivf")
    client.upsert(
        [Node(f"new{index}", type="item", features={"price": 1 + index / 20}) for index in range(300)]
    )
    client.flush()
    return client


def assert_scores_equal(hits, expected):
    np.testing.assert_allclose([hit.score for hit in hits], expected, atol=1e-4, rtol=1e-4)


def test_each_query_of_a_batch_gets_the_default_metric_of_its_type(client):
    queries = [Ref("1", "item"), Node(type="user", features={"age": 30}), Ref("new5", "item")] * 4
    embeddings = client.embed(queries)
    expected = [
        compute_best_scores(client, embeddings[0], "item", "cosine", {"1"}),
        compute_best_scores(client, embeddings[1], "item", "dot"),
        compute_best_scores(client, embeddings[2], "item", "cosine", {"new5"}),
    ]
    for query_count in (1, len(queries)):
        for hits, scores in zip(client.recommend(queries[:query_count], "item"), expected * 4):
            assert_scores_equal(hits, scores)
    assert_scores_equal(
        client.recommend(embeddings[:1], "item")[0], compute_best_scores(client, embeddings[0], "item", "dot")
    )
    follower = Node(type="user")  # users follow users, so their dot product predicts an edge
    assert_scores_equal(
        client.recommend([follower], "user")[0],
        compute_best_scores(client, client.embed([follower])[0], "user", "dot"),
    )


def test_an_explicit_metric_overrides_the_default(client):
    queries = [Node(type="item", features={"price": 3}), Node(type="user", features={"age": 30})]
    for metric in ("dot", "cosine", "l2"):
        expected = [compute_best_scores(client, query, "item", metric) for query in client.embed(queries)]
        for repeat_count in (1, 8):
            for hits, scores in zip(
                client.recommend(queries * repeat_count, "item", metric=metric), expected * repeat_count
            ):
                assert_scores_equal(hits, scores)
    with pytest.raises(InvalidArgumentError, match="metric"):
        client.recommend(queries, "item", metric="jaccard")
