"""Encodes a store as the files of a dump, and restores the parts of a dump that are not its graph."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from nodekin_graph.graph import Graph
from nodekin_graph.ids import pack_ids
from nodekin_graph.model.directory import Model
from nodekin_graph.model.id_spelling import adopt_id_spelling
from nodekin_graph.ranking.item_table import ItemTable
from nodekin_server.mutable_graph.item_table import StoredItemTable
from nodekin_server.mutable_graph.stream_state import INITIAL_STREAM_STATE, StreamState
from nodekin_tables.config import Tables
from nodekin_tables.dump.layout import (
    DUMP_FORMAT,
    DumpManifest,
    get_dump_directory,
    read_dump_table,
    read_manifest,
    wrap_table_errors,
)
from nodekin_tables.dump.writer import encode_parquet, iterate_graph_files

_UNDATED_EDGES_FILE = "undated-edges.parquet"
_IDEMPOTENCY_KEYS_FILE = "idempotency-keys.parquet"
_ITEM_TABLE_FILE = "item-table.parquet"


def iterate_dump_files(
    graph: Graph, stream_state: StreamState, model_id: str, position: int
) -> Iterator[tuple[str, memoryview]]:
    """Yields the name and the contents of each file. Only one file is in memory at a time."""
    cut_time, max_clock, undated_keys, idempotency_keys, item_table, _ = stream_state
    manifest = DumpManifest(
        format=DUMP_FORMAT,
        model=model_id,
        position=position,
        schema=graph.schema,
        cut_time=cut_time if cut_time > -np.inf else None,
        max_clock=max_clock if max_clock > -np.inf else None,
        item_table_channel=item_table.channel,
        item_table_changed_edge_count=item_table.changed_edge_count,
    )
    yield from iterate_graph_files(graph, manifest)
    yield _UNDATED_EDGES_FILE, encode_parquet(pa.table({"key": undated_keys}))
    yield _IDEMPOTENCY_KEYS_FILE, encode_parquet(pa.table(list(idempotency_keys.T), names=["key", "request"]))
    if item_table.channel >= 0:
        yield _ITEM_TABLE_FILE, encode_parquet(_convert_item_table(item_table.table, graph))


def restore_dump_state(tables: Tables, model: Model, graph: Graph) -> StreamState:
    """Returns the stream state for a new store of `graph`, which was loaded from `tables`.

    If they are a dump, it also erases the deleted nodes' vectors from `model`, as the dumped store did.
    """
    if not tables.is_dump:
        return INITIAL_STREAM_STATE
    model.erase_vectors(graph.tombstones)
    adopt_id_spelling(model, graph)
    manifest = read_manifest(directory := get_dump_directory(tables))
    with wrap_table_errors(path := directory / _UNDATED_EDGES_FILE):
        undated_keys = np.asarray(read_dump_table(path)["key"].cast(pa.uint64()))
    with wrap_table_errors(path := directory / _IDEMPOTENCY_KEYS_FILE):
        table = read_dump_table(path)
        idempotency_keys = np.column_stack([table[name].cast(pa.uint64()) for name in ("key", "request")])
    return StreamState(
        -np.inf if manifest.cut_time is None else manifest.cut_time,
        -np.inf if manifest.max_clock is None else manifest.max_clock,
        undated_keys,
        idempotency_keys,
        _read_item_table(directory / _ITEM_TABLE_FILE, manifest, graph),
        tombstone_offset=int(graph.tombstones.positions.max(initial=0)),
    )


def _convert_item_table(table: ItemTable, graph: Graph) -> pa.Table:
    """Returns a row for each item. A deleted item has the id "", which no node has."""
    ids = np.full(len(table.items), "", object)
    ids[table.items >= 0] = graph.ids.get_ids(table.items[table.items >= 0])
    offsets = np.arange(len(ids) + 1) * table.columns.shape[1]
    columns, weights = (pa.LargeListArray.from_arrays(offsets, rows.ravel()) for rows in table[1:3])
    return pa.table({"id": pa.array(ids, pa.large_string()), "columns": columns, "weights": weights})


def _read_item_table(path: Path, manifest: DumpManifest, graph: Graph) -> StoredItemTable:
    if (channel := manifest.item_table_channel) < 0:
        return StoredItemTable()
    with wrap_table_errors(path):
        table = read_dump_table(path)
        columns, weights = (
            np.array(table[name].combine_chunks().flatten()) for name in ("columns", "weights")
        )
        if columns.dtype != np.uint16 or (columns >= len(table)).any():
            raise ValueError(f"expected uint16 values below {len(table)} in `columns`")
        shape = (len(table), len(columns) // max(len(table), 1))
        types = np.full(len(table), graph.schema.neighbor_types[channel], np.uint8)
        items = graph.ids.find_ids(pack_ids(table["id"].to_pylist()), types)
        item_table = ItemTable(items, columns.reshape(shape), weights.astype(np.float32).reshape(shape))
    return StoredItemTable(item_table, channel, manifest.item_table_changed_edge_count)
