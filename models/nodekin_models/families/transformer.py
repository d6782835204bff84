"""Graph transformers, whose layers attend to a set of nodes around each node."""

from typing import Any

from nodekin_graph.model.config import Encoding, SearchLimits
from nodekin_graph.model.manifest import Step
from nodekin_models.config import Recipe
from nodekin_models.families.base import NetworkSpec, create_linear_step
from nodekin_models.families.local import LocalFamily, create_dropout_steps, create_normalize_steps

FULL_SET_SIZE = 256
SPARSE_SET_SIZE = 32
SPARSE_FANOUT = 8


class TransformerFamily(LocalFamily):
    """Graphormer and GPS. They support the same tasks as local models."""

    name = "transformer"
    model_names = ("graphormer", "gps")

    def get_defaults(self, recipe: Recipe) -> dict[str, Any]:
        defaults = super().get_defaults(recipe)
        # With a smaller fan-out, training would fill a set with nodes that are not in it during serving.
        defaults["fanouts"] = (SPARSE_SET_SIZE,)
        if recipe.task == "label":
            defaults["learning_rate"] = 0.002
        if recipe.attention == "full":
            defaults.setdefault("max_neighbors", FULL_SET_SIZE)
        return defaults

    def _get_encodings(self, recipe: Recipe) -> tuple[Encoding, ...]:
        encodings = set(recipe.encoding)
        if recipe.model == "graphormer":
            encodings.add("degree")  # the paper's centrality encoding
        return tuple(sorted(encodings))

    def _get_set_limits(self, recipe: Recipe) -> SearchLimits:
        if recipe.attention == "full":
            set_size = fanout = hop_count = recipe.set_size or FULL_SET_SIZE
        else:
            set_size, fanout, hop_count = recipe.set_size or SPARSE_SET_SIZE, SPARSE_FANOUT, recipe.hops
        if recipe.max_neighbors:
            # Invalidation assumes that no search follows more of a node's list than that node aggregates.
            fanout = min(fanout, recipe.max_neighbors)
        return SearchLimits(set_size, fanout, hop_count)

    def _get_layer_options(self, recipe: Recipe) -> dict[str, Any]:
        # In link prediction an embedding's norm encodes popularity, which a layer norm would remove.
        options: dict[str, Any] = {
            "attention": recipe.attention,
            "norm": recipe.task != "link",
            "clusters": recipe.clusters,
        }
        if recipe.model == "gps":
            options["local"] = recipe.local
        return options

    def _build_plain_steps(self, recipe: Recipe, spec: NetworkSpec, output_width: int) -> list[Step]:
        """Returns a linear input layer, and then transformer layers of constant width."""
        dim = recipe.dim
        steps = [*create_dropout_steps(recipe), create_linear_step(spec.input_width, dim)]
        steps += [self._create_layer(recipe, spec.schema, dim, dim, is_last=False)] * recipe.layers
        if recipe.model == "graphormer":
            steps.append(Step("layer_norm", {"normalized_shape": dim}))
        if output_width != dim:
            steps.append(create_linear_step(dim, output_width))
        return steps + create_normalize_steps(recipe)
