"""Encodes a graph as the Parquet tables, the config file and the manifest of a dump."""

import re
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph, find_edge_indexes
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.dump.layout import (
    CONFIG_FILE,
    EVENT_FEATURE_PREFIX,
    MANIFEST_FILE,
    TOMBSTONES_FILE,
    DumpManifest,
    get_id_column_name,
)


def iterate_graph_files(graph: Graph, manifest: DumpManifest) -> Iterator[tuple[str, memoryview]]:
    """Yields the name and the contents of each file that describes `graph`."""
    schema = graph.schema
    ids = pa.array(graph.ids.get_ids(np.arange(graph.count)), pa.large_string())
    node_specs = tuple(
        NodeTable(_format_file_name("nodes", index, name), name, dump=True)
        for index, name in enumerate(schema.type_names)
    )
    edge_specs = tuple(
        EdgeTable(
            _format_file_name("edges", index, relation), relation.source, relation.target, relation.name
        )
        for index, relation in enumerate(schema.relations)
    )
    for index, node_spec in enumerate(node_specs):
        yield node_spec.file, encode_parquet(_build_node_table(graph, index, ids))
    for index, edge_spec in enumerate(edge_specs):
        yield edge_spec.file, encode_parquet(_build_edge_table(graph, index, ids))
    yield (
        TOMBSTONES_FILE,
        encode_parquet(pa.table(list(graph.tombstones), names=["hash", "position", "time"])),
    )
    yield MANIFEST_FILE, memoryview(msgspec.json.format(msgspec.json.encode(manifest)))
    yield CONFIG_FILE, memoryview(msgspec.toml.encode(Tables(node_specs, edge_specs)))


def encode_parquet(table: pa.Table) -> memoryview:
    """Returns the contents of a Parquet file of `table`."""
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, write_page_checksum=True)
    return memoryview(stream.getvalue())


def _format_file_name(prefix: str, index: int, name: object) -> str:
    """Returns a portable file name. `index` makes it unique."""
    return f"{prefix}-{index}-{re.sub(r'[^A-Za-z0-9_]+', '-', str(name))[:80]}.parquet"


def _build_node_table(graph: Graph, type_index: int, ids: pa.Array) -> pa.Table:
    node_type = graph.schema.node_types[type_index]
    start, stop = graph.bounds[type_index : type_index + 2]
    arrays = {get_id_column_name(node_type): ids[start:stop]}
    for column in node_type.columns:
        values = graph.columns[type_index][column.name]
        chunks = [*values.chunks, pa.nulls(stop - start - len(values), values.type)]
        values = pa.chunked_array(chunks, values.type)
        # Parquet readers fail on a null in a fixed-size list.
        arrays[column.name] = values.cast(pa.large_list(pa.float32())) if column.kind == "vector" else values
    return pa.table(arrays)


def _build_edge_table(graph: Graph, relation_index: int, ids: pa.Array) -> pa.Table:
    """Returns a row with a null time for each edge without events, and then a row for each event."""
    schema = graph.schema
    relation = schema.relations[relation_index]
    edges = Edges.concatenate([graph.edges[relation_index], graph.to_excluded_graph().edges[relation_index]])
    events = graph.events or Events.create_empty(0)
    events = events.select(events.relations == relation_index)
    event_edges = find_edge_indexes(edges, events.sources, events.targets, schema.is_symmetric(relation))
    undated_edges = edges.select(np.bincount(event_edges, minlength=len(edges.sources)) == 0)
    rows = Edges.concatenate(
        [undated_edges, Edges(events.sources, events.targets, edges.weights[event_edges])]
    )
    arrays = {"source": ids.take(rows.sources), "target": ids.take(rows.targets)}
    if relation.weight_column:
        arrays["weight"] = pa.array(rows.weights)
    if schema.timed_relations[relation_index]:
        names = ["time", *(EVENT_FEATURE_PREFIX + name for name in schema.event_columns)]
        for name, values in zip(names, map(pa.array, [events.times, *events.features.T])):
            arrays[name] = pa.concat_arrays([pa.nulls(len(undated_edges.sources), values.type), values])
    return pa.table(arrays)
