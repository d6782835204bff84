"""Recomputes the graph summaries of `linear` and `coarse` attention as the weights change."""

from collections.abc import Iterable

import numpy as np
import torch

from nodekin_graph.arrays import BoolArray, FloatArray
from nodekin_graph.graph import Graph
from nodekin_models.config import Recipe
from nodekin_models.data.samplers import partition_graph
from nodekin_models.layers.set_attention import SetAttention
from nodekin_models.network import Network


class Summaries:
    """A `TableSink` for `embed_graph` that summarizes each layer's rows before that layer aggregates them.

    Only `visible` nodes contribute. An instance is falsy if the network has no summaries.
    """

    def __init__(self, network: Network, graph: Graph, visible: BoolArray, recipe: Recipe) -> None:
        self._attentions = [
            module for module in network.modules() if isinstance(module, SetAttention) and module.has_summary
        ]
        self._visible = visible
        self._clusters = torch.empty(0)
        if self._attentions and recipe.attention == "coarse":
            self._clusters = torch.from_numpy(partition_graph(graph, recipe.clusters, recipe.seed)[visible])

    def __bool__(self) -> bool:
        return bool(self._attentions)

    def __call__(self, level: int, shape: tuple[int, int], chunks: Iterable[FloatArray]) -> FloatArray:
        table = np.concatenate(list(chunks))
        self._attentions[level].update_summary(torch.from_numpy(table[self._visible]), self._clusters)
        return table
