"""Decodes a `GetRequest`, and encodes page tokens and the edges of a `Record`."""

import struct
from contextlib import suppress
from typing import NamedTuple

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec import fields
from nodekin_server.commands import EdgeCursor, EdgePage

MAX_PAGE_SIZE = 2000  # edges or events; with the longest ids, they take about 2 MiB
MAX_PAGE_RECORDS = 256
_PAGE_TOKEN = struct.Struct("<BQd")  # the fields of `EdgeCursor`


class RecordQuery(NamedTuple):
    """The part of a `GetRequest` that one reply can answer."""

    ids: list[str]
    types: Array  # uint8; a type index for each id
    cursor: EdgeCursor | None  # where the first node's edges continue; None for its first page
    page_size: int


def decode_record_query(request: pb.GetRequest, schema: Schema) -> RecordQuery:
    """Returns the validated query for the first `MAX_PAGE_RECORDS` ids of `request`."""
    fields.validate_broadcast(len(request.types), len(request.ids), "types")
    ids = request.ids[:MAX_PAGE_RECORDS]
    types = fields.decode_types(request.types[:MAX_PAGE_RECORDS], len(ids), schema.get_type_index)
    cursor = _decode_page_token(request.page_token, schema) if request.page_token else None
    return RecordQuery(ids, types, cursor, min(request.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE))


def encode_page_token(cursor: EdgeCursor) -> str:
    """Returns the `next_page_token` that continues at `cursor`."""
    return _PAGE_TOKEN.pack(*cursor).hex()


def _decode_page_token(token: str, schema: Schema) -> EdgeCursor:
    with suppress(ValueError, struct.error):
        cursor = EdgeCursor(*_PAGE_TOKEN.unpack(bytes.fromhex(token)))
        if cursor.direction <= schema.directed:
            return cursor
    raise InputError(
        f"`page_token` is {quote_value(token)}; expected the `next_page_token` of the previous reply"
    )


def write_edge_page(record: pb.Record, page: EdgePage, is_outgoing: bool, schema: Schema) -> None:
    """Appends the edges of `page` to `record`."""
    record.neighbor_ids.extend(page.neighbor_ids)
    record.neighbor_types.extend([schema.type_names[index] for index in page.neighbor_types.tolist()])
    record.relations.extend([schema.relations[index].name for index in page.relations.tolist()])
    record.weights.extend(page.weights.tolist())
    record.time_counts.extend(page.time_counts.tolist())
    record.times.extend(page.times.tolist())
    if schema.directed:
        record.outgoing.extend([is_outgoing] * len(page.neighbor_ids))
