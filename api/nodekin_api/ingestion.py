"""Writes tables to a running server in small batches."""

from __future__ import annotations  # so that inspect.signature needs none of the deferred imports

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from nodekin import Client, Embeddings, Node, NodekinError, ResourceExhaustedError, Written
from nodekin_api.arguments import validate_keywords
from nodekin_api.errors import add_keyword_notes, wrap_client_errors
from nodekin_api.inspection import log_graph_summary
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_graph.errors import InputError, UserError
from nodekin_graph.schema import Schema
from nodekin_tables.config import Tables

if TYPE_CHECKING:
    from nodekin_api.edge_batches import EdgeBatch
    from nodekin_graph.graph import Graph

# Reads wait while a write is applied, so each write is limited to a few milliseconds of work.
NODES_PER_WRITE = 1000
RETRY_TIMEOUT_SECONDS = 300
RETRY_INTERVAL_SECONDS = 0.5

type _Write = Callable[[], Embeddings | Written]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IngestResult:
    """The size of the ingested tables.

    Attributes:
        created_node_count: The nodes that were not in the store before.
        edge_count: The distinct pairs of each relation. For a temporal model it equals `event_count`.
        skipped_event_count: The events that were dated before an endpoint's deletion or the retention cut.
    """

    node_count: int
    created_node_count: int
    edge_count: int
    event_count: int = 0
    skipped_event_count: int = 0


@add_keyword_notes()
def ingest(
    client: Client | str,
    tables: Tables | None = None,
    *,
    increment: bool = False,
    create_missing: bool = True,
    idempotency_key: str | None = None,
    **table_options: Any,
) -> IngestResult:
    """Adds tables to the store of a running server.

        ingest(client, edges={("user", "movie"): new_ratings})

    The tables are read and validated in full before the first write. Their rows may be in any order, and
    they may omit tables and columns that the store has. The writes are idempotent, so it is safe to repeat
    a call that failed.

    Args:
        client: A Client, which stays open, or the HOST:PORT of a server that needs no credentials.
        tables, **table_options: The nodes and edges, such as `nodes=` and `edges=`. See `help(train)`.
        increment: Whether to add each pair's weight to the stored one, instead of replacing it.
        create_missing: If False, a write fails if one of its endpoints is neither stored nor in a node table.
        idempotency_key: A call that repeats a recent call's key and tables does not write their edges again.
            With `increment`, it defaults to a hash of the edges, so pass a new key to add equal tables twice.
    """
    validate_keywords("ingest", table_options, TABLE_KEYWORDS)
    if idempotency_key == "":
        raise InputError("--idempotency-key must not be empty")
    from nodekin_api.edge_batches import hash_batches, split_into_batches
    from nodekin_api.server_ids import get_server_ids

    table_set = resolve_tables(tables, **table_options)
    table_set.require_tables("ingest")
    with wrap_client_errors(), _open_client(client) as client:
        server_info = client.info()
        schema = msgspec.json.decode(server_info.schema, type=Schema)
        graph = table_set.load_graph(schema, partial=True, known_ids=get_server_ids(client, server_info.dim))
        log_graph_summary(graph)
        batches = split_into_batches(graph, increment)
        key_prefix = idempotency_key or (hash_batches(graph, batches) if increment else None)
        edge_writes = _iterate_edge_writes(
            client, graph, batches, key_prefix, increment=increment, create_missing=create_missing
        )
        created_count, skipped_count = _run_writes(chain(_iterate_node_writes(client, graph), edge_writes))
    event_count = 0 if graph.events is None else len(graph.events.times)
    pair_count = sum(len(edges.sources) for edges in (*graph.edges, *graph.excluded_edges.values()))
    edge_count = schema.count_edges(pair_count, event_count)
    return IngestResult(graph.count, created_count, edge_count, event_count, skipped_count)


def _open_client(client: Client | str) -> AbstractContextManager[Client]:
    """Returns a context manager that closes the client only if it was created here, from an address."""
    return Client(client) if isinstance(client, str) else nullcontext(client)


def _run_writes(writes: Iterator[_Write]) -> tuple[int, int]:
    """Runs `writes` in order, and returns the numbers of created nodes and of skipped events."""
    created_count = skipped_count = 0
    for write_count, write in enumerate(writes):
        try:
            result = _write_with_retries(write)
        except NodekinError as error:
            raise UserError(
                f"{error}. {write_count} writes were stored; running ingest again on the same tables is safe"
            ) from error
        created_count += result.created
        skipped_count += result.skipped if isinstance(result, Written) else 0
    return created_count, skipped_count


def _iterate_node_writes(client: Client, graph: Graph) -> Iterator[_Write]:
    """Yields the upserts of the nodes that have a table row. Edge writes create the other nodes."""
    from nodekin_graph.arrays import split_range

    for type_index, (node_type, table) in enumerate(zip(graph.schema.node_types, graph.columns)):
        for start, stop in split_range(0, graph.listed_counts[type_index], NODES_PER_WRITE):
            columns = {}
            for column in node_type.columns:
                values = table[column.name][start:stop]
                columns[column.name] = values.to_numpy() if column.kind == "vector" else values.to_pylist()
            node_ids = graph.ids.get_ids(graph.bounds[type_index] + np.arange(start, stop))
            nodes = [
                Node(node_id, type=node_type.name, features={name: columns[name][row] for name in columns})
                for row, node_id in enumerate(node_ids)
            ]
            yield partial(client.upsert, nodes)


def _iterate_edge_writes(
    client: Client, graph: Graph, batches: list[EdgeBatch], key_prefix: str | None, **options: Any
) -> Iterator[_Write]:
    """Yields one write for each of `batches`. `options` are arguments of `Client.add_edges`."""
    from nodekin_api.edge_batches import to_add_edges_arguments

    for batch_index, batch in enumerate(batches):
        yield partial(
            client.add_edges,
            **to_add_edges_arguments(graph, batch),
            idempotency_key=key_prefix and f"{key_prefix}:{batch_index}",
            **options,
        )


def _write_with_retries(write: _Write) -> Embeddings | Written:
    """Runs `write`, and retries it while the server rejects it for a full queue or disk."""
    for attempt_index in range(int(RETRY_TIMEOUT_SECONDS / RETRY_INTERVAL_SECONDS)):
        try:
            return write()
        except ResourceExhaustedError as error:
            if attempt_index == 0:
                logger.warning("retrying a rejected write for up to %d s: %s", RETRY_TIMEOUT_SECONDS, error)
            time.sleep(RETRY_INTERVAL_SECONDS)
    return write()
