"""Selects the nodes of each training step, and the neighbors that they aggregate."""

import math
from typing import NamedTuple

import numpy as np
import pymetis
import scipy.sparse

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency, get_links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.blocks import NO_NEIGHBOR_LIMIT, NeighborLists, compute_degrees
from nodekin_graph.graph import Graph
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.sampling import sample_links
from nodekin_graph.structure.attention_sets import build_attention_sets
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_models.config import Recipe

NODES_PER_PARTITION = 250  # unless the recipe sets `parts`


class Subgraph(NamedTuple):
    """A sampled subgraph. `nodes` starts with the seeds and continues hop by hop.

    The nodes that a layer computes therefore precede those that it only aggregates from.
    """

    nodes: IndexArray
    degrees: FloatArray  # [nodes, 1] in the whole graph
    # For each layer, the computed nodes' neighbors as indices into `nodes`.
    neighbor_lists: list[NeighborLists]


class Sampler:
    """Samples batches and neighbors by the recipe's `sampler`.

    `neighbor` samples up to a fan-out of each node's neighbors, and `full` takes all of them. `cluster`
    (Chiang et al. 2019) takes all the neighbors that lie in a few of the graph's METIS partitions.
    """

    def __init__(
        self, graph: Graph, adjacency: Adjacency, recipe: Recipe, manifest: Manifest, rng: np.random.Generator
    ) -> None:
        self.adjacency = adjacency
        self.degrees = compute_degrees(adjacency, np.arange(graph.count), manifest.sends_degree)
        self.excluded: BoolArray = np.zeros(graph.count, np.bool_)  # never sampled as neighbors
        self.combined_graph = CombinedGraph(adjacency, graph.ids.hashes, absent=self.excluded)
        self._recipe = recipe
        self._manifest = manifest
        self._rng = rng
        self._local_indices = np.full(graph.count, -1)  # scratch space, which is all -1 between calls
        self._partitions = None
        if recipe.sampler == "cluster":
            partition_count = recipe.parts or math.ceil(graph.count / NODES_PER_PARTITION)
            self._partitions = partition_graph(graph, partition_count, recipe.seed)

    def split_batches(self, nodes: IndexArray) -> list[IndexArray]:
        """Shuffles `nodes` into the seed batches of one epoch."""
        if self._partitions is not None:
            partition_ranks = self._rng.permutation(self._partitions.max() + 1)
            batch_indices = partition_ranks[self._partitions[nodes]] // self._recipe.parts_per_batch
            order = np.argsort(batch_indices, kind="stable")
            return np.split(nodes[order], np.flatnonzero(np.diff(batch_indices[order])) + 1)
        batch_count = 1 if self._recipe.sampler == "full" else math.ceil(len(nodes) / self._recipe.batch_size)
        return np.array_split(self._rng.permutation(nodes), batch_count)

    def restrict_to_partitions(self, seeds: IndexArray) -> None:
        """With `cluster`, excludes all nodes outside the partitions of `seeds` until the next call."""
        if self._partitions is not None:
            seed_counts = np.bincount(self._partitions[seeds], minlength=self._partitions.max() + 1)
            self.excluded[:] = seed_counts[self._partitions] == 0

    def sample_neighbors(self, nodes: IndexArray, depth: int) -> Links:
        """Returns sampled links whose destinations are indices into `nodes`.

        `depth` counts hops outwards from the batch, so depth 0 is the last layer.
        """
        if self._recipe.sampler == "neighbor":
            fanout = self._recipe.fanouts[min(depth, len(self._recipe.fanouts) - 1)]
        else:
            fanout = self._recipe.max_neighbors or NO_NEIGHBOR_LIMIT
        return sample_links(self.adjacency, nodes, fanout, self.excluded, int(self._rng.integers(2**62)))

    def build_neighbor_lists(self, links: Links, nodes: IndexArray) -> NeighborLists:
        """Returns the neighbor lists, or a transformer's attention sets, that `links` give to `nodes`.

        The destinations of `links` are indices into `nodes`.
        """
        request_adjacency = build_request_adjacency(links, len(nodes))
        if not self._manifest.structure.sets:
            return NeighborLists(request_adjacency)
        combined_graph = self.combined_graph._replace(request=request_adjacency)
        return build_attention_sets(self._manifest, combined_graph, -1 - np.arange(len(nodes)), nodes)

    def sample_subgraph(self, seeds: IndexArray) -> Subgraph:
        """Samples one hop for each layer around `seeds`, which must be distinct."""
        nodes, lists_by_depth = seeds, []
        self._local_indices[nodes] = np.arange(len(nodes))
        for depth in range(self._recipe.layers):
            neighbor_lists = self.build_neighbor_lists(self.sample_neighbors(nodes, depth), nodes)
            neighbors = get_links(neighbor_lists.lists, np.arange(len(nodes))).neighbors
            frontier = np.unique(neighbors[self._local_indices[neighbors] < 0])
            self._local_indices[frontier] = np.arange(len(nodes), len(nodes) + len(frontier))
            lists_by_depth.append(renumber_neighbors(neighbor_lists, self._local_indices))
            nodes = np.concatenate([nodes, frontier])
        self._local_indices[nodes] = -1
        return Subgraph(nodes, self.degrees[nodes], lists_by_depth[::-1])


def renumber_neighbors(neighbor_lists: NeighborLists, new_indices: IndexArray) -> NeighborLists:
    """Replaces each neighbor n with `new_indices[n]`.

    Entries in the gaps between lists may be out of range. They are clipped, and never read afterwards.
    """
    neighbors = new_indices.take(neighbor_lists.lists.neighbors, mode="clip").astype(np.int32)
    return neighbor_lists._replace(lists=neighbor_lists.lists._replace(neighbors=neighbors))


def partition_graph(graph: Graph, partition_count: int, seed: int) -> IndexArray:
    """Returns each node's METIS partition."""
    sources = np.concatenate([edges.sources[edges.sources != edges.targets] for edges in graph.edges])
    targets = np.concatenate([edges.targets[edges.sources != edges.targets] for edges in graph.edges])
    matrix = scipy.sparse.csr_array((np.ones(len(sources), np.bool_), (sources, targets)), (graph.count,) * 2)
    matrix = (matrix + matrix.T).tocsr()
    adjacency = pymetis.CSRAdjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64))
    options = pymetis.Options(seed=seed % 2**31)
    _, partitions = pymetis.part_graph(min(partition_count, graph.count), adjacency, options=options)
    return np.asarray(partitions, np.int64)
