"""The task `walk`: GraphSAGE's unsupervised loss over the endpoints of short random walks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nodekin_graph.arrays import IndexArray
from nodekin_graph.sampling import sample_walk_ends
from nodekin_models.training.forward import to_device
from nodekin_models.training.tasks.base import TrainingJob, ValidationScores, validate_has_edges
from nodekin_models.training.tasks.sampled import SampledTask

EPOCH_STEP_RANGE = (20, 200)  # an epoch starts one walk at each node, but its step count is clipped to this
NEGATIVE_DEGREE_POWER = 0.75  # negatives are sampled in proportion to their degree to this power
NEGATIVE_POOL_SIZE = 256  # each step embeds this many nodes, from which every pair samples its negatives


class WalkTask(SampledTask):
    """Minimizes -log sigmoid(z_u . z_v) - sum over negatives n of log sigmoid(-z_u . z_n).

    u and v are the endpoints of a random walk. This loss is a poor measure of how useful the embeddings are,
    so there is no validation set and no early stopping.
    """

    score_name = ""

    def __init__(self, job: TrainingJob) -> None:
        validate_has_edges(job)
        super().__init__(job, job.create_model(job.graph, job.visible))
        self._linked_nodes = np.flatnonzero(self.sampler.adjacency.lengths)
        self._negative_probabilities = (
            self.sampler.adjacency.lengths[self._linked_nodes] ** NEGATIVE_DEGREE_POWER
        )
        self._negative_probabilities /= self._negative_probabilities.sum()
        self.steps = int(np.clip(len(self.sampler.split_batches(self._linked_nodes)), *EPOCH_STEP_RANGE))

    def run_epoch(self, epoch_index: int) -> Iterator[float]:
        self._update_summaries()
        self.network.train()
        batches: list[IndexArray] = []
        for _ in range(self.steps):
            batches = batches or self.sampler.split_batches(self._linked_nodes)
            yield self._step_optimizer(self._compute_loss(batches.pop()), max_gradient_norm=5.0)

    def compute_validation_scores(self) -> ValidationScores | None:
        return None

    def _compute_loss(self, start_nodes: IndexArray) -> Tensor:
        rng, recipe, device = self.rng, self.job.recipe, self.job.device
        walk_count = len(start_nodes)
        self.sampler.restrict_to_partitions(start_nodes)
        walk_lengths = rng.integers(1, recipe.walk_length + 1, walk_count)
        end_nodes = sample_walk_ends(
            self.sampler.adjacency, start_nodes, walk_lengths, self.sampler.excluded, rng
        )
        probabilities = self._negative_probabilities * ~self.sampler.excluded[self._linked_nodes]
        pool_size = max(NEGATIVE_POOL_SIZE, recipe.negatives)
        negative_pool = rng.choice(self._linked_nodes, pool_size, p=probabilities / probabilities.sum())

        seeds, seed_indices = np.unique(
            np.concatenate([start_nodes, end_nodes, negative_pool]), return_inverse=True
        )
        embeddings = self._embed_seeds(seeds)[to_device(seed_indices, device)]
        start_embeddings, end_embeddings, pool_embeddings = embeddings.tensor_split(
            [walk_count, 2 * walk_count]
        )
        negatives = to_device(rng.integers(pool_size, size=(walk_count, recipe.negatives)), device)
        positive_scores = (start_embeddings * end_embeddings).sum(1)
        positive_terms = functional.logsigmoid(positive_scores) * to_device(end_nodes != start_nodes, device)
        negative_scores = (start_embeddings @ pool_embeddings.T).gather(1, negatives)
        return -torch.mean(positive_terms + functional.logsigmoid(-negative_scores).sum(1))
