"""The entry point of a Ray export: validates its inputs, runs its tasks, and publishes its files."""

import math
import secrets
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import Array
from nodekin_graph.device import Device
from nodekin_graph.errors import InputError
from nodekin_graph.model.directory import Model
from nodekin_graph.neighborhoods import get_neighborhood_class
from nodekin_server.export.ray.cluster import connect_cluster
from nodekin_server.export.ray.slices import split_table
from nodekin_server.export.ray.storage import StorageLocation, publish_partitions, require_output_directory
from nodekin_server.export.ray.task_graph import TableInput, run_job
from nodekin_server.export.ray.tasks import Job
from nodekin_server.export.ray.validation import analyze_tables
from nodekin_tables.config import NodeTable, Tables, TableSpec
from nodekin_tables.float_ids import get_known_ids
from nodekin_tables.table_file import TableFile

# A partition of either size takes up to 5 GB with rows of width 128. More partitions exchange more rows.
NODES_PER_PARTITION = 1_000_000
EDGES_PER_PARTITION = 4_000_000
MAX_PARTITIONS = 4096


class Exported(NamedTuple):
    """The result of a Ray export."""

    rows: int
    devices: Counter[str]  # the number of partitions that each kind of device computed


def export_on_ray(
    address: str,
    model: Model,
    tables: Tables,
    output: StorageLocation,
    type_name: str,
    partition_count: int | None,
    device: Device,
) -> Exported:
    """Embeds the graph of `tables` on the cluster at `address`, and writes Parquet files to `output`.

    An empty `type_name` exports all types. If `partition_count` is None, it follows from the tables' sizes.
    """
    _require_local_model(model)
    known_schema = model.manifest.schema
    if type_name:
        known_schema.get_type_index(type_name)  # rejects an unknown type
    require_output_directory(output)
    with tempfile.TemporaryDirectory() as directory:
        table_specs: list[TableSpec] = [*tables.nodes, *tables.edges]
        table_inputs = [
            (spec, split_table(spec, tables, known_schema, Path(directory))) for spec in table_specs
        ]
    known_ids = get_known_ids(model)
    schema, id_samples, integer_types = analyze_tables(
        tables, known_schema, _read_samples(table_inputs), known_ids
    )
    model_files = _read_model_files(model)
    with publish_partitions(output) as (staging_directory, file_names), connect_cluster(address):
        job = Job(
            job_id=secrets.token_hex(),
            model_files=model_files,
            device=device,
            tables=tables,
            schema=schema,
            id_samples=id_samples,
            integer_types=integer_types,
            partition_count=partition_count or _choose_partition_count(table_inputs),
            type_name=type_name,
            staging=staging_directory,
        )
        partition_files = run_job(job, table_inputs, model.manifest.architecture.layers, known_ids)
        file_names += [file.name for file in partition_files]
    return Exported(
        sum(file.row_count for file in partition_files), Counter(file.device_name for file in partition_files)
    )


def _require_local_model(model: Model) -> None:
    """Raises InputError unless each layer of `model` reads only a node's direct neighbors."""
    manifest = model.manifest
    if not get_neighborhood_class(manifest).supports_partitioning(manifest):
        cause = (
            "has a random-walk encoding"
            if manifest.structure.walks
            else f"is of the {manifest.family} family"
        )
        raise InputError(
            f"--ray is for local models, whose nodes aggregate only their neighbors, but this model {cause}; "
            "export it without --ray"
        )


def _read_samples(table_inputs: list[TableInput]) -> list[tuple[TableSpec, TableFile]]:
    return [
        (spec, content if isinstance(content, TableFile) else content[0].read_first_row_group())
        for spec, content in table_inputs
    ]


def _read_model_files(model: Model) -> dict[str, Array]:
    """Returns the bytes of each file by name. They come from a copy, which includes in-memory changes."""
    with tempfile.TemporaryDirectory() as directory:
        model.copy_to(Path(directory, "model"))
        return {path.name: np.fromfile(path, np.uint8) for path in Path(directory, "model").iterdir()}


def _choose_partition_count(table_inputs: list[TableInput]) -> int:
    node_count = edge_count = 0
    for spec, content in table_inputs:
        if isinstance(content, TableFile):
            row_count = content.table.num_rows
        else:
            row_count = sum(len(table_slice.rows) for table_slice in content)
        if isinstance(spec, NodeTable):
            node_count += row_count
        else:
            edge_count += row_count
    required_count = math.ceil(max(node_count / NODES_PER_PARTITION, edge_count / EDGES_PER_PARTITION))
    return min(max(2, required_count), MAX_PARTITIONS)
