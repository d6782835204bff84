"""Decodes a `Nodes` message into a NodeBatch. It does not access a store, so ids are not resolved."""

from collections.abc import Sequence

import numpy as np

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import MAX_WEIGHT
from nodekin_graph.ids import pack_ids
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import UNSET_WEIGHT
from nodekin_server.codec import fields, limits
from nodekin_server.codec.features import decode_features
from nodekin_server.codec.times import decode_neighbor_times, decode_query_time
from nodekin_server.commands import NamedNeighbors, NodeBatch


def count_nodes(message: pb.Nodes) -> int:
    """Returns `message.count`, which defaults to the length of the longest per-row field, or to 1."""
    lengths = len(message.ids), len(message.types), len(message.neighbors.counts), 1
    node_count = message.count if message.HasField("count") else max(lengths)
    if node_count > limits.MAX_NODES:
        raise InputError(f"the request has {node_count} nodes; the limit is {limits.MAX_NODES}")
    return node_count


def decode_queries(
    request: pb.EmbedRequest | pb.RecommendRequest, schema: Schema
) -> tuple[NodeBatch, IndexArray | None]:
    """Returns the nodes of a read, and the rows to compute results for (None for all rows)."""
    message = request.nodes
    limits.validate_request_size(request, message, count_nodes(message), len(request.targets))
    nodes = decode_nodes(message, schema)
    link_destinations = () if nodes.links is None else (nodes.links.destinations,)
    limits.validate_neighbor_counts([nodes.neighbors.rows, *link_destinations])
    limits.validate_id_lengths(nodes.neighbors.ids)
    if nodes.ids:
        limits.validate_id_lengths(pack_ids(nodes.ids))
    if message.neighbors.times:
        times = decode_neighbor_times(message.neighbors.times, len(nodes.neighbors.rows))
        nodes = nodes._replace(neighbors=nodes.neighbors._replace(times=times))
    if (time := decode_query_time(request, schema)) is not None:
        nodes = nodes._replace(time=time)
    if isinstance(request, pb.EmbedRequest) and request.HasField("graphs"):
        nodes = _decode_graphs(request, nodes, schema)
    return nodes, decode_targets(request.targets, len(nodes.types))


def _decode_graphs(request: pb.EmbedRequest, nodes: NodeBatch, schema: Schema) -> NodeBatch:
    """Partitions `nodes` into whole graphs. Unless the schema is directed, adds the reverse links."""
    sizes = np.asarray(request.graphs.sizes).astype(np.int64)
    if not sizes.all():
        raise InputError(f"graph {sizes.argmin()} is empty, but each graph needs a node")
    if sizes.sum() != len(nodes.types):
        raise InputError(f"`graphs.sizes` sums to {sizes.sum()}; expected the node count, {len(nodes.types)}")
    if nodes.ids or len(nodes.neighbors.rows) or nodes.degrees is not None or request.targets:
        raise InputError("`ids`, `neighbors`, `degrees` and `targets` must be empty when `graphs` is set")
    if (links := nodes.links) is not None:
        graph_by_row = np.arange(len(sizes)).repeat(sizes)
        if (is_crossing := graph_by_row[links.destinations] != graph_by_row[links.neighbors]).any():
            raise InputError(
                f"link {is_crossing.argmax()} connects two different graphs; "
                "its source and target must be in the same graph"
            )
        if not schema.directed:
            slots = schema.mirror_slots[schema.channel_by_slot[nodes.types[links.destinations], links.slots]]
            links = Links.concatenate([links, links.reverse()._replace(slots=slots)])
    return nodes._replace(links=links, sizes=sizes)


def decode_targets(targets: Sequence[int], node_count: int) -> IndexArray | None:
    """Returns the row indexes in `targets`, or None if the field is empty, which selects all rows."""
    return fields.decode_row_indexes(targets, node_count, "targets") if targets else None


def decode_nodes(message: pb.Nodes, schema: Schema) -> NodeBatch:
    """Returns the validated rows of `message`. The caller enforces the other size `limits`."""
    ids = message.ids[:]
    node_count = count_nodes(message)
    if ids and len(ids) != node_count:
        raise InputError(f"`ids` has {len(ids)} entries; expected one for each of {node_count} nodes")
    types = fields.decode_types(message.types[:], node_count, schema.get_type_index)
    nodes = NodeBatch(
        types,
        ids,
        _decode_stored_mask(message, node_count) if message.stored else None,
        decode_features(message.features, types, schema) if message.features else [],
        _decode_neighbors(message.neighbors, types, schema),
        _decode_links(message.links, types, schema) if message.HasField("links") else None,
        _decode_degrees(message, node_count) if message.degrees else None,
    )
    if nodes.stored is not None:
        _validate_stored_rows(nodes, nodes.stored)
    return nodes


