"""The edges that were undated before their first event. They remain after their events are removed."""

import numpy as np

from nodekin_graph.arrays import BoolArray, HashArray
from nodekin_graph.events import Events
from nodekin_graph.ids import IdTable
from nodekin_graph.schema import Schema


class UndatedEdges:
    """A set of edges, each identified by any of its events. Its keys do not depend on node indexes."""

    def __init__(self, schema: Schema, ids: IdTable, keys: HashArray) -> None:
        self._schema = schema
        self._ids = ids
        self._keys: set[int] = set(keys.tolist())

    def add_edges(self, events: Events) -> None:
        """Adds the edges of `events`."""
        if len(events.times):
            self._keys.update(self._compute_keys(events))

    def remove_edges(self, events: Events) -> BoolArray:
        """Removes the edges of `events`, and returns the mask of the events whose edge was in the set."""
        if not self._keys:
            return np.zeros(len(events.times), np.bool_)
        keys = self._compute_keys(events)
        is_member = np.array([key in self._keys for key in keys], np.bool_)
        self._keys.difference_update(keys)
        return is_member

    def to_array(self) -> HashArray:
        """Returns the sorted keys, which the constructor accepts."""
        return np.sort(np.fromiter(self._keys, np.uint64))

    def _compute_keys(self, events: Events) -> list[int]:
        events = events._replace(times=np.zeros(len(events.times)))
        return list(events.compute_keys(self._schema, self._ids.hashes).tolist())
