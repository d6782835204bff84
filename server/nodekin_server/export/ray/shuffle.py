"""Splits the rows of a table or a slice into one shard for each partition, by the hashes of their ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nodekin_graph.arrays import Array, HashArray, IndexArray
from nodekin_graph.graph import Edges
from nodekin_graph.ids import IdTable
from nodekin_graph.parsing import parse_column
from nodekin_graph.schema import Schema
from nodekin_tables.config import NodeTable, Tables, TableSpec
from nodekin_tables.edges import MISSING_END_HINT, EdgeFile
from nodekin_tables.float_ids import KnownIds, normalize_ids
from nodekin_tables.id_validation import validate_id_column
from nodekin_tables.ids import add_ids
from nodekin_tables.nodes import NodeFile, add_nodes, read_columns
from nodekin_tables.table_file import TableFile


class EdgeShard(NamedTuple):
    """The edge rows of a slice that have an end in one partition."""

    packed_ids: Array  # the distinct ends of the rows
    types: Array  # the type index of each of those
    rows: dict[int, Edges]  # by relation index; their ends are indexes into `types`
    times: dict[int, Array | None]  # by relation index; only for `--aggregate last`
    path: str  # the table that the rows came from
    skipped_row_count: int  # for the whole slice in its first shard, and 0 in the others


Shard = NodeFile | EdgeShard


def assign_partitions(hashes: HashArray, partition_count: int) -> IndexArray:
    """Returns the partition of each id hash. It uses the high bits, because IdTable uses the low bits."""
    return ((hashes >> np.uint64(32)) % np.uint64(partition_count)).astype(np.int64)


def group_by_partition(partitions: Array, partition_count: int) -> list[IndexArray]:
    """Returns the ascending indexes of each value in `partitions` that is below `partition_count`."""
    order = np.argsort(partitions.astype(np.uint16), kind="stable")  # numpy radix-sorts 16-bit integers
    return np.split(order, np.cumsum(np.bincount(partitions, minlength=partition_count)))[:partition_count]


def split_into_shards(
    spec: TableSpec,
    file: TableFile,
    tables: Tables,
    schema: Schema,
    partition_count: int,
    integer_types: frozenset[str],
    known_ids: KnownIds,
) -> Iterator[Shard]:
    """Yields one shard for each partition, in order. `integer_types` passed `has_integer_ids`."""

    def normalize_id_column(file: TableFile, name: str, type_name: str) -> TableFile:
        return normalize_ids(file, name, type_name, type_name in integer_types, known_ids)

    if isinstance(spec, NodeTable):
        type_index = schema.get_type_index(spec.type)
        node_file = NodeFile.from_file(spec, file, tables, schema.node_types[type_index])
        node_file.file = normalize_id_column(node_file.file, node_file.id_column, spec.type)
        return _split_nodes(node_file, schema, type_index, partition_count)
    edge_file = EdgeFile.from_file(spec, file, tables, list(schema.relations), schema)
    for name, type_name in zip(edge_file.end_columns, edge_file.end_types):
        edge_file.file = normalize_id_column(edge_file.file, name, type_name)
    return _split_edges(edge_file, schema, partition_count)


def _split_nodes(
    node_file: NodeFile, schema: Schema, type_index: int, partition_count: int
) -> Iterator[NodeFile]:
    ids = IdTable.create_empty(schema.type_names)
    file, id_column = node_file.file, node_file.id_column
    row_count = add_nodes(ids, type_index, [node_file])
    validate_id_column(ids, type_index, file, id_column)
    feature_columns = [
        column
        for column in schema.node_types[type_index].columns
        if column.feature and file.find_column(column.name)
    ]
    parsed_table = read_columns(feature_columns, [node_file], row_count, parse_column)
    # Other columns are sent as nulls. Their names determine whether tables are concatenated or joined.
    columns = {name: pa.nulls(row_count) for name in file.column_names} | {id_column: file.table[id_column]}
    columns |= {file.require_column(name): parsed_table[name] for name in parsed_table.column_names}
    table = pa.table(columns).combine_chunks()
    first_row = file.row_indexes[0] if row_count and file.row_indexes is not None else 0
    for rows in group_by_partition(
        assign_partitions(ids.hashes[:row_count], partition_count), partition_count
    ):
        shard_file = replace(file, table=table.take(rows), row_indexes=first_row + rows)
        yield replace(node_file, file=shard_file, node_offsets=rows[:0])


def _split_edges(edge_file: EdgeFile, schema: Schema, partition_count: int) -> Iterator[EdgeShard]:
    ids = IdTable.create_empty(schema.type_names)
    sources, targets = _add_end_ids(ids, edge_file, schema)
    needs_times = any(
        relation.aggregate == "last"
        for relation in schema.relations
        if relation.key in edge_file.rows_by_relation
    )
    rows_by_relation = edge_file.read_rows(sources, targets, schema, needs_times)
    partitions = assign_partitions(ids.hashes[: ids.count], partition_count).astype(np.uint16)
    row_groups = {
        relation_index: _group_edge_rows(
            partitions[edges.sources], partitions[edges.targets], partition_count
        )
        for relation_index, (edges, _, _) in rows_by_relation.items()
    }
    shard_indexes = np.empty(ids.count, np.int32)  # the index of each node within the current shard
    for partition in range(partition_count):
        shard_rows, shard_times = {}, {}
        is_endpoint = np.zeros(ids.count, np.bool_)
        for relation_index, (edges, times, _) in rows_by_relation.items():
            rows = next(row_groups[relation_index])
            if needs_times:  # `--aggregate last` depends on the order of the rows
                rows.sort()
            shard_rows[relation_index] = shard_edges = edges.select(rows)
            shard_times[relation_index] = None if times is None else times[rows]
            is_endpoint[shard_edges.sources] = is_endpoint[shard_edges.targets] = True
        nodes = np.flatnonzero(is_endpoint)
        shard_indexes[nodes] = np.arange(len(nodes))
        yield EdgeShard(
            ids.get_packed_ids(nodes),
            ids.types[nodes],
            {
                relation_index: Edges(
                    shard_indexes[edges.sources],  # type: ignore[arg-type]
                    shard_indexes[edges.targets],  # type: ignore[arg-type]
                    edges.weights,
                )
                for relation_index, edges in shard_rows.items()
            },
            shard_times,
            edge_file.spec.file,
            edge_file.skipped_row_count if partition == 0 else 0,
        )


def _add_end_ids(ids: IdTable, edge_file: EdgeFile, schema: Schema) -> list[IndexArray]:
    """Adds the ends of `edge_file` to `ids`, and returns the node indexes of its sources and its targets."""
    endpoint_columns = list(zip(map(schema.get_type_index, edge_file.end_types), edge_file.end_columns))
    nodes = [
        add_ids(ids, type_index, edge_file.file, column_name, MISSING_END_HINT)
        for type_index, column_name in endpoint_columns
    ]
    for type_index, column_name in endpoint_columns:
        validate_id_column(ids, type_index, edge_file.file, column_name)
    return nodes


def _group_edge_rows(
    source_partitions: Array, target_partitions: Array, partition_count: int
) -> Iterator[IndexArray]:
    """Yields the rows that have an end in each partition. It modifies `target_partitions`."""
    # An edge inside one partition is listed once, by its source.
    target_partitions[source_partitions == target_partitions] = partition_count
    rows_by_source = group_by_partition(source_partitions, partition_count)
    rows_by_target = group_by_partition(target_partitions, partition_count)
    return map(np.concatenate, zip(rows_by_source, rows_by_target))
