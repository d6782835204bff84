"""Decodes write requests. The log stores each serialized request, so log replay uses the same decoders."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import xxhash

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError, StateError, format_list, quote_value
from nodekin_graph.events import Events
from nodekin_graph.ids import MAX_ID_BYTES, pack_ids, unpack_ids
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec import fields, limits
from nodekin_server.codec.added_columns import decode_added_column
from nodekin_server.codec.item_table import decode_item_table
from nodekin_server.codec.limits import MAX_NODES
from nodekin_server.codec.nodes import count_nodes, decode_nodes, decode_weights
from nodekin_server.codec.times import decode_deletion_time, decode_event_features, decode_event_times
from nodekin_server.commands import Action, Change, Pairs, RequestKey
from nodekin_server.log_migrations import VERSION_SUFFIX, migrate_change

_CUT_TIME = struct.Struct("<d")  # The payload of an "expire" entry.


def decode_change(action: Action, request: Any, schema: Schema) -> Change:
    """Returns the validated Change of a new write. `request` is the request message of `action`."""
    if action == "upsert":
        limits.validate_request_size(request, request.nodes, count_nodes(request.nodes), len(request.targets))
    _, decode = _DECODERS[action]
    change = decode(action, request, schema)
    limits.validate_id_lengths(change.ids)
    if action in ("upsert", "add_edges"):
        _validate_new_ids(change.ids)
    return change


def encode_log_action(change: Change, schema: Schema) -> str:
    """Returns the action of a new log entry for `change`."""
    is_versioned = schema.keeps_events or change.increment or change.key
    return change.action + VERSION_SUFFIX if is_versioned else change.action


def create_retention_cut(time: float) -> tuple[Change, bytes]:
    """Returns the change that expires the events before `time`, and its log payload."""
    return Change("expire", pack_ids([]), np.empty(0, np.uint8), time=time), _CUT_TIME.pack(time)


def decode_logged_change(log_action: str, payload: bytes, schema: Schema) -> Change:
    """Returns the Change of a log entry, without the checks for new writes."""
    action = cast(Action, log_action.removesuffix(VERSION_SUFFIX))
    if action == "expire":
        return create_retention_cut(*_CUT_TIME.unpack(payload))[0]
    if action == "set_item_table":
        return decode_item_table(payload, schema)
    if action not in _DECODERS:
        raise StateError(
            f"the log has a write with the unknown action {quote_value(action)}; upgrade nodekin"
        )
    message_class, decode = _DECODERS[action]
    return migrate_change(decode(action, message_class.FromString(payload), schema), log_action, schema)


def _decode_upsert(action: Action, request: pb.UpsertRequest, schema: Schema) -> Change:
    nodes = decode_nodes(request.nodes, schema)
    node_count = len(nodes.types)
    if len(nodes.ids) != node_count or not all(nodes.ids):
        raise InputError(
            f"node {nodes.ids.index('') if nodes.ids else 0} has no id; "
            "every node of an upsert needs an id, including nodes that are nested as neighbors"
        )
    if nodes.stored is not None or nodes.degrees is not None:
        raise InputError(
            "an upsert takes Nodes with their features and neighbors, "
            f"got {'a Ref' if nodes.stored is not None else 'a Node with `degree`'}"
        )
    neighbors = nodes.neighbors
    neighbor_indexes = np.arange(node_count, node_count + len(neighbors.rows))
    pairs = Pairs(neighbors.rows, neighbor_indexes, neighbors.channels, neighbors.weights)
    if (links := nodes.links) is not None:
        if schema.temporal:
            raise InputError(
                f"an upsert to a temporal store cannot have nested Nodes, got {len(links.neighbors)} "
                "`links`; pass its neighbors by id, which creates those that do not exist"
            )
        channels = schema.channel_by_slot[nodes.types[links.destinations], links.slots]
        nested_pairs = Pairs(links.destinations, links.neighbors, channels, links.weights)
        pair_sets = [pairs, nested_pairs]
        pairs = Pairs._make(map(np.concatenate, zip(*pair_sets)))
    ids = np.concatenate([pack_ids(nodes.ids), neighbors.ids])
    types = np.concatenate([nodes.types, schema.neighbor_types.take(neighbors.channels)])
    events = _decode_events(pairs, len(neighbors.rows), request.nodes.neighbors.times, None, schema)
    return Change(action, ids, types, pairs, node_count, tuple(nodes.features), events)


def _decode_events(
    pairs: Pairs,
    named_count: int,
    time_values: Sequence[float],
    feature_matrix: pb.Matrix | None,
    schema: Schema,
) -> Events | None:
    """Returns `Change.events` for a write that adds `pairs`. `time_values` date its first `named_count`."""
    if not (schema.keeps_events or time_values) and feature_matrix is None:
        return None
    times = np.full(len(pairs.channels), np.nan)
    times[:named_count] = decode_event_times(time_values, pairs.channels[:named_count], schema)
    features = decode_event_features(feature_matrix, len(times), schema)
    return pairs.to_events(schema, times, features) if schema.keeps_events else None


def _decode_edges(action: Action, request: pb.EdgesRequest, schema: Schema) -> Change:
    edge_count = len(request.sources)
    if len(request.targets) != edge_count:
        raise InputError(
            f"the request has {edge_count} `sources` and {len(request.targets)} `targets`; "
            "expected equal counts"
        )
    if edge_count > MAX_NODES:
        raise InputError(f"the write has {edge_count} edges; the limit is {MAX_NODES}")
    channel_index = _find_edge_channel(request, schema)
    channels = fields.create_filled_array(edge_count, channel_index, np.uint8)
    weights = decode_weights(request, channels, schema, request.increment)
    pairs = Pairs(np.arange(edge_count, 2 * edge_count), np.arange(edge_count), channels, weights)
    channel = schema.channels[channel_index]
    types = np.array([channel.neighbor, channel.destination], np.uint8).repeat(edge_count)
    change = Change(action, pack_ids(request.sources[:] + request.targets[:]), types, pairs)
    if action == "remove_edges":
        return change._replace(events=_decode_removed_events(request, pairs, schema))
    feature_matrix = request.features if request.HasField("features") else None
    events = _decode_events(pairs, edge_count, request.times, feature_matrix, schema)
    if events is None and not (request.increment or request.require_nodes or request.idempotency_key):
        return change
    return change._replace(
        events=events,
        # Without a weight column, an edge has weight 1 however often it is repeated, as in a table.
        increment=request.increment and bool(schema.weighted_channels[channel_index]),
        require_nodes=request.require_nodes,
        key=_hash_request(request) if request.idempotency_key else None,
    )


def _decode_removed_events(request: pb.EdgesRequest, pairs: Pairs, schema: Schema) -> Events | None:
    """Returns the events that a RemoveEdges request names, or None if it removes whole edges."""
    for name in ("increment", "require_nodes", "idempotency_key"):
        if value := getattr(request, name):
            raise InputError(
                f"`{name}` applies only to AddEdges, got {quote_value(value)} in RemoveEdges; omit it"
            )
    if not request.times or not request.sources:
        return None
    return pairs.to_events(schema, decode_event_times(request.times, pairs.channels, schema))


def _hash_request(request: pb.EdgesRequest) -> RequestKey:
    values = request.idempotency_key.encode(), request.SerializeToString()
    return RequestKey(*map(xxhash.xxh3_64_intdigest, values))


def _find_edge_channel(request: pb.EdgesRequest, schema: Schema) -> int:
    """Returns the index of the channel through which the request's targets aggregate from its sources."""
    if request.target_type:
        return schema.get_channel_index(
            schema.get_type_index(request.target_type), request.source_type, request.relation
        )
    matches = [
        index
        for index, channel in enumerate(schema.channels)
        if channel.forward
        and request.relation in ("", schema.relations[channel.relation].name)
        and request.source_type in ("", schema.type_names[channel.neighbor])
    ]
    if len(matches) != 1:
        raise InputError(
            f"the edges' `types` and `relation` match {len(matches)} relations (source type: "
            f"{request.source_type or None!r:.60}, relation: {request.relation or None!r:.60}); "
            f"expected exactly one of {format_list(schema.relations)}"
        )
    return matches[0]


