"""Operations on a store that need no server: build, snapshot, backup and check."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.embedder import Embedder
from nodekin_graph.errors import StateError
from nodekin_graph.files import atomic
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_server.checkpoint.builder import write_checkpoint
from nodekin_server.checkpoint.metadata import CheckpointMetadata
from nodekin_server.checkpoint.reader import Checkpoint
from nodekin_server.mutable_graph.stream_state import INITIAL_STREAM_STATE, StreamState
from nodekin_server.state.state import StoreState
from nodekin_server.store.checkpoint_job import write_next_checkpoint
from nodekin_server.store.generations import (
    Generation,
    is_store,
    list_store_files,
    lock_store,
    read_with_retry,
    remove_stale_generations,
)
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.replica_identity import ReplicaIdentity
from nodekin_server.wal.sqlite import create_log


class CheckResult(NamedTuple):
    """The result of `check_store`."""

    position: int
    repaired: str | None  # Describes the damaged file that caused a rebuild, if there was one.


def require_store_target(directory: Path) -> None:
    """Raises `StateError` unless `directory` is absent, is empty, or is a store at log position 0.

    Such a store may be replaced because it can be rebuilt from its tables.
    """
    atomic.require_outside_stores(directory)
    atomic.require_replaceable(
        directory, list_store_files(directory) if is_store(directory) else set(), "store"
    )
    if is_store(directory):
        checkpoint, entries = read_with_retry(directory, partial(Generation.open, verify_derived=False))
        if position := checkpoint.metadata.position + len(entries):
            raise StateError(
                f"{directory} is a store that has taken writes (its position is {position}); "
                "choose another directory, or remove it"
            )


def build_store(
    directory: Path,
    model: Model,
    graph: Graph,
    embedder: Embedder | None = None,
    stream_state: StreamState = INITIAL_STREAM_STATE,
) -> CheckpointMetadata:
    """Builds a store of `graph` and `model` atomically. The default `embedder` runs on the CPU."""
    with lock_store(directory) if is_store(directory) else nullcontext():
        require_store_target(directory)
        with atomic.write_atomically(directory) as temporary_directory:
            generation = Generation(temporary_directory, 1)
            metadata = write_checkpoint(
                generation.checkpoint_path,
                model,
                embedder or open_cpu_embedder(model),
                graph,
                stream_state=stream_state,
            )
            create_log(generation.log_path)
            generation.make_current()
    return metadata


def load_snapshot(
    directory: Path, open_embedder: Callable[[Model], Embedder] = open_cpu_embedder
) -> StoreState:
    """Returns a private, fully refreshed copy of a store's state. A server may be writing to the store."""

    def map_state(generation: Generation) -> tuple[StoreState, list[LogEntry]]:
        checkpoint, entries = generation.open()
        return StoreState(checkpoint, open_embedder(checkpoint.model), indexed=False), entries

    state, entries = read_with_retry(directory, map_state)
    state.replay_entries(entries)
    return state


def back_up_store(directory: Path, output_directory: Path) -> int:
    """Copies a consistent snapshot of a store, and returns its position. Concurrent writes are safe."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise StateError(
            f"{output_directory} exists and is not an empty directory; "
            "choose a new or empty directory for the backup"
        )
    atomic.require_outside_stores(output_directory)
    Generation.read_current(directory)  # Rejects any other source before an output directory is created.
    with atomic.write_atomically(output_directory) as temporary_directory:
        return read_with_retry(directory, partial(_copy_generation, output_directory=temporary_directory))


def check_store(directory: Path) -> CheckResult:
    """Verifies every file of a store. If only derived files are damaged, takes the lock and rebuilds them."""
    result = read_with_retry(directory, _verify_generation)
    if result.repaired:
        _rebuild_store(directory)
    return result


def _copy_generation(generation: Generation, output_directory: Path) -> int:
    """Writes a verified copy of `generation` as a store, and returns its position."""
    shutil.rmtree(output_directory, ignore_errors=True)  # An earlier attempt may have left files.
    backup_generation = Generation(output_directory, generation.number)
    # The identity is read before the log, so that the copy holds the write at the identity's position.
    identity = ReplicaIdentity.read(generation.directory)
    checkpoint, entries = generation.open()
    shutil.copytree(generation.checkpoint_path, backup_generation.checkpoint_path, symlinks=True)
    Checkpoint.open(backup_generation.checkpoint_path).open_previous_model()
    create_log(backup_generation.log_path, entries)
    backup_generation.make_current()
    if identity:
        identity.write(output_directory)
    return checkpoint.metadata.position + len(entries)


def _verify_generation(generation: Generation) -> CheckResult:
    """Raises `StateError` for damaged primary data, and reports a damaged derived file in the result."""
    checkpoint, entries = generation.open(verify_derived=False)
    checkpoint.open_previous_model()
    position = checkpoint.metadata.position + len(entries)
    try:
        checkpoint.verify_derived_files("it was rebuilt")
    except StateError as error:
        return CheckResult(position, str(error))
    return CheckResult(position, None)


def _rebuild_store(directory: Path) -> None:
    """Builds the next generation from the primary data and the log, and makes it current."""
    with lock_store(directory):
        remove_stale_generations(directory)
        old_generation = Generation.read_current(directory)
        new_generation = Generation(directory, old_generation.number + 1)
        try:
            if identity := ReplicaIdentity.read(directory):
                _, entries = old_generation.open(verify_derived=False)
                identity.advance_position(entries).write(directory)
            write_next_checkpoint(old_generation, new_generation.checkpoint_path)
            create_log(new_generation.log_path)
            new_generation.make_current()
        finally:
            remove_stale_generations(directory)
