"""A timed graph as a log, from which the graph at any earlier time can be reconstructed."""

from dataclasses import replace

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph, find_edge_indexes, select_max_by_key
from nodekin_models.data.splits import GraphSplit
from nodekin_models.data.targets import compute_pair_keys


class EventLog:
    """The events of a graph, each with the weight that its pair had after it.

    Edges without events precede all events. A node exists from its first edge, even if a node table lists it,
    because such a table reveals which nodes will have events.

    Args:
        full_split: A split whose graph has events.
        event_weights: The result of `nodekin_tables.event_weights.load_event_weights`. Without it, a relation
            with a repeated pair gets its default weight, because the final weights include later events.
    """

    def __init__(self, full_split: GraphSplit, event_weights: FloatArray | None = None) -> None:
        graph = full_split.graph
        assert graph.events is not None
        self.full_split = full_split
        self.events: Events = graph.events
        self._weights = (
            np.ones(len(self.events.times), np.float32) if event_weights is None else event_weights
        )
        self._undated_edges = []
        self._creation_times = np.full(graph.count, np.inf)
        for endpoints in self.events[:2]:
            np.minimum.at(self._creation_times, endpoints, self.events.times)
        for relation_index, relation in enumerate(graph.schema.relations):
            edges = Edges.concatenate(
                [graph.edges[relation_index], *filter(None, [graph.excluded_edges.get(relation_index)])]
            )
            in_relation = self.events.relations == relation_index
            event_pairs = compute_pair_keys(graph.schema, self.events.select(in_relation))
            undated_edges = edges.select(~np.isin(compute_pair_keys(graph.schema, edges), event_pairs))
            self._undated_edges.append(undated_edges)
            self._creation_times[undated_edges.sources] = self._creation_times[
                undated_edges.targets
            ] = -np.inf
            if event_weights is not None or not relation.weight_column:
                continue
            if len(event_pairs) + len(undated_edges.sources) > len(edges.sources):
                self._weights[in_relation] = max(relation.min_weight, 1)
            else:
                sources, targets = self.events.select(in_relation)[:2]
                indexes = find_edge_indexes(edges, sources, targets, graph.schema.is_symmetric(relation))
                self._weights[in_relation] = edges.weights[indexes]

    def select_target_events(self) -> Events:
        """Returns the events of the predicted relation that reach its `min_weight`."""
        relation_index = self.full_split.channel.relation
        min_weight = np.float32(self.full_split.graph.schema.relations[relation_index].min_weight)
        return self.events.select((self.events.relations == relation_index) & (self._weights >= min_weight))

    def select_past(self, time: float) -> GraphSplit:
        """Returns the split of the events before `time`. Nodes created before `time` are visible."""
        return self.full_split.with_graph(self.select_period(-np.inf, time), self._creation_times < time)

    def select_period(self, start_time: float, stop_time: float) -> Graph:
        """Returns the events in [start_time, stop_time), and their edges with the weights at `stop_time`."""
        graph = self.full_split.graph
        period = slice(*np.searchsorted(self.events.times, [start_time, stop_time]))
        events, weights = self.events.select(period), self._weights[period]
        edges, excluded_edges = [], {}
        for relation_index, relation in enumerate(graph.schema.relations):
            rows = Edges(events.sources, events.targets, weights).select(events.relations == relation_index)
            if start_time == -np.inf:
                rows = Edges.concatenate([self._undated_edges[relation_index], rows])
            merged_edges = select_max_by_key(rows, None, graph.schema.is_symmetric(relation))
            is_below_min_weight = merged_edges.weights < np.float32(relation.min_weight)
            edges.append(merged_edges.select(~is_below_min_weight))
            if is_below_min_weight.any():
                excluded_edges[relation_index] = merged_edges.select(is_below_min_weight)
        return replace(graph.with_edges(edges), events=events, excluded_edges=excluded_edges)
