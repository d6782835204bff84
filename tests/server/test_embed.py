"""Embedding stored nodes, unseen nodes and subgraphs through a server."""

import datetime
from functools import partial

import numpy as np
import pytest

from nodekin import Node, Ref
from nodekin_models.recipe import TRANSFORMER_MODELS
from tests.conftest import serve_and_connect
from tests.support.fixtures import (
    ITEM_COLUMNS,
    WIDTH,
    assert_close,
    assert_same,
    export_by_id,
    generate_plain_graph,
    generate_shop_rows,
    write_shop_tables,
)
from tests.support.pyg_reference import add_reverse_edges, embed_with_pyg

pytestmark = pytest.mark.each_client

X, EDGES = generate_plain_graph()
UNSEEN_FEATURES = np.linspace(-1, 1, WIDTH, dtype=np.float32)


def test_stored_nodes_equal_pyg_and_the_export(get_fixture, model_name, serve):
    fixture = get_fixture("plain", model_name)
    client = serve(fixture)
    served_embeddings = dict(zip(X, client.embed([Ref(node_id) for node_id in X])))
    assert_same(served_embeddings, embed_with_pyg(fixture, X, add_reverse_edges(EDGES)))
    assert_same(
        export_by_id(client),
        {("node", node_id): embedding for node_id, embedding in served_embeddings.items()},
    )


@pytest.mark.parametrize("neighbors", [[], ["n0"], ["n1", "n7", "n59"]])
def test_an_unseen_node_aggregates_its_neighbors_and_does_not_change_them(
    get_fixture, model_name, serve, neighbors
):
    fixture = get_fixture("plain", model_name)
    client = serve(fixture)
    previous_embeddings = export_by_id(client)
    expected = embed_with_pyg(
        fixture,
        X | {"new": UNSEEN_FEATURES},
        add_reverse_edges(EDGES) + [(node_id, "new") for node_id in neighbors],
    )
    actual = client.embed([Node(features=UNSEEN_FEATURES, neighbors=neighbors)])
    assert (actual.dtype, actual.shape) == (np.float32, (1, 8))
    assert_close(actual[0], expected["new"])
    assert_same(export_by_id(client), previous_embeddings)


def test_neighbors_may_be_stored_or_inline(get_fixture, model_name, serve):
    fixture = get_fixture("plain", model_name)
    outer_node = Node(features=-UNSEEN_FEATURES)
    inner_node = Node(features={"x": UNSEEN_FEATURES * 2}, neighbors=["n3", outer_node])
    actual = serve(fixture).embed(
        [Node(features=UNSEEN_FEATURES, neighbors=[inner_node, Ref("n0"), "n5"]), Ref("n9"), inner_node]
    )
    links = [("n3", "inner"), ("outer", "inner"), ("inner", "new"), ("n0", "new"), ("n5", "new")]
    expected = embed_with_pyg(
        fixture,
        X | {"new": UNSEEN_FEATURES, "inner": UNSEEN_FEATURES * 2, "outer": -UNSEEN_FEATURES},
        add_reverse_edges(EDGES) + links,
    )
    assert_close(actual, [expected[node_id] for node_id in ("new", "n9", "inner")])


def test_a_model_without_a_store_embeds_a_subgraph_with_exactly_its_edges(get_fixture, model_name):
    fixture = get_fixture("plain", model_name)
    ids = list(X)
    links = [*EDGES, *EDGES[:5]]  # one direction only, with duplicates and a self-edge
    edge_index = np.array([[ids.index(node_id) for node_id in link] for link in links]).T
    x, targets = np.array(list(X.values())), [7, 1, 7, 59, 30]
    with serve_and_connect(fixture.model.directory) as client:
        # An LSTM reads in the order of the ids' hashes, as the reference does.
        embed_subgraph = partial(client.embed_subgraph, ids=ids if model_name == "sage-lstm" else None)
        expected = embed_with_pyg(fixture, X, links)
        assert_close(embed_subgraph(x, edge_index, targets), [expected[ids[index]] for index in targets])
        assert_close(embed_subgraph({"x": x}, edge_index), list(expected.values()))
        if model_name != "gcn":  # GCNConv accepts no degrees; the import tests check them on a subgraph
            expected = embed_with_pyg(fixture, X, links, degrees=dict.fromkeys(ids, 100))
            assert_close(embed_subgraph(x, edge_index, degree=[100] * 60), list(expected.values()))
        reversed_rows = client.embed_subgraph(x[::-1], 59 - edge_index[:, ::-1])[::-1]
        assert_close(reversed_rows, client.embed_subgraph(x, edge_index))
        assert client.embed_subgraph(x, edge_index, []).shape == (0, 8)
        pair_embeddings = client.embed([Node(features=x[0], neighbors=[Node(features=x[1])])])
        assert_close(pair_embeddings, client.embed_subgraph(x[:2], [[1], [0]], [0]))


