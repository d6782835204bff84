"""Trains a candidate to replace a store's model, and compares the two.

The candidate is trained without the holdout and compared on it. A final epoch then trains it on the whole
graph, so that the saved model has learned the newest events too.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from nodekin_graph.graph import Graph
from nodekin_graph.model.comparison import MIN_QUERY_COUNT, is_conclusive
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import Comparison
from nodekin_models.config import Recipe
from nodekin_models.data.holdout import Holdout, sample_training_data, select_holdout
from nodekin_models.evaluation.candidate import compare_models
from nodekin_models.families.builder import ModelBundle
from nodekin_models.network import Network
from nodekin_models.training.trainer import Progress, TrainingOutcome, ValidationCallback, train

WARM_START_EPOCHS = 1  # the default, regardless of the recipe of the store's model


def retrain_model(
    graph: Graph,
    recipe: Recipe,
    serving_model: Model,
    is_warm_start: bool,
    on_progress: Callable[[Progress], None],
    checkpoint_path: Path | None,
    device: torch.device,
    on_validation: ValidationCallback | None = None,
) -> TrainingOutcome:
    """Calls `train`, and sets the manifest's `comparison` with `serving_model` or `no_comparison_reason`.

    The deleted nodes' vectors must already have been erased from `serving_model`.
    """
    parent = (
        ModelBundle(Network.load(serving_model), serving_model.manifest, serving_model.assets)
        if is_warm_start
        else None
    )
    holdout = select_holdout(graph, serving_model, recipe.target_relation)
    reason = _get_no_comparison_reason(serving_model, holdout.query_count)
    training_graph = graph if reason else holdout.training_graph or graph
    outcome = train(
        training_graph,
        recipe,
        on_progress,
        checkpoint_path,
        device=device,
        parent=parent,
        on_validation=on_validation,
    )
    bundle, epoch_count = outcome.bundle, outcome.epochs
    validation, validation_result, ranker = outcome.validation, outcome.validation_result, outcome.ranker
    comparison = None if reason else _compare_with_fallback(bundle, serving_model, graph, holdout)
    if training_graph is not graph:
        del outcome  # frees the first task's memory
        outcome = train(graph, replace(recipe, epochs=min(recipe.epochs, 1)), device=device, parent=bundle)
    # `evaluate` and a later `--from-scratch` need the number of epochs that suits a new model.
    recorded_epochs = serving_model.manifest.recipe["epochs"] if is_warm_start else recipe.epochs
    manifest = replace(
        outcome.bundle.manifest,
        recipe=bundle.manifest.recipe | {"epochs": recorded_epochs},
        curves=bundle.manifest.curves,
        comparison=comparison,
        no_comparison_reason=reason,
    )
    bundle = outcome.bundle._replace(manifest=manifest)
    return TrainingOutcome(bundle, outcome.task, epoch_count, validation, validation_result, ranker)


def _compare_with_fallback(
    candidate: ModelBundle, serving_model: Model, graph: Graph, holdout: Holdout
) -> Comparison:
    """Compares on `holdout`, or on a sample of the training data if that result is inconclusive."""
    comparison = compare_models(candidate, serving_model, graph, holdout)
    if holdout.training_graph is None or is_conclusive(comparison):
        return comparison
    reason = (
        f"the held-out data gave insufficient evidence ({comparison.candidate_score:.3f} against "
        f"{comparison.serving_score:.3f} for {comparison.query_count:,} query nodes)"
    )
    sample = sample_training_data(holdout.training_graph, candidate.manifest.target_relation, reason)
    if sample.query_count < MIN_QUERY_COUNT:
        return comparison
    return compare_models(candidate, serving_model, holdout.training_graph, sample)


def _get_no_comparison_reason(serving_model: Model, query_count: int) -> str:
    if not serving_model.manifest.recipe:
        return "that model was imported, so its training data is unknown"
    if query_count < MIN_QUERY_COUNT:
        return f"the store's edges give only {query_count} query nodes, expected at least {MIN_QUERY_COUNT}"
    return ""
