"""Measures worker processes, replicas and the export on Ray."""

import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.graphs import copy_store, get_large_graph, get_medium_graph, serialize_recommend_requests
from benchmarks.measurement import format_megabytes, format_microseconds, print_header, print_row
from benchmarks.processes import build_cli_command, get_cpu_seconds, get_process_tree, serve_store
from benchmarks.recipes import read_embeddings
from nodekin import Client
from nodekin.client import create_raw_stub
from nodekin_api import load_generator
from tests.support.fault_injection import verify_replica_failover
from tests.support.fixtures import ModelFixture, generate_shop_rows, write_shop_tables
from tests.support.services import connect_to_worker, get_workers, run_postgres


class _WorkerGroup(NamedTuple):
    """A running server, with one client for each of its workers."""

    process: psutil.Process
    workers: list[psutil.Process]  # with one worker, the server's process itself
    clients: list[Client]


def _get_private_bytes(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def _start_worker_group(stack, store_directory, worker_count):
    address, popen = stack.enter_context(serve_store(store_directory, "--workers", worker_count))
    process = psutil.Process(popen.pid)
    workers = get_workers(process) or [process]
    return _WorkerGroup(process, workers, [connect_to_worker(worker, address, stack) for worker in workers])


def _measure_cpu_per_call(worker_group, pool, run_load):
    """Runs `run_load` against every worker at once, and returns the server's CPU seconds per call."""
    start_cpu_seconds = get_cpu_seconds(worker_group.process)
    calls = [create_raw_stub(client, "Recommend")[0] for client in worker_group.clients]
    call_count = sum(map(len, pool.map(run_load, calls)))
    return (get_cpu_seconds(worker_group.process) - start_cpu_seconds) / call_count


def _print_private_memory(worker_group, nodes):
    """Prints the private memory of the second worker and of the supervisor, as writes accumulate."""
    client = worker_group.clients[1]

    def print_memory(label):
        processes = worker_group.workers[1], worker_group.process
        print_row(label, *(format_megabytes(_get_private_bytes(process)) for process in processes))

    print_header("Private memory", "after", "second worker", "supervisor")
    previous_count = 0
    for upsert_count in (0, 10, 100, 1000):
        for node in nodes[previous_count:upsert_count]:
            client.upsert([node])
        previous_count = upsert_count
        client.flush()
        print_memory(f"{upsert_count:,} upserts" if upsert_count else "reads")
    client.checkpoint()
    print_memory("a checkpoint")


def measure_workers(options):
    """Prints the CPU time per call with one worker and with two, and the memory of the second worker."""
    synthetic_graph = get_large_graph(options.work)
    requests = serialize_recommend_requests(synthetic_graph.sample_unseen_nodes(4096, seed=2), batch_size=1)
    loads = {
        "300 calls per second": lambda call: load_generator.send_at_rates(call, requests, [(300, 2)]),
        "16 callers": lambda call: load_generator.send_from_callers(call, requests, 16, 2),
    }
    with (
        tempfile.TemporaryDirectory(dir=options.work) as directory,
        ExitStack() as stack,
        ThreadPoolExecutor(2) as pool,
    ):
        worker_groups = []
        for worker_count in (1, 2):
            store_copy = copy_store(synthetic_graph.ensure_store("sage"), Path(directory, str(worker_count)))
            worker_groups.append(_start_worker_group(stack, store_copy, worker_count))
        print_header(
            "Server CPU per call, 1 million nodes", "load on each worker", "1 worker", "2 workers", "ratio"
        )
        for label, run_load in loads.items():
            cpu_seconds_by_round = [
                [_measure_cpu_per_call(worker_group, pool, run_load) for worker_group in worker_groups]
                for _ in range(5)
            ]
            cpu_seconds = np.median(cpu_seconds_by_round, axis=0)
            print_row(
                label, *map(format_microseconds, cpu_seconds), f"{cpu_seconds[1] / cpu_seconds[0]:.2f}x"
            )
        _print_private_memory(
            worker_groups[1], synthetic_graph.sample_unseen_nodes(1000, seed=3, id_prefix="new")
        )


def _time_replication(clients, nodes):
    """Upserts 50 nodes per second, round-robin. Returns the latencies, and the lags of the next replica."""
    latencies, lags = [], []
    for index, node in enumerate(nodes):
        writer, follower = clients[index % len(clients)], clients[(index + 1) % len(clients)]
        start = time.perf_counter()
        position = writer.upsert([node]).position
        commit_time = time.perf_counter()
        while follower.info().position < position:
            pass
        lags.append(time.perf_counter() - commit_time)
        latencies.append(commit_time - start)
        time.sleep(max(0, start + 0.02 - time.perf_counter()))
    return latencies, lags


def measure_replicas(options):
    """Prints the write latency and replication lag of three replicas, then tests recovery from failures."""
    synthetic_graph = get_medium_graph(options.work)
    nodes = synthetic_graph.sample_unseen_nodes(1500, seed=3, id_prefix="new")
    with tempfile.TemporaryDirectory(dir=options.work) as directory_name, run_postgres() as postgres:
        directory = Path(directory_name)
        log_url = postgres.create_database()
        with ExitStack() as stack:
            clients = []
            for index in range(3):
                store_copy = copy_store(synthetic_graph.ensure_store("sage"), directory / f"r{index}")
                address, _ = stack.enter_context(serve_store(store_copy, "--log", log_url))
                clients.append(stack.enter_context(Client(address)))
            latencies, lags = _time_replication(clients, nodes)
        print_header("Three replicas of 200,000 nodes, 50 upserts per second", "measure", "p50", "p99")
        for label, seconds in (("upsert latency", latencies), ("replication lag", lags)):
            print_row(label, *map(format_microseconds, np.percentile(seconds, [50, 99])))
        log_bytes = postgres.query(log_url, "SELECT pg_total_relation_size('nodekin_log')")[0][0]
        print_row("log bytes per upsert", f"{log_bytes / len(nodes):,.0f}", "")
        fixture = ModelFixture.create(directory, write_shop_tables(directory, generate_shop_rows()))
        call_counts = verify_replica_failover(fixture, postgres, directory, writes_per_phase=500)
        print_header(
            "Calls across a replica kill and a database crash; all replicas then match a newly built store",
            *call_counts,
        )
        print_row(*call_counts.values())


def _measure_export(synthetic_graph, output_path, *cli_options):
    """Runs `nodekin export`. Returns its seconds, CPU seconds and peak private bytes of one process."""
    command = build_cli_command(
        "export",
        synthetic_graph.ensure_model("sage"),
        *synthetic_graph.get_table_arguments(),
        "--out",
        output_path,
        *cli_options,
    )
    cpu_seconds_by_pid, peak_bytes = {}, 0
    start = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # a process can exit while it is sampled
                for member in get_process_tree(process):
                    cpu_seconds_by_pid[member.pid] = sum(member.cpu_times()[:2])
                    peak_bytes = max(peak_bytes, _get_private_bytes(member))
            time.sleep(0.1)
    assert process.returncode == 0, f"`nodekin export` failed with the exit status {process.returncode}"
    return time.perf_counter() - start, sum(cpu_seconds_by_pid.values()), peak_bytes


def measure_ray_export(options):
    """Prints the time and memory of an export on a local Ray cluster, against those of a single process."""
    synthetic_graph = get_large_graph(options.work)
    columns = "mode", "time", "CPU time", "peak memory of one process", "maximum difference"
    print_header("Export of 1 million nodes", *columns)
    with tempfile.TemporaryDirectory(dir=options.work) as directory:
        reference_path, parts_path = Path(directory, "reference.parquet"), Path(directory, "parts")
        seconds, reference_cpu_seconds, peak_bytes = _measure_export(synthetic_graph, reference_path)
        print_row(
            "one process",
            f"{seconds:.0f} s",
            f"{reference_cpu_seconds:.0f} s",
            format_megabytes(peak_bytes),
            "",
        )
        for part_count in (4, 8, 32):
            seconds, cpu_seconds, peak_bytes = _measure_export(
                synthetic_graph, parts_path, "--ray", "local", "--parts", part_count
            )
            max_difference = np.abs(read_embeddings(parts_path) - read_embeddings(reference_path)).max()
            print_row(
                f"Ray, {part_count} parts",
                f"{seconds:.0f} s",
                f"{cpu_seconds:.0f} s, {cpu_seconds / reference_cpu_seconds:.1f}x",
                format_megabytes(peak_bytes),
                f"{max_difference:.0e}",
            )
