"""The loss and the validation that node classification and graph classification have in common."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.errors import InputError, format_list
from nodekin_graph.labels import Labels
from nodekin_models.data.labels import split_labeled_rows
from nodekin_models.metrics.classification import compute_label_metrics, format_label_metrics
from nodekin_models.network import Network
from nodekin_models.training.forward import to_device
from nodekin_models.training.tasks.base import ValidationScores

MAX_LABEL_COUNT = 10_000


class ClassificationObjective:
    """The labels of nodes or of whole graphs, split into a training set and a validation set."""

    def __init__(self, labels: Labels, seed: int, unit: Literal["node", "graph"]) -> None:
        self._labels = labels
        self._unit = unit
        self.training_indices, self._validation_indices = split_labeled_rows(
            labels, np.random.default_rng([seed, 0])
        )
        self.label_names = labels.get_names(self.training_indices)
        self.multi_label = labels.are_multiple(self.training_indices)
        self._validate_label_count()

    def compute_loss(self, network: Network, embeddings: Tensor, indices: IndexArray) -> Tensor:
        """Returns the cross-entropy of `embeddings`, which are those of the nodes or graphs `indices`."""
        logits = network.head[:-1](embeddings)
        targets = to_device(self._labels.to_indicator_matrix(indices, self.label_names), logits.device)
        if self.multi_label:
            return functional.binary_cross_entropy_with_logits(logits, targets)
        return functional.cross_entropy(logits, targets)

    @torch.no_grad()
    def compute_validation_scores(
        self, network: Network, embed: Callable[[IndexArray], FloatArray]
    ) -> ValidationScores | None:
        """Returns the metrics on the validation set, or None if it is empty."""
        indices = self._validation_indices
        if not len(indices):
            return None
        embeddings = to_device(embed(indices), next(network.parameters()).device)
        indicators = self._labels.to_indicator_matrix(indices, self.label_names)
        metrics = compute_label_metrics(network.head(embeddings).cpu().numpy(), indicators, self.multi_label)
        tie_breaker = 1e-5 * self.compute_loss(network, embeddings, indices).item()
        return {"score": metrics["micro_f1"] - tie_breaker, **metrics}

    def format_validation(self, scores: ValidationScores) -> str:
        """Formats a return value of `validate` for display."""
        metrics = format_label_metrics(scores["accuracy"], scores["micro_f1"], scores["macro_f1"])
        return f"validation {self._unit}s: {metrics}"

    def _validate_label_count(self) -> None:
        label_count, row_count = len(self.label_names), len(self.training_indices)
        min_label_count = 1 if self.multi_label else 2
        example_labels = format_list(self.label_names, 3)
        if not min_label_count <= label_count <= MAX_LABEL_COUNT:
            raise InputError(
                f"--label requires {min_label_count} to {MAX_LABEL_COUNT:,} distinct labels among the "
                f"training {self._unit}s, but they have {label_count:,}: {example_labels}"
            )
        if not self.multi_label and label_count > max(20, 0.8 * row_count):
            raise InputError(
                f"the {row_count:,} training {self._unit}s have {label_count:,} distinct labels "
                f"({example_labels}); --label predicts classes, not quantities, "
                "so group such values into bins"
            )
