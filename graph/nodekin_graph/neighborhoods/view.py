"""The graph structure from which a layer is computed."""

from typing import Any, NamedTuple

import numpy as np

from nodekin_graph.adjacency import NO_HASHES, Adjacency
from nodekin_graph.arrays import FloatArray, HashArray, IndexArray
from nodekin_graph.blocks import compute_degrees
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.structure.bfs import EMPTY_ADJACENCY


class GraphView(NamedTuple):
    """Specifies which rows of a table each node aggregates. It describes a stored graph or a request."""

    adjacency: Adjacency
    hashes: HashArray  # one for each row; a local model needs them only for encodings or a neighbor order
    is_stored: bool = True  # the neighbor limit applies only to stored nodes
    degrees: FloatArray | None = None  # non-negative values override the degrees of `adjacency`
    extra_channels: FloatArray | None = None  # of a request, whose lists are then complete attention sets
    encodings: FloatArray | None = None  # of a request's rows
    family_state: Any = None  # from `Neighborhood.build_state` or `load_state`; opaque to all other code

    def compute_degrees(self, nodes: IndexArray, manifest: Manifest) -> FloatArray:
        """Returns the [nodes, 1] degrees that the model receives."""
        degrees = compute_degrees(self.adjacency, nodes, manifest.sends_degree)
        self.override_degrees(degrees, nodes)
        return degrees

    def override_degrees(self, degrees: FloatArray, nodes: IndexArray) -> None:
        """Overwrites the [nodes, 1] `degrees` in place where the view specifies a value."""
        if self.degrees is not None:
            np.copyto(degrees[:, 0], self.degrees[nodes], where=self.degrees[nodes] >= 0)


EMPTY_VIEW = GraphView(EMPTY_ADJACENCY, NO_HASHES)
