"""Decodes the raw feature values of a request."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import Array, IndexArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.features.exact_values import parse_exact
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.parsing import TEXT_TYPE, CellError, Values, to_matrix
from nodekin_graph.schema import Column, NodeType, Schema
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.codec import fields


def decode_features(messages: Sequence[pb.Column], types: Array, schema: Schema) -> list[ColumnValues]:
    """Returns the parsed values of each column, split by node type. `types` has a type index for each row."""
    features: list[ColumnValues] = []
    for message in messages:
        rows = fields.decode_row_indexes(message.rows, len(types), "features.rows") if message.rows else None
        row_count = len(types if rows is None else rows)
        values = pa.nulls(row_count) if message.missing else _decode_values(message)
        if len(values) != row_count:
            raise InputError(
                f"feature {quote_value(message.name)} has {len(values)} values for {row_count} nodes; "
                "expected one value for each node"
            )
        row_types = types if rows is None else types[rows]
        distinct_types = set(row_types.tobytes())
        has_mixed_types = len(distinct_types) > 1
        if has_mixed_types and rows is None:
            rows = np.arange(row_count)
        for type_index in distinct_types:
            type_values, type_rows = values, rows
            if has_mixed_types and rows is not None:
                mask = row_types == type_index
                type_values = values[mask] if isinstance(values, np.ndarray) else values.filter(mask)
                type_rows = rows[mask]
            selection = slice(0, row_count) if type_rows is None else type_rows
            node_type = schema.node_types[type_index]
            for column, raw_values in _assign_to_columns(node_type, message.name, type_values):
                parsed_values = _parse_values(raw_values, column, type_rows)
                features.append(ColumnValues(type_index, column.name, selection, parsed_values))
    return features


def _decode_values(message: pb.Column) -> Values:
    if bool(message.numbers) + bool(message.texts) + bool(message.tags) + message.HasField("vectors") > 1:
        names = [name for name in ("numbers", "texts", "tags") if getattr(message, name)]
        names += ["vectors"] if message.HasField("vectors") else []
        raise InputError(
            f"feature {quote_value(message.name)} sets the fields {format_list(names)}; "
            "expected only one of `numbers`, `texts`, `tags` and `vectors`"
        )
    if message.HasField("vectors"):
        return fields.decode_matrix(message.vectors)
    if message.tags:
        return pa.array([tags.values[:] for tags in message.tags], pa.list_(TEXT_TYPE))
    if message.texts:
        return pa.array(message.texts[:], TEXT_TYPE)
    return pa.array(message.numbers[:], pa.float64())


def _assign_to_columns(node_type: NodeType, name: str, values: Values) -> Iterator[tuple[Column, Values]]:
    """Yields each column that `values` fill, with its values.

    Values without a `name` fill the type's only vector column, or else all of its number columns.
    """
    if name:
        yield node_type.get_column(name), values
        return
    feature_columns = [column for column in node_type.columns if column.feature]
    vector_columns = [column for column in feature_columns if column.kind == "vector"]
    if len(vector_columns) == 1:
        yield vector_columns[0], values
    elif feature_columns and all(column.kind == "number" for column in feature_columns):
        matrix = to_matrix(_parse_values(values, Column("", "vector", len(feature_columns)), None))
        yield from ((column, pa.array(matrix[:, index])) for index, column in enumerate(feature_columns))
    else:
        raise InputError(
            f"the features of type {quote_value(node_type.name)} must be passed by name, not as one vector; "
            f"its feature columns are {format_list(column.name for column in feature_columns)}"
        )


def _parse_values(values: Values, column: Column, rows: IndexArray | None) -> Values:
    """Parses `values` for `column`. `rows` maps each value to its row in the request, for error messages."""
    try:
        return parse_exact(values, column)
    except CellError as error:
        row = error.row if rows is None else rows[error.row]
        raise InputError(f"node {row}, feature {quote_value(column.name)}: {error}") from None
