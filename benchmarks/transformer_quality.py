"""Measures graph transformers' link prediction for unseen nodes, and the error of their encodings."""

import time
from dataclasses import replace
from itertools import product

import numpy as np
import scipy.sparse

from benchmarks.graphs import describe_tables
from benchmarks.measurement import print_header, print_row
from benchmarks.processes import run_job_groups
from benchmarks.transformer_speed import create_untrained_model
from nodekin_api import load_graph
from nodekin_graph.adjacency import build_request_adjacency
from nodekin_graph.embedder import Embedder
from nodekin_graph.graph import convert_edges_to_links
from nodekin_graph.sampling import get_visible_links
from nodekin_graph.structure.bfs import CombinedGraph
from nodekin_graph.structure.laplacian import compute_eigenvectors
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.data.splits import GraphSplit, Split
from nodekin_models.metrics.scoring import ModelScorer
from nodekin_models.recipe import parse_recipe
from nodekin_models.training import trainer

DATASET_FILES = {  # the node table and the edge table
    "Twitch ES": ("twitch/ES/ES.json", "twitch/ES/ES_edges.csv"),
    "amazon_photo": ("amazon_photo/nodes.parquet", "amazon_photo/edges.csv"),
    "Cora": ("cora/nodes.parquet", "cora/edges.csv"),
}


def _load_dataset(data_directory, dataset_name):
    return load_graph(
        describe_tables(*(data_directory / file_name for file_name in DATASET_FILES[dataset_name]))
    )


def _train_and_score_model(data_directory, dataset_name, model_name):
    """Returns the AUC and the top-100 fraction for queries with 3 and 10 edges, and the training seconds.

    Each unseen node's held-out neighbors are ranked against all other stored nodes.
    """
    graph = _load_dataset(data_directory, dataset_name)
    full_split = GraphSplit(graph, np.ones(graph.count, bool), graph.get_main_channel())
    split = Split(full_split, np.random.default_rng(0))
    start = time.perf_counter()
    scenarios = split.sample_scenarios()[1:3]
    training_graph = replace(split.training.graph, held_out=~split.training.visible)
    task = trainer.train(training_graph, parse_recipe({"model": model_name})).task
    seconds = time.perf_counter() - start
    scorer = ModelScorer(task.embedder, task.inputs, scenarios, task.vectors)
    metrics = []
    for scenario in scenarios:
        candidates, ground_truth = np.flatnonzero(scenario.candidate_mask), scenario.ground_truth
        scores = scorer(scenario, candidates)(0, len(scenario.query_nodes))
        ranks = scores.argsort(1).argsort(1).numpy()  # the best candidate has the highest rank
        ranks = ranks[ground_truth.destinations, np.searchsorted(candidates, ground_truth.neighbors)]
        metrics += [ranks.mean() / len(candidates), np.mean(ranks >= len(candidates) - 100)]
    return metrics, seconds


def measure_link_prediction(options):
    """Prints the link prediction quality of GraphSAGE, GPS and Graphormer for unseen nodes."""
    jobs_by_key = {
        key: [(_train_and_score_model, options.data, *key)]
        for key in product(("Twitch ES", "amazon_photo"), ("sage", "gps", "graphormer"))
    }
    columns = [
        f"{metric}, {edge_count} edges" for edge_count in (3, 10) for metric in ("AUC", "in the top 100")
    ]
    print_header("Unseen nodes, default options", "data set", "model", *columns, "training time on one core")
    for key, [(metrics, seconds)] in run_job_groups(jobs_by_key):
        print_row(*key, *(f"{metric:.3f}" for metric in metrics), f"{seconds:.0f} s")


def _compute_exact_encodings(graph, adjacency, nodes):
    """Returns the encodings of `nodes` on the full graph, by name. "laplacian" has absolute values."""
    links = convert_edges_to_links(graph.schema, graph.edges)
    transition_matrix = scipy.sparse.csr_array(
        (1 / adjacency.lengths[links.destinations], (links.destinations, links.neighbors)),
        (graph.count, graph.count),
    )
    distributions = np.eye(graph.count)[nodes]
    return_probabilities = []
    for _ in range(16):
        distributions = distributions @ transition_matrix
        return_probabilities.append(distributions[np.arange(len(nodes)), nodes])
    return {
        "random-walk": np.transpose(return_probabilities),
        "laplacian": np.abs(compute_eigenvectors(links, graph.count, 8)[nodes, 0]),
    }


def measure_encoding_drift(options):
    """Prints the error of the encodings of 20 unseen nodes, against their exact values on the full graph."""
    columns = "data set", "encoding", "median error", "correlation"
    print_header("The encoding of an unseen node against a full recomputation", *columns)
    for dataset_name in ("Cora", "Twitch ES"):
        graph = _load_dataset(options.data, dataset_name)
        adjacency = graph.build_adjacency()
        nodes = np.random.default_rng(0).choice(np.flatnonzero(adjacency.lengths >= 2), 20, replace=False)
        is_unseen = np.isin(np.arange(graph.count), nodes)
        stored_graph = graph.select_nodes(~is_unseen)
        combined_graph = CombinedGraph(stored_graph.build_adjacency(), graph.ids.hashes)
        request_adjacency = build_request_adjacency(
            get_visible_links(adjacency, nodes, is_unseen), len(nodes)
        )
        for encoding, exact_encodings in _compute_exact_encodings(graph, adjacency, nodes).items():
            _, (_, manifest, assets) = create_untrained_model(stored_graph, encoding=[encoding])
            embedder = Embedder(manifest, TorchBackend(None), manifest.build_layout(assets))
            inputs = embedder.describe_unseen(request_adjacency, combined_graph)
            actual_encodings = embedder.encodings.encode_raw(inputs)[:, : exact_encodings.shape[1]]
            relative_errors = np.linalg.norm(actual_encodings - exact_encodings, axis=1) / np.linalg.norm(
                exact_encodings, axis=1
            )
            correlation = np.corrcoef(actual_encodings.ravel(), exact_encodings.ravel())[0, 1]
            print_row(dataset_name, encoding, f"{np.median(relative_errors):.0%}", f"{correlation:.3f}")
