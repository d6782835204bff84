"""Imports the modules that are slow to load, in a fork server from which commands then start."""

import gc
import importlib
import os
import runpy
import sys
from pathlib import Path

import numpy as np

SLOW_MODULES = (
    "nodekin_cli.main",
    "nodekin",
    "nodekin_export",
    "nodekin_models.training.trainer",
    "nodekin_server.store.maintenance",
    "matplotlib.figure",
    "torch._dynamo",
    "torch.export._trace",
    "torch.onnx._internal.exporter._compat",
    "onnxscript.function_libs.torch_lib.ops",
)

gc.set_threshold(100_000)
for module_name in SLOW_MODULES:
    importlib.import_module(module_name)
importlib.import_module("numba").njit(lambda array: array.sum())(np.ones(1))  # loads numba's registries
gc.freeze()


def run_program(arguments, working_directory, environment, output_directory):
    """Runs as `python ARGUMENTS` would, writing stdout and stderr to files named 1 and 2."""
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{output_directory}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    sys.path[0] = str(Path.cwd())
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")
