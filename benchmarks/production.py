"""Measures overload, malformed requests, long-running use, the cost of keys and metrics, and CSV loading."""

import dataclasses
import os
import resource
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import nodekin_api
from benchmarks.graphs import get_large_graph, get_medium_graph, get_small_graph, serialize_recommend_requests
from benchmarks.measurement import format_microseconds, measure_interleaved_medians, print_header, print_row
from benchmarks.processes import serve_store
from nodekin import Client, Ref
from nodekin_api import load_generator
from tests.support.fixtures import ModelFixture, generate_shop_rows, write_shop_tables
from tests.support.fuzzing import send_mutated_requests

OVERLOAD_CODES = ("OK", "RESOURCE_EXHAUSTED", "CANCELLED")
SOAK_CALLS_PER_ITERATION = 8


@contextmanager
def _sample_rss(pid):
    """Yields a list to which a thread appends the RSS of process `pid`, in MB, once per second."""
    samples = []
    stop_event = threading.Event()
    process = psutil.Process(pid)

    def collect_samples():
        while not stop_event.wait(1):
            samples.append(process.memory_info().rss / 1e6)

    threading.Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()


def _run_overload(address, pid, requests, seconds):
    """Returns the peak rate, the outcomes and the RSS samples of an overload of `seconds`.

    The overload is five times the peak rate. Before and after it are 3 seconds at a quarter of the peak rate.
    """
    with grpc.insecure_channel(address) as channel, _sample_rss(pid) as rss_samples:
        call = channel.unary_unary("/nodekin.v1.Nodekin/Recommend", _registered_method=True)
        peak_rate = max(
            load_generator.send_from_callers(call, requests, caller_count, 3).get_rate(0, 3)
            for caller_count in (1, 4, 16)
        )
        rss_samples.clear()
        phases = [(peak_rate / 4, 3), (5 * peak_rate, seconds), (peak_rate / 4, 3)]
        # The sender falls behind its schedule, so latency is measured from the actual send time.
        outcomes = load_generator.send_at_rates(call, requests, phases, from_due=False)
    assert set(outcomes.count_codes()) <= set(OVERLOAD_CODES), (
        f"expected {OVERLOAD_CODES}, got {outcomes.count_codes()}"
    )
    return peak_rate, outcomes, rss_samples


def _format_overload(peak_rate, outcomes, rss_samples, seconds):
    window = 4, 3 + seconds  # the overload without its first second
    ok_rate, exhausted_rate, cancelled_rate = (outcomes.get_rate(*window, code) for code in OVERLOAD_CODES)
    middle_index = len(rss_samples) // 2
    return [
        f"{peak_rate:,.0f}",
        f"{(ok_rate + exhausted_rate + cancelled_rate) / peak_rate:.1f}x",
        f"{ok_rate / peak_rate:.0%}",
        f"{cancelled_rate / (cancelled_rate + exhausted_rate):.0%}",
        f"{outcomes.get_latency(50, *window, 'RESOURCE_EXHAUSTED') * 1e3:.1f} ms",
        f"{max(rss_samples[:middle_index]):,.0f}, {max(rss_samples[middle_index:]):,.0f} MB",
        *(f"{outcomes.get_latency(50, start, start + 1) * 1e3:.1f} ms" for start in (2, seconds + 4)),
    ]


def measure_overload(options):
    """Prints a server's behavior at five times its peak rate. Server and client use separate cores."""
    synthetic_graph, seconds = get_medium_graph(options.work), options.seconds or 60
    store_directory = synthetic_graph.ensure_store("sage")
    nodes = synthetic_graph.sample_unseen_nodes(4096, seed=3)
    cores = sorted(os.sched_getaffinity(0))
    print_header(
        "`recommend` at five times the peak rate",
        "nodes per call",
        "peak calls per second",
        "offered",
        "served",
        "rejections with CANCELLED",
        "rejection p50",
        "maximum RSS, first and second half",
        "p50 before",
        "p50 1 s after",
    )
    for batch_size in (64, 8, 1):
        requests = serialize_recommend_requests(nodes, batch_size)
        os.sched_setaffinity(0, cores[:1])  # the server inherits it
        with serve_store(store_directory) as (address, process):
            os.sched_setaffinity(0, cores[1:])
            measurements = _run_overload(address, process.pid, requests, seconds)
        print_row(batch_size, *_format_overload(*measurements, seconds))
    os.sched_setaffinity(0, cores)


def send_malformed_requests(options):
    """Sends 10,000 malformed requests to a server with a memory limit, and prints the status code counts."""
    with tempfile.TemporaryDirectory(dir=options.work) as directory_name:
        directory = Path(directory_name)
        fixture = ModelFixture.create(directory, write_shop_tables(directory, generate_shop_rows()))
        nodekin_api.build_store(fixture.model.directory, fixture.tables, output_directory=directory / "store")
        with serve_store(directory / "store") as (address, process):
            server = psutil.Process(process.pid)
            data_limit = server.memory_info().data + (500 << 20)
            server.rlimit(resource.RLIMIT_DATA, (data_limit, data_limit))
            count_by_code = send_mutated_requests(address, 10_000, seed=1)
            codes = sorted(count_by_code)
            print_header("10,000 malformed requests, with 500 MiB of spare memory", "still running", *codes)
            print_row(process.poll() is None, *(count_by_code[code] for code in codes))


