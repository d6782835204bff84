"""The history of a store, whose events can be read back by pair."""

import numpy as np

from nodekin_graph.arrays import Array, IndexArray
from nodekin_graph.temporal.history import History


class PairHistory(History):
    """A `History` that also lists the event times of given pairs."""

    def get_pair_times(
        self, sources: IndexArray, targets: IndexArray, relations: IndexArray
    ) -> tuple[IndexArray, Array]:
        """Returns, for each event of the distinct pairs, its pair's index in the arguments and its time."""
        pair_indexes = self._find_pairs(sources, targets, relations)
        event_indexes = self._table.find_pair_events(pair_indexes)
        order = np.argsort(pair_indexes)
        return order[pair_indexes[order].searchsorted(self._table.pairs[event_indexes])], self._table.times[
            event_indexes
        ]
