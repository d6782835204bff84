"""Reads the graph and the model of a store for `train`, and chooses between a warm start and a new model."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nodekin_api.inspection import log_graph_summary
from nodekin_api.recipe_arguments import LABEL_TASKS, resolve_recipe
from nodekin_graph.errors import InputError
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_graph.schema import Column
from nodekin_models.recipe import Recipe
from nodekin_models.retraining import WARM_START_EPOCHS
from nodekin_models.training.warm_start import get_from_scratch_reason
from nodekin_server.store.generations import Generation, read_current_graph, read_with_retry

logger = logging.getLogger(__name__)


class RetrainingPlan(NamedTuple):
    """The inputs of a training run on a store."""

    graph: Graph
    recipe: Recipe
    serving_model: Model
    is_warm_start: bool


@contextmanager
def plan_retraining(
    store_directory: Path, settings: dict[str, Any], from_scratch: bool
) -> Iterator[RetrainingPlan]:
    """Yields a store's current graph, a copy of its model, and that model's recipe with `settings` applied.

    The model is copied because a server deletes the original at its next checkpoint.
    """
    with tempfile.TemporaryDirectory(prefix="nodekin-") as scratch_directory:

        def read_store(generation: Generation) -> tuple[Graph, Model]:
            checkpoint, graph, _ = read_current_graph(generation)
            checkpoint.model.erase_vectors(graph.tombstones)
            model_directory = Path(tempfile.mkdtemp(dir=scratch_directory), "model")
            checkpoint.model.copy_to(model_directory)
            return graph, Model.open(model_directory)

        graph, model = read_with_retry(store_directory, read_store)
        log_graph_summary(graph)
        recipe = resolve_recipe(settings, model.manifest.recipe)
        if recipe.task in LABEL_TASKS:
            raise InputError(
                f"the task {recipe.task!r} needs labels, but the store {store_directory} holds no labels; "
                "train from the tables with --label, or give another --task"
            )
        is_warm_start = not from_scratch and _choose_warm_start(model, graph, recipe)
        if is_warm_start and "epochs" not in settings:
            recipe = msgspec.structs.replace(recipe, epochs=WARM_START_EPOCHS)
        graph = _select_added_features(graph, model, is_warm_start)
        yield RetrainingPlan(graph, recipe, model, is_warm_start)


def _choose_warm_start(model: Model, graph: Graph, recipe: Recipe) -> bool:
    if reason := get_from_scratch_reason(model, resolve_recipe({}, model.manifest.recipe), graph, recipe):
        logger.info("training from scratch: %s", reason)
    else:
        logger.info("warm start from the store's model %s", model.id)
    return not reason


def _select_added_features(graph: Graph, model: Model, is_warm_start: bool) -> Graph:
    """Returns `graph` with a schema in which the columns of `add_column` are features, where possible.

    A warm start cannot change the inputs of `model`, and an encoder cannot be fitted without values.
    """

    def select_column(type_index: int, column: Column) -> Column:
        if not column.trainable:
            return column
        values = graph.columns[type_index][column.name]
        is_feature = values.null_count < len(values)
        if is_warm_start:
            model_column = model.manifest.schema.node_types[type_index].find_column(column.name)
            is_feature = model_column is not None and model_column.feature
        if is_feature:
            logger.info("the added column %r is a feature", column.name)
        else:
            explanation = "pass --from-scratch to use it" if is_warm_start else "it has no values"
            logger.info("the added column %r is not a feature; %s", column.name, explanation)
        return msgspec.structs.replace(column, feature=is_feature)

    node_types = tuple(
        msgspec.structs.replace(
            node_type, columns=tuple(select_column(type_index, column) for column in node_type.columns)
        )
        for type_index, node_type in enumerate(graph.schema.node_types)
    )
    return dataclasses.replace(graph, schema=msgspec.structs.replace(graph.schema, node_types=node_types))
