"""Writes the chunks of a `Dump` stream to a directory, atomically."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Self

from nodekin.errors import InvalidArgumentError, ServerError
from nodekin_protos import nodekin_pb2 as pb

_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class DumpWriter:
    """A context manager that renames a private temporary directory to the output directory on success."""

    def __init__(self, output_directory: str | os.PathLike[str]) -> None:
        self.position = 0  # of the dump, in the store's log
        self._output_directory = directory = Path(output_directory).expanduser().resolve()
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InvalidArgumentError(
                f"{output_directory} exists and is not an empty directory; "
                "choose a new or empty directory for the dump"
            )

    def __enter__(self) -> Self:
        parent, name = self._output_directory.parent, self._output_directory.name
        parent.mkdir(parents=True, exist_ok=True)
        self._temporary_directory = Path(tempfile.mkdtemp(prefix=f".{name}.partial-", dir=parent))
        return self

    def write_chunk(self, chunk: pb.DumpReply) -> None:
        """Appends `chunk` to its file."""
        if not _FILE_NAME.fullmatch(chunk.name):
            raise ServerError(f"the dump has a file named {chunk.name!r:.100}; expected a plain file name")
        with (self._temporary_directory / chunk.name).open("ab") as file:
            file.write(chunk.data)
        self.position = chunk.position

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                for path in (*self._temporary_directory.iterdir(), self._temporary_directory):
                    _sync_path(path)
                if self._output_directory.exists():
                    self._output_directory.rmdir()  # Windows cannot rename onto an empty directory.
                self._temporary_directory.rename(self._output_directory)
                _sync_path(self._output_directory.parent)
        finally:
            shutil.rmtree(self._temporary_directory, ignore_errors=True)


def _sync_path(path: Path) -> None:
    """Flushes a file, or on POSIX a directory, to disk."""
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
