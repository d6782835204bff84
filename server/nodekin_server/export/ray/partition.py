"""Builds one partition of a graph from its shards, and computes the rows of its nodes.

A local node belongs to the partition. A remote node is a neighbor that belongs to another partition.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency, build_stored_adjacency
from nodekin_graph.arrays import Array, FloatArray, HashArray, IndexArray, split_range
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.graph import Edges, Graph, convert_edges_to_links
from nodekin_graph.ids import IdTable
from nodekin_graph.inference.full_graph import LevelTask
from nodekin_graph.schema import Schema
from nodekin_server.export.ray.shuffle import EdgeShard, Shard, assign_partitions, group_by_partition
from nodekin_tables.aggregation import aggregate_rows, concatenate_times
from nodekin_tables.nodes import NodeFile, add_nodes, read_columns

RowRequest = tuple[Array, Array]  # the packed ids and the type indexes of the nodes whose rows are needed


def merge_shards(
    schema: Schema, shards: Sequence[Shard], partition_index: int, partition_count: int
) -> Graph:
    """Returns the partition's graph. Local nodes are within its `bounds`, and remote nodes follow them."""
    ids = IdTable.create_empty(schema.type_names)
    edge_shards = [shard for shard in shards if isinstance(shard, EdgeShard)]
    local_masks = [
        assign_partitions(ids.compute_hashes(shard.packed_ids, shard.types), partition_count)
        == partition_index
        for shard in edge_shards
    ]
    bounds = [0]
    listed_counts, columns = [], []
    for type_index, node_type in enumerate(schema.node_types):
        node_files = [
            shard for shard in shards if isinstance(shard, NodeFile) and shard.spec.type == node_type.name
        ]
        listed_counts.append(add_nodes(ids, type_index, node_files))
        feature_columns = [column for column in node_type.columns if column.feature]
        columns.append(read_columns(feature_columns, node_files, listed_counts[-1]))
        for shard, is_local in zip(edge_shards, local_masks):
            is_selected = is_local & (shard.types == type_index)
            id_lengths = np.diff(np.flatnonzero(shard.packed_ids == 0), prepend=-1)  # including the NUL
            ids.add_ids(shard.packed_ids[is_selected.repeat(id_lengths)], shard.types[is_selected])
        bounds.append(ids.count)
    return Graph(schema, ids, bounds, columns, _merge_edges(schema, edge_shards, ids), tuple(listed_counts))


def _merge_edges(schema: Schema, shards: list[EdgeShard], ids: IdTable) -> list[Edges]:
    """Returns each relation's aggregated edges that reach `min_weight`. It adds the remote nodes to `ids`."""
    rows_by_relation: list[list[Edges]] = [[] for _ in schema.relations]
    for shard in shards:
        nodes = ids.add_ids(shard.packed_ids, shard.types)
        for relation_index, (sources, targets, weights) in shard.rows.items():
            rows_by_relation[relation_index].append(Edges(nodes[sources], nodes[targets], weights))
    edges_by_relation = []
    for relation_index, (relation, rows) in enumerate(zip(schema.relations, rows_by_relation)):
        times = concatenate_times(
            relation, [shard.times[relation_index] for shard in shards if relation_index in shard.times]
        )
        edges, is_below_min_weight = aggregate_rows(schema, relation, ids, Edges.concatenate(rows), times)
        edges_by_relation.append(edges if is_below_min_weight is None else edges.select(~is_below_min_weight))
    return edges_by_relation


class Partition(NamedTuple):
    """The local nodes of a partition, and their neighbor lists.

    The neighbors are indexes into a row table. It holds the local nodes' rows, then the rows from each other
    partition in order, and then one placeholder row for the neighbors that are never aggregated.
    """

    ids: IdTable
    bounds: list[int]
    adjacency: Adjacency
    hashes: HashArray  # the id hash of each row of the row table

    @classmethod
    def from_graph(
        cls, graph: Graph, embedder: Embedder, partition_count: int
    ) -> tuple[Partition, FloatArray, list[RowRequest]]:
        """Returns the partition, its rows of level 0, and its request to each partition."""
        ids = graph.ids
        local_count = graph.bounds[-1]
        hashes = ids.hashes[: ids.count]
        links = convert_edges_to_links(graph.schema, graph.edges)
        adjacency = build_stored_adjacency(links.select(links.destinations < local_count), hashes)
        del links
        view = GraphView(adjacency, hashes)
        encode_span = partial(embedder.layout.encode_span, graph)
        rows = _compute_level_rows(LevelTask(embedder, ids, view, 0, encode_span), 0, local_count)
        local_nodes = np.arange(local_count)
        remote_groups = _group_remote_nodes(embedder, view, hashes, local_count, partition_count)
        table_nodes = np.concatenate([local_nodes, *remote_groups])
        row_by_node = np.full(ids.count, len(table_nodes), np.int32)
        row_by_node[table_nodes] = np.arange(len(table_nodes))
        local_ids = IdTable.create_empty(graph.schema.type_names)
        local_ids.add_ids(ids.get_packed_ids(local_nodes), ids.types[:local_count])
        adjacency = adjacency.select(local_nodes)._replace(neighbors=row_by_node[adjacency.neighbors])
        partition = cls(local_ids, graph.bounds, adjacency, np.append(hashes[table_nodes], np.uint64(0)))
        return partition, rows, [(ids.get_packed_ids(nodes), ids.types[nodes]) for nodes in remote_groups]

    def compute_rows(self, embedder: Embedder, level: int, previous_rows: Sequence[FloatArray]) -> FloatArray:
        """Returns the local nodes' rows of `level`. `previous_rows` form the previous row table."""
        placeholder_row = np.zeros((1, previous_rows[0].shape[1]), np.float32)
        table = np.concatenate([*previous_rows, placeholder_row])
        view = GraphView(self.adjacency, self.hashes)
        embedder.backend.mirror_tables([table])
        try:
            task = LevelTask(embedder.bulk_embedder, self.ids, view, level, table)
            return _compute_level_rows(task, level, self.ids.count)
        finally:
            embedder.backend.release_table(table)


def _group_remote_nodes(
    embedder: Embedder, view: GraphView, hashes: HashArray, local_count: int, partition_count: int
) -> list[IndexArray]:
    """Returns, for each partition, its nodes that a local node aggregates.

    A node with more than `max_neighbors` neighbors aggregates only some of them.
    """
    is_aggregated = np.zeros(len(hashes), np.bool_)
    for _, block in embedder.iterate_blocks(0, view, np.arange(local_count)):
        is_aggregated[block.neighbors] = True
    remote_nodes = local_count + np.flatnonzero(is_aggregated[local_count:])
    partitions = assign_partitions(hashes[remote_nodes], partition_count)
    return [remote_nodes[indexes] for indexes in group_by_partition(partitions, partition_count)]


def _compute_level_rows(task: LevelTask, level: int, node_count: int) -> FloatArray:
    rows = np.empty((node_count, task.embedder.widths[level]), np.float32)
    for node_range in split_range(0, node_count, task.embedder.backend.chunk_nodes):
        task.fill_rows(rows, True, node_range)
    return rows
