"""Measures bulk writes to one node's neighbor list through the client, while polling /livez."""

import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import Manager
from pathlib import Path

import psutil

import nodekin_api
from benchmarks.measurement import print_header, print_row
from benchmarks.processes import get_cpu_seconds, serve_store
from nodekin import Client

EDGE_COUNTS = (100_000, 400_000)


def poll_liveness(port, stop_event):
    """Returns the highest latency of /livez in seconds. It runs in a process with its own GIL."""
    max_latency = 0
    while not stop_event.wait(0.05):
        start = time.perf_counter()
        urllib.request.urlopen(f"http://127.0.0.1:{port}/livez").close()
        max_latency = max(max_latency, time.perf_counter() - start)
    return max_latency


def list_writes(edge_count):
    """Returns (label, client method, argument) for each write, in order. A label of None is not reported."""
    leaves = [f"leaf-{index}" for index in range(edge_count)]
    edges = [("hub", leaf) for leaf in leaves]
    return [
        ("`add_edges`", Client.add_edges, edges),
        ("`remove_edges`", Client.remove_edges, edges),
        (None, Client.add_edges, edges),
        ("`delete` of the hub", Client.delete, ["hub"]),
        (None, Client.add_edges, edges),
        ("`delete` of its neighbors", Client.delete, leaves),
    ]


def measure_hub_writes(options):
    """Prints the server CPU time of each bulk write, and the maximum latency of /livez during it."""
    from tests.support.fixtures import ModelFixture, generate_plain_graph, write_plain_tables
    from tests.support.services import find_free_port

    print_header("One call on all edges of a hub", "call", "edges", "server CPU", "slowest `/livez`")
    with (
        tempfile.TemporaryDirectory() as directory_name,
        ProcessPoolExecutor(1) as pool,
        Manager() as manager,
    ):
        directory = Path(directory_name)
        fixture = ModelFixture.create(directory, write_plain_tables(directory, *generate_plain_graph()))
        for edge_count in EDGE_COUNTS:
            store_directory, port = directory / f"store-{edge_count}", find_free_port()
            nodekin_api.build_store(fixture.model.directory, fixture.tables, output_directory=store_directory)
            with (
                serve_store(store_directory, "--metrics-port", port) as (address, process),
                Client(address) as client,
            ):
                server = psutil.Process(process.pid)
                for label, write, argument in list_writes(edge_count):
                    latency_future = pool.submit(poll_liveness, port, stop_event := manager.Event())
                    start_cpu_seconds = get_cpu_seconds(server)
                    write(client, argument, timeout=3600)
                    cpu_seconds = get_cpu_seconds(server) - start_cpu_seconds
                    stop_event.set()
                    if label:
                        print_row(
                            label,
                            f"{edge_count:,}",
                            f"{cpu_seconds:.2f} s",
                            f"{latency_future.result() * 1e3:,.0f} ms",
                        )
                    client.flush()
