"""Writes files and directories atomically, and checks that an output path may be replaced."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nodekin_graph.errors import StateError, format_list

STORE_FILE = "store.json"
PRIVATE_DIRECTORY_MODE = 0o700
PRIVATE_FILE_MODE = 0o600


def fsync_path(path: Path) -> None:
    """Flushes one file or directory to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def restrict_to_owner(path: Path) -> None:
    """Makes one file or directory private, unless another user owns it or its file system has no modes."""
    try:
        if not path.is_symlink():
            path.chmod(PRIVATE_DIRECTORY_MODE if path.is_dir() else PRIVATE_FILE_MODE)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.ENOENT):
            raise


@contextmanager
def create_scratch_directory(target: Path) -> Iterator[Path]:
    """Yields a temporary directory on the file system of `target`, and removes it on exit."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as directory:
        yield Path(directory)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory. On success it is synced and replaces `target`."""
    target = target.resolve()
    with create_scratch_directory(target) as scratch_directory:
        temporary_path = scratch_directory / target.name
        yield temporary_path
        for path in (*temporary_path.rglob("*"), temporary_path):
            fsync_path(path)
        if target.is_dir() and any(target.iterdir()):  # rename cannot replace a non-empty directory
            replaced_path = Path(tempfile.mkdtemp(prefix=f".{target.name}.replaced-", dir=target.parent))
            target.replace(replaced_path)
            temporary_path.replace(target)
            shutil.rmtree(replaced_path)
        else:
            temporary_path.replace(target)
        fsync_path(target.parent)


def require_replaceable(directory: Path, allowed_names: set[str], content_name: str) -> None:
    """Raises StateError if the output `directory` is a file, or has an entry outside `allowed_names`.

    `content_name`, such as "model", names the directory's content in the error message.
    """
    if not directory.exists():
        return
    if not directory.is_dir():
        raise StateError(
            f"{directory} is a file, expected a directory; "
            f"choose a new or empty directory for the {content_name}"
        )
    if unexpected_names := sorted({path.name for path in directory.iterdir()} - allowed_names):
        raise StateError(
            f"{directory} contains files that are not part of a {content_name} "
            f"({format_list(unexpected_names, 3)}); choose a new or empty directory"
        )


def require_outside_stores(target: Path) -> None:
    """Raises StateError if `target` is inside a store.

    A store verifies every file of a checkpoint, and removes a checkpoint with everything in it.
    """
    for directory in target.resolve().parents:
        if (directory / STORE_FILE).is_file() and any(directory.glob("checkpoint-*")):
            raise StateError(f"{target} is inside the store {directory}; choose an output path outside it")
