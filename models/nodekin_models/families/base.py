"""The interface of a model family, and the step constructors that families have in common."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nodekin_graph.errors import InputError, format_list
from nodekin_graph.graph import Graph
from nodekin_graph.model.config import StructureConfig
from nodekin_graph.model.manifest import Architecture, Step
from nodekin_graph.schema import Schema
from nodekin_models.config import Recipe

if TYPE_CHECKING:
    from nodekin_models.network import Network

type FamilyName = Literal["local", "transformer", "temporal"]

TEMPORAL_MODEL_NAMES = ("tgat", "tgn", "snapshot")


class NetworkSpec(NamedTuple):
    """The properties of the training data that determine a network's shape."""

    schema: Schema
    input_width: int  # the features, known vector, missing-vector flag and encodings together
    feature_width: int
    spectral_rank: int  # the width of the known vectors
    encoding_width: int
    label_count: int
    multi_label: bool


class Family(ABC):
    """Defines the training behavior that differs between local, transformer and temporal models."""

    name: FamilyName  # the value of `Manifest.family`
    model_names: tuple[str, ...] = ()  # empty for the local family, which has every other layer
    needs_events = False  # whether the graph must be loaded with timestamped events

    @abstractmethod
    def get_defaults(self, recipe: Recipe) -> dict[str, Any]:
        """Returns the option defaults that override those of `Recipe`, for the recipe's task."""

    @abstractmethod
    def validate_recipe(self, recipe: Recipe) -> None:
        """Raises `InputError` if the family does not support the recipe's combination of options."""

    def validate_schema(self, recipe: Recipe, schema: Schema) -> None:
        """Raises `InputError` if the graph was read for a family that aggregates another kind of data."""
        if schema.temporal:
            raise InputError(
                f"the graph holds timestamped events, which --model {recipe.model} does not support; "
                f"expected one of {format_list(TEMPORAL_MODEL_NAMES)}"
            )

    @abstractmethod
    def build_structure(self, recipe: Recipe, graph: Graph) -> StructureConfig:
        """Returns the configuration of the model's attention sets, encodings and event history."""

    @abstractmethod
    def build_architecture(self, recipe: Recipe, spec: NetworkSpec) -> Architecture:
        """Returns the steps of the network."""

    @abstractmethod
    def initialize_network(self, network: Network, recipe: Recipe) -> None:
        """Applies the family's weight initialization to the randomly initialized `network`."""

    @abstractmethod
    def get_task_name(self, recipe: Recipe) -> str:
        """Returns the key of the training task in `nodekin_models.training.trainer.TASKS`."""


def create_layer_step(
    recipe: Recipe, schema: Schema, kind: str, input_width: int, output_width: int, **options: Any
) -> Step:
    """Returns a layer's step, with every field of `LayerShape` and `options`, which may override them."""
    shape = {
        "inputs": input_width,
        "outputs": output_width,
        "heads": recipe.heads,
        "slots": schema.slot_count,
        "last": False,
        "weighted": False,
        "residual": True,
        "dropout": recipe.attention_dropout,
    }
    return Step(kind, shape | options)


def create_linear_step(input_width: int, output_width: int) -> Step:
    """Returns the step of a linear layer."""
    return Step("linear", {"in_features": input_width, "out_features": output_width})
