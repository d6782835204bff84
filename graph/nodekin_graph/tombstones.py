"""Records of deleted nodes, which erase their learned vectors and keep late events from recreating them."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array, BoolArray, HashArray, IndexArray


class Tombstones(NamedTuple):
    """For each deletion, the hash of the node's (type, id), the log position of the write, and its time."""

    hashes: HashArray
    positions: IndexArray
    times: Array  # float64; negative infinity if the deletion has no time

    @classmethod
    def merge(cls, parts: list[Tombstones]) -> Tombstones:
        """Returns the last position and the latest time of each hash, sorted by hash."""
        hashes, positions, times = map(np.concatenate, zip(*parts))
        order = np.argsort(hashes)
        unique_hashes, starts = np.unique(hashes[order], return_index=True)
        return cls(
            unique_hashes, *(np.maximum.reduceat(column[order], starts) for column in (positions, times))
        )

    @property
    def keys(self) -> HashArray:
        """A key for each deletion. Deleting the same node again gives a different key."""
        return self.hashes + self.positions.astype(np.uint64)

    def select(self, mask: BoolArray) -> Tombstones:
        """Returns the tombstones that `mask` selects."""
        return Tombstones._make(column[mask] for column in self)


NO_TOMBSTONES = Tombstones(np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0))
