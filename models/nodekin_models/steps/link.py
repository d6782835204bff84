"""The steps that are specific to link-prediction networks."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

DEGREE_LEVEL_COUNT = 20  # one level for each power of two
# Initially an embedding scales as degree ** DEGREE_POWER, which is between a mean and a sum. A hidden state
# scales by the inverse, so that hubs do not dominate the means that their neighbors compute.
DEGREE_POWER = 0.7


class DegreeModule(nn.Module):
    """Base class of steps whose `forward` also takes the nodes' degrees [B, 1]."""

    levels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("levels", torch.arange(float(DEGREE_LEVEL_COUNT)), persistent=False)


class InputMap(nn.Module):
    """A linear map of a node's input: its features, known vector, missing-vector flag and encodings.

    The known vector is added to the output unchanged. Serving folds all the terms into one matrix.
    """

    scale: Tensor  # of the features
    means: Tensor  # [types, features] each node type's mean features
    shrinkage: Tensor  # the `Spectrum.shrinkage` that validation selected; only a warm start reads it

    def __init__(self, types: int, features: int, rank: int, outputs: int, encodings: int = 0) -> None:
        """The parameters are keys of the manifest: the number of node types, and the widths of the rest."""
        super().__init__()
        self.rank = rank
        self.weights = nn.Parameter(0.01 * torch.randn(features, outputs))
        self.unseen_term = nn.Parameter(torch.zeros(1 if rank else 0, outputs))
        self.by_encoding = nn.Parameter(torch.zeros(encodings, outputs)) if encodings else None
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("means", torch.zeros(types, features))
        self.register_buffer("shrinkage", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        identity = torch.eye(self.rank, self.weights.shape[1], device=x.device)
        matrices = [self._build_feature_matrix(), identity, self.unseen_term]
        if self.by_encoding is not None:
            matrices.append(_scale_encoding_matrix(self.by_encoding))
        return x @ torch.cat(matrices)

    def project_inputs(self, features: Tensor, vectors: Tensor, encodings: Tensor) -> Tensor:
        """Computes `forward` from separate tensors, so that `features` can be sparse."""
        h = features @ self._build_feature_matrix()
        if self.by_encoding is not None:
            h = h + encodings @ _scale_encoding_matrix(self.by_encoding)
        if self.rank:
            h = h + functional.pad(vectors, (0, h.shape[1] - self.rank))
            h = torch.addcmul(h, ~vectors.any(1, keepdim=True), self.unseen_term)
        return h

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Loads weights that may lack `shrinkage`. Those were trained with a shrinkage of 1."""
        state_dict.setdefault(f"{prefix}shrinkage", torch.ones(()))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _build_feature_matrix(self) -> Tensor:
        """Returns the scaled matrix, whose rows for the one-hot type subtract that type's mean features."""
        matrix = self.weights * self.scale
        return matrix - functional.pad(self.means @ matrix, (0, 0, 0, len(matrix) - len(self.means)))


def _scale_encoding_matrix(matrix: Tensor) -> Tensor:
    """Scales the matrix as if the encodings had a norm of about 1, like the features."""
    scaled_matrix: Tensor = matrix * len(matrix) ** -0.5
    return scaled_matrix


class DegreeSteps(DegreeModule):
    """Applies a learned gain and bias for each power of two that the degree has reached, and then a PReLU.

    With the exact degree, each new edge of a hub would invalidate the rows of all of its neighbors.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.terms = nn.Parameter(torch.zeros(DEGREE_LEVEL_COUNT, width))
        self.gains = nn.Parameter(torch.full((DEGREE_LEVEL_COUNT, 1), -DEGREE_POWER * math.log(2)))
        self.slopes = nn.Parameter(torch.ones(width))

    def forward(self, h: Tensor, degrees: Tensor) -> Tensor:
        level_mask = (degrees - (2**self.levels - 1)).clamp(0, 1)
        h = torch.addmm(h * (level_mask @ self.gains).exp(), level_mask, self.terms)
        return functional.prelu(h, self.slopes)


class DegreeGate(DegreeModule):
    """Scales and shifts an embedding by its exact degree.

    No layer aggregates embeddings, so a change of degree invalidates no other node here.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.terms = nn.Parameter(torch.zeros(DEGREE_LEVEL_COUNT, width))
        self.gains = nn.Parameter(torch.full((DEGREE_LEVEL_COUNT, 1), DEGREE_POWER * math.log(2)))

    def forward(self, h: Tensor, degrees: Tensor) -> Tensor:
        level_weights = ((degrees + 1).log2() - self.levels).clamp(0, 1)
        # Subtracting the first term cancels it for nodes that have edges, so it affects only isolated nodes.
        h = torch.addcmul(-self.terms[0], h, (level_weights @ self.gains).exp())
        return torch.addmm(h, level_weights, self.terms)
