"""A bounded breadth-first search from one node, over the stored graph and a request's rows together."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import NO_HASHES, Adjacency, find_slot_end
from nodekin_graph.arrays import Array, BoolArray, FloatArray, HashArray, IndexArray, jit, jit_nogil
from nodekin_graph.model.config import SearchLimits

EMPTY_ADJACENCY = Adjacency.allocate(0, 0)
_EMPTY_MASK = np.empty(0, np.bool_)


class CombinedGraph(NamedTuple):
    """The stored graph and a request's rows. Stored node n has index n, and request row r has index -1 - r.

    The lists are in hash order, so a prefix of a slot's entries is a fixed sample of them.
    """

    stored: Adjacency = EMPTY_ADJACENCY
    stored_hashes: HashArray = NO_HASHES
    request: Adjacency = EMPTY_ADJACENCY  # the lists of the request's rows
    request_hashes: HashArray = NO_HASHES  # required only if a request row is the neighbor of another
    absent: BoolArray = _EMPTY_MASK  # the stored nodes that a search skips, in training

    def get_hashes(self, nodes: IndexArray) -> HashArray:
        """Returns the hash of each stored node or request row."""
        hashes = np.empty(len(nodes), np.uint64)
        is_stored = nodes >= 0
        hashes[is_stored] = self.stored_hashes[nodes[is_stored]]
        hashes[~is_stored] = self.request_hashes[-1 - nodes[~is_stored]]
        return hashes


class BfsResult(NamedTuple):
    """Reusable buffers for the nodes that a search visited and the edges that it followed.

    Both are in order of distance. A *position* is an index into `nodes`.
    """

    nodes: IndexArray  # the root is first
    distances: Array
    edge_destinations: Array  # positions
    edge_neighbors: Array  # positions
    edge_slots: Array
    edge_weights: FloatArray
    buckets: Array  # an open-addressing hash table of the nodes: a position plus 1, or 0 if empty
    node_buckets: Array  # the bucket of each visited node


def count_root_entries(graph: CombinedGraph, nodes: IndexArray, max_stored_entries: int) -> IndexArray:
    """Returns an upper bound on the entries that a search follows from each root in `nodes`.

    The list of a request row is never truncated.
    """
    entry_counts = np.empty(len(nodes), np.int64)
    is_stored = nodes >= 0
    entry_counts[is_stored] = np.minimum(graph.stored.lengths[nodes[is_stored]], max_stored_entries)
    entry_counts[~is_stored] = graph.request.lengths[-1 - nodes[~is_stored]]
    return entry_counts


@jit
def allocate_bfs_result(root_entry_count: int, limits: SearchLimits, slot_count: int) -> BfsResult:
    """Returns buffers for a search that follows at most `root_entry_count` entries from its root."""
    max_expanded_nodes = max(limits.size, root_entry_count if limits.min_hops > 1 else 0)
    capacity = 2 + root_entry_count + max_expanded_nodes * limits.fanout * slot_count
    bucket_count = 4
    while bucket_count < 2 * capacity:
        bucket_count *= 2
    int_buffers = np.empty((4, capacity), np.int32)
    return BfsResult(
        nodes=np.empty(capacity, np.int64),
        distances=int_buffers[0],
        edge_destinations=int_buffers[1],
        edge_neighbors=int_buffers[2],
        edge_slots=np.empty(capacity, np.uint8),
        edge_weights=np.empty(capacity, np.float32),
        buckets=np.zeros(bucket_count, np.int32),
        node_buckets=int_buffers[3],
    )


@jit
def find_bucket(buckets: Array, visited_nodes: IndexArray, node: int) -> int:
    """Returns the bucket that holds `node`, or else the empty bucket where it would be inserted."""
    bucket = (node * 0x9E3779B1 >> 8) & (len(buckets) - 1)
    while buckets[bucket] and visited_nodes[buckets[bucket] - 1] != node:
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@jit
def run_bfs(
    graph: CombinedGraph, root: int, alias: int, neighbor_limit: int, limits: SearchLimits, result: BfsResult
) -> tuple[int, int, int]:
    """Searches from `root` into `result`, and returns the counts of nodes, edges and expanded frontiers.

    `alias` is the root itself, or the stored node that a request row represents. `neighbor_limit` applies
    to each slot of a stored root. Call `clear_buckets` before `result` is used for another search.
    """
    nodes = result.nodes
    distances = result.distances
    buckets = result.buckets
    node_buckets = result.node_buckets
    is_absent = graph.absent
    root_limit = neighbor_limit if root >= 0 else len(graph.request.neighbors)
    nodes[0], distances[0], node_buckets[0] = alias, 0, find_bucket(buckets, nodes, alias)
    buckets[node_buckets[0]] = 1
    node_count, edge_count, hop_count, frontier_start = 1, 0, 0, 0
    while frontier_start < node_count and (
        hop_count < limits.min_hops or (hop_count < limits.hops and node_count <= limits.size)
    ):
        frontier_stop = node_count
        hop_count += 1
        for position in range(frontier_start, frontier_stop):
            node = nodes[position] if position else root
            starts, lengths, neighbors, slots, weights = graph.stored if node >= 0 else graph.request
            max_entries = limits.fanout if position else root_limit
            list_index = max(node, -1 - node)
            slot_start = starts[list_index]
            stop = slot_start + lengths[list_index]
            while slot_start < stop:
                slot_end = find_slot_end(slots, slot_start, stop)
                for entry in range(slot_start, min(slot_end, slot_start + max_entries)):
                    neighbor = int(neighbors[entry])
                    if weights[entry] == 0 or (0 <= neighbor < len(is_absent) and is_absent[neighbor]):
                        continue
                    bucket = find_bucket(buckets, nodes, neighbor)
                    if not buckets[bucket]:
                        nodes[node_count] = neighbor
                        distances[node_count] = hop_count
                        node_buckets[node_count] = bucket
                        node_count += 1
                        buckets[bucket] = node_count
                    result.edge_destinations[edge_count] = position
                    result.edge_neighbors[edge_count] = buckets[bucket] - 1
                    result.edge_slots[edge_count] = slots[entry]
                    result.edge_weights[edge_count] = weights[entry]
                    edge_count += 1
                slot_start = slot_end
        frontier_start = frontier_stop
    return node_count, edge_count, hop_count


@jit
def clear_buckets(result: BfsResult, node_count: int) -> None:
    """Empties the hash table after a search that visited `node_count` nodes. The other buffers stay valid."""
    for position in range(node_count):
        result.buckets[result.node_buckets[position]] = 0


@jit_nogil
def count_search_hops(
    graph: CombinedGraph, nodes: IndexArray, limits: SearchLimits, slot_count: int
) -> IndexArray:
    """Returns how many frontiers each stored node's search expands, if the fan-out limits its root too."""
    result = allocate_bfs_result(limits.fanout * slot_count, limits, slot_count)
    hop_counts = np.empty(len(nodes), np.int64)
    for position, node in enumerate(nodes):
        node_count, _, hop_counts[position] = run_bfs(graph, node, node, limits.fanout, limits, result)
        clear_buckets(result, node_count)
    return hop_counts
