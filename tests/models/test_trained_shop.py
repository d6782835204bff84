"""End-to-end tests of a model with default settings, trained on the planted shop."""

import json

import msgspec
import numpy as np
import pytest

from nodekin import Node, Ref
from nodekin_graph.model.directory import Model
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.fixtures import assert_close, assert_same, export_by_id
from tests.support.synthetic_graphs import GROUP_COUNT, write_planted_shop

TABLE_OPTIONS = "--nodes item=items.csv --nodes user=users.csv --edges user:item=bought.csv"


@pytest.fixture(scope="module")
def shop_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    write_planted_shop(directory)
    output = run_cli_checked(f"train {TABLE_OPTIONS} --split part --dim 32 --out model", directory)
    assert all(text in output for text in ("unseen user, 3 edges", "EASE", "The model "))
    run_cli_checked(f"build model {TABLE_OPTIONS} --out store", directory)
    return directory


def get_node_indices(hits):
    return np.array([int(hit.id[1:]) for hit in hits])


def test_an_unseen_node_gets_hits_from_its_group_or_popular_items_if_isolated(shop_directory):
    with serve_and_connect(shop_directory / "store") as client:
        group_hits, default_hits = client.recommend(
            [Node(type="user", neighbors=["i53", "i73"]), Node(type="user")], "item"
        )
        assert (get_node_indices(group_hits) % GROUP_COUNT == 3).all()
        assert np.median(get_node_indices(default_hits) // GROUP_COUNT) <= 3  # popularity rank, of 40
        user_hits = client.recommend([Node(type="item", features={"kind": "kind4"})], "user")[0]
        assert (get_node_indices(user_hits) % GROUP_COUNT == 4).all()


def test_a_new_item_is_recommended_only_to_its_group(shop_directory, tmp_path):
    run_cli_checked(f"backup store --out {tmp_path / 'store'}", shop_directory)
    with serve_and_connect(tmp_path / "store") as client:
        client.upsert([Node("new", type="item", features={"kind": "kind4"})])
        users = [Node(type="user", neighbors=[f"i{group}", f"i1{group}"]) for group in (4, 5)]
        # A group has 38 other items, so any further hit is from another group.
        same_group_hits, other_group_hits = (
            client.recommend([user], "item", k)[0] for user, k in zip(users, (39, 38))
        )
    assert ["new" in [hit.id for hit in hits] for hits in (same_group_hits, other_group_hits)] == [
        True,
        False,
    ]


def test_known_ids_use_their_learned_vectors_in_requests_and_writes(shop_directory, tmp_path):
    (tmp_path / "items.csv").write_text("id,kind\ni0,kind0\nother,kind0\n")
    run_cli_checked(f"build {shop_directory / 'model'} --nodes item=items.csv --out store", tmp_path)
    nodes = [Node(node_id, type="item", features={"kind": "kind0"}) for node_id in ("i0", "other")]
    with serve_and_connect(tmp_path / "store") as client:
        stored_embeddings = client.embed([Ref("i0", "item"), Ref("other", "item")])
        assert not np.allclose(*stored_embeddings, atol=1e-2)
        assert_close(client.embed(nodes), stored_embeddings)
        assert_close(client.embed_subgraph({"kind": ["kind0"]}, [[], []], type="item"), stored_embeddings[1:])
        assert_close(client.upsert(nodes), stored_embeddings)
        client.delete(["i0"], "item")
        assert_close(client.upsert(nodes), stored_embeddings[[1, 1]])  # the deletion erased its vector


def test_another_graph_with_the_same_ids_requires_the_new_graph_option(shop_directory, tmp_path):
    write_planted_shop(tmp_path, seed=1)  # other purchases in the same shop
    run_cli_checked(f"build {shop_directory / 'model'} {TABLE_OPTIONS} --out later", tmp_path)
    write_planted_shop(tmp_path, seed=1, shuffled=True)
    for command in ("build MODEL --out store", "export MODEL --out out.parquet", "evaluate MODEL"):
        result = run_cli(
            f"{command.replace('MODEL', str(shop_directory / 'model'))} {TABLE_OPTIONS}", tmp_path
        )
        assert (result.returncode, "--new-graph" in result.stderr) == (1, True)
    run_cli_checked(f"build {shop_directory / 'model'} {TABLE_OPTIONS} --new-graph --out store", tmp_path)
    with serve_and_connect(tmp_path / "store") as client:
        embedding_with_id, embedding_without_id = client.embed([Node("i0", type="item"), Node(type="item")])
        previous_embeddings = export_by_id(client)
        assert client.checkpoint().model != Model.open(shop_directory / "model").id
        assert_same(export_by_id(client), previous_embeddings)
    assert_close(embedding_with_id, embedding_without_id)


@pytest.mark.parametrize(
    ("options", "protocol"), [("--split part", "the model itself"), ("--time when", "retrains")]
)
def test_evaluate_retrains_unless_the_test_nodes_are_unseen(shop_directory, options, protocol):
    report = json.loads(
        run_cli_checked(
            f"evaluate model {TABLE_OPTIONS} {options} --seeds 2 --windows 2 --json", shop_directory
        )
    )
    assert protocol in report["how"]
    assert ("replay, first interactions" in report["trials"]) == ("--time" in options)
    if "--time" in options:
        assert "retrains" in report["replay"]["how"]
        scores = report["trials"]["replay, first interactions"]
        assert scores["model"]["recall"]["mean"] > 3 * scores["trending"]["recall"]["mean"]
    recalls = {
        method: scores["recall"]["mean"]
        for method, scores in report["trials"]["unseen user, 3 edges"].items()
    }
    assert list(recalls) == ["model", "embedding only", "popularity", "item-kNN", "EASE", "content"]
    assert recalls["model"] > 0.9 * recalls["EASE"] > 3 * recalls["popularity"]
    cold_start_scores = report["trials"]["ranking only unseen item, 0 edges"]
    assert cold_start_scores["model"]["recall"]["mean"] > 0.9 * cold_start_scores["content"]["recall"]["mean"]


def test_edges_below_min_weight_are_ignored_in_tables_requests_and_writes(get_fixture, serve):
    fixture = get_fixture("shop")
    client = serve(fixture, msgspec.structs.replace(fixture.tables, min_weight=4))
    edge_count = next(relation.count for relation in client.info().relations if relation.name == "rated")
    assert edge_count == np.count_nonzero(fixture.graph.edges[0].weights >= 4) > 0

    def create_user(neighbors, weights=None):
        return Node(type="user", neighbors=neighbors, weights=weights, relations="rated")

    embeddings = client.embed(
        [create_user(["1", "2"], [5, 3]), create_user(["1"]), create_user(["1", Node(type="item")], [4, 1])]
    )
    assert_close(embeddings, client.embed([create_user(["1"], [4])] * 3))
    assert client.add_edges([("ana", "1"), ("ana", "2")], relation="rated").edges_added == 2
    result = client.add_edges([("ana", "1"), ("ana", "2"), ("ana", "2")], relation="rated", weights=[2, 1, 5])
    assert (result.edges_added, result.edges_removed) == (0, 1)
