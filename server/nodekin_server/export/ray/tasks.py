"""The tasks that Ray's workers run. Ray may rerun a task at any time, so each depends only on its arguments.

Arrays from Ray's object store are read-only, but compiled functions need writable ones, so tasks copy them.
A task that yields has one result for each partition, in order, followed by its other results.
"""

import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nodekin_graph.arrays import Array, FloatArray, IndexArray
from nodekin_graph.device import Device, LoadedModel
from nodekin_graph.model.directory import Model
from nodekin_graph.schema import Schema
from nodekin_server.export.batches import iterate_bounded_batches
from nodekin_server.export.files import write_parquet
from nodekin_server.export.ray.partition import Partition, RowRequest, merge_shards
from nodekin_server.export.ray.shuffle import EdgeShard, Shard, split_into_shards
from nodekin_server.export.ray.slices import Slice
from nodekin_server.export.ray.storage import StorageLocation
from nodekin_server.export.ray.validation import IdSample, count_nodes, validate_partition_ids
from nodekin_tables.config import Tables, TableSpec
from nodekin_tables.float_ids import KnownIds, get_known_ids
from nodekin_tables.table_file import TableFile

_model_cache: dict[tuple[str, str], tuple[Model, LoadedModel]] = {}  # by job id and device name


class Job(NamedTuple):
    """The settings that all tasks of one export share."""

    job_id: str
    model_files: dict[str, Array]  # by name, as byte arrays, which Ray maps into each worker without a copy
    device: Device
    tables: Tables
    schema: Schema  # the model's schema, with the options of `tables`
    id_samples: list[IdSample]
    integer_types: frozenset[str]  # the types whose new ids such as `1.0` are read as integers
    partition_count: int
    type_name: str  # the type to export; empty for all types
    staging: StorageLocation

    def load_model(self, on_cpu: bool = False) -> tuple[Model, LoadedModel]:
        """Returns the model, on the job's device or on the CPU. Each process caches one job's models."""
        device = replace(self.device, name="cpu") if on_cpu else self.device
        key = (self.job_id, device.name)
        if key not in _model_cache:
            for stale_key in [cached_key for cached_key in _model_cache if cached_key[0] != self.job_id]:
                del _model_cache[stale_key]
            with tempfile.TemporaryDirectory() as directory:
                for name, content in self.model_files.items():
                    content.tofile(Path(directory, name))
                model = Model.open(Path(directory))
                _model_cache[key] = model, device.load_model(model)
        return _model_cache[key]

    def split_into_shards(self, spec: TableSpec, file: TableFile, known_ids: KnownIds) -> Iterator[Shard]:
        """Yields the shard of `file` for each partition, in order."""
        return split_into_shards(
            spec, file, self.tables, self.schema, self.partition_count, self.integer_types, known_ids
        )


class PartitionFile(NamedTuple):
    """A file in the staging directory that holds the embeddings of one partition."""

    name: str
    row_count: int
    device_name: str


def shuffle_slice(job: Job, table_slice: Slice) -> Iterator[Shard | None]:
    """Yields the slice's shard for each partition, and then None, because Ray does not unpack one result."""
    model, _ = job.load_model(on_cpu=True)
    yield from job.split_into_shards(table_slice.spec, table_slice.read(), get_known_ids(model))
    yield None


def build_partition(job: Job, partition_index: int, *shards: Shard) -> Iterator[Any]:
    """Yields a RowRequest for each partition, then the Partition, its rows of level 0, and its statistics.

    The statistics are the result of `count_nodes`, and the number of skipped rows by table.
    """
    writable_shards = [deepcopy(shard) if isinstance(shard, EdgeShard) else shard for shard in shards]
    model, loaded_model = job.load_model(on_cpu=True)
    graph = merge_shards(job.schema, writable_shards, partition_index, job.partition_count)
    validate_partition_ids(graph, job.id_samples)
    model.require_same_graph(graph)
    partition, rows, requests = Partition.from_graph(graph, loaded_model.embedder, job.partition_count)
    skipped_row_counts = Counter[str]()
    for shard in shards:
        if isinstance(shard, EdgeShard):
            skipped_row_counts[shard.path] += shard.skipped_row_count
    yield from (*requests, partition, rows, (count_nodes(graph), skipped_row_counts))


def route_rows(partition: Partition, rows: FloatArray, *requests: RowRequest) -> Iterator[Any]:
    """Yields the `rows` of level 0 that each partition requested, and then the indexes of those rows."""
    ids = deepcopy(partition.ids)
    routes = [ids.find_ids(*deepcopy(request)) for request in requests]
    yield from (rows[indexes] for indexes in routes)
    yield routes


def compute_level(
    job: Job, level: int, partition: Partition, routes: list[IndexArray], *previous_rows: FloatArray
) -> Iterator[FloatArray]:
    """Yields the rows of `level` that each partition requested, and then all local rows of `level`."""
    _, loaded_model = job.load_model()
    rows = deepcopy(partition).compute_rows(loaded_model.embedder, level, previous_rows)
    yield from (rows[indexes] for indexes in routes)
    yield rows


def write_partition(job: Job, partition: Partition, *previous_rows: FloatArray) -> PartitionFile:
    """Computes the partition's embeddings, and writes them to a new file in the staging directory."""
    model, loaded_model = job.load_model()
    embedder = loaded_model.embedder
    partition = deepcopy(partition)
    embeddings = partition.compute_rows(embedder, embedder.layers, previous_rows)
    batches = iterate_bounded_batches(job.schema, job.type_name, partition.bounds, partition.ids, embeddings)
    name = f"{secrets.token_hex(8)}.written"
    with job.staging.filesystem.open_output_stream(job.staging.join_path(name).path) as file:
        row_count = write_parquet(file, model.id, embedder.dim, batches)
    return PartitionFile(name, row_count, loaded_model.device.name)
