"""Attention sets and their path channels, compared with scipy's shortest paths."""

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from nodekin_graph.adjacency import get_links
from nodekin_graph.structure.attention_sets import build_attention_sets
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_tables.loader import load_graph
from tests.support.fixtures import create_random_network, generate_plain_graph, write_plain_tables


def compute_sets(graph, **recipe):
    """Returns, for each node, a dict from each member of its set to that entry's extra channels."""
    manifest = create_random_network(graph, model="gps", **recipe)[1]
    nodes = np.arange(graph.count)
    adjacency, entry_channels = build_attention_sets(
        manifest, CombinedGraph(graph.build_adjacency(), graph.ids.hashes), nodes
    )
    links = get_links(adjacency, nodes)
    attention_sets = [{} for _ in nodes]
    for node, member, channels in zip(links.destinations, links.neighbors, entry_channels):
        if channels[0]:
            assert member not in attention_sets[node]
            attention_sets[node][member] = channels
    return attention_sets


@pytest.mark.parametrize("set_size", [5, 20, 256])
def test_a_set_contains_the_neighbors_and_then_the_nearest_nodes(tmp_path, set_size):
    x, edges = generate_plain_graph(80, 100)
    graph = load_graph(write_plain_tables(tmp_path, x, [edge for edge in edges if "n0" not in edge]))
    matrix = np.zeros((80, 80))
    matrix[graph.edges[0].sources, graph.edges[0].targets] = 1
    attention_sets = compute_sets(graph, attention="full", set_size=set_size)
    for distances, members in zip(shortest_path(matrix, directed=False), attention_sets):
        member_count = max(set_size - 1, np.count_nonzero(distances == 1))
        expected = np.sort(distances[(distances > 0) & np.isfinite(distances)])[:member_count]
        assert sorted(distances[list(members)]) == expected.tolist()
        assert [channels[0] for channels in members.values()] == distances[list(members)].tolist()


def test_path_channels_are_averaged_over_all_shortest_paths(tmp_path):
    x = dict(zip("abcd", generate_plain_graph()[0].values()))
    edges = [("a", "b", 2), ("b", "d", 8), ("a", "c", 1), ("c", "d", 1)]
    members = compute_sets(load_graph(write_plain_tables(tmp_path, x, edges, weight="weight")))[0]
    expected = [[1, 1, np.log(2)], [2, 1, np.log(16) / 4]]
    np.testing.assert_allclose([members[1], members[3]], expected, rtol=1e-6)
