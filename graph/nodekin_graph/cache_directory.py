"""A cache directory that no other user can write, for libraries whose default location is not writable."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def open_private_directory(path: Path) -> Path:
    """Creates or opens a directory that only this user can access, and returns a path that stays bound to it.

    Raises OSError if `path` is a symbolic link, has another owner, or grants access to other users.
    """
    with suppress(FileExistsError):
        path.mkdir(mode=0o700, parents=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    stat_result = os.fstat(descriptor)
    if stat_result.st_uid != os.geteuid() or stat.S_IMODE(stat_result.st_mode) & 0o777 != 0o700:
        os.close(descriptor)
        raise PermissionError(
            f"{path} has owner {stat_result.st_uid} and mode {stat.S_IMODE(stat_result.st_mode):o}, "
            f"expected owner {os.geteuid()} and mode 700"
        )
    with suppress(OSError):  # systemd-tmpfiles does not clean a locked directory
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    # The descriptor stays open, because a user who can write the parent could replace `path` after the check.
    bound_path = Path(f"/proc/self/fd/{descriptor}")
    return bound_path if bound_path.is_dir() else path


def _list_candidate_directories() -> Iterator[Path]:
    with suppress(RuntimeError):  # the user has no home directory
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nodekin")
    with suppress(FileNotFoundError):  # no temporary directory is writable
        yield Path(tempfile.gettempdir(), f"nodekin-cache-{os.geteuid()}")


@cache
def find_cache_directory() -> Path | None:
    """Returns a private directory under the user's cache directory or else the temporary one, or None."""
    for candidate in _list_candidate_directories():
        with suppress(OSError):
            if candidate.is_absolute() and os.access(directory := open_private_directory(candidate), os.W_OK):
                return directory
    return None
