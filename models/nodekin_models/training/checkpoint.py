"""Saves the state of an unfinished training run, so that the same command resumes it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import xxhash
from torch import Tensor

from nodekin_graph.files import atomic
from nodekin_models.training.tasks.base import Task


class TrainingState(NamedTuple):
    """The contents of a training checkpoint."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]  # must be serializable as JSON


class TrainingCheckpoint:
    """A safetensors file that only a run with the same recipe, device, parent model and data reads."""

    def __init__(self, path: Path, task: Task) -> None:
        self._path = path
        self._fingerprint = _compute_fingerprint(task)

    def write(self, state: TrainingState) -> None:
        """Replaces the file atomically."""
        header = {self._fingerprint: json.dumps(state.metadata)}
        with atomic.write_atomically(self._path) as temporary_path:
            safetensors.torch.save_file(state.tensors, temporary_path, header)

    def read(self) -> TrainingState | None:
        """Returns the saved state, or None if the file is missing, corrupt or from a different run."""
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                metadata = (file.metadata() or {}).get(self._fingerprint)
            if not metadata:
                return None
            return TrainingState(safetensors.torch.load_file(self._path), json.loads(metadata))
        except FileNotFoundError, safetensors.SafetensorError:
            return None


def _compute_fingerprint(task: Task) -> str:
    graph = task.job.graph
    parent_weights = task.job.parent.network.state_dict() if task.job.parent else {}
    hasher = xxhash.xxh3_128(msgspec.json.encode([task.bundle.manifest, task.job.device.type]))
    for array in (
        graph.ids.hashes[: graph.count],
        task.job.visible,
        *(column for edges in graph.edges for column in edges),
        *(graph.events or ()),
        *task.inputs.get_arrays(),
        *(tensor.numpy() for tensor in parent_weights.values()),
    ):
        hasher.update(np.ascontiguousarray(array).data)
    for column in filter(None, graph.labels or ()):
        hasher.update(msgspec.json.encode(column.to_pylist()))
    return hasher.hexdigest()
