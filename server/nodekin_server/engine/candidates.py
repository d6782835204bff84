"""A query's candidates in the order of their boosted scores, which are retrieved on demand."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np

from nodekin_graph.arrays import BoolArray
from nodekin_server.engine.queries import RankedHits

DEPTH_FACTOR = 4  # from one retrieval to the next

# Each is a mask by node index, and the amount that it adds.
type Boosts = Sequence[tuple[BoolArray, np.float32]]


class CandidateQueue:
    """An append-only list of candidates, which `extend` lengthens with a deeper retrieval.

    An approximate search may find a node that a shallower one missed. Such a node is appended instead of
    inserted, so that every page of a result sees the same list, and none repeats or skips a hit.
    """

    def __init__(
        self, first_hits: RankedHits, depth: int, retrieve: Callable[[int], RankedHits], boosts: Boosts
    ) -> None:
        """`retrieve(depth)` returns the query's padded hits, and `first_hits` is its result for `depth`."""
        self._depth = depth
        self._retrieve = retrieve
        self._boosts = boosts
        self._max_boost = sum([amount for _, amount in boosts if amount > 0])
        self._hits = self._boost_scores(self._start_round(first_hits))  # `candidates`, then the pending hits
        self._release_hits(0)

    def extend_candidates(self) -> None:
        """Retrieves deeper. Unless `is_complete`, further calls may add further candidates."""
        self._depth *= DEPTH_FACTOR
        hits = self._start_round(self._retrieve(self._depth))
        hits = hits.select(np.isin(hits.nodes, self._hits.nodes, invert=True))
        self._hits = RankedHits.concatenate([self._hits, self._boost_scores(hits)])
        self._release_hits(len(self.candidates.nodes))

    def _start_round(self, padded_hits: RankedHits) -> RankedHits:
        """Records a bound on the scores of the nodes that were not retrieved, and removes the padding."""
        hit_count = int(np.count_nonzero(padded_hits.nodes >= 0))
        self.is_complete = hit_count < self._depth
        self._score_bound = -np.inf if self.is_complete else padded_hits.scores[-1] + self._max_boost
        return padded_hits.select(slice(hit_count))

    def _release_hits(self, start: int) -> None:
        """Sorts the hits from `start`, and adds to `candidates` those that reach the score bound."""
        stop = len(self._hits.nodes)
        if self._boosts:
            scores = self._hits.scores[start:]
            order = np.arange(stop)
            order[start:] = start + (-scores).argsort(kind="stable")
            self._hits = self._hits.select(order)
            stop = start + int(np.count_nonzero(scores >= self._score_bound))
        self.candidates = self._hits.select(slice(stop))

    def _boost_scores(self, hits: RankedHits) -> RankedHits:
        if not self._boosts:
            return hits
        amounts = reduce(add, [mask[hits.nodes] * amount for mask, amount in self._boosts])
        reasons = hits.reasons and hits.reasons._replace(
            feature_names=(*hits.reasons.feature_names, "boost"),
            contributions=np.column_stack([hits.reasons.contributions, amounts]),
        )
        return RankedHits(hits.nodes, hits.scores + amounts, reasons)
