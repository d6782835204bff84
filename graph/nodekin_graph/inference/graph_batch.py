"""Embeds a data set of many small graphs, such as molecules."""

from collections.abc import Callable, Iterator

import numpy as np

from nodekin_graph.adjacency import get_links
from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.embedder import Embedder
from nodekin_graph.graph import Graph
from nodekin_graph.inference.subgraph import RequestRows, build_request_view
from nodekin_graph.model.config import Pooling

BATCH_NODES = 4096


class GraphBatch:
    """Indexes the nodes of a `Graph` by the small graph, in `graph.groups`, to which each belongs."""

    def __init__(self, graph: Graph) -> None:
        assert graph.groups is not None
        self.sizes = np.bincount(graph.groups)
        self._adjacency = graph.build_adjacency()
        self._nodes_by_graph = np.argsort(graph.groups, kind="stable")
        self._starts = np.cumsum(self.sizes) - self.sizes
        self._local_indexes = np.argsort(self._nodes_by_graph) - self._starts[graph.groups]  # within a graph
        self.first_nodes = self._nodes_by_graph[self._starts]

    def get_nodes(self, graphs: IndexArray) -> IndexArray:
        """Returns the nodes of the first graph in `graphs`, then those of the second, and so on."""
        sizes = self.sizes[graphs]
        offsets = (self._starts[graphs] - np.cumsum(sizes) + sizes).repeat(sizes)
        return np.asarray(self._nodes_by_graph[np.arange(len(offsets)) + offsets])

    def get_rows(self, graphs: IndexArray, encode: Callable[[IndexArray], FloatArray]) -> RequestRows:
        """Returns the graphs in the form of a request. `encode` maps nodes to their encoded features."""
        nodes, sizes = self.get_nodes(graphs), self.sizes[graphs]
        first_rows = (np.cumsum(sizes) - sizes).repeat(sizes)
        links = get_links(self._adjacency, nodes)
        neighbor_rows = first_rows[links.destinations] + self._local_indexes[links.neighbors]
        return RequestRows(encode(nodes), links._replace(neighbors=neighbor_rows), graph_sizes=sizes)

    def split_batches(self, graphs: IndexArray) -> Iterator[IndexArray]:
        """Yields consecutive slices of `graphs` with about `BATCH_NODES` nodes each."""
        batch_indexes = np.cumsum(self.sizes[graphs]) // BATCH_NODES
        yield from np.split(graphs, np.flatnonzero(np.diff(batch_indexes)) + 1)

    def embed_graphs(
        self, embedder: Embedder, graphs: IndexArray, encode: Callable[[IndexArray], FloatArray]
    ) -> FloatArray:
        """Returns one pooled embedding for each graph."""
        pooled_batches = []
        for batch in self.split_batches(graphs):
            rows = self.get_rows(batch, encode)
            view, _ = build_request_view(embedder, rows)
            *_, embeddings = embedder.iterate_request_tables(rows.x, view, np.arange(len(rows.x)), [])
            pooled_batches.append(
                pool_embeddings(embeddings, self.sizes[batch], embedder.manifest.structure.pooling)
            )
        return np.concatenate(pooled_batches)


def pool_embeddings(embeddings: FloatArray, sizes: IndexArray, pooling: Pooling | None) -> FloatArray:
    """Returns the sum or, by default, the mean of each graph's node embeddings. No graph may be empty."""
    if not len(sizes):
        return embeddings
    sums = np.add.reduceat(embeddings, np.cumsum(sizes) - sizes, dtype=np.float64)
    return np.asarray(sums if pooling == "sum" else sums / sizes[:, None], np.float32)
