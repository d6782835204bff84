"""File checksums, and JSON metadata files that contain their own checksum."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from nodekin_graph.errors import StateError, quote_value


class _FormatHeader(msgspec.Struct):
    format: int


def compute_checksum(path: Path) -> str:
    """Returns the XXH3 hash of a file. It detects corruption at memory speed, but is not a signature."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()


def compute_checksums(directory: Path) -> dict[str, str]:
    """Returns the checksum of each file directly in `directory`, by file name in sorted order."""
    return {path.name: compute_checksum(path) for path in sorted(directory.iterdir()) if path.is_file()}


def verify_checksums(directory: Path, checksums: dict[str, str], remedy: str) -> None:
    """Raises StateError, whose message ends with `remedy`, if a file in `checksums` is missing or differs.

    A name with a directory part counts as missing, so that no file outside `directory` is read.
    """
    for name, expected_checksum in checksums.items():
        path = directory / name
        if Path(name).name != name or not path.is_file():
            raise StateError(f"{path} is missing; {remedy}")
        if (checksum := compute_checksum(path)) != expected_checksum:
            raise StateError(
                f"{path} is damaged: its checksum is {checksum}, expected {quote_value(expected_checksum)}; "
                f"{remedy}"
            )


def require_regular_files(directory: Path) -> None:
    """Raises StateError if `directory` contains a special file, or a symbolic link that points outside it.

    With such a link, an untrusted directory could make this process read or write any file.
    """
    for entry in os.scandir(directory):
        path = Path(entry.path)
        if entry.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(directory.resolve()):
            raise StateError(
                f"{path} is a link that points outside {directory}; replace it with a copy of its target"
            )
        if not entry.is_file() and not entry.is_dir() and os.path.lexists(path):
            raise StateError(f"{path} is not a plain file or a directory; remove it")


@contextmanager
def wrap_corruption_errors(path: Path) -> Iterator[None]:
    """Converts errors from parsing the files at `path` to StateError.

    Use it after verifying their checksums: a file that is invalid despite its checksum has been altered.
    """
    try:
        yield
    except StateError, OSError, MemoryError:
        raise
    except Exception as error:  # the libraries' errors share no base class
        cause = str(error).strip().partition("\n")[0][-300:] or type(error).__name__
        raise StateError(f"{path} is damaged or altered ({cause}); restore it from a backup") from error


def _compute_metadata_checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(fields, order="sorted"))


def write_metadata(path: Path, metadata: msgspec.Struct) -> None:
    """Writes `metadata` as JSON, with an additional `checksum` key that covers all other keys."""
    fields = msgspec.json.decode(msgspec.json.encode(metadata))
    content = msgspec.json.encode(fields | {"checksum": _compute_metadata_checksum(fields)})
    path.write_bytes(msgspec.json.format(content, indent=1) + b"\n")


def read_metadata[Metadata](
    path: Path, type: type[Metadata], newest_format: int, checksum_required_from: int = 3
) -> Metadata:
    """Reads a JSON file that `write_metadata` wrote, verifies its checksum, and converts it to `type`.

    Only a file whose format is below `checksum_required_from` may lack the checksum. Raises StateError if the
    file is missing or damaged, if its format is above `newest_format`, or if its directory fails
    `require_regular_files`.
    """
    if not path.is_file():
        raise StateError(f"{path} is missing; restore it from a backup")
    require_regular_files(path.parent)
    try:
        fields = msgspec.json.decode(path.read_bytes())
        file_format = msgspec.convert(fields, _FormatHeader).format
        if file_format > newest_format:
            raise StateError(
                f"{path} has format {file_format}, newer than format {newest_format}, the newest that this "
                "version reads; upgrade nodekin"
            )
        if "checksum" in fields:
            expected_checksum = fields.pop("checksum")
            if (checksum := _compute_metadata_checksum(fields)) != expected_checksum:
                raise StateError(
                    f"{path} is damaged: its checksum is {checksum}, expected "
                    f"{quote_value(expected_checksum)}; restore it from a backup"
                )
        elif file_format >= checksum_required_from:
            raise StateError(
                f"{path} is damaged: it has no checksum, which format {file_format} requires; "
                "restore it from a backup"
            )
        return msgspec.convert(fields, type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StateError(f"{path} is damaged: {error}; restore it from a backup") from None
