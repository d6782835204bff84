"""Validates that a checkpoint's arrays are consistent with one another.

Checksums are insufficient: a modified file can have an updated checksum, and the compiled loops have no
bounds checks. Every function raises `ValueError`.
"""

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array
from nodekin_graph.ids import IdTable


def validate_array(
    name: str,
    array: Array,
    dtype: type,
    min_length: int = 0,
    *,
    min_value: int = 0,
    max_value: int | None = None,
) -> None:
    """Validates a 1-D array's dtype and length and, if `max_value` is set, its inclusive value range."""
    if array.dtype != dtype or array.ndim != 1 or len(array) < min_length:
        raise ValueError(
            f"{name}: expected a 1-D {np.dtype(dtype)} array of at least {min_length} elements, "
            f"got {array.dtype} with shape {array.shape}"
        )
    if max_value is not None and len(array) and not min_value <= array.min() <= array.max() <= max_value:
        raise ValueError(
            f"{name}: expected values from {min_value} to {max_value}, got {array.min()} to {array.max()}"
        )


def validate_id_table(ids: IdTable) -> None:
    """Validates that lookups and insertions in `ids` stay within its arrays."""
    node_count = ids.count
    validate_array("ids-blob.npy", ids.blob, np.uint8, 1)
    validate_array("ids-offsets.npy", ids.offsets, np.int64, node_count + 1, max_value=len(ids.blob) - 1)
    validate_array("ids-types.npy", ids.types, np.uint8, node_count + 1, max_value=max(len(ids.seeds) - 1, 0))
    validate_array("ids-hashes.npy", ids.hashes, np.uint64, len(ids.types))
    validate_array("ids-cells.npy", ids.buckets, np.int32, node_count + 1, max_value=node_count)
    end_offsets = ids.offsets[1 : node_count + 1]
    if (end_offsets <= ids.offsets[:node_count]).any() or ids.blob[end_offsets - 1].any():
        raise ValueError(
            "ids-offsets.npy: expected increasing offsets that each follow a NUL byte in ids-blob.npy"
        )
    used_bucket_count = np.count_nonzero(ids.buckets)
    if len(ids.buckets).bit_count() != 1 or used_bucket_count != node_count:
        raise ValueError(
            f"ids-cells.npy: expected a power of two of hash buckets with {node_count} in use, "
            f"got {len(ids.buckets)} with {used_bucket_count} in use"
        )


def validate_adjacency(name: str, adjacency: Adjacency, node_count: int, slot_count: int) -> None:
    """Validates that every neighbor list lies within the arrays and holds only existing nodes and slots."""
    starts, lengths, neighbors, slots, weights = adjacency
    entry_count = len(neighbors)
    validate_array(f"{name}-neighbors.npy", neighbors, np.int32, max_value=max(node_count - 1, 0))
    validate_array(f"{name}-slots.npy", slots, np.uint8, entry_count, max_value=slot_count - 1)
    validate_array(f"{name}-weights.npy", weights, np.float32, entry_count)
    validate_array(f"{name}-starts.npy", starts, np.int64, node_count, max_value=entry_count)
    validate_array(f"{name}-lengths.npy", lengths, np.int32, len(starts), max_value=entry_count)
    if (max_end_offset := (starts + lengths[: len(starts)]).max(initial=0)) > entry_count:
        raise ValueError(
            f"{name}-lengths.npy: expected every list to end within {entry_count} entries, "
            f"got one that ends at {max_end_offset}"
        )
