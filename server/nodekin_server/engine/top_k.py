"""Computes the recommendations of every stored node of a type, on all cores."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nodekin_graph.arrays import split_range
from nodekin_graph.threads import get_thread_count
from nodekin_server.commands import NO_NAMED_NEIGHBORS, NodeBatch, RecommendOptions
from nodekin_server.engine.embed import Engine
from nodekin_server.engine.recommend import Recommendations, Recommender
from nodekin_server.state.state import StoreState

MAX_BATCH_QUERIES = 512
MAX_BATCH_HITS = 50_000


def iterate_top_k(
    state: StoreState, query_type: int, options: RecommendOptions
) -> Iterator[tuple[list[str], Recommendations]]:
    """Yields the query ids and the hits of consecutive batches. `state` must not change meanwhile.

    At most two batches for each thread are in memory.
    """
    graph = state.graph
    recommender = Recommender(Engine(graph.schema, state.embedder, state), state, options)
    nodes = graph.get_nodes_of_type(query_type)

    def recommend_batch(row_range: tuple[int, int]) -> tuple[list[str], Recommendations]:
        batch = nodes[slice(*row_range)]
        ids, is_stored = graph.ids.get_ids(batch), np.ones(len(batch), np.bool_)
        queries = NodeBatch(graph.ids.types[batch], ids, is_stored, [], NO_NAMED_NEIGHBORS, None, None)
        return ids, recommender.recommend_for_nodes(queries, None)

    batch_size = max(1, min(MAX_BATCH_QUERIES, MAX_BATCH_HITS // (options.rules.offset + options.k)))
    with ThreadPoolExecutor(thread_count := get_thread_count(), "nodekin-top-k") as pool:
        yield from pool.map(
            recommend_batch, split_range(0, len(nodes), batch_size), buffersize=2 * thread_count
        )
