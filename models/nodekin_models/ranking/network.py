"""The ranker's network, and its two fitting steps.

The embedding has been trained on the ground truth of most queries, so its score there says nothing about
later queries. The first step therefore fits the graph's features alone, on many queries. The second adds
the embedding, with four parameters, on the few validation queries.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nodekin_graph.arrays import FloatArray
from nodekin_graph.model.ranker import RankerWeights
from nodekin_graph.ranking.features import EMBEDDING_COLUMN, FEATURE_COUNT
from nodekin_models.ranking.examples import Examples

UNIT_COUNT = 16
SAMPLE_SIZE = 64  # of a query's candidates
STEP_COUNT = 500
BATCH_SIZE = 128
LEARNING_RATE = 0.02
WEIGHT_PENALTY = 1.0  # relative to the loss of one query
# The second step's parameters without data: the scale of the first score, and the embedding's weights.
BLEND_PRIOR = (0.9, 0.15, 0.0, 0.0)
BLEND_PENALTY = 10.0


class RankerNetwork(nn.Module):
    """Computes `x @ linear + tanh(x @ hidden + bias) @ output` for features x [..., features]."""

    def __init__(self, weights: RankerWeights) -> None:
        super().__init__()
        self.linear, self.hidden, self.bias, self.output = (
            nn.Parameter(torch.tensor(values))
            for values in (weights.linear, weights.hidden, weights.bias, weights.output)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.linear + torch.tanh(x @ self.hidden + self.bias) @ self.output

    def to_weights(self) -> RankerWeights:
        """Returns the current parameters."""
        return RankerWeights(
            *(tensor.tolist() for tensor in (self.linear, self.hidden, self.bias, self.output))
        )


class ExampleMatrix(NamedTuple):
    """A fixed number of candidates for each query that has a relevant one."""

    features: Tensor  # [queries, candidates, features]
    gains: Tensor  # [queries, candidates]
    log_weights: Tensor  # the logarithm of the number of candidates that each one stands for

    @classmethod
    def from_examples(cls, examples: Examples, rng: np.random.Generator) -> ExampleMatrix:
        """Samples the candidates. Relevant ones come first, and fill at most a quarter of a row."""
        offsets, gains = examples.candidates.offsets, examples.gains
        query_count = len(offsets) - 1
        rows = np.arange(query_count).repeat(np.diff(offsets))
        groups = 2 * rows + (gains == 0)
        order = np.argsort(groups + rng.random(len(groups)))
        group_sizes = np.bincount(groups, minlength=2 * query_count)
        sample_sizes = np.minimum(group_sizes, SAMPLE_SIZE // 4)
        sample_sizes[1::2] = np.minimum(group_sizes[1::2], SAMPLE_SIZE - sample_sizes[::2]) * (
            group_sizes[::2] > 0
        )
        groups = groups[order]
        ranks = np.arange(len(groups)) - (np.cumsum(group_sizes) - group_sizes)[groups]
        order, groups, ranks = (array[ranks < sample_sizes[groups]] for array in (order, groups, ranks))
        indexes = (
            np.cumsum(group_sizes[::2] > 0)[groups // 2] - 1,
            ranks + groups % 2 * sample_sizes[groups - groups % 2],
        )
        shape = (np.count_nonzero(group_sizes[::2]), SAMPLE_SIZE)
        features, sampled_gains = np.zeros((*shape, FEATURE_COUNT), np.float32), np.zeros(shape, np.float32)
        log_weights, weights = np.full(shape, -1e9, np.float32), group_sizes[groups] / sample_sizes[groups]
        features[indexes], sampled_gains[indexes] = (
            examples.candidates.features[order],
            gains[order] * weights,
        )
        log_weights[indexes] = np.log(weights)
        return cls._make(map(torch.from_numpy, (features, sampled_gains, log_weights)))

    @classmethod
    def concatenate(cls, matrices: list[ExampleMatrix]) -> ExampleMatrix:
        """Returns the queries of all `matrices`."""
        return cls._make(map(torch.cat, zip(*matrices)))


def _compute_loss(scores: Tensor, gains: Tensor, log_weights: Tensor) -> Tensor:
    """Returns the softmax cross-entropy, summed over the queries, with each item weighted by its gain."""
    return -(gains * (scores - (scores + log_weights).logsumexp(dim=1, keepdim=True))).sum()


def fit_graph_network(matrix: ExampleMatrix, rng: np.random.Generator) -> RankerNetwork:
    """Returns a network that ignores every feature that is constant in `matrix`, as the embedding's are."""
    features, gains, log_weights = matrix
    rows = features[log_weights > -1e9]
    means, deviations = rows.mean(dim=0), rows.std(dim=0)
    scales = torch.where(deviations > 1e-4, 1 / deviations.clamp(min=0.2), 0)
    features = (features - means) * scales
    hidden = rng.normal(0, 0.15, (FEATURE_COUNT, UNIT_COUNT)).tolist()
    output = rng.normal(0, 0.1, UNIT_COUNT).tolist()
    network = RankerNetwork(RankerWeights([0.0] * FEATURE_COUNT, hidden, [0.0] * UNIT_COUNT, output))
    optimizer = torch.optim.Adam(
        network.parameters(), weight_decay=WEIGHT_PENALTY / float(gains.sum()), fused=True
    )
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEP_COUNT)
        batch = torch.from_numpy(rng.integers(len(gains), size=BATCH_SIZE))
        loss = _compute_loss(network(features[batch]), gains[batch], log_weights[batch]) / gains[batch].sum()
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    network.requires_grad_(False)
    network.linear.mul_(scales)
    network.hidden.mul_(scales[:, None])
    network.bias.sub_(means @ network.hidden)
    return network


def add_embedding(network: RankerNetwork, matrix: ExampleMatrix) -> None:
    """Scales the output of `network`, and sets its linear weights for the embedding's features."""
    features, gains, log_weights = matrix
    inputs = torch.cat([network(features)[..., None], features[..., EMBEDDING_COLUMN:]], dim=2)
    prior = torch.tensor(BLEND_PRIOR)
    blend = prior.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([blend], max_iter=30, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        loss = (
            _compute_loss(inputs @ blend, gains, log_weights) + BLEND_PENALTY * (blend - prior).square().sum()
        )
        loss.backward()  # type: ignore[no-untyped-call]
        return loss

    optimizer.step(compute_objective)  # type: ignore[no-untyped-call]
    scale, weight, *added_weights = blend.tolist()
    scale, weight = max(scale, 0.1), max(weight, 0.0)  # a negative weight could only be noise
    network.linear.mul_(scale)
    network.output.mul_(scale)
    network.linear[EMBEDDING_COLUMN:] = torch.tensor(
        [weight, *(max(added, -weight / 2) for added in added_weights)]
    )


def compute_scores(network: RankerNetwork, features: FloatArray) -> FloatArray:
    """Returns the score of each row of `features`."""
    return np.asarray(network(torch.from_numpy(features)).numpy())
