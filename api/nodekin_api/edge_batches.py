"""Splits the edges and events of a graph into the batches that `ingest` writes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nodekin_graph.arrays import Array, FloatArray, split_range
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph, find_edge_indexes

# Reads wait while a write is applied, so each write is limited to a few milliseconds of work.
EDGES_PER_WRITE = 5000


class EdgeBatch(NamedTuple):
    """Edges of one relation. With `times` they are events, and a pair may be repeated."""

    relation_index: int
    edges: Edges
    times: Array | None = None
    features: FloatArray | None = None


def split_into_batches(graph: Graph, increment: bool) -> list[EdgeBatch]:
    """Returns the write batches that reproduce the events and the edge weights of `graph`.

    Undated edges are last, so their default time, the store's clock, is the same in a repeated run.
    """
    events = graph.events or Events.create_empty(0)
    if graph.schema.temporal:
        return list(_split_in_time_order(events))
    event_batches, undated_batches = [], []
    for relation_index, relation in enumerate(graph.schema.relations):
        edges = Edges.concatenate(
            [graph.edges[relation_index], *filter(None, [graph.excluded_edges.get(relation_index)])]
        )
        if (
            increment
            and len(edges.sources)
            and relation.weight_column
            and relation.aggregate in ("max", "last")
        ):
            raise InputError(
                f"--increment sums weights, but relation {quote_value(relation)} has --aggregate "
                f"{relation.aggregate}; omit --increment"
            )
        if len((relation_events := events.select(events.relations == relation_index)).times):
            event_edges, edges = _assign_weights(
                relation_events, edges, graph.schema.is_symmetric(relation), increment
            )
            event_batches += [
                EdgeBatch(relation_index, event_edges.select(row_slice), relation_events.times[row_slice])
                for row_slice in _split_into_slices(0, len(event_edges.sources))
            ]
        undated_batches += [
            EdgeBatch(relation_index, edges.select(row_slice))
            for row_slice in _split_into_slices(0, len(edges.sources))
        ]
    return event_batches + undated_batches


def hash_batches(graph: Graph, batches: list[EdgeBatch]) -> str:
    """Returns a hash of the relations, ids, weights and times in `batches`."""
    hasher = xxhash.xxh3_128()
    for relation_index, (sources, targets, weights), times, _ in batches:
        hasher.update(str(graph.schema.relations[relation_index]).encode())
        for array in (graph.ids.hashes[sources], graph.ids.hashes[targets], weights, times):
            hasher.update(b"" if array is None else array.tobytes())
    return hasher.hexdigest()


def _assign_weights(events: Events, edges: Edges, is_symmetric: bool, increment: bool) -> tuple[Edges, Edges]:
    """Returns a weighted row for each of one relation's `events`, and those of `edges` that have no event.

    Each event has its pair's weight, except that for an `increment` all but the pair's latest have 0.
    """
    edge_indexes = find_edge_indexes(edges, events.sources, events.targets, is_symmetric)
    event_indexes = np.arange(len(edge_indexes))
    latest_event_indexes = np.full(len(edges.sources), -1)
    np.maximum.at(latest_event_indexes, edge_indexes, event_indexes)
    weights = edges.weights[edge_indexes]
    if increment:
        weights[latest_event_indexes[edge_indexes] != event_indexes] = 0
    return Edges(events.sources, events.targets, weights), edges.select(latest_event_indexes < 0)


def _split_in_time_order(events: Events) -> Iterator[EdgeBatch]:
    """Yields `events` in batches, by ascending time. Events with equal times are grouped by relation."""
    events = events.select(np.lexsort((events.relations, events.times)))
    boundaries = [0, *(np.flatnonzero(np.diff(events.relations)) + 1).tolist(), len(events.times)]
    for start, stop in pairwise(boundaries):
        for row_slice in _split_into_slices(start, stop):
            sources, targets, relations, times, features = events.select(row_slice)
            edges = Edges(sources, targets, np.ones(len(times), np.float32))
            yield EdgeBatch(int(relations[0]), edges, times, features if features.size else None)


def _split_into_slices(start: int, stop: int) -> list[slice]:
    return [slice(*row_range) for row_range in split_range(start, stop, EDGES_PER_WRITE)]


def to_add_edges_arguments(graph: Graph, batch: EdgeBatch) -> dict[str, Any]:
    """Returns the keyword arguments with which `Client.add_edges` writes a batch of `graph`."""
    relation_index, edges, times, features = batch
    relation = graph.schema.relations[relation_index]
    return {
        "edges": list(zip(graph.ids.get_ids(edges.sources), graph.ids.get_ids(edges.targets))),
        "types": (relation.source, relation.target),
        "relation": relation.name,
        "weights": edges.weights if relation.weight_column else None,
        "times": times,
        "features": features,
    }
