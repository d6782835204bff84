"""The softmax cross-entropy over the logits 3 asinh(score).

With this transform, scores stay roughly linear in the evidence, as in the best baselines. If scores were the
logits themselves, they would have to be its logarithm, which a sum over neighbors cannot compute.
"""

from typing import Any

import torch
from torch import Tensor

from nodekin_models.training.forward import to_device
from nodekin_models.training.tasks.link.batches import Batch

LOGIT_SCALE = 3
MIN_SCORE = -100  # below this, s + sqrt(s² + 1) suffers catastrophic cancellation
MAX_SCORE = 1e8  # above this, the odds overflow


def compute_ranking_loss(scores: Tensor, batch: Batch) -> Tensor:
    """Returns the mean loss of `scores` [queries, candidates]."""
    loss: Tensor = _RankingLoss.apply(scores, batch)
    return loss


class _RankingLoss(torch.autograd.Function):
    """Uses exp(asinh(s)) = s + sqrt(s² + 1) and in-place operations: a third of autograd's memory passes."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, batch: Batch) -> Tensor:
        device = scores.device
        targets = to_device(batch.targets, device)
        odds = scores.clamp(MIN_SCORE, MAX_SCORE)
        roots = odds.square().add_(1).sqrt_()
        odds.add_(roots).pow_(LOGIT_SCALE).mul_(to_device(batch.odds_multipliers, device))
        odds[tuple(to_device(indices, device) for indices in batch.input_indices)] = 1e-30
        odds_sums, target_sums = odds.sum(1), targets.sum(1)
        loss = target_sums @ odds_sums.log() - odds.log().ravel() @ targets.ravel()
        ctx.gradient = odds.mul_((target_sums / odds_sums)[:, None]).sub_(targets).div_(roots)
        return loss / len(scores)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.mul_(output_gradient * LOGIT_SCALE / len(ctx.gradient)), None
