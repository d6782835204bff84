"""CPU quotas in copies of the kernel's files, and the thread pools of a command."""

import json
import math
import os
import re
import subprocess
import sys

import pytest

from nodekin_graph import threads
from nodekin_graph.errors import InputError
from tests.graph.sentence_model.variants import DIRECTORY

V2_MOUNT = "30 1 0:26 {root} {directory}/cgroup\\040v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1_MOUNTS = (
    "31 1 0:27 {root} {directory}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 1 0:28 {root} {directory}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 1 0:29 / {directory}/unified rw - cgroup2 cgroup2 rw\n"
)


def write_cgroups(directory, membership, mounts, root, quota_by_path):
    """Writes /proc/self's files into `directory`, and each quota in both versions' formats."""
    (directory / "cgroup").write_text(membership)
    other_mount = "22 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
    (directory / "mountinfo").write_text(other_mount + mounts.format(root=root, directory=directory))
    for path, quota in quota_by_path.items():
        v1_directory, v2_directory = directory / "cpu,cpuacct" / path, directory / "cgroup v2" / path
        v1_directory.mkdir(parents=True, exist_ok=True)
        v2_directory.mkdir(parents=True, exist_ok=True)
        (v1_directory / "cpu.cfs_quota_us").write_text(f"{int(quota * 50_000) if quota else -1}\n")
        (v1_directory / "cpu.cfs_period_us").write_text("50000\n")
        (v2_directory / "cpu.max").write_text(f"{int(quota * 100_000) if quota else 'max'} 100000\n")


@pytest.mark.parametrize(
    ("membership", "mounts"),
    [("0::{}\n", V2_MOUNT), ("4:cpu,cpuacct:{}\n3:cpuset:/other\n0::/other\n", V1_MOUNTS)],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize(
    ("cgroup", "root", "quota_by_path", "expected"),
    [
        pytest.param("/", "/", {"": 1.5}, 1.5, id="cgroup namespace"),
        pytest.param("/docker/a", "/docker/a", {"": 3}, 3, id="subtree mounted"),
        pytest.param("/pods/a/b", "/pods/a", {"": 3, "b": 2}, 2, id="below a mounted subtree"),
        pytest.param("/a/b:c", "/", {"a": 8, "a/b:c": 0.5}, 0.5, id="leaf quota is lowest"),
        pytest.param("/a/b/c", "/", {"a": 2, "a/b": None, "a/b/c": 4}, 2, id="ancestor's quota is lowest"),
        pytest.param("/a/b", "/", {"a": 2}, 2, id="controller not delegated"),
        pytest.param("/a", "/", {"a": None, "sibling": 1}, math.inf, id="no quota"),
        pytest.param("/a", "/b", {"": 1}, math.inf, id="another subtree mounted"),
        pytest.param("/../a", "/", {"": 1}, math.inf, id="outside the namespace"),
    ],
)
def test_the_quota_is_the_lowest_among_the_ancestors(
    membership, mounts, cgroup, root, quota_by_path, expected, tmp_path
):
    write_cgroups(tmp_path, membership.format(cgroup), mounts, root, quota_by_path)
    assert threads.read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(0.2, 1), (2.5, 3), (100, 64), (None, 64)])
def test_the_thread_count_is_the_quota_rounded_up(quota, expected, tmp_path, monkeypatch):
    write_cgroups(tmp_path, "0::/\n", V2_MOUNT, "/", {"": quota})
    monkeypatch.setattr(threads, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert threads.get_thread_count() == expected


def test_a_system_without_procfs_has_no_quota(tmp_path):
    assert threads.read_cpu_quota(tmp_path / "absent") == math.inf


@pytest.mark.parametrize("text", ["0", "-1", "two", "1025"])
def test_an_invalid_thread_variable_is_rejected(text, monkeypatch):
    monkeypatch.setenv("NODEKIN_THREADS", text)
    with pytest.raises(InputError, match=f"NODEKIN_THREADS must be an integer from 1 to 1024, got '{text}'"):
        threads.get_thread_count()


# Runs a command that fails on its missing store, then reads the size of each library's pool.
POOL_PROGRAM = """
import contextlib, json, os, pathlib, sys
from nodekin_cli.main import main
from nodekin_graph import threads
threads._PROCESS_DIRECTORY = pathlib.Path.cwd()
assert "numpy" not in sys.modules
with contextlib.suppress(SystemExit):
    main()
import faiss, pyarrow, threadpoolctl, tokenizers, torch
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.threads import get_thread_count
TextModel.from_name(os.environ["TEXT_MODEL"])
sizes = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
sizes |= {"torch": torch.get_num_threads(), "faiss": faiss.omp_get_max_threads()}
sizes["nodekin"] = get_thread_count()
print(json.dumps(sizes | {"arrow": pyarrow.cpu_count(), "tokenizers": tokenizers.get_max_threads()}))
"""


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="every pool has one thread on one CPU")
@pytest.mark.parametrize(
    ("options", "quota", "variables"),
    [([], 1, {}), (["--threads", "1"], None, {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"})],
    ids=["quota", "option"],
)
def test_every_pool_of_a_command_is_limited(options, quota, variables, tmp_path):
    write_cgroups(tmp_path, "0::/\n", V2_MOUNT, "/", {"": quota})
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | variables
    result = subprocess.run(
        [sys.executable, "-c", POOL_PROGRAM, "check", "absent", *options],
        cwd=tmp_path,
        env=environment | {"TEXT_MODEL": str(DIRECTORY / "base"), "OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
        check=True,
    )
    pool_sizes = json.loads(result.stdout)
    assert any("blas" in name for name in pool_sizes)
    assert pool_sizes == dict.fromkeys(pool_sizes, 1)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)) == {"0"}
