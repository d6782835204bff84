"""Decides whether training can continue from a store's model."""

import numpy as np

from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_models.config import Recipe
from nodekin_models.families.builder import choose_rank

# The options that change neither the network, its inputs nor its objective.
OPTIMIZATION_OPTIONS = (
    *(
        "seed",
        "epochs",
        "patience",
        "batch_size",
        "learning_rate",
        "weight_decay",
        "negatives",
        "walk_length",
    ),
    *("sampler", "fanouts", "parts", "parts_per_batch", "validation_share", "transductive"),
)
MIN_SEEN_FRACTION = 0.25  # of the linked nodes
MAX_RANK_GROWTH = 2  # a small graph limits the width of the known vectors, which a warm start cannot change


def get_from_scratch_reason(model: Model, model_recipe: Recipe, graph: Graph, recipe: Recipe) -> str | None:
    """Returns why `recipe` cannot continue from `model` on `graph`, or None if it can.

    `model_recipe` is the parsed recipe of `model`.
    """
    manifest = model.manifest
    if not manifest.recipe:
        return "the store's model was imported"
    if not manifest.architecture.steps:
        return "the store's model has no `architecture.steps`, so its weights cannot be loaded"
    changes = [
        f"`{name}` changed from {getattr(model_recipe, name)!r} to {getattr(recipe, name)!r}"
        for name in Recipe.__struct_fields__
        if name not in OPTIMIZATION_OPTIONS and getattr(model_recipe, name) != getattr(recipe, name)
    ]
    if changes:
        return ", ".join(changes)
    is_seen = model.get_seen_mask(graph)[graph.get_linked_mask()]
    if (seen_count := np.count_nonzero(is_seen)) < MIN_SEEN_FRACTION * len(is_seen):
        return f"the store's model was trained on only {seen_count:,} of the {len(is_seen):,} linked nodes"
    rank, new_rank = manifest.architecture.spectral_rank, choose_rank(graph, recipe, manifest.encoders)
    if new_rank > MAX_RANK_GROWTH * rank:
        return f"the graph has grown enough for known vectors of width {new_rank}, instead of {rank}"
    return None
