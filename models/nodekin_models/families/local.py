"""Local models, whose layers aggregate a node's direct neighbors."""

from typing import TYPE_CHECKING, Any

from nodekin_graph.errors import InputError, format_list
from nodekin_graph.graph import Graph
from nodekin_graph.model.config import Encoding, SearchLimits, StructureConfig
from nodekin_graph.model.manifest import Architecture, Step
from nodekin_graph.schema import Schema
from nodekin_models.config import Recipe
from nodekin_models.families.base import (
    Family,
    FamilyName,
    NetworkSpec,
    create_layer_step,
    create_linear_step,
)

if TYPE_CHECKING:
    from nodekin_models.network import Network

_SAMPLED_DEFAULTS: dict[str, Any] = {"spectral_rank": None, "fanouts": (25, 10)}
_TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "link": {},
    "walk": {**_SAMPLED_DEFAULTS, "normalize": True, "negatives": 20, "epochs": 5, "weight_decay": 0},
    "label": {
        **_SAMPLED_DEFAULTS,
        "dropout": 0.5,
        "metric": "cosine",
        "epochs": 100,
        "patience": 10,
        "learning_rate": 0.005,
        "weight_decay": 0.0005,
    },
    "graph": {
        "spectral_rank": 0,
        "max_neighbors": 0,
        "attention": "full",
        "metric": "cosine",
        "dim": 64,
        "layers": 3,
        "batch_size": 32,
        "epochs": 60,
        "patience": 60,
        "learning_rate": 0.002,
        "weight_decay": 0.01,
    },
}
MIN_BATCH_NORM_SIZE = 8


class LocalFamily(Family):
    """GraphSAGE, GCN, GAT and custom layers. `TransformerFamily` extends it."""

    name: FamilyName = "local"

    def get_defaults(self, recipe: Recipe) -> dict[str, Any]:
        return dict(_TASK_DEFAULTS[recipe.task])

    def validate_recipe(self, recipe: Recipe) -> None:
        if recipe.task == "graph":
            _validate_graph_task(recipe)
        encodings = self._get_encodings(recipe)
        if recipe.vectors == "unit-sum" and recipe.task != "link" and encodings:
            raise InputError(
                "`vectors` is 'unit-sum', which would also normalize the encodings "
                f"({format_list(encodings)}); use 'raw' or 'scaled'"
            )

    def build_structure(self, recipe: Recipe, graph: Graph) -> StructureConfig:
        return StructureConfig(
            self._get_set_limits(recipe),
            self._get_encodings(recipe),
            recipe.walk_steps,
            recipe.eigenvectors,
            pooling=recipe.pooling if recipe.task == "graph" else None,
        )

    def build_architecture(self, recipe: Recipe, spec: NetworkSpec) -> Architecture:
        dim = spec.label_count if spec.label_count and not recipe.head else recipe.dim
        if recipe.task == "link":
            steps = self._build_link_steps(recipe, spec)
        else:
            steps = self._build_plain_steps(recipe, spec, dim)
            if recipe.vectors == "unit-sum":
                steps.insert(0, Step("normalize", {"p": 1}))
        head = _build_head(recipe, spec, dim) if spec.label_count else []
        return Architecture(recipe.model, recipe.layers, dim, spec.spectral_rank, tuple(steps), tuple(head))

    def initialize_network(self, network: Network, recipe: Recipe) -> None:
        """Initializes a link network as a linear filter of the known vectors. Other tasks are unchanged."""
        if recipe.task != "link":
            return
        for layer in network.layers:
            if layer.shape.last:
                layer.start_as_blend(2.0, 1.0)
            else:
                layer.start_as_blend(1.0, 0.0)

    def get_task_name(self, recipe: Recipe) -> str:
        return recipe.task

    def _get_encodings(self, recipe: Recipe) -> tuple[Encoding, ...]:
        return tuple(sorted(set(recipe.encoding)))

    def _get_set_limits(self, recipe: Recipe) -> SearchLimits | None:
        """Returns the limits of the search for a node's attention set, if the model has such sets."""
        return None

    def _get_layer_options(self, recipe: Recipe) -> dict[str, Any]:
        """Returns the layer's constructor options other than `LayerShape`."""
        return {}

    def _build_link_steps(self, recipe: Recipe, spec: NetworkSpec) -> list[Step]:
        """Returns an input map, and then the layers, each followed by a step that depends on the degree."""
        dim = recipe.dim
        input_options = {
            "types": len(spec.schema.node_types),
            "features": spec.feature_width,
            "rank": spec.spectral_rank,
            "outputs": dim,
        }
        if spec.encoding_width:
            input_options["encodings"] = spec.encoding_width
        steps = [Step("input_map", input_options)]
        for layer_index in range(recipe.layers):
            is_last = layer_index == recipe.layers - 1
            steps += create_dropout_steps(recipe)
            steps.append(self._create_layer(recipe, spec.schema, dim, dim, is_last))
            steps += create_normalize_steps(recipe)
            steps.append(Step("degree_gate" if is_last else "degree_steps", {"width": dim}))
        return steps

    def _build_plain_steps(self, recipe: Recipe, spec: NetworkSpec, output_width: int) -> list[Step]:
        """Returns the network of the original papers: layers with an activation between them."""
        steps: list[Step] = []
        for layer_index in range(recipe.layers):
            is_last = layer_index == recipe.layers - 1
            layer_input_width = recipe.dim if layer_index else spec.input_width
            layer_output_width = output_width if is_last else recipe.dim
            steps += create_dropout_steps(recipe)
            steps.append(
                self._create_layer(recipe, spec.schema, layer_input_width, layer_output_width, is_last)
            )
            if not is_last:
                steps.append(Step(recipe.activation))
            steps += create_normalize_steps(recipe)
        return steps

    def _create_layer(
        self, recipe: Recipe, schema: Schema, input_width: int, output_width: int, is_last: bool
    ) -> Step:
        options: dict[str, Any] = {"last": is_last, "weighted": schema.weighted, "residual": recipe.residual}
        if is_last and recipe.last_heads:
            options["heads"] = recipe.last_heads
        options |= self._get_layer_options(recipe)
        local_layer = options.get("local", recipe.model)
        if recipe.task == "graph" and local_layer == "sage" and not recipe.max_neighbors:
            options["sums"] = True  # as in GIN, because a mean cannot count a node's neighbors of each kind
        return create_layer_step(recipe, schema, recipe.model, input_width, output_width, **options)


