"""The interface of a model family: neighbor selection, request embedding and invalidation after writes.

A *level* indexes a store's tables. Level 0 holds the rows that are computed from a node's input alone, level
i + 1 is the output of layer i, and the last level holds the embeddings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray, HashArray, IndexArray
from nodekin_graph.backends.base import Backend
from nodekin_graph.blocks import (
    NO_NEIGHBOR_LIMIT,
    Block,
    BlockOptions,
    NeighborLists,
    compute_degrees,
    iterate_blocks,
)
from nodekin_graph.graph import Graph
from nodekin_graph.model.config import SearchLimits
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighbor_order import sort_neighbors
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.encodings import EncodingInput, StructuralEncoder
from nodekin_graph.temporal.history import History, HistoryChange


class InvalidationTracker(Protocol):
    """The operations with which a family records the stale rows of a store."""

    def mark(self, level: int, nodes: IndexArray) -> None:
        """Marks the nodes' rows at `level` as stale."""

    def mark_with_destinations(self, level: int, nodes: IndexArray) -> None:
        """Marks the rows at `level` of the nodes and of those that aggregate them as direct neighbors."""

    def queue_changed_lists(self, nodes: IndexArray) -> None:
        """Queues the nodes for `Neighborhood.invalidate_list_dependents`, which the next refresh calls."""

    def find_search_roots(self, nodes: IndexArray, limits: SearchLimits, *, must_expand: bool) -> IndexArray:
        """Returns the nodes whose bounded search may visit, or if `must_expand` expand, one of `nodes`."""


