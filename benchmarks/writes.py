"""Measures writes on the large graph, their effect on reads and on recall, and recovery from crashes."""

import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path

import numpy as np

from benchmarks.echo import open_echo_call
from benchmarks.graphs import copy_store, get_large_graph, get_medium_graph
from benchmarks.large_store import fetch_embeddings, measure_recall
from benchmarks.measurement import (
    format_microseconds,
    measure_interleaved_medians,
    measure_median,
    print_header,
    print_row,
    time_calls,
)
from benchmarks.processes import run_cli, serve_store
from nodekin import Client, Node
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model


@contextmanager
def serve_store_copy(work_directory):
    """Serves a temporary copy of the large store, and yields a client. The model "gat" can be rolled out."""
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        store_copy = copy_store(
            get_large_graph(work_directory).ensure_store("sage"), Path(directory, "store")
        )
        models_directory = Path(directory, "models")
        shutil.copytree(get_medium_graph(work_directory).ensure_model("gat"), models_directory / "gat")
        with serve_store(store_copy, "--models", models_directory) as (address, _), Client(address) as client:
            yield client


def time_flushed_edges(client, edges):
    """Returns the median seconds to add one edge and wait until all embeddings reflect it."""
    return measure_median(lambda edge: (client.add_edges([edge]), client.flush()), edges)


def _time_full_embedding(synthetic_graph):
    graph = synthetic_graph.load_graph()
    embedder = open_cpu_embedder(Model.open(synthetic_graph.ensure_model("sage")))
    adjacency = graph.build_adjacency()
    return measure_median(lambda _: embed_graph(embedder, graph, adjacency), range(3))


def _send_edges_at_rate(client, edges, rate):
    """Sends `rate` edges per second in 100 calls. Returns the achieved rate and the maximum backlog age."""
    client.flush()
    batch_size, max_backlog_seconds = rate // 100, 0
    start = time.perf_counter()
    for call_index, offset in enumerate(range(0, len(edges), batch_size)):
        time.sleep(max(0, start + offset / rate - time.perf_counter()))
        client.add_edges(edges[offset : offset + batch_size])
        if call_index % 5 == 0:
            max_backlog_seconds = max(max_backlog_seconds, client.info().backlog_seconds)
    return len(edges) / (time.perf_counter() - start), max_backlog_seconds


def _measure_ingest_rate(client, edges):
    """Returns the edges per second of `nodekin ingest` on a CSV file, including the final flush."""
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write("a,b\n" + "".join(f"{source},{target}\n" for source, target in edges))
        file.flush()
        start = time.perf_counter()
        run_cli("ingest", "--edges", file.name, "--address", client.address)
        client.flush()
        return len(edges) / (time.perf_counter() - start)


def measure_writes(options):
    """Prints the latency of single writes, and the throughput of sustained and bulk writes."""
    synthetic_graph = get_large_graph(options.work)
    embed_seconds = _time_full_embedding(synthetic_graph)
    print_header("Writes, 1 million nodes", "measure", "result")
    with serve_store_copy(options.work) as client, open_echo_call() as call_echo:
        seconds = time_flushed_edges(client, synthetic_graph.sample_edges(500, seed=1))
        print_row(
            "one edge, then `flush`, p50",
            f"{format_microseconds(seconds)}; "
            f"embedding the full graph takes {embed_seconds:.1f} s: {embed_seconds / seconds:,.0f}x",
        )
        for burst_size in (100, 3000):
            nodes = synthetic_graph.sample_unseen_nodes(3000, seed=burst_size, id_prefix=f"new{burst_size}-")
            seconds, echo_seconds = measure_interleaved_medians(
                [client.upsert, call_echo], [[node] for node in nodes], 3000 // burst_size, client.flush
            )
            print_row(
                f"one `upsert`, p50, in bursts of {burst_size:,}",
                f"{format_microseconds(seconds)}; "
                f"echo {format_microseconds(echo_seconds)}: {seconds / echo_seconds:.1f}x",
            )
        for rate in (2000, 5000):
            edges = synthetic_graph.sample_edges(rate * 20, seed=rate)
            achieved_rate, backlog_seconds = _send_edges_at_rate(client, edges, rate)
            print_row(
                f"{rate:,} edges per second offered for 20 s",
                f"{achieved_rate:,.0f} accepted per second; maximum backlog age {backlog_seconds:.2f} s",
            )
    with serve_store_copy(options.work) as client:
        ingest_rate = _measure_ingest_rate(client, synthetic_graph.sample_edges(2_000_000, seed=3))
        print_row("`ingest` of 2 million edges, then `flush`", f"{ingest_rate:,.0f} per second")


