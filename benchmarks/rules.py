"""Measures the latency that the rules of `recommend` add to a call."""

import time
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import nodekin_api
from benchmarks.graphs import FILTER_COLUMNS, get_medium_graph
from benchmarks.measurement import format_microseconds, print_header, print_row, time_calls
from benchmarks.processes import call_in_subprocess, get_cpu_seconds, serve_store
from nodekin import Client
from nodekin_graph.model.directory import Model

BRAND_COUNT = 100
QUERY_COUNT = 1500
ROUND_COUNT = 10
OPTION_SETS = {
    "no rule": {},
    "`max_per`, 2 hits for each brand": {"max_per": {"draw": 2}},
    "`boost` of 0.5 for 30% of the nodes": {"boost": [({"draw": {"lt": 0.3}}, 0.5)]},
    "`boost` of 0.5 for 5% of the nodes": {"boost": [({"draw": {"lt": 0.05}}, 0.5)]},
    "`diversity=0.3`": {"diversity": 0.3},
    "`offset=10`": {"offset": 10},
    "`max_per`, 2 hits for each community of 1,000 similar nodes": {"max_per": {"community": 2}},
}


def ensure_brand_store(synthetic_graph):
    """Returns a store of `synthetic_graph` whose column `draw` is a brand, with Zipf-distributed sizes."""
    store_directory = synthetic_graph.directory / "brand-store"
    if not store_directory.exists():
        nodes_path, edges_path = synthetic_graph.ensure_tables()
        nodes = pq.read_table(nodes_path)
        brand_weights = 1 / np.arange(BRAND_COUNT, 0, -1)
        bounds = np.cumsum([0, *brand_weights]) / brand_weights.sum()
        brands = bounds[np.searchsorted(bounds, nodes["draw"], side="right") - 1]  # still nearly uniform
        brand_path = synthetic_graph.directory / "brand-nodes.parquet"
        pq.write_table(nodes.drop_columns("draw").append_column("draw", pa.array(brands)), brand_path)
        call_in_subprocess(
            nodekin_api.build_store,
            synthetic_graph.ensure_model("sage"),
            nodes=brand_path,
            edges=edges_path,
            keep=FILTER_COLUMNS,
            output_directory=store_directory,
        )
    return store_directory


def measure_rule_latency(options):
    """Prints the median latency of `client.recommend` for one unseen node and k = 10, with each rule."""
    synthetic_graph = get_medium_graph(options.work)
    queries = [[node] for node in synthetic_graph.sample_unseen_nodes(QUERY_COUNT, seed=2)]
    has_ranker = Model.open(synthetic_graph.ensure_model("sage")).manifest.ranker is not None
    with serve_store(ensure_brand_store(synthetic_graph)) as (address, server), Client(address) as client:
        for rerank in (False, True) if has_ranker else (False,):
            recommend = partial(client.recommend, rerank=rerank)
            _print_latencies(rerank, *_time_rules(recommend, queries, psutil.Process(server.pid)))


def _time_rules(recommend, queries, server_process):
    """Returns, by rule, the duration of each call and the total CPU seconds of the client and the server."""
    durations = {name: [] for name in OPTION_SETS}
    cpu_seconds = dict.fromkeys(OPTION_SETS, 0.0)
    for keywords in OPTION_SETS.values():  # compiles the kernels, and fills the caches
        recommend(queries[0], **keywords)
    for round_index in range(ROUND_COUNT):  # so that background load affects all rules alike
        for name, keywords in OPTION_SETS.items():
            start = get_cpu_seconds(server_process) + time.process_time()
            durations[name].extend(
                time_calls(partial(recommend, **keywords), queries[round_index::ROUND_COUNT])
            )
            cpu_seconds[name] += get_cpu_seconds(server_process) + time.process_time() - start
    return durations, cpu_seconds


def _print_latencies(rerank, durations, cpu_seconds):
    print_header(
        f"One `client.recommend` over gRPC, 200,000 nodes, `rerank={rerank}`",
        "rule",
        "p50",
        "added",
        "mean CPU",
        "added",
    )
    for name in OPTION_SETS:
        median_seconds = np.median(durations[name])
        print_row(
            name,
            format_microseconds(median_seconds),
            f"{median_seconds / np.median(durations['no rule']) - 1:.0%}",
            format_microseconds(cpu_seconds[name] / QUERY_COUNT),
            f"{cpu_seconds[name] / cpu_seconds['no rule'] - 1:.0%}",
        )
