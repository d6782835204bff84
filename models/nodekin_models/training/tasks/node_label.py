"""The task `label`: single-label or multi-label node classification."""

from collections.abc import Iterator

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.embedder import GraphView
from nodekin_graph.errors import InputError
from nodekin_graph.inference.full_graph import embed_nodes
from nodekin_models.families.builder import create_model
from nodekin_models.training.tasks.base import TrainingJob, ValidationScores
from nodekin_models.training.tasks.classification import ClassificationObjective
from nodekin_models.training.tasks.sampled import SampledTask


class LabelTask(SampledTask):
    """Trains on sampled subgraphs around batches of labeled nodes."""

    score_name = "micro-F1"

    def __init__(self, job: TrainingJob) -> None:
        graph, recipe = job.graph, job.recipe
        if graph.labels is None:
            raise InputError("--task label requires the column of the nodes' labels: --label COLUMN")
        objective = ClassificationObjective(graph.labels, recipe.seed, "node")
        bundle = create_model(
            graph, job.visible, recipe, job.text_model, objective.label_names, objective.multi_label
        )
        super().__init__(job, bundle)
        self._objective = objective
        self.steps = len(self.sampler.split_batches(objective.training_indices))

    def run_epoch(self, epoch_index: int) -> Iterator[float]:
        self._update_summaries()
        self.network.train()
        for seeds in self.sampler.split_batches(self._objective.training_indices):
            self.sampler.restrict_to_partitions(seeds)
            loss = self._objective.compute_loss(self.network, self._embed_seeds(seeds), seeds)
            yield self._step_optimizer(loss, max_gradient_norm=5.0)

    def compute_validation_scores(self) -> ValidationScores | None:
        self.network.eval()
        return self._objective.compute_validation_scores(self.network, self._embed_for_inference)

    def _format_validation(self, scores: ValidationScores) -> str:
        return self._objective.format_validation(scores)

    def _embed_for_inference(self, nodes: IndexArray) -> FloatArray:
        view = GraphView(self.sampler.adjacency, self.job.graph.ids.hashes)
        return embed_nodes(self.embedder, view, nodes, self._get_input_rows)

    def _get_input_rows(self, nodes: IndexArray) -> FloatArray:
        return self.inputs.get_input_rows(nodes, self.vectors[nodes])
