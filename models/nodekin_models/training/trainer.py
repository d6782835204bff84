"""Runs a task's epochs, keeps the best weights, and resumes an interrupted run."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from nodekin_graph.features.text_model import TextModel
from nodekin_graph.graph import Graph
from nodekin_graph.model.manifest import TrainingCurves
from nodekin_models.config import Recipe
from nodekin_models.families import get_family
from nodekin_models.families.builder import ModelBundle
from nodekin_models.ranking.fit import RankerOutcome, fit_ranker
from nodekin_models.training.checkpoint import TrainingCheckpoint, TrainingState
from nodekin_models.training.tasks.base import Task, TrainingJob, ValidationScores
from nodekin_models.training.tasks.graph_label import GraphTask
from nodekin_models.training.tasks.link.task import LinkTask
from nodekin_models.training.tasks.node_label import LabelTask
from nodekin_models.training.tasks.random_walk import WalkTask
from nodekin_models.training.tasks.temporal_link import EventTask
from nodekin_models.training.text_bounds import fit_text_bounds
from nodekin_models.training.validation import ValidationResult

TASKS: dict[str, Callable[[TrainingJob], Task]] = {
    "link": LinkTask,
    "walk": WalkTask,
    "label": LabelTask,
    "graph": GraphTask,
    "temporal_link": EventTask,
}
CHECKPOINT_INTERVAL_SECONDS = 20.0  # the minimum time between two checkpoints
LOSS_CURVE_POINTS = 100  # approximately, over all epochs
CPU = torch.device("cpu")

type ValidationCallback = Callable[[Task, ValidationResult, RankerOutcome], None]


class Progress(NamedTuple):
    """The state of training after one optimizer step. Epochs and steps count from 1."""

    epoch: int
    step: int
    steps: int  # the total over all epochs, unless training stops early
    loss: float
    best: str  # the name and value of the best validation score so far, or ""


class TrainingOutcome(NamedTuple):
    """A trained model, with the task that trained it."""

    bundle: ModelBundle
    task: Task
    epochs: int  # the number that ran
    validation: ValidationScores | None  # of the epoch that was kept
    validation_result: ValidationResult  # the typed form of `validation`
    ranker: RankerOutcome


def train(
    graph: Graph,
    recipe: Recipe,
    on_progress: Callable[[Progress], None] = lambda _: None,
    checkpoint_path: Path | None = None,
    text_model: TextModel | None = None,
    device: torch.device = CPU,
    parent: ModelBundle | None = None,
    on_validation: ValidationCallback | None = None,
) -> TrainingOutcome:
    """Trains a model on `graph`, and returns it on the CPU in evaluation mode.

    Unless the recipe is transductive, the graph's held-out nodes affect neither the weights, the encoders nor
    the known vectors. With `checkpoint_path`, the run saves its state there between epochs, and resumes from
    a matching earlier state. Pass `text_model` if the recipe's text model is already loaded. With `parent`,
    the run is a warm start from that model, whose architecture must be the recipe's. `on_validation` is
    called once the epoch and the ranker are selected, before the model is trained on its validation data.
    """
    held_out_mask = None if recipe.transductive else graph.held_out
    visible = np.ones(graph.count, np.bool_) if held_out_mask is None else ~held_out_mask
    create_task = TASKS[get_family(recipe.model).get_task_name(recipe)]
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(recipe.seed)
        task = create_task(
            TrainingJob(graph.select_nodes(visible), visible, recipe, device, text_model, parent)
        )
        if parent:
            task.load_parent(parent)
        loop = _EpochLoop(task, TrainingCheckpoint(checkpoint_path, task) if checkpoint_path else None)
        loop.run_epochs(on_progress)
        ranker = _select_ranker(task)
        validation_result = task.build_validation_result(loop.validation)
        if on_validation:
            with torch.random.fork_rng(devices=[]):  # the callback must not affect the trained weights
                task.network.eval()
                on_validation(task, validation_result, ranker)
        task.finalize_training()
    task.network.eval()
    assets = task.bundle.assets._replace(known=task.build_known_vectors())
    vectors = assets.identifying_vectors
    manifest = msgspec.structs.replace(
        task.bundle.manifest,
        edge_agreement=vectors.measure_agreement(task.job.graph).mean if vectors else 0,
        curves=TrainingCurves(loop.losses, loop.scores, task.score_name) if loop.scores else None,
        ranker=ranker.manifest,
        text_bounds=fit_text_bounds(task),
        latest_event_time=float(graph.events.times[-1]) if graph.events and len(graph.events.times) else None,
        test_nodes=graph.hash_held_out_nodes() if held_out_mask is None else "",
    )
    bundle = ModelBundle(task.network.cpu(), manifest, assets)
    return TrainingOutcome(bundle, task, len(loop.scores), loop.validation, validation_result, ranker)


def _select_ranker(task: Task) -> RankerOutcome:
    """Fits a ranker. A warm start has no validation data, so it keeps its parent's ranker."""
    recipe, parent = task.job.recipe, task.job.parent
    if not recipe.ranker or not recipe.epochs:
        return RankerOutcome(None, "")
    if parent:
        ranker = parent.manifest.ranker
        if ranker and parent.manifest.target_relation == recipe.target_relation:
            return RankerOutcome(ranker, "kept the ranker of the store's model")
        return RankerOutcome(
            None, "the model has no ranker, because a warm start fits none; --from-scratch does"
        )
    task.network.eval()
    ranker_data = task.get_ranker_data()
    return fit_ranker(ranker_data, recipe.seed) if ranker_data else RankerOutcome(None, "")


