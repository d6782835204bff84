"""The interface between the epoch loop and a training objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nodekin_graph.arrays import BoolArray, FloatArray, split_range
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.errors import InputError
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import CHUNK_NODES
from nodekin_models.backends.cuda import create_training_backend
from nodekin_models.config import Recipe
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.svd import add_aligned_vectors
from nodekin_models.families.builder import ModelBundle, create_model, recreate_model
from nodekin_models.ranking.fit import RankerData
from nodekin_models.training.validation import ValidationResult

# One epoch's metrics, in the JSON form that a training checkpoint stores. A higher "score" is better.
type ValidationScores = dict[str, Any]


class TrainingJob(NamedTuple):
    """The inputs of a training run."""

    graph: Graph  # has only the edges between visible nodes
    visible: BoolArray  # the other nodes affect neither the weights, the encoders nor the known vectors
    recipe: Recipe
    device: torch.device
    text_model: TextModel | None
    # For a warm start: the model to continue from. It has seen any node that could validate, so none does.
    parent: ModelBundle | None = None

    def create_model(self, graph: Graph, visible: BoolArray) -> ModelBundle:
        """Returns an untrained model, whose encoders are the parent's or are fitted on `visible` nodes."""
        if self.parent:
            return recreate_model(self.parent, graph, self.recipe)
        return create_model(graph, visible, self.recipe, self.text_model)


class Task(ABC):
    """A training objective, with its model, optimizer and validation data."""

    score_name: str  # "" if the task has no validation
    steps: int  # the approximate number of optimizer steps in an epoch
    # A validation score within this fraction of the best one counts as a tie, which the later epoch wins.
    score_tolerance = 0.0
    optimizer: torch.optim.Optimizer
    vectors: FloatArray  # [nodes, rank] the known vectors, which are zero for a node that has none

    def __init__(self, job: TrainingJob, bundle: ModelBundle, training_mask: BoolArray) -> None:
        self.job = job
        self.bundle = bundle
        self.network = bundle.network.to(job.device)
        layout = bundle.manifest.build_layout(bundle.assets)
        self.inputs = Inputs(job.graph, layout, training_mask)
        backend = create_training_backend(self.network, bundle.manifest, layout.width, job.device)
        self.embedder = Embedder(bundle.manifest, backend, layout)
        self.rng = np.random.default_rng([job.recipe.seed, 1])
        self.vectors = np.zeros((job.graph.count, 0), np.float32)

    @abstractmethod
    def run_epoch(self, epoch_index: int) -> Iterator[float]:
        """Runs the optimizer steps of one epoch, counted from 0, and yields their losses."""

    @abstractmethod
    def compute_validation_scores(self) -> ValidationScores | None:
        """Returns the validation metrics of the current weights, or None if there is no validation set."""

    def load_parent(self, parent: ModelBundle) -> None:
        """Copies the weights and the known vectors of `parent`, and derives vectors for the new nodes."""
        self.network.load_state_dict(parent.network.state_dict())
        if self.vectors.size and parent.assets.known:
            graph = self.job.graph
            vectors = np.zeros_like(self.vectors)
            parent.assets.known.copy_vectors(graph.ids.hashes[: graph.count], vectors)
            add_aligned_vectors(vectors, self.vectors)
            self.vectors = vectors

    def get_ranker_data(self) -> RankerData | None:
        """Returns the data for fitting a ranker before `finalize`, or None if the task predicts no links."""
        return None

    def finalize_training(self) -> None:  # noqa: B027
        """Runs any further training after the best epoch's weights have been restored."""

    def build_validation_result(self, scores: ValidationScores | None) -> ValidationResult:
        """Converts a return value of `validate` to its typed form."""
        if not scores:
            reason = "No validation: there is too little data for a validation set, or --epochs is 0."
            return ValidationResult(self.score_name, {}, reason if self.score_name else "")
        metrics = {name: value for name, value in scores.items() if isinstance(value, float)}
        return ValidationResult(self.score_name, metrics, self._format_validation(scores))

    def get_model_tensors(self) -> dict[str, Tensor]:
        """Returns the learned tensors without copying them, so that writing to them restores the model."""
        return {name: tensor.detach() for name, tensor in self.network.state_dict().items()}

    def get_optimizer_tensors(self) -> dict[str, Tensor]:
        """Returns the optimizer's state without copying it, and creates any that Adam has not created yet."""
        tensors = {}
        parameters = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            state = self.optimizer.state[parameter]
            for key in ("step", "exp_avg", "exp_avg_sq"):
                shape = () if key == "step" else parameter.shape
                tensors[f"{key}.{index}"] = state.setdefault(key, parameter.new_zeros(shape))
        return tensors

    def build_known_vectors(self) -> NodeVectors:
        """Returns the visible nodes' vectors as float16, keyed by id hash."""
        visible, graph = self.job.visible, self.job.graph
        return NodeVectors.from_arrays(
            graph.ids.hashes[: graph.count][visible], self.vectors.astype(np.float16)[visible]
        )

    def _format_validation(self, scores: ValidationScores) -> str:
        return f"validation nodes: {self.score_name} {scores['score']:.3f}"

    def _compute_encodings(self, view: GraphView) -> FloatArray:
        """Returns the structural encodings of all nodes."""
        chunks = []
        for start, stop in split_range(0, self.job.graph.count, CHUNK_NODES):
            no_features = np.empty((stop - start, 0), np.float32)
            chunks.append(self.embedder.build_inputs(no_features, view, np.arange(start, stop))[0])
        return np.concatenate(chunks)

    def _step_optimizer(self, loss: Tensor, max_gradient_norm: float) -> float:
        """Backpropagates `loss`, updates the weights and returns the loss value."""
        if not np.isfinite(loss_value := loss.item()):
            raise InputError(
                f"training diverged: the loss is {loss_value}; "
                f"try a --learning-rate below {self.job.recipe.learning_rate}"
            )
        self.optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), max_gradient_norm)
        self.optimizer.step()
        return loss_value


def validate_has_edges(job: TrainingJob) -> None:
    """Raises `InputError` unless the graph has an edge that is not a self-edge."""
    if not any((edges.sources != edges.targets).any() for edges in job.graph.edges):
        raise InputError(
            f"--task {job.recipe.task} requires edges, but the training graph has no edge between two "
            "different nodes; add an edge table with --edges FILE"
        )
