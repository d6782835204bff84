"""Converts the write-ahead logs of earlier releases. No other module depends on a log's format.

- The checksums in a log of store format 1 may omit the action.
- The entries in a log of store format 1 or 2 have no event semantics, and no VERSION_SUFFIX.
- A PostgreSQL log of an earlier release has no fencing token. Only that conversion changes stored data.
"""

import math
from typing import TYPE_CHECKING, Any

from nodekin_graph.schema import Schema
from nodekin_server.commands import Change

if TYPE_CHECKING:
    from psycopg import Connection

# Marks a log entry that has the event semantics of store format 3. An entry without it replays as it did in
# the release that may have written it, and an earlier release stops at an entry with it instead of diverging.
VERSION_SUFFIX = ".3"
_SHORT_CHECKSUM_BYTES = 8
# Returns a row if the token column is missing and this session may add it.
_CAN_ADD_TOKEN_COLUMN = """
SELECT FROM pg_class WHERE oid = 'nodekin_log_head'::regclass AND pg_has_role(relowner, 'USAGE')
    AND current_setting('transaction_read_only') = 'off'
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = pg_class.oid AND attname = 'token')
"""


def migrate_checksum(checksum: bytes, action: str, store_format: int | None) -> bytes:
    """Appends `action` to a short checksum of store format 1. Returns any other checksum unchanged."""
    is_short = store_format == 1 and len(checksum) == _SHORT_CHECKSUM_BYTES
    return checksum + action.encode() if is_short else checksum


def migrate_change(change: Change, log_action: str, schema: Schema) -> Change:
    """Returns `change` with the semantics of the release that wrote an entry with `log_action`.

    Before store format 3, only a temporal model's store kept events, and deletions had no time.
    """
    if log_action.endswith(VERSION_SUFFIX) or not schema.keeps_events:
        return change
    return change._replace(events=change.events if schema.temporal else None, time=-math.inf)


def migrate_head_table(connection: Connection[Any], add_token_statement: str) -> None:
    """Runs `add_token_statement` if a PostgreSQL log has no fencing token, and this role may add it."""
    if connection.execute(_CAN_ADD_TOKEN_COLUMN).rowcount:
        connection.execute(add_token_statement)
