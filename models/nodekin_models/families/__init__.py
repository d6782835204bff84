"""The registry of model families. Only the `builder` submodule imports torch."""

from nodekin_models.families.base import Family
from nodekin_models.families.local import LocalFamily
from nodekin_models.families.temporal import TemporalFamily
from nodekin_models.families.transformer import TransformerFamily

__all__ = ["FAMILIES", "Family", "get_family"]

FAMILIES: dict[str, Family] = {
    family.name: family for family in (LocalFamily(), TransformerFamily(), TemporalFamily())
}


def get_family(model_name: str) -> Family:
    """Returns the family of a `--model` value.

    A name that no family lists is local. That includes custom layers that were added to `LAYERS`.
    """
    for family in FAMILIES.values():
        if model_name in family.model_names:
            return family
    return FAMILIES["local"]
