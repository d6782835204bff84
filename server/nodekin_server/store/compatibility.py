"""Validates that a model can embed the graph of a store."""

from nodekin_graph.model.compatibility import validate_store_schema
from nodekin_graph.model.directory import Model
from nodekin_graph.schema import Schema


def validate_model_schema(model: Model, store_schema: Schema) -> None:
    """Raises `InputError` unless `model` has the store's types and relations, and reads only its columns."""
    validate_store_schema(model.manifest.schema, store_schema)
