"""Converts reply messages to results. A read that was split has one reply per request, in order."""

import decimal
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np

from nodekin.embeddings import Embeddings, to_embeddings
from nodekin.errors import FailedPreconditionError
from nodekin.results import (
    Explanation,
    Explanations,
    ExportBatch,
    Hit,
    Info,
    Neighbor,
    Prediction,
    Predictions,
    Reason,
    Recommendations,
    RelationInfo,
    TypeInfo,
    Written,
)
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import read_matrix


def decode_embeddings(replies: list[pb.EmbedReply] | list[pb.WriteReply]) -> Embeddings:
    """Returns the concatenated embeddings of `replies`, as a writable array."""
    rows = np.concatenate([read_matrix(reply.embeddings) for reply in replies])
    return to_embeddings(rows, replies[0].model)


def decode_embeddings_by_graph(node_counts: Sequence[int], replies: list[pb.EmbedReply]) -> list[Embeddings]:
    """Returns the node embeddings of each graph, where graph i has `node_counts[i]` nodes."""
    rows = decode_embeddings(replies)
    stops = accumulate(node_counts)
    return [cast(Embeddings, rows[stop - count : stop]) for count, stop in zip(node_counts, stops)]


def decode_upsert_result(replies: list[pb.WriteReply]) -> Embeddings:
    """Returns the embeddings of an upsert, with `created`, `position` and `skipped` set."""
    embeddings = decode_embeddings(replies)
    embeddings.created = replies[0].created
    embeddings.position = replies[0].position
    embeddings.skipped = replies[0].skipped
    return embeddings


def decode_write_result(replies: list[pb.WriteReply]) -> Written:
    """Returns the position and the counts of a write."""
    (reply,) = replies
    return Written(
        reply.position,
        reply.model,
        reply.created,
        reply.deleted,
        reply.edges_added,
        reply.edges_removed,
        reply.skipped,
    )


def decode_recommendations(replies: list[pb.RecommendReply]) -> Recommendations:
    """Returns the hits of each query."""
    recommendations = Recommendations()
    create_tuple = tuple.__new__  # twice as fast as Hit(...)
    for reply in replies:
        recommendations.model = reply.model
        type_name = reply.type
        hits = [
            create_tuple(Hit, (node_id, type_name, score, None, None))
            for node_id, score in zip(reply.ids[:], reply.scores[:])
        ]
        if reply.columns:
            recommendations.column_names = list(dict.fromkeys([column.name for column in reply.columns]))
            hit_columns = decode_columns(reply.columns, len(hits))
            hits = [hit._replace(columns=values) for hit, values in zip(hits, hit_columns)]
        if reply.HasField("reasons"):
            hits = [hit._replace(reason=reason) for hit, reason in zip(hits, _decode_reasons(reply.reasons))]
        start = 0
        for count in reply.counts[:]:
            recommendations.append(hits[start : start + count])
            start += count
    return recommendations


def decode_revised_recommendations(replies: list[pb.RecommendReply]) -> Recommendations:
    """Returns the hits of a call with options that a server of revision 0 would have ignored."""
    if not all(reply.revision for reply in replies):
        raise FailedPreconditionError(
            "the server is older than this client and ignored options of `recommend`, such as "
            "`exclude_neighbors`, `max_per` or `$or` in `where`; upgrade the server"
        )
    return decode_recommendations(replies)


def _decode_reasons(message: pb.Reasons) -> list[Reason]:
    names = message.features[:]
    return [
        Reason(source, {name: value for name, value in zip(names, row) if not math.isnan(value)})
        for source, row in zip(message.sources, read_matrix(message.contributions).tolist())
    ]


def decode_columns(columns: Sequence[pb.Column], row_count: int) -> list[dict[str, Any]]:
    """Returns the values of each row by column name. A missing value is None."""
    rows: list[dict[str, Any]] = [dict.fromkeys(column.name for column in columns) for _ in range(row_count)]
    for column in columns:
        tag_lists = [tags.values[:] for tags in column.tags]
        values = column.numbers or column.texts or tag_lists or read_matrix(column.vectors).tolist()
        if column.numbers and column.texts:
            values = _decode_exact_numbers(column)
        for row, value in zip(column.rows or range(len(rows)), values):
            rows[row][column.name] = value
    return rows


