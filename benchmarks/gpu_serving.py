"""Compares a server on a GPU with one on the same machine's CPUs. The load generator needs spare cores."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

from benchmarks.graphs import get_medium_graph, serialize_recommend_requests
from benchmarks.measurement import format_microseconds, print_header, print_row
from benchmarks.processes import serve_store
from nodekin import Client
from nodekin.client import create_raw_stub
from nodekin_api import load_generator

DEVICE_OPTIONS = {"CPU": (), "GPU": ("--device", "cuda", "--backend", "torch")}
SENDER_COUNT = 8  # processes, each with one connection
WARM_UP_SECONDS = 0.5


def _run_load(address, seconds, requests, caller_count):
    """Returns the calls per second and the median latency of a closed loop, after a warm-up."""
    with Client(address) as client:
        call = create_raw_stub(client, "Recommend")[0]
        outcomes = load_generator.send_from_callers(call, requests, caller_count, WARM_UP_SECONDS + seconds)
    assert set(outcomes.count_codes()) == {"OK"}, f"expected only OK, got {outcomes.count_codes()}"
    return outcomes.get_rate(WARM_UP_SECONDS, WARM_UP_SECONDS + seconds), outcomes.get_latency(
        50, WARM_UP_SECONDS
    )


def _measure_total_rate(sender_pool, run_load, requests, caller_count):
    """Returns the calls per second of `caller_count` callers, divided evenly among the sender processes."""
    results = sender_pool.map(partial(run_load, requests), [caller_count // SENDER_COUNT] * SENDER_COUNT)
    return sum(rate for rate, _ in results)


def measure_gpu_serving(options):
    """Prints the latency and throughput of `recommend` for each model, device and worker count."""
    synthetic_graph = get_medium_graph(options.work)
    nodes = synthetic_graph.sample_unseen_nodes(4096, seed=2)
    single_requests, batch_requests = (serialize_recommend_requests(nodes, size) for size in (1, 64))
    columns = "one caller, p50", "32 callers, calls per second", "64 nodes per call, nodes per second"
    print_header("Ten of 200,000 nodes for each unseen node", "model", "device", "workers", *columns)
    cases = product(options.models or ("sage", "gat"), DEVICE_OPTIONS, (1, 4))
    with ProcessPoolExecutor(SENDER_COUNT, multiprocessing.get_context("spawn")) as sender_pool:
        for model_name, device, worker_count in cases:
            cli_options = *DEVICE_OPTIONS[device], "--workers", worker_count
            with serve_store(synthetic_graph.ensure_store(model_name), *cli_options) as (address, _):
                run_load = partial(_run_load, address, options.seconds or 3)
                _, latency = run_load(single_requests, 1)
                call_rate = _measure_total_rate(sender_pool, run_load, single_requests, 32)
                node_rate = 64 * _measure_total_rate(sender_pool, run_load, batch_requests, SENDER_COUNT)
            cells = format_microseconds(latency), f"{call_rate:,.0f}", f"{node_rate:,.0f}"
            print_row(model_name, device, worker_count, *cells)