def create_dropout_steps(recipe: Recipe) -> list[Step]:
    """Returns a dropout step if the recipe enables dropout, and no step otherwise."""
    return [Step("dropout", {"p": recipe.dropout})] if recipe.dropout else []


def create_normalize_steps(recipe: Recipe) -> list[Step]:
    """Returns an L2 normalization step if the recipe enables it, and no step otherwise."""
    return [Step("normalize")] if recipe.normalize else []


def _build_head(recipe: Recipe, spec: NetworkSpec, embedding_width: int) -> list[Step]:
    """Returns the steps from an embedding to its label probabilities."""
    steps = []
    if recipe.head:
        if recipe.task == "graph" and recipe.batch_size >= MIN_BATCH_NORM_SIZE:
            # Pooled graph embeddings differ little from their mean.
            steps.append(Step("batch_norm", {"num_features": embedding_width}))
        steps += [*create_dropout_steps(recipe), create_linear_step(embedding_width, spec.label_count)]
    return [*steps, Step("sigmoid" if spec.multi_label else "softmax")]


def _validate_graph_task(recipe: Recipe) -> None:
    if recipe.attention in ("linear", "coarse"):
        raise InputError(
            f"--attention {recipe.attention} summarizes a single large graph; "
            "--task graph requires --attention full or sparse"
        )
    if recipe.spectral_rank:
        raise InputError(
            f"--task graph uses no known vectors: expected --spectral-rank 0, got {recipe.spectral_rank}"
        )
    if recipe.sampler != "neighbor":
        raise InputError(
            f"--task graph trains on whole graphs without sampling; remove --sampler {recipe.sampler}"
        )
