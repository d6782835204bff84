"""Measures the rate of durable timed events over gRPC, in batches, with the default model."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa

import nodekin_api
from benchmarks.measurement import print_header, print_row
from nodekin import Client, Ref

BATCH_EVENTS = 2000
FIXED_RATE = 20_000
EVENTS_PER_NODE = 5  # in the store before the stream starts
ITEM_FRACTION = 0.2
MAX_TRAINING_EVENTS = 50_000  # the weights do not affect the rate, so a sample is enough
START_TIME = 1_700_000_000
LAG_INTERVAL_COUNT = 4  # the maximum lag is reported for each of these parts of the stream
TYPES = ("user", "item")


class StreamResult(NamedTuple):
    """The measurements of one stream."""

    events_per_second: float  # acknowledged, while the refresh runs
    max_lags: list[float]  # for each interval, the largest age of a write that was not yet refreshed
    query_seconds: float  # the median latency of a recommendation during the stream
    flush_seconds: float  # from the last write until every embedding is exact
    server_cpu_seconds_per_event: float  # with the flush, and without any checkpoint process


def generate_events(node_count: int, first_index: int, event_count: int) -> pa.Table:
    """Returns 100 events for each second. Users are uniform, and item popularity follows a power law."""
    rng = np.random.default_rng(first_index)
    item_count = int(node_count * ITEM_FRACTION)
    return pa.table(
        {
            "user": rng.integers(node_count - item_count, size=event_count).astype(str),
            "item": (item_count * rng.random(event_count) ** 3).astype(np.int64).astype(str),
            "time": START_TIME + (first_index + np.arange(event_count)) / 100,
        }
    )


def build_event_store(work_directory: Path, node_count: int) -> Path:
    """Returns a store of about `node_count` nodes, which is built unless an earlier run has built it."""
    model_directory = work_directory / f"event-model-{node_count}"
    store_directory = work_directory / f"event-store-{node_count}"
    if not store_directory.exists():
        events = generate_events(node_count, 0, EVENTS_PER_NODE * node_count)
        sample = {TYPES: events.slice(0, MAX_TRAINING_EVENTS)}
        nodekin_api.train(
            edges=sample, time="time", epochs=1, compare=False, output_directory=model_directory
        )
        nodekin_api.build_store(model_directory, edges={TYPES: events}, output_directory=store_directory)
    return store_directory


@contextmanager
def serve_copy(store_directory: Path) -> Iterator[tuple[Client, psutil.Process]]:
    """Serves a temporary copy of a store from another process, and yields a client and that process."""
    copy_directory = store_directory.with_name(f"{store_directory.name}-copy")
    shutil.rmtree(copy_directory, ignore_errors=True)
    shutil.copytree(store_directory, copy_directory)
    command = [sys.executable, "-m", "nodekin_cli", "serve", str(copy_directory), "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with Client(process.stdout.readline().split()[-1]) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()
    shutil.rmtree(copy_directory)


def measure_event_stream(
    work_directory: Path, node_count: int = 1_000_000, seconds: float = 120, max_rate: float = np.inf
) -> StreamResult:
    """Sends batches from one client for `seconds`, at `max_rate` events per second or as fast as possible.

    A recommendation follows each batch, so the server must also keep the items' index current.
    """
    with serve_copy(build_event_store(work_directory, node_count)) as (client, server):
        event_count, max_lags, query_latencies = 0, [0.0] * LAG_INTERVAL_COUNT, []
        start_time, start_cpu_seconds = time.perf_counter(), sum(server.cpu_times()[:2])
        while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
            time.sleep(max(0, event_count / max_rate - elapsed_seconds))
            batch = generate_events(node_count, EVENTS_PER_NODE * node_count + event_count, BATCH_EVENTS)
            pairs = list(zip(batch["user"].to_pylist(), batch["item"].to_pylist()))
            client.add_edges(pairs, TYPES, times=batch["time"].to_numpy())
            event_count += BATCH_EVENTS
            query_start_time = time.perf_counter()
            client.recommend([Ref(pairs[0][0], "user")], "item")
            query_latencies.append(time.perf_counter() - query_start_time)
            interval = int(LAG_INTERVAL_COUNT * elapsed_seconds / seconds)
            max_lags[interval] = max(max_lags[interval], client.info().backlog_seconds)
        flush_start_time = time.perf_counter()
        client.flush()
        stop_time, cpu_seconds = time.perf_counter(), sum(server.cpu_times()[:2]) - start_cpu_seconds
    return StreamResult(
        event_count / (flush_start_time - start_time),
        max_lags,
        float(np.median(query_latencies)),
        stop_time - flush_start_time,
        cpu_seconds / event_count,
    )


def report_event_stream(options) -> None:
    """Prints the results of a stream at a fixed rate, and of one without a limit, for each store size."""
    print_header(
        f"Durable timed events in batches of {BATCH_EVENTS:,}",
        *("nodes", "offered rate", "events/s", "maximum refresh lag by quarter", "query p50"),
        *("final flush", "server CPU per event"),
    )
    for node_count in options.nodes or [1_000_000]:
        for label, max_rate in ((f"{FIXED_RATE:,}/s", FIXED_RATE), ("unlimited", np.inf)):
            result = measure_event_stream(options.work, node_count, options.seconds or 120, max_rate)
            print_row(
                f"{node_count:,}",
                label,
                f"{result.events_per_second:,.0f}",
                ", ".join(f"{lag:.1f} s" for lag in result.max_lags),
                f"{result.query_seconds * 1e3:.1f} ms",
                f"{result.flush_seconds:.1f} s",
                f"{result.server_cpu_seconds_per_event * 1e6:.0f} us",
            )
