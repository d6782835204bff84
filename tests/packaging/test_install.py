"""The demo, from a wheel and from a git URL, each installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_command_checked(*command, **options):
    """Runs a command that must succeed, and returns its standard output."""
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def install_package(tmp_path, package):
    """Installs `package` under `tmp_path`, and returns a function that runs its `nodekin` command."""
    site_directory = tmp_path / "site"
    run_command_checked(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site_directory,
        package,
    )
    # An empty environment that finds the dependencies through PYTHONPATH, which omits the editable install.
    run_command_checked(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site_directory), sysconfig.get_path("purelib")])
    }
    return partial(
        run_command_checked,
        tmp_path / "bare/bin/python",
        site_directory / "bin/nodekin",
        cwd=tmp_path,
        env=environment,
    )


def test_an_installed_wheel_runs_the_demo(tmp_path):
    run_command_checked(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    output = install_package(tmp_path, next(tmp_path.glob("*.whl")))("demo")
    assert "generated" in output
    assert re.findall(r"^ +-?[\d.]+  .*\((\w+)\)$", output, re.MULTILINE) == ["camping"] * 5 + ["music"] * 5


@pytest.mark.skipif(
    not ((ROOT / ".git").exists() and shutil.which("git")), reason="this is not a git checkout"
)
def test_a_git_url_installs_every_committed_module(tmp_path):
    assert "demo" in install_package(tmp_path, f"git+{ROOT.as_uri()}")("--help")
    committed_paths = run_command_checked(
        "git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT
    ).splitlines()
    module_paths = [path.partition("/")[2] for path in committed_paths if re.match(r"\w+/nodekin\w*/", path)]
    assert len(module_paths) > 100
    assert [path for path in module_paths if not (tmp_path / "site" / path).is_file()] == []
