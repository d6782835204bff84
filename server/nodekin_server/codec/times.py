"""Decodes timestamps and event features."""

from collections.abc import Sequence

import numpy as np

from nodekin_graph.arrays import Array, FloatArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.events import MAX_EVENT_FEATURE, MAX_TIME
from nodekin_graph.schema import Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec import fields


def decode_event_times(values: Sequence[float], channels: Array, schema: Schema) -> Array:
    """Returns a float64 time for the edge of each of `channels`, or NaN for each if `values` is empty."""
    if not values:
        return np.full(len(channels), np.nan)
    for relation_index in np.flatnonzero(np.bincount(schema.channel_relations[channels])):
        if not (relation := schema.relations[relation_index]).time_column and not schema.temporal:
            raise InputError(
                f"relation {quote_value(relation)} takes no times, because it has no time column; "
                "omit `times`, or train the model with --time COLUMN"
            )
    return _decode_times(values, len(channels))


def decode_deletion_time(request: pb.DeleteRequest, schema: Schema) -> float | None:
    """Returns the `time` of a deletion, or None if it is not set."""
    if not request.HasField("time"):
        return None
    if not schema.keeps_events:
        raise InputError(
            "this store takes no times, because no relation has a time column; "
            "omit `time`, or train the model with --time COLUMN"
        )
    return float(_decode_times([request.time], 1)[0])


def decode_neighbor_times(values: Sequence[float], neighbor_count: int) -> Array:
    """Returns a float64 time for each neighbor of a read, where NaN means that it has none."""
    return _decode_times(values, neighbor_count, allows_nan=True)


def _decode_times(values: Sequence[float], event_count: int, allows_nan: bool = False) -> Array:
    fields.validate_broadcast(len(values), event_count, "times")
    times = np.resize(np.asarray(values, np.float64), event_count)
    if not (is_valid := (np.abs(times) <= MAX_TIME) | (allows_nan & np.isnan(times))).all():
        raise InputError(
            f"a time must be a number from {-MAX_TIME:g} to {MAX_TIME:g}, got {times[~is_valid][0]:g}"
        )
    return times


def decode_query_time(request: pb.EmbedRequest | pb.RecommendRequest, schema: Schema) -> float | None:
    """Returns the `time` of a read, or None if it is not set."""
    if not request.HasField("time"):
        return None
    if not schema.temporal:
        raise InputError(
            "this model is not temporal and takes no times in a read; omit `time`, "
            "or train with --model tgn, tgat or snapshot"
        )
    return float(_decode_times([request.time], 1)[0])


def decode_event_features(message: pb.Matrix | None, event_count: int, schema: Schema) -> FloatArray:
    """Returns [event_count, event columns]. The features have no default."""
    expected_shape = (event_count, len(schema.event_columns))
    if message is None:
        if event_count and schema.event_columns:
            raise InputError(
                f"`features` is missing: each event needs its {format_list(schema.event_columns)}; "
                "use add_edges(features=...) or `nodekin ingest`"
            )
        return np.zeros(expected_shape, np.float32)
    features = fields.decode_matrix(message)
    if features.shape != expected_shape:
        raise InputError(
            f"`features` has shape {features.shape}; expected {expected_shape}: a row for each edge, "
            f"with the event columns {format_list(schema.event_columns)}"
        )
    if not (is_valid := np.abs(features) <= MAX_EVENT_FEATURE).all():
        raise InputError(
            f"`features` contains {features[~is_valid][0]:g}; expected a finite number from "
            f"{-MAX_EVENT_FEATURE:g} to {MAX_EVENT_FEATURE:g} in each of {format_list(schema.event_columns)}"
        )
    return features
