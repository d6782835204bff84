"""Builds the `GetReply` of a store. It holds the state's lock for one node at a time."""

import numpy as np

from nodekin_graph.ids import pack_ids
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec.limits import validate_id_lengths
from nodekin_server.codec.records import decode_record_query, encode_page_token, write_edge_page
from nodekin_server.codec.replies import write_column
from nodekin_server.commands import EdgeCursor
from nodekin_server.mutable_graph.edge_pages import read_edge_page
from nodekin_server.mutable_graph.graph import MutableGraph
from nodekin_server.state.state import StoreState

MAX_PAGE_BYTES = 1 << 20  # a reply of this size gets no further record


def read_records(state: StoreState, request: pb.GetRequest) -> pb.GetReply:
    """Returns the records of as many leading ids of `request` as fit in one page."""
    graph, reply = state.graph, pb.GetReply()
    ids, types, cursor, remaining_size = decode_record_query(request, graph.schema)
    validate_id_lengths(pack_ids(ids))
    byte_count = 0
    for row, node_id in enumerate(ids):
        record = reply.records.add(id=node_id, type=graph.schema.type_names[types[row]])
        with state.lock:
            node = int(graph.find_nodes(pack_ids([node_id]), types[row : row + 1])[0])
            record.found = node >= 0
            if record.found and cursor is None:
                _write_features(record, graph, node)
            cursor = cursor or EdgeCursor() if record.found and not request.skip_neighbors else None
            if cursor:
                cursor, remaining_size = _write_edges(record, graph, node, cursor, remaining_size)
        if cursor:
            reply.next_page_token = encode_page_token(cursor)
        byte_count += record.ByteSize()
        if cursor or not remaining_size or byte_count >= MAX_PAGE_BYTES:
            break
    return reply


def _write_features(record: pb.Record, graph: MutableGraph, node: int) -> None:
    type_index = graph.ids.types[node]
    for column in graph.schema.node_types[type_index].columns:
        write_column(
            record.features.add(),
            column,
            graph.columns[type_index][column.name].take_values(np.array([node])),
        )


def _write_edges(
    record: pb.Record, graph: MutableGraph, node: int, cursor: EdgeCursor, remaining_size: int
) -> tuple[EdgeCursor | None, int]:
    """Writes the edges from `cursor`. Returns the cursor of the next page, if any, and the unused size."""
    while True:
        page = read_edge_page(graph, node, cursor, remaining_size)
        write_edge_page(record, page, bool(cursor.direction), graph.schema)
        remaining_size -= page.size
        if not (remaining_size and page.next_cursor and page.next_cursor.direction > cursor.direction):
            return page.next_cursor, remaining_size
        cursor = page.next_cursor
