"""Creates an untrained model from a recipe and a graph."""

from typing import NamedTuple

import msgspec
import numpy as np
import torch

from nodekin_graph.arrays import BoolArray, HashArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.features.layout import Assets, Encoders, InputLayout, fit_encoders
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.features.text_model import TextModel
from nodekin_graph.graph import Graph
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.schema import Schema
from nodekin_models.config import Recipe
from nodekin_models.data.encodings import compute_laplacian_basis, fit_encoding_statistics
from nodekin_models.data.svd import choose_spectral_rank
from nodekin_models.families import FAMILIES, get_family
from nodekin_models.families.base import NetworkSpec
from nodekin_models.layers import LAYERS
from nodekin_models.network import Network
from nodekin_models.steps import ACTIVATIONS

FEATURELESS_SPECTRAL_RANK = 128  # what `spectral_rank=None` means for a graph without features


class ModelBundle(NamedTuple):
    """The contents of a model directory, in memory."""

    network: Network
    manifest: Manifest
    assets: Assets


def create_model(
    graph: Graph,
    visible: BoolArray,
    recipe: Recipe,
    text_model: TextModel | None = None,
    labels: tuple[str, ...] = (),
    multi_label: bool = False,
) -> ModelBundle:
    """Returns a model with untrained weights, and with encoders fitted on the `visible` nodes.

    Pass `text_model` if the model that `recipe.text_model` names is already loaded.
    """
    _validate_names(recipe)
    _validate_schema(recipe, graph.schema)
    family = get_family(recipe.model)
    family.validate_recipe(recipe)

    assets = Assets(
        text=(text_model or TextModel.from_name(recipe.text_model)) if recipe.text_model else None
    )
    encoders = fit_encoders(graph, visible, assets.text, scaled=recipe.vectors == "scaled")
    rank = choose_rank(graph, recipe, encoders)
    marks_type = recipe.task == "link" or len(encoders) > 1 or not _has_features(encoders)
    layout = InputLayout(encoders, rank, assets, marks_type)

    structure = family.build_structure(recipe, graph)
    input_width = layout.width + structure.width
    spec = NetworkSpec(
        graph.schema, input_width, layout.feature_width, rank, structure.width, len(labels), multi_label
    )
    architecture = family.build_architecture(recipe, spec)
    network = Network(architecture)
    with torch.no_grad():
        family.initialize_network(network, recipe)

    manifest = network.build_manifest(
        family=family.name,
        structure=structure,
        architecture=architecture,
        metric=recipe.metric,
        max_neighbors=recipe.max_neighbors or None,
        marks_type=marks_type,
        labels=labels,
        multi_label=multi_label,
        recipe=msgspec.to_builtins(recipe),
        schema=graph.schema,
        encoders=encoders,
    )
    assets = assets._replace(
        basis=compute_laplacian_basis(graph, structure), superseded=_find_superseded_tombstones(graph)
    )
    return ModelBundle(network, fit_encoding_statistics(manifest, graph, visible, assets.basis), assets)


def recreate_model(parent: ModelBundle, graph: Graph, recipe: Recipe) -> ModelBundle:
    """Returns a model for `graph` with untrained weights, and with the architecture and encoders of `parent`.

    It also keeps the Laplacian eigenvectors, because recomputed ones would not suit the parent's weights.
    """
    network = Network(parent.manifest.architecture)
    with torch.no_grad():
        get_family(recipe.model).initialize_network(network, recipe)
    manifest = msgspec.structs.replace(
        parent.manifest,
        recipe=msgspec.to_builtins(recipe),
        schema=graph.schema,
        text_bounds=(),
        comparison=None,
        no_comparison_reason="",
        files={},
        original_id="",
    )
    if basis := parent.assets.basis:
        is_in_graph = np.isin(basis.hashes, graph.ids.hashes[: graph.count])
        basis = NodeVectors(basis.hashes[is_in_graph], basis.vectors[is_in_graph])
    assets = Assets(text=parent.assets.text, basis=basis, superseded=_find_superseded_tombstones(graph))
    return ModelBundle(network, manifest, assets)


def choose_rank(graph: Graph, recipe: Recipe, encoders: Encoders) -> int:
    """Returns the width of the known vectors of a new model for `graph`."""
    max_rank = recipe.spectral_rank
    if max_rank is None:
        max_rank = 0 if _has_features(encoders) else FEATURELESS_SPECTRAL_RANK
    return choose_spectral_rank(graph, min(max_rank, recipe.dim))


def _has_features(encoders: Encoders) -> bool:
    return any(encoder.width for type_encoders in encoders for encoder in type_encoders)


def _find_superseded_tombstones(graph: Graph) -> HashArray:
    """Returns `Assets.superseded`: the sorted keys of the tombstones whose nodes are in `graph` again."""
    is_recreated = np.isin(graph.tombstones.hashes, graph.ids.hashes[: graph.count])
    return np.sort(graph.tombstones.select(is_recreated).keys)


def _validate_names(recipe: Recipe) -> None:
    local_names = [name for name in LAYERS if get_family(name).name == "local"]
    model_names = local_names + [name for family in FAMILIES.values() for name in family.model_names]
    for description, name, valid_names in (
        ("model", recipe.model, model_names),
        ("local layer", recipe.local, local_names),
        ("activation", recipe.activation, ACTIVATIONS),
    ):
        if name not in valid_names:
            raise InputError(
                f"unknown {description} {quote_value(name)}; expected one of {format_list(valid_names, 20)}"
            )


def _validate_schema(recipe: Recipe, schema: Schema) -> None:
    get_family(recipe.model).validate_schema(recipe, schema)
    has_text = any(
        column.kind == "text" and column.feature
        for node_type in schema.node_types
        for column in node_type.columns
    )
    if recipe.text_model and not has_text:
        raise InputError(
            f"--text-model is {quote_value(recipe.text_model)}, but no feature column has the kind `text`; "
            "set one with --column NAME=text"
        )
