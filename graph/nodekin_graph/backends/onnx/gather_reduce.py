"""Gathers and pools the neighbors' rows in one pass, without creating a [nodes, width, columns] array."""

import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, jit_nogil
from nodekin_graph.prefetch import prefetch_row

PREFETCH_DISTANCE = 24  # in rows


@jit_nogil
def pool_neighbors(
    table: FloatArray, neighbors: IndexArray, coefficients: FloatArray, column_count: int, is_max: bool
) -> FloatArray:
    """Returns the sum or maximum over w of `coefficients[b, slot, w] * table[neighbors[b, w]]`.

    The result has shape [B, slots, column_count], and covers the leading columns of `table`.
    """
    node_count, slot_count, width = coefficients.shape
    rows = neighbors.ravel()
    pooled_rows = np.full((node_count, slot_count, column_count), -np.inf if is_max else 0, np.float32)
    for node in range(node_count):
        for slot in range(slot_count):
            pooled_row = pooled_rows[node, slot]
            for entry in range(width):
                position = node * width + entry
                prefetch_row(table, rows[min(position + PREFETCH_DISTANCE, len(rows) - 1)], column_count)
                coefficient, row = coefficients[node, slot, entry], rows[position]
                if is_max:
                    for column in range(column_count):
                        value = coefficient * table[row, column]
                        pooled_row[column] = value if value > pooled_row[column] else pooled_row[column]
                elif coefficient:
                    for column in range(column_count):
                        pooled_row[column] += coefficient * table[row, column]
    return pooled_rows
