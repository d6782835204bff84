"""Computes the statistics that show whether tables were read as intended. Field names are JSON keys."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec import Struct

from nodekin_graph.arrays import IndexArray
from nodekin_graph.graph import Graph
from nodekin_graph.schema import Column
from nodekin_tables.loader import LoadedGraph
from nodekin_tables.sources import Source


class FileSummary(Struct):
    """The row counts of one table, and notes on how it was read."""

    path: str
    rows: int
    notes: list[str]
    skipped_rows: int  # rows without a source, a target or a relation


class ColumnSummary(Struct):
    """A column's definition, its number of missing values, and an example value."""

    name: str
    kind: str
    width: int
    feature: bool
    missing: int
    example: str


class Degrees(Struct, rename={"minimum": "least", "maximum": "most"}):  # the keys of `inspect --json`
    """The minimum, median, mean and maximum degree of a type's nodes, and the number with degree 0."""

    minimum: int
    median: float
    mean: float
    maximum: int
    isolated: int


class TypeSummary(Struct):
    """The node count, columns and degrees of one node type."""

    name: str
    count: int
    id_column: str | None
    without_row: int  # the nodes that occur only in edges; 0 if the type has no node table
    without_row_examples: list[str]
    columns: list[ColumnSummary]
    degrees: Degrees | None


class RelationSummary(Struct):
    """The edge and row counts of one relation."""

    name: str
    count: int
    rows: int
    columns: list[str]  # the source and target columns
    self_edges: int
    excluded_count: int  # edges below min_weight, which `count` omits
    event_count: int  # distinct events; 0 without a time column


class Summary(Struct):
    """The statistics of a graph and its tables."""

    files: list[FileSummary]
    types: list[TypeSummary]
    relations: list[RelationSummary]


def summarize_graph(graph: Graph, with_degrees: bool = True) -> Summary:
    """Returns the statistics of `graph`. Only a LoadedGraph has files; the graph of a store has none."""
    sources = graph.sources if isinstance(graph, LoadedGraph) else ()
    degrees = _compute_degrees(graph) if with_degrees else None
    return Summary(
        [
            FileSummary(source.spec.file, source.row_count, source.notes, source.skipped_row_count)
            for source in sources
        ],
        [_summarize_type(graph, index, degrees) for index in range(len(graph.schema.node_types))],
        [_summarize_relation(graph, index, sources) for index in range(len(graph.edges))],
    )


def _compute_degrees(graph: Graph) -> IndexArray:
    """Returns each node's number of edges in both directions. A self-edge counts once."""
    degrees = np.zeros(graph.count, np.int64)
    for edges in graph.edges:
        degrees += np.bincount(edges.sources, minlength=graph.count)
        degrees += np.bincount(edges.targets[edges.sources != edges.targets], minlength=graph.count)
    return degrees


def _summarize_type(graph: Graph, type_index: int, degrees: IndexArray | None) -> TypeSummary:
    node_type = graph.schema.node_types[type_index]
    start, stop = graph.bounds[type_index : type_index + 2]
    listed_count = graph.listed_counts[type_index] if graph.listed_counts else 0
    unlisted_nodes = np.arange(start + listed_count, stop) if listed_count else np.empty(0, np.int64)
    return TypeSummary(
        node_type.name,
        stop - start,
        node_type.id_column,
        len(unlisted_nodes),
        graph.ids.get_ids(unlisted_nodes[:3]),
        [_summarize_column(column, graph.columns[type_index][column.name]) for column in node_type.columns],
        _summarize_degrees(degrees[start:stop]) if degrees is not None and stop > start else None,
    )


def _summarize_column(column: Column, values: pa.ChunkedArray) -> ColumnSummary:
    example = next((str(value.as_py()) for value in values[:1000] if value.is_valid), "")
    return ColumnSummary(
        column.name, column.kind, column.width, column.feature, values.null_count, example[:200]
    )


def _summarize_degrees(degrees: IndexArray) -> Degrees:
    return Degrees(
        int(degrees.min()),
        float(np.median(degrees)),
        float(degrees.mean()),
        int(degrees.max()),
        int((degrees == 0).sum()),
    )


def _summarize_relation(graph: Graph, relation_index: int, sources: Sequence[Source]) -> RelationSummary:
    relation, edges = graph.schema.relations[relation_index], graph.edges[relation_index]
    excluded_edges = graph.excluded_edges.get(relation_index)
    return RelationSummary(
        str(relation),
        len(edges.sources),
        sum(source.relation_row_counts.get(relation.key, 0) for source in sources),
        list(relation.headers),
        int(np.count_nonzero(edges.sources == edges.targets)),
        len(excluded_edges.sources) if excluded_edges else 0,
        0 if graph.events is None else int(np.count_nonzero(graph.events.relations == relation_index)),
    )
