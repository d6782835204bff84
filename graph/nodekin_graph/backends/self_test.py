"""Tests a device on random inputs before it is used: its accuracy, and its crossover sizes with the CPU."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.backends.base import Backend
from nodekin_graph.backends.offload import OffloadingBackend
from nodekin_graph.blocks import Block
from nodekin_graph.errors import StateError
from nodekin_graph.model.manifest import Manifest

# Errors are relative to the largest absolute output, or to 1 if that is smaller.
TOLERANCE = 1e-4
HALF_TOLERANCE = 2e-2
NODE_COUNT = 256
BLOCK_WIDTH = 24
TIMED_NODE_COUNTS = (1, 4, 16, 64, 256)
TIMING_REPETITIONS = 5


def run_self_test(
    backend: OffloadingBackend,
    cpu_backend: Backend,
    reference: Backend,
    manifest: Manifest,
    input_width: int,
    half: bool,
) -> float:
    """Returns the maximum error of `backend` against `reference`. Raises StateError above the tolerance.

    It also times `backend` against `cpu_backend`, and sets its crossover sizes.
    """
    x, block = _generate_inputs(manifest, input_width)
    nodes = np.arange(NODE_COUNT)
    tables = [reference.compute_first_rows(x, block.degrees)]
    errors = [_compute_error(backend.compute_first_rows(x, block.degrees), tables[0])]
    for layer in range(manifest.architecture.layers):
        tables.append(reference.compute_next_rows(layer, tables[-1], nodes, block))
        errors.append(_compute_error(backend.compute_next_rows(layer, tables[-2], nodes, block), tables[-1]))
    expected_embeddings = tables.pop()
    mirrored_tables = _mirror_through_updates(backend, tables)
    batched_error = _compute_error(backend.embed_unseen(x, mirrored_tables, block), expected_embeddings)
    errors.append(_compute_error(backend.embed_unseen(x, tables, block), expected_embeddings))
    _validate_error(float(np.max(errors)), TOLERANCE)
    _validate_error(batched_error, HALF_TOLERANCE if half else TOLERANCE)
    min_batched_entries = _find_crossover(backend, cpu_backend, x, mirrored_tables, block)
    min_direct_entries = _find_crossover(backend, cpu_backend, x, tables, block)
    backend.min_batched_entries, backend.min_direct_entries = min_batched_entries, min_direct_entries
    return max(batched_error, *errors)


def _generate_inputs(manifest: Manifest, input_width: int) -> tuple[FloatArray, Block]:
    """Returns random input rows, and a block in which each entry has weight 1 in one random slot."""
    rng = np.random.default_rng(0)
    slot_count = manifest.schema.slot_count
    degrees = rng.integers(0, BLOCK_WIDTH + 1, (NODE_COUNT, 1))
    entry_slots = rng.integers(slot_count, size=(NODE_COUNT, 1, BLOCK_WIDTH))
    channel_slots = np.arange(manifest.channels)[:, None] % (slot_count + 1)
    is_set = entry_slots == channel_slots
    is_set[:, slot_count : slot_count + 1] = True  # a distance of 1, if the model has attention sets
    weights = (is_set & (np.arange(BLOCK_WIDTH) < degrees[:, None])).astype(np.float32)
    x = rng.standard_normal((NODE_COUNT, input_width), np.float32) * np.float32(min(1, 4 / input_width**0.5))
    neighbors = rng.integers(NODE_COUNT, size=(NODE_COUNT, BLOCK_WIDTH))
    return x, Block(neighbors, weights, degrees.astype(np.float32))


def _mirror_through_updates(backend: Backend, tables: list[FloatArray]) -> list[FloatArray]:
    """Returns mirrored copies of `tables`. They are uploaded as zeros, so the test covers `update_rows`."""
    mirrored_tables = [np.zeros_like(table) for table in tables]
    backend.mirror_tables(mirrored_tables, for_unseen_nodes=True)
    for mirrored_table, table in zip(mirrored_tables, tables):
        mirrored_table[:] = table
        backend.update_rows(mirrored_table, np.arange(NODE_COUNT)[::-1].copy())
    return mirrored_tables


def _compute_error(actual_rows: FloatArray, expected_rows: FloatArray) -> float:
    return float(np.abs(actual_rows - expected_rows).max() / max(1, np.abs(expected_rows).max()))


def _validate_error(error: float, tolerance: float) -> None:
    if not error <= tolerance:  # also rejects NaN
        raise StateError(
            f"in a test run, the GPU's embeddings differ from the CPU's by {error:.2g}, "
            f"expected at most {tolerance:g}"
        )


def _find_crossover(
    backend: Backend, cpu_backend: Backend, x: FloatArray, tables: list[FloatArray], block: Block
) -> int:
    """Returns the estimated entry count from which `backend` is faster than `cpu_backend`.

    That is half the first timed size at which it is faster, or twice the last size if it never is.
    """
    for node_count in TIMED_NODE_COUNTS:
        arguments = x[:node_count], tables, block.copy_rows(slice(node_count))
        device_seconds = _measure_min_seconds(partial(backend.embed_unseen, *arguments))
        cpu_seconds = _measure_min_seconds(partial(cpu_backend.embed_unseen, *arguments))
        if device_seconds < cpu_seconds:
            return node_count * BLOCK_WIDTH // 2 if node_count > 1 else 0
    return 2 * TIMED_NODE_COUNTS[-1] * BLOCK_WIDTH


def _measure_min_seconds(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(TIMING_REPETITIONS):
        start = perf_counter()
        function()
        durations.append(perf_counter() - start)
    return min(durations)