def _decode_exact_numbers(column: pb.Column) -> list[int | decimal.Decimal | float]:
    """Decodes a column that has both `numbers` and `texts`, because float64 rounds some of its values."""
    values: list[int | decimal.Decimal | float] = []
    for number, text in zip(column.numbers, column.texts):
        if text.lstrip("+-").isdecimal():
            values.append(int(text))
        else:
            values.append(decimal.Decimal(text) if "E" in text else number)
    return values


def decode_predictions(replies: list[pb.PredictReply]) -> Predictions:
    """Returns the prediction for each node or graph."""
    predictions = Predictions()
    for reply in replies:
        predictions.model = reply.model
        labels = reply.labels[:]
        rows = read_matrix(reply.probabilities)
        for best_index, row in zip(rows.argmax(axis=1).tolist(), rows.tolist()):
            probabilities = dict(zip(labels, row))
            if reply.multi_label:
                predicted = [label for label in labels if probabilities[label] > 0.5]
            else:
                predicted = [labels[best_index]]
            predictions.append(Prediction(labels[best_index], row[best_index], predicted, probabilities))
    return predictions


def decode_explanations(replies: list[pb.ExplainReply]) -> Explanations:
    """Returns the explanation for each node."""
    explanations = Explanations()
    for reply in replies:
        if not reply.counts:
            continue
        layer_weights = [read_matrix(matrix).T for matrix in reply.weights]
        mean_weights = np.mean([weights.mean(axis=0) for weights in layer_weights], axis=0).tolist()
        entries = zip(reply.ids, reply.types, reply.relations, mean_weights)
        neighbors = [
            Neighbor(node_id or None, type_name, relation or None, weight)
            for node_id, type_name, relation, weight in entries
        ]
        for count, stop in zip(reply.counts, accumulate(reply.counts)):
            node_weights = [weights[:, stop - count : stop].copy() for weights in layer_weights]
            explanations.append(Explanation(neighbors[stop - count : stop], node_weights))
    return explanations


def decode_export_batch(reply: pb.ExportReply) -> ExportBatch:
    """Returns one batch of an export, whose embeddings are writable."""
    embeddings = to_embeddings(read_matrix(reply.embeddings).copy(), reply.model)
    return ExportBatch(reply.type, reply.ids[:], embeddings, reply.model)


def decode_info(replies: list[pb.InfoReply]) -> Info:
    """Returns the server's description. Optional fields that are unset become None."""
    (reply,) = replies
    return Info(
        version=reply.version,
        model=reply.model,
        architecture=reply.architecture,
        layers=reply.layers,
        dim=reply.dim,
        metric=reply.metric,
        labels=reply.labels[:],
        backend=reply.backend,
        device=reply.device,
        device_reason=reply.device_reason,
        has_store=reply.has_store,
        directed=reply.directed,
        types={message.name: _decode_type_info(message) for message in reply.types},
        relations=[
            RelationInfo(
                message.source,
                message.name,
                message.target,
                message.weighted,
                message.count,
                message.event_count,
            )
            for message in reply.relations
        ],
        limits=dict(sorted(reply.limits.items())),
        position=reply.position,
        checkpoint_position=reply.checkpoint_position,
        backlog=reply.backlog,
        backlog_seconds=reply.backlog_seconds,
        previous_model=reply.previous_model or None,
        warning=reply.warning or None,
        schema=reply.schema,
        time=reply.time if reply.HasField("time") else None,
        comparison=reply.comparison or None,
    )


def _decode_type_info(message: pb.TypeInfo) -> TypeInfo:
    columns = dict(sorted(message.columns.items()))
    return TypeInfo(message.count, columns, message.index or None, message.recall if message.index else None)