def _decode_delete(action: Action, request: pb.DeleteRequest, schema: Schema) -> Change:
    if len(request.ids) > MAX_NODES:
        raise InputError(f"the write has {len(request.ids)} `ids`; the limit is {MAX_NODES}")
    types = fields.decode_types(request.types[:], len(request.ids), schema.get_type_index)
    return Change(action, pack_ids(request.ids[:]), types, time=decode_deletion_time(request, schema))


def _validate_new_ids(packed_ids: Array) -> None:
    """Rejects ids that a table could not contain, so that tables and writes identify nodes identically."""
    for node_id in unpack_ids(packed_ids):
        if not node_id or node_id != node_id.strip():
            raise InputError(
                f"the id {quote_value(node_id)} is invalid; expected 1 to {MAX_ID_BYTES} bytes "
                "with no leading or trailing whitespace"
            )


# The request message class and the decoder of each action.
_DECODERS: dict[Action, tuple[Any, Callable[[Action, Any, Schema], Change]]] = {
    "upsert": (pb.UpsertRequest, _decode_upsert),
    "add_edges": (pb.EdgesRequest, _decode_edges),
    "remove_edges": (pb.EdgesRequest, _decode_edges),
    "delete": (pb.DeleteRequest, _decode_delete),
    "add_column": (pb.AddColumnRequest, decode_added_column),
}