class _EpochLoop:
    """Runs epochs with early stopping, and leaves the task with the weights of the best one."""

    def __init__(self, task: Task, checkpoint: TrainingCheckpoint | None) -> None:
        self._task = task
        self._recipe = task.job.recipe
        self._checkpoint = checkpoint
        self._best_tensors = {
            # The model directory also stores the known vectors as float16.
            name: tensor.half() if name == "vectors" else tensor.clone()
            for name, tensor in task.get_model_tensors().items()
        }
        self.scores: list[float | None] = []  # one for each completed epoch
        self.losses: list[list[float]] = []  # a few means for each completed epoch
        self.validation: ValidationScores | None = None  # of the best epoch
        if checkpoint and (state := checkpoint.read()):
            self._restore_state(state)

    def run_epochs(self, on_progress: Callable[[Progress], None]) -> None:
        """Runs the remaining epochs, and restores the best weights."""
        last_save_time = time.monotonic()
        while len(self.scores) < self._recipe.epochs and not self._should_stop_early():
            self._train_epoch(on_progress)
            self._validate_epoch()
            if self._checkpoint and time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS:
                self._checkpoint.write(self._get_state())
                last_save_time = time.monotonic()
        torch.manual_seed(self._recipe.seed)
        for name, tensor in self._task.get_model_tensors().items():
            tensor.copy_(self._best_tensors.pop(name))

    def _train_epoch(self, on_progress: Callable[[Progress], None]) -> None:
        task, epoch_index = self._task, len(self.scores)
        torch.manual_seed(int(task.rng.integers(2**62)))  # so that a resumed run draws the same dropout masks
        best_score = f"{task.score_name} {self.validation['score']:.3f}" if self.validation else ""
        losses = []
        for step, loss in enumerate(task.run_epoch(epoch_index), epoch_index * task.steps + 1):
            on_progress(Progress(epoch_index + 1, step, self._recipe.epochs * task.steps, loss, best_score))
            losses.append(loss)
        segments = np.array_split(losses, 1 + LOSS_CURVE_POINTS // self._recipe.epochs)
        self.losses.append([float(f"{segment.mean():.4g}") for segment in segments if len(segment)])

    def _should_stop_early(self) -> bool:
        scores = [score for score in self.scores if score is not None]
        return bool(scores) and len(scores) - 1 - int(np.argmax(scores)) >= self._recipe.patience

    def _validate_epoch(self) -> None:
        validation = self._task.compute_validation_scores()
        self.scores.append(validation["score"] if validation else None)
        best_score = max((score for score in self.scores if score is not None), default=0)
        if not validation or validation["score"] >= best_score - self._task.score_tolerance * abs(best_score):
            self.validation = validation
            for name, tensor in self._task.get_model_tensors().items():
                self._best_tensors[name].copy_(tensor)

    def _get_state(self) -> TrainingState:
        best_tensors = {f"kept.{name}": tensor for name, tensor in self._best_tensors.items()}
        metadata: dict[str, Any] = {
            "scores": self.scores,
            "validation": self.validation,
            "rng": self._task.rng.bit_generator.state,
            "losses": self.losses,
        }
        tensors = self._task.get_model_tensors() | self._task.get_optimizer_tensors() | best_tensors
        return TrainingState(tensors, metadata)

    def _restore_state(self, state: TrainingState) -> None:
        self.scores = state.metadata["scores"]
        self.losses = state.metadata["losses"]
        self.validation = state.metadata["validation"]
        self._task.rng.bit_generator.state = state.metadata["rng"]
        for name, tensor in self._get_state().tensors.items():
            tensor.copy_(state.tensors[name])
