"""Measures the latency of graph transformers on unseen nodes, and how their cost grows with the graph."""

import shutil
import time
import tracemalloc

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GPSConv, SAGEConv
from torch_geometric.transforms import AddRandomWalkPE

from benchmarks.graphs import WIDTH, describe_tables, get_medium_graph, get_small_graph
from benchmarks.latency import UNSEEN_COUNT, measure_engine
from benchmarks.measurement import (
    format_microseconds,
    measure_interleaved_medians,
    measure_median,
    print_header,
    print_row,
)
from benchmarks.processes import run_job_groups, serve_store
from benchmarks.writes import time_flushed_edges
from nodekin import Client
from nodekin_api import load_graph
from nodekin_export import save_model
from nodekin_graph.adjacency import get_links
from nodekin_graph.embedder import Embedder
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.neighborhoods.view import GraphView
from nodekin_models.backends.cpu import TorchBackend
from nodekin_models.families.builder import create_model
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.global_attention import Summaries
from nodekin_server.store.maintenance import build_store, load_snapshot


def create_untrained_model(graph, **settings):
    """Returns the recipe and the ModelBundle of an untrained model for the task `walk`."""
    recipe = parse_recipe({"task": "walk", "dim": WIDTH, "normalize": False} | settings)
    return recipe, create_model(graph, np.ones(graph.count, bool), recipe)


@torch.no_grad()
def _time_pyg_gps(synthetic_graph, adjacency, query_count):
    """Returns PyG's median seconds to embed an unseen node in eager mode.

    That includes its 32-node attention set, the set's edges and encodings, and two GPSConv layers.
    """
    torch.set_num_threads(1)
    features, neighbors = map(torch.from_numpy, synthetic_graph.sample_unseen_arrays(query_count, seed=1))
    stored_x = torch.randn(synthetic_graph.node_count, WIDTH)
    add_encoding = AddRandomWalkPE(16)
    input_projection = torch.nn.Linear(WIDTH + 16, WIDTH)
    convs = [GPSConv(WIDTH, SAGEConv(WIDTH, WIDTH), 4).eval() for _ in range(2)]
    search_adjacency = adjacency._replace(lengths=np.minimum(adjacency.lengths, 8))
    edge_adjacency = adjacency._replace(lengths=np.minimum(adjacency.lengths, 32))

    def embed_query(index):
        first_hop = neighbors[index].numpy()
        second_hop = get_links(search_adjacency, first_hop).neighbors
        nodes = np.concatenate([first_hop, np.setdiff1d(second_hop, first_hop)[: 31 - len(first_hop)]])
        links, order = get_links(edge_adjacency, nodes), np.argsort(nodes)
        is_in_set = np.isin(links.neighbors, nodes)
        sources = order[np.searchsorted(nodes[order], links.neighbors[is_in_set])]
        stored_edges = np.stack([sources, links.destinations[is_in_set]]) + 1  # the query is node 0
        query_edges = np.stack([np.arange(1, 1 + len(first_hop)), np.zeros(len(first_hop), int)])
        edges = torch.from_numpy(np.hstack([stored_edges, query_edges, query_edges[::-1]]))
        encodings = add_encoding(Data(edge_index=edges, num_nodes=1 + len(nodes))).random_walk_pe
        x = torch.cat([features[index, None], stored_x[nodes]])
        h = input_projection(torch.cat([x, encodings], dim=1))
        for conv in convs:
            h = conv(h, edges)

    return measure_median(embed_query, range(query_count))


def measure_unseen_node(options):
    """Prints the latency of GPS and Graphormer for one unseen node, against PyG's and GraphSAGE's."""
    synthetic_graph = get_medium_graph(options.work)
    graph = synthetic_graph.load_graph()
    queries = [[node] for node in synthetic_graph.sample_unseen_nodes(2000, seed=2)]
    features, neighbors = synthetic_graph.sample_unseen_arrays(UNSEEN_COUNT, seed=1)
    pyg_seconds = _time_pyg_gps(synthetic_graph, graph.build_adjacency(), 500)
    columns = "model", "engine", "in a batch of 32", "`client.embed`", "one edge, then `flush`"
    print_header("One unseen node, with the encoding `random-walk`", *columns)
    for model_name in ("gps", "graphormer"):
        _, bundle = create_untrained_model(graph, model=model_name, encoding=["random-walk"])
        store_directory = synthetic_graph.directory / f"{model_name}-{time.time_ns()}"
        build_store(store_directory, save_model(*bundle, synthetic_graph.directory / "untrained"), graph)
        state = load_snapshot(store_directory)
        state.warm_up()
        engine_seconds = measure_engine(state.embedder, state.rows[:-1], state.view, features, neighbors)
        with (
            serve_store(store_directory) as (address, _),
            serve_store(synthetic_graph.ensure_store("sage")) as (sage_address, _),
            Client(address) as client,
            Client(sage_address) as sage_client,
        ):
            call_seconds, sage_seconds = measure_interleaved_medians(
                [client.embed, sage_client.embed], queries
            )
            write_seconds = time_flushed_edges(client, synthetic_graph.sample_edges(9, seed=5))
        shutil.rmtree(store_directory)
        print_row(
            model_name,
            f"{format_microseconds(engine_seconds[1])}, {pyg_seconds / engine_seconds[1]:.1f}x PyG's speed",
            format_microseconds(engine_seconds[32] / 32),
            f"{format_microseconds(call_seconds)}, {call_seconds / sage_seconds:.2f}x GraphSAGE's time",
            f"{write_seconds:.2f} s",
        )
    print(f"\nPyG, eager: {format_microseconds(pyg_seconds)}")


def _measure_global_attention(tables, attention):
    """Returns the seconds and the peak traced megabytes to compute GPS's summaries and embed all nodes."""
    graph = load_graph(tables)
    recipe, (network, manifest, assets) = create_untrained_model(graph, model="gps", attention=attention)
    embedder = Embedder(manifest, TorchBackend(network.eval()), manifest.build_layout(assets))
    adjacency = graph.build_adjacency()
    graph_view = GraphView(adjacency, graph.ids.hashes)
    # This call compiles the numba kernels before the measurement.
    embedder.compute_next_rows(
        0, np.zeros((graph.count, embedder.widths[0]), np.float32), graph_view, np.arange(9)
    )
    tracemalloc.start()
    start = time.perf_counter()
    summaries = Summaries(network, graph, np.ones(graph.count, bool), recipe)
    row_tables = embed_graph(embedder, graph, adjacency, summaries, threads=1, levels=embedder.layers)
    embedder.compute_next_rows(embedder.layers - 1, row_tables[-1], graph_view, np.arange(graph.count))
    return time.perf_counter() - start, tracemalloc.get_traced_memory()[1] / 1e6


def measure_cost_growth(options):
    """Prints the time and memory of global attention on two graphs whose sizes differ by a factor of 10."""
    graphs = get_small_graph(options.work), get_medium_graph(options.work)
    tables_by_graph = [describe_tables(*synthetic_graph.ensure_tables()) for synthetic_graph in graphs]
    jobs_by_attention = {
        attention: [(_measure_global_attention, tables, attention) for tables in tables_by_graph]
        for attention in ("linear", "coarse")
    }
    columns = "attention", "20,000 nodes", "200,000 nodes", "growth"
    print_header("Summarizing and embedding a graph with GPS", *columns)
    for attention, results in run_job_groups(jobs_by_attention, new_process_per_job=True):
        cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in results]
        time_ratio, memory_ratio = np.divide(results[1], results[0])
        print_row(attention, *cells, f"{time_ratio:.1f}x, {memory_ratio:.1f}x")
