"""Embeds the nodes of a whole graph, one level at a time, in chunks."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray, IndexArray, split_range
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import Graph
from nodekin_graph.ids import IdTable
from nodekin_graph.prefetch import CACHE_LINE_BYTES
from nodekin_graph.threads import get_thread_count

CHUNK_NODES = 8192

# Receives a level (the last is the embeddings), its table's shape and its chunks in order. Returns the table.
TableSink = Callable[[int, tuple[int, int], Iterable[FloatArray]], FloatArray]


def embed_graph(
    embedder: Embedder,
    graph: Graph,
    adjacency: Adjacency,
    sink: TableSink | None = None,
    threads: int = 0,
    encode: Callable[[int, int], FloatArray] | None = None,
    levels: int | None = None,
    last_only: bool = False,
    family_state: Any = None,
) -> list[FloatArray]:
    """Returns each layer's input table and then the embeddings, or only the first `levels` of these.

    The tables are in memory unless `sink` stores them. With `last_only`, only the last one is returned, and
    the others may never leave the GPU. `encode(start, stop)` may supply encoded features from a cache. The
    family state is computed from `graph` unless the caller passes it.
    """
    embedder = embedder.bulk_embedder
    backend, neighborhood = embedder.backend, embedder.neighborhood
    neighborhood_state = neighborhood.build_state(graph) if family_state is None else family_state
    view = GraphView(adjacency, graph.ids.hashes, family_state=neighborhood_state)
    encode = encode or partial(embedder.layout.encode_span, graph)
    threads = threads or get_thread_count()
    widths, spans = embedder.widths[:levels], split_range(0, graph.count, backend.chunk_nodes)
    tables: list[FloatArray] = []
    with ThreadPoolExecutor(threads) as pool:
        for level, width in enumerate(widths):
            shape = (graph.count, width)
            task = LevelTask(embedder, graph.ids, view, level, tables[-1] if level else encode)
            backend.mirror_tables(tables[-1:])
            prefers_device = last_only and level + 1 < len(widths) and neighborhood.supports_device_tables
            table = backend.allocate_device_table(shape) if prefers_device else None
            if table is not None:
                list(pool.map(partial(task.fill_rows, table, False), spans))
            elif sink:
                # Few chunks are in flight, so that a slow disk cannot exhaust the memory.
                table = sink(level, shape, pool.map(task.compute_chunk, spans, buffersize=2 * threads))
            else:
                table = _allocate_aligned_table(*shape)
                list(pool.map(partial(task.fill_rows, table, True), spans))
            if level:
                backend.release_table(tables[-1])
            tables = [table] if last_only else [*tables, table]
    return tables


def embed_nodes(
    embedder: Embedder, view: GraphView, nodes: IndexArray, encode: Callable[[IndexArray], FloatArray]
) -> FloatArray:
    """Returns the embeddings of the stored `nodes`. Rows on which they do not depend are never accessed."""
    required_by_level = [nodes]
    for _ in range(embedder.layers):
        sources = embedder.find_source_rows(view, required_by_level[0])
        required_by_level.insert(0, np.union1d(required_by_level[0], sources))
    table = np.empty((0, 0), np.float32)
    for level, required_nodes in enumerate(required_by_level):
        next_table = np.zeros((len(view.adjacency.starts), embedder.widths[level]), np.float32)
        for chunk in np.array_split(required_nodes, 1 + len(required_nodes) // CHUNK_NODES):
            embedder.write_rows(next_table, level, table if level else encode(chunk), view, chunk)
        table = next_table
    return table[nodes]


class LevelTask(NamedTuple):
    """Computes the rows of one level, for one (start, stop) span of nodes at a time."""

    embedder: Embedder
    ids: IdTable
    view: GraphView
    level: int
    source: FloatArray | Callable[[int, int], FloatArray]  # the previous table; at level 0, a span's encoder

    def compute_chunk(self, span: tuple[int, int]) -> FloatArray:
        """Returns the rows of a span. Raises `InputError` if one is not finite."""
        nodes = np.arange(*span)
        if callable(self.source):
            rows = self.embedder.compute_first_rows(self.source(*span), self.view, nodes)
        else:
            rows = self.embedder.compute_next_rows(self.level - 1, self.source, self.view, nodes)
        self._validate_rows(rows, span[0])
        return rows

    def fill_rows(self, table: FloatArray, is_on_host: bool, span: tuple[int, int]) -> None:
        """Writes the rows of a span into `table`. On the host, raises `InputError` if one is not finite."""
        source = self.source(*span) if callable(self.source) else self.source
        self.embedder.write_rows(table, self.level, source, self.view, np.arange(*span))
        if is_on_host:
            self._validate_rows(table[slice(*span)], span[0])

    def _validate_rows(self, rows: FloatArray, start: int) -> None:
        if not np.isfinite(rows).all():
            invalid_nodes = start + np.flatnonzero(~np.isfinite(rows).all(axis=1))
            node_id = self.ids.get_ids(invalid_nodes[:1])[0]
            raise InputError(
                f"node {quote_value(node_id)} cannot be embedded: its row at level {self.level} is not "
                "finite, because its features or those of its neighbors are too large; check their units"
            )


def _allocate_aligned_table(row_count: int, width: int) -> FloatArray:
    """Returns an uninitialized table that starts on a cache line, like a memory-mapped one.

    With numpy's alignment, gathering a row would load one more cache line.
    """
    buffer = np.empty(row_count * width + CACHE_LINE_BYTES, np.float32)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + row_count * width].reshape(row_count, width)
