"""The number of compute threads of a process. It imports no library that starts a thread pool."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from nodekin_graph.errors import InputError, quote_value

THREADS_VARIABLE = "NODEKIN_THREADS"
MAX_THREADS = 1024
# Arrow, FAISS and torch follow OMP_NUM_THREADS. So does BLAS, unless one of _BLAS_VARIABLES is set.
_POOL_VARIABLES = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Idle threads must sleep: a spinning thread consumes the CPU quota, or the core of the thread it waits for.
_WAIT_POLICY = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
_PROCESS_DIRECTORY = Path("/proc/self")


def get_thread_count() -> int:
    """Returns $NODEKIN_THREADS if it is set, else the CPUs that the affinity mask and the cgroups allow."""
    if not (text := os.environ.get(THREADS_VARIABLE)):
        return math.ceil(min(os.process_cpu_count() or 1, read_cpu_quota(_PROCESS_DIRECTORY)))
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise InputError(
            f"${THREADS_VARIABLE} must be an integer from 1 to {MAX_THREADS}, got {quote_value(text)}"
        )
    return int(text)


def make_thread_environment(thread_count: int) -> dict[str, str]:
    """Returns the environment variables that limit every thread pool of a process to `thread_count`."""
    return dict.fromkeys((THREADS_VARIABLE, *_POOL_VARIABLES, *_BLAS_VARIABLES), str(thread_count))


def configure_thread_pools(thread_count: int | None) -> None:
    """Sizes the pools of this process and its children. Call it before numpy, Arrow or torch is imported.

    Without a `thread_count`, a library's variable that is already set keeps its value.
    """
    if thread_count:
        os.environ.update(make_thread_environment(thread_count))
    elif (thread_limit := get_thread_count()) < (os.process_cpu_count() or 1):
        # Only under a quota: otherwise torch's default, the number of physical cores, is better.
        for name in _POOL_VARIABLES:
            os.environ.setdefault(name, str(thread_limit))
    for name, value in _WAIT_POLICY.items():
        os.environ.setdefault(name, value)


def read_cpu_quota(process_directory: Path) -> float:
    """Returns the lowest quota, in CPUs, of a process's cgroups and their ancestors; or infinity.

    `process_directory` is its directory in /proc. loky and joblib read only the root cgroup, which
    misses the quota of a systemd unit, or of a container that has no cgroup namespace.
    """
    with suppress(OSError, ValueError):  # no procfs, or one with another format
        return min(map(_read_cgroup_quota, _find_cgroup_directories(process_directory)), default=math.inf)
    return math.inf


def _find_cgroup_directories(process_directory: Path) -> Iterator[Path]:
    """Yields the directories of the process's v2 cgroup, its v1 `cpu` cgroup and their mounted ancestors."""
    path_by_filesystem = {}
    for line in os.fsdecode((process_directory / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            path_by_filesystem["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((process_directory / "mountinfo").read_bytes()).splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        if cgroup := path_by_filesystem.get(filesystem_fields.partition(" ")[0]):
            root, mount_point = map(_unescape_path, mount_fields.split()[3:5])
            if cgroup.is_relative_to(root) and ".." not in (relative_path := cgroup.relative_to(root)).parts:
                yield from (
                    Path(mount_point, ancestor) for ancestor in (relative_path, *relative_path.parents)
                )


def _unescape_path(text: str) -> str:
    """Decodes the octal escapes with which mountinfo writes spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _read_cgroup_quota(directory: Path) -> float:
    """Returns infinity for a cgroup with no CPU controller or no quota (`max` in v2, -1 in v1)."""
    for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((directory / name).read_text() for name in file_names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf
