"""The log entry that replaces a store's item-item table.

It holds the table itself. If each replica fitted its own, the fit would delay every later write, and its
rounding would depend on the processor.
"""

import msgspec
import numpy as np

from nodekin_graph.arrays import Array
from nodekin_graph.ranking.item_table import ItemTable
from nodekin_graph.schema import Schema
from nodekin_server.commands import Change


class _Payload(msgspec.Struct):
    channel: int
    ids: bytes  # packed
    row_length: int
    columns: bytes  # little-endian uint16
    weights: bytes  # little-endian float32


def encode_item_table(channel: int, packed_ids: Array, table: ItemTable) -> bytes:
    """Returns the log payload of a table whose items have `packed_ids`."""
    columns, weights = table.columns.astype("<u2").tobytes(), table.weights.astype("<f4").tobytes()
    return msgspec.msgpack.encode(
        _Payload(channel, packed_ids.tobytes(), table.columns.shape[1], columns, weights)
    )


def decode_item_table(payload: bytes, schema: Schema) -> Change:
    """Returns the change of a log payload. The items of its table are indexes into its `ids`."""
    fields = msgspec.msgpack.decode(payload, type=_Payload)
    shape = (fields.ids.count(0), fields.row_length)
    table = ItemTable(
        np.arange(shape[0]),
        np.frombuffer(fields.columns, "<u2").reshape(shape).copy(),
        np.frombuffer(fields.weights, "<f4").reshape(shape).copy(),
    )
    types = np.full(shape[0], schema.neighbor_types[fields.channel], np.uint8)
    ids = np.frombuffer(fields.ids, np.uint8).copy()
    return Change("set_item_table", ids, types, item_table=(fields.channel, table))
