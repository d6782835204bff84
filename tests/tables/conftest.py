"""Loads tables that a test gives as text, bytes or paths."""

import numpy as np
import pytest

from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph


@pytest.fixture
def load_tables(tmp_path):
    """A function that loads a graph. `nodes` and `edges` are each one table or a list of tables."""

    def write_files(tables, stem, suffix):
        if not isinstance(tables, list):
            tables = [] if tables is None else [tables]
        for index, table in enumerate(tables):
            if isinstance(table, str | bytes):
                path = tmp_path / f"{stem}{index or ''}{suffix}"
                path.write_bytes(table.encode() if isinstance(table, str) else table)
                yield str(path)
            else:
                yield str(table)

    def write_and_load_tables(
        nodes=None, edges=None, known_schema=None, suffix=".csv", partial=False, types=(), **options
    ):
        node_tables = tuple(NodeTable(path) for path in write_files(nodes, "nodes", suffix))
        edge_tables = tuple(EdgeTable(path, *types) for path in write_files(edges, "edges", suffix))
        return load_graph(Tables(node_tables, edge_tables, **options), known_schema, partial)

    return write_and_load_tables


def get_contents(graph):
    """Returns the ids, the first type's columns, and each relation's weights by (source id, target id)."""
    ids = graph.ids.get_ids(np.arange(graph.count))
    weights = [
        {(ids[source], ids[target]): weight for source, target, weight in zip(*edges)}
        for edges in graph.edges
    ]
    return ids, graph.columns[0].to_pydict(), weights
