"""Compares nodekin with PyG on one GPU, with identical weights, on the backend that can use the GPU."""

import copy
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks import gpu_peer
from benchmarks.graphs import NEIGHBOR_COUNT, WIDTH
from benchmarks.measurement import format_microseconds, measure_median, print_header, print_row
from benchmarks.pyg_peer import create_convs
from nodekin_export import from_pyg
from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency
from nodekin_graph.device import Device, open_cpu_embedder
from nodekin_graph.graph import Graph
from nodekin_graph.ids import IdTable, pack_id_column
from nodekin_graph.inference.full_graph import embed_graph, embed_nodes
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_models.backends.cuda import TorchRuntime

UNSEEN_GRAPH_NODE_COUNT = 1_000_000


def generate_graph(schema, node_count):
    """Returns a Graph without edges, its Adjacency and its features, all in host memory.

    Each node has 1 to 64 neighbors, 24 on average, which are sampled by a power law. There are no self-loops.
    """
    ids = IdTable.create_empty(schema.type_names)
    ids.add_ids(
        pack_id_column(pa.array(np.arange(node_count)).cast(pa.string())), np.zeros(node_count, np.uint8)
    )
    degrees = np.clip(12 * (1 + np.random.default_rng(0).pareto(1.7, node_count)), 1, 64).astype(np.int32)
    destinations = torch.repeat_interleave(torch.from_numpy(degrees).cuda().long())
    ranks = (node_count * torch.rand(len(destinations), device="cuda", dtype=torch.float64) ** 2.5).long()
    neighbors = ranks * 7919 % node_count  # scatters the high-degree nodes over the index range
    neighbors = torch.where(neighbors == destinations, (neighbors + 1) % node_count, neighbors)
    adjacency = Adjacency(
        starts=np.cumsum(degrees) - degrees,
        lengths=degrees,
        neighbors=neighbors.int().cpu().numpy(),
        slots=np.zeros(len(neighbors), np.uint8),
        weights=np.ones(len(neighbors), np.float32),
    )
    x = torch.randn((node_count, WIDTH), device="cuda").cpu().numpy()
    return Graph(schema, ids, [0, node_count], [], []), adjacency, x


class ModelPair:
    """The same weights on the GPU, as PyG layers in `convs` and as a nodekin model in `loaded_model`."""

    def __init__(self, name, directory):
        torch.manual_seed(0)
        convs = create_convs(name)
        self.name = name
        self.model = from_pyg([convs[0], torch.relu, convs[1]], directory / name)
        self.convs = [copy.deepcopy(conv).cuda() for conv in convs]
        for conv in self.convs:
            conv.add_self_loops = False
        self.loaded_model = Device("auto").load_model(self.model)
        if self.loaded_model.device.name == "cpu":
            self.loaded_model = Device("cuda", TorchRuntime()).load_model(self.model)


def compare_on_gpu(options):
    """Prints the speed of nodekin and PyG on unseen nodes and on a full graph, and their differences."""
    warnings.simplefilter("ignore")
    comparisons = (_compare_unseen_nodes, UNSEEN_GRAPH_NODE_COUNT), (_compare_full_graph, options.gpu_nodes)
    with tempfile.TemporaryDirectory() as directory:
        pairs = [ModelPair(name, Path(directory)) for name in ("sage", "gat")]
        print(f"\nOn {pairs[0].loaded_model.description}, with torch {torch.__version__}")
        print_header("On a GPU", "measure", "nodekin", "PyG", "speedup")
        for run_comparison, node_count in comparisons:
            graph, adjacency, x = generate_graph(pairs[0].model.manifest.schema, node_count)
            for pair in pairs:
                with torch.no_grad():
                    run_comparison(pair, graph, adjacency, x)
                torch.cuda.empty_cache()


def _print_comparison(label, seconds, pyg_seconds, format_time=format_microseconds):
    print_row(label, format_time(seconds), format_time(pyg_seconds), f"{pyg_seconds / seconds:.1f}x")


def _sample_batch(rng, adjacency, batch_size):
    """Returns the features and the neighbors of `batch_size` unseen nodes."""
    features = rng.standard_normal((batch_size, WIDTH), np.float32)
    return features, rng.choice(adjacency.neighbors, (batch_size, NEIGHBOR_COUNT)).astype(np.int64)


