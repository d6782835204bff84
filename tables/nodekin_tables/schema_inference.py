"""Builds the schema of a set of tables."""

import msgspec

from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.schema import MAX_RELATIONS, MAX_TYPES, NodeType, Schema
from nodekin_tables.config import Tables
from nodekin_tables.node_types import infer_node_type, reject_unknown_columns
from nodekin_tables.nodes import NodeFile
from nodekin_tables.reading import collect_read_options
from nodekin_tables.table_set import TableSet


def infer_schema(
    tables: Tables, table_set: TableSet, known_schema: Schema | None, partial: bool, has_events: bool
) -> Schema:
    """Returns the schema of `table_set`. `known_schema` fixes its features, and overrides `has_events`.

    If `partial`, each node type has only the known columns that its tables have.
    """
    type_count, relation_count = len(table_set.node_files), len(table_set.relations)
    if type_count > MAX_TYPES or relation_count > MAX_RELATIONS:
        raise InputError(
            f"the tables have {type_count} node types and {relation_count} relations; "
            f"expected at most {MAX_TYPES} and {MAX_RELATIONS}"
        )
    node_types = []
    for type_index, (name, node_files) in enumerate(table_set.node_files.items()):
        known_type = None
        if known_schema:
            known_type = _match_known_type(known_schema.node_types[type_index], node_files, tables, partial)
        node_types.append(infer_node_type(name, node_files, tables, known_type))
    if known_schema:
        saved_options = known_schema.forms
        has_events, event_columns = known_schema.temporal, known_schema.event_columns
    else:
        files = [*table_set.node_table_files, *table_set.edge_table_files, table_set.graphs_file]
        saved_options = collect_read_options(filter(None, files))
        event_columns = tables.event_features
    _validate_event_features(tables.event_features, has_events, event_columns)
    relations = tuple(table_set.relations)
    if known_schema and partial:  # additions cannot make a store keep the times of another relation
        relations = tuple(
            msgspec.structs.replace(relation, time_column=known_relation.time_column)
            for relation, known_relation in zip(relations, known_schema.relations)
        )
    return Schema(tuple(node_types), relations, tables.directed, saved_options, has_events, event_columns)


def _match_known_type(
    node_type: NodeType, node_files: list[NodeFile], tables: Tables, partial: bool
) -> NodeType:
    """Returns `node_type` with only the columns that `node_files` must provide."""
    if partial:
        reject_unknown_columns(node_type, node_files, tables)
        columns = tuple(
            column
            for column in node_type.columns
            if any(node_file.file.find_column(column.name) for node_file in node_files)
        )
        return NodeType(node_type.name, columns, node_type.id_column)
    feature_names = [column.name for column in node_type.columns if column.feature]
    if feature_names and not node_files and (tables.nodes or tables.edges):
        raise InputError(
            f"the model needs the features {format_list(feature_names)} of type "
            f"{quote_value(node_type.name)}; pass its table with --nodes {node_type.name}=FILE"
        )
    return node_type


def _validate_event_features(
    requested_columns: tuple[str, ...], has_events: bool, expected_columns: tuple[str, ...]
) -> None:
    if requested_columns and not has_events:
        raise InputError(
            f"--event-feature {format_list(requested_columns)} needs a temporal model; "
            "no other model reads it"
        )
    if requested_columns and requested_columns != expected_columns:
        raise InputError(
            f"--event-feature is {format_list(requested_columns)}, but the model was trained with "
            f"{format_list(expected_columns)}; omit the option to use the model's columns"
        )
