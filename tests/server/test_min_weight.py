"""Edges below `min_weight` are stored and exclude hits, but no layer aggregates them."""

import random

import msgspec
import pytest

from nodekin import InvalidArgumentError, Node, Ref
from nodekin_server.store.maintenance import build_store
from tests.conftest import serve_and_connect
from tests.support.checkpoints import run_checkpoints_in_process
from tests.support.fixtures import assert_close, assert_same
from tests.support.reference_store import ReferenceStore, embed_stored_nodes

pytestmark = pytest.mark.each_client

MIN_WEIGHT = 4


def load_with_threshold(fixture, tables):
    return fixture.load(msgspec.structs.replace(tables, min_weight=MIN_WEIGHT))


def get_hit_ids(client, query, type_name):
    return {hit.id for hit in client.recommend([query], type_name, k=1000)[0]}


def assert_neighbors_are_excluded(client, reference):
    """Asserts that each node's hits are all the nodes of the other type to which it has no edge."""
    pairs = {key[1:] for key in reference.edges if key[0] != "follows"}
    user_ids, item_ids = (
        {node_id for type_name, node_id in reference.nodes if type_name == name} for name in ("user", "item")
    )
    for user_id in user_ids:
        expected = {item_id for item_id in item_ids if (user_id, item_id) not in pairs}
        assert get_hit_ids(client, Ref(user_id, "user"), "item") == expected
    for item_id in item_ids:
        expected = {user_id for user_id in user_ids if (user_id, item_id) not in pairs}
        assert get_hit_ids(client, Ref(item_id, "item"), "user") == expected


def test_stored_edges_of_any_weight_exclude_hits_through_writes_and_checkpoints(
    get_fixture, serve, tmp_path, monkeypatch
):
    run_checkpoints_in_process(monkeypatch)
    fixture = get_fixture("shop")
    reference = ReferenceStore()
    rng = random.Random(0)
    build_store(tmp_path / "store", fixture.model, load_with_threshold(fixture, fixture.tables))
    for round_index in range(4):
        with serve_and_connect(tmp_path / "store") as client:
            assert_neighbors_are_excluded(client, reference)
            pairs = [(str(rng.randrange(6)), str(rng.randrange(6))) for _ in range(30)]
            weights = [rng.choice([-2, 0, 3, 4, 5]) for _ in pairs]
            client.add_edges(pairs, relation="rated", weights=weights)
            client.remove_edges(pairs[:4], relation="rated")
            client.delete([Ref(str(round_index), "item")])
            client.upsert([Node(str(round_index), type="item")])
            for pair, weight in zip(pairs, weights):
                reference.add_edge("rated", *pair, weight)
            for pair in pairs[:4]:
                reference.remove_edge("rated", *pair)
            reference.delete_node("item", str(round_index))
            reference.upsert_node("item", str(round_index))
            assert_neighbors_are_excluded(client, reference)
            if round_index % 2:
                client.checkpoint()
    reference.edges = {
        key: weight for key, weight in reference.edges.items() if key[0] != "rated" or weight >= MIN_WEIGHT
    }
    expected = reference.compute_embeddings(fixture, tmp_path / "tables")
    with serve_and_connect(tmp_path / "store") as client:
        assert_same(embed_stored_nodes(client, list(expected)), expected)


def test_a_request_neighbor_below_the_threshold_is_excluded_but_not_aggregated(get_fixture, serve):
    fixture = get_fixture("shop")
    client = serve(fixture, msgspec.structs.replace(fixture.tables, min_weight=MIN_WEIGHT))

    def create_user(neighbors, weights):
        return Node(type="user", neighbors=neighbors, weights=weights, relations="rated")

    baseline_user = create_user(["1"], [5])
    all_ids = get_hit_ids(client, baseline_user, "item")
    for neighbor in ("2", Node("2", type="item")):
        for weight in (1, -1):
            user = create_user(["1", neighbor], [5, weight])
            assert get_hit_ids(client, user, "item") == all_ids - {"2"} != all_ids
            assert_close(*client.embed([user, baseline_user]))


def test_a_negative_weight_needs_a_threshold(get_fixture, serve):
    with pytest.raises(
        InvalidArgumentError, match="negative only in a relation with a positive --min-weight"
    ):
        serve(get_fixture("shop")).add_edges([("1", "1")], relation="rated", weights=[-1])
