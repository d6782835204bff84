"""Events: edges with a time. The relation, the two endpoints and the time identify an event."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, FloatArray, HashArray, IndexArray
from nodekin_graph.ids import mix_hashes
from nodekin_graph.schema import Schema

MAX_TIME = 1e19  # in any unit
MAX_EVENT_FEATURE = 1e30


class Events(NamedTuple):
    """Events in columnar form, with node indexes as endpoints."""

    sources: IndexArray
    targets: IndexArray
    relations: IndexArray
    times: Array  # float64, because float32 resolves a Unix time only to 128 s
    features: FloatArray  # [events, columns]

    @classmethod
    def create_empty(cls, column_count: int) -> Events:
        """Returns zero events with `column_count` feature columns."""
        no_indexes = np.empty(0, np.int64)
        return cls(no_indexes, no_indexes, no_indexes, np.empty(0), np.empty((0, column_count), np.float32))

    @classmethod
    def concatenate(cls, batches: Iterable[Events]) -> Events:
        """Returns the events of one or more batches, in their order."""
        return cls._make(map(np.concatenate, zip(*batches)))

    def select(self, selector: Array | slice) -> Events:
        """Returns the events that a mask, an index array or a slice selects."""
        return Events._make(column[selector] for column in self)

    def compute_keys(self, schema: Schema, hashes: HashArray) -> HashArray:
        """Returns a hash of each event's relation, endpoints and time. `hashes` has one for each node."""
        sources, targets = hashes[self.sources], hashes[self.targets]
        is_symmetric = np.array([schema.is_symmetric(relation) for relation in schema.relations], np.bool_)
        is_swapped = is_symmetric[self.relations] & (sources > targets)
        first_hashes, second_hashes = (
            np.where(is_swapped, targets, sources),
            np.where(is_swapped, sources, targets),
        )
        time_bits = (self.times + 0.0).view(np.uint64)  # adding 0 turns -0.0 into 0.0
        return mix_hashes(
            mix_hashes(mix_hashes(first_hashes) + second_hashes)
            + mix_hashes(time_bits)
            + self.relations.astype(np.uint64)
        )

    def compute_order(self, keys: HashArray) -> IndexArray:
        """Returns the stable permutation that sorts the events by time and then by their `keys`."""
        times = self.times
        if ((times[:-1] < times[1:]) | ((times[:-1] == times[1:]) & (keys[:-1] <= keys[1:]))).all():
            return np.arange(len(keys))
        return np.lexsort((keys, times))

    def remove_duplicates(self, schema: Schema, hashes: HashArray) -> tuple[Events, HashArray]:
        """Returns the last copy of each distinct event, sorted by time and then by key, and their keys."""
        keys = self.compute_keys(schema, hashes)
        order = self.compute_order(keys)
        sorted_keys = keys[order]
        order = np.delete(order, np.flatnonzero(sorted_keys[:-1] == sorted_keys[1:]))
        return self.select(order), keys[order]
