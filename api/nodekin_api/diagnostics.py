"""Checks the installed libraries, the GPU driver and each backend."""

import re
import tempfile
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

from nodekin_api.datasets import write_demo_tables
from nodekin_api.devices import create_device
from nodekin_graph.errors import StateError, UserError

if TYPE_CHECKING:
    from nodekin_graph.model.directory import Model

# The wheels of each group install the same files, so the last one installed breaks the others.
CONFLICTING_WHEELS = (
    ("nodekin", "nodekin-client"),
    ("onnxruntime", "onnxruntime-gpu"),
    ("faiss-cpu", "faiss-gpu", "faiss-gpu-cu11", "faiss-gpu-cu12"),
)
_REPORTED_WHEELS = re.compile(r"nodekin|torch|onnxruntime.*|faiss.*|nvidia-(cublas|cudnn|cuda-runtime).*")


def run_diagnostics(model_directory: Path | None = None) -> Iterator[str]:
    """Yields a line of text as each check finishes. Without `model_directory`, a small model is generated.

    Raises StateError if wheels conflict, or if there is a GPU that no backend can use.
    """
    from nodekin_graph.backends.cuda_driver import find_first_gpu
    from nodekin_graph.model.directory import Model

    yield from _check_wheels()
    try:
        gpu = find_first_gpu()
        yield f"driver: supports CUDA {gpu.cuda}; GPU: {gpu.name}"
    except StateError as error:
        gpu = None
        yield f"driver: {error}"
    with tempfile.TemporaryDirectory(prefix="nodekin-doctor-") as directory:
        model = Model.open(model_directory) if model_directory else _create_test_model(Path(directory))
        loaded_models = [create_device("auto", backend).load_model(model) for backend in ("onnx", "torch")]
    for loaded_model in loaded_models:
        yield f"self-test: {loaded_model.description}"
    if gpu:
        yield f"search with --backend onnx: {_check_gpu_search()}"
        if all(loaded_model.device.name == "cpu" for loaded_model in loaded_models):
            raise StateError(
                f"neither backend can use the GPU {gpu.name}; the self-test lines above give the reasons"
            )


def _check_wheels() -> Iterator[str]:
    versions = {
        re.sub(r"[_.]", "-", wheel.name.lower()): wheel.version for wheel in distributions() if wheel.name
    }
    for name in sorted(filter(_REPORTED_WHEELS.fullmatch, versions)):
        yield f"{name} {versions[name]}"
    for wheel_group in CONFLICTING_WHEELS:
        if len(conflicting_wheels := [name for name in wheel_group if name in versions]) > 1:
            raise StateError(
                f"the wheels {' and '.join(conflicting_wheels)} conflict; "
                "uninstall all of them, then install only one"
            )
    yield "conflicting wheels: none"


def _create_test_model(directory: Path) -> Model:
    """Writes an untrained one-layer GAT for the demo tables into `directory`."""
    import numpy as np

    from nodekin_export import save_model
    from nodekin_models.families.builder import create_model
    from nodekin_models.recipe import parse_recipe
    from nodekin_tables.config import EdgeTable, NodeTable, Tables
    from nodekin_tables.loader import load_graph

    write_demo_tables(directory)
    nodes = NodeTable(str(directory / "items.csv"), "item")
    edges = EdgeTable(str(directory / "purchases.csv"), "user", "item")
    graph = load_graph(Tables((nodes,), (edges,)))
    recipe = parse_recipe({"model": "gat", "task": "walk", "layers": 1})
    return save_model(*create_model(graph, np.ones(graph.count, np.bool_), recipe), directory / "model")


def _check_gpu_search() -> str:
    """Returns a description of the device that FAISS searches on. Creating the index runs its self-test."""
    import numpy as np

    from nodekin_server.index.gpu_flat import FaissVectors, FlatIndex

    vectors = np.random.default_rng(0).standard_normal((5000, 32), np.float32)
    try:
        FlatIndex(FaissVectors(32), vectors, 0, len(vectors), "dot")
    except (UserError, RuntimeError) as error:
        return f"on the CPU ({error})"
    return "on the GPU, and a test search agrees with the CPU"
