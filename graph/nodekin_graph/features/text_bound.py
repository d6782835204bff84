"""Limits how much a text or tags column can raise a node's score for many queries at once."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from msgspec import Struct

from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray, split_range

BLOCK_ROWS = 64  # small, so that a block of bag-of-words rows has few nonzero columns


class TextBound(Struct, frozen=True, dict=True):
    """Bounds two gains of a column, which are linear estimates of how much it raises a node's scores.

    The mean gain, `encoded_row @ mean_slopes`, is for the mean query. The rank gain is the `query_rank`-th
    largest of `encoded_row @ query_slopes`, where 1 lifts a node without edges into that query's top hits.
    It is needed because words can raise the scores for many queries while they lower those for the others.

    A row above a limit is scaled by (limit / gain) ** 2, so adding popular words lowers the score.
    A bound on the row's norm would not suffice: a few well-chosen words have the same norm as any title.
    """

    type: int
    column: str
    mean_slopes: tuple[float, ...]
    query_slopes: bytes  # little-endian float16 [encoder width, sampled queries]
    query_rank: int  # counted from 1
    # The limits of the mean gain and the rank gain. No training node exceeds those for known nodes.
    new_node_limits: tuple[float, float]
    known_node_limits: tuple[float, float]

    @cached_property
    def _slopes(self) -> FloatArray:
        """[encoder width, 1 + sampled queries]: `mean_slopes`, followed by `query_slopes`."""
        query_slopes = np.frombuffer(self.query_slopes, "<f2").reshape(len(self.mean_slopes), -1)
        return np.column_stack([np.array(self.mean_slopes, np.float32), query_slopes])

    def compute_gains(self, encoded_rows: FloatArray) -> FloatArray:
        """Returns the mean gain and the rank gain [rows, 2] of `encoded_rows` [rows, encoder width]."""
        gains = np.empty((len(encoded_rows), 2), np.float32)
        for start, stop in split_range(0, len(encoded_rows), BLOCK_ROWS):
            block = encoded_rows[start:stop]
            used_dimensions = np.flatnonzero(block.any(axis=0))
            products = block[:, used_dimensions] @ self._slopes[used_dimensions]
            products[:, 1:].partition(-self.query_rank, axis=1)
            gains[start:stop, 0] = products[:, 0]
            gains[start:stop, 1] = products[:, -self.query_rank]
        return gains

    def apply_bound(self, encoded_rows: FloatArray, get_new_mask: Callable[[IndexArray], BoolArray]) -> None:
        """Scales down the rows of `encoded_rows` that exceed a limit. `get_new_mask` takes row indexes."""
        gains = self.compute_gains(encoded_rows)
        if len(rows := np.flatnonzero((gains > self.new_node_limits).any(axis=1))):
            limits = np.where(get_new_mask(rows)[:, None], self.new_node_limits, self.known_node_limits)
            ratios = np.divide(limits, gains[rows], out=np.ones_like(limits), where=gains[rows] > limits)
            encoded_rows[rows] *= np.square(ratios.min(axis=1, keepdims=True))
