"""Writes a store's next checkpoint, in a child process so that the job never holds a server's GIL.

A checkpoint, a rollout, a rollback and a repair all run this job: a full build of the current graph.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.errors import StateError, UserError
from nodekin_graph.files import atomic
from nodekin_graph.model.directory import Model
from nodekin_graph.model.id_spelling import adopt_id_spelling
from nodekin_server.checkpoint.builder import write_checkpoint
from nodekin_server.child_process import exit_with_parent
from nodekin_server.store.compatibility import validate_model_schema
from nodekin_server.store.generations import Generation, read_current_contents

# After this grace period, a process that has used less than `_MIN_CPU_FRACTION` of a core is starved.
STARVATION_GRACE_SECONDS = 3.0
_MIN_CPU_FRACTION = 1 / 8
_NICENESS = 5
_POLL_SECONDS = 0.05
_MAX_ERROR_LENGTH = 1000  # The parent reads the pipe only after the exit, so the text must fit in it.


def write_next_checkpoint(
    generation: Generation, output_directory: Path, model_directory: Path | None = None
) -> None:
    """Builds and syncs a checkpoint that holds the writes in the checkpoint and the log of `generation`.

    It uses the model in `model_directory` if that is set, and otherwise the current model.
    """
    checkpoint, graph, stream_state, position = read_current_contents(generation)
    model = Model.open(model_directory) if model_directory else checkpoint.model
    previous_model = checkpoint.open_previous_model()
    validate_model_schema(model, graph.schema)
    if model_directory:
        adopt_id_spelling(model, graph)
    if model.id != checkpoint.model.id:
        if previous_model is not None and previous_model.directory == model_directory:
            previous_model = None  # A rollback saves no previous model, so a repeated one cannot undo it.
        else:
            previous_model = checkpoint.model
            model.require_same_graph(graph)
    for stored_model in filter(None, [model, previous_model]):
        stored_model.erase_vectors(graph.tombstones)
    embedder = open_cpu_embedder(model)
    write_checkpoint(output_directory, model, embedder, graph, position, previous_model, stream_state)
    for path in (*output_directory.rglob("*"), output_directory):
        atomic.fsync_path(path)


def write_next_checkpoint_in_subprocess(
    generation: Generation, output_directory: Path, model_directory: Path | None, stop_event: threading.Event
) -> None:
    """Runs `write_next_checkpoint` in a child process, which exits with this one or when `stop_event` is set.

    The first attempt uses the idle scheduling policy, because a process that is only niced delays requests
    by whole scheduler slices. A process cannot raise its priority, so a starved one is restarted without it.

    It does not use `multiprocessing`, whose child would import the caller's main module again.
    """
    arguments = [generation.directory, generation.number, output_directory, *filter(None, [model_directory])]
    command = [sys.executable, "-P", "-m", __name__, *map(str, arguments)]
    for use_idle_policy in (True, False) if hasattr(os, "SCHED_IDLE") else (False,):
        shutil.rmtree(output_directory, ignore_errors=True)
        if _run_process(command, stop_event, use_idle_policy):
            return
        if stop_event.is_set():
            raise StateError("the checkpoint was cancelled because the server is stopping")


def _run_process(command: list[str], stop_event: threading.Event, use_idle_policy: bool) -> bool:
    """Returns True if the process succeeded, and False if it was stopped or starved. Raises if it failed."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
            if use_idle_policy:
                os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
        start_time = time.monotonic()
        while process.poll() is None:
            if stop_event.wait(_POLL_SECONDS) or (use_idle_policy and _is_starved(process.pid, start_time)):
                process.kill()
                return False
        if process.returncode:
            cause = process.stdout.read().strip() if process.stdout else ""
            cause = cause or f"its process exited with status {process.returncode}"
            raise StateError(f"the checkpoint failed: {cause}")
        return True


def _is_starved(process_id: int, start_time: float) -> bool:
    try:
        cpu_times = psutil.Process(process_id).cpu_times()
    except psutil.NoSuchProcess:
        return False
    cpu_seconds = cpu_times.user + cpu_times.system
    return time.monotonic() - start_time > STARVATION_GRACE_SECONDS + cpu_seconds / _MIN_CPU_FRACTION


def _run_child(
    store_directory: str, generation_number: str, output_directory: str, model_directory: str = ""
) -> None:
    """Runs the job in the child process. An expected error is written to standard output for the parent."""
    exit_with_parent()
    generation = Generation(Path(store_directory), int(generation_number))
    try:
        write_next_checkpoint(
            generation, Path(output_directory), Path(model_directory) if model_directory else None
        )
    except (UserError, OSError) as error:
        print(str(getattr(error, "strerror", None) or error)[:_MAX_ERROR_LENGTH])
        sys.exit(1)


if __name__ == "__main__":
    _run_child(*sys.argv[1:])