def _run_soak_iteration(client, nodes, edges, iteration):
    """Makes 8 calls. Each new node and edge is deleted 2,000 iterations later, so the graph does not grow."""
    node = nodes[iteration % len(nodes)]
    client.upsert([dataclasses.replace(node, id=f"soak-{iteration}")])
    client.add_edges([edges[iteration % len(edges)]])
    client.delete([f"soak-{iteration - 2000}"])
    client.remove_edges([edges[(iteration - 2000) % len(edges)]])
    for upper_bound in (0.25, 0.5, 0.75):
        client.recommend([node, Ref(str(iteration % 20_000))], where={"draw": {"lt": upper_bound}})
    client.embed(nodes[iteration % 100 :][: 1 + iteration % 50])


def run_soak_test(options):
    """Prints the growth of a server's RSS under a steady mix of reads and writes."""
    synthetic_graph, seconds = get_small_graph(options.work), options.seconds or 1200
    nodes, edges = (
        synthetic_graph.sample_unseen_nodes(4000, seed=4),
        synthetic_graph.sample_edges(100_000, seed=4),
    )
    with tempfile.TemporaryDirectory(dir=options.work) as directory:
        store_copy = shutil.copytree(synthetic_graph.ensure_store("sage"), Path(directory, "store"))
        with (
            serve_store(store_copy, "--metrics-port", 0, "--checkpoint-every", 120) as (address, process),
            Client(address) as client,
            _sample_rss(process.pid) as rss_samples,
        ):
            start = time.perf_counter()
            iteration = 0
            while (now := time.perf_counter()) < start + seconds:
                time.sleep(max(0, start + iteration / 20 - now))
                _run_soak_iteration(client, nodes, edges, iteration)
                iteration += 1
    mean_rss = [np.mean(samples) for samples in np.array_split(rss_samples, 5)]
    print_header(
        f"{seconds} s of reads and writes, {SOAK_CALLS_PER_ITERATION * iteration:,} calls",
        "mean RSS in each fifth of the run, MB",
        "growth from the second fifth to the last",
    )
    print_row(", ".join(f"{rss:.0f}" for rss in mean_rss), f"{mean_rss[-1] / mean_rss[1] - 1:+.1%}")


def measure_auth_and_metrics_overhead(options):
    """Prints the latency of `recommend` with and without API keys and metrics."""
    synthetic_graph = get_medium_graph(options.work)
    store_directory = synthetic_graph.ensure_store("sage")
    queries = [[node] for node in synthetic_graph.sample_unseen_nodes(6000, seed=2)]
    keys = [f"0123456789abcdef{suffix}" for suffix in ("", "1", "2", "3", "4")]
    with tempfile.TemporaryDirectory(dir=options.work) as directory:
        keys_path = Path(directory, "keys")
        keys_path.write_text("".join(f"read:{key}\n" for key in keys))
        store_copy = shutil.copytree(store_directory, Path(directory, "store"))
        with (
            serve_store(store_directory) as (default_address, _),
            serve_store(store_copy, "--keys-file", keys_path, "--metrics-port", 0) as (auth_address, _),
            Client(default_address) as default_client,
            Client(auth_address, api_key=keys[0]) as auth_client,
        ):
            default_seconds, auth_seconds = measure_interleaved_medians(
                [default_client.recommend, auth_client.recommend], queries, round_count=60
            )
    print_header("One `client.recommend`, p50", "default options", "five keys and metrics", "overhead")
    print_row(
        format_microseconds(default_seconds),
        format_microseconds(auth_seconds),
        f"{auth_seconds / default_seconds - 1:+.1%}",
    )


def measure_csv_loading(options):
    """Prints the time to load 10 million edges from CSV, against pyarrow's parsing and id encoding."""
    synthetic_graph = get_large_graph(options.work)
    _, edges_path = synthetic_graph.ensure_tables()
    edges = pq.read_table(edges_path)[:10_000_000]
    pyarrow.csv.write_csv(edges, csv_path := synthetic_graph.directory / "edges.csv")

    def read_with_pyarrow(id_type):
        convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(edges.column_names, id_type))
        table = pyarrow.csv.read_csv(csv_path, convert_options=convert_options)
        pa.chunked_array(table[0].chunks + table[1].chunks).dictionary_encode()

    functions = [
        lambda _: nodekin_api.load_graph(nodekin_api.Tables(edges=(nodekin_api.EdgeTable(str(csv_path)),))),
        lambda _: read_with_pyarrow(pa.string()),
        lambda _: read_with_pyarrow(pa.int64()),
    ]
    nodekin_seconds, *pyarrow_seconds = measure_interleaved_medians(functions, range(3), round_count=3)
    csv_path.unlink()
    print_header(
        "10 million edges from CSV", "nodekin, to a graph", "pyarrow, ids as text", "pyarrow, ids as integers"
    )
    print_row(
        f"{nodekin_seconds:.2f} s",
        *(f"{seconds:.2f} s ({nodekin_seconds / seconds:.1f}x)" for seconds in pyarrow_seconds),
    )
