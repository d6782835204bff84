"""Builds a checkpoint by embedding and indexing a whole graph."""

from pathlib import Path

import numpy as np

from nodekin_graph.adjacency import Adjacency, build_request_adjacency, get_links
from nodekin_graph.arrays import FloatArray
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from nodekin_graph.sampling import shuffle_positions
from nodekin_graph.similarity import Metric
from nodekin_server.checkpoint.index_files import write_index
from nodekin_server.checkpoint.item_table import ensure_item_table
from nodekin_server.checkpoint.metadata import CheckpointMetadata, IndexMetadata
from nodekin_server.checkpoint.writer import CheckpointWriter
from nodekin_server.index.index_set import get_query_types
from nodekin_server.index.tuning import MAX_EXACT_NODES, TuningQueries, build_index
from nodekin_server.mutable_graph.stream_state import INITIAL_STREAM_STATE, StreamState

TUNING_QUERY_COUNT = 1000  # For each group of queries.
MAX_TUNING_NEIGHBORS = 25  # A simulated unseen node has from 1 to this many neighbors.


def write_checkpoint(
    directory: Path,
    model: Model,
    embedder: Embedder,
    graph: Graph,
    position: int = 0,
    previous_model: Model | None = None,
    stream_state: StreamState = INITIAL_STREAM_STATE,
) -> CheckpointMetadata:
    """Writes a checkpoint of `graph`, which holds the writes up to log `position`. It syncs no file."""
    writer = CheckpointWriter(directory, model, previous_model, graph, stream_state)
    adjacency = writer.write_adjacency()
    writer.write_item_table(
        ensure_item_table(stream_state.item_table, model.manifest.ranker, graph, adjacency, position)
    )
    family_state = embedder.neighborhood.build_state(graph)
    embedder.neighborhood.save_state(family_state, writer.write_memory)
    tables = embed_graph(embedder, graph, adjacency, writer.write_rows, family_state=family_state)
    model_metric = model.manifest.metric

    def write_type_index(type_index: int, metric: Metric, query_types: list[int]) -> IndexMetadata | None:
        start, stop = graph.bounds[type_index : type_index + 2]
        queries = []
        if stop - start > MAX_EXACT_NODES:
            queries = _sample_tuning_queries(embedder, graph, adjacency, tables, query_types)
        index = build_index(tables[-1], start, stop, queries, metric)
        return write_index(directory, type_index, index, model_metric)

    indexes = [
        {
            metric: write_type_index(type_index, metric, query_types)
            for metric, query_types in get_query_types(graph.schema, model_metric, type_index).items()
        }
        for type_index in range(len(graph.schema.node_types))
    ]
    return writer.write_metadata(position, indexes)


def _sample_tuning_queries(
    embedder: Embedder, graph: Graph, adjacency: Adjacency, tables: list[FloatArray], query_types: list[int]
) -> list[TuningQueries]:
    """Returns a group of stored nodes and a group of simulated unseen nodes for each of `query_types`."""
    rng = np.random.default_rng(0)
    query_groups = []
    for query_type in sorted(query_types):
        start, stop = graph.bounds[query_type : query_type + 2]
        if start == stop:
            continue
        nodes = rng.integers(start, stop, TUNING_QUERY_COUNT)
        links = get_links(adjacency, nodes)
        query_groups.append(TuningQueries(tables[-1][nodes], build_request_adjacency(links, len(nodes))))
        if not embedder.neighborhood.tunes_index_on_unseen_nodes:
            continue
        neighbor_counts = rng.integers(1, MAX_TUNING_NEIGHBORS + 1, len(nodes))
        is_sampled = shuffle_positions(links, rng) < neighbor_counts[links.destinations]
        sampled_adjacency = build_request_adjacency(links.select(is_sampled), len(nodes))
        embeddings = embedder.embed_unseen(
            embedder.layout.encode_unseen(graph, nodes),
            sampled_adjacency,
            tables[:-1],
            GraphView(adjacency, graph.ids.hashes),
        )
        query_groups.append(TuningQueries(embeddings, sampled_adjacency))
    return query_groups
