"""Opens a checkpoint, verifies its files, and reads or maps them."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import Array, FloatArray, split_range
from nodekin_graph.errors import StateError
from nodekin_graph.events import Events
from nodekin_graph.files.checksums import read_metadata, verify_checksums
from nodekin_graph.graph import Edges, Graph
from nodekin_graph.ids import IdTable, compute_type_seeds, pack_id_column
from nodekin_graph.model.directory import Model
from nodekin_graph.tombstones import NO_TOMBSTONES, Tombstones
from nodekin_server.checkpoint import item_table, migrations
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
    get_padded_length,
)
from nodekin_server.checkpoint.npy import map_array
from nodekin_server.checkpoint.validation import validate_adjacency, validate_array, validate_id_table
from nodekin_server.mutable_graph.graph import MutableGraph
from nodekin_server.mutable_graph.stream_state import INITIAL_STREAM_STATE, StreamState

_ID_ARRAY_NAMES = ("blob", "offsets", "types", "hashes", "cells")
_ID_CHUNK_SIZE = 1 << 16


def read_checkpoint_metadata(directory: Path) -> CheckpointMetadata:
    """Returns the contents of checkpoint.json, migrated to the current format."""
    metadata = read_metadata(directory / METADATA_FILE, CheckpointMetadata, STORE_FORMAT)
    return migrations.migrate_metadata(metadata)


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint. Its methods raise `ValueError` for files that are inconsistent with one another."""

    directory: Path
    metadata: CheckpointMetadata
    model: Model

    @classmethod
    def open(cls, directory: Path, verify_derived: bool = True) -> Checkpoint:
        """Opens a checkpoint and verifies its files. Without `verify_derived`, call no `map_*` method."""
        metadata = read_checkpoint_metadata(directory)
        _verify_files(directory, metadata.truth, PRIMARY_SUFFIXES, "restore the store from a backup")
        checkpoint = cls(directory, metadata, Model.open(directory / MODEL_DIRECTORY))
        if verify_derived:
            checkpoint.verify_derived_files("run `nodekin check` to rebuild it")
        checkpoint._validate_metadata()
        return checkpoint

    def verify_derived_files(self, remedy: str) -> None:
        """Raises a `StateError` whose message ends in `remedy` if a derived file fails verification."""
        _verify_files(self.directory, self.metadata.derived, DERIVED_SUFFIXES, remedy)

    def open_previous_model(self) -> Model | None:
        """Opens and verifies the model that a rollback would restore, if there is one."""
        if not self.metadata.previous_model:
            return None
        return Model.open(self.directory / PREVIOUS_MODEL_DIRECTORY)

    def read_graph(self) -> Graph:
        """Returns the graph, read from the primary files only."""
        schema = self.metadata.schema
        relation_indexes = range(len(schema.relations))
        excluded_names = {index: f"{EXCLUDED_PREFIX}edges-{index}" for index in relation_indexes}
        return Graph(
            schema,
            self._read_ids(),
            self.metadata.bounds,
            self._map_columns(),
            [self._read_edges(f"edges-{index}") for index in relation_indexes],
            events=self._read_events(),
            excluded_edges={
                index: self._read_edges(name)
                for index, name in excluded_names.items()
                if self._has_table(name)
            },
            tombstones=self._read_tombstones(),
        )

    def map_graph(self) -> MutableGraph:
        """Returns a mutable graph over copy-on-write mappings of the files, so nothing is rebuilt."""
        metadata = self.metadata
        schema = metadata.schema
        id_arrays = (self._map_array(f"ids-{name}") for name in _ID_ARRAY_NAMES)
        ids = IdTable(compute_type_seeds(schema.type_names), self._node_count, *id_arrays)
        validate_id_table(ids)
        return MutableGraph(
            schema,
            ids,
            metadata.bounds,
            self._map_columns(),
            metadata.edge_counts,
            self._map_directions(""),
            self._map_excluded_edges(ids),
            self._read_events(),
            self._read_tombstones(),
            self.read_stream_state(),
        )

    def read_stream_state(self) -> StreamState:
        """Returns the stream state. A field that the checkpoint lacks has its initial value."""
        stream_state = INITIAL_STREAM_STATE._replace(tombstone_offset=self.metadata.tombstone_offset)
        if (cut_time := self.metadata.cut_time) is not None:
            stream_state = stream_state._replace(cut_time=cut_time)
        if (max_clock := self.metadata.max_clock) is not None:
            stream_state = stream_state._replace(max_clock=max_clock)
        if self._has_table(name := "undated-edges"):
            stream_state = stream_state._replace(undated_edge_keys=self._read_arrays(name)[0])
        if self._has_table(name := "idempotency-keys"):
            stream_state = stream_state._replace(idempotency_keys=np.column_stack(self._read_arrays(name)))
        if metadata := self.metadata.item_table:
            stored_table = item_table.from_arrow(self._map_table("item-table"), metadata, self._node_count)
            stream_state = stream_state._replace(item_table=stored_table)
        return stream_state

    def map_rows(self) -> list[FloatArray]:
        """Returns the float32 table of each layer, followed by the embeddings. Each has spare rows."""
        manifest = self.model.manifest
        tables = []
        for level, width in enumerate([*manifest.row_widths, manifest.architecture.dim]):
            table = self._map_array(f"rows-{level}")
            expected_shape = (get_padded_length(self._node_count), width)
            if table.dtype != np.float32 or table.shape != expected_shape:
                raise ValueError(
                    f"rows-{level}.npy: expected a float32 array with shape {expected_shape}, "
                    f"got {table.dtype} with shape {table.shape}"
                )
            tables.append(table)
        return tables

    def map_memory(self, entry_count: int, width: int) -> FloatArray:
        """Returns a temporal model's memory: a row of `width` values for each of its history's entries."""
        memory = self._map_array("memory") if width else np.zeros((entry_count, 0), np.float32)
        if memory.dtype != np.float32 or memory.shape[1:] != (width,) or len(memory) < entry_count:
            raise ValueError(
                f"memory.npy: expected a float32 array of at least {entry_count} rows of width {width}, "
                f"got {memory.dtype} with shape {memory.shape}"
            )
        return memory

    @property
    def _node_count(self) -> int:
        return self.metadata.bounds[-1]

    def _validate_metadata(self) -> None:
        metadata, model = self.metadata, self.model
        bounds = metadata.bounds
        expected_length = len(metadata.schema.node_types) + 1
        if bounds != sorted(bounds) or bounds[:1] != [0] or len(bounds) != expected_length:
            raise StateError(
                f"{self.directory / METADATA_FILE} is damaged: expected {expected_length} ascending `bounds` "
                f"that start at 0, got {bounds[:20]}; restore the store from a backup"
            )
        if model.id != metadata.model or model.manifest.schema.channels != metadata.schema.channels:
            raise StateError(
                f"{model.directory} is not the model that this store was embedded with: expected model "
                f"{metadata.model} with the store's relations, got model {model.id}; restore a backup"
            )

    def _read_ids(self) -> IdTable:
        ids = IdTable.create_empty(self.metadata.schema.type_names)
        for type_index, (first_node, end_node) in enumerate(pairwise(self.metadata.bounds)):
            node_ids = self._map_table(f"ids-{type_index}")["id"].combine_chunks()
            for start, stop in split_range(0, len(node_ids), _ID_CHUNK_SIZE):
                ids.add_ids(pack_id_column(node_ids[start:stop]), np.full(stop - start, type_index, np.uint8))
            if ids.count != end_node:
                raise ValueError(
                    f"ids-{type_index}.arrow: expected {end_node - first_node} distinct ids, "
                    f"got {ids.count - first_node}"
                )
        return ids

    def _read_events(self) -> Events | None:
        schema = self.metadata.schema
        if not schema.keeps_events:
            return None
        if migrations.lacks_events(self.metadata):
            return Events.create_empty(0)
        sources, targets, relations, times, *feature_columns = self._read_arrays("events")
        for nodes in (sources, targets):
            validate_array("events.arrow", nodes, np.int64, max_value=self._node_count - 1)
        validate_array("events.arrow", relations, np.int64, max_value=len(schema.relations) - 1)
        features = np.array(feature_columns, np.float32).reshape(len(schema.event_columns), len(times)).T
        return Events(sources, targets, relations, times, features)

    def _read_edges(self, name: str) -> Edges:
        sources, targets, weights = self._read_arrays(name)
        for nodes in (sources, targets):
            validate_array(f"{name}.arrow", nodes, np.int32, max_value=self._node_count - 1)
        return Edges(sources.astype(np.int64), targets.astype(np.int64), weights.copy())

    def _read_tombstones(self) -> Tombstones:
        if not self._has_table("tombstones"):
            return NO_TOMBSTONES
        hashes, positions, *times = self._read_arrays("tombstones")  # Only a store with events has times.
        return Tombstones(hashes, positions, times[0] if times else np.full(len(hashes), -np.inf))

    def _read_arrays(self, table_name: str) -> list[Array]:
        return [column.to_numpy() for column in self._map_table(table_name).columns]

    def _map_columns(self) -> list[pa.Table]:
        type_indexes = range(len(self.metadata.schema.node_types))
        return [migrations.migrate_columns(self._map_table(f"columns-{index}")) for index in type_indexes]

    def _map_excluded_edges(self, ids: IdTable) -> list[Adjacency]:
        if not self.metadata.schema.has_min_weights:
            return []
        migrated_edges = migrations.build_missing_excluded_edges(self.metadata, ids)
        return migrated_edges or self._map_directions(EXCLUDED_PREFIX)

    def _map_directions(self, prefix: str) -> list[Adjacency]:
        directions = DIRECTION_NAMES if self.metadata.schema.directed else DIRECTION_NAMES[:1]
        return [self._map_adjacency(prefix + direction) for direction in directions]

    def _map_adjacency(self, name: str) -> Adjacency:
        adjacency = Adjacency(*(self._map_array(f"{name}-{field}") for field in Adjacency._fields))
        validate_adjacency(name, adjacency, self._node_count, self.metadata.schema.slot_count)
        return adjacency

    def _has_table(self, name: str) -> bool:
        return f"{name}.arrow" in self.metadata.truth

    def _map_table(self, name: str) -> pa.Table:
        table = pa.ipc.open_file(pa.memory_map(str(self.directory / f"{name}.arrow"))).read_all()
        table.validate(full=True)
        return table

    def _map_array(self, name: str) -> Array:
        return map_array(self.directory / f"{name}.npy")


def _verify_files(directory: Path, checksums: dict[str, str], suffixes: tuple[str, ...], remedy: str) -> None:
    """Verifies `checksums`, and that they list every file in `directory` that has one of `suffixes`."""
    verify_checksums(directory, checksums, remedy)
    for path in sorted(directory.iterdir()):
        # A checkpoint has no hidden files, but an archive from macOS adds one for each file.
        if path.suffix in suffixes and path.name not in checksums and not path.name.startswith("."):
            raise StateError(f"{path} has no checksum in {METADATA_FILE}; {remedy}")
