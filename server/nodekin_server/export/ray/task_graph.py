"""Submits the tasks of an export. Ray schedules them, transfers their results, and reruns failed ones."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nodekin_graph.errors import StateError
from nodekin_server.export.ray import tasks
from nodekin_server.export.ray.slices import Slice
from nodekin_server.export.ray.tasks import Job, PartitionFile
from nodekin_server.export.ray.validation import validate_node_counts
from nodekin_tables.config import TableSpec
from nodekin_tables.edges import log_skipped_rows
from nodekin_tables.float_ids import KnownIds
from nodekin_tables.table_file import TableFile

MAX_RETRIES = 5

ObjectRef = Any  # ray.ObjectRef; Ray is imported only after its environment variables are set
TableInput = tuple[TableSpec, list[Slice] | TableFile]


class _Level(NamedTuple):
    """References to the rows of one level."""

    local_rows: list[ObjectRef]  # by partition
    sent_rows: list[list[ObjectRef]]  # by sending partition, then by receiving partition

    def get_row_table(self, partition_index: int) -> list[ObjectRef]:
        """Returns the chunks of a partition's row table: its local rows, and those that it receives."""
        return [self.local_rows[partition_index], *(rows[partition_index] for rows in self.sent_rows)]


def run_job(
    job: Job, table_inputs: list[TableInput], layer_count: int, known_ids: KnownIds
) -> list[PartitionFile]:
    """Runs `job` on the connected cluster, and returns each partition's file. It empties `table_inputs`.

    References to intermediate results are dropped as early as possible, so that Ray can free the objects.
    """
    import ray

    gpu_count = _get_gpus_per_task(job)
    job_ref = ray.put(job)
    # `shards` is held until the end, because Ray cannot reconstruct an object that came from `ray.put`.
    shards = _shuffle_tables(job, job_ref, table_inputs, known_ids)
    partitions, routes, level_rows = _build_partitions(job, job_ref, shards)
    compute_level = _make_remote_task(tasks.compute_level, job.partition_count + 1, gpu_count)
    for level in range(1, layer_count):
        result_refs = [
            compute_level(job_ref, level, partition, routes[index], *level_rows.get_row_table(index))
            for index, partition in enumerate(partitions)
        ]
        level_rows = _Level([refs.pop() for refs in result_refs], result_refs)
        del result_refs
    write_partition = _make_remote_task(tasks.write_partition, 1, gpu_count)
    file_refs = [
        write_partition(job_ref, partition, *level_rows.get_row_table(index))
        for index, partition in enumerate(partitions)
    ]
    del level_rows
    return list(ray.get(file_refs))


def _get_gpus_per_task(job: Job) -> int:
    import ray

    if job.device.name != "cpu" and ray.cluster_resources().get("GPU", 0) > 0:
        return 1
    if job.device.name == "cuda":
        raise StateError(
            "--device cuda cannot be used: the Ray cluster has no GPU; pass --device cpu or auto"
        )
    return 0


def _make_remote_task(task: Callable[..., Any], result_count: int, gpu_count: int = 0) -> Any:
    """Returns a function that submits `task`. `max_calls=0` lets Ray reuse the workers of GPU tasks."""
    import ray

    decorator = ray.remote(num_returns=result_count, num_gpus=gpu_count, max_calls=0, max_retries=MAX_RETRIES)
    return decorator(task).remote


def _shuffle_tables(
    job: Job, job_ref: ObjectRef, table_inputs: list[TableInput], known_ids: KnownIds
) -> list[list[ObjectRef]]:
    """Returns the shards by slice, then by partition. It empties `table_inputs` to free memory."""
    import ray

    shuffle_slice = _make_remote_task(tasks.shuffle_slice, job.partition_count + 1)
    shards = []
    while table_inputs:
        spec, content = table_inputs.pop(0)
        if isinstance(content, TableFile):
            shards.append([ray.put(shard) for shard in job.split_into_shards(spec, content, known_ids)])
        else:
            shards += [shuffle_slice(job_ref, table_slice) for table_slice in content]
    return shards


def _build_partitions(
    job: Job, job_ref: ObjectRef, shards: list[list[ObjectRef]]
) -> tuple[list[ObjectRef], list[ObjectRef], _Level]:
    """Returns the partitions, their routes, and the rows of level 0. It blocks to validate node counts."""
    import ray

    partition_indexes = range(job.partition_count)
    build_partition = _make_remote_task(tasks.build_partition, job.partition_count + 3)
    result_refs = [
        build_partition(job_ref, index, *(refs[index] for refs in shards)) for index in partition_indexes
    ]
    partitions, local_rows, statistics_refs = map(list, zip(*(refs[-3:] for refs in result_refs)))
    node_counts, skipped_row_counts = zip(*ray.get(statistics_refs))
    validate_node_counts(job.schema, np.sum(node_counts, axis=0))
    for path, row_count in sum(skipped_row_counts, Counter[str]()).items():
        log_skipped_rows(path, row_count)
    route_rows = _make_remote_task(tasks.route_rows, job.partition_count + 1)
    sent_rows = [
        route_rows(partitions[index], local_rows[index], *(refs[index] for refs in result_refs))
        for index in partition_indexes
    ]
    routes = [refs.pop() for refs in sent_rows]
    return partitions, routes, _Level(local_rows, sent_rows)
