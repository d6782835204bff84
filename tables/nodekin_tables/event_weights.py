"""Reads the weight that each pair had at the time of each of its events.

A graph has only each pair's final weight, which would reveal the pair's later rows to a replay.
"""

import msgspec
import numpy as np

from nodekin_graph.arrays import Array, FloatArray, IndexArray, jit
from nodekin_graph.events import Events
from nodekin_graph.graph import Edges, Graph, find_edge_indexes
from nodekin_tables.aggregation import aggregate_rows
from nodekin_tables.config import Tables
from nodekin_tables.edges import RelationRows
from nodekin_tables.float_ids import KnownIds
from nodekin_tables.ids import add_ids
from nodekin_tables.loader import normalize_id_columns
from nodekin_tables.reading import read_table
from nodekin_tables.schema_inference import infer_schema
from nodekin_tables.table_set import read_tables


def load_event_weights(tables: Tables, graph: Graph, known_ids: KnownIds | None = None) -> FloatArray:
    """Returns, for each of `graph.events`, the aggregate of its pair's timed rows up to and including it.

    `graph` must have been loaded from `tables` with `known_ids`. Events of unweighted relations get 1.
    """
    assert graph.events is not None
    schema, events = graph.schema, graph.events
    event_keys = events.compute_keys(schema, graph.ids.hashes)
    key_order = np.argsort(event_keys)
    weights = np.ones(len(event_keys), np.float32)
    for relation_index, rows_by_table in _read_timed_rows(tables, graph, known_ids).items():
        relation = msgspec.structs.replace(schema.relations[relation_index], min_weight=0)
        if not relation.weight_column or not relation.time_column:
            continue
        rows = Edges.concatenate([table_rows.edges for table_rows in rows_by_table])
        times = np.hstack([table_rows.times for table_rows in rows_by_table if table_rows.times is not None])
        row_events = Events(
            rows.sources, rows.targets, np.full(len(times), relation_index), times, events.features
        )
        row_keys = row_events.compute_keys(schema, graph.ids.hashes)
        event_indexes = key_order[np.searchsorted(event_keys, row_keys, sorter=key_order)]
        # Event e becomes the pair (2e, 2e + 1), so that its rows are aggregated like those of one edge.
        is_symmetric = schema.is_symmetric(relation)
        is_reversed = is_symmetric & (rows.sources > rows.targets)
        event_rows = Edges(2 * event_indexes + is_reversed, 2 * event_indexes + ~is_reversed, rows.weights)
        merged_rows, _ = aggregate_rows(schema, relation, graph.ids, event_rows, None)
        merged_event_indexes = merged_rows.sources // 2  # ascending, and so in time order
        weights[merged_event_indexes] = merged_rows.weights
        if relation.aggregate != "last":
            pairs = find_edge_indexes(
                rows, events.sources[merged_event_indexes], events.targets[merged_event_indexes], is_symmetric
            )
            weights[merged_event_indexes] = _accumulate_by_pair(
                pairs, merged_rows.weights, relation.aggregate == "max"
            )
    return weights


def _read_timed_rows(
    tables: Tables, graph: Graph, known_ids: KnownIds | None
) -> dict[int, list[RelationRows]]:
    """Returns the rows of the tables that have times, by relation index, with the node indexes of `graph`."""
    schema = graph.schema
    tables = msgspec.structs.replace(tables, directed=schema.directed)
    table_set = read_tables(tables, schema, read_table)
    infer_schema(tables, table_set, schema, False, has_events=False)  # assigns the rows to their relations
    normalize_id_columns(table_set, known_ids)
    rows_by_relation: dict[int, list[RelationRows]] = {}
    for edge_file in table_set.edge_files:
        sources, targets = (
            add_ids(graph.ids, schema.get_type_index(type_name), edge_file.file, column_name)
            for type_name, column_name in zip(edge_file.end_types, edge_file.end_columns)
        )
        for index, rows in edge_file.read_rows(sources, targets, schema).items():
            if rows.times is not None and len(rows.times):
                rows_by_relation.setdefault(index, []).append(rows)
    return rows_by_relation


@jit
def _accumulate_by_pair(pairs: IndexArray, weights: FloatArray, uses_maximum: bool) -> Array:
    """Returns the running sum or maximum of each pair's `weights`, which are not negative."""
    totals, running_totals = np.zeros(pairs.max() + 1), np.empty(len(pairs))
    for index, pair in enumerate(pairs):
        totals[pair] = max(totals[pair], weights[index]) if uses_maximum else totals[pair] + weights[index]
        running_totals[index] = totals[pair]
    return running_totals
