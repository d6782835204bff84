"""Importing PyG models. The expected values come from the original model's `forward`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.utils import k_hop_subgraph

from nodekin import Node, Ref
from nodekin_export import ExportError, from_pyg
from nodekin_export.pyg.importer import import_model
from nodekin_graph.embedder import Embedder
from nodekin_graph.errors import InputError
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_models.backends.cpu import TorchBackend
from nodekin_tables.loader import load_graph
from tests.conftest import serve_and_connect
from tests.support.cli_runner import run_cli_checked
from tests.support.fixtures import WIDTH, assert_close, generate_plain_graph, write_csv, write_plain_tables
from tests.support.pyg_reference import add_reverse_edges

X, EDGES = generate_plain_graph(90)
FEATURES = torch.tensor(np.array(list(X.values())))


def to_edge_index(links):
    return torch.tensor([[int(node_id[1:]) for node_id in link] for link in links]).T


class CustomModel(nn.Module):
    """A model whose modules may be registered in a different order than `forward` calls them."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.forward_function = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, edge_index):
        return self.forward_function(self, x, edge_index)


class DataInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GCNConv(WIDTH, 2, cached=True), pyg.GCNConv(2, 3, cached=True)

    def forward(self, data):
        x = functional.dropout(
            self.first(data.x, data.edge_index, data.edge_weight).relu_(), training=self.training
        )
        return functional.log_softmax(self.second(x, data.edge_index, data.edge_weight), dim=1)


def run_mixed_model(model, x, edges):
    hidden_state = functional.leaky_relu(model.norm(model.input_linear(x)), 0.1)
    hidden_state = model.prelu(model.sage(hidden_state, edges) + hidden_state)
    hidden_state = torch.tanh(model.gat(hidden_state, edges) + model.skip(hidden_state))
    return functional.normalize(model.output_linear(model.layer_norm(model.gcn(hidden_state, edges))))


MODELS = {
    "GraphSAGE": lambda: pyg.GraphSAGE(WIDTH, 8, 3, 5),
    "narrowing": lambda: pyg.GraphSAGE(WIDTH, 2, 2, normalize=True, act="gelu", norm="batch_norm", jk="last"),
    "sum": lambda: pyg.GraphSAGE(WIDTH, 8, 2, aggr="sum", root_weight=False, bias=False, act="elu"),
    "max": lambda: pyg.GraphSAGE(WIDTH, 8, 2, aggr="max"),
    "pool": lambda: pyg.GraphSAGE(WIDTH, 8, 2, aggr="max", project=True),
    "GCN": lambda: pyg.GCN(WIDTH, 8, 2, 3, dropout=0.5, norm="layer_norm", norm_kwargs={"mode": "node"}),
    "unnormalized GCN": lambda: pyg.GCN(WIDTH, 8, 2, normalize=False),
    "GAT": lambda: pyg.GAT(WIDTH, 4, 2, 3, heads=2, negative_slope=0.1, dropout=0.5),
    "GAT without self": lambda: pyg.GAT(WIDTH, 8, 2, heads=2, add_self_loops=False, residual=True),
    "GATv2": lambda: pyg.GAT(WIDTH, 4, 2, 3, v2=True, heads=2),
    "shared GATv2": lambda: pyg.GAT(WIDTH, 8, 2, v2=True, heads=4, share_weights=True, residual=True),
    "Sequential": lambda: pyg.Sequential(
        "x, edge_index",
        [(pyg.SAGEConv(WIDTH, 4), "x, edge_index -> x"), nn.ReLU(inplace=True), nn.Linear(4, 2)],
    ),
    "mixed": lambda: CustomModel(
        run_mixed_model,
        output_linear=nn.Linear(4, 3),
        input_linear=pyg.Linear(WIDTH, 5),
        norm=nn.BatchNorm1d(5),
        sage=pyg.SAGEConv(5, 5),
        prelu=nn.PReLU(5),
        gat=pyg.GATv2Conv(5, 2, heads=2),
        skip=nn.Linear(5, 4),
        gcn=pyg.GCNConv(4, 4),
        layer_norm=nn.LayerNorm(4),
    ),
}


