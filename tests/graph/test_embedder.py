"""The definition of a stored embedding, compared with PyG and across back ends."""

import random

import numpy as np
import pytest

from nodekin_graph.adjacency import get_links
from nodekin_graph.backends.onnx.cpu import get_layer_file_name
from nodekin_graph.backends.onnx.fusion import split_around_pooling
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.sampling import sample_links
from nodekin_models.backends.cpu import TorchBackend
from nodekin_tables.loader import load_graph
from tests.support.fixtures import (
    WIDTH,
    assert_close,
    assert_same,
    create_random_network,
    generate_plain_graph,
    generate_shop_rows,
    index_by_id,
    write_plain_tables,
    write_shop_tables,
)
from tests.support.pyg_reference import add_reverse_edges, embed_with_pyg


def compute_embeddings(embedder, graph):
    return index_by_id(graph, embed_graph(embedder, graph, graph.build_adjacency())[-1])


def remove_type_keys(embedding_by_key):
    return {node_id: embedding for (_, node_id), embedding in embedding_by_key.items()}


def test_a_whole_graph_equals_pyg(get_fixture, model_name):
    fixture = get_fixture("plain", model_name)
    x, edges = generate_plain_graph()
    actual = compute_embeddings(open_cpu_embedder(fixture.model), fixture.graph)
    assert_same(remove_type_keys(actual), embed_with_pyg(fixture, x, add_reverse_edges(edges)))


def test_a_hub_aggregates_a_limited_sample_with_its_full_degree(get_fixture, local_model_name, tmp_path):
    fixture = get_fixture("plain", local_model_name)
    x, _ = generate_plain_graph(200)
    edges = [("n0", node_id) for node_id in list(x)[1:]]
    graph = fixture.load(write_plain_tables(tmp_path, x, edges))
    sampled_ids = graph.ids.get_ids(get_links(graph.build_adjacency(), np.array([0])).neighbors[:64])
    expected = embed_with_pyg(
        fixture, x, edges + [(node_id, "n0") for node_id in sampled_ids], degrees={"n0": 199}
    )
    if (
        local_model_name == "gcn"
    ):  # its sample is scaled to the full degree, which is exact for equal neighbors
        x |= dict.fromkeys(list(x)[1:], x["n1"])
        graph = fixture.load(write_plain_tables(tmp_path, x, edges))
        expected = embed_with_pyg(fixture, x, add_reverse_edges(edges))
    assert_same(remove_type_keys(compute_embeddings(open_cpu_embedder(fixture.model), graph)), expected)


def test_onnx_equals_torch_on_several_types_and_weighted_relations(get_fixture, model_name):
    fixture = get_fixture("shop", model_name)
    reference = Embedder(
        fixture.model.manifest,
        TorchBackend(fixture.network),
        fixture.model.manifest.build_layout(fixture.model.assets),
    )
    assert_same(
        compute_embeddings(open_cpu_embedder(fixture.model), fixture.graph),
        compute_embeddings(reference, fixture.graph),
    )


def test_row_order_has_no_effect_even_above_the_neighbor_limit(get_fixture, model_name, tmp_path):
    fixture = get_fixture("shop", model_name)
    assert fixture.graph.build_adjacency().lengths.max() > 3 * fixture.model.manifest.max_neighbors
    shuffled_rows = {
        name: random.Random(1).sample(rows, len(rows)) for name, rows in generate_shop_rows().items()
    }
    embedder = open_cpu_embedder(fixture.model)
    shuffled_graph = fixture.load(write_shop_tables(tmp_path, shuffled_rows))
    assert_same(compute_embeddings(embedder, shuffled_graph), compute_embeddings(embedder, fixture.graph))


def test_a_change_propagates_one_hop_per_layer_along_a_directed_chain(local_model_name, tmp_path):
    x, _ = generate_plain_graph(4)
    chain = [("n0", "n1"), ("n1", "n2"), ("n2", "n3")]
    graph = load_graph(write_plain_tables(tmp_path, x, chain, directed=True))
    network, manifest, assets = create_random_network(graph, model=local_model_name)
    embedder = Embedder(manifest, TorchBackend(network), manifest.build_layout(assets))
    original_embeddings, affected_ids = remove_type_keys(compute_embeddings(embedder, graph)), {}
    for node_id in x:
        changed_graph = load_graph(
            write_plain_tables(tmp_path, {**x, node_id: np.full(WIDTH, 3)}, chain, directed=True)
        )
        changed_embeddings = remove_type_keys(compute_embeddings(embedder, changed_graph))
        affected_ids[node_id] = [
            other_id
            for other_id in x
            if not np.allclose(original_embeddings[other_id], changed_embeddings[other_id])
        ]
    assert affected_ids == {
        "n0": ["n0", "n1", "n2"],
        "n1": ["n1", "n2", "n3"],
        "n2": ["n2", "n3"],
        "n3": ["n3"],
    }


@pytest.mark.parametrize("fanouts", [(2, 3), (5, 9)])
def test_sampling_a_full_tree_returns_the_fanout_of_each_hop(tmp_path, fanouts):
    x, _ = generate_plain_graph(31)
    tree = [(f"n{child}", f"n{(child - 1) // 5}") for child in range(1, 31)]
    adjacency = load_graph(write_plain_tables(tmp_path, x, tree, directed=True)).build_adjacency()
    first_hop = sample_links(adjacency, np.array([0]), fanouts[0], np.zeros(31, bool), seed=1).neighbors
    second_hop = sample_links(adjacency, first_hop, fanouts[1], np.zeros(31, bool), seed=2).neighbors
    assert (len(set(first_hop)), len(set(second_hop))) == (fanouts[0], fanouts[0] * min(fanouts[1], 5))


@pytest.mark.parametrize("name", ["shop", "plain"])
def test_fused_pooling_of_a_whole_graph_equals_the_unfused_layer(get_fixture, local_model_name, name):
    fixture = get_fixture(name, local_model_name)
    embedder, nodes = open_cpu_embedder(fixture.model), np.arange(fixture.graph.count)
    graph_view = GraphView(fixture.graph.build_adjacency(), fixture.graph.ids.hashes)
    tables = embed_graph(embedder, fixture.graph, graph_view.adjacency)
    for layer in range(embedder.layers):
        assert_close(tables[layer + 1], embedder.compute_next_rows(layer, tables[layer], graph_view, nodes))
        split_model = split_around_pooling(
            (fixture.model.directory / get_layer_file_name(layer)).read_bytes()
        )
        assert bool(split_model) == (local_model_name in ("sage", "sage-gcn", "gcn", "sage-pool"))
