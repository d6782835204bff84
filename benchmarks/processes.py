"""Runs commands, servers and functions in subprocesses, and reads their resource usage."""

import logging
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from nodekin_graph.threads import configure_thread_pools, get_thread_count


def build_cli_command(*arguments):
    """Returns the argument list that runs `nodekin ARGUMENTS` with this interpreter."""
    return [sys.executable, "-m", "nodekin_cli", *map(str, arguments)]


def run_cli(*arguments):
    """Runs `nodekin ARGUMENTS`. Its output goes to stderr, because stdout is for the result tables."""
    subprocess.run(build_cli_command(*arguments), check=True, stdout=sys.stderr)


@contextmanager
def run_server_command(command, environment=None):
    """Runs a server that prints "listening on ADDRESS", and yields its address and its process."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            line = next((line for line in process.stdout if "listening on" in line), None)
            assert line, f"the server {command} exited without printing 'listening on ADDRESS'"
            yield line.split()[-1], process
        finally:
            process.terminate()
            process.stdout.read()


def serve_store(store_directory, *cli_options):
    """Runs `nodekin serve` like `run_server_command`, so that the server shares no GIL with the client."""
    return run_server_command(
        build_cli_command("serve", store_directory, "--port", 0, "--device", "cpu", *cli_options)
    )


def call_in_subprocess(function, *arguments, **keywords):
    """Calls `function` in a new interpreter that logs to stderr, and returns its result.

    Set-up work runs this way so that it leaves no threads or heap in the measuring process, and does not
    raise that process's peak RSS, which its later children would inherit as their `ru_maxrss`.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure_subprocess) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def _configure_subprocess():
    configure_thread_pools(None)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nodekin_api").setLevel(logging.INFO)


def run_job_groups(jobs_by_key, new_process_per_job=False):
    """Runs jobs in a pool of processes with one torch thread each, and yields each key with its results.

    `jobs_by_key` maps each key to a list of jobs. A job is a tuple (function, *arguments).
    """
    import torch

    with ProcessPoolExecutor(
        get_thread_count(),
        initializer=torch.set_num_threads,
        initargs=(1,),
        max_tasks_per_child=1 if new_process_per_job else 999,
    ) as pool:
        futures_by_key = {key: [pool.submit(*job) for job in jobs] for key, jobs in jobs_by_key.items()}
        for key, futures in futures_by_key.items():
            yield key, [future.result() for future in futures]


def get_process_tree(process):
    """Returns a `psutil.Process` and all of its descendants."""
    return [process, *process.children(recursive=True)]


def get_cpu_seconds(process):
    """Returns the user and system CPU time of a `psutil.Process` and its running descendants."""
    return sum(sum(member.cpu_times()[:2]) for member in get_process_tree(process))
