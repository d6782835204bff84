"""Fits the bounds on text columns from a trained network's scores."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from nodekin_graph.adjacency import Links, get_links
from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray, split_range
from nodekin_graph.features.encoders import SentenceEncoder, TagsEncoder, TextEncoder
from nodekin_graph.features.text_bound import TextBound
from nodekin_graph.graph import Edges
from nodekin_graph.ids import IdTable, pack_ids
from nodekin_graph.inference.full_graph import CHUNK_NODES, embed_graph
from nodekin_models.data.splits import GraphSplit, Scenario
from nodekin_models.metrics.ranking import ScoreFunction, find_top_nodes
from nodekin_models.training.tasks.base import Task

QUERY_COUNT = 256
HIT_COUNT = 10  # the k of each sampled query
# Text alone may put a new node among the hits of as many queries as the node with this rank in hit frequency.
REFERENCE_RANK = 10
# The quantiles of the training nodes' gains that bound those of a new node. A rank limit is at least 1.
MEAN_GAIN_QUANTILE = 0.99
RANK_GAIN_QUANTILE = 0.9
SAMPLE_SIZE = 2000  # the nodes whose mean input row is the typical node
MAX_SLOPE = float(np.finfo(np.float16).max)


class _QuerySample(NamedTuple):
    """Sampled queries for one candidate type."""

    embeddings: FloatArray  # [queries, dim]
    hit_thresholds: FloatArray  # [queries] the score of each query's last hit
    reference_count: int  # the queries whose hits include the node at REFERENCE_RANK


def fit_text_bounds(task: Task) -> tuple[TextBound, ...]:
    """Returns the bounds of a link model's text and tags columns. The network must be in evaluation mode.

    A column gets no bound if no query ranks a node without text below its top hits, as in a tiny graph.
    """
    graph = task.job.graph
    columns = [
        (type_index, encoder.column)
        for type_index, encoders in enumerate(task.bundle.manifest.encoders)
        for encoder in encoders
        if isinstance(encoder, TextEncoder | TagsEncoder | SentenceEncoder) and encoder.width
    ]
    if task.job.recipe.task != "link" or not columns:
        return ()
    split = GraphSplit(graph, task.job.visible, graph.get_main_channel())
    encode = partial(task.inputs.get_input_range, task.vectors)
    tables = embed_graph(task.embedder, graph, split.adjacency, threads=1, encode=encode, last_only=True)
    bounds = []
    for type_index, column in columns:
        candidate_mask = split.get_type_mask(type_index)
        queries = _sample_queries(split, tables[-1], type_index, candidate_mask)
        if queries and (
            bound := _fit_bound(task, type_index, column, np.flatnonzero(candidate_mask), queries)
        ):
            bounds.append(bound)
    return tuple(bounds)


def _sample_queries(
    split: GraphSplit, embeddings: FloatArray, type_index: int, candidate_mask: BoolArray
) -> _QuerySample | None:
    """Samples linked nodes that can query `type_index`. Returns None unless one has HIT_COUNT hits."""
    graph = split.graph
    query_types = list(graph.schema.get_joined_types(type_index))
    nodes = np.flatnonzero(np.isin(graph.ids.types[: graph.count], query_types) & graph.get_linked_mask())
    if not len(nodes) or np.count_nonzero(candidate_mask) < HIT_COUNT:
        return None
    nodes = np.random.default_rng(0).choice(nodes, min(QUERY_COUNT, len(nodes)), replace=False)

    def create_score_function(_: Scenario, candidates: IndexArray) -> ScoreFunction:
        keys = torch.from_numpy(embeddings[candidates])
        return lambda start, stop: torch.from_numpy(embeddings[nodes[start:stop]]) @ keys.T

    context = get_links(split.adjacency, nodes)
    scenario = Scenario("", split, nodes, False, context, Links.concatenate([]), candidate_mask)
    hits = find_top_nodes(scenario, create_score_function, HIT_COUNT)
    is_complete = hits[:, -1] >= 0
    if not is_complete.any():
        return None
    query_embeddings, hits = embeddings[nodes[is_complete]], hits[is_complete]
    hit_counts = np.sort(np.unique_counts(hits).counts)
    thresholds = np.vecdot(query_embeddings, embeddings[hits[:, -1]])
    return _QuerySample(query_embeddings, thresholds, int(hit_counts[-REFERENCE_RANK]))


def _fit_bound(
    task: Task, type_index: int, column: str, nodes: IndexArray, queries: _QuerySample
) -> TextBound | None:
    """Returns the bound of one column. `nodes` holds the training nodes of its type."""
    span = task.embedder.layout.get_span(type_index, column)
    slopes, base_scores = _measure_slopes(task, nodes[:: 1 + len(nodes) // SAMPLE_SIZE], span, queries)
    # A query without a positive margin is omitted, because the node is among its hits even without text.
    margins = queries.hit_thresholds - base_scores
    query_slopes = slopes[:, margins > 0] / margins[margins > 0]
    if not query_slopes.size:
        return None
    bound = TextBound(
        type=type_index,
        column=column,
        mean_slopes=tuple(slopes.mean(axis=1).tolist()),
        query_slopes=query_slopes.clip(-MAX_SLOPE, MAX_SLOPE).astype("<f2").tobytes(),
        query_rank=min(queries.reference_count, query_slopes.shape[1]),
        new_node_limits=(np.inf, np.inf),
        known_node_limits=(np.inf, np.inf),
    )
    mean_gains, rank_gains = np.concatenate(
        [
            bound.compute_gains(task.inputs.get_dense_rows(nodes[start:stop])[:, span])
            for start, stop in split_range(0, len(nodes), CHUNK_NODES)
        ]
    ).T
    mean_limits = np.quantile(mean_gains, [MEAN_GAIN_QUANTILE, 1]).clip(0).tolist()
    rank_limits = np.quantile(rank_gains, [RANK_GAIN_QUANTILE, 1]).clip(1).tolist()
    new_node_limits, known_node_limits = zip(mean_limits, rank_limits)
    return msgspec.structs.replace(
        bound, new_node_limits=new_node_limits, known_node_limits=known_node_limits
    )


def _measure_slopes(
    task: Task, nodes: IndexArray, span: slice, queries: _QuerySample
) -> tuple[FloatArray, FloatArray]:
    """Returns a typical unseen node's score slopes [span width, queries], and its scores without text."""
    input_rows = task.inputs.get_input_rows(nodes, np.zeros_like(task.vectors[nodes]))
    step_size = (
        np.sqrt(np.square(input_rows[:, span]).sum() / max(np.count_nonzero(input_rows[:, span]), 1)) or 1
    )
    width = span.stop - span.start
    probe_rows = np.tile(input_rows.mean(axis=0), (width + 1, 1))
    probe_rows[:, span] = step_size * np.eye(width + 1, width)  # the last probe has no text
    scores = _embed_isolated_nodes(task, probe_rows) @ queries.embeddings.T
    return np.asarray((scores[:-1] - scores[-1]) / step_size, np.float32), scores[-1]


def _embed_isolated_nodes(task: Task, input_rows: FloatArray) -> FloatArray:
    """Embeds nodes that have no id and no edges, as a graph so that it works for every model family."""
    schema, events = task.job.graph.schema, task.job.graph.events
    ids = IdTable.create_empty(schema.type_names)
    ids.add_ids(
        pack_ids([str(index) for index in range(len(input_rows))]), np.zeros(len(input_rows), np.uint8)
    )
    ids.hashes[:] = 0
    graph = replace(
        task.job.graph,
        ids=ids,
        edges=[Edges.concatenate([]) for _ in schema.relations],
        events=None if events is None else events.select(slice(0)),
    )
    return embed_graph(
        task.embedder,
        graph,
        graph.build_adjacency(),
        threads=1,
        encode=lambda start, stop: input_rows[start:stop],
    )[-1]
