"""The neighbor weights that `explain` returns, compared with PyG and with formulas."""

import json

import numpy as np
import pytest
import torch

from nodekin import FailedPreconditionError, Node, NotFoundError, Ref
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import WIDTH, assert_close, generate_plain_graph
from tests.support.pyg_reference import add_reverse_edges, build_edge_index, compute_pyg_states, to_pyg_layer

X, EDGES = generate_plain_graph()
UNSEEN_FEATURES = np.linspace(-1, 1, WIDTH, dtype=np.float32)
ALL_FEATURES = X | {"new": UNSEEN_FEATURES}
LINKS = add_reverse_edges(EDGES) + [(node_id, "new") for node_id in ("n1", "n7", "n59")]
QUERIES = {
    "n0": Ref("n0"),
    "new": Node("new", features=UNSEEN_FEATURES, neighbors=["n1", "n7", "n59"]),
    "n1": Ref("n1"),
    "n59": Ref("n59"),
}


def get_weights_by_id(explanation, layer):
    return {
        neighbor.id: weights for neighbor, weights in zip(explanation.neighbors, explanation.weights[layer].T)
    }


@pytest.mark.parametrize("model", ["gat", "gatv2"])
def test_attention_weights_equal_pyg_and_sum_to_one(get_fixture, serve, model):
    fixture = get_fixture("plain", model)
    ids = list(ALL_FEATURES)
    explanations = serve(fixture).explain(list(QUERIES.values()))
    states = compute_pyg_states(fixture, ALL_FEATURES, LINKS)
    for layer, module in enumerate(fixture.network.layers):
        with torch.no_grad():
            edges, attention = to_pyg_layer(module)(
                states[layer], build_edge_index(ids, LINKS), return_attention_weights=True
            )[1]
        for node_id, explanation in zip(QUERIES, explanations):
            weights = get_weights_by_id(explanation, layer)
            is_incoming = edges[1] == ids.index(node_id)
            assert len(weights) == is_incoming.sum()
            assert_close([weights[ids[source]] for source in edges[0, is_incoming]], attention[is_incoming])
            assert_close(explanation.weights[layer].sum(axis=1), [1, 1])
    mean_weights = [neighbor.weight for neighbor in explanations[0].neighbors]
    assert (explanations[0].neighbors[0].id, mean_weights[1:]) == (
        "n0",
        sorted(mean_weights[1:], reverse=True),
    )


@pytest.mark.parametrize("model", ["sage", "sage-gcn", "gcn"])
def test_fixed_weights_follow_their_formulas(get_fixture, serve, model):
    degrees = {
        node_id: 1 + sum(source != target == node_id for source, target in LINKS) for node_id in ALL_FEATURES
    }
    expected = {
        "sage": {"new": 0, "n1": 1 / 3, "n7": 1 / 3, "n59": 1 / 3},
        "sage-gcn": dict.fromkeys(("new", "n1", "n7", "n59"), 1 / 4),
        "gcn": {node_id: (4 * degrees[node_id]) ** -0.5 for node_id in ("new", "n1", "n7", "n59")},
    }[model]
    (explanation,) = serve(get_fixture("plain", model)).explain([QUERIES["new"]])
    assert {neighbor.id: neighbor.weight for neighbor in explanation.neighbors} == pytest.approx(expected)


def test_max_pooling_weights_sum_to_one_and_an_lstm_is_rejected(get_fixture, serve):
    (explanation,) = serve(get_fixture("plain", "sage-pool")).explain([QUERIES["new"]])
    assert_close([weights.sum() for weights in explanation.weights], [1, 1])
    with pytest.raises(FailedPreconditionError, match="sage-lstm"):
        serve(get_fixture("plain", "sage-lstm")).explain([Ref("n1")])


def test_an_explanation_reports_types_relations_weights_and_inline_neighbors(get_fixture, serve):
    client = serve(get_fixture("shop"))
    neighbors, relations = ["1", Node(type="item"), Ref("1", "user")], ["rated", "rated", "follows"]
    (explanation,) = client.explain(
        [Node(type="user", neighbors=neighbors, relations=relations, weights=[1, 3, 1])]
    )
    assert explanation.neighbors == [
        (None, "user", None, 0),
        ("1", "user", "follows", 1),
        (None, "item", "rated", 0.75),
        ("1", "item", "rated", 0.25),
    ]
    cli_neighbors = json.loads(run_cli_checked(f"explain 3 --type user --address {client.address}", "."))
    assert cli_neighbors == [
        neighbor._asdict() for neighbor in client.explain([Ref("3", "user")])[0].neighbors
    ]
    assert (
        max(sum(neighbor["relation"] == name for neighbor in cli_neighbors) for name in relations) == 4
    )  # the neighbor limit
    assert client.explain([]) == []
    with pytest.raises(NotFoundError):
        client.explain([Ref("gone", "user")])
