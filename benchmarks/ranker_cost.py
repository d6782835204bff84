"""Measures what the ranker adds to the latency of a call, to the training time and to a server's memory."""

import time
from functools import partial

import numpy as np
import psutil

import nodekin_api
from benchmarks.datasets import TIMED_DATASETS, UNTIMED_DATASETS
from benchmarks.event_stream import build_event_store
from benchmarks.graphs import get_medium_graph
from benchmarks.measurement import (
    format_megabytes,
    format_microseconds,
    measure_interleaved_medians,
    print_header,
    print_row,
)
from benchmarks.processes import call_in_subprocess, serve_store
from nodekin import Client, Node, Ref
from nodekin_graph.device import CPU
from nodekin_server.state.ranking import StoreRanking
from nodekin_server.store.generations import Generation
from nodekin_server.store.reader import load_state

QUERY_COUNT = 1000
HUB_COUNT = 10


def _list_untimed_queries(synthetic):
    """The nodes with the lowest ids are the hubs."""
    rng = np.random.default_rng(0)
    hub_ids = list(map(str, range(25)))
    return {
        "unseen, 25 neighbors": synthetic.sample_unseen_nodes(QUERY_COUNT, seed=2),
        "unseen, the 25 largest hubs as neighbors": [
            Node(features=node.features, neighbors=hub_ids)
            for node in synthetic.sample_unseen_nodes(QUERY_COUNT, seed=3)
        ],
        "stored": [Ref(node) for node in rng.integers(synthetic.node_count, size=QUERY_COUNT).tolist()],
        "stored hub": [Ref(index % HUB_COUNT) for index in range(QUERY_COUNT // 5)],
    }


def _list_timed_queries():
    rng = np.random.default_rng(0)
    sessions = (200_000 * rng.random((QUERY_COUNT, 5)) ** 3).astype(np.int64).tolist()
    return {
        "unseen, 5 neighbors": [Node(type="user", neighbors=session) for session in sessions],
        "stored": [Ref(user, "user") for user in rng.integers(800_000, size=QUERY_COUNT).tolist()],
    }


def _print_latencies(graph_name, store_directory, queries_by_name, hit_type):
    with serve_store(store_directory) as (address, _), Client(address) as client:
        recommend = partial(client.recommend, type=hit_type, skip_unknown=True)
        for name, nodes in queries_by_name.items():
            queries = [[node] for node in nodes]
            if recommend(queries[0]) == recommend(queries[0], rerank=False):
                raise SystemExit(f"the model of {store_directory} has no ranker; delete both, and run again")
            # Each mode has its own queries, so that neither finds the other's rows in the cache.
            modes = [lambda pair: recommend(pair[0], rerank=False), lambda pair: recommend(pair[1])]
            plain, ranked = measure_interleaved_medians(modes, list(zip(queries[::2], queries[1::2])))
            print_row(
                graph_name, name, *map(format_microseconds, (plain, ranked)), f"{ranked / plain - 1:.0%}"
            )


def measure_latency(options):
    """Prints the median latency of `client.recommend` over gRPC, with and without the ranker."""
    synthetic = get_medium_graph(options.work)
    stores = synthetic.ensure_store("sage"), build_event_store(options.work, 1_000_000)
    print_header(
        "One `client.recommend`, 200,000 items", "graph", "query", "`rerank=False`", "default", "added"
    )
    _print_latencies("one type, no times", stores[0], _list_untimed_queries(synthetic), None)
    _print_latencies("users and items, timed", stores[1], _list_timed_queries(), "item")


def _time_training(tables, output_directory, **options):
    start_seconds = time.process_time()
    nodekin_api.train(**tables, **options, device="cpu", output_directory=output_directory)
    return time.process_time() - start_seconds


def measure_training_time(options):
    """Prints the CPU time of `train` with default settings, and with `ranker=False`."""
    datasets = {f"{name}, timed": prepare for name, prepare in TIMED_DATASETS.items()} | UNTIMED_DATASETS
    print_header("CPU time of `train`", "data set", "`ranker=False`", "default", "added")
    for name, prepare in datasets.items():
        if not options.datasets or name.partition(",")[0] in options.datasets:
            train = partial(
                call_in_subprocess,
                _time_training,
                prepare(options.data, options.work),
                options.work / "timed-model",
            )
            plain, ranked = train(ranker=False), train()
            print_row(name, f"{plain:.0f} s", f"{ranked:.0f} s", f"{ranked / plain - 1:.0%}")


def _measure_resident_bytes(store_directory):
    """Returns the resident bytes of a loaded store without its ranker, and those of a second ranker."""
    state, _ = load_state(Generation.read_current(store_directory), CPU)
    total_bytes = psutil.Process().memory_info().rss
    copy = StoreRanking(state.model, state.ranking.config, state.graph)
    added_bytes = psutil.Process().memory_info().rss - total_bytes
    del copy
    return total_bytes - added_bytes, added_bytes


def measure_memory(options):
    """Prints the resident memory that the ranker adds to a timed store of 1 million nodes."""
    store_directory = build_event_store(options.work, 1_000_000)
    plain_bytes, added_bytes = call_in_subprocess(_measure_resident_bytes, store_directory)
    print_header(
        "Resident memory, 1 million nodes and 5 million events", "without a ranker", "the ranker", "added"
    )
    print_row(*map(format_megabytes, (plain_bytes, added_bytes)), f"{added_bytes / plain_bytes:.0%}")
