"""Reads the graph of a dump. Unlike other tables, it has a recorded schema and literal ids."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import IndexArray, split_range
from nodekin_graph.errors import InputError, format_list
from nodekin_graph.events import Events
from nodekin_graph.features.exact_values import parse_exact, unify_chunks
from nodekin_graph.graph import Edges, Graph, select_max_by_key
from nodekin_graph.ids import MAX_ID_BYTES, IdTable, pack_id_column
from nodekin_graph.model.compatibility import validate_store_schema
from nodekin_graph.parsing import (
    CellError,
    get_arrow_type,
    parse_numbers,
    reject_nulls,
    reject_values,
)
from nodekin_graph.schema import NodeType, Schema
from nodekin_graph.tombstones import Tombstones
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.dump.layout import (
    EVENT_FEATURE_PREFIX,
    TOMBSTONES_FILE,
    get_dump_directory,
    get_id_column_name,
    read_dump_table,
    read_manifest,
    wrap_table_errors,
)
from nodekin_tables.ids import INSERT_BATCH_SIZE
from nodekin_tables.sources import Source


def read_dump(
    tables: Tables, known_schema: Schema | None, partial: bool, temporal: bool
) -> tuple[Graph, tuple[Source, ...]]:
    """Returns the graph of a dump, and a description of each table. See `load_graph` for the parameters."""
    schema = read_manifest(directory := get_dump_directory(tables)).schema
    _validate_tables(tables, schema)
    if partial:
        raise InputError(
            f"{directory} is a dump of a whole store, so it cannot be ingested; use `nodekin build`"
        )
    if known_schema:
        validate_store_schema(known_schema, schema)
    elif temporal and not schema.temporal:
        raise InputError(
            f"{directory} is a dump of a store whose model is not temporal; choose another --model"
        )
    graph = Graph(schema, IdTable.create_empty(schema.type_names), [0], [], [])
    sources = [_add_nodes(graph, index, spec) for index, spec in enumerate(tables.nodes)]
    event_batches = [Events.create_empty(len(schema.event_columns))]
    for index, spec in enumerate(tables.edges):
        with wrap_table_errors(path := Path(spec.file)):
            table = read_dump_table(path)
            event_batches += _add_edges(graph, index, table)
        sources.append(Source(spec, len(table), [], 0, {schema.relations[index].key: len(table)}))
    events = Events.concatenate(event_batches).remove_duplicates(schema, graph.ids.hashes)[0]
    graph = replace(
        graph,
        listed_counts=tuple(np.diff(graph.bounds).tolist()),
        events=events if schema.keeps_events else None,
        tombstones=_read_tombstones(directory / TOMBSTONES_FILE),
    )
    return graph, tuple(sources)


def _validate_tables(tables: Tables, schema: Schema) -> None:
    """Raises InputError unless `tables` has one table for each type and relation, and no other option."""
    expected_tables = Tables(
        tuple(NodeTable(spec.file, name, dump=True) for spec, name in zip(tables.nodes, schema.type_names)),
        tuple(
            EdgeTable(spec.file, relation.source, relation.target, relation.name)
            for spec, relation in zip(tables.edges, schema.relations)
        ),
    )
    names = [
        name for name in Tables.__struct_fields__ if getattr(tables, name) != getattr(expected_tables, name)
    ]
    names += ["nodes"] if len(tables.nodes) < len(schema.node_types) else []
    names += ["edges"] if len(tables.edges) < len(schema.relations) else []
    if names:
        raise InputError(
            f"a dump fixes its tables and their options, but {format_list(names)} differ from its "
            "graph.toml; pass only --config, or read its Parquet files as ordinary tables"
        )


def _add_nodes(graph: Graph, type_index: int, spec: NodeTable) -> Source:
    """Appends the ids, the bound and the columns of one type to `graph`."""
    node_type, first_node = graph.schema.node_types[type_index], graph.count
    with wrap_table_errors(path := Path(spec.file)):
        table = read_dump_table(path)
        nodes = _map_ids(graph.ids, type_index, table[get_id_column_name(node_type)], is_adding=True)
        if (is_repeated := nodes != np.arange(first_node, first_node + len(table))).any():
            raise CellError(int(is_repeated.argmax()), "the id is repeated; expected one row for each node")
        graph.bounds.append(graph.count)
        graph.columns.append(_parse_columns(table, node_type))
    return Source(spec, len(table), [])


def _parse_columns(table: pa.Table, node_type: NodeType) -> pa.Table:
    arrays = {}
    for column in node_type.columns:
        chunks = unify_chunks([parse_exact(chunk, column) for chunk in table[column.name].chunks])
        arrays[column.name] = pa.chunked_array(chunks, chunks[0].type if chunks else get_arrow_type(column))
    return pa.table(arrays)


def _map_ids(ids: IdTable, type_index: int, column: pa.ChunkedArray, is_adding: bool = False) -> IndexArray:
    """Returns the node index of each id. Unless `is_adding`, an id that `ids` lacks raises CellError."""
    texts = column.cast(pa.large_string()).combine_chunks()
    reject_nulls(texts, "the id is missing; expected one in every row")
    is_invalid = pc.or_(pc.match_substring(texts, "\0"), pc.greater(pc.binary_length(texts), MAX_ID_BYTES))
    reject_values(texts, is_invalid, f"is not an id; expected at most {MAX_ID_BYTES} bytes, and no NUL")
    look_up = ids.add_ids if is_adding else ids.find_ids
    nodes = np.empty(len(texts), np.int64)
    for start, stop in split_range(0, len(texts), INSERT_BATCH_SIZE):
        nodes[start:stop] = look_up(
            pack_id_column(texts[start:stop]), np.full(stop - start, type_index, np.uint8)
        )
    reject_values(
        texts, pa.array(nodes < 0), "is not in the node table of its type; add it there, or remove the row"
    )
    return nodes


def _add_edges(graph: Graph, relation_index: int, table: pa.Table) -> list[Events]:
    """Appends the edges of one relation to `graph`. Returns its events, as one batch or none."""
    schema = graph.schema
    relation = schema.relations[relation_index]
    sources = _map_ids(graph.ids, schema.get_type_index(relation.source), table["source"])
    targets = _map_ids(graph.ids, schema.get_type_index(relation.target), table["target"])
    weights = np.ones(len(table), np.float32)
    if relation.weight_column:
        values = parse_numbers(table["weight"].combine_chunks())
        reject_nulls(values, "the weight is missing; expected a number in every row")
        weights = np.array(values, np.float32)
    edges = select_max_by_key(Edges(sources, targets, weights), None, schema.is_symmetric(relation))
    if schema.has_min_weights:
        is_excluded = edges.weights < np.float32(relation.min_weight)
        graph.excluded_edges[relation_index], edges = edges.select(is_excluded), edges.select(~is_excluded)
    graph.edges.append(edges)
    if not schema.timed_relations[relation_index]:
        return []
    times = np.array(parse_numbers(table["time"].combine_chunks()), np.float64)
    features = np.zeros((len(table), len(schema.event_columns)), np.float32)
    for index, name in enumerate(schema.event_columns):
        features[:, index] = parse_numbers(table[EVENT_FEATURE_PREFIX + name].combine_chunks()).fill_null(0)
    events = Events(sources, targets, np.full(len(table), relation_index), times, features)
    return [events.select(~np.isnan(times))]


def _read_tombstones(path: Path) -> Tombstones:
    with wrap_table_errors(path):
        table = read_dump_table(path)
        data_types = {"hash": pa.uint64(), "position": pa.int64(), "time": pa.float64()}
        columns = (np.array(table[name].cast(data_type)) for name, data_type in data_types.items())
        return Tombstones.merge([Tombstones(*columns)])
