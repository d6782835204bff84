"""Size limits of requests. Log replay skips these checks, so a limit can change between versions."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import Message

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.ids import MAX_ID_BYTES
from nodekin_graph.schema import normalize_column_name
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import MAX_FILTER_DEPTH, MAX_QUERY_FILTERS

MAX_NODES = 1_000_000
MAX_NEIGHBORS = 100_000  # of one node in a read, because their rows are gathered into one array
MAX_LINKS = 20_000_000
MAX_HITS = 1_000_000
MAX_CONDITIONS = 100  # in one filter
MAX_BOOSTS = 16
MAX_BOOST_AMOUNT = 1e9
MAX_OFFSET = 10_000
# A request must have MIN_BYTES_PER_NODE bytes for each node beyond the first BASE_NODE_QUOTA.
BASE_NODE_QUOTA = 8192
MIN_BYTES_PER_NODE = 4

LIMITS = {
    "nodes": MAX_NODES,
    "nesting": MAX_NODES,  # nested nodes are sent as ordinary rows
    "neighbors": MAX_NEIGHBORS,
    "links": MAX_LINKS,
    "id_bytes": MAX_ID_BYTES,
    "k": MAX_HITS,
    "hits": MAX_HITS,
    "conditions": MAX_CONDITIONS,
    "filter_depth": MAX_FILTER_DEPTH,
    "filters": MAX_QUERY_FILTERS,
    "boosts": MAX_BOOSTS,
    "offset": MAX_OFFSET,
}


def validate_request_size(request: Message, nodes: pb.Nodes, node_count: int, target_count: int) -> None:
    """Rejects a request whose decoded arrays would be much larger than its message.

    Call it before decoding, because a few bytes can request a million nodes without features.
    """
    row_count = max(node_count, target_count)
    if row_count > BASE_NODE_QUOTA:
        if row_count > MAX_NODES:
            raise InputError(f"`targets` has {row_count} entries; the limit is {MAX_NODES}")
        byte_count = request.ByteSize()
        if row_count > (quota := BASE_NODE_QUOTA + byte_count // MIN_BYTES_PER_NODE):
            raise InputError(
                f"the request has {row_count} nodes or targets, but the limit for a request of "
                f"{byte_count} bytes is {quota}; split it into smaller requests"
            )
    if len(nodes.features) > 2:
        value_counts = Counter[str]()
        for column in nodes.features:
            value_counts[normalize_column_name(column.name)] += len(column.rows) or node_count
        name, value_count = value_counts.most_common(1)[0]
        if value_count > 2 * node_count:
            raise InputError(
                f"feature {quote_value(name)} has {value_count} values for {node_count} nodes; "
                "expected one value for each node"
            )


def validate_neighbor_counts(destination_arrays: Sequence[Array]) -> None:
    """Enforces MAX_LINKS and MAX_NEIGHBORS. Each array holds the destination row of each of its links."""
    if (link_count := sum(map(len, destination_arrays))) > MAX_NEIGHBORS:
        if link_count > MAX_LINKS:
            raise InputError(f"the request has {link_count} neighbors in total; the limit is {MAX_LINKS}")
        if (max_degree := np.bincount(np.concatenate(destination_arrays)).max()) > MAX_NEIGHBORS:
            raise InputError(
                f"a node has {max_degree} neighbors, and the limit is {MAX_NEIGHBORS}; "
                "send a sample of them, and set `degree` to the full count"
            )


def validate_id_lengths(packed_ids: Array) -> None:
    """Raises InputError if an id is longer than MAX_ID_BYTES."""
    if len(packed_ids) > MAX_ID_BYTES:
        max_length = np.diff(np.flatnonzero(packed_ids == 0), prepend=-1).max() - 1
        if max_length > MAX_ID_BYTES:
            raise InputError(f"an id has {max_length} bytes; expected 1 to {MAX_ID_BYTES} bytes")
