"""Writes are atomic, are visible on return, and lead to the embeddings of a full build."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nodekin import (
    DeadlineExceededError,
    InvalidArgumentError,
    Node,
    NotFoundError,
    Ref,
    ResourceExhaustedError,
)
from nodekin_api import LocalClient
from nodekin_graph.embedder import Embedder
from nodekin_server.state import state
from nodekin_server.store import writer
from nodekin_server.store.maintenance import build_store
from nodekin_server.store.store import Store
from tests.conftest import serve_and_connect
from tests.support.fixtures import (
    assert_close,
    assert_same,
    export_by_id,
    generate_plain_graph,
    write_plain_tables,
)
from tests.support.index_checks import force_index_kind
from tests.support.pyg_reference import add_reverse_edges, embed_with_pyg
from tests.support.reference_store import embed_stored_nodes

pytestmark = pytest.mark.each_client

REFRESH_MODELS = ["sage", "gcn", "sage-lstm", "gps"]  # A refresh treats every other layer like one of these.
FEATURES, EDGES = generate_plain_graph()
NEW_FEATURES = np.linspace(-1, 1, 6, dtype=np.float32)


def test_upsert_returns_the_final_embedding_and_is_searchable_immediately(get_fixture, model_name, serve):
    fixture = get_fixture("plain", model_name)
    client = serve(fixture)
    result = client.upsert(
        [Node("ana", features=NEW_FEATURES, neighbors=["n0", "n5", "bo"]), Node("n7", features=-NEW_FEATURES)]
    )
    assert "ana" in [hit.id for hit in client.recommend(result[:1], k=100)[0]]
    features = FEATURES | {
        "ana": NEW_FEATURES,
        "n7": -NEW_FEATURES,
        "bo": fixture.model.manifest.encoders[0][0].centers,
    }
    expected = embed_with_pyg(
        fixture, features, add_reverse_edges([*EDGES, ("ana", "n0"), ("ana", "n5"), ("ana", "bo")])
    )
    assert_close(result, [expected["ana"], expected["n7"]])
    assert (result.created, result.model) == (2, fixture.model.id)
    client.flush()
    assert_close(client.embed([Ref(node_id) for node_id in expected]), list(expected.values()))
    assert (client.info().backlog, client.info().backlog_seconds) == (0, 0)


@pytest.mark.parametrize("model_name", REFRESH_MODELS)
def test_a_directed_edge_changes_only_its_target_and_downstream_nodes(
    get_fixture, model_name, serve, tmp_path
):
    features = dict(zip("abcd", FEATURES.values()))
    client = serve(get_fixture("directed", model_name), write_plain_tables(tmp_path, features, [("b", "c")]))
    previous_embeddings = client.embed([Ref(node_id) for node_id in features])
    client.add_edges([("a", "b")])
    client.flush()
    is_changed = (client.embed([Ref(node_id) for node_id in features]) != previous_embeddings).any(axis=1)
    assert is_changed.tolist() == [False, True, True, False]


@pytest.mark.parametrize("model_name", REFRESH_MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_three_directed_layers_equal_a_full_build_after_random_writes(
    get_fixture, model_name, serve, tmp_path, seed
):
    fixture, rng = get_fixture("directed", model_name), np.random.default_rng(seed)
    features, edges = dict(FEATURES), set(EDGES)
    client = serve(fixture)
    for edge_count in rng.choice([1, 3, 200], 30):
        pairs = list(map(tuple, rng.choice(list(features), (edge_count, 2)).tolist()))
        node_id, removed_edges = pairs[0][0], sorted(edges)[:: rng.integers(3, 50)]
        client.remove_edges(removed_edges)
        client.add_edges(pairs)
        edges = edges - set(removed_edges) | set(pairs)
        if rng.random() < 0.5:
            client.upsert([Node(node_id, features=features.setdefault(node_id, NEW_FEATURES) * 2)])
            features[node_id] = features[node_id] * 2
        else:
            client.delete([node_id])
            del features[node_id]
            edges = {edge for edge in edges if node_id not in edge}
    client.flush()
    expected = export_by_id(serve(fixture, write_plain_tables(tmp_path, features, edges)))
    assert_same(embed_stored_nodes(client, list(expected)), expected)
    client.checkpoint()
    assert_same(export_by_id(client), expected)


def test_only_the_nodes_that_depend_on_a_change_are_recomputed(get_fixture, serve, tmp_path, monkeypatch):
    features, _ = generate_plain_graph(1000)
    client = serve(
        get_fixture("plain"),
        write_plain_tables(tmp_path, features, [(f"n{index}", f"n{index + 1}") for index in range(999)]),
    )
    computed_nodes, compute_next_rows = [], Embedder.compute_next_rows

    def record_computed_nodes(*arguments):
        computed_nodes.extend(arguments[-1].tolist())
        return compute_next_rows(*arguments)

    monkeypatch.setattr(Embedder, "compute_next_rows", record_computed_nodes)
    client.add_edges([("n100", "n500")])
    client.flush()
    assert sorted(computed_nodes) == [99, 100, 100, 101, 499, 500, 500, 501]


@pytest.mark.parametrize("kind", ["exact", "ivf", "pq"])
def test_deleting_a_node_keeps_other_search_results_before_and_after_a_restart(
    get_fixture, tmp_path, monkeypatch, kind
):
    force_index_kind(monkeypatch, kind)
    fixture = get_fixture("plain")
    build_store(
        tmp_path / "store",
        fixture.model,
        fixture.load(write_plain_tables(tmp_path, *generate_plain_graph(8000, 20_000))),
    )

    def assert_search_is_exact(client):
        stored_embeddings = export_by_id(client)
        vectors = np.array(list(stored_embeddings.values()))
        for hits, query in zip(client.recommend(queries, k=1), queries):
            assert stored_embeddings["node", hits[0].id] @ query == pytest.approx(
                (vectors @ query).max(), abs=1e-4
            )
        assert sorted(hits.id for hits in client.recommend(queries[:1], k=9000)[0]) == sorted(
            node_id for _, node_id in stored_embeddings
        )
        with pytest.raises(NotFoundError):
            client.embed([Ref("10")])

    with serve_and_connect(tmp_path / "store") as client:
        assert client.info().types["node"].index == kind
        queries = client.upsert(
            [
                Node(node_id, features=NEW_FEATURES * scale)
                for node_id, scale in (("10", 30), ("20", -30), ("30", 20))
            ]
        )
        for _ in range(100):
            client.upsert([Node("30", features=NEW_FEATURES * 20)])
        client.delete(["10"])
        assert_search_is_exact(client)
    with serve_and_connect(tmp_path / "store") as client:
        assert_search_is_exact(client)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda client: client.upsert([Node("a"), Node("b", features=[1.0])]), "width"),
        (lambda client: client.upsert([Node("a"), Node("b", features=NEW_FEATURES * 1e30)]), "too large"),
        (lambda client: client.upsert([Node("a"), Node()]), "needs an id"),
        (lambda client: client.upsert([Node("a", neighbors=[Node()])]), "needs an id"),
        (lambda client: client.upsert([Ref("a")]), "takes Nodes"),
        (lambda client: client.upsert([Node("a" * 5000)]), "4096 bytes"),
        (lambda client: client.add_edges([("a", "b"), ("a", "")]), "1 to 4096"),
        (lambda client: client.add_edges([("a", "b")], weights=[np.nan]), "nan"),
        (lambda client: client.add_edges([("a", "b")], weights=[1, 1]), "1 edges"),
        (lambda client: client.add_edges([("a", "b")], types=("node", "film")), "unknown type"),
        (lambda client: client.add_edges(("ab", "cd")), "a pair"),
        (lambda client: client.delete([Ref("n1"), Ref("n2", "film")]), "unknown type"),
        (lambda client: client.delete("n1"), "`nodes` must be a list"),
    ],
)
def test_an_invalid_write_is_rejected_atomically(get_fixture, serve, write, message):
    client = serve(get_fixture("plain"))
    previous_info = client.info()
    with pytest.raises(InvalidArgumentError, match=message):
        write(client)
    assert client.info() == previous_info


def test_no_read_sees_a_partial_write(get_fixture, serve):
    client, stop_event = serve(get_fixture("plain")), threading.Event()
    node_ids = [f"g{index}" for index in range(20)]

    def collect_hit_counts():
        hit_counts = set()
        while not stop_event.is_set():
            hit_counts.add(len(client.recommend(np.ones((1, 8)), k=1000)[0]))
        return hit_counts

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(collect_hit_counts) for _ in range(3)]
        for _ in range(100):
            client.upsert([Node(node_id, neighbors=["n0"]) for node_id in node_ids])
            client.delete(node_ids)
        stop_event.set()
    assert set.union(*(future.result() for future in futures)) == {60, 80}


def test_concurrent_writes_and_flushes_are_all_applied(get_fixture, serve):
    fixture = get_fixture("plain")
    client, pairs = serve(fixture), [(f"n{index}", f"n{index * 7 % 60}") for index in range(60)]

    def add_edge_and_flush(pair):
        position = client.add_edges([pair]).position
        client.flush()
        return position

    with ThreadPoolExecutor(16) as pool:
        positions = list(pool.map(add_edge_and_flush, pairs))
    assert sorted(positions) == list(range(1, 61))
    assert_close(
        client.embed([Ref(node_id) for node_id in FEATURES]),
        list(embed_with_pyg(fixture, FEATURES, add_reverse_edges(EDGES + pairs)).values()),
    )


def test_info_shows_a_backlog_and_its_age(get_fixture, serve, monkeypatch):
    client, resume_event, original_refresh = (
        serve(get_fixture("plain")),
        threading.Event(),
        state.StoreState.refresh_rows,
    )
    monkeypatch.setattr(
        state.StoreState,
        "refresh_rows",
        lambda self, **options: resume_event.wait() and original_refresh(self, **options),
    )
    client.upsert([Node("n5", features=NEW_FEATURES)])
    time.sleep(0.1)
    info = client.info()
    resume_event.set()
    assert info.backlog > 0
    assert info.backlog_seconds >= 0.1


def test_a_full_log_rejects_writes_until_a_checkpoint(get_fixture, serve, monkeypatch):
    client = serve(get_fixture("plain"))
    client.upsert([Node("a")])
    monkeypatch.setattr(writer, "MAX_LOG_ENTRIES", 1)
    with pytest.raises(ResourceExhaustedError, match=r"1 writes await a checkpoint \(limit 1\).*retry"):
        client.upsert([Node("b")])
    client.checkpoint()
    assert client.upsert([Node("b")]).created == 1


def test_a_write_that_timed_out_is_not_stored_after_a_later_one(get_fixture, serve, monkeypatch):
    client, original_write = serve(get_fixture("plain")), Store.write
    resume_event, done_event = threading.Event(), threading.Event()
    # A LocalClient writes on the caller's thread, which cannot set the event until the call returns.
    max_delay_seconds = 0.4 if isinstance(client, LocalClient) else None

    def write_with_delayed_upserts(store, change, *arguments):
        if change.action != "upsert":
            return original_write(store, change, *arguments)
        try:
            resume_event.wait(max_delay_seconds)
            return original_write(store, change, *arguments)
        finally:
            done_event.set()

    monkeypatch.setattr(Store, "write", write_with_delayed_upserts)
    with pytest.raises(DeadlineExceededError):
        client.upsert([Node("n1", features=NEW_FEATURES)], timeout=0.3)
    client.delete(["n1"])
    resume_event.set()
    assert done_event.wait(30)
    with pytest.raises(NotFoundError):
        client.embed([Ref("n1")])
