"""Accesses local paths and URIs such as s3://BUCKET/KEY through pyarrow, and publishes an export there."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from nodekin_graph.errors import InputError, StateError
from nodekin_graph.files import atomic
from nodekin_tables.config import is_uri

_MARKER_FILE = "_SUCCESS"  # written last, so it shows that an export is complete
_MARKER_CONTENT = b"nodekin export"
_STAGING_PREFIX = "_partial"
_EXPORT_ENTRY = re.compile(r"part-\d+\.parquet|_SUCCESS|_partial-[0-9a-f]{16}")


class StorageLocation(NamedTuple):
    """A file or a directory in a local or remote filesystem."""

    filesystem: fs.FileSystem
    path: str

    @classmethod
    def from_uri(cls, uri: str) -> StorageLocation:
        """Parses a URI or a local path."""
        if not is_uri(uri):
            return cls(fs.LocalFileSystem(), str(Path(uri).resolve()))
        try:
            filesystem, path = fs.FileSystem.from_uri(uri)
        except pa.ArrowException:  # neither its message nor the URI is shown, since they may hold credentials
            raise InputError(
                f"invalid {uri.partition(':')[0]}:// URI; expected a form such as s3://BUCKET/KEY"
            ) from None
        return cls(filesystem, path.rstrip("/"))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.filesystem.type_name}://{self.path}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def get_file_type(self) -> fs.FileType:
        """Returns whether this is a file, a directory or absent. It queries the filesystem on each call."""
        return self.filesystem.get_file_info(self.path).type

    def join_path(self, name: str) -> StorageLocation:
        """Returns the entry `name` of this directory."""
        return self._replace(path=f"{self.path}/{name}")

    def list_names(self) -> list[str]:
        """Returns the names of the entries of this directory, or an empty list if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return [entry.base_name for entry in self.filesystem.get_file_info(selector)]

    def download(self, directory: Path) -> Path:
        """Returns a local path with this content. A remote file or directory is copied into `directory`."""
        if self.is_local:
            return Path(self.path)
        file_type = self.get_file_type()
        if file_type == fs.FileType.NotFound:
            raise InputError(f"{self}: no such file")
        local_path = directory / secrets.token_hex(4) / PurePosixPath(self.path).name
        (local_path if file_type == fs.FileType.Directory else local_path.parent).mkdir(parents=True)
        fs.copy_files(self.path, str(local_path), self.filesystem)
        return local_path


def require_output_directory(output: StorageLocation) -> None:
    """Raises StateError unless `output` is absent or empty, or holds only an earlier export."""
    if output.is_local:
        atomic.require_outside_stores(Path(output.path))
    if output.get_file_type() == fs.FileType.File or not _is_empty_or_export(output):
        raise StateError(
            f"{output} exists and is not an earlier export; pass a new or empty directory as --out"
        )


def _is_empty_or_export(output: StorageLocation) -> bool:
    names = output.list_names()
    if not all(map(_EXPORT_ENTRY.fullmatch, names)):
        return False
    staging_directories = [output.join_path(name) for name in names if name.startswith(_STAGING_PREFIX)]
    # An export that was interrupted while publishing has its marker only in its staging directory.
    return len(staging_directories) == len(names) or any(map(_has_marker, [output, *staging_directories]))


@contextmanager
def publish_partitions(output: StorageLocation) -> Iterator[tuple[StorageLocation, list[str]]]:
    """Yields a staging directory and an empty list, to which the caller adds the names of the files to keep.

    If the block succeeds, those files replace the content of `output`, as `part-NNNNN.parquet`. Other files
    in the staging directory are discarded: a task that runs twice writes two.
    """
    require_output_directory(output)
    file_names: list[str] = []
    if output.is_local:
        with atomic.write_atomically(Path(output.path)) as temporary_path:
            staging_directory = StorageLocation.from_uri(str(temporary_path.parent))
            yield staging_directory, file_names
            temporary_path.mkdir()
            _move_partition_files(
                staging_directory, file_names, StorageLocation.from_uri(str(temporary_path))
            )
        return
    staging_directory = output.join_path(f"{_STAGING_PREFIX}-{secrets.token_hex(8)}")
    _write_marker(staging_directory)
    try:
        yield staging_directory, file_names
        _replace_remote_export(staging_directory, file_names, output)
    except BaseException:
        # If `output` has partition files but no marker, the staging marker must stay to identify them.
        with suppress(OSError):
            if _has_marker(output) or all(name.startswith(_STAGING_PREFIX) for name in output.list_names()):
                output.filesystem.delete_dir(staging_directory.path)
        raise


def _replace_remote_export(
    staging_directory: StorageLocation, file_names: list[str], output: StorageLocation
) -> None:
    """Replaces the partition files in `output` with the `file_names` of `staging_directory`.

    Object stores have no atomic rename, so the marker is deleted first and written last.
    """
    for name in sorted(output.list_names()):  # the marker sorts before the partition files
        if name.startswith("part-") or name == _MARKER_FILE:
            output.filesystem.delete_file(output.join_path(name).path)
    _move_partition_files(staging_directory, file_names, output)
    for name in output.list_names():
        if name.startswith(_STAGING_PREFIX):  # including those of exports that were killed
            output.filesystem.delete_dir(output.join_path(name).path)


def _move_partition_files(
    staging_directory: StorageLocation, file_names: list[str], output: StorageLocation
) -> None:
    for index, name in enumerate(file_names):
        destination = output.join_path(f"part-{index:05d}.parquet")
        output.filesystem.move(staging_directory.join_path(name).path, destination.path)
    _write_marker(output)


def _has_marker(directory: StorageLocation) -> bool:
    marker = directory.join_path(_MARKER_FILE)
    if marker.get_file_type() != fs.FileType.File:
        return False
    with marker.filesystem.open_input_stream(marker.path) as file:
        return bool(file.read(len(_MARKER_CONTENT)) == _MARKER_CONTENT)


def _write_marker(directory: StorageLocation) -> None:
    with directory.filesystem.open_output_stream(directory.join_path(_MARKER_FILE).path) as file:
        file.write(_MARKER_CONTENT)
