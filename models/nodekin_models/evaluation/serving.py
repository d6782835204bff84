"""The interface through which an evaluation reaches the serving code, which this package may not import."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import msgspec

from nodekin_graph.arrays import IndexArray
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.graph import Graph
from nodekin_graph.model.directory import Model
from nodekin_models.config import Recipe
from nodekin_models.data.splits import GraphSplit, Scenario
from nodekin_models.evaluation.result import EMBEDDING_METHOD, MODEL_METHOD
from nodekin_models.families.builder import ModelBundle
from nodekin_models.training.trainer import train

RERANK_BY_METHOD = {MODEL_METHOD: True, EMBEDDING_METHOD: False}


class Store(Protocol):
    """A running store. Node indexes are those of the split from which it was built."""

    def recommend(
        self, scenario: Scenario, k: int, rerank: bool, exclude_neighbors: bool = True
    ) -> IndexArray:
        """Returns each query's hits [queries, k], padded with -1.

        Unless `scenario.are_unseen`, a query node that is not stored is sent as an anonymous query.
        """

    def write(self, additions: Graph) -> None:
        """Writes the events and edges of `additions`, with the features of their new nodes, and flushes."""


class Serving(Protocol):
    """Creates temporary models and stores."""

    def save_model(self, bundle: ModelBundle) -> Model:
        """Exports `bundle`. The result is valid until the next call."""

    def open_store(self, model: Model, split: GraphSplit) -> AbstractContextManager[Store]:
        """Builds and opens a store that holds only the visible nodes of `split`."""


class Retrainer(NamedTuple):
    """Trains and exports new models with one recipe."""

    serving: Serving
    recipe: Recipe
    text_model: TextModel | None = None

    @classmethod
    def from_model(cls, serving: Serving, model: Model) -> Retrainer:
        """Returns a retrainer with the recipe and the text model of `model`."""
        return cls(serving, msgspec.convert(model.manifest.recipe, Recipe), model.assets.text)

    def train_model(self, graph: Graph, seed: int) -> Model:
        """Trains without the held-out nodes of `graph`, and with `seed` added to the recipe's."""
        recipe = msgspec.structs.replace(self.recipe, seed=self.recipe.seed + seed, transductive=False)
        return self.serving.save_model(train(graph, recipe, text_model=self.text_model).bundle)
