"""The tombstones of a mutable graph, with a lookup of deletion times."""

import numpy as np

from nodekin_graph.arrays import Array, HashArray
from nodekin_graph.tombstones import Tombstones


class TombstoneSet:
    """A checkpoint's tombstones, which are sorted by hash, and those that were added since."""

    def __init__(self, tombstones: Tombstones, position_offset: int = 0) -> None:
        self.position_offset = position_offset
        self._batches = [tombstones]
        self._added_times: dict[int, float] = {}  # By hash, for every batch but the first.

    def record_deletions(self, hashes: HashArray, position: int, time: float) -> Tombstones:
        """Records and returns the tombstones of one write."""
        position += self.position_offset
        tombstones = Tombstones(hashes, np.full(len(hashes), position), np.full(len(hashes), time))
        self._batches.append(tombstones)
        if time > -np.inf:
            for node_hash in hashes.tolist():
                self._added_times[node_hash] = max(time, self._added_times.get(node_hash, time))
        return tombstones

    def get_times(self, hashes: HashArray) -> Array:
        """Returns the latest deletion time of each hash, or negative infinity if it has none."""
        sorted_tombstones = self._batches[0]
        times = np.full(len(hashes), -np.inf)
        if len(sorted_tombstones.hashes):
            indexes = sorted_tombstones.hashes.searchsorted(hashes) % len(sorted_tombstones.hashes)
            times = np.where(
                sorted_tombstones.hashes[indexes] == hashes, sorted_tombstones.times[indexes], times
            )
        if added_times := self._added_times:
            times = np.maximum(times, [added_times.get(node_hash, -np.inf) for node_hash in hashes.tolist()])
        return times

    def replace_times(self, lower_bound: float, upper_bound: float, new_time: float) -> None:
        """Sets every deletion time in the interval (`lower_bound`, `upper_bound`] to `new_time`."""
        tombstones = self.to_tombstones()
        is_replaced = (tombstones.times > lower_bound) & (tombstones.times <= upper_bound)
        self._batches = [tombstones._replace(times=np.where(is_replaced, new_time, tombstones.times))]
        self._added_times.clear()

    def to_tombstones(self) -> Tombstones:
        """Returns one tombstone for each hash."""
        return Tombstones.merge(self._batches)