def randomize_weights(model):
    """Randomizes all weights, so that biases and running statistics differ from their initial values."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.normal_(0, 0.4)
    return model


@torch.no_grad()
def run_forward(model, *inputs):
    return model.eval()(*inputs).numpy()


@pytest.mark.parametrize("name", MODELS)
def test_an_import_equals_the_original_with_hubs_self_edges_and_isolated_nodes(name, tmp_path):
    model = randomize_weights(MODELS[name]())
    network, manifest, assets = import_model(model, None, "dot", ())
    assert model.training
    graph = load_graph(write_plain_tables(tmp_path, X, EDGES), manifest.schema)
    tables = embed_graph(
        Embedder(manifest, TorchBackend(network), manifest.build_layout(assets)),
        graph,
        graph.build_adjacency(),
    )
    assert_close(tables[-1], run_forward(model, FEATURES, to_edge_index(add_reverse_edges(EDGES))))


@pytest.mark.parametrize(("name", "metric"), [("mixed", "l2"), ("GAT without self", "cosine")])
def test_an_import_is_served_with_its_metric(name, metric, tmp_path):
    model = randomize_weights(MODELS[name]())
    from_pyg(model, str(tmp_path / "model"), metric=metric)
    write_plain_tables(tmp_path, X, EDGES)
    run_cli_checked("build model --nodes nodes.parquet --edges edges.csv --directed --out store", tmp_path)
    links = to_edge_index([*EDGES, ("n0", "n90"), ("n7", "n90")])
    expected = run_forward(model, torch.cat([FEATURES, FEATURES[:1] * 2]), links)
    with serve_and_connect(tmp_path / "store") as client:
        node = Node(features=X["n0"] * 2, neighbors=["n0", "n7"])
        assert_close(client.embed([*map(Ref, X), node]), expected)
        hits = client.recommend(expected[-1:], k=90)[0]
    rows, query = torch.tensor(expected[:-1]), torch.tensor(expected[-1:])
    scores = -(rows - query).norm(dim=1) if metric == "l2" else functional.cosine_similarity(rows, query)
    assert_close([hit.score for hit in hits], scores.sort(descending=True).values)
    assert_close([hit.score for hit in hits], scores[[int(hit.id[1:]) for hit in hits]])


def test_a_cached_gcn_classifier_supports_weights_degrees_and_labels(tmp_path):
    model, edges = (
        randomize_weights(DataInputModel()),
        to_edge_index([edge for edge in EDGES if edge[0] != edge[1]]),
    )
    run_forward(model, Data(FEATURES, edges))
    from_pyg(model, tmp_path / "model", weight="w", labels=["a", "b", "c"])
    weights, uncached_model = torch.rand(edges.shape[1]) + 0.1, randomize_weights(DataInputModel())
    with torch.no_grad():
        expected = uncached_model.second(
            uncached_model.first(FEATURES, edges, weights).relu(), edges, weights
        ).softmax(1)
        expected_row = run_forward(randomize_weights(DataInputModel()), Data(FEATURES, edges))[60]
    subgraph_edges = k_hop_subgraph(60, 2, edges, directed=True)[1]
    with serve_and_connect(tmp_path / "model") as client:
        assert_close(np.exp(client.embed_subgraph(FEATURES, edges, weights=weights)), expected)
        degrees = torch.bincount(edges[1], minlength=90)
        assert_close(client.embed_subgraph(FEATURES, subgraph_edges, [60], degree=degrees)[0], expected_row)
        assert not np.allclose(
            client.embed_subgraph(FEATURES, subgraph_edges, [60])[0], expected_row, atol=1e-3
        )
        (prediction,) = client.predict([Node(features=X["n89"])])
    assert_close(list(prediction.probabilities.values()), expected[89])
    assert prediction.label == "abc"[expected[89].argmax()]


class Encoder(nn.Module):
    def __init__(self, has_input_linear):
        super().__init__()
        self.input_linear = pyg.Linear(-1, 5) if has_input_linear else None
        self.conv1, self.conv2 = pyg.SAGEConv((-1, -1), 8), pyg.SAGEConv((-1, -1), 4)

    def forward(self, x, edge_index):
        return self.conv2(
            self.conv1(self.input_linear(x) if self.input_linear else x, edge_index).sigmoid(), edge_index
        )


@pytest.mark.parametrize("is_plain", [True, False])
def test_the_two_type_model_of_the_pyg_tutorial_equals_its_import(tmp_path, is_plain):
    torch.manual_seed(0)
    x = {"user": torch.randn(20, 3), "movie": torch.randn(30, 7)}
    rating_edges = torch.randint(19, (2, 80)).unique(dim=1)
    edges = {("user", "rates", "movie"): rating_edges, ("movie", "rev_rates", "user"): rating_edges.flip(0)}
    tables = "--nodes user=user.parquet --nodes movie=movie.parquet --edges user:movie=rates.csv"
    if not is_plain:
        edges["user", "follows", "user"] = torch.tensor([[0, 1], [1, 0]])
        tables += f" --edges user:follows:user={write_csv(tmp_path / 'follows.csv', 'a,b', [(0, 1)])}"
    model = pyg.to_hetero(Encoder(not is_plain), (list(x), list(edges)), aggr="sum")
    expected = model(x, edges)
    from_pyg(model, tmp_path / "model")
    for name, rows in x.items():
        pq.write_table(pa.table({"id": range(len(rows)), "x": rows.tolist()}), tmp_path / f"{name}.parquet")
    write_csv(tmp_path / "rates.csv", "user,movie", rating_edges.T.tolist())
    run_cli_checked(f"build model {tables} --out store", tmp_path)
    with serve_and_connect(tmp_path / "store") as client:
        for name, rows in expected.items():
            assert_close(client.embed([Ref(node, name) for node in range(len(rows))]), rows.detach())


def test_a_heterogeneous_graphsage_imports_as_undirected_or_directed():
    x, edge = {"user": torch.randn(2, 3), "movie": torch.randn(2, 7)}, torch.tensor([[0], [1]])
    edge_types = [("user", "rates", "movie"), ("movie", "rev_rates", "user"), ("user", "follows", "user")]
    model = pyg.to_hetero(pyg.GraphSAGE((-1, -1), 8, 2), (list(x), edge_types))
    model(x, dict.fromkeys(edge_types, edge))
    schemas = [import_model(model, None, "dot", (), directed).manifest.schema for directed in (False, True)]
    assert [(schema.directed, len(schema.relations)) for schema in schemas] == [(False, 2), (True, 3)]


class PartlyWeightedModel(DataInputModel):
    def forward(self, x, edge_index, edge_weight=None):
        return self.second(self.first(x, edge_index, edge_weight), edge_index)


def test_edge_weights_require_that_forward_passes_them_to_every_convolution(tmp_path):
    model = PartlyWeightedModel()
    for weighted_model in (pyg.GCN(WIDTH, 4, 2), [model.first, model.second]):
        assert "weight" in import_model(weighted_model, None, "dot", ()).manifest.left_open
    with pytest.raises(InputError, match="each of them"):
        from_pyg(model, tmp_path / "model", weight="w")


def test_a_layer_list_replaces_an_unsupported_forward():
    model = CustomModel(
        lambda model, x, edges: model.b(model.a(x, edges).clamp(min=0), edges),
        a=pyg.GCNConv(WIDTH, 4),
        b=pyg.GATConv(4, 2),
    )
    with pytest.raises(ExportError, match="clamp"):
        import_model(model, None, "dot", ())
    assert (
        import_model(model, [model.a, torch.relu, model.b], "dot", ()).manifest.architecture.model
        == "gcn+gat"
    )
    assert (
        import_model(nn.ModuleDict({"a": model.a}), [model.a], "dot", ()).manifest.architecture.model == "gcn"
    )
    with pytest.raises(ExportError, match=r"\[gcn, tanh, gat\], but that differs"):
        import_model(model, [model.a, nn.Tanh(), model.b], "dot", ())


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: pyg.GIN(WIDTH, 4, 2), "GINConv"),
        (lambda: pyg.GraphSAGE(WIDTH, 4, 2, aggr="lstm"), "lstm"),
        (lambda: pyg.GraphSAGE(WIDTH, 4, 2, norm="layer_norm"), "LayerNorm"),
        (lambda: pyg.GraphSAGE(WIDTH, 4, 2, jk="cat"), "JumpingKnowledge"),
        (lambda: pyg.GCN(WIDTH, 4, 2, improved=True), "improved"),
        (lambda: pyg.GAT(WIDTH, 4, 2, edge_dim=3), "edge_dim"),
        (lambda: pyg.GraphSAGE(-1, 4, 2), "unknown size"),
        (lambda: [nn.Embedding(9, 4), pyg.SAGEConv(4, 4)], "Embedding"),
        (lambda: [pyg.SAGEConv(4, 4), functional.dropout], "training=self.training"),
        (lambda: [pyg.SAGEConv(4, 4), nn.Softmax(0)], "across nodes"),
        (
            lambda: CustomModel(lambda model, x, edges: (model.a(x, edges), x), a=pyg.GCNConv(4, 4)),
            "several values",
        ),
        (lambda: nn.Linear(3, 3), "cannot be run"),
    ],
)
def test_an_unsupported_model_is_rejected_by_name_and_writes_no_files(tmp_path, create_model, message):
    with pytest.raises(ExportError, match=message):
        from_pyg(create_model(), tmp_path / "model")
    assert not list(tmp_path.iterdir())
