"""Trains a model and writes it to a model directory."""

from __future__ import annotations  # so that inspect.signature needs none of the deferred imports

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from nodekin_api.arguments import AnyPath, to_path, validate_choice, validate_keywords
from nodekin_api.devices import DeviceName
from nodekin_api.errors import add_keyword_notes
from nodekin_api.inspection import log_graph_summary
from nodekin_api.recipe_arguments import (
    LABEL_TASKS,
    RECIPE_KEYWORDS,
    merge_recipe_settings,
    resolve_recipe,
    validate_model_options,
)
from nodekin_api.table_arguments import TABLE_KEYWORDS, resolve_tables
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import InputError
from nodekin_models.evaluation.result import EvaluationResult, ScenarioScores
from nodekin_models.recipe import TEMPORAL_MODELS, Recipe
from nodekin_tables.config import Tables

if TYPE_CHECKING:
    import torch

    from nodekin_graph.graph import Graph
    from nodekin_graph.model.directory import Model
    from nodekin_graph.model.manifest import Comparison
    from nodekin_models.training.trainer import Progress, ValidationCallback
    from nodekin_models.training.validation import RankingValidation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingProgress:
    """The state of training after one optimizer step."""

    epoch: int  # from 1
    step: int  # from 1, over all epochs
    step_count: int  # the total, unless training stops early
    loss: float
    best_score: str  # the name and value of the best validation score so far, or ""

    def __str__(self) -> str:
        text = f"epoch {self.epoch}, loss {self.loss:.3f}"
        return f"{text}, best {self.best_score}" if self.best_score else text


@dataclass(frozen=True)
class TrainingResult:
    """The model that `train` wrote.

    Attributes:
        recipe: Every training option that was used, including the defaults.
        epoch_count: The number of epochs that ran, which early stopping can reduce.
        validation_metrics: The metrics of the epoch that was kept; "score" is the one that selected it.
            Empty if the task has no validation, if there were no epochs, or if the graph is too small.
        validation_metric_name: The name of the "score" metric; "" if the task has no validation.
        baseline_comparison: The scores of the model and of the baselines on the validation data, as in
            `EvaluationResult.scenarios`. Empty unless `compare` is set and the task predicts links.
        is_warm_start: Whether training continued from the store's model. A warm start has no validation.
        serving_comparison: With `store`, the scores of this model and of the store's, if they were compared.
        is_clearly_worse: Whether `rollout` will reject the model because of `serving_comparison`.
        validation_evaluation: `baseline_comparison` with its protocol and notes, or None if that is empty.
    """

    model_directory: Path
    model_id: str
    recipe: Recipe
    epoch_count: int
    validation_metrics: Mapping[str, float]
    validation_metric_name: str
    baseline_comparison: ScenarioScores
    is_warm_start: bool = False
    serving_comparison: Comparison | None = None
    is_clearly_worse: bool = False
    validation_evaluation: EvaluationResult | None = None


