"""A sentence model's settings, and the pooling and output modules that they select."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from nodekin_graph.arrays import Array, BoolArray

PositiveInt = Annotated[int, Meta(ge=1)]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DEFAULT_MAX_TOKENS = 256

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": lambda values: (1 + np.tanh(values / 2)) / 2,
}


class Dense(Struct, frozen=True, tag=True):
    """A linear layer. Its tensors are named INDEX.weight and INDEX.bias, by its index in `modules`."""

    activation: str


class Normalize(Struct, frozen=True, tag=True):
    """Scales a vector to length 1."""


class TextSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """How a sentence model tokenizes a text, and reduces its token states to one vector."""

    prompt: str = ""  # is prepended to every text
    lowercase: bool = False
    bert_normalizer: dict[str, bool] = {}  # overrides these attributes of a BertNormalizer
    max_tokens: PositiveInt = DEFAULT_MAX_TOKENS
    truncation_side: Literal["left", "right"] = "right"
    output_index: int = 0  # the graph's output that has the token states, or pooled vectors
    pooling_modes: tuple[PoolingMode | Literal["sum"], ...] = ("mean",)  # their results are concatenated
    include_prompt: bool = True  # whether pooling includes the prompt's tokens
    modules: tuple[Dense | Normalize, ...] = ()  # are applied after pooling, in order
    max_width: PositiveInt | None = None


def pool_tokens(states: Array, mask: BoolArray, mode: str) -> Array:
    """Reduces `states` [texts, tokens, width] to [texts, width], over the tokens in `mask` [texts, tokens].

    A text with no token in `mask` gives zeros.
    """
    token_counts, positions = mask.sum(axis=1, keepdims=True), np.arange(1, mask.shape[1] + 1)
    if mode in ("cls", "lasttoken"):
        token_indexes = (mask if mode == "cls" else mask * positions).argmax(axis=1)
        pooled_states = states[np.arange(len(states)), token_indexes]
    elif mode == "max":
        pooled_states = np.where(mask[..., None], states, -np.inf).max(axis=1)
    else:
        weights = mask * positions if mode == "weightedmean" else mask.astype(np.int64)
        pooled_states = (states * weights[..., None]).sum(axis=1)
        if mode != "sum":
            weight_sums = np.maximum(weights.sum(axis=1, keepdims=True), 1)
            pooled_states = pooled_states / (
                np.sqrt(weight_sums) if mode == "mean_sqrt_len_tokens" else weight_sums
            )
    return np.where(token_counts > 0, pooled_states, 0)


def apply_modules(vectors: Array, settings: TextSettings, tensors: dict[str, Array]) -> Array:
    """Applies `settings.modules` and `settings.max_width` to pooled `vectors`, then normalizes them."""
    for index, module in enumerate(settings.modules):
        if isinstance(module, Dense):
            vectors = vectors.astype(np.float32) @ tensors[f"{index}.weight"].T
            vectors = ACTIVATIONS[module.activation](vectors + tensors.get(f"{index}.bias", 0))
        else:
            vectors = _normalize_rows(vectors)
    return _normalize_rows(vectors[:, : settings.max_width])


def _normalize_rows(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
