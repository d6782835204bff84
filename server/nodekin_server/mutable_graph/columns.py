"""A mutable column of raw node values."""

from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter

import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import BoolArray, IndexArray, ensure_capacity
from nodekin_graph.features.exact_values import format_exact
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.parsing import TEXT_TYPE

MAX_UNMERGED_CHUNKS = 256  # This many trailing chunks are concatenated into one.
_MAX_SLICED_ROWS = 16  # Up to this many rows, `take` slices each row and does not sort.
_NULL_ROW = 0

type Predicate = Callable[[pa.Array], BoolArray]


class MutableColumn:
    """An append-only list of Arrow chunks, with a mapping from each node to its current row.

    The chunks are one null row, the checkpoint's chunks, and then a chunk for each write.
    """

    def __init__(self, checkpoint_values: pa.ChunkedArray, first_node: int) -> None:
        """`checkpoint_values[i]` is the value of node `first_node + i`."""
        self._first_node = first_node
        self._checkpoint_row_count = len(checkpoint_values)
        self._chunks = [pa.nulls(1, checkpoint_values.type), *filter(len, checkpoint_values.chunks)]
        self._chunk_offsets = np.cumsum([0, *map(len, self._chunks)]).tolist()  # The last is the row count.
        self._merged_chunk_count = len(self._chunks)
        self._written_rows = np.zeros(0, np.int64)  # By node: its row plus 1, or 0 if it was never written.

    @property
    def type(self) -> pa.DataType:
        return self._chunks[0].type

    def set_values(self, nodes: IndexArray, values: pa.Array) -> None:
        """Sets the value of each of `nodes`."""
        if values.type != self.type:  # One of the two has numbers or dates that only text holds exactly.
            values = format_exact(values)
            if self.type != TEXT_TYPE:
                self._chunks = list(map(format_exact, self._chunks))
        row_count = self._chunk_offsets[-1]
        self._assign_rows(nodes, np.arange(row_count, row_count + len(nodes)))
        self._chunks.append(values)
        self._chunk_offsets.append(row_count + len(nodes))
        merged_count = self._merged_chunk_count
        if len(self._chunks) - merged_count >= MAX_UNMERGED_CHUNKS:
            self._chunks[merged_count:] = [pa.concat_arrays(self._chunks[merged_count:])]
            del self._chunk_offsets[merged_count + 1 : -1]
            self._merged_chunk_count += 1

    def clear_values(self, nodes: IndexArray) -> None:
        """Sets the values of `nodes` to null."""
        self._assign_rows(nodes, np.full(len(nodes), _NULL_ROW, np.int64))

    def take_values(self, nodes: IndexArray) -> pa.Array:
        """Returns the values of `nodes`. Arrow's `take` would first concatenate all the chunks."""
        rows = self._get_rows(nodes)
        offsets = self._chunk_offsets
        if len(rows) <= _MAX_SLICED_ROWS:
            slices = [self._chunks[0].slice(0, 0)]  # This gives an empty result its type.
            for row in rows.tolist():
                chunk_index = bisect_right(offsets, row) - 1
                slices.append(self._chunks[chunk_index].slice(row - offsets[chunk_index], 1))
            return pa.concat_arrays(slices)
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        boundaries = np.searchsorted(rows, offsets).tolist()
        values_by_chunk = [
            chunk.take(rows[start:stop] - offset)
            for chunk, offset, start, stop in zip(self._chunks, offsets, boundaries, boundaries[1:])
            if start < stop
        ]
        return pa.concat_arrays(values_by_chunk).take(np.argsort(order))

    def evaluate_predicate(self, nodes: IndexArray, predicate: Predicate) -> BoolArray:
        """Returns the mask of `nodes` whose values satisfy `predicate`."""
        if len(nodes) < self._chunk_offsets[-1] // 20:  # For more nodes, a scan of all the rows is faster.
            return predicate(self.take_values(nodes))
        return np.concatenate([predicate(chunk) for chunk in self._chunks])[self._get_rows(nodes)]

    def _assign_rows(self, nodes: IndexArray, rows: IndexArray) -> None:
        if len(nodes):
            node_count = max(int(nodes.max()) + 1, self._first_node + self._checkpoint_row_count)
            self._written_rows = ensure_capacity(self._written_rows, node_count)
            self._written_rows[nodes] = rows + 1

    def _get_rows(self, nodes: IndexArray) -> IndexArray:
        rows = nodes - (self._first_node - 1)
        rows[rows > self._checkpoint_row_count] = _NULL_ROW
        if len(self._written_rows):
            written_rows = self._written_rows.take(nodes, mode="clip") * (nodes < len(self._written_rows))
            rows = np.where(written_rows > 0, written_rows - 1, rows)
        return rows


def split_by_row(features: tuple[ColumnValues, ...], row_count: int) -> tuple[ColumnValues, ...]:
    """Returns single values in row order, so that a repeated node's last row overwrites the others."""
    single_values = [
        (row, ColumnValues(type_index, name, slice(row, row + 1), values[index : index + 1]))
        for type_index, name, rows, values in features
        for index, row in enumerate(np.arange(row_count)[rows].tolist())
    ]
    return tuple(value for _, value in sorted(single_values, key=itemgetter(0)))
