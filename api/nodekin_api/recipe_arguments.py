"""Merges a store's recipe, a config file's [train] table, a Recipe and keyword arguments into one Recipe."""

from collections.abc import Mapping
from typing import Any

import msgspec

from nodekin_api.arguments import convert_settings, to_builtin, to_list, wrap_validation_errors
from nodekin_api.table_set import TableSet
from nodekin_graph.errors import InputError, quote_value
from nodekin_models.recipe import ARCHITECTURE_OPTIONS, MODELS_BY_OPTION, Recipe, parse_recipe

RECIPE_KEYWORDS = Recipe.__struct_fields__
LABEL_TASKS = ("label", "graph")
_LIST_OPTIONS = ("encoding", "fanouts")
_SOURCE = "the training options"


def merge_recipe_settings(
    table_set: TableSet, recipe: Recipe | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the merge of the config file's [train] table, `recipe` and `options`, in that order."""
    if not isinstance(recipe, Recipe | None):
        raise InputError(
            f"recipe must be a Recipe, got {type(recipe).__name__}; pass single training options as keywords"
        )
    overrides = msgspec.structs.asdict(recipe) if recipe else {}
    for name, value in options.items():
        overrides[name] = to_list(to_builtin(value)) if name in _LIST_OPTIONS else to_builtin(value)
    settings = {**table_set.train_settings, **overrides}
    if settings.get("task") == "label" and table_set.tables.graph:
        settings["task"] = "graph"
    # The file is also validated alone, so that its errors name the file. Valid keys depend on the task.
    convert_settings(table_set.train_settings, Recipe, config_source := f"{table_set.config_path}, [train]")
    task = convert_settings(settings, Recipe, _SOURCE).task
    with wrap_validation_errors(config_source):
        parse_recipe({**table_set.train_settings, "task": task})
    return settings


def resolve_recipe(settings: dict[str, Any], previous_settings: Mapping[str, Any] | None = None) -> Recipe:
    """Returns the Recipe for `settings`. Missing values come from `previous_settings`, or are defaults.

    `previous_settings` are those of a store's model. If the task changes, only their architecture is kept.
    """
    inherited_settings = dict(previous_settings or {})
    if inherited_settings and settings.get("task", inherited_settings["task"]) != inherited_settings["task"]:
        inherited_settings = {
            name: value for name, value in inherited_settings.items() if name in ARCHITECTURE_OPTIONS
        }
    with wrap_validation_errors(_SOURCE):
        return parse_recipe(inherited_settings | settings)


def validate_model_options(recipe: Recipe, options: Mapping[str, Any]) -> None:
    """Raises InputError if `options` has an option that the recipe's model would ignore."""
    for name, model_names in MODELS_BY_OPTION.items():
        if name in options and recipe.model not in model_names:
            raise InputError(
                f"--{name} is for --model {' or '.join(model_names)}, but the model is "
                f"{quote_value(recipe.model)}"
            )
