"""Parses training options into a `Recipe`. Importing this module does not import torch."""

from typing import Any

import msgspec

from nodekin_models.config import Recipe
from nodekin_models.families import FAMILIES, get_family

__all__ = [
    "ARCHITECTURE_OPTIONS",
    "MODELS_BY_OPTION",
    "TEMPORAL_MODELS",
    "TRANSFORMER_MODELS",
    "Recipe",
    "parse_recipe",
]

TEMPORAL_MODELS = FAMILIES["temporal"].model_names
TRANSFORMER_MODELS = FAMILIES["transformer"].model_names
# The options that apply to only some models, with those models.
MODELS_BY_OPTION = {"attention": TRANSFORMER_MODELS, "local": ("gps", "snapshot"), "window": ("snapshot",)}
# The options that a retraining inherits from the previous model even if the task changes.
ARCHITECTURE_OPTIONS = (
    *("model", "layers", "dim", "heads", "residual", "max_neighbors"),
    *("text_model", "encoding", "attention", "local"),
)
_NON_LINK_OPTIONS = ("activation", "head", "walk_length", "metric")


def parse_recipe(settings: dict[str, Any]) -> Recipe:
    """Returns the recipe with `settings`, and with its task's and family's defaults for the other options.

    Raises `msgspec.ValidationError` for an unknown option or an invalid value.
    """
    requested_recipe = msgspec.convert(settings, Recipe)
    if requested_recipe.task == "link":
        _reject_non_link_options(requested_recipe)
    elif requested_recipe.target_relation is not None:
        raise msgspec.ValidationError(
            f"`target_relation` is {requested_recipe.target_relation!r}, but the task "
            f"`{requested_recipe.task}` predicts no relation; remove the option or use the task `link`"
        )
    defaults = get_family(requested_recipe.model).get_defaults(requested_recipe)
    return msgspec.convert(defaults | settings, Recipe)


def _reject_non_link_options(recipe: Recipe) -> None:
    for name in _NON_LINK_OPTIONS:
        value, default = getattr(recipe, name), getattr(Recipe(), name)
        if value != default:
            raise msgspec.ValidationError(
                f"`{name}` is {value!r}, but the task `link` supports only {default!r}; "
                "remove the option or change the task"
            )
