"""The index suite, with the search on a device."""

import numpy as np
import pytest

from nodekin import Node, Ref
from nodekin_server.index import gpu_flat
from nodekin_server.index.search import Index
from nodekin_server.index.updater import IndexUpdater
from tests.support.fixtures import generate_plain_graph, write_plain_tables
from tests.support.index_checks import (
    FIRST_NODE,
    check_any_k,
    check_changes,
    check_filters,
    check_k_above_the_size,
    generate_clustered_vectors,
)

NODE_COUNT = 6000


@pytest.fixture(autouse=True)
def gpu_search(device):
    """Skips a test only if the runtime leaves the search to FAISS, and this FAISS has no GPU."""
    faiss = gpu_flat.faiss  # `device` may have replaced it with a fake
    has_gpu = hasattr(faiss, "StandardGpuResources") and faiss.get_num_gpus() > 0
    if not has_gpu and device.runtime.create_vector_index(1) is None:
        pytest.skip("this build of FAISS has no usable GPU")


@pytest.fixture(params=["dot", "cosine", "l2"])
def embeddings_and_index(request, device):
    embeddings = generate_clustered_vectors(FIRST_NODE + NODE_COUNT, 1)
    index = Index(FIRST_NODE, FIRST_NODE + NODE_COUNT, request.param)
    index.move_to(device.runtime, embeddings)
    assert index.flat, index.gpu_error
    return embeddings, index


def test_the_search_is_exact_for_any_k_and_under_filters(embeddings_and_index):
    for k, excluded_count in [(10, 0), (10, 3000), (2100, 0)]:
        check_any_k(*embeddings_and_index, k, excluded_count, min_recall=0.999)
    check_k_above_the_size(*embeddings_and_index)
    for fraction in (0.5, 0.01):
        check_filters(*embeddings_and_index, fraction, correlated=True, min_recall=0.999)


def test_the_search_reflects_changed_vectors(embeddings_and_index):
    embeddings, index = embeddings_and_index
    check_changes(embeddings, index, min_recall=0.999 if index.flat.is_current else 0.98)


def test_a_vector_is_found_after_its_device_write_fails(embeddings_and_index, monkeypatch):
    def raise_out_of_memory(*_):
        raise RuntimeError("out of memory")

    embeddings, index = embeddings_and_index
    monkeypatch.setattr(index.flat._vectors, "write_vectors", raise_out_of_memory)
    check_changes(embeddings, index)
    assert IndexUpdater(index).needs_rebuild


def test_a_served_store_omits_deleted_nodes_and_finds_new_nodes(get_fixture, serve, device, tmp_path):
    x, edges = generate_plain_graph(NODE_COUNT, 3 * NODE_COUNT)
    tables = write_plain_tables(tmp_path, x, edges)
    cpu_client, device_client = (
        serve(get_fixture("plain"), tables),
        serve(get_fixture("plain"), tables, device=device),
    )
    assert device_client.info().types["node"].index == "gpu", device_client.info().device_reason
    queries = [Ref(f"n{index}") for index in range(100, 130)]
    top_ids = [hit.id for hit in cpu_client.recommend(queries[:1], k=40)[0] if Ref(hit.id) not in queries]
    for client in (cpu_client, device_client):
        client.delete(top_ids)
        client.upsert([Node(f"new{index}", features=3 * x[f"n{index}"]) for index in range(400)])
        client.flush()
    actual, expected = (
        [[hit.score for hit in hits] for hits in client.recommend(queries)]
        for client in (device_client, cpu_client)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
