"""Writes recomputed rows into a memory-mapped table in two steps, of which only the fast one needs a lock."""

import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, jit, jit_nogil

RELATIVE_TOLERANCE = np.float32(4e-7)  # a smaller difference is rounding error, and is not propagated


@jit_nogil
def compare_rows(table: FloatArray, nodes: IndexArray, rows: FloatArray, zero: float) -> FloatArray:
    """Returns the Euclidean distance from each `table[nodes[i]]` to `rows[i]`, or 0 within the tolerance.

    A row with distance 0 is not overwritten, so small changes cannot accumulate undetected. `zero` must be 0;
    it is a parameter so that the compiler cannot remove the writes that use it.
    """
    distances = np.zeros(len(nodes), np.float32)
    for position, node in enumerate(nodes):
        old_row, new_row = table[node], rows[position]
        squared_distance, squared_norm = np.float32(0), np.float32(0)
        for column in range(len(new_row)):
            difference = new_row[column] - old_row[column]
            squared_distance += difference * difference
            squared_norm += new_row[column] * new_row[column]
        if squared_distance > RELATIVE_TOLERANCE * RELATIVE_TOLERANCE * squared_norm:
            distances[position] = np.sqrt(squared_distance)
            old_row[0] -= zero  # triggers the copy-on-write of the row's pages before the lock is taken
            old_row[-1] -= zero
    return distances


@jit
def copy_rows(table: FloatArray, nodes: IndexArray, rows: FloatArray, distances: FloatArray) -> None:
    """Copies `rows[i]` to `table[nodes[i]]` wherever `distances[i]` is not 0."""
    for position, node in enumerate(nodes):
        if distances[position]:
            old_row, new_row = table[node], rows[position]
            for column in range(len(new_row)):
                old_row[column] = new_row[column]
