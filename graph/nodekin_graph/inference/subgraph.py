"""Builds the graph view of a request from its rows and links."""

from typing import NamedTuple

import numpy as np

from nodekin_graph.adjacency import NO_HASHES, Links, build_request_adjacency, get_links
from nodekin_graph.arrays import BoolArray, FloatArray, HashArray, IndexArray
from nodekin_graph.embedder import Embedder
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.neighbor_order import compute_content_hashes
from nodekin_graph.neighborhoods.view import EMPTY_VIEW, GraphView
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.encodings import EncodingInput

# Additional rounds of content hashing. A bounded search selects among the rows without ids by their hashes.
STRUCTURE_HASH_ROUNDS = 4


class RequestRows(NamedTuple):
    """The nodes of a request, with their links to one another and to stored nodes."""

    x: FloatArray  # encoded features
    links: Links  # as a neighbor, row r has index r, and stored node n has index len(x) + n
    hashes: HashArray | None = None  # of the ids; None if no row has one
    is_anonymous: BoolArray | None = None  # marks the rows without an id; if None, all or none, as `hashes`
    degrees: FloatArray | None = None  # non-negative values override the degrees of `links`
    graph_sizes: IndexArray | None = None  # set if the rows are consecutive whole graphs
    encodings: FloatArray | None = None  # set if they are already computed


def build_request_view(
    embedder: Embedder,
    rows: RequestRows,
    store_view: GraphView = EMPTY_VIEW,
    targets: IndexArray | None = None,
) -> tuple[GraphView, IndexArray]:
    """Returns a view of the request, and the stored nodes that its rows aggregate.

    The view numbers the rows first, and then those stored nodes. With `targets`, it may omit the lists on
    which they do not depend.
    """
    manifest, neighborhood = embedder.manifest, embedder.neighborhood
    view, stored_nodes = _build_edge_view(manifest, rows, store_view, neighborhood.uses_structure)
    if not neighborhood.uses_structure:
        return view, stored_nodes
    encoding_input = _build_encoding_input(manifest, rows, view, stored_nodes, store_view)
    encodings = rows.encodings
    if embedder.encodings and encodings is None:
        encodings = embedder.encodings(encoding_input)
    view = view._replace(degrees=encoding_input.degrees[:, 0], encodings=encodings)
    return neighborhood.expand_request_view(
        view, stored_nodes, encoding_input.graph, targets, rows.graph_sizes
    )


def describe_whole_graphs(manifest: Manifest, rows: RequestRows) -> EncodingInput:
    """Returns the structural encoder's input for rows that have no stored neighbors."""
    view, stored_nodes = _build_edge_view(manifest, rows, EMPTY_VIEW, uses_structure=True)
    return _build_encoding_input(manifest, rows, view, stored_nodes, EMPTY_VIEW)


def _build_edge_view(
    manifest: Manifest, rows: RequestRows, store_view: GraphView, uses_structure: bool
) -> tuple[GraphView, IndexArray]:
    """Returns a view of the rows' direct neighbors, and the distinct stored nodes among them."""
    row_count, neighbors = len(rows.x), rows.links.neighbors.copy()
    is_stored = neighbors >= row_count
    stored_nodes, stored_indexes = np.unique(neighbors[is_stored] - row_count, return_inverse=True)
    neighbors[is_stored] = row_count + stored_indexes
    # Duplicate links to a stored node are merged. In whole graphs all duplicates are, as in an edge table.
    merge_from = row_count if rows.graph_sizes is None else 0
    adjacency = build_request_adjacency(rows.links._replace(neighbors=neighbors), row_count, merge_from)
    hashes = NO_HASHES
    if manifest.reads_in_order or uses_structure:
        id_hashes = np.zeros(row_count, np.uint64) if rows.hashes is None else rows.hashes
        hashes = np.concatenate([id_hashes, store_view.hashes[stored_nodes]])
        is_anonymous = rows.is_anonymous
        if is_anonymous is None:
            is_anonymous = np.full(row_count, rows.hashes is None)
        round_count = manifest.architecture.layers - 1 + (STRUCTURE_HASH_ROUNDS if uses_structure else 0)
        hashes = compute_content_hashes(rows.x, adjacency, hashes, is_anonymous, round_count)
    return GraphView(adjacency, hashes, is_stored=False, degrees=rows.degrees), stored_nodes


def _build_encoding_input(
    manifest: Manifest, rows: RequestRows, view: GraphView, stored_nodes: IndexArray, store_view: GraphView
) -> EncodingInput:
    """Returns the rows as part of a `CombinedGraph`, with their lists sorted like stored lists."""
    row_count = len(rows.x)
    row_indexes = np.arange(row_count)
    combined_indexes = np.concatenate([-1 - row_indexes, stored_nodes]).astype(np.int32)
    adjacency = build_request_adjacency(
        get_links(view.adjacency, row_indexes), row_count, row_count, view.hashes
    )
    adjacency = adjacency._replace(neighbors=combined_indexes[adjacency.neighbors])
    graph = CombinedGraph(store_view.adjacency, store_view.hashes, adjacency, view.hashes)
    degrees = view.compute_degrees(row_indexes, manifest)
    return EncodingInput(graph, -1 - row_indexes, degrees, rows.hashes, rows.graph_sizes is not None)
