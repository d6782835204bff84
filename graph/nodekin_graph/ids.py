"""Node ids: a hash table over one byte array, in flat arrays that can be memory-mapped.

A dict would take five times the memory, and seconds to load. The functions here and the table hold ids in
*packed* form: the UTF-8 bytes of each id, followed by a zero byte.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from nodekin_graph.arrays import Array, HashArray, IndexArray, ensure_capacity, jit
from nodekin_graph.errors import InputError, quote_value

MAX_ID_BYTES = 4096


def pack_ids(ids: Sequence[str]) -> Array:
    """Returns `ids` in packed form, as uint8. Raises InputError if an id contains a NUL character."""
    packed_ids = bytearray("\0".join([*ids, ""]), "utf-8")
    if packed_ids.count(0) != len(ids):
        invalid_id = next(node_id for node_id in ids if "\0" in node_id)
        raise InputError(f"an id must not contain a NUL character, got {quote_value(invalid_id)}")
    return np.frombuffer(packed_ids, np.uint8)


def unpack_ids(packed_ids: Array) -> list[str]:
    """Returns the ids that `pack_ids` packed."""
    return str(packed_ids.data, "utf-8").split("\0")[:-1]


def pack_id_column(ids: pa.Array) -> Array:
    """Packs an Arrow array of validated ids, without creating a Python object for each."""
    terminated_ids = pc.binary_join_element_wise(ids.cast(pa.string()), "", "\0")
    byte_count = pc.sum(pc.binary_length(terminated_ids)).as_py() or 0
    return np.frombuffer(terminated_ids.buffers()[2], np.uint8, byte_count).copy()


@jit
def mix_hash(value: np.uint64) -> np.uint64:
    """Applies the splitmix64 finalizer. It decides which neighbors a hub keeps, so it must never change."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


# The uncompiled function, which numpy applies to whole arrays.
mix_hashes: Callable[[HashArray], HashArray] = mix_hash.py_func  # type: ignore[attr-defined]


@jit
def _hash_packed_ids(packed_ids: Array, types: Array, seeds: HashArray) -> tuple[HashArray, IndexArray]:
    """Returns the FNV-1a hash of each id, seeded by its type, and the offsets of the ids in `packed_ids`."""
    hashes = np.empty(len(types), np.uint64)
    starts = np.zeros(len(types) + 1, np.int64)
    offset = 0
    for i in range(len(types)):
        hash_value = seeds[types[i]]
        while packed_ids[offset]:
            hash_value = (hash_value ^ np.uint64(packed_ids[offset])) * np.uint64(0x100000001B3)
            offset += 1
        offset += 1
        hashes[i] = mix_hash(hash_value)
        starts[i + 1] = offset
    return hashes, starts


@jit
def _resolve_ids(
    packed_ids: Array,
    query_types: Array,
    seeds: HashArray,
    table: tuple[Array, ...],
    node_count: int,
    insert_unknown: bool,
) -> tuple[IndexArray, int]:
    """Returns the node index of each id, and the new node count. An unknown id is inserted, or gives -1."""
    blob, offsets, types, hashes, buckets = table
    query_hashes, starts = _hash_packed_ids(packed_ids, query_types, seeds)
    mask = len(buckets) - 1
    nodes = np.empty(len(query_types), np.int64)
    # This first pass only warms the cache. It has no branches, so the processor overlaps its cache misses.
    for i in range(len(query_types)):
        node = max(buckets[np.int64(query_hashes[i] >> np.uint64(1)) & mask] - 1, 0)
        nodes[i] = np.int64(hashes[node]) + types[node] + blob[offsets[node]]
    for i in range(len(query_types)):
        bucket = np.int64(query_hashes[i] >> np.uint64(1)) & mask
        id_length = starts[i + 1] - starts[i]
        while buckets[bucket]:
            node = buckets[bucket] - 1
            if hashes[node] == query_hashes[i] and types[node] == query_types[i]:
                matched_bytes = 0
                while (
                    matched_bytes < id_length
                    and blob[offsets[node] + matched_bytes] == packed_ids[starts[i] + matched_bytes]
                ):
                    matched_bytes += 1
                if matched_bytes == id_length:
                    break
            bucket = (bucket + 1) & mask
        if insert_unknown and not buckets[bucket]:
            for byte_index in range(id_length):
                blob[offsets[node_count] + byte_index] = packed_ids[starts[i] + byte_index]
            offsets[node_count + 1] = offsets[node_count] + id_length
            types[node_count], hashes[node_count] = query_types[i], query_hashes[i]
            node_count += 1
            buckets[bucket] = node_count
        nodes[i] = buckets[bucket] - 1
    return nodes, node_count


