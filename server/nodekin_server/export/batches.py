"""Yields embeddings with their ids in batches, from a store or directly from a graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nodekin_graph.arrays import FloatArray, IndexArray, split_range
from nodekin_graph.embedder import Embedder
from nodekin_graph.files import atomic
from nodekin_graph.graph import Graph
from nodekin_graph.ids import IdTable
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from nodekin_graph.schema import Schema
from nodekin_server.checkpoint.npy import write_chunks

if TYPE_CHECKING:
    from nodekin_server.state.state import StoreState

BATCH_BYTES = 2 << 20  # keeps a batch with its ids under a gRPC client's default message limit of 4 MiB


class EmbeddingBatch(NamedTuple):
    """The ids and the [len(ids), dim] float32 embeddings of some nodes of one type."""

    type: str
    ids: list[str]
    embeddings: FloatArray


class ModelInfo(NamedTuple):
    """The id, embedding dimension and metric of the model that produced an export."""

    model: str
    dim: int
    metric: str

    @classmethod
    def from_model(cls, model: Model) -> ModelInfo:
        """Returns the description of `model`."""
        return cls(model.id, model.manifest.architecture.dim, model.manifest.metric)


def iterate_store_batches(state: StoreState, type_name: str = "") -> Iterator[EmbeddingBatch]:
    """Yields the stored embeddings of one type, or of all types. `state` must stay unmodified."""
    graph = state.graph
    return _iterate_batches(graph.schema, type_name, graph.get_nodes_of_type, graph.ids, state.embeddings)


def iterate_graph_batches(
    embedder: Embedder, graph: Graph, output_path: Path, type_name: str = ""
) -> Iterator[EmbeddingBatch]:
    """Embeds `graph` without a store, and yields the embeddings of one type, or of all types.

    The rows of each level are kept in temporary files in the parent directory of `output_path`.
    """
    _get_type_indexes(graph.schema, type_name)  # rejects an unknown type before the computation
    with atomic.create_scratch_directory(output_path) as scratch_directory:

        def write_level(level: int, shape: tuple[int, int], chunks: Iterable[FloatArray]) -> FloatArray:
            return write_chunks(scratch_directory / f"{level}.npy", np.float32, shape, chunks)

        embeddings = embed_graph(embedder, graph, graph.build_adjacency(), write_level, last_only=True)[-1]
        yield from iterate_bounded_batches(graph.schema, type_name, graph.bounds, graph.ids, embeddings)


def iterate_bounded_batches(
    schema: Schema, type_name: str, bounds: list[int], ids: IdTable, embeddings: FloatArray
) -> Iterator[EmbeddingBatch]:
    """Yields batches of `embeddings`, in which type t has the rows from `bounds[t]` up to `bounds[t + 1]`."""
    return _iterate_batches(
        schema, type_name, lambda index: np.arange(bounds[index], bounds[index + 1]), ids, embeddings
    )


def _iterate_batches(
    schema: Schema,
    type_name: str,
    get_nodes_of_type: Callable[[int], IndexArray],
    ids: IdTable,
    embeddings: FloatArray,
) -> Iterator[EmbeddingBatch]:
    batch_size = max(1, BATCH_BYTES // (4 * embeddings.shape[1] + 64))  # assumes 64 bytes for an id
    for type_index in _get_type_indexes(schema, type_name):
        nodes = get_nodes_of_type(type_index)
        for start, stop in split_range(0, len(nodes), batch_size):
            batch_nodes = nodes[start:stop]
            yield EmbeddingBatch(
                schema.type_names[type_index], ids.get_ids(batch_nodes), embeddings[batch_nodes]
            )


def _get_type_indexes(schema: Schema, type_name: str) -> Sequence[int]:
    """Returns the index of `type_name`, or of every type if the name is empty."""
    return [schema.get_type_index(type_name)] if type_name else range(len(schema.node_types))