@contextmanager
def _run_write_load(work_directory, address, rate):
    """Runs write_load.py, and yields a function that stops it and returns its achieved writes per second."""
    command = [sys.executable, "-m", "benchmarks.write_load", work_directory, address, str(rate)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        yield lambda: float(process.communicate()[0])


def _throttle_until_done(items, future, rate=200):
    """Yields `rate` items per second until `future` is done."""
    start = time.perf_counter()
    for index, item in enumerate(items):
        time.sleep(max(0, start + index / rate - time.perf_counter()))
        if future.done():
            return
        yield item


def measure_reads_under_load(options):
    """Prints the latency of `recommend` on an idle server, and during writes, a checkpoint and a rollout.

    A failed call raises an exception, which ends the benchmark.
    """
    queries = [[node] for node in get_large_graph(options.work).sample_unseen_nodes(5000, seed=6)]
    columns = "during", "p50", "p99", "p99 / idle p99", "maximum"
    print_header("200 `recommend` calls per second, 1 million nodes", *columns)
    with serve_store_copy(options.work) as client, ThreadPoolExecutor(1) as pool:

        def time_reads_during(function, *arguments):
            start = time.perf_counter()
            future = pool.submit(function, *arguments)
            latencies = time_calls(client.recommend, _throttle_until_done(cycle(queries), future))
            future.result()
            return time.perf_counter() - start, latencies

        def print_latencies(label, seconds, latencies):
            p50, p99 = np.percentile(latencies, [50, 99])
            print_row(
                f"{label}, {seconds:.0f} s",
                format_microseconds(p50),
                format_microseconds(p99),
                f"{p99 / np.percentile(idle_latencies, 99):.1f}x",
                f"{latencies.max() * 1e3:.0f} ms",
            )

        idle_seconds, idle_latencies = time_reads_during(time.sleep, 10)
        print_latencies("idle", idle_seconds, idle_latencies)
        with _run_write_load(options.work, client.address, 500) as stop_writes:
            seconds, latencies = time_reads_during(time.sleep, 20)
            write_rate = stop_writes()
        print_latencies(f"{write_rate:.0f} writes per second", seconds, latencies)
        print_latencies("a checkpoint", *time_reads_during(client.checkpoint))
        print_latencies("a rollout", *time_reads_during(client.rollout, "gat"))


def _update_random_nodes(client, synthetic_graph):
    """Updates 20% of the nodes with new features and three new edges, in 20 upserts."""
    node_ids = np.random.default_rng(9).permutation(synthetic_graph.node_count)[
        : synthetic_graph.node_count // 5
    ]
    for batch_index, batch_ids in enumerate(node_ids.reshape(20, -1)):
        samples = synthetic_graph.sample_unseen_nodes(
            len(batch_ids), seed=100 + batch_index, neighbor_count=3
        )
        client.upsert(
            [
                Node(node_id, features=sample.features, neighbors=sample.neighbors)
                for node_id, sample in zip(batch_ids, samples)
            ]
        )
    client.flush()


def measure_recall_after_updates(options):
    """Prints recall@10 and latency, with and without filters, after a fifth of the nodes have changed."""
    synthetic_graph = get_large_graph(options.work)
    queries = synthetic_graph.sample_unseen_nodes(200, seed=8)
    print_header("Recall@10 after 20% of the nodes got new features and edges", "filter", "recall", "p50")
    with serve_store_copy(options.work) as client:
        _update_random_nodes(client, synthetic_graph)
        stored_embeddings = fetch_embeddings(client)

        def print_recall(label, where, allowed_mask):
            recall = measure_recall(client, queries, 10, stored_embeddings, allowed_mask, where=where)
            seconds = measure_median(lambda node: client.recommend([node], where=where), queries)
            print_row(label, f"{recall:.3f}", format_microseconds(seconds))

        print_recall("none", None, None)
        node_ids, columns = np.array(stored_embeddings[0], int), synthetic_graph.build_filter_columns()
        for column, upper_bound in product(columns, (0.5, 0.01, 0.0001)):
            allowed_mask = columns[column][node_ids] < upper_bound
            print_recall(
                f"`{column}`, passing {allowed_mask.mean():.2%}", {column: {"lt": upper_bound}}, allowed_mask
            )
        print_row("checkpoints during the run", "some" if client.info().checkpoint_position else "none", "")


def measure_crash_recovery(options):
    """Kills a server 200 times while it writes, and prints the kill count by activity."""
    from tests.support.fault_injection import verify_kill_recovery
    from tests.support.fixtures import ModelFixture, generate_shop_rows, write_shop_tables

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        tables = write_shop_tables(directory, generate_shop_rows())
        fixtures = [
            ModelFixture.create(directory / model_name, tables, model=model_name, max_neighbors=4)
            for model_name in ("sage", "gat")
        ]
        kill_counts, stored_write_count = verify_kill_recovery(fixtures, directory, kill_count=200)
    print_header(
        "kill -9, each followed by a comparison with a newly built store",
        *(f"during {activity}s" for activity in kill_counts),
        "writes stored",
    )
    print_row(*kill_counts.values(), f"{stored_write_count:,}")