@jit
def _fill_buckets(hashes: HashArray, buckets: Array) -> None:
    mask = len(buckets) - 1
    for node in range(len(hashes)):
        bucket = np.int64(hashes[node] >> np.uint64(1)) & mask
        while buckets[bucket]:
            bucket = (bucket + 1) & mask
        buckets[bucket] = node + 1


@jit
def _gather_packed_ids(blob: Array, offsets: IndexArray, nodes: IndexArray) -> Array:
    byte_count = 0
    for node in nodes:
        byte_count += offsets[node + 1] - offsets[node]
    packed_ids = np.empty(byte_count, np.uint8)
    offset = 0
    for node in nodes:
        for byte_index in range(offsets[node], offsets[node + 1]):
            packed_ids[offset] = blob[byte_index]
            offset += 1
    return packed_ids


@cache
def compute_type_seeds(type_names: tuple[str, ...]) -> HashArray:
    """Returns the hash of each type name, which seeds the hashes of that type's ids."""
    return np.array([xxhash.xxh64_intdigest(name.encode()) for name in type_names], np.uint64)


def hash_ids(ids: Sequence[str], types: Array, type_names: tuple[str, ...]) -> HashArray:
    """Returns the hash of each (type, id) pair. `types` holds indexes into `type_names`."""
    return _hash_packed_ids(pack_ids(ids), types, compute_type_seeds(type_names))[0]


@dataclass
class IdTable:
    """Maps each (type, id) pair to a node index, in insertion order. The arrays may have spare capacity."""

    seeds: HashArray  # [types] the hash of each type's name
    count: int
    blob: Array  # uint8: the packed ids
    offsets: IndexArray  # [count + 1] offsets into `blob`
    types: Array  # uint8 [count]
    hashes: HashArray  # [count] hashes of (type name, id), equal in every graph and on every machine
    # int32 [a power of two] open-addressing buckets: a node index plus 1, or 0. Saved as ids-cells.npy.
    buckets: Array

    @classmethod
    def create_empty(cls, type_names: Sequence[str]) -> IdTable:
        """Returns a table with no ids."""
        return cls(
            seeds=compute_type_seeds(tuple(type_names)),
            count=0,
            blob=np.zeros(2, np.uint8),
            offsets=np.zeros(2, np.int64),
            types=np.zeros(2, np.uint8),
            hashes=np.zeros(2, np.uint64),
            buckets=np.zeros(2, np.int32),
        )

    def find_ids(self, packed_ids: Array, types: Array) -> IndexArray:
        """Returns the node index of each id, or -1 for an unknown id. `types` has one uint8 for each id."""
        return _resolve_ids(packed_ids, types, self.seeds, self._get_arrays(), self.count, False)[0]

    def add_ids(self, packed_ids: Array, types: Array) -> IndexArray:
        """Returns the node index of each id, like `find`, but assigns the next indexes to unknown ids."""
        self._ensure_capacity(self.count + len(types), self.offsets[self.count] + len(packed_ids))
        nodes, self.count = _resolve_ids(packed_ids, types, self.seeds, self._get_arrays(), self.count, True)
        return nodes

    def compute_hashes(self, packed_ids: Array, types: Array) -> HashArray:
        """Returns the hash of each (type, id) pair, whether or not the table contains it."""
        return _hash_packed_ids(packed_ids, types, self.seeds)[0]

    def get_packed_ids(self, nodes: IndexArray) -> Array:
        """Returns the ids of `nodes` in packed form."""
        return _gather_packed_ids(self.blob, self.offsets, nodes)

    def get_ids(self, nodes: IndexArray) -> list[str]:
        """Returns the ids of `nodes` as strings."""
        return unpack_ids(self.get_packed_ids(nodes))

    def _get_arrays(self) -> tuple[Array, ...]:
        return self.blob, self.offsets, self.types, self.hashes, self.buckets

    def _ensure_capacity(self, node_count: int, byte_count: int) -> None:
        self.blob = ensure_capacity(self.blob, byte_count)
        self.offsets = ensure_capacity(self.offsets, node_count + 1)
        self.types = ensure_capacity(self.types, node_count)
        self.hashes = ensure_capacity(self.hashes, node_count)
        if 3 * node_count > 2 * len(self.buckets):  # keeps the load factor at or below 2/3
            self.buckets = np.zeros(1 << (2 * node_count).bit_length(), np.int32)
            _fill_buckets(self.hashes[: self.count], self.buckets)
