"""Graph transformers: whole graphs, global attention, explanations and invalidation."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GPSConv

from nodekin import FailedPreconditionError, Graph, InvalidArgumentError, Node, Ref
from nodekin_graph.adjacency import Links
from nodekin_graph.embedder import Embedder
from nodekin_graph.inference.subgraph import RequestRows, build_request_view
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.layers import LAYERS, LayerShape
from tests.conftest import serve_and_connect
from tests.models.test_layers import randomize_weights
from tests.support.fixtures import (
    WIDTH,
    assert_close,
    assert_same,
    create_random_network,
    generate_plain_graph,
    write_plain_tables,
)
from tests.support.pyg_reference import (
    add_reverse_edges,
    build_edge_index,
    compute_pyg_states,
    to_multihead_attention,
    to_pyg_layer,
)
from tests.support.reference_store import ReferenceStore, embed_stored_nodes

X, EDGES = generate_plain_graph()


def generate_small_graphs(node_counts=(1, 5, 12, 30)):
    """Returns random undirected graphs, some of which have several connected components."""
    torch.manual_seed(0)
    graphs = []
    for node_count in node_counts:
        pairs = [
            (source, target)
            for source, target in torch.randint(node_count, (node_count, 2)).tolist()
            if source != target
        ]
        edge_index = torch.tensor(add_reverse_edges(pairs), dtype=torch.long).reshape(-1, 2).T
        graphs.append(Data(torch.randn(node_count, WIDTH), edge_index))
    return graphs


@pytest.mark.parametrize("local_layer_name", ["sage", "gcn", "gatv2"])
@torch.no_grad()
def test_gps_on_whole_graphs_equals_pyg_gps_conv(get_fixture, local_layer_name):
    network, manifest, assets = create_random_network(
        get_fixture("plain").graph, model="gps", task="walk", attention="full", local=local_layer_name
    )
    batch = Batch.from_data_list(generate_small_graphs())
    embedder = Embedder(manifest, TorchBackend(network), manifest.build_layout(assets))
    h = network.between[0](batch.x)
    for layer in network.layers:
        block = GPSConv(8, None, 2, norm="layer_norm", norm_kwargs={"mode": "node"}).eval()
        block.attn = to_multihead_attention(layer.attention)
        block.mlp[0], block.mlp[3] = layer.widen, layer.narrow
        block.__dict__["conv"] = to_pyg_layer(layer.local)
        for pyg_norm, norm in zip((block.norm1, block.norm2, block.norm3), layer.norms):
            pyg_norm.load_state_dict(norm.state_dict())
        h = block(h, batch.edge_index, batch.batch)
    rows = RequestRows(
        batch.x.numpy(),
        Links.create_unweighted(*batch.edge_index.numpy()),
        graph_sizes=batch.ptr.diff().numpy(),
    )
    graph_view, _ = build_request_view(embedder, rows)
    *_, embeddings = embedder.iterate_request_tables(rows.x, graph_view, np.arange(48), [])
    assert_close(embeddings, h)


@pytest.mark.parametrize("kind", ["linear", "coarse"])
@torch.no_grad()
def test_a_summary_equals_attention_over_all_nodes(kind):
    """A summary whose gain is the node count gives the same result as attention to each node."""
    layer = randomize_weights(LAYERS["gps"](LayerShape(8, 8, heads=2), attention=kind, clusters=5))
    attention, clusters = layer.attention, torch.arange(40) % 5
    h = torch.randn(40, 8) if kind == "linear" else torch.randn(5, 8)[clusters]
    rows, query_row = layer.send(h, None), layer.send(torch.randn(1, 8), None)
    attention.update_summary(rows, clusters)
    attention.summary_gains.fill_(np.log(40))
    actual = attention(query_row, rows[None, :1], torch.tensor([[[0, -1e30]]]))
    states = torch.cat([query_row[:, :8], h])
    query, keys, values = (
        linear(states).view(41, 2, 4) for linear in (attention.query, attention.key, attention.value)
    )
    if kind == "linear":
        weights = ((torch.nn.functional.elu(query[0]) + 1) * (torch.nn.functional.elu(keys) + 1)).sum(-1)
    else:
        weights = ((query[0] * keys).sum(-1) / 2).exp()
    assert_close(actual[0], attention.out(((weights / weights.sum(0))[..., None] * values).sum(0).flatten()))


@pytest.mark.parametrize("model", ["sage", "graphormer", "gps"])
def test_graph_embeddings_are_independent_of_batch_and_node_order(get_fixture, model, monkeypatch):
    graphs = generate_small_graphs()
    with serve_and_connect(get_fixture("plain", model).model.directory) as client:
        node_embeddings = client.embed_graphs(graphs, pool=False)
        pooled_embeddings = client.embed_graphs(Batch.from_data_list(graphs))
        assert_close(pooled_embeddings, [embeddings.mean(axis=0) for embeddings in node_embeddings])
        for graph, batched_embeddings in zip(graphs, node_embeddings):
            last_node = len(graph.x) - 1
            flipped_edges = (last_node - graph.edge_index)[:, graph.edge_index[0] < graph.edge_index[1]]
            assert_close(
                client.embed_graphs([({"x": graph.x.flip(0).numpy()}, flipped_edges)], pool=False)[0][::-1],
                batched_embeddings,
            )
        monkeypatch.setattr("nodekin.encoding.graphs.SPLIT_NODES", 10)
        assert_close(client.embed_graphs(graphs), pooled_embeddings)
        assert client.embed_graphs([]).shape == (0, 8)
        assert_close(client.embed_graphs([Data(graphs[0].x)]), pooled_embeddings[:1])


def test_a_heterogeneous_whole_graph_equals_the_same_stored_nodes(get_fixture, serve):
    ids, types = ["u", "v", "a", "b"], ["user", "user", "item", "item"]
    fixture = get_fixture("shop", "gps")
    client = serve(fixture)
    client.upsert([Node("u", type="user", features={"age": 30}), Node("v", type="user")])
    client.add_edges([("u", "a"), ("v", "a"), ("u", "b")], relation="rated", weights=[5, 1, 2])
    client.flush()
    graph = Graph({"age": [30, None, None, None]}, [[0, 1, 0], [2, 2, 3]], [5, 1, 2], types, "rated")
    assert_close(client.embed_graphs([graph], pool=False)[0], client.embed(list(map(Ref, ids, types))))


def test_invalid_graphs_are_rejected(get_fixture):
    with serve_and_connect(get_fixture("plain", "gps").model.directory) as client:
        for graph, message in (
            ((np.ones((2, WIDTH)), [[0], [2]]), "edge_index"),
            ((np.ones((0, WIDTH)), [[], []]), "needs a node"),
            (np.ones((2, WIDTH)), "a graph is"),
            (({"x": np.ones((2, WIDTH))}, []), "in one way"),
        ):
            with pytest.raises(InvalidArgumentError, match=message):
                client.embed_graphs([*generate_small_graphs(), graph])
        with pytest.raises(FailedPreconditionError, match="no labels"):
            client.predict_graphs(generate_small_graphs())


def test_explain_returns_the_attention_over_the_whole_set(get_fixture, serve):
    fixture = get_fixture("plain", "graphormer")
    features = np.ones(WIDTH, np.float32)
    x = X | {"new": features}
    links = [*add_reverse_edges(EDGES), ("n7", "new")]
    (explanation,) = serve(fixture).explain([Node("new", features=features, neighbors=["n7"])])
    states = compute_pyg_states(fixture, x, links)
    assert [neighbor.id for neighbor in explanation.neighbors if neighbor.relation] == ["n7"]
    indexes = [list(x).index(neighbor.id) for neighbor in explanation.neighbors]
    for layer, state, weights in zip(fixture.network.layers, states, explanation.weights):
        expected = to_pyg_layer(layer)(state, build_edge_index(list(x), links), return_attention_weights=True)
        assert_close(weights, expected.detach()[:, -1, indexes])
        assert_close(weights.sum(axis=1), [1, 1])


@pytest.mark.parametrize("model", ["gps", "graphormer"])
def test_an_unseen_node_has_the_same_embedding_in_a_request_with_inline_nodes(get_fixture, serve, model):
    client = serve(get_fixture("shop", model))
    nodes = [
        Node(type="user", neighbors=[str(index) for index in range(neighbor_count)], relations="viewed")
        for neighbor_count in (0, 2, 30)
    ]
    inline_node = Node(type="user", neighbors=[Node(type="user")])
    assert_close(client.embed([*nodes, inline_node])[:3], client.embed(nodes))


@pytest.mark.parametrize("model", ["gps", "graphormer"])
def test_a_write_refreshes_every_dependent_node_in_a_sparse_graph(get_fixture, serve, tmp_path, model):
    """On a long path, attention sets and random walks span many hops but only a minority of the nodes."""
    fixture = get_fixture("shop", model)
    reference = ReferenceStore(empty=True)
    rng = np.random.default_rng(0)
    for index in range(600):
        reference.upsert_node("user", str(index), {"age": index % 70})
        reference.add_edge("follows", str(index), str(index + 1 + (index % 9 == 0)))
    client = serve(fixture, reference.write_tables(tmp_path))
    for source, target in rng.integers(600, size=(6, 2)).astype(str).tolist():
        client.add_edges([(source, target)], relation="follows")
        reference.add_edge("follows", source, target)
        deleted_id = str(rng.integers(600))
        client.delete([Ref(deleted_id, "user")])
        reference.delete_node("user", deleted_id)
        client.flush()
        expected = reference.compute_embeddings(fixture, tmp_path)
        assert_same(embed_stored_nodes(client, list(expected)), expected)


def test_a_distant_write_refreshes_a_hub_above_the_neighbor_limit(get_fixture, serve, tmp_path):
    x = {f"{prefix}{index}": X[f"n{index % 60}"] for prefix in "lm" for index in range(300)}
    x["hub"] = X["n0"]
    edges = [pair for index in range(300) for pair in (("hub", f"l{index}"), (f"l{index}", f"m{index}"))]
    fixture = get_fixture("plain", "gps")
    client = serve(fixture, write_plain_tables(tmp_path, x, edges))
    path_end = next(
        neighbor.id for neighbor in client.explain([Ref("hub")])[0].neighbors if neighbor.id[0] == "m"
    )
    for node_id in "pqrstu":
        client.upsert([Node(node_id, features=x.setdefault(node_id, X["n1"]), neighbors=[path_end])])
        client.flush()
        edges.append((node_id, path_end))
        path_end = node_id
    assert_close(
        client.embed([Ref("hub")]), serve(fixture, write_plain_tables(tmp_path, x, edges)).embed([Ref("hub")])
    )