def _compare_unseen_nodes(pair, graph, adjacency, x):
    embedder, device_graph = pair.loaded_model.embedder, gpu_peer.DeviceGraph(x, adjacency)
    tables = embed_graph(embedder, graph, adjacency, encode=lambda start, stop: x[start:stop], levels=2)
    embedder.backend.mirror_tables(tables, for_unseen_nodes=True)
    rng = np.random.default_rng(1)

    def embed_batch(destinations, batch, embedder=embedder):
        features, neighbors = batch
        request_adjacency = build_request_adjacency(
            Links.create_unweighted(destinations, neighbors.ravel()), len(features)
        )
        return embedder.embed_unseen(
            features, request_adjacency, tables, GraphView(adjacency, graph.ids.hashes)
        )

    for batch_size in (1, 32, 1024):
        batches = [_sample_batch(rng, adjacency, batch_size) for _ in range(200)]
        embed = partial(embed_batch, np.arange(batch_size).repeat(NEIGHBOR_COUNT))
        seconds = measure_median(embed, batches)
        pyg_seconds, captured_seconds = gpu_peer.time_unseen_nodes(
            pair.name, pair.convs, device_graph, batches
        )
        _print_comparison(f"{pair.name}, unseen nodes, batch {batch_size:,}", seconds, pyg_seconds)
        _print_comparison("the same, with PyG in a CUDA graph", seconds, captured_seconds)
    # The remaining measurements use the last batch size.
    with ThreadPoolExecutor(4) as pool:
        concurrent_rate = (
            5 * len(batches) * batch_size / _time_gpu_call(lambda: list(pool.map(embed, batches * 5)))
        )
    print_row(
        f"{pair.name}, million nodes per second at batch {batch_size:,}; 1 caller, 4 callers",
        f"{batch_size / seconds / 1e6:.2f}, {concurrent_rate / 1e6:.2f}",
        f"{batch_size / pyg_seconds / 1e6:.2f}",
        "",
    )
    cpu_embeddings = embed(batches[0], open_cpu_embedder(pair.model))
    half_embedder = (
        Device("cuda", pair.loaded_model.device.runtime, half=True).load_model(pair.model).embedder
    )
    half_embedder.backend.mirror_tables(tables, for_unseen_nodes=True)
    differences = [
        np.abs(embed(batches[0], gpu_embedder) - cpu_embeddings).max()
        for gpu_embedder in (embedder, half_embedder)
    ]
    cell = ", ".join(f"{difference:.0e}" for difference in differences)
    print_row(f"{pair.name}, maximum difference from the CPU; with `--half`", cell, "", "")


def _compare_full_graph(pair, graph, adjacency, x):
    def embed_with_nodekin():
        embedder = pair.loaded_model.embedder
        return embed_graph(
            embedder, graph, adjacency, encode=lambda start, stop: x[start:stop], last_only=True
        )[-1]

    def embed_with_pyg():
        return (
            gpu_peer.embed_full_graph(pair.name, pair.convs, gpu_peer.DeviceGraph(x, adjacency)).cpu().numpy()
        )

    sample_nodes = np.arange(0, graph.count, graph.count // 200)
    gpu_embeddings = embed_with_nodekin()[sample_nodes]
    graph_view = GraphView(adjacency, graph.ids.hashes)
    cpu_embeddings = embed_nodes(open_cpu_embedder(pair.model), graph_view, sample_nodes, x.__getitem__)
    max_difference = max(
        np.abs(gpu_embeddings - expected_embeddings).max()
        for expected_embeddings in (cpu_embeddings, embed_with_pyg()[sample_nodes])
    )
    seconds = min(_time_gpu_call(embed_with_nodekin) for _ in range(2))
    pyg_seconds = min(_time_gpu_call(embed_with_pyg) for _ in range(2))
    format_time = "{:.2f} s".format
    _print_comparison(
        f"{pair.name}, {graph.count:,} nodes, from host to host", seconds, pyg_seconds, format_time
    )
    device_graph = gpu_peer.DeviceGraph(x, adjacency)
    resident_seconds = _time_gpu_call(lambda: gpu_peer.embed_full_graph(pair.name, pair.convs, device_graph))
    _print_comparison(
        "the same, with PyG's inputs and outputs on the GPU", seconds, resident_seconds, format_time
    )
    print_row("the same, maximum difference from the CPU and from PyG", f"{max_difference:.0e}", "", "")


def _time_gpu_call(function):
    """Returns the seconds of one call, including the GPU work that it queues."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start