class Neighborhood(ABC):
    """The inference behavior of one model. A new family subclasses this and adds a row to `NEIGHBORHOODS`.

    An instance is immutable and belongs to no graph. The data derived from a graph is its *family state*,
    which callers keep and pass back without inspecting it. The defaults suit a family that has no state and
    aggregates direct neighbors. They also handle structural encodings, which any family may have.
    """

    supports_device_tables: ClassVar[bool] = True  # whether a table may exist only in GPU memory
    tunes_index_on_unseen_nodes: ClassVar[bool] = True  # in addition to stored nodes

    def __init__(self, manifest: Manifest, backend: Backend, encodings: StructuralEncoder | None) -> None:
        self.manifest = manifest
        self.backend = backend
        self.encodings = encodings
        self.neighbor_limit = manifest.max_neighbors or NO_NEIGHBOR_LIMIT
        # Whether a row depends on the graph beyond the lists that the layers aggregate.
        self.uses_structure = encodings is not None
        # The number of temporary values for each node of a request, apart from its rows.
        self.scratch_width = 0
        self._walk_limits = manifest.structure.walks
        # A random walk makes an input depend on distant lists. Otherwise, a write updates level 0 completely.
        self.first_stale_level = 0 if self._walk_limits else 1
        self._depends_on_distant_lists = self._walk_limits is not None
        self._widths = (*manifest.row_widths, manifest.architecture.dim)
        self._block_options = BlockOptions(
            manifest.schema.slot_count,
            sums_weights=manifest.sends_degree,
            block_entries=backend.block_entries,
            block_padding=backend.block_padding,
        )
        self._request_options = [
            self._block_options._replace(skip_self=has_self_term) for has_self_term in manifest.self_terms
        ]
        self._stored_options = [
            options._replace(neighbor_limit=self.neighbor_limit) for options in self._request_options
        ]

    @classmethod
    @abstractmethod
    def supports_manifest(cls, manifest: Manifest) -> bool:
        """Returns whether `manifest.structure` describes a model of this family."""

    @classmethod
    def supports_partitioning(cls, manifest: Manifest) -> bool:
        """Returns whether each level needs only direct neighbors, so that a graph can be partitioned."""
        return False

    # The family state

    def build_state(self, graph: Graph) -> Any:
        """Computes and returns the family state of a whole graph."""
        return None

    def save_state(self, state: Any, write_memory: Callable[[FloatArray], None]) -> None:  # noqa: B027
        """Passes the persistent part of `state`, if any, to `write_memory` for a checkpoint."""

    def load_state(self, history: History | None, map_memory: Callable[[int, int], FloatArray]) -> Any:
        """Returns the family state of a checkpoint. `map_memory(row_count, width)` maps the saved array.

        `history` holds the store's events. A family that does not depend on time ignores it.
        """
        return None

    @property
    def replays_late_events(self) -> bool:
        """Whether a late or a removed event costs time in proportion to the number of later events."""
        return False

    def validate_search_time(self, state: Any, time: float) -> None:  # noqa: B027
        """Raises `InputError` if the stored embeddings cannot answer a recommendation at `time`."""

    # Neighbor selection

    def get_neighbor_lists(self, view: GraphView, nodes: IndexArray) -> tuple[NeighborLists, IndexArray]:
        """Returns lists that cover the rows which `nodes` aggregate, and the index of each node's list."""
        return NeighborLists(view.adjacency, view.extra_channels), nodes

    def iterate_blocks(
        self, layer: int, view: GraphView, nodes: IndexArray
    ) -> Iterator[tuple[IndexArray, Block]]:
        """Yields the neighbor blocks of `nodes` at `layer`, each with its positions in `nodes`."""
        options = (self._stored_options if view.is_stored else self._request_options)[layer]
        for positions, block in iterate_blocks(
            NeighborLists(view.adjacency, view.extra_channels), nodes, options
        ):
            if view.degrees is not None:
                view.override_degrees(block.degrees, nodes[positions])
            if self.manifest.reads_in_order:
                block = sort_neighbors(block, view.hashes, options.slot_count)
            yield positions, block

    @abstractmethod
    def compute_next_rows(
        self, layer: int, table: FloatArray, view: GraphView, nodes: IndexArray
    ) -> FloatArray:
        """Returns the output of `layer` for `nodes`. `table` has the layer's input row of every node."""

    def write_next_rows(
        self, out: FloatArray, layer: int, table: FloatArray, view: GraphView, nodes: IndexArray
    ) -> None:
        """Writes the result of `compute_next_rows` into `out[nodes]`."""
        out[nodes] = self.compute_next_rows(layer, table, view, nodes)

    # Request embedding

    @abstractmethod
    def requires_subgraph(
        self, *, has_store: bool, has_inline_edges: bool, has_degrees: bool, has_ids: bool
    ) -> bool:
        """Returns whether a request must be computed layer by layer, rather than by `embed_unseen`.

        Raises `InputError` if the family supports neither for this request.
        """

    @abstractmethod
    def embed_stored(
        self, tables: Sequence[FloatArray], state: Any, nodes: IndexArray, time: float | None
    ) -> FloatArray:
        """Returns the embeddings of stored nodes at `time`, by default the present. `tables` is by level."""

    @abstractmethod
    def embed_unseen(
        self,
        x: FloatArray,
        adjacency: Adjacency,
        tables: Sequence[FloatArray],
        store_view: GraphView,
        hashes: HashArray | None = None,
        time: float | None = None,
    ) -> FloatArray:
        """Returns the embeddings of unseen nodes whose neighbors are all stored.

        List i of `adjacency` belongs to `x[i]`, `hashes` are those of the nodes' ids, and `tables` has the
        input rows of each layer. Without a store, `tables` and `store_view` are empty.
        """

    def describe_unseen(
        self, adjacency: Adjacency, graph: CombinedGraph, hashes: HashArray | None = None
    ) -> EncodingInput:
        """Returns the encoder's input for unseen nodes whose neighbors are all stored in `graph`."""
        rows = np.arange(len(adjacency.starts))
        # Row i is not stored node i, so no edge is a self-edge.
        degrees = compute_degrees(adjacency, rows, self.manifest.sends_degree, with_self=True)
        return EncodingInput(graph._replace(request=adjacency), -1 - rows, degrees, hashes)

    def expand_request_view(
        self,
        view: GraphView,
        stored_nodes: IndexArray,
        graph: CombinedGraph,
        targets: IndexArray | None,
        graph_sizes: IndexArray | None,
    ) -> tuple[GraphView, IndexArray]:
        """Returns a request's view and its stored nodes, extended by the indirect neighbors of its rows.

        It is called only if `uses_structure`. The view numbers the request's rows first, then `stored_nodes`.
        """
        return view, stored_nodes

    # Invalidation after a write

    def record_write(
        self,
        tracker: InvalidationTracker,
        state: Any,
        relinked: IndexArray,
        history_change: HistoryChange | None,
    ) -> None:
        """Updates `state` after a write, and records its indirect invalidations in `tracker`.

        The lists of `relinked` have changed, and the events by `history_change`. Readers wait for this call,
        so it defers any graph search.
        """
        if self._depends_on_distant_lists:
            tracker.queue_changed_lists(relinked)

    def refresh_state(self, tracker: InvalidationTracker, state: Any, *, is_exact: bool) -> Iterator[None]:
        """Runs the updates that `record_write` deferred, and yields wherever a write may be applied.

        Unless `is_exact`, it may defer updates again, and skip rows whose drift is within a tolerance.
        """
        return iter(())

    def count_deferred_work(self, state: Any) -> int:
        """Returns the number of updates queued for `refresh_state`, even without `is_exact`."""
        return 0

    def is_approximate(self, state: Any) -> bool:
        """Returns whether unmarked rows may be stale until `refresh_state` is called with `is_exact`."""
        return False

    def invalidate_list_dependents(self, tracker: InvalidationTracker, relinked: IndexArray) -> None:
        """Marks the rows of the other nodes that may depend on the changed lists of `relinked`."""
        if self._walk_limits:
            tracker.mark(0, tracker.find_search_roots(relinked, self._walk_limits, must_expand=True))

    def invalidate_row_dependents(self, tracker: InvalidationTracker, level: int, nodes: IndexArray) -> None:
        """Marks the rows at `level + 1` that depend on the nodes' changed rows at `level`."""
        tracker.mark_with_destinations(level + 1, nodes)

    @abstractmethod
    def find_upsert_dependencies(self, view: GraphView, nodes: IndexArray) -> list[IndexArray]:
        """Returns the nodes whose inner rows must be recomputed before upserted `nodes` are embedded."""

    def _append_unseen_encodings(
        self, x: FloatArray, adjacency: Adjacency, store_view: GraphView, hashes: HashArray | None
    ) -> FloatArray:
        assert self.encodings is not None
        graph = CombinedGraph(store_view.adjacency, store_view.hashes)
        return np.hstack([x, self.encodings(self.describe_unseen(adjacency, graph, hashes))])
