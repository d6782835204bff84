"""The examples that a model predicts: the links of a static graph, or the events of a temporal one."""

from abc import ABC, abstractmethod
from typing import override

import numpy as np

from nodekin_graph.arrays import Array, IndexArray
from nodekin_graph.events import Events
from nodekin_graph.graph import Graph
from nodekin_graph.schema import Schema
from nodekin_models.data.targets import (
    compute_pair_keys,
    get_channel_links,
    get_target_channel,
    select_target_events,
)


class ExampleSource(ABC):
    """Defines the examples of a graph. Each example's source is a query node, and its target is an item."""

    @abstractmethod
    def list_examples(self, graph: Graph, target_relation: str | None) -> Events:
        """Returns all examples of `target_relation`. An undated one has the time -inf."""

    @abstractmethod
    def select_scorable_examples(self, examples: Events, training_graph: Graph) -> Events:
        """Returns those of `examples` that a model trained on `training_graph` can rank."""


class _LinkExamples(ExampleSource):
    @override
    def list_examples(self, graph: Graph, target_relation: str | None) -> Events:
        channel = get_target_channel(graph, target_relation)
        queries, items = get_channel_links(graph, channel)
        link_count = len(queries)
        no_features = np.empty((link_count, 0), np.float32)
        links = Events(
            queries, items, np.full(link_count, channel.relation), np.full(link_count, -np.inf), no_features
        )
        if graph.events is None or not len(graph.events.times):
            return links
        pair_keys = compute_pair_keys(graph.schema, to_edge_order(graph.schema, links))
        return links._replace(times=_find_first_times(graph, graph.events, pair_keys))

    @override
    def select_scorable_examples(self, examples: Events, training_graph: Graph) -> Events:
        # A static model cannot learn that an item without a training edge will be popular.
        return examples.select(training_graph.get_linked_mask()[examples.targets])


class _EventExamples(ExampleSource):
    @override
    def list_examples(self, graph: Graph, target_relation: str | None) -> Events:
        assert graph.events is not None
        return select_target_events(graph.schema, graph.events, target_relation)

    @override
    def select_scorable_examples(self, examples: Events, training_graph: Graph) -> Events:
        return examples  # A temporal model scores each event from the events just before it.


def get_example_source(schema: Schema) -> ExampleSource:
    """Returns the source of the examples that a model of `schema` predicts."""
    return _EventExamples() if schema.temporal else _LinkExamples()


def to_edge_order(schema: Schema, links: Events) -> Events:
    """Returns a static model's examples as edges. In a directed graph, a query node is its edge's target."""
    return links._replace(sources=links.targets, targets=links.sources) if schema.directed else links


def _find_first_times(graph: Graph, events: Events, pair_keys: IndexArray) -> Array:
    """Returns the time of each pair's first event in any relation, or -inf if it has none."""
    keys, first_rows = np.unique(compute_pair_keys(graph.schema, events), return_index=True)
    indices = np.searchsorted(keys, pair_keys).clip(max=len(keys) - 1)
    return np.where(keys[indices] == pair_keys, events.times[first_rows[indices]], -np.inf)
