"""The approximate indexes of a served store keep their recall as new clusters of nodes arrive."""

import numpy as np
import pytest

from nodekin import Node, Ref
from nodekin_server.index import ivf
from nodekin_server.state import recall_monitor
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.fixtures import ModelFixture, export_by_id, write_plain_tables
from tests.support.index_checks import force_index_kind
from tests.support.polling import wait_until

OLD_COUNT, NEW_COUNT = 25_000, 2000
WIDTH = 24


def generate_clusters(prefix, node_count, cluster_count, scale, noise, seed):
    """Returns vectors by id, and edges that join nodes of one cluster."""
    rng = np.random.default_rng(seed)
    centers = scale * rng.standard_normal((cluster_count, WIDTH))
    vectors = centers[np.arange(node_count) % cluster_count] + noise * rng.standard_normal(
        (node_count, WIDTH)
    )
    targets = (np.arange(node_count) + cluster_count * rng.integers(1, 20, node_count)) % node_count
    edges = [(f"{prefix}{index}", f"{prefix}{target}") for index, target in enumerate(targets.tolist())]
    return {f"{prefix}{index}": vector for index, vector in enumerate(vectors)}, edges


@pytest.fixture(scope="module")
def clustered_fixture(tmp_path_factory):
    """A model whose embeddings have length 1, so that a node's best hits are in its cluster."""
    directory = tmp_path_factory.mktemp("clusters")
    tables = write_plain_tables(directory, *generate_clusters("old", OLD_COUNT, 100, 1, 0.2, 0))
    return ModelFixture.create(directory, tables, task="walk", normalize=True, layers=1, dim=32)


@pytest.fixture
def client(clustered_fixture, serve, monkeypatch, index_kind):
    run_checkpoints_in_process(monkeypatch)
    force_index_kind(monkeypatch, index_kind)
    client = serve(clustered_fixture)
    assert client.info().types["node"].index == index_kind
    return client


def add_clusters(client, noise):
    vectors, edges = generate_clusters("new", NEW_COUNT, 10, 1, noise, 1)
    client.upsert([Node(node_id, features=vector) for node_id, vector in vectors.items()])
    client.add_edges(edges)
    client.flush()


def measure_recall(client):
    """Compares the hits of the new nodes' embeddings with numpy's exact search."""
    embeddings = np.array(list(export_by_id(client).values()), np.float64)
    queries = client.embed([Ref(f"new{index}") for index in range(0, NEW_COUNT, 7)])
    thresholds = np.sort(np.asarray(queries) @ embeddings.T, axis=1)[:, -10:-9]
    scores = np.array([[hit.score for hit in hits] for hits in client.recommend(queries, k=10)])
    return np.mean(scores >= thresholds - 1e-6)


@pytest.mark.parametrize("index_kind", ["ivf", "pq"])
@pytest.mark.parametrize("noise", [0.6, 0.02])
def test_recall_holds_for_new_clusters_before_and_after_a_checkpoint(client, noise):
    add_clusters(client, noise)
    assert measure_recall(client) >= 0.98
    client.checkpoint()
    assert measure_recall(client) >= 0.98


@pytest.mark.parametrize("index_kind", ["ivf"])
def test_the_reported_recall_follows_the_live_index(client, monkeypatch):
    monkeypatch.setattr(ivf, "_add_codes", lambda *_: None)  # the inverted file loses every new vector
    monkeypatch.setattr(recall_monitor, "MAX_CPU_FRACTION", 1)
    assert client.info().types["node"].recall >= 0.98
    add_clusters(client, 0.6)
    wait_until(lambda: client.info().types["node"].recall < 0.9)
