"""Trains the network's weights and the known vectors for link prediction.

A step works like serving: it computes only the nodes of its batch, and reads all other nodes from cached row
tables, which are refreshed periodically.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from nodekin_graph.arrays import FloatArray
from nodekin_graph.embedder import GraphView
from nodekin_models.data.splits import GraphSplit, split_validation_nodes
from nodekin_models.data.svd import DEFAULT_SHRINKAGE, Spectrum, fill_missing_vectors, get_largest_relation
from nodekin_models.data.targets import merge_parallel_relations
from nodekin_models.families.builder import ModelBundle
from nodekin_models.metrics.ranking import RankingMetrics
from nodekin_models.metrics.scoring import compute_model_metrics, compute_row_tables
from nodekin_models.ranking.embedders import HeldOutNodeEmbedder
from nodekin_models.ranking.fit import RankerData
from nodekin_models.steps import Steps
from nodekin_models.steps.link import DEGREE_LEVEL_COUNT, DegreeGate, DegreeSteps, InputMap
from nodekin_models.training.forward import run_layer, to_device
from nodekin_models.training.global_attention import Summaries
from nodekin_models.training.tasks.base import Task, TrainingJob, ValidationScores, validate_has_edges
from nodekin_models.training.tasks.link.batches import Batch, BatchSampler
from nodekin_models.training.tasks.link.loss import compute_ranking_loss
from nodekin_models.training.tasks.link.prediction_task import PredictionTask
from nodekin_models.training.tasks.link.shrinkage import select_shrinkage
from nodekin_models.training.tasks.link.vectors import (
    blend_svd_vectors,
    compute_initial_norm,
    compute_input_scale,
    update_vectors,
)
from nodekin_models.training.validation import RankingValidation, ValidationResult

# The cached rows are refreshed at the start of each epoch, and after each node was computed this many times
# on average.
VISITS_PER_REFRESH = 8
# If the validation nodes have more than this fraction of the edges, a final epoch also trains on them.
FINE_TUNING_THRESHOLD = 0.01
FINE_TUNING_LR_MULTIPLIER = 0.3
WARM_STEP_FRACTION = 0.5  # the length of a warm start's epoch, relative to that of a new model
# The learning rate of each parameter group, relative to that of the last layer. Those of "inputs" and
# "vectors" are also multiplied by `compute_input_scale`.
LR_MULTIPLIERS = {"inputs": 2.5, "hidden": 0.1, "gates": 15.0, "temperatures": 45.0, "vectors": 30.0}


class LinkTask(Task):
    """Trains on batches of simulated unseen nodes, and validates on held-out nodes."""

    score_name = "NDCG@20"
    score_tolerance = 0.005

    def __init__(self, job: TrainingJob) -> None:
        validate_has_edges(job)
        graph, recipe = job.graph, job.recipe
        self._full_split = GraphSplit.from_target(graph, job.visible, recipe.target_relation)
        rng = np.random.default_rng([recipe.seed, 0])
        split, self._scenarios = (
            (self._full_split, []) if job.parent else split_validation_nodes(self._full_split, rng)
        )
        super().__init__(job, job.create_model(split.graph, split.visible), split.visible)
        self._rank = self.bundle.manifest.architecture.spectral_rank
        self._input_map = _find_input_map(self.network)
        self._shrinkage = _find_input_map(job.parent.network).shrinkage.item() if job.parent else None
        self.vectors = self._compute_initial_vectors(self._set_training_split(split))
        known_vectors = job.parent.assets.known if job.parent else None
        self._input_scale = compute_input_scale(known_vectors.vectors if known_vectors else self.vectors)
        self._rmsprop_state = np.zeros((graph.count, 2), np.float32)
        self.steps = _count_epoch_steps(self._batch_sampler.prediction_tasks)
        if job.parent:
            self.steps = math.ceil(WARM_STEP_FRACTION * self.steps)
        self._initialize_input_map()
        # A query's norm changes no ranking, so the loss learns a scale for it, by degree and if it is stored.
        # Without that, the degree gate would have to suit both queries and candidates.
        self._log_temperatures = nn.Parameter(torch.zeros((DEGREE_LEVEL_COUNT + 1, 1), device=job.device))
        self._create_optimizer()

    def run_epoch(self, epoch_index: int) -> Iterator[float]:
        """Runs one epoch. The learning rate decays linearly to zero over all epochs."""
        epoch_count = self.job.recipe.epochs
        remaining_epoch_count = epoch_count - epoch_index
        return self._run_steps(remaining_epoch_count / epoch_count, (remaining_epoch_count - 1) / epoch_count)

    def compute_validation_scores(self) -> ValidationScores | None:
        self.network.eval()
        metrics_by_scenario = compute_model_metrics(self.embedder, self.inputs, self._scenarios, self.vectors)
        if not metrics_by_scenario:
            return None
        mean_ndcg = np.mean([metrics.ndcg for metrics in metrics_by_scenario.values()]).item()
        return {"score": mean_ndcg, **metrics_by_scenario}

    def get_ranker_data(self) -> RankerData:
        full_split, training_split = self._full_split, self._split
        is_held_out = full_split.visible & ~training_split.visible
        return RankerData(
            full_split,
            training_split,
            HeldOutNodeEmbedder(self.embedder, self.inputs, full_split.graph, self.vectors, is_held_out),
        )

    def load_parent(self, parent: ModelBundle) -> None:
        """Loads `parent`, and blends its vectors with the current graph's SVD unless `epochs` is 0."""
        if not (self.job.recipe.epochs and self.vectors.size and parent.assets.known):
            super().load_parent(parent)
            return
        self.network.load_state_dict(parent.network.state_dict())
        svd_vectors, self.vectors = self.vectors, np.zeros_like(self.vectors)
        svd_vectors *= min(1, self._input_scale / compute_initial_norm(self._split))
        parent.assets.known.copy_vectors(self.job.graph.ids.hashes[: len(self.vectors)], self.vectors)
        blend_svd_vectors(self.vectors, svd_vectors)

    def finalize_training(self) -> None:
        """Adds the validation nodes back to the graph, because the store will contain them."""
        full_split = self._full_split
        fill_missing_vectors(self.vectors, full_split.graph)
        degrees = full_split.adjacency.lengths
        validation_degrees = degrees[full_split.visible & ~self._split.visible]
        if self.job.recipe.epochs and validation_degrees.sum() > FINE_TUNING_THRESHOLD * degrees.sum():
            self._set_training_split(full_split)
            for _ in self._run_steps(FINE_TUNING_LR_MULTIPLIER, 0):
                pass
        del self._batch_sampler  # with its teachers, it is a tenth of the memory of a large training run

    def build_validation_result(self, scores: ValidationScores | None) -> ValidationResult:
        result = super().build_validation_result(scores)
        if not scores:
            return result
        # Scores that were read from a checkpoint hold plain lists.
        model_metrics = {
            scenario.name: RankingMetrics(*scores[scenario.name]) for scenario in self._scenarios
        }
        return replace(result, ranking=RankingValidation(self.inputs, self._scenarios, model_metrics))

    def get_model_tensors(self) -> dict[str, Tensor]:
        return super().get_model_tensors() | {
            "vectors": torch.from_numpy(self.vectors),
            "temperatures": self._log_temperatures.detach(),
        }

    def get_optimizer_tensors(self) -> dict[str, Tensor]:
        return super().get_optimizer_tensors() | {"squares": torch.from_numpy(self._rmsprop_state)}

    def _set_training_split(self, split: GraphSplit) -> dict[int, Spectrum]:
        """Sets `split` as the training split, and returns its spectra by relation index."""
        graph, recipe = split.graph, self.job.recipe
        spectra = self._compute_spectra(split) if self._rank else {}
        if spectrum := spectra.get(split.channel.relation):
            if self._shrinkage is None and self._scenarios and len(spectrum.values):
                self._shrinkage = select_shrinkage(spectrum, self._scenarios[0], recipe)
            spectra[split.channel.relation] = spectrum._replace(
                shrinkage=self._shrinkage or DEFAULT_SHRINKAGE
            )
        self._split = split
        self._summaries = Summaries(self.network, graph, split.visible, recipe)
        encodings = self._compute_encodings(GraphView(split.adjacency, graph.ids.hashes))
        self._batch_sampler = BatchSampler(split, spectra, recipe, self.embedder, encodings, self.rng)
        return spectra

    def _compute_spectra(self, split: GraphSplit) -> dict[int, Spectrum]:
        """Returns each predicted relation's spectrum. That of a target relation includes parallel ones."""
        graph, target_relation = split.graph, split.channel.relation
        if self.job.recipe.target_relation:
            return {
                target_relation: Spectrum.from_relation(
                    merge_parallel_relations(graph, target_relation), target_relation, self._rank
                )
            }
        return {
            relation: Spectrum.from_relation(graph, relation, self._rank)
            for relation, edges in enumerate(graph.edges)
            if len(edges.sources)
        }

    def _compute_initial_vectors(self, spectra: dict[int, Spectrum]) -> FloatArray:
        graph, target_relation = self._split.graph, self._split.channel.relation
        spectrum = spectra.get(
            target_relation if self.job.recipe.target_relation else get_largest_relation(graph)
        )
        if not spectrum:
            return self.vectors
        vectors = spectrum.compute_node_vectors(self._rank, compute_initial_norm(self._split))
        fill_missing_vectors(vectors, graph)
        return vectors

    def _initialize_input_map(self) -> None:
        """Sets the input map's feature means, scale and shrinkage.

        With uncentered features, a step's many small weight changes would add up to move all nodes equally.
        """
        mean_norms = []
        for type_index, type_mean in enumerate(self._input_map.means):
            nodes = np.flatnonzero(self._split.get_type_mask(type_index))
            sample = self.inputs.get_dense_rows(nodes[:: 1 + len(nodes) // 2000])
            sample[:, : self.inputs.type_width] = 0
            if len(sample):
                type_mean.copy_(torch.from_numpy(sample.mean(axis=0)))
                mean_norms.append(float(np.linalg.norm(sample - sample.mean(axis=0), axis=1).mean()))
        self._input_map.scale.fill_(1 / max(1.0, *mean_norms))
        self._input_map.shrinkage.fill_(self._shrinkage or DEFAULT_SHRINKAGE)
        if self._rank:
            # The rows of the one-hot type are a constant term, which would outweigh a query's neighbors.
            self._input_map.weights.detach()[: self.inputs.type_width] = 0

    def _create_optimizer(self) -> None:
        network, input_map = self.network, self._input_map
        degree_gate = next(module for module in network.modules() if isinstance(module, DegreeGate))
        degree_steps = [module for module in network.modules() if isinstance(module, DegreeSteps)]
        last_layer_parameters = list(network.layers[-1].parameters())
        hidden_parameters = list(network.stack[:-1].parameters())
        hidden_parameters += [parameter for step in degree_steps for parameter in (step.terms, step.slopes)]
        input_parameters = [
            matrix for matrix in (input_map.weights, input_map.by_encoding) if matrix is not None
        ]
        gate_parameters = [
            *degree_gate.parameters(),
            *(step.gains for step in degree_steps),
        ]
        parameter_groups = [
            # Unseen queries and new items share this term. At the rate of a gate, they attract each other.
            {"params": [input_map.unseen_term], "lr_multiplier": 1.0},
            {"params": last_layer_parameters, "lr_multiplier": 1.0},
            {"params": hidden_parameters, "lr_multiplier": LR_MULTIPLIERS["hidden"]},
            {"params": input_parameters, "lr_multiplier": LR_MULTIPLIERS["inputs"] * self._input_scale},
            {"params": gate_parameters, "lr_multiplier": LR_MULTIPLIERS["gates"]},
            {"params": [self._log_temperatures], "lr_multiplier": LR_MULTIPLIERS["temperatures"]},
        ]
        self.optimizer = torch.optim.Adam(parameter_groups, fused=True)
        # Weight decay pulls these parameters towards their initial values, not towards zero.
        self._decay_targets = [
            (parameter, parameter.detach().clone())
            for parameter in last_layer_parameters + hidden_parameters + input_parameters
        ]

    def _run_steps(self, start_multiplier: float, end_multiplier: float) -> Iterator[float]:
        """Runs an epoch in which the learning-rate multiplier changes linearly, and yields the losses."""
        visit_count = np.inf
        tables: list[Tensor] = []
        for multiplier in np.linspace(start_multiplier, end_multiplier, self.steps, endpoint=False).tolist():
            if visit_count > VISITS_PER_REFRESH * len(self.vectors):
                tables.clear()  # frees the old tables before the new ones are allocated
                tables = self._compute_tables()
                visit_count = 0
            batch = self._batch_sampler.sample_batch()
            visit_count += len(batch.nodes)
            learning_rate = multiplier * self.job.recipe.learning_rate
            yield self._run_step(batch, tables, learning_rate) if batch.targets.any() else 0.0

    def _compute_tables(self) -> list[Tensor]:
        """Returns each layer's row table on the training device, and updates any attention summaries."""
        self.network.eval()
        graph, adjacency = self._split.graph, self._split.adjacency
        host_tables = compute_row_tables(
            self.embedder, self.inputs, graph, adjacency, self.vectors, self._summaries or None
        )
        self.network.train()
        # Popping frees each host array as soon as it has been copied to a GPU.
        return [to_device(host_tables.pop(0), self.job.device) for _ in self.network.layers]

    def _run_step(self, batch: Batch, tables: list[Tensor], learning_rate: float) -> float:
        vectors = self.vectors[batch.nodes] * ~batch.lacks_vector[:, None]
        vector_tensor = to_device(vectors, self.job.device).requires_grad_()
        queries, candidates = self._embed_batch(batch, vector_tensor, tables)
        scores = (queries * self._compute_query_scales(batch)) @ candidates.T
        for group in self.optimizer.param_groups:
            group["lr"] = group["lr_multiplier"] * learning_rate
        loss = self._step_optimizer(compute_ranking_loss(scores, batch), max_gradient_norm=1.0)
        # Without known vectors the initial weights are not a good model, so the decay is weaker.
        decay = min(1.0, self.job.recipe.weight_decay * learning_rate * (1 if self._rank else 0.1))
        for parameter, initial_value in self._decay_targets:
            parameter.detach().lerp_(initial_value, decay)
        if vector_tensor.grad is not None:
            trained_rows = len(queries) + np.flatnonzero(~batch.lacks_vector[len(queries) :])
            gradients = vector_tensor.grad.cpu().numpy()
            vector_learning_rate = LR_MULTIPLIERS["vectors"] * self._input_scale * learning_rate
            update_vectors(
                self.vectors, self._rmsprop_state, batch.nodes, gradients, trained_rows, vector_learning_rate
            )
        return loss

    def _compute_query_scales(self, batch: Batch) -> Tensor:
        """Returns the learned scale [queries, 1] for each query's degree and for whether it has a vector."""
        query_count = len(batch.targets)
        levels = (np.log2(batch.degrees[:query_count] + 1) - np.arange(-1, DEGREE_LEVEL_COUNT - 1)).clip(0, 1)
        features = np.column_stack([levels, ~batch.lacks_vector[:query_count]]).astype(np.float32)
        return (to_device(features, self.job.device) @ self._log_temperatures).exp()

    def _embed_batch(self, batch: Batch, vectors: Tensor, tables: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the embeddings of the queries and of the candidates, with gradients."""
        network, device, query_count = self.network, self.job.device, len(batch.targets)
        degrees = to_device(batch.degrees, device)
        query_degrees, stored_degrees = degrees[:query_count], degrees[query_count:]
        features = self.inputs.get_tensor(batch.nodes).to(device)
        h = self._input_map.project_inputs(features, vectors, to_device(batch.encodings, device))
        steps_after_input_map = cast(Steps, network.between[0])[1:]
        rows = network.layers[0].send(steps_after_input_map(h), degrees)
        query_rows, stored_rows = torch.split(rows, [query_count, len(rows) - query_count])
        for layer_index, (table, stored_lists) in enumerate(zip(tables, batch.stored_lists)):
            query_table = stored_rows
            if len(batch.set_members):
                query_table = torch.cat([stored_rows, table[to_device(batch.set_members, device)]])
            query_rows = run_layer(
                network, layer_index, query_rows, query_table, batch.query_lists, query_degrees, self.rng
            )
            stored_rows = stored_rows[: len(stored_lists.lists.starts)]
            stored_rows = run_layer(
                network, layer_index, stored_rows, table, stored_lists, stored_degrees, self.rng
            )
        return query_rows, stored_rows


def _find_input_map(network: nn.Module) -> InputMap:
    return next(module for module in network.modules() if isinstance(module, InputMap))


def _count_epoch_steps(prediction_tasks: list[PredictionTask]) -> int:
    """Returns enough steps to query each node about once, clipped to a range.

    The minimum is lower for a small graph, because the network would soon overfit a few hundred query nodes.
    """
    main_task = max(prediction_tasks, key=lambda task: task.weight)
    min_step_count = np.clip(len(main_task.query_pool) // 20, 30, 100)
    step_count = sum(len(task.query_pool) // task.batch_size for task in prediction_tasks)
    return int(np.clip(step_count, min_step_count, 200))
