"""Validates that a model can embed the graph of a store or of its dump."""

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.schema import Column, NodeType, Schema


def validate_store_schema(model_schema: Schema, store_schema: Schema) -> None:
    """Raises `InputError` unless a model has the store's types and relations, and reads only its columns."""
    for category, model_names, store_names in (
        ("types", model_schema.type_names, store_schema.type_names),
        ("relations", _describe_relations(model_schema), _describe_relations(store_schema)),
    ):
        if model_names != store_names:
            raise InputError(
                f"the model has the {category} {format_list(model_names)}, "
                f"but the store has {format_list(store_names)}; build a new store for this model"
            )
    for model_type, store_type in zip(model_schema.node_types, store_schema.node_types):
        for column in model_type.columns:
            if column.feature:
                _validate_column(column, store_type)


def _validate_column(column: Column, store_type: NodeType) -> None:
    stored_column = next(
        (candidate for candidate in store_type.columns if candidate.name == column.name), None
    )
    if stored_column is None or (stored_column.kind, stored_column.width) != (column.kind, column.width):
        actual_description = f"it as {stored_column.describe_kind()}" if stored_column else "no such column"
        raise InputError(
            f"the model reads column {quote_value(column.name)} of type {quote_value(store_type.name)} as "
            f"{column.describe_kind()}, but the store has {actual_description}; "
            "build a new store for this model"
        )


def _describe_relations(schema: Schema) -> tuple[str, ...]:
    """Returns each relation's name, followed by every property that a model must share with its store."""
    properties = []
    if schema.directed:
        properties.append("directed")
    if schema.temporal:
        properties.append("timed")
    properties += [f"with {column}" for column in schema.event_columns]
    return tuple(
        " ".join([str(relation), *properties, *(["weighted"] if relation.weight_column else [])])
        for relation in schema.relations
    )
