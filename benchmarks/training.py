"""Measures the speed and the peak memory of training."""

import os
import subprocess
import sys
import time

import numpy as np
import torch

from benchmarks.graphs import get_large_graph, get_medium_graph
from benchmarks.latency import run_peer_job
from benchmarks.measurement import measure_median, print_header, print_row
from benchmarks.processes import build_cli_command
from nodekin_graph.threads import get_thread_count
from nodekin_models.recipe import Recipe
from nodekin_models.training.tasks.base import TrainingJob
from nodekin_models.training.tasks.link.task import LinkTask


def measure_epoch_time(options):
    """Prints the time of one epoch of the link task, against that of the same number of steps in PyG."""
    synthetic_graph, thread_count = get_medium_graph(options.work), get_thread_count()
    graph = synthetic_graph.load_graph()
    torch.set_num_threads(thread_count)
    task = LinkTask(TrainingJob(graph, np.ones(graph.count, bool), Recipe(), torch.device("cpu"), None))
    pyg_step_seconds = run_peer_job(options.peer_python, synthetic_graph, "sage", "train", thread_count)[
        "step"
    ]
    pyg_seconds = pyg_step_seconds * task.steps
    seconds = measure_median(lambda epoch_index: list(task.run_epoch(epoch_index)), [0, 1])
    print_header(
        f"One epoch of GraphSAGE: {task.steps} steps, including sampling", "nodekin", "PyG", "speedup"
    )
    print_row(f"{seconds:.1f} s", f"{pyg_seconds:.1f} s", f"{pyg_seconds / seconds:.1f}x")


def measure_training_memory(options):
    """Prints the time and the peak RSS of `nodekin train` on the large graph.

    The other benchmarks of the large graph use the model that it writes.
    """
    synthetic_graph = get_large_graph(options.work)
    start = time.perf_counter()
    command = build_cli_command(
        "train",
        *synthetic_graph.get_table_arguments(),
        "--epochs",
        1,
        "--out",
        synthetic_graph.directory / "sage-model",
    )
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, wait_status, usage = os.wait4(process.pid, 0)
    assert wait_status == 0, f"`nodekin train` failed with the wait status {wait_status}"
    print_header("`train --epochs 1`, 1 million nodes, 12 million edges", "time", "peak memory")
    print_row(f"{time.perf_counter() - start:.0f} s", f"{usage.ru_maxrss / 1e6:.1f} GB")
