"""Runs the `nodekin` command in a subprocess."""

import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-m", "nodekin_cli"]

# Each command is forked from a process that has done the slow imports, which saves up to 6 seconds.
# The README's commands, the demo and every server start in a new interpreter.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.support.preload"])


def _run_in_child(*arguments):
    sys.modules["tests.support.preload"].run_program(*arguments)


def run_python(arguments, directory):
    """Runs `python ARGUMENTS` in `directory`, and returns the completed process."""
    with tempfile.TemporaryDirectory() as output_directory:
        job = ([*map(str, arguments)], directory, dict(os.environ), output_directory)
        process = _FORK_SERVER.Process(target=_run_in_child, args=job)
        process.start()
        process.join()
        stdout, stderr = (Path(output_directory, name).read_text() for name in ("1", "2"))
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def run_cli(line, directory):
    """Runs `nodekin LINE` in `directory`, and returns the completed process."""
    return run_python([*COMMAND[1:], *shlex.split(line)], directory)


def run_cli_checked(line, directory):
    """Runs `nodekin LINE`, asserts that it succeeds, and returns its standard output."""
    result = run_cli(line, directory)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def run_cli_server(line, directory, **options):
    """Yields the address and the process of `nodekin serve LINE`."""
    command = [*COMMAND, "serve", *shlex.split(line), "--port", "0"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            first_line = process.stdout.readline()
            assert "listening on 127.0.0.1:" in first_line
            yield first_line.split()[-1], process
        finally:
            process.terminate()