@add_keyword_notes()
def train(
    tables: Tables | None = None,
    *,
    output_directory: AnyPath,
    store: AnyPath | None = None,
    from_scratch: bool = False,
    recipe: Recipe | None = None,
    device: DeviceName = "auto",
    compare: bool = True,
    on_progress: Callable[[TrainingProgress], object] | None = None,
    **options: Any,
) -> TrainingResult:
    """Trains a model, exports it to ONNX, verifies the export and writes it to `output_directory`.

        tables = {"nodes": {"movie": movies}, "edges": {("user", "movie"): ratings}}
        train(**tables, model="sage", epochs=2, output_directory="model")
        build_store("model", **tables, output_directory="store")

    Nothing is printed. To see status messages, call `logging.basicConfig(level="INFO")`.

    Args:
        tables: A `Tables` value, as an alternative to the table options.
        output_directory: A new or empty directory, or an earlier model, which is replaced.
        store: A store whose current graph is used instead of tables. Its model's recipe sets the defaults.
            Training continues from that model, by default for 1 epoch, and the result is compared with it.
        from_scratch: Whether to train a new model on `store` instead. A changed architecture implies it.
        recipe: A complete Recipe, such as `TrainingResult.recipe`. The defaults that depend on the task
            and the model are not applied to it. Training options override it.
        device: "auto" uses a GPU if there is one.
        compare: Whether to score the baselines on the validation nodes too.
        on_progress: Called after each step. By default, one line per epoch is logged.
        **options: Table options and training options, with the names of the config file's keys.

    Table options (the same for every function of this package):
        nodes: {type: table}. A table is a path, a pandas or Polars DataFrame, or an Arrow table. It can
            also be a list of tables, or a NodeTable with options for that table alone. A table without a
            dict has the default type.
        edges: {(source, target): table} or {(source, relation, target): table}; likewise with EdgeTable.
        config: A TOML file of table options, with training options under [train]. Keywords append to its
            lists and override its other values.
        id, ignore, keep: The node columns that hold ids; that are not read; that are stored but are not
            features.
        kinds: {column: "number", "category", "tags", "text", "date" or "vector"}, where inference is wrong.
        label, split: The node columns with the labels, and with the marks "train", "val" and "test".
        graph, graphs: For many small graphs, the column with each node's graph, and a table of the graphs.
        source_column, target_column, weight, time, event_features: The columns of the edge tables.
        relation_column: The edge column with each row's event type. Each value becomes a relation.
        directed, skip_incomplete, min_weight, aggregate: How edge rows become edges.
        delimiter, quote, escape, charset, header, skip_rows, skip_last, sheet, decimal, date_order,
            first_id: How files are parsed. Each takes one value for all files, or {file name: value}.

    Training options (the fields of Recipe; many defaults depend on the task):
        model: "sage" (default), "sage-gcn", "sage-pool", "sage-lstm", "gcn", "gat", "gatv2", "graphormer",
            "gps", "tgn", "tgat", "snapshot", or a name registered in `nodekin_models.layers.LAYERS`.
        task: "link" (default), "walk", "label" or "graph".
        target_relation: The relation that the task "link" predicts. The other relations are only input.
        ranker: Whether the task "link" also fits a ranker, which `recommend` then applies. Default: True.
        Optimization: epochs, patience, batch_size, learning_rate, weight_decay, negatives, seed,
            transductive.
        Sampling: sampler, fanouts, parts, parts_per_batch, max_neighbors.
        Architecture: layers, dim, heads, last_heads, residual, normalize, dropout, attention_dropout.
        Inputs: spectral_rank, text_model, encoding, walk_steps, eigenvectors.
        Transformers: attention, local, set_size, hops, clusters.
        Temporal models: history, memory, window, windows, join, validation_share.
        Tasks other than "link": pooling, activation, vectors, head, walk_length, metric.

    Raises:
        InputError: A table or an option is invalid.
        StateError: A directory or the device cannot be used. Both are subclasses of UserError.
    """
    validate_keywords("train", options, (*TABLE_KEYWORDS, *RECIPE_KEYWORDS))
    recipe_options = {name: options.pop(name) for name in RECIPE_KEYWORDS if name in options}
    table_set = resolve_tables(tables, **options)
    settings = merge_recipe_settings(table_set, recipe, recipe_options)
    recipe = resolve_recipe(settings)
    if store is None:
        validate_model_options(recipe, recipe_options)
    _validate_graph_source(table_set, store)

    from nodekin_graph.model.directory import require_model_target

    require_model_target(model_directory := to_path(output_directory))
    torch_device = _select_device(device)

    from nodekin_models.evaluation.validation import ValidationComparison

    comparison = ValidationComparison()
    train_and_save = partial(
        _train_and_save,
        model_directory,
        torch_device,
        on_progress or _EpochLogger(),
        comparison.score_model if compare else None,
    )
    if store is None:
        result, ranking, has_ranker = train_and_save(_load_table_graph(table_set, recipe), recipe)
    else:
        from nodekin_api.retraining import plan_retraining

        with plan_retraining(to_path(store), settings, from_scratch) as plan:
            result, ranking, has_ranker = train_and_save(*plan)
    if compare and (evaluation := comparison.build_result(result.model_id, ranking, has_ranker)):
        return replace(result, baseline_comparison=evaluation.scenarios, validation_evaluation=evaluation)
    return result


