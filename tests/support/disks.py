"""Fills a file system. It imports little, because scripts in subprocesses use it too."""

from contextlib import suppress


def fill_file_system(directory):
    """Appends to the file `filler` in `directory` until no space is left."""
    with (directory / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
