"""Compares each message-passing model with the same layers in PyG, on unseen nodes and on the full graph."""

import sys

import numpy as np

from benchmarks.graphs import WIDTH, get_medium_graph
from benchmarks.latency import MODEL_NAMES, UNSEEN_COUNT, measure_engine, run_peer_job
from benchmarks.measurement import format_microseconds, measure_median, print_header, print_row
from nodekin_export import save_model
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_graph.threads import get_thread_count
from nodekin_models.families.builder import create_model
from nodekin_models.layers import LAYERS
from nodekin_models.recipe import TRANSFORMER_MODELS, parse_recipe

LOCAL_MODEL_NAMES = [name for name in LAYERS if name not in TRANSFORMER_MODELS]


def open_untrained_embedder(synthetic_graph, graph, model_name):
    """Returns an embedder of the network of the tasks `walk` and `label`. It is untrained, like PyG's."""
    model_directory = synthetic_graph.directory / f"{model_name}-untrained"
    if not model_directory.exists():
        recipe = parse_recipe(
            {"model": model_name, "task": "walk", "dim": WIDTH, "normalize": False, "residual": False}
        )
        save_model(*create_model(graph, np.ones(graph.count, bool), recipe), model_directory)
    return open_cpu_embedder(Model.open(model_directory))


def measure_unseen_nodes(options):
    """Prints each model's time to embed an unseen node in process, and its speedup over PyG."""
    synthetic_graph = get_medium_graph(options.work)
    graph = synthetic_graph.load_graph()
    adjacency = graph.build_adjacency()
    features, neighbors = synthetic_graph.sample_unseen_arrays(UNSEEN_COUNT, seed=1)
    print_header("Time per unseen node and speedup over PyG, one thread", "model", "batch 1", "32", "256")
    for model_name in LOCAL_MODEL_NAMES:
        embedder = open_untrained_embedder(synthetic_graph, graph, model_name)
        tables = embed_graph(embedder, graph, adjacency, levels=embedder.layers)
        pyg_seconds = run_peer_job(options.peer_python, synthetic_graph, model_name, "new", 1)
        store_view = GraphView(adjacency, graph.ids.hashes)
        cells = [
            f"{format_microseconds(seconds / size)}, {pyg_seconds[f'sampled {size}'] / seconds:.1f}x"
            for size, seconds in measure_engine(embedder, tables, store_view, features, neighbors).items()
        ]
        print_row(model_name, *cells)


def measure_full_graph(options):
    """Prints each model's time to embed all nodes, against PyG's with the faster of two torch builds."""
    synthetic_graph, thread_count = get_medium_graph(options.work), get_thread_count()
    graph = synthetic_graph.load_graph()
    adjacency = graph.build_adjacency()
    print_header(f"Embedding the full graph on {thread_count} threads", "model", "nodekin", "PyG", "speedup")
    for model_name in LOCAL_MODEL_NAMES:
        pyg_seconds = min(
            run_peer_job(python, synthetic_graph, model_name, "whole", thread_count)["whole"]
            for python in (options.peer_python, sys.executable)
        )
        repeat_count = 5 if pyg_seconds < 3 else 1
        embedders = {model_name: open_untrained_embedder(synthetic_graph, graph, model_name)}
        if model_name in MODEL_NAMES:
            embedders[f"{model_name}, link task"] = open_cpu_embedder(
                Model.open(synthetic_graph.ensure_model(model_name))
            )
        for label, embedder in embedders.items():
            seconds = measure_median(
                lambda embedder: embed_graph(embedder, graph, adjacency), [embedder] * repeat_count
            )
            print_row(label, f"{seconds:.2f} s", f"{pyg_seconds:.2f} s", f"{pyg_seconds / seconds:.1f}x")
