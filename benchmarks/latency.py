"""Measures the latency of unseen nodes, in process and through the client, against PyG and an echo."""

import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.echo import open_echo_call
from benchmarks.graphs import NEIGHBOR_COUNT, get_medium_graph
from benchmarks.measurement import (
    format_microseconds,
    measure_interleaved_medians,
    measure_median,
    print_header,
    print_row,
)
from benchmarks.processes import serve_store
from nodekin import Client
from nodekin_graph.adjacency import Links, build_request_adjacency, get_links
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.parsing import to_matrix, to_vector_array
from nodekin_server.store.maintenance import load_snapshot

MODEL_NAMES = ("sage", "gat")
UNSEEN_COUNT = 8192


def run_peer_job(python, synthetic_graph, model_name, job_name, thread_count):
    """Runs pyg_peer.py with the interpreter `python`, and returns its durations in seconds by name."""
    script = Path(__file__).with_name("pyg_peer.py")
    command = [python, script, ensure_peer_graph(synthetic_graph), model_name, job_name, str(thread_count)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def ensure_peer_graph(synthetic_graph):
    """Returns the path of the graph in the format of pyg_peer.py, which is written if it is missing."""
    path = synthetic_graph.directory / "peer.npz"
    if not path.exists():
        graph = synthetic_graph.load_graph()
        adjacency = graph.build_adjacency()
        capped_adjacency = adjacency._replace(lengths=np.minimum(adjacency.lengths, 64))
        stored_nodes = np.arange(graph.count)
        features, neighbors = synthetic_graph.sample_unseen_arrays(UNSEEN_COUNT, seed=1)
        np.savez(
            path,
            stored=graph.count,
            x=np.concatenate([to_matrix(graph.columns[0]["x"].combine_chunks()), features]),
            pointers=np.cumsum([0, *adjacency.lengths, *[NEIGHBOR_COUNT] * UNSEEN_COUNT]),
            sources=np.concatenate([get_links(adjacency, stored_nodes).neighbors, neighbors.ravel()]),
            capped_pointers=np.cumsum([0, *capped_adjacency.lengths]),
            capped_sources=get_links(capped_adjacency, stored_nodes).neighbors,
        )
    return path


def encode_features(embedder, features):
    """Returns the model inputs of nodes whose column `x` is `features`."""
    column = ColumnValues(0, "x", slice(0, len(features)), to_vector_array(features))
    return embedder.layout.encode_features(np.zeros(len(features), np.uint8), [column])


def measure_engine(embedder, tables, store_view, features, neighbors):
    """Returns the median seconds to embed a batch of unseen nodes in process, by batch size.

    Timing starts from encoded features and node indexes, as PyG's starts from tensors.
    """

    def embed_batch(batch):
        return embedder.embed_unseen(
            batch[0], build_request_adjacency(batch[1], len(batch[0])), tables, store_view
        )

    x = encode_features(embedder, features)
    seconds_by_size = {}
    for batch_size in (1, 32, 256):
        destinations = np.arange(batch_size).repeat(NEIGHBOR_COUNT)
        batches = [
            (
                x[start : start + batch_size],
                Links.create_unweighted(destinations, neighbors[start : start + batch_size].ravel()),
            )
            for start in range(0, UNSEEN_COUNT, batch_size)[:1000]
        ]
        seconds_by_size[batch_size] = measure_median(embed_batch, batches)
    return seconds_by_size


def _print_time_per_node(label, batch_size, seconds, pyg_seconds):
    print_row(
        label,
        format_microseconds(seconds / batch_size),
        format_microseconds(pyg_seconds / batch_size),
        f"{pyg_seconds / seconds:.1f}x",
    )


def measure_unseen_nodes(options):
    """Prints the time to embed an unseen node, in process and through the client, against PyG's."""
    synthetic_graph = get_medium_graph(options.work)
    features, neighbors = synthetic_graph.sample_unseen_arrays(UNSEEN_COUNT, seed=1)
    nodes = synthetic_graph.sample_unseen_nodes(UNSEEN_COUNT, seed=1)
    batches = [nodes[start : start + 64] for start in range(0, UNSEEN_COUNT, 64)]
    print_header("Time per unseen node, one thread", "measure", "nodekin", "PyG", "speedup")
    for model_name in MODEL_NAMES:
        pyg_seconds = run_peer_job(options.peer_python, synthetic_graph, model_name, "new", 1)
        state = load_snapshot(synthetic_graph.ensure_store(model_name))
        state.warm_up()
        seconds_by_size = measure_engine(state.embedder, state.rows[:-1], state.view, features, neighbors)
        for batch_size, seconds in seconds_by_size.items():
            label = f"{model_name}, engine, batch {batch_size}"
            _print_time_per_node(label, batch_size, seconds, pyg_seconds[f"sampled {batch_size}"])
        with serve_store(synthetic_graph.ensure_store(model_name)) as (address, _), Client(address) as client:
            seconds = measure_median(client.embed, batches * 3)
        _print_time_per_node(f"{model_name}, `client.embed` of 64", 64, seconds, pyg_seconds["forward 64"])


def measure_single_call(options):
    """Prints the median latency of `client.recommend` for one unseen node, against that of an echo."""
    synthetic_graph = get_medium_graph(options.work)
    queries = [[node] for node in synthetic_graph.sample_unseen_nodes(5000, seed=2)]
    print_header("One `client.recommend` for an unseen node, p50", "store", "nodekin", "bare echo", "ratio")
    for model_name in MODEL_NAMES:
        with (
            serve_store(synthetic_graph.ensure_store(model_name)) as (address, _),
            Client(address) as client,
            open_echo_call() as call_echo,
        ):
            seconds, echo_seconds = measure_interleaved_medians([client.recommend, call_echo], queries)
        print_row(
            model_name,
            format_microseconds(seconds),
            format_microseconds(echo_seconds),
            f"{seconds / echo_seconds:.2f}x",
        )
