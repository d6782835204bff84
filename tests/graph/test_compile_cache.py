"""Compiled functions where numba's usual cache directories are unusable.

A file in place of a directory makes it unusable for root too.
"""

import os
import stat
import subprocess
import sys

import pytest

from nodekin_graph.cache_directory import open_private_directory

MODULE = """
from nodekin_graph.arrays import jit

@jit
def increment(value):
    return value + {step}
"""
PROGRAM = "from kernel import increment; print(increment(1), sum(increment.stats.cache_hits.values()))"
CACHE_NAME = f"nodekin-cache-{os.geteuid()}"


@pytest.fixture
def run_kernel(tmp_path):
    """Returns a function that returns the kernel's result and its number of cache hits, in a new process."""
    (tmp_path / "kernel.py").write_text(MODULE.format(step=1))
    (tmp_path / "__pycache__").touch()
    (tmp_path / "tmp").mkdir()
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": os.devnull, "TMPDIR": str(tmp_path / "tmp")}

    def run_program(prelude="", **variables):
        command = [sys.executable, "-c", f"{prelude}\n{PROGRAM}"]
        return tuple(
            map(int, subprocess.check_output(command, cwd=tmp_path, env=environment | variables).split())
        )

    return run_program


def test_the_fallback_cache_is_private_and_is_reused(run_kernel, tmp_path):
    assert [run_kernel(), run_kernel()] == [(2, 0), (2, 1)]
    assert stat.S_IMODE((tmp_path / "tmp" / CACHE_NAME).stat().st_mode) == 0o700


def test_a_cache_that_others_can_write_is_neither_read_nor_written(run_kernel, tmp_path):
    run_kernel()
    (cache_directory := tmp_path / "tmp" / CACHE_NAME).chmod(0o777)
    previous_mtimes = {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*")}
    assert run_kernel() == (2, 0)
    assert {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*")} == previous_mtimes


def test_a_failed_cache_write_neither_raises_nor_restores_stale_code(run_kernel, tmp_path):
    """The file size limit admits numba's index file and not its data file, as a nearly full disk can."""
    run_kernel()
    (tmp_path / "kernel.py").write_text(MODULE.format(step=5))
    assert run_kernel("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))") == (6, 0)
    assert run_kernel() == (6, 0)


def test_a_symbolic_link_or_another_users_directory_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "target").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to("target")
    with pytest.raises(OSError, match="link"):
        open_private_directory(tmp_path / "link")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match=f"has owner {os.getuid()} and mode 700, expected owner"):
        open_private_directory(tmp_path / "target")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/fd")
def test_a_directory_that_is_replaced_after_the_check_is_not_used(tmp_path):
    directory = open_private_directory(tmp_path / "cache")
    (directory / "original").touch()
    (tmp_path / "cache").rename(tmp_path / "moved")
    (tmp_path / "cache" / "replacement").mkdir(parents=True)
    assert [path.name for path in directory.iterdir()] == ["original"]
