"""The refresh, the indexes and the checkpoints of a store whose writes keep many rows stale."""

import numpy as np
import pytest

from nodekin import DeadlineExceededError, Node, Ref
from nodekin.writes import build_edges_call
from nodekin_graph.device import CPU
from nodekin_server.codec.changes import decode_change
from nodekin_server.index.search import Index
from nodekin_server.index.tuning import compute_recall
from nodekin_server.state import state as state_module
from nodekin_server.state.state import StoreState
from nodekin_server.store.generations import Generation
from nodekin_server.store.maintenance import build_store
from nodekin_server.store.reader import load_state
from tests.support.fixtures import (
    assert_close,
    assert_same,
    export_by_id,
    generate_plain_graph,
    write_plain_tables,
)
from tests.support.index_checks import build_exclusions, force_index_kind, search_index
from tests.support.reference_store import embed_stored_nodes

NODE_COUNT = 5000


def generate_pairs(seed, node_count, pair_count):
    indexes = np.random.default_rng(seed).integers(node_count, size=(pair_count, 2)).tolist()
    return [(f"n{source}", f"n{target}") for source, target in indexes]


def add_edges(state, pairs):
    request = build_edges_call("AddEdges", pairs, None, None, None, None, None).requests[0]
    state.apply_change(decode_change("add_edges", request, state.graph.schema), state.position + 1)


def refresh_during_writes(state):
    for step, _ in enumerate(state.refresh_rows()):
        add_edges(state, generate_pairs(step, NODE_COUNT, 1))


@pytest.fixture
def indexed_state(get_fixture, tmp_path, monkeypatch):
    """A state with an approximate index, most of whose embeddings are stale."""
    force_index_kind(monkeypatch, "pq")
    fixture = get_fixture("plain")
    tables = write_plain_tables(tmp_path, *generate_plain_graph(NODE_COUNT, NODE_COUNT))
    build_store(tmp_path / "store", fixture.model, fixture.load(tables))
    state = load_state(Generation.read_current(tmp_path / "store"), CPU)[0]
    add_edges(state, generate_pairs(0, NODE_COUNT, 2 * NODE_COUNT))
    return state


def test_an_index_without_queries_stays_correct_and_is_updated_when_the_writes_pause(indexed_state):
    state, index = indexed_state, indexed_state.indexes.by_type[0][0]
    refresh_during_writes(state)
    assert len(index.pinned_nodes) > NODE_COUNT / 2
    embeddings = state.embeddings[:NODE_COUNT]
    queries, exclusions = embeddings[:200], build_exclusions(np.empty((200, 0), np.int64))
    actual, expected = (
        search_index(searched_index, embeddings, queries, 10, exclusions)
        for searched_index in (index, Index(0, NODE_COUNT, index.metric))
    )
    assert compute_recall(actual, expected).mean() >= 0.985
    list(state.refresh_rows())
    assert not state.indexes.has_pending


def test_a_queried_index_is_updated_during_writes(indexed_state):
    state, index = indexed_state, indexed_state.indexes.by_type[0][0]
    add_edges(state, [("n0", "new")])
    state.indexes.get_index(0, index.metric)
    refresh_during_writes(state)
    assert not state.indexes.has_pending


def test_a_bulk_refresh_equals_a_build(get_fixture, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(state_module, "MIN_BULK_NODES", 1)
    (features, edges), pairs = generate_plain_graph(300, 600), generate_pairs(0, 300, 600)
    client = serve(get_fixture("plain"), write_plain_tables(tmp_path, features, edges))
    client.add_edges(pairs)
    client.flush()
    expected = export_by_id(
        serve(get_fixture("plain"), write_plain_tables(tmp_path, features, {*edges, *pairs}))
    )
    assert_same(embed_stored_nodes(client, list(expected)), expected)


@pytest.mark.usefixtures("in_process_checkpoints")
def test_a_checkpoint_blocks_no_write_for_a_refresh_and_undoes_no_flush(
    get_fixture, serve, tmp_path, monkeypatch
):
    features, edges = generate_plain_graph(300, 600)
    client = serve(get_fixture("plain"), write_plain_tables(tmp_path, features, edges))
    all_edges, flush_results, new_embeddings, replay = set(edges), [], [], StoreState.replay_entries

    def write_during_replay(self, entries, **options):
        replay(self, entries, **options)
        pairs = generate_pairs(len(flush_results), 300, 200)
        all_edges.update(pairs)
        client.add_edges(pairs, timeout=10)
        node_id = f"new{len(flush_results) + 1}"
        features[node_id] = 2 * features[f"n{len(flush_results)}"]
        new_embeddings.append(client.upsert([Node(node_id, features=features[node_id])], timeout=10))
        try:
            client.flush(timeout=10 if len(flush_results) < 2 else 0.3)
        except DeadlineExceededError:
            flush_results.append("deferred")
        else:
            flush_results.append("done")

    monkeypatch.setattr(StoreState, "replay_entries", write_during_replay)
    client.checkpoint()
    monkeypatch.setattr(StoreState, "replay_entries", replay)
    # A flush that returned during the final replay would cover a write that is stale after the switch.
    assert flush_results == ["done", "done", "deferred"]
    assert_close(client.embed([Ref("new3")]), new_embeddings[-1])
    assert "new3" in [hit.id for hit in client.recommend(new_embeddings[-1], k=1000)[0]]
    client.flush()
    expected = export_by_id(serve(get_fixture("plain"), write_plain_tables(tmp_path, features, all_edges)))
    assert_same(embed_stored_nodes(client, list(expected)), expected)
