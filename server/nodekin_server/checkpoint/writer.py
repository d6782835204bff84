"""Writes the files of a checkpoint."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, FloatArray
from nodekin_graph.events import Events
from nodekin_graph.files.checksums import compute_checksum, write_metadata
from nodekin_graph.graph import Edges, Graph
from nodekin_graph.model.directory import Model
from nodekin_graph.similarity import Metric
from nodekin_server.checkpoint import item_table
from nodekin_server.checkpoint.metadata import (
    DERIVED_SUFFIXES,
    DIRECTION_NAMES,
    EXCLUDED_PREFIX,
    METADATA_FILE,
    MODEL_DIRECTORY,
    PREVIOUS_MODEL_DIRECTORY,
    PRIMARY_SUFFIXES,
    STORE_FORMAT,
    CheckpointMetadata,
    IndexMetadata,
    ItemTableMetadata,
    get_padded_length,
)
from nodekin_server.checkpoint.npy import write_chunks
from nodekin_server.mutable_graph.edge_lists import build_directions
from nodekin_server.mutable_graph.item_table import StoredItemTable
from nodekin_server.mutable_graph.stream_state import StreamState


class CheckpointWriter:
    """Writes one checkpoint directory. The constructor writes the primary data and the id table."""

    def __init__(
        self,
        directory: Path,
        model: Model,
        previous_model: Model | None,
        graph: Graph,
        stream_state: StreamState,
    ) -> None:
        self._directory = directory
        self._model = model
        self._previous_model = previous_model
        self._graph = graph
        self._stream_state = stream_state
        model.copy_to(directory / MODEL_DIRECTORY)
        if previous_model:
            previous_model.copy_to(directory / PREVIOUS_MODEL_DIRECTORY)
        self._write_graph()
        if len(keys := stream_state.idempotency_keys):
            self._write_table("idempotency-keys", pa.table(list(keys.T), names=["keys", "requests"]))
        if len(keys := stream_state.undated_edge_keys):
            self._write_table("undated-edges", pa.table({"keys": keys}))
        self._item_table_metadata: ItemTableMetadata | None = None
        self._write_id_table()

    def write_adjacency(self) -> Adjacency:
        """Writes every neighbor list, and returns the mapped lists that layers aggregate."""
        if self._graph.schema.has_min_weights:
            self._write_directions(EXCLUDED_PREFIX, self._graph.to_excluded_graph())
        return self._write_directions("", self._graph)[0]

    def write_item_table(self, stored_table: StoredItemTable) -> None:
        """Writes the item-item table, if there is one."""
        if stored_table.channel >= 0:
            self._write_table("item-table", item_table.to_arrow(stored_table.table))
            self._item_table_metadata = ItemTableMetadata(len(stored_table.table.items), *stored_table[1:])

    def write_rows(self, level: int, shape: tuple[int, int], chunks: Iterable[FloatArray]) -> FloatArray:
        """Writes the table of one level, and returns it mapped, with its spare rows."""
        return self._write_matrix(f"rows-{level}", shape, chunks)

    def write_memory(self, memory: FloatArray) -> None:
        """Writes a temporal model's memory, which has a row for each history entry."""
        self._write_matrix("memory", memory.shape, [memory])

    def write_metadata(
        self, position: int, indexes: list[dict[Metric, IndexMetadata | None]]
    ) -> CheckpointMetadata:
        """Completes the checkpoint by writing checkpoint.json. `indexes` has an entry for each node type."""
        metric, stream_state = self._model.manifest.metric, self._stream_state
        metadata = CheckpointMetadata(
            format=STORE_FORMAT,
            position=position,
            model=self._model.id,
            previous_model=self._previous_model.id if self._previous_model else None,
            schema=self._graph.schema,
            bounds=self._graph.bounds,
            edge_counts=[len(edges.sources) for edges in self._graph.edges],
            indexes=[metadata_by_metric[metric] for metadata_by_metric in indexes],
            cosine_indexes=[metadata_by_metric.get("cosine") for metadata_by_metric in indexes]
            if metric == "dot"
            else [],
            cut_time=stream_state.cut_time if stream_state.cut_time > -np.inf else None,
            max_clock=stream_state.max_clock if stream_state.max_clock > -np.inf else None,
            item_table=self._item_table_metadata,
            tombstone_offset=stream_state.tombstone_offset,
            truth=self._compute_checksums(PRIMARY_SUFFIXES),
            derived=self._compute_checksums(DERIVED_SUFFIXES),
        )
        write_metadata(self._directory / METADATA_FILE, metadata)
        return metadata

    def _compute_checksums(self, suffixes: tuple[str, ...]) -> dict[str, str]:
        paths = sorted(self._directory.iterdir())
        return {path.name: compute_checksum(path) for path in paths if path.suffix in suffixes}

    def _write_graph(self) -> None:
        graph = self._graph
        for type_index, columns in enumerate(graph.columns):
            nodes = np.arange(*graph.bounds[type_index : type_index + 2])
            node_ids = pa.array(graph.ids.get_ids(nodes), pa.large_string())
            self._write_table(f"ids-{type_index}", pa.table({"id": node_ids}))
            self._write_table(f"columns-{type_index}", columns)
        for relation_index, edges in enumerate(graph.edges):
            self._write_edges(f"edges-{relation_index}", edges)
        for relation_index, edges in graph.excluded_edges.items():
            self._write_edges(f"{EXCLUDED_PREFIX}edges-{relation_index}", edges)
        if len(graph.tombstones.hashes):
            table = pa.table(graph.tombstones._asdict())
            self._write_table(
                "tombstones", table if graph.schema.keeps_events else table.drop_columns("times")
            )
        if graph.events is not None:
            self._write_events(graph.events)

    def _write_id_table(self) -> None:
        ids = self._graph.ids
        self._write_array("ids-blob", ids.blob[: ids.offsets[ids.count]])
        self._write_array("ids-offsets", ids.offsets[: ids.count + 1])
        self._write_array("ids-types", ids.types[: ids.count])
        self._write_array("ids-hashes", ids.hashes[: ids.count])
        # The hash buckets get no spare rows, because their number must be a power of two.
        write_chunks(self._directory / "ids-cells.npy", np.int32, ids.buckets.shape, [ids.buckets])

    def _write_edges(self, name: str, edges: Edges) -> None:
        columns = [edges.sources.astype(np.int32), edges.targets.astype(np.int32), edges.weights]
        self._write_table(name, pa.table(columns, names=Edges._fields))

    def _write_events(self, events: Events) -> None:
        columns = dict(zip(Events._fields[:4], events))
        feature_columns = {str(index): values for index, values in enumerate(events.features.T)}
        self._write_table("events", pa.table(columns | feature_columns))

    def _write_directions(self, prefix: str, graph: Graph) -> list[Adjacency]:
        return [
            Adjacency._make(
                self._write_array(f"{prefix}{direction}-{field}", array)
                for field, array in adjacency._asdict().items()
            )
            for direction, adjacency in zip(DIRECTION_NAMES, build_directions(graph))
        ]

    def _write_array(self, name: str, array: Array) -> Array:
        shape = (get_padded_length(len(array)),)
        return write_chunks(self._directory / f"{name}.npy", array.dtype, shape, [array])

    def _write_matrix(self, name: str, shape: tuple[int, ...], chunks: Iterable[FloatArray]) -> FloatArray:
        padded_shape = (get_padded_length(shape[0]), shape[1])
        return write_chunks(self._directory / f"{name}.npy", np.float32, padded_shape, chunks)

    def _write_table(self, name: str, table: pa.Table) -> None:
        with (
            (self._directory / f"{name}.arrow").open("wb") as file,
            pa.ipc.new_file(file, table.schema) as writer,
        ):
            writer.write_table(table)
