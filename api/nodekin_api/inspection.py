"""Describes how tables are read, and writes a config file that reads them the same way."""

from __future__ import annotations  # so that inspect.signature needs none of the deferred imports

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from nodekin_api.arguments import AnyPath, to_path, validate_keywords
from nodekin_api.errors import add_keyword_notes
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import StateError, format_list, quote_value
from nodekin_tables.config import EdgeTable, NodeTable, Tables

if TYPE_CHECKING:
    from nodekin_graph.graph import Graph
    from nodekin_graph.schema import Relation
    from nodekin_tables.loader import LoadedGraph
    from nodekin_tables.summary import ColumnSummary, RelationSummary, Summary, TypeSummary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InspectionResult:
    """Statistics of the `summary.files`, `summary.types` and `summary.relations`. Print it to read them."""

    summary: Summary
    description: str

    def __str__(self) -> str:
        return self.description


@add_keyword_notes()
def inspect_tables(
    tables: Tables | None = None, *, write_config: AnyPath | None = None, **table_options: Any
) -> InspectionResult:
    """Reads tables as `train` would, and returns their counts, degrees and column kinds.

        print(inspect_tables(nodes={"movie": movies}, edges={("user", "movie"): ratings}))

    Args:
        tables, **table_options: The graph, such as `nodes=` and `edges=`. See `help(train)`.
        write_config: A new file for a config that reads the tables the same way. They must be files.
    """
    validate_keywords("inspect_tables", table_options, TABLE_KEYWORDS)
    from nodekin_tables.summary import summarize_graph

    table_set = resolve_tables(tables, **table_options)
    table_set.require_tables("inspect")
    if config_path := None if write_config is None else to_path(write_config):
        table_set.require_files("--write-config")
        if config_path.exists():
            raise StateError(
                f"--write-config {config_path} already exists; choose another path, or remove it"
            )
    graph = table_set.load_graph(with_labels=True, temporal=bool(table_set.tables.event_features))
    if config_path:
        _write_config(config_path, graph, table_set)
    summary = summarize_graph(graph)
    return InspectionResult(summary, "\n".join(_format_graph(graph, summary, is_detailed=True)))


def log_graph_summary(graph: Graph) -> None:
    """Logs the counts and column kinds of `graph`, which reveal a table that was parsed incorrectly."""
    from nodekin_tables.summary import summarize_graph

    if logger.isEnabledFor(logging.INFO):
        summary = summarize_graph(graph, with_degrees=False)
        logger.info("\n".join(_format_graph(graph, summary, is_detailed=False)))


def _format_graph(graph: Graph, summary: Summary, is_detailed: bool) -> Iterator[str]:
    for file_summary in summary.files:
        if is_detailed or file_summary.notes:
            yield f"{file_summary.path}: {file_summary.rows:,} rows"
            yield from (f"  {note}" for note in file_summary.notes)
    for type_summary in summary.types:
        yield from _format_node_type(type_summary, is_detailed)
    if graph.events is not None and len(times := graph.events.times):
        yield f"{len(times):,} distinct events, at times from {times[0]:.17g} to {times[-1]:.17g}"
    if graph.groups is not None:
        yield f"{graph.groups.max(initial=-1) + 1:,} small graphs"
    for relation, relation_summary in zip(graph.schema.relations, summary.relations):
        yield _format_relation(relation, relation_summary, graph.schema.directed)
        yield from _format_relation_notes(graph, relation, relation_summary)


def _format_node_type(type_summary: TypeSummary, is_detailed: bool) -> Iterator[str]:
    heading = f"{type_summary.name}: {type_summary.count:,} nodes"
    if type_summary.id_column:
        heading += f", ids from {quote_value(type_summary.id_column)}"
    if type_summary.without_row:
        example_ids = format_list(type_summary.without_row_examples)
        heading += f"; {type_summary.without_row:,} are only in edges, such as {example_ids}"
    yield heading
    for column in type_summary.columns:
        yield f"  {_format_column(column, is_detailed)}"
    if degrees := type_summary.degrees:
        yield (
            f"  degree: min {degrees.minimum}, median {degrees.median:g}, mean {degrees.mean:.1f}, "
            f"max {degrees.maximum:,}; {degrees.isolated:,} have no edges"
        )


def _format_column(column: ColumnSummary, is_detailed: bool) -> str:
    text = f"{quote_value(column.name)}: {column.kind}"
    if column.width:
        text += f" of {column.width}"
    if not column.feature:
        text += ", not a feature"
    if is_detailed:
        text += f"; {column.missing:,} missing; such as {quote_value(column.example, 40)}"
    return text


def _format_relation(relation: Relation, relation_summary: RelationSummary, is_directed: bool) -> str:
    clauses = [f"{relation}: {relation_summary.count:,} {'directed' if is_directed else 'undirected'} edges"]
    if relation_summary.event_count:
        clauses.append(f"{relation_summary.event_count:,} events")
    if relation_summary.columns:
        clauses.append(f"from the columns {format_list(relation_summary.columns)}")
    if relation.weight_column:
        clauses.append(f"weighted by {quote_value(relation.weight_column)}")
    if relation.min_weight:
        clauses.append(f"minimum weight {relation.min_weight:g}")
    if relation_summary.self_edges:
        clauses.append(f"{relation_summary.self_edges:,} self-edges")
    return ", ".join(clauses)


def _format_relation_notes(
    graph: Graph, relation: Relation, relation_summary: RelationSummary
) -> Iterator[str]:
    if relation_summary.excluded_count:
        yield f"  {relation_summary.excluded_count:,} more are below that weight, and only exclude hits"
    edge_count = graph.schema.count_edges(
        relation_summary.count + relation_summary.excluded_count, event_count=relation_summary.rows
    )
    if (duplicate_count := relation_summary.rows - edge_count) > 0:
        aggregation_note = (
            f"; weights are aggregated by {relation.aggregate or 'sum'}" if relation.weight_column else ""
        )
        yield f"  {duplicate_count:,} rows repeat an edge{aggregation_note}"
    if graph.schema.directed and relation.source != relation.target:
        yield (
            f"  a {relation.source} does not aggregate over these edges, so an unseen {relation.source} "
            "cannot have them as neighbors"
        )


def _write_config(path: Path, graph: LoadedGraph, table_set: TableSet) -> None:
    """Writes the options with the inferred columns of each table, and with paths relative to `path`."""
    import tomli_w

    from nodekin_graph.files import atomic

    table_specs = [
        msgspec.structs.replace(source.spec, file=os.path.relpath(source.spec.file, path.parent))
        for source in graph.sources
    ]
    tables = msgspec.structs.replace(
        table_set.tables,
        graphs=table_set.tables.graphs and os.path.relpath(table_set.tables.graphs, path.parent),
        nodes=tuple(spec for spec in table_specs if isinstance(spec, NodeTable)),
        edges=tuple(spec for spec in table_specs if isinstance(spec, EdgeTable)),
    )
    settings = msgspec.to_builtins(tables)
    if table_set.train_settings:
        settings["train"] = table_set.train_settings
    with atomic.write_atomically(path) as temporary_path:
        temporary_path.write_text(tomli_w.dumps(settings), "utf-8")
