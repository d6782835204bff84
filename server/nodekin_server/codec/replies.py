"""Encodes results as reply messages."""

from importlib.metadata import version

import msgspec
import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import FloatArray
from nodekin_graph.device import LoadedModel
from nodekin_graph.features.exact_values import format_exact
from nodekin_graph.model.directory import Model
from nodekin_graph.parsing import is_text, to_matrix
from nodekin_graph.schema import Column, Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import RECOMMEND_REVISION, write_matrix
from nodekin_server.codec.limits import LIMITS
from nodekin_server.commands import Reasons, RecommendOptions

VERSION = version("nodekin")


def encode_embeddings(embeddings: FloatArray, model: Model) -> pb.EmbedReply:
    """Returns the reply for [nodes or graphs, dim] `embeddings`."""
    reply = pb.EmbedReply(model=model.id)
    write_matrix(reply.embeddings, embeddings)
    return reply


def encode_predictions(probabilities: FloatArray, model: Model) -> pb.PredictReply:
    """Returns the reply for [nodes or graphs, labels] `probabilities`."""
    manifest = model.manifest
    reply = pb.PredictReply(labels=manifest.labels, multi_label=manifest.multi_label, model=model.id)
    write_matrix(reply.probabilities, probabilities)
    return reply


def encode_recommendations(
    counts: list[int],
    ids: list[str],
    scores: list[float],
    column_values: list[pa.Array],
    reasons: Reasons | None,
    options: RecommendOptions,
    schema: Schema,
    model: Model,
) -> pb.RecommendReply:
    """Returns the reply for the concatenated hits of all queries, of which query i has `counts[i]`.

    `column_values` has an array for each of `options.columns`, with a value for each hit.
    """
    reply = pb.RecommendReply(
        counts=counts,
        ids=ids,
        scores=scores,
        type=schema.type_names[options.type],
        model=model.id,
        revision=RECOMMEND_REVISION,
    )
    for column, values in zip(options.columns, column_values):
        write_column(reply.columns.add(), column, values)
    if reasons:
        reply.reasons.sources.extend([reasons.source_names[source] for source in reasons.sources.tolist()])
        reply.reasons.features.extend(reasons.feature_names)
        write_matrix(reply.reasons.contributions, reasons.contributions)
    return reply


def write_column(message: pb.Column, column: Column, values: pa.Array) -> None:
    """Writes the non-null `values` to `message`, with their rows if any value is null."""
    message.name = column.name
    valid_values = values.drop_null() if values.null_count else values
    if not len(valid_values):
        message.missing = True
        return
    if values.null_count:
        message.rows.extend(np.flatnonzero(values.is_valid()).tolist())
    if column.kind == "vector":
        write_matrix(message.vectors, to_matrix(valid_values))
    elif column.kind == "number":
        message.numbers.extend(valid_values.cast(pa.float64()).to_pylist())
        if is_text(valid_values.type):  # the same numbers, without rounding to float64
            message.texts.extend(valid_values.to_pylist())
    elif column.kind == "tags":
        message.tags.extend(pb.Tags(values=filter(None, tags)) for tags in valid_values.to_pylist())
    elif column.kind == "date":
        message.texts.extend(  # ISO 8601 in UTC, without nanoseconds or a fraction that are zero
            text.replace(" ", "T").removesuffix("000").removesuffix(".000000") + "Z"
            for text in format_exact(valid_values).to_pylist()
        )
    else:
        message.texts.extend(valid_values.to_pylist())


def encode_explanations(
    counts: list[int],
    ids: list[str],
    types: list[str],
    relations: list[str],
    layer_weights: list[FloatArray],
    model: Model,
) -> pb.ExplainReply:
    """Returns the reply for the concatenated entries of all nodes, of which node i has `counts[i]`.

    `layer_weights` has an [entries, heads] array for each layer.
    """
    reply = pb.ExplainReply(counts=counts, ids=ids, types=types, relations=relations, model=model.id)
    for weights in layer_weights:
        write_matrix(reply.weights.add(), weights)
    return reply


def encode_export_batch(
    type_name: str, ids: list[str], embeddings: FloatArray, model: Model
) -> pb.ExportReply:
    """Returns one message of an export stream. `embeddings` has a row for each of `ids`."""
    reply = pb.ExportReply(type=type_name, ids=ids, model=model.id)
    write_matrix(reply.embeddings, embeddings)
    return reply


def encode_write_result(
    embeddings: FloatArray,
    *,
    position: int,
    model_id: str,
    is_replicated: bool,
    created_count: int,
    deleted_count: int,
    added_edge_count: int,
    removed_edge_count: int,
    skipped_count: int,
) -> pb.WriteReply:
    """Returns the reply for a write that was logged at `position`. Only an upsert has `embeddings`."""
    reply = pb.WriteReply(
        position=position,
        model=model_id,
        replicated=is_replicated,
        created=created_count,
        deleted=deleted_count,
        edges_added=added_edge_count,
        edges_removed=removed_edge_count,
        skipped=skipped_count,
    )
    write_matrix(reply.embeddings, embeddings)
    return reply


def encode_model_info(
    model: Model, schema: Schema, loaded_model: LoadedModel, max_message_bytes: int
) -> pb.InfoReply:
    """Returns an InfoReply with the fields that do not depend on a store's contents."""
    architecture = model.manifest.architecture
    return pb.InfoReply(
        version=VERSION,
        model=model.id,
        architecture=architecture.model,
        layers=architecture.layers,
        dim=architecture.dim,
        metric=model.manifest.metric,
        labels=model.manifest.labels,
        backend=loaded_model.device.runtime.name,
        device=loaded_model.device.name,
        device_reason=loaded_model.reason,
        directed=schema.directed,
        limits=LIMITS | {"message_bytes": max_message_bytes},
        schema=msgspec.json.encode(schema).decode(),
        types=[
            pb.TypeInfo(
                name=node_type.name, columns={column.name: column.kind for column in node_type.columns}
            )
            for node_type in schema.node_types
        ],
        relations=[
            pb.RelationInfo(
                source=relation.source,
                name=relation.name,
                target=relation.target,
                weighted=bool(relation.weight_column),
            )
            for relation in schema.relations
        ],
    )
