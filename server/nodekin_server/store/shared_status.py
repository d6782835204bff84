"""The status that the workers of one server exchange through shared memory.

Each field is written by only one process, and is read without a lock.
"""

import mmap
import os
from pathlib import Path
from typing import NamedTuple

from nodekin_graph.files import atomic

MAX_WORKERS = 128
# The memory holds the writer's int64 fields, two int64 fields for each worker, and then the text fields.
_WRITER_FIELD_COUNT = 4
_INTEGER_BYTES = 8 * (_WRITER_FIELD_COUNT + 2 * MAX_WORKERS)
_TEXT_FIELD_COUNT = 3
_TEXT_FIELD_BYTES = 2000
_TOTAL_BYTES = _INTEGER_BYTES + _TEXT_FIELD_COUNT * _TEXT_FIELD_BYTES


def allocate_file(path: Path, byte_count: int) -> None:
    """Creates a file for a shared mapping and reserves its space, so a full disk cannot cause SIGBUS."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, atomic.PRIVATE_FILE_MODE)
    try:
        os.posix_fallocate(descriptor, 0, byte_count)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


class FollowerProgress(NamedTuple):
    """The generation and the refreshed log position of one follower."""

    generation_number: int
    refreshed_position: int


class _IntegerField:
    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, status: SharedStatus, _: type) -> int:
        return status.integers[self._index]

    def __set__(self, status: SharedStatus, value: int) -> None:
        status.integers[self._index] = value


class _TextField:
    """NUL-padded UTF-8 text. A longer value is truncated."""

    def __init__(self, index: int) -> None:
        start = _INTEGER_BYTES + index * _TEXT_FIELD_BYTES
        self._byte_range = slice(start, start + _TEXT_FIELD_BYTES)

    def __get__(self, status: SharedStatus, _: type) -> str:
        return status.memory[self._byte_range].partition(b"\0")[0].decode(errors="ignore")

    def __set__(self, status: SharedStatus, text: str) -> None:
        content = text.encode(errors="replace")[:_TEXT_FIELD_BYTES]
        status.memory[self._byte_range] = content.ljust(_TEXT_FIELD_BYTES, b"\0")


class SharedStatus:
    """The writer's status and the followers' progress, mapped from `path`; with no path, private memory."""

    position = _IntegerField(0)  # The position of the last write in the local log.
    generation = _IntegerField(1)
    flush_position = _IntegerField(2)  # A caller waits for every worker to refresh up to this position.
    is_stale = _IntegerField(3)  # 1 while a replica lacks writes that it cannot get, or has diverged.
    stale_reason = _TextField(0)
    log_warning = _TextField(1)  # Set while a replica has no usable connection to its shared log.
    checkpoint_warning = _TextField(2)  # Set from a failed checkpoint until the next generation.

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            self.memory = mmap.mmap(-1, _TOTAL_BYTES)
        else:
            allocate_file(path, _TOTAL_BYTES)
            with path.open("r+b") as file:
                self.memory = mmap.mmap(file.fileno(), _TOTAL_BYTES)
        self.integers = memoryview(self.memory)[:_INTEGER_BYTES].cast("q")

    def reset_writer_status(self, position: int, generation_number: int) -> None:
        """Publishes the status of a writer that has just started, and clears its predecessor's warnings."""
        self.position = position
        self.generation = generation_number
        self.log_warning = self.checkpoint_warning = ""

    def mark_stale(self, reason: str) -> None:
        """Makes every worker reject calls with the message `reason`."""
        self.stale_reason = reason  # It is set first and never cleared, because readers take no lock.
        self.is_stale = True

    def report_progress(self, slot: int, generation_number: int, refreshed_position: int) -> None:
        """Publishes the progress of the follower in `slot`."""
        index = _WRITER_FIELD_COUNT + 2 * slot
        self.integers[index + 1] = refreshed_position
        self.integers[index] = generation_number  # written last, because 0 marks an unused slot

    def release_slot(self, slot: int) -> None:
        """Marks `slot` as unused, so that the writer no longer waits for its follower."""
        self.report_progress(slot, 0, 0)

    def get_followers(self) -> list[FollowerProgress]:
        """Returns the progress of each running follower."""
        progress_fields = self.integers[_WRITER_FIELD_COUNT:].tolist()
        return [
            FollowerProgress(*pair) for pair in zip(progress_fields[::2], progress_fields[1::2]) if pair[0]
        ]
