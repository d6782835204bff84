"""The task `graph`: classifies whole graphs from the pooled embeddings of their nodes."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.blocks import NeighborLists
from nodekin_graph.errors import InputError
from nodekin_graph.inference.graph_batch import GraphBatch
from nodekin_graph.inference.subgraph import build_request_view, describe_whole_graphs
from nodekin_models.data.labels import get_graph_labels
from nodekin_models.families.builder import create_model
from nodekin_models.training.forward import run_layer, to_device
from nodekin_models.training.tasks.base import Task, TrainingJob, ValidationScores
from nodekin_models.training.tasks.classification import ClassificationObjective

WARMUP_STEPS = 50


class GraphTask(Task):
    """Trains on mini-batches of whole graphs, without neighbor sampling."""

    score_name = "micro-F1"
    score_tolerance = 0.01

    def __init__(self, job: TrainingJob) -> None:
        graph, recipe = job.graph, job.recipe
        if graph.groups is None:
            raise InputError("--task graph requires the column that names each node's graph: --graph COLUMN")
        if graph.labels is None:
            raise InputError("--task graph requires the column of the graphs' labels: --label COLUMN")
        self._graphs = GraphBatch(graph)
        objective = ClassificationObjective(get_graph_labels(graph, self._graphs), recipe.seed, "graph")
        bundle = create_model(
            graph, job.visible, recipe, job.text_model, objective.label_names, objective.multi_label
        )
        super().__init__(job, bundle, job.visible)
        self._objective = objective
        self.steps = math.ceil(len(objective.training_indices) / recipe.batch_size)
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), weight_decay=recipe.weight_decay, fused=True
        )
        self._encodings = self._encode_training_graphs()

    def run_epoch(self, epoch_index: int) -> Iterator[float]:
        """Runs one epoch. After a short warm-up, the learning rate decays linearly to 0 over all epochs."""
        self.network.train()
        recipe = self.job.recipe
        batches = np.array_split(self.rng.permutation(self._objective.training_indices), self.steps)
        for step, graph_indices in enumerate(batches, epoch_index * self.steps):
            lr_multiplier = min((step + 1) / WARMUP_STEPS, 1) * (1 - step / (recipe.epochs * self.steps))
            self.optimizer.param_groups[0]["lr"] = lr_multiplier * recipe.learning_rate
            loss = self._objective.compute_loss(
                self.network, self._embed_graphs(graph_indices), graph_indices
            )
            yield self._step_optimizer(loss, max_gradient_norm=1.0)

    def compute_validation_scores(self) -> ValidationScores | None:
        self.network.eval()
        return self._objective.compute_validation_scores(self.network, self._embed_for_inference)

    def _format_validation(self, scores: ValidationScores) -> str:
        return self._objective.format_validation(scores)

    def _encode_training_graphs(self) -> FloatArray:
        """Returns structural encodings for all nodes. Only the rows of training graphs are initialized."""
        manifest = self.bundle.manifest
        encodings = np.empty((self.job.graph.count, manifest.structure.width), np.float32)
        if encode := self.embedder.encodings:
            for graph_indices in self._graphs.split_batches(self._objective.training_indices):
                rows = self._graphs.get_rows(graph_indices, self.inputs.get_dense_rows)
                encodings[self._graphs.get_nodes(graph_indices)] = encode(
                    describe_whole_graphs(manifest, rows)
                )
        return encodings

    def _embed_for_inference(self, graph_indices: IndexArray) -> FloatArray:
        return self._graphs.embed_graphs(self.embedder, graph_indices, self.inputs.get_dense_rows)

    def _embed_graphs(self, graph_indices: IndexArray) -> Tensor:
        """Returns the pooled embeddings of training graphs, with gradients."""
        network, device = self.network, self.job.device
        rows = self._graphs.get_rows(graph_indices, self.inputs.get_dense_rows)
        encodings = self._encodings[self._graphs.get_nodes(graph_indices)]
        view = build_request_view(self.embedder, rows._replace(encodings=encodings))[0]
        input_arrays = self.embedder.build_inputs(rows.x, view, np.arange(len(rows.x)))
        x, degrees = (to_device(array, device) for array in input_arrays)
        table = network.compute_first_rows(x, degrees)
        neighbor_lists = NeighborLists(view.adjacency, view.extra_channels)
        for layer_index, layer in enumerate(network.layers):
            table = run_layer(
                network, layer_index, table, table, neighbor_lists, degrees, self.rng, layer.has_self_term
            )
        pooling_matrix = np.eye(len(graph_indices), dtype=np.float32).repeat(
            self._graphs.sizes[graph_indices], axis=1
        )
        if self.bundle.manifest.structure.pooling == "mean":
            pooling_matrix /= pooling_matrix.sum(axis=1, keepdims=True)
        return to_device(pooling_matrix, device) @ table
