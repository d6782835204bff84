"""Embeds a ranker's validation queries with the model that is being trained."""

import numpy as np

from nodekin_graph.adjacency import Links, build_request_adjacency
from nodekin_graph.arrays import BoolArray, FloatArray
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.graph import Graph
from nodekin_graph.sampling import sample_links
from nodekin_graph.temporal.memory import Timeline
from nodekin_models.data.inputs import Inputs
from nodekin_models.metrics.scoring import compute_row_tables
from nodekin_models.ranking.examples import QuerySet, ValidationEmbedder

MAX_QUERY_NEIGHBORS = 64  # of a stored query, in each slot


class HeldOutNodeEmbedder(ValidationEmbedder):
    """Embeds the nodes in `is_held_out`, which a static model was trained without, as unseen nodes."""

    def __init__(
        self, embedder: Embedder, inputs: Inputs, graph: Graph, vectors: FloatArray, is_held_out: BoolArray
    ) -> None:
        self._embedder, self._inputs, self._graph = embedder, inputs, graph
        self._vectors = vectors
        self._is_held_out = is_held_out
        self._earlier_vectors: FloatArray | None = None

    def get_held_out_mask(self, queries: QuerySet) -> BoolArray:
        return np.asarray(self._is_held_out[queries.nodes])

    def embed_queries(self, queries: QuerySet) -> tuple[FloatArray, FloatArray]:
        embedder, graph, adjacency = self._embedder, self._graph, queries.view.query_lists
        view = GraphView(adjacency, graph.ids.hashes)
        tables = compute_row_tables(embedder, self._inputs, graph, adjacency, self._get_vectors(queries))
        links = sample_links(
            adjacency, queries.nodes, MAX_QUERY_NEIGHBORS, np.zeros(graph.count, np.bool_), 0
        )
        links = Links.concatenate([links.select(queries.is_stored[links.destinations]), queries.sessions])
        x = self._inputs.get_input_rows(queries.nodes, np.zeros_like(self._vectors[queries.nodes]))
        query_vectors = embedder.embed_unseen(x, build_request_adjacency(links, len(x)), tables, view)
        del tables[:-1]  # frees memory for the embeddings
        embedder.backend.mirror_tables(tables)
        return query_vectors, embedder.compute_next_rows(
            embedder.layers - 1, tables[0], view, np.arange(graph.count)
        )

    def _get_vectors(self, queries: QuerySet) -> FloatArray:
        """In a replay, a node without a link at the start has no vector, as in a model of that time."""
        if queries.time == np.inf:
            return self._vectors
        if self._earlier_vectors is None:
            is_linked = (queries.view.query_lists.lengths > 0) | (queries.view.item_lists.lengths > 0)
            self._earlier_vectors = self._vectors * is_linked[:, None]
        return self._earlier_vectors


class LaterEventEmbedder(ValidationEmbedder):
    """Embeds stored nodes with a temporal model that was trained on the events up to `last_training_time`."""

    def __init__(self, timeline: Timeline, table: FloatArray, last_training_time: float) -> None:
        self._timeline, self._table = timeline, table
        self._last_training_time = last_training_time

    def get_held_out_mask(self, queries: QuerySet) -> BoolArray:
        has_session = np.isin(np.arange(len(queries.nodes)), queries.sessions.destinations)
        return np.asarray(~has_session & (queries.time > self._last_training_time))

    def get_training_mask(self, queries: QuerySet) -> BoolArray:
        return np.full(len(queries.nodes), queries.time <= self._last_training_time)

    def embed_queries(self, queries: QuerySet) -> tuple[FloatArray, FloatArray]:
        nodes = np.arange(len(self._table))
        embeddings = self._timeline.embed_nodes(self._table, nodes, np.full(len(nodes), queries.time))
        return embeddings[queries.nodes], embeddings
