"""Fits the parts of a model's structural encodings that depend on the training graph."""

import msgspec
import numpy as np

from nodekin_graph.arrays import BoolArray, FloatArray
from nodekin_graph.blocks import compute_degrees
from nodekin_graph.features.node_vectors import NodeVectors
from nodekin_graph.graph import Graph, convert_edges_to_links
from nodekin_graph.inference.graph_batch import GraphBatch
from nodekin_graph.inference.subgraph import describe_whole_graphs
from nodekin_graph.model.config import StructureConfig
from nodekin_graph.model.manifest import Manifest
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.encodings import EncodingInput, StructuralEncoder
from nodekin_graph.structure.laplacian import compute_eigenvectors

SAMPLE_NODE_COUNT = 20_000


def compute_laplacian_basis(graph: Graph, structure: StructureConfig) -> NodeVectors | None:
    """Returns the linked nodes' Laplacian eigenvector entries, or None if the model stores none.

    A whole-graph model stores none, because it computes them for each input graph.
    """
    if "laplacian" not in structure.encodings or structure.pooling:
        return None
    basis = compute_eigenvectors(
        convert_edges_to_links(graph.schema, graph.edges), graph.count, structure.eigenvectors
    )
    is_linked = basis[:, 2].any(axis=1)
    return NodeVectors.from_arrays(
        graph.ids.hashes[: graph.count][is_linked], basis[is_linked].reshape(-1, basis[0].size)
    )


def fit_encoding_statistics(
    manifest: Manifest, graph: Graph, visible: BoolArray, basis: NodeVectors | None
) -> Manifest:
    """Returns `manifest` with the mean and standard deviation of each encoding dimension.

    They are computed on a sample of the `visible` nodes.
    """
    if not manifest.structure.encodings:
        return manifest
    sample = _encode_sample(manifest, graph, visible, StructuralEncoder(manifest, basis)).astype(np.float64)
    deviations = sample.std(axis=0)
    scales = np.where(deviations > 1e-6, np.maximum(deviations, 1e-3), 1)
    structure = msgspec.structs.replace(
        manifest.structure, centers=tuple(sample.mean(axis=0).tolist()), scales=tuple(scales.tolist())
    )
    return msgspec.structs.replace(manifest, structure=structure)


def _encode_sample(
    manifest: Manifest, graph: Graph, visible: BoolArray, encoder: StructuralEncoder
) -> FloatArray:
    hashes = graph.ids.hashes
    nodes = np.flatnonzero(visible)
    nodes = nodes[np.argsort(hashes[nodes])[:SAMPLE_NODE_COUNT]]
    if manifest.structure.pooling and graph.groups is not None:
        graphs = GraphBatch(graph)
        graph_indices = np.unique(graph.groups[nodes[: 1 + int(SAMPLE_NODE_COUNT / graphs.sizes.mean())]])
        rows = graphs.get_rows(graph_indices, lambda members: np.empty((len(members), 0), np.float32))
        return encoder.encode_raw(describe_whole_graphs(manifest, rows))
    adjacency = graph.build_adjacency()
    degrees = compute_degrees(adjacency, nodes, manifest.sends_degree)
    return encoder.encode_raw(EncodingInput(CombinedGraph(adjacency, hashes), nodes, degrees, hashes[nodes]))
