"""Temporal models, whose layers aggregate a node's latest events."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nodekin_graph.errors import InputError, format_list
from nodekin_graph.graph import Graph
from nodekin_graph.model.config import StructureConfig, TemporalConfig
from nodekin_graph.model.manifest import Architecture
from nodekin_graph.schema import Schema
from nodekin_models.config import Recipe
from nodekin_models.families.base import (
    TEMPORAL_MODEL_NAMES,
    Family,
    NetworkSpec,
    create_layer_step,
    create_linear_step,
)

if TYPE_CHECKING:
    from nodekin_models.network import Network

WINDOWS_PER_TIME_SPAN = 100  # the default window length is the training events' time span divided by this


class TemporalFamily(Family):
    """TGAT, TGN and the snapshot model. They support only link prediction."""

    name = "temporal"
    model_names = TEMPORAL_MODEL_NAMES
    needs_events = True

    def get_defaults(self, recipe: Recipe) -> dict[str, Any]:
        return {
            "layers": 1,
            "heads": 2,
            "spectral_rank": 0,
            "max_neighbors": 0,
            "encoding": ("signature",),
            "batch_size": 200,
            "negatives": 1,
            "epochs": 5,
            "learning_rate": 0.003,
            "weight_decay": 0.1,
        }

    def validate_recipe(self, recipe: Recipe) -> None:
        model_option = f"--model {recipe.model}"
        if recipe.task != "link":
            raise InputError(f"{model_option} requires --task link, got --task {recipe.task}")
        if recipe.layers != 1:
            raise InputError(f"{model_option} requires --layers 1, got --layers {recipe.layers}")
        if other_encodings := sorted(set(recipe.encoding) - {"signature"}):
            raise InputError(
                f"{model_option} supports only --encoding signature, got {format_list(other_encodings)}: "
                "an encoding of the whole graph would leak future events"
            )
        if recipe.spectral_rank:
            raise InputError(
                f"{model_option} requires --spectral-rank 0, got {recipe.spectral_rank}: "
                "known vectors would leak future events"
            )
        if recipe.model == "snapshot" and recipe.local in ("gcn", "sage-lstm"):
            raise InputError(
                f"{model_option} does not support --local {recipe.local}; use sage or gat, for example"
            )

    def validate_schema(self, recipe: Recipe, schema: Schema) -> None:
        if not schema.temporal:
            raise InputError(
                f"--model {recipe.model} requires timestamped events, but the graph was read for a static "
                "model; train from tables with --time COLUMN, or choose another --model"
            )

    def build_structure(self, recipe: Recipe, graph: Graph) -> StructureConfig:
        times = np.unique(graph.events.times if graph.events is not None else ())
        if len(times) < 2:
            raise InputError(
                f"--model {recipe.model} requires events with at least 2 distinct times, got {len(times)}; "
                "select the time column with --time COLUMN"
            )
        window_count, window_length = 0, 0.0
        if recipe.model == "snapshot":
            window_count = recipe.windows
            window_length = recipe.window or float(times[-1] - times[0]) / WINDOWS_PER_TIME_SPAN
        temporal_config = TemporalConfig(
            history=recipe.history,
            memory=recipe.memory if recipe.model == "tgn" else 0,
            unit=float(np.median(np.diff(times))),
            windows=window_count,
            window=window_length,
        )
        return StructureConfig(encodings=recipe.encoding, temporal=temporal_config)

    def build_architecture(self, recipe: Recipe, spec: NetworkSpec) -> Architecture:
        dim = recipe.dim
        create_layer = partial(
            create_layer_step, recipe, spec.schema, features=len(spec.schema.event_columns)
        )
        if recipe.model == "snapshot":
            options = {"local": recipe.local, "windows": recipe.windows, "join": recipe.join}
            layers = [create_layer("snapshots", dim, dim, **options)]
        elif recipe.model == "tgn":
            row_width = dim + recipe.memory
            layers = [
                create_layer("memory", dim, row_width),
                create_layer("temporal_attention", row_width, dim),
            ]
        else:
            layers = [create_layer("temporal_attention", dim, dim)]
        steps = (create_linear_step(spec.input_width, dim), *layers)
        return Architecture(recipe.model, len(layers), dim, 0, steps)

    def initialize_network(self, network: Network, recipe: Recipe) -> None:
        """Changes nothing, because the constructors of event layers set their initial weights."""

    def get_task_name(self, recipe: Recipe) -> str:
        return "temporal_link"