def _decode_stored_mask(message: pb.Nodes, node_count: int) -> BoolArray | None:
    fields.validate_broadcast(len(message.stored), node_count, "stored")
    is_stored = np.resize(np.array(message.stored[:], np.bool_), node_count)
    return is_stored if is_stored.any() else None


def _validate_stored_rows(nodes: NodeBatch, is_stored: BoolArray) -> None:
    if not nodes.ids:
        raise InputError("`ids` is empty, but a row with `stored` set needs an id")
    link_endpoints = () if nodes.links is None else (nodes.links.destinations, nodes.links.neighbors)
    rows_with_data = [*(column.rows for column in nodes.features), *link_endpoints]
    if any(is_stored[rows].any() for rows in rows_with_data):
        raise InputError(
            "a row with `stored` set refers to a stored node, so it must not have `features` or `links`"
        )


def _decode_degrees(message: pb.Nodes, node_count: int) -> FloatArray:
    if len(message.degrees) != node_count:
        raise InputError(
            f"`degrees` has {len(message.degrees)} entries; expected one for each of {node_count} nodes"
        )
    return np.asarray(message.degrees).astype(np.float32)


def _decode_neighbors(message: pb.Neighbors, types: Array, schema: Schema) -> NamedNeighbors:
    ids, id_count = _decode_neighbor_ids(message)
    counts = message.counts[:]
    if not counts and (len(types) == 1 or not id_count):
        rows = np.zeros(id_count, np.int64)
    elif len(counts) == len(types) and sum(counts) == id_count:
        rows = np.arange(len(types)).repeat(counts)
    else:
        raise InputError(
            f"`neighbors.counts` has {len(counts)} entries that sum to {sum(counts)}; "
            f"expected {len(types)} entries that sum to {id_count}"
        )
    channels = fields.decode_channels(schema, types[rows], message.types, message.relations)
    times = fields.create_filled_array(id_count, np.nan, np.float64)
    return NamedNeighbors(rows, ids, channels, decode_weights(message, channels, schema), times)


def _decode_neighbor_ids(message: pb.Neighbors) -> tuple[Array, int]:
    """Returns the packed ids, from either `ids` or `packed_ids`, and their count."""
    packed = bytearray(message.packed_ids, "utf-8")
    if not packed:
        return pack_ids(message.ids[:]), len(message.ids)
    if message.ids:
        raise InputError("`neighbors.ids` and `neighbors.packed_ids` are both set; expected only one")
    if packed[-1]:
        raise InputError("`neighbors.packed_ids` must end with a NUL character, which terminates each id")
    ids = np.frombuffer(packed, np.uint8)
    return ids, len(ids) - int(np.count_nonzero(ids))


def _decode_links(message: pb.Links, types: Array, schema: Schema) -> Links | None:
    sources = fields.decode_row_indexes(message.sources, len(types), "links.sources")
    targets = fields.decode_row_indexes(message.targets, len(types), "links.targets")
    if len(sources) != len(targets):
        raise InputError(
            f"`links` has {len(sources)} sources and {len(targets)} targets; expected equal counts"
        )
    if not len(sources):
        return None
    type_names = schema.type_names
    source_types = [type_names[index] for index in types[sources].tolist()] if len(type_names) > 1 else []
    channels = fields.decode_channels(schema, types[targets], source_types, message.relations)
    return Links(targets, sources, schema.slots[channels], decode_weights(message, channels, schema))


def decode_weights(
    message: pb.Neighbors | pb.Links | pb.EdgesRequest,
    channels: Array,
    schema: Schema,
    is_increment: bool = False,
) -> FloatArray:
    """Returns a weight for each entry of `channels`. The default is the channel's, or 1 for an increment."""
    default_weights = np.ones_like(schema.default_weights) if is_increment else schema.default_weights
    if not message.weights:
        return default_weights.take(channels)
    fields.validate_broadcast(len(message.weights), len(channels), "weights")
    weights = np.resize(np.asarray(message.weights, np.float32), len(channels))
    weights = np.where(weights == UNSET_WEIGHT, default_weights[channels], weights)
    # A negative weight is valid only if it is below a `min_weight`, so that no layer aggregates it.
    is_valid = (np.abs(weights) <= MAX_WEIGHT) & ((weights >= 0) | (schema.min_weights[channels] > 0))
    if not is_valid.all():
        raise InputError(
            f"a weight is {weights[~is_valid][0]}; expected a number from 0 to {MAX_WEIGHT:g}, not NaN. "
            "It may be negative only in a relation with a positive --min-weight"
        )
    if (is_ignored := (weights != 1) & ~schema.weighted_channels[channels]).any():
        relation = schema.relations[schema.channels[channels[is_ignored][0]].relation]
        raise InputError(
            f"relation {quote_value(relation)} takes no weights, got {weights[is_ignored][0]:g}: "
            "the model was trained without --weight"
        )
    return weights
