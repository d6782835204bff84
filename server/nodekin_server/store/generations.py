"""A store's directory: numbered pairs of a checkpoint and its log, the store.json file, and a lock file."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from nodekin_graph.errors import StateError
from nodekin_graph.files import atomic
from nodekin_graph.files.checksums import read_metadata, wrap_corruption_errors, write_metadata
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import is_model
from nodekin_server.checkpoint.metadata import STORE_FORMAT
from nodekin_server.checkpoint.reader import Checkpoint, read_checkpoint_metadata
from nodekin_server.codec.changes import decode_logged_change
from nodekin_server.mutable_graph.graph import MutableGraph
from nodekin_server.mutable_graph.stream_state import StreamState
from nodekin_server.wal.entry import LogEntry
from nodekin_server.wal.replica_identity import REPLICA_FILE
from nodekin_server.wal.sqlite import read_log

LOCK_FILE = "lock"
SCRATCH_NAME = "draft"  # The base name of the directory in which a checkpoint is built.
# Matches the files of any generation, and the temporary directories that a crash can leave.
_REMOVABLE_NAME = re.compile(
    r"(checkpoint|log)-(?P<generation>\d+)(\.sqlite(-wal|-shm|-journal)?|\.head)?"
    rf"|\.({SCRATCH_NAME}|(store|replica)\.json)\.partial-\w+"
)


class StoreMetadata(Struct, frozen=True, kw_only=True):
    """The contents of store.json."""

    format: int  # At most the format of the current checkpoint, whose metadata has the exact one.
    generation: int


@dataclass(frozen=True)
class Generation:
    """One checkpoint of the store in `directory`, with the log of the writes that followed it."""

    directory: Path
    number: int

    @classmethod
    def read_current(cls, directory: Path) -> Generation:
        """Returns the generation that store.json names. Raises `StateError` if `directory` is not a store."""
        if is_store(directory):
            metadata = read_metadata(directory / atomic.STORE_FILE, StoreMetadata, STORE_FORMAT)
            return cls(directory, metadata.generation)
        if not directory.exists():
            raise StateError(f"{directory} is not a store: no such directory")
        cause = "it is a model" if is_model(directory) else f"it has no {atomic.STORE_FILE}"
        raise StateError(f"{directory} is not a store: {cause}; `nodekin build` creates a store")

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / f"checkpoint-{self.number:06d}"

    @property
    def log_path(self) -> Path:
        return self.directory / f"log-{self.number:06d}.sqlite"

    def open(self, verify_derived: bool = True) -> tuple[Checkpoint, list[LogEntry]]:
        """Returns the verified checkpoint and log entries. See `Checkpoint.open` for `verify_derived`."""
        checkpoint = Checkpoint.open(self.checkpoint_path, verify_derived)
        return checkpoint, read_log(self.log_path, checkpoint.metadata.position, checkpoint.metadata.format)

    def make_current(self) -> None:
        """Switches the store to this checkpoint and log together, by atomically replacing store.json.

        It also restricts the permissions of the store's files to their owner.
        SQLite gives the -wal and -shm files that it creates later the mode of their log.
        """
        store_format = read_checkpoint_metadata(self.checkpoint_path).format
        (self.directory / LOCK_FILE).touch()  # A read-only server may be unable to create it.
        top_level_paths = [self.directory / name for name in list_store_files(self.directory)]
        for path in (self.directory, *top_level_paths, *self.checkpoint_path.rglob("*")):
            atomic.restrict_to_owner(path)
        with atomic.write_atomically(self.directory / atomic.STORE_FILE) as temporary_path:
            write_metadata(temporary_path, StoreMetadata(format=store_format, generation=self.number))
            atomic.restrict_to_owner(temporary_path)


def is_store(directory: Path) -> bool:
    """Returns whether `directory` has a store.json. Raises `StateError` if this user may not open it."""
    if directory.is_dir() and not os.access(directory, os.X_OK, effective_ids=True):
        raise StateError(
            f"{directory} belongs to user {directory.stat().st_uid}, and user {os.geteuid()} may not open "
            f"it; run as its owner, or change the owner with `chown -R {os.geteuid()}`"
        )
    return (directory / atomic.STORE_FILE).is_file()


def list_store_files(directory: Path) -> set[str]:
    """Returns the names of the files and subdirectories in `directory` that belong to a store."""
    fixed_names = (atomic.STORE_FILE, LOCK_FILE, REPLICA_FILE)
    names = (path.name for path in directory.iterdir())
    return {name for name in names if name in fixed_names or _REMOVABLE_NAME.fullmatch(name)}


def remove_stale_generations(directory: Path) -> None:
    """Removes temporary files and every generation but the current one. Requires the exclusive store lock."""
    current_number = Generation.read_current(directory).number
    for path in list(directory.iterdir()):
        if (match := _REMOVABLE_NAME.fullmatch(path.name)) and int(
            match["generation"] or -1
        ) != current_number:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)  # An exiting process may still be writing there.
            else:
                path.unlink(missing_ok=True)


@contextmanager
def lock_store(directory: Path, read_only: bool = False) -> Iterator[None]:
    """Holds the store's lock: exclusively, or if `read_only`, shared with other readers. It never blocks.

    It calls `flock` directly, because the shared locks of filelock and fasteners need a writable file.
    """
    if (descriptor := _open_lock_file(directory, read_only)) is None:
        yield
        return
    with os.fdopen(descriptor, "rb") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if read_only else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateError(
                f"{directory} is in use: a server, an open LocalClient or a nodekin command holds its lock"
            ) from None
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a forked child has the descriptor.


def _open_lock_file(directory: Path, read_only: bool) -> int | None:
    """Returns the file's descriptor, or None if `read_only` and the file is absent and cannot be created."""
    path = directory / LOCK_FILE
    access_mode = os.O_RDONLY if read_only else os.O_RDWR
    try:
        return os.open(path, access_mode | os.O_CREAT | os.O_NOFOLLOW, atomic.PRIVATE_FILE_MODE)
    except OSError as error:
        if not read_only and error.errno == errno.EROFS:
            raise StateError(
                f"{directory} is on a read-only file system; serve it with --read-only"
            ) from None
        if not read_only or os.path.lexists(path):
            raise
        return None  # A writer would have created the file, so none holds the lock.


