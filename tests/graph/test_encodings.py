"""Random-walk and Laplacian encodings, compared with the transforms of PyG."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import AddLaplacianEigenvectorPE, AddRandomWalkPE

from nodekin_graph.adjacency import Links, build_request_adjacency, build_stored_adjacency
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.errors import InputError
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.config import StructureConfig
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.laplacian import compute_eigenvectors, extend_basis
from nodekin_graph.structure.random_walk import compute_return_probabilities
from nodekin_models.backends.cpu import TorchBackend
from nodekin_tables.loader import load_graph
from tests.support.fixtures import (
    assert_close,
    create_random_network,
    generate_plain_graph,
    write_plain_tables,
)

WALK_LIMITS = StructureConfig(encodings=("random-walk",)).walks


def generate_connected_pairs(node_count, seed=0):
    """Returns the edges of a connected graph: a path, and about as many random edges."""
    random_edges = np.random.default_rng(seed).integers(node_count, size=(node_count, 2)).tolist()
    path = [(node, node + 1) for node in range(node_count - 1)]
    return path + [(source, target) for source, target in random_edges if source != target]


def build_links(pairs, directed=False):
    reverse_pairs = [] if directed else [pair[::-1] for pair in pairs]
    return Links.create_unweighted(*np.array(sorted({*pairs, *reverse_pairs})).T.copy())


def build_combined_graph(links, node_count):
    hashes = np.random.default_rng(0).integers(2**63, size=node_count).astype(np.uint64)
    return CombinedGraph(build_stored_adjacency(links, hashes), hashes)


def encode_with_pyg(transform, links, node_count):
    return transform(Data(edge_index=torch.tensor(np.stack(links[:2])), num_nodes=node_count)).pe.numpy()


@pytest.mark.parametrize(("node_count", "directed"), [(100, False), (100, True), (3000, False)])
def test_return_probabilities_equal_pyg(node_count, directed):
    """On the large cycle, the bounded search covers only part of the graph, which changes no probability."""
    pairs = (
        generate_connected_pairs(node_count)
        if node_count < 128
        else [(node, (node + step) % node_count) for node in range(node_count) for step in (1, 2)]
    )
    links = build_links(pairs, directed)
    node_count += 1  # the last node has no edges
    actual = compute_return_probabilities(
        build_combined_graph(links, node_count), np.arange(node_count), WALK_LIMITS, 1, directed
    )
    assert_close(actual, encode_with_pyg(AddRandomWalkPE(16, "pe"), links, node_count))


def test_an_unseen_node_has_the_return_probabilities_of_a_stored_one():
    pairs = generate_connected_pairs(60)
    neighbors = np.array([3, 40, 41])
    adjacency = build_request_adjacency(
        Links.create_unweighted(np.array([0, 0, 0]), neighbors), 2
    )  # row 1 has no edges
    graph = build_combined_graph(build_links(pairs), 60)._replace(request=adjacency)
    actual = compute_return_probabilities(graph, np.array([-1, -2]), WALK_LIMITS, 1, False)
    links_after_upsert = build_links(pairs + [(60, node) for node in neighbors])
    assert_close(actual, encode_with_pyg(AddRandomWalkPE(16, "pe"), links_after_upsert, 62)[60:])


@pytest.mark.parametrize("node_count", [50, 600], ids=["dense", "sparse solver"])
def test_eigenvectors_equal_pyg_up_to_sign(node_count, monkeypatch):
    monkeypatch.setattr("nodekin_graph.structure.laplacian.MAX_DENSE_NODES", 100)
    links = build_links(generate_connected_pairs(node_count))
    actual = compute_eigenvectors(links, node_count, 6)[:, 0] / node_count**0.5
    expected = encode_with_pyg(AddLaplacianEigenvectorPE(6, "pe", is_undirected=True), links, node_count)
    assert_close(actual * np.sign((actual * expected).sum(axis=0)), expected)


def test_each_component_has_separate_eigenvectors_independent_of_node_order():
    star = [(30, leaf) for leaf in range(31, 36)]  # its eigenvalues repeat
    node_count = 39  # node 38 has no edges
    links = build_links([*generate_connected_pairs(30), *star, (36, 37)])
    order = np.random.default_rng(0).permutation(node_count)
    actual = np.abs(compute_eigenvectors(links, node_count, 3))
    assert_close(actual[:30], np.abs(compute_eigenvectors(build_links(generate_connected_pairs(30)), 30, 3)))
    assert_close(actual[36:, 0], [[1, 0, 0], [1, 0, 0], [0, 0, 0]])
    permuted_links = Links.create_unweighted(order[links.destinations], order[links.neighbors])
    assert_close(np.abs(compute_eigenvectors(permuted_links, node_count, 3))[order], actual)


def test_whole_graph_eigenvectors_are_repeatable_or_rejected():
    cycle_basis = compute_eigenvectors(
        build_links([(node, (node + 1) % 401) for node in range(401)]), 401, 3, deterministic=True
    )
    assert_close(cycle_basis[:, 0], np.ones((401, 3)))
    with pytest.raises(InputError, match=r"component of 1501 nodes, .* at most 1500 connected nodes"):
        compute_eigenvectors(build_links(generate_connected_pairs(1501)), 1501, 3, deterministic=True)


def test_the_nystrom_extension_reproduces_the_entries_of_a_known_node():
    links = build_links(generate_connected_pairs(80))
    basis = compute_eigenvectors(links, 80, 4)
    assert_close(extend_basis(links, basis[links.neighbors], 80)[:, 0], basis[:, 0])


def generate_barbell():
    cliques = [
        (start + source, start + target)
        for start in (0, 11)
        for source in range(8)
        for target in range(source)
    ]
    return cliques + [(node, node + 1) for node in range(7, 11)]


def test_the_first_eigenvector_of_a_barbell_separates_its_cliques():
    eigenvector = compute_eigenvectors(build_links(generate_barbell()), 19, 2)[:, 0, 0]
    assert len(set(np.sign(eigenvector[:8]))) == 1
    assert (np.sign(eigenvector[11:]) == -np.sign(eigenvector[0])).all()


def test_embeddings_are_invariant_to_eigenvector_signs(tmp_path):
    x = dict(list(generate_plain_graph()[0].items())[:19])
    graph = load_graph(
        write_plain_tables(
            tmp_path, x, [(f"n{source}", f"n{target}") for source, target in generate_barbell()]
        )
    )
    network, manifest, assets = create_random_network(graph, model="gps", encoding=("laplacian",))

    def compute_embeddings(factors):
        vectors = assets.basis.vectors.reshape(19, 3, 8) * np.stack([factors, factors, np.ones(8)])
        basis = NodeVectors.from_arrays(assets.basis.hashes, vectors.reshape(19, -1))
        embedder = Embedder(
            manifest, TorchBackend(network), manifest.build_layout(assets._replace(basis=basis))
        )
        *tables, stored_embeddings = embed_graph(embedder, graph, graph.build_adjacency())
        adjacency = build_request_adjacency(Links.create_unweighted(np.array([0, 0]), np.array([2, 9])), 1)
        unseen_x = np.zeros((1, embedder.layout.width), np.float32)
        graph_view = GraphView(graph.build_adjacency(), graph.ids.hashes)
        return np.vstack([stored_embeddings, embedder.embed_unseen(unseen_x, adjacency, tables, graph_view)])

    np.testing.assert_array_equal(
        compute_embeddings(np.array([-1, 1, -1, -1, 1, 1, -1, 1])), compute_embeddings(np.ones(8))
    )
    assert not np.isclose(compute_embeddings(np.full(8, 2)), compute_embeddings(np.ones(8))).all(axis=1).any()