def _validate_graph_source(table_set: TableSet, store: AnyPath | None) -> None:
    if store is None and not table_set.tables.edges:
        raise InputError("training needs an edge table, but got none; give --edges [SOURCE:TARGET=]FILE")
    if store is not None and not table_set.is_empty:
        raise InputError(
            f"expected either --store or table options, but got both; the store {store} already "
            "defines its columns and relations"
        )


def _select_device(name: DeviceName) -> torch.device:
    validate_choice("device", name, get_args(DeviceName))
    from nodekin_models.backends.cuda import select_training_device

    device, reason = select_training_device(name)
    logger.info("training on %s (%s)", device.type, reason)
    return device


def _load_table_graph(table_set: TableSet, recipe: Recipe) -> Graph:
    needs_labels = recipe.task in LABEL_TASKS
    graph = table_set.load_graph(with_labels=needs_labels, temporal=recipe.model in TEMPORAL_MODELS)
    log_graph_summary(graph)
    if (label := table_set.tables.label) and not needs_labels:
        logger.info(
            "the task %r ignores the label column %r; the task 'label' predicts it", recipe.task, label
        )
    return graph


def _train_and_save(
    model_directory: Path,
    device: torch.device,
    on_progress: Callable[[TrainingProgress], object],
    on_validation: ValidationCallback | None,
    graph: Graph,
    recipe: Recipe,
    serving_model: Model | None = None,
    is_warm_start: bool = False,
) -> tuple[TrainingResult, RankingValidation | None, bool]:
    """Returns the result without baselines, the scenarios to score them on, and whether there is a ranker.

    None of these references the network, so its memory is freed before the baselines run.
    """
    from nodekin_export import save_model
    from nodekin_graph.model.comparison import check_candidate
    from nodekin_models.retraining import retrain_model
    from nodekin_models.training import trainer

    def report_progress(progress: Progress) -> None:
        on_progress(
            TrainingProgress(progress.epoch, progress.step, progress.steps, progress.loss, progress.best)
        )

    resolved_directory = model_directory.resolve()
    checkpoint_path = resolved_directory.with_name(f".{resolved_directory.name}.unfinished")
    if serving_model:
        training_outcome = retrain_model(
            graph,
            recipe,
            serving_model,
            is_warm_start,
            report_progress,
            checkpoint_path,
            device,
            on_validation,
        )
    else:
        training_outcome = trainer.train(
            graph, recipe, report_progress, checkpoint_path, device=device, on_validation=on_validation
        )
    logger.info("trained %s for %d epochs", recipe.model, training_outcome.epochs)
    if training_outcome.ranker.description:
        logger.info("%s", training_outcome.ranker.description)
    model = save_model(*training_outcome.bundle, model_directory)
    checkpoint_path.unlink(missing_ok=True)
    logger.info("wrote model %s to %s; ONNX matches torch", model.id, model_directory)
    validation = training_outcome.validation_result
    result = TrainingResult(
        model_directory,
        model.id,
        recipe,
        training_outcome.epochs,
        validation.metrics,
        validation.score_name,
        {},
        is_warm_start,
    )
    if serving_model:
        candidate_check = check_candidate(model, serving_model.id)
        logger.info("%s", candidate_check.description)
        result = replace(
            result,
            serving_comparison=model.manifest.comparison,
            is_clearly_worse=candidate_check.is_clearly_worse,
        )
    return result, validation.ranking, model.manifest.ranker is not None


class _EpochLogger:
    """A progress callback that logs the first step of each epoch."""

    def __init__(self) -> None:
        self._last_epoch = 0

    def __call__(self, progress: TrainingProgress) -> None:
        if progress.epoch > self._last_epoch:
            logger.info("%s", progress)
        self._last_epoch = progress.epoch
