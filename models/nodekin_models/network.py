"""A stack of layers and steps, divided into the stages that are trained, exported and served."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from nodekin_graph.errors import StateError
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import WEIGHTS_FILE, Architecture, Manifest, Step
from nodekin_models.layers import EVENT_LAYERS, LAYERS, Layer, LayerShape
from nodekin_models.steps import Steps


class Network(nn.Module):
    """The torch modules of an `Architecture`.

    `between[i]` holds the steps before layer i, and `between[-1]` holds those after the last layer.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        layer_classes = LAYERS | EVENT_LAYERS
        step_groups: list[list[Step]] = [[]]
        self.stack = nn.ModuleList()
        for step in architecture.steps:
            if step.kind in layer_classes:
                self.stack.append(_create_layer(layer_classes[step.kind], step.options))
                step_groups.append([])
            else:
                step_groups[-1].append(step)
        self.between = nn.ModuleList(map(Steps.from_steps, step_groups))
        self.head = Steps.from_steps(architecture.head)

    @classmethod
    def load(cls, model: Model) -> Network:
        """Loads a saved model's network in evaluation mode, without advancing torch's random state."""
        if not model.manifest.architecture.steps:
            raise StateError(
                f"{model.directory}: the manifest has no `architecture.steps`, which torch needs to rebuild "
                "the network; retrain the model"
            )
        with torch.random.fork_rng(devices=[]):
            network = cls(model.manifest.architecture)
        network.load_state_dict(safetensors.torch.load((model.directory / WEIGHTS_FILE).read_bytes()))
        return network.eval()

    @property
    def layers(self) -> list[Layer]:
        return cast(list[Layer], list(self.stack))

    def iterate_step_modules(self) -> Iterator[nn.Module]:
        """Yields the module for each entry of `Architecture.steps`, in that order."""
        for index, steps in enumerate(self.between):
            yield from steps.children()
            yield from self.layers[index : index + 1]

    def build_manifest(self, **fields: Any) -> Manifest:
        """Returns a manifest with `fields` and the layer properties that serving needs."""
        return Manifest(
            has_self_term=tuple(layer.has_self_term for layer in self.layers),
            sends_degree=any(layer.sends_degree for layer in self.layers),
            reads_in_order=any(layer.reads_in_order for layer in self.layers),
            row_widths=tuple(layer.row_width for layer in self.layers),
            **fields,
        )

    def compute_first_rows(self, x: Tensor, degrees: Tensor) -> Tensor:
        """Maps inputs [B, F] to the rows [B, M] that the first layer aggregates."""
        return self.layers[0].send(self.between[0](x), degrees)

    def compute_next_rows(
        self, layer_index: int, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor
    ) -> Tensor:
        """Runs one layer, and returns the next layer's rows or, after the last layer, the embeddings."""
        next_index = layer_index + 1
        state = self.layers[layer_index].receive(self_rows, rows, weights, degrees)
        state = self.between[next_index](state, degrees)
        return self.layers[next_index].send(state, degrees) if next_index < len(self.stack) else state

    def embed_unseen(
        self, x: Tensor, neighbors: Tensor, weights: Tensor, degrees: Tensor, tables: Sequence[Tensor]
    ) -> Tensor:
        """Embeds nodes whose `neighbors` [B, W] are all stored, from one table of rows for each layer."""
        self_rows = self.compute_first_rows(x, degrees)
        for layer_index, table in enumerate(tables):
            rows = gather_rows(table, neighbors)
            self_rows = self.compute_next_rows(layer_index, self_rows, rows, weights, degrees)
        return self_rows


def _create_layer(layer_class: type[Layer], options: dict[str, Any]) -> Layer:
    shape_options = {name: value for name, value in options.items() if name in LayerShape._fields}
    other_options = {name: value for name, value in options.items() if name not in shape_options}
    return layer_class(LayerShape(**shape_options), **other_options)


def gather_rows(table: Tensor, neighbors: Tensor) -> Tensor:
    """Returns `table[neighbors]` as float32, in a form that exports as a single Gather."""
    return functional.embedding(neighbors, table).float()  # a GPU may store the table in half precision
