"""Writes an export to a PostgreSQL table, with the pgvector extension."""

import struct
from collections.abc import Iterable
from itertools import groupby

from nodekin_graph.errors import InputError, StateError, quote_value
from nodekin_server.export.batches import EmbeddingBatch, ModelInfo
from nodekin_server.postgres import Connection, connect, sql, wrap_database_errors

MAX_KEY_BYTES = 2680  # for a type and an id together; a B-tree entry holds 2,704 bytes with its headers
_COMMENT_PREFIX = "nodekin export of model "  # the table's comment identifies it as an export
_SELECT_COMMENT_AND_DIM = """
SELECT coalesce(obj_description(table_oid, 'pg_class'), ''),
    (SELECT atttypmod FROM pg_attribute WHERE attrelid = table_oid AND attname = 'embedding')
FROM to_regclass(%s) AS table_oid WHERE table_oid IS NOT NULL
"""
_SELECT_PRIMARY_KEY = "SELECT conname FROM pg_constraint WHERE conrelid = to_regclass(%s) AND contype = 'p'"


def require_table_target(url: str, table_name: str) -> None:
    """Raises an error if `table_name` is invalid, or names a table that is not an earlier export."""
    with (
        connect(url) as connection,
        wrap_database_errors(f"--table {quote_value(table_name)} cannot be read"),
    ):
        _find_previous_export(connection, table_name)


def write_table(
    url: str, table_name: str, model_info: ModelInfo, type: str, source: Iterable[EmbeddingBatch]
) -> int:
    """Replaces the table's rows, or only those of one node type, with `source`. Returns the row count.

    It runs in one transaction, and creates the table if necessary. Existing indexes and grants are kept.
    """
    table = _parse_table_name(table_name)
    row_count = 0
    with (
        connect(url) as connection,
        wrap_database_errors(f"the export to --table {quote_value(table_name)} was not written"),
        connection.transaction(),
    ):
        connection.override_settings(is_local=True)  # so that a pooler's other clients keep their settings
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"nodekin {table_name}"])
        _prepare_table(connection, table_name, model_info, type)
        for has_long_id, batches in groupby(source, _has_long_id):
            if has_long_id:
                _replace_primary_key(connection, table)
            row_count += _copy_rows(connection, table, model_info.dim, batches)
        connection.execute(
            sql.SQL("COMMENT ON TABLE {} IS {}").format(table, _COMMENT_PREFIX + model_info.model)
        )
    return row_count


def _copy_rows(
    connection: Connection, table: sql.Identifier, dim: int, batches: Iterable[EmbeddingBatch]
) -> int:
    header = struct.pack(">hh", dim, 0)  # in pgvector's binary format, big-endian floats follow this header
    statement = sql.SQL("COPY {} (type, id, embedding) FROM STDIN (FORMAT BINARY)").format(table)
    row_count = 0
    with connection.cursor().copy(statement) as copy:
        copy.set_types(["text", "text", "bytea"])
        for batch in batches:
            for node_id, embedding in zip(batch.ids, batch.embeddings.astype(">f4")):
                copy.write_row((batch.type, node_id, header + embedding.tobytes()))
            row_count += len(batch.ids)
    return row_count


def _has_long_id(batch: EmbeddingBatch) -> bool:
    max_id_bytes = max((len(node_id.encode()) for node_id in batch.ids), default=0)
    return len(batch.type.encode()) + max_id_bytes > MAX_KEY_BYTES


def _replace_primary_key(connection: Connection, table: sql.Identifier) -> None:
    """Replaces the table's primary key, if any, with a hash index on `id`, whose keys may have any length."""
    if primary_key := connection.execute(_SELECT_PRIMARY_KEY, [table.as_string()]).fetchone():
        # A table in a publication needs a replica identity for DELETE.
        statement = sql.SQL("ALTER TABLE {} DROP CONSTRAINT {}, REPLICA IDENTITY FULL")
        connection.execute(statement.format(table, sql.Identifier(primary_key[0])))
        connection.execute(sql.SQL("CREATE INDEX ON {} USING hash (id)").format(table))


def _parse_table_name(table_name: str) -> sql.Identifier:
    identifiers = table_name.split(".")
    if len(identifiers) > 2 or not all(0 < len(name.encode()) < 64 for name in identifiers):
        raise InputError(
            f"--table {quote_value(table_name)} must be NAME or SCHEMA.NAME, each of 1 to 63 bytes"
        )
    return sql.Identifier(*identifiers)


def _find_previous_export(connection: Connection, table_name: str) -> tuple[str, int] | None:
    """Returns the model id and the dimension of the table's export, or None if the table does not exist."""
    row = connection.execute(_SELECT_COMMENT_AND_DIM, [_parse_table_name(table_name).as_string()]).fetchone()
    if not row:
        return None
    comment, dim = row
    if not comment.startswith(_COMMENT_PREFIX):
        raise StateError(
            f"the table {quote_value(table_name)} exists and is not an earlier export; choose another --table"
        )
    return comment.removeprefix(_COMMENT_PREFIX), dim


def _prepare_table(connection: Connection, table_name: str, model_info: ModelInfo, type_name: str) -> None:
    """Creates the table, or deletes the rows that will be replaced and sets the vector dimension."""
    table = _parse_table_name(table_name)

    def execute_statement(template: str) -> int:
        statement = sql.SQL(template).format(table=table, dim=model_info.dim, type=type_name)
        return connection.execute(statement).rowcount

    if not (previous_export := _find_previous_export(connection, table_name)):
        execute_statement("CREATE EXTENSION IF NOT EXISTS vector")
        execute_statement(
            "CREATE TABLE {table} (type text, id text, embedding vector({dim}), PRIMARY KEY (type, id))"
        )
        return
    previous_model_id, previous_dim = previous_export
    # TRUNCATE would block readers until the transaction ends.
    execute_statement("DELETE FROM {table} WHERE {type} IN ('', type)")
    if previous_model_id != model_info.model and execute_statement("SELECT FROM {table} LIMIT 1"):
        raise StateError(
            f"the table {quote_value(table_name)} has types other than {quote_value(type_name)} from another "
            f"model, {previous_model_id}, whose embeddings cannot be compared with those of "
            f"{model_info.model}; omit --type, or choose another --table"
        )
    if previous_dim != model_info.dim:
        execute_statement("ALTER TABLE {table} ALTER embedding TYPE vector({dim})")
