"""The probability that a random walk is back at its start after each step (Dwivedi et al. 2022)."""

import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, jit_nogil
from nodekin_graph.model.config import SearchLimits
from nodekin_graph.structure.bfs import (
    BfsResult,
    CombinedGraph,
    allocate_bfs_result,
    clear_buckets,
    count_root_entries,
    run_bfs,
)


def compute_return_probabilities(
    graph: CombinedGraph, nodes: IndexArray, limits: SearchLimits, slot_count: int, directed: bool
) -> FloatArray:
    """Returns [nodes, limits.hops] probabilities.

    A walk that leaves the frontiers which the bounded search has expanded counts as never returning.
    """
    root_entry_counts = count_root_entries(graph, nodes, limits.fanout * slot_count)
    bfs_result = allocate_bfs_result(int(root_entry_counts.max(initial=0)), limits, slot_count)
    return _propagate_walks(graph, nodes, limits, not directed, bfs_result)


@jit_nogil
def _propagate_walks(
    graph: CombinedGraph, nodes: IndexArray, limits: SearchLimits, is_undirected: bool, bfs_result: BfsResult
) -> FloatArray:
    probabilities = np.zeros((len(nodes), limits.hops), np.float32)
    # By position in the search. `root_probabilities` is for a step along an implied edge to the root.
    weight_sums, edge_counts, root_probabilities, distribution, next_distribution = np.empty(
        (5, len(bfs_result.nodes)), np.float64
    )
    origins, neighbors, weights = (
        bfs_result.edge_destinations,
        bfs_result.edge_neighbors,
        bfs_result.edge_weights,
    )
    for row, node in enumerate(nodes):
        node_count, edge_count, hop_count = run_bfs(graph, node, node, limits.fanout, limits, bfs_result)
        clear_buckets(bfs_result, node_count)
        expanded_count = np.searchsorted(bfs_result.distances[:node_count], hop_count)
        (
            weight_sums[:expanded_count],
            edge_counts[:expanded_count],
            root_probabilities[:expanded_count],
            distribution[:expanded_count],
        ) = 0, 0, 0, 0
        for edge in range(edge_count):
            weight_sums[origins[edge]] += weights[edge]
            edge_counts[origins[edge]] += 1
        # A stored neighbor's list lacks an unseen root, so imply the reverse edge that an upsert would add.
        for edge in range(int(edge_counts[0]) if is_undirected and node < 0 else 0):
            position, neighbor = neighbors[edge], bfs_result.nodes[neighbors[edge]]
            if neighbor >= 0:
                total_weight = (
                    weight_sums[position] * graph.stored.lengths[neighbor] / max(edge_counts[position], 1)
                )
                root_probabilities[position] += weights[edge] / (weights[edge] + total_weight)
        # Compact the edges between expanded nodes in place, with transition probabilities as their weights.
        transition_count = 0
        for edge in range(edge_count):
            origin = origins[edge]
            if neighbors[edge] < expanded_count:
                weights[transition_count] = (
                    weights[edge] / weight_sums[origin] * max(1 - root_probabilities[origin], 0)
                )
                origins[transition_count], neighbors[transition_count] = origin, neighbors[edge]
                transition_count += 1
        distribution[0] = 1
        for step in range(limits.hops):
            implied_return = 0.0
            for position in range(expanded_count):
                implied_return += distribution[position] * root_probabilities[position]
                next_distribution[position] = 0
            next_distribution[0] = implied_return
            for edge in range(transition_count):
                next_distribution[neighbors[edge]] += distribution[origins[edge]] * weights[edge]
            probabilities[row, step] = next_distribution[0]
            distribution, next_distribution = next_distribution, distribution
    return probabilities