def read_with_retry[Result](directory: Path, read_generation: Callable[[Generation], Result]) -> Result:
    """Calls `read_generation` on the current generation without a lock, and retries after a switch.

    A server removes a generation only after replacing it, so a read is valid if its generation is current.
    """
    while True:
        generation = Generation.read_current(directory)
        try:
            result = read_generation(generation)
        except StateError, OSError:
            if Generation.read_current(directory) == generation:
                raise
        else:
            if Generation.read_current(directory) == generation:
                return result


def read_current_contents(generation: Generation) -> tuple[Checkpoint, Graph, StreamState, int]:
    """Returns the checkpoint, the graph and stream state after the last logged write, and its position.

    It reads no derived file.
    """
    checkpoint, entries = generation.open(verify_derived=False)
    with wrap_corruption_errors(checkpoint.directory):
        graph, stream_state = checkpoint.read_graph(), checkpoint.read_stream_state()
    if not entries:
        return checkpoint, graph, stream_state, checkpoint.metadata.position
    mutable_graph = MutableGraph.from_graph(graph, stream_state)
    del graph  # Frees the edge arrays before `to_graph` allocates new ones.
    for position, action, payload in entries:
        mutable_graph.apply_change(decode_logged_change(action, payload, mutable_graph.schema), position)
    return checkpoint, mutable_graph.to_graph(), mutable_graph.to_stream_state(), entries[-1].position


def read_current_graph(generation: Generation) -> tuple[Checkpoint, Graph, int]:
    """Returns the checkpoint, the current graph, and the position of the last write."""
    checkpoint, graph, _, position = read_current_contents(generation)
    return checkpoint, graph, position
