"""A reference implementation of the temporal models, one node and one event at a time, in plain Python."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.embedder import GraphView


class _Entry(NamedTuple):
    neighbor: int
    time: float
    features: list[float]


class _Reference:
    def __init__(self, fixture, graph):
        self._network = fixture.network
        self._config = fixture.model.manifest.structure.temporal
        self._events = list(zip(*(column.tolist() for column in graph.events)))[::-1]  # newest first
        embedder = open_cpu_embedder(fixture.model)
        inputs = embedder.build_inputs(
            embedder.layout.encode_span(graph, 0, graph.count),
            GraphView(graph.build_adjacency(), graph.ids.hashes),
            np.arange(graph.count),
        )
        self._first_rows = self._network.compute_first_rows(*map(torch.from_numpy, inputs))
        self._compute_row = functools.cache(self._compute_row)

    def embed_node(self, node, time):
        config, entries = self._config, self._get_entries_before(node, time)
        if config.windows:
            window_ages = [time // config.window - entry.time // config.window for entry in entries]
            indexes = [
                index
                for index, age in enumerate(window_ages)
                if age < config.windows and window_ages[:index].count(age) < config.history
            ]
            entries, secondary_ages = (
                [entries[index] for index in indexes],
                [window_ages[index] for index in indexes],
            )
        else:
            entries = entries[: config.history]
            secondary_ages = [np.log1p(self._count_other_events(entry.time, time)) for entry in entries]
        ages = [time - entry.time for entry in entries]
        return self._run_layer(len(self._network.layers) - 1, node, entries, time, ages, secondary_ages)

    def _get_entries_before(self, node, time):
        return [
            _Entry(target if source == node else source, event_time, features)
            for source, target, _, event_time, features in self._events
            if node in (source, target) and event_time < time
        ]

    def _count_other_events(self, start_time, stop_time):
        return max(0, sum(start_time <= time < stop_time for _, _, _, time, _ in self._events) - 1)

    def _compute_row(self, node, time):
        """Returns the node's row, with the memory that it has just before `time`."""
        entries = self._get_entries_before(node, time)
        if not self._config.memory or not entries:
            return self._first_rows[node]
        last_time = entries[0].time
        previous_time = next((entry.time for entry in entries if entry.time < last_time), last_time)
        entries = [entry for entry in entries if entry.time == last_time][: self._config.history]
        ages = [last_time - previous_time] * len(entries)
        secondary_ages = [np.log1p(self._count_other_events(previous_time, last_time))] * len(entries)
        return self._run_layer(0, node, entries, last_time, ages, secondary_ages)

    def _run_layer(self, layer_index, node, entries, time, ages, secondary_ages):
        """Runs the layer at `layer_index` on `entries` and one column of padding."""
        row_nodes = (node, *(entry.neighbor for entry in entries), node)
        rows = torch.stack([self._compute_row(row_node, time) for row_node in row_nodes])
        columns = [
            [1, np.log1p(age / self._config.unit), secondary_age, *np.arcsinh(entry.features)]
            for entry, age, secondary_age in zip(entries, ages, secondary_ages)
        ]
        weights = torch.tensor([*columns, [0, 0, 0, 0]], dtype=torch.float32).T
        degrees = torch.zeros(1, 1)
        return self._network.compute_next_rows(layer_index, rows[:1], rows[None, 1:], weights[None], degrees)[
            0
        ]


@torch.no_grad()
def compute_reference_embeddings(fixture, graph, time):
    """Returns the embedding of each node of `graph` at `time`, by id."""
    reference = _Reference(fixture, graph)
    ids = graph.ids.get_ids(np.arange(graph.count))
    return {node_id: reference.embed_node(node, time).numpy() for node, node_id in enumerate(ids)}