def test_an_embedding_is_independent_of_batch_neighbor_order_and_duplicates(get_fixture, model_name, serve):
    client, rng = serve(get_fixture("plain", model_name)), np.random.default_rng(0)
    nodes = [
        Node(features=UNSEEN_FEATURES * index, neighbors=rng.permutation(list(X))[: index * index].tolist())
        for index in range(8)
    ] * 40
    unbatched_embeddings = np.concatenate([client.embed([node]) for node in nodes[:8]])
    assert_close(client.embed(nodes), np.tile(unbatched_embeddings, (40, 1)))
    assert_close(
        client.embed([nodes[5], Ref("n1"), nodes[2], nodes[2]])[[0, 2, 3]], unbatched_embeddings[[5, 2, 2]]
    )
    reordered_node = Node(
        features=UNSEEN_FEATURES * 4, neighbors=nodes[4].neighbors[::-1] + nodes[4].neighbors[:3]
    )
    np.testing.assert_array_equal(client.embed([reordered_node])[0], unbatched_embeddings[4])


def test_the_neighbor_limit_does_not_apply_to_a_request(get_fixture, serve):
    client, items = serve(get_fixture("shop")), [Ref(index, "item") for index in range(20)]
    nodes = [
        Node(type="user", neighbors=items[:index] + items[index + 1 :], relations="viewed")
        for index in range(20)
    ]
    assert len(np.unique(client.embed(nodes), axis=0)) == 20


def test_a_hub_embedding_is_identical_across_calls_and_servers(get_fixture, serve):
    clients = [serve(get_fixture("shop")) for _ in range(2)]
    users = [Ref(index, "user") for index in range(25)]
    assert len({client.embed(users).tobytes() for client in clients * 10}) == 1


def test_raw_values_in_a_request_are_encoded_as_in_the_tables(get_fixture, model_name, serve, tmp_path):
    rows = generate_shop_rows() | {"rated": [], "viewed": [], "follows": []}
    for name in ("items", "users"):  # unseen ids, because the nodes in the requests have no ids
        rows[name] = [(f"new-{node_id}", *values) for node_id, *values in rows[name]]
    client = serve(get_fixture("shop", model_name), write_shop_tables(tmp_path / "unlinked", rows))
    stored_embeddings = client.embed([Ref(row[0], "item") for row in rows["items"]])
    text_features = [dict(zip(ITEM_COLUMNS.split(",")[1:], map(str, row[1:]))) for row in rows["items"]]
    assert_close(
        client.embed([Node(type="item", features=features) for features in text_features]), stored_embeddings
    )
    typed_features = [
        features
        | {
            "tags": features["tags"].split("|"),
            "price": row[4] or None,
            "added": datetime.date.fromisoformat(features["added"]),
        }
        for features, row in zip(text_features, rows["items"])
    ]
    assert_close(
        client.embed([Node(type="item", features=features) for features in typed_features]), stored_embeddings
    )
    mixed_type_nodes = [
        Node(type="user", features=[rows["users"][0][1]]),
        Node(type="item", features=typed_features[0]),
    ]
    assert_close(client.embed(mixed_type_nodes), client.embed([Ref("new-0", "user"), Ref("new-0", "item")]))


def test_relations_and_weights_in_a_request_match_those_in_tables(get_fixture, model_name, serve, tmp_path):
    """A subgraph that contains the whole store returns the stored embeddings."""
    rows = {"items": [], "users": [("u", 30), ("v", 50)], "rated": [("u", "a", 5), ("u", "b", 1)]}
    rows |= {"viewed": [("v", "a")], "follows": [("u", "v")]}
    client = serve(get_fixture("shop", model_name), write_shop_tables(tmp_path / "small", rows))
    actual = client.embed_subgraph(
        {"age": [30, 50, None, None]},
        [[0, 0, 1, 0, 2, 3, 2, 1], [2, 3, 2, 1, 0, 0, 1, 0]],
        type=["user", "user", "item", "item"],
        ids=["u", "v", "a", "b"],
        relations=["rated", "rated", "viewed", "follows"] * 2,
        weights=[5, 1, 1, 1] * 2,
    )
    assert_close(
        actual, client.embed([Ref("u", "user"), Ref("v", "user"), Ref("a", "item"), Ref("b", "item")])
    )
    if model_name in TRANSFORMER_MODELS:  # the copy's attention set would contain the original node
        return
    neighbors, relations = ["a", "b", Ref("v", "user")], ["rated", "rated", ""]
    unseen_copy = Node(
        type="user", features={"age": 30}, neighbors=neighbors, relations=relations, weights=[5, 1, 1]
    )
    assert_close(client.embed([unseen_copy])[0], actual[0])


def test_skip_unknown_drops_neighbors_and_keeps_rows(get_fixture, serve):
    client = serve(get_fixture("plain"))
    actual = client.embed([Node(neighbors=["n1", "unknown"]), Ref("unknown"), Ref("n2")], skip_unknown=True)
    assert_close(actual, client.embed([Node(neighbors=["n1"]), Node(), Ref("n2")]))
