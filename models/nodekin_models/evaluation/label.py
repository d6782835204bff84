"""Evaluates an exported classification model on labeled test nodes or test graphs."""

import numpy as np

from nodekin_graph.arrays import IndexArray
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.errors import InputError, format_list
from nodekin_graph.graph import Graph
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.inference.graph_batch import GraphBatch
from nodekin_graph.model.directory import Model
from nodekin_models.data.inputs import Inputs
from nodekin_models.data.labels import get_graph_labels
from nodekin_models.metrics.classification import compute_label_metrics


def evaluate_labels(model: Model, graph: Graph) -> dict[str, float]:
    """Returns the number of test "nodes" or "graphs", and the model's classification metrics on them.

    The test set is the labeled held-out nodes. Without any, it is all labeled nodes that are unseen.
    """
    assert graph.labels is not None
    manifest = model.manifest
    nodes = _select_test_nodes(model, graph)
    graphs = None
    if manifest.structure.pooling:
        if graph.groups is None:
            raise InputError(
                "this model classifies whole graphs, so it requires the column that names each node's graph: "
                "--graph COLUMN"
            )
        graphs = GraphBatch(graph)
        get_graph_labels(graph, graphs)  # raises if the nodes of a graph disagree
        nodes = np.intersect1d(nodes, graphs.first_nodes)
    indicators = graph.labels.to_indicator_matrix(nodes, manifest.labels)
    if not indicators.any():
        raise InputError(
            f"none of the test labels ({format_list(graph.labels.get_names(nodes), 3)}) is a label of the "
            f"model ({format_list(manifest.labels, 3)}); check the --label column"
        )
    embedder = open_cpu_embedder(model)
    if graphs and graph.groups is not None:
        inputs = Inputs(graph, embedder.layout, np.ones(graph.count, np.bool_))
        embeddings = graphs.embed_graphs(embedder, graph.groups[nodes], inputs.get_dense_rows)
    else:
        embeddings = embed_graph(embedder, graph, graph.build_adjacency(), last_only=True)[-1][nodes]
    metrics = compute_label_metrics(embedder.predict_labels(embeddings), indicators, manifest.multi_label)
    return {"graphs" if graphs else "nodes": len(nodes), **metrics}


def _select_test_nodes(model: Model, graph: Graph) -> IndexArray:
    assert graph.labels is not None
    is_seen = model.get_seen_mask(graph)
    is_test = graph.held_out if graph.held_out is not None and graph.held_out.any() else ~is_seen
    nodes = np.flatnonzero(graph.labels.is_labeled & is_test)
    if not len(nodes):
        raise InputError(
            f"none of the {np.count_nonzero(graph.labels.is_labeled):,} labeled nodes is a test node or "
            "unseen by the model; mark rows `test` in a --split COLUMN, in training too, or pass "
            "--new-graph if this is a different graph"
        )
    seen_count = np.count_nonzero(is_seen[nodes])
    if seen_count and model.manifest.test_nodes != graph.hash_held_out_nodes():
        raise InputError(
            f"the model was trained on {seen_count:,} of the {len(nodes):,} test nodes; "
            "train it with the same --split, or pass --new-graph if this is a different graph"
        )
    return nodes
