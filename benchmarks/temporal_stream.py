"""Measures a TGN store under a stream: the cost of late events, and the background CPU by store size."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import nodekin_api
from benchmarks.event_stream import TYPES, generate_events, serve_copy
from benchmarks.measurement import print_header, print_row
from nodekin import Client

NODE_COUNTS = (50_000, 500_000)
EVENTS_PER_NODE = 3  # in the store before the stream starts
TRAINING_EVENTS = 10_000  # the weights do not affect the costs, so a sample is enough
BATCH_EVENTS = 1000
LATE_FRACTION = 0.05
MAX_LATENESS_SECONDS = 60


class RateResult(NamedTuple):
    """The measurements of one stream at the highest possible rate."""

    acknowledged_rate: float  # in events per second
    flushed_rate: float  # until a final `flush` has returned
    server_cpu_seconds_per_event: float  # including that flush


def build_tgn_store(work_directory: Path, node_count: int) -> Path:
    """Returns a store of about `node_count` nodes, which is built unless an earlier run has built it."""
    model_directory = work_directory / "stream-tgn-model"
    store_directory = work_directory / f"stream-tgn-store-{node_count}"
    if not model_directory.exists():
        sample = {TYPES: generate_events(TRAINING_EVENTS // EVENTS_PER_NODE, 0, TRAINING_EVENTS)}
        nodekin_api.train(
            edges=sample, time="time", model="tgn", epochs=1, compare=False, output_directory=model_directory
        )
    if not store_directory.exists():
        events = generate_events(node_count, 0, EVENTS_PER_NODE * node_count)
        nodekin_api.build_store(model_directory, edges={TYPES: events}, output_directory=store_directory)
    return store_directory


def _generate_pairs(node_count: int, event_count: int) -> list[tuple[str, str]]:
    events = generate_events(node_count, EVENTS_PER_NODE * node_count, event_count)
    return list(zip(events["user"].to_pylist(), events["item"].to_pylist()))


def _get_cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure_event_rate(
    work_directory: Path, late_fraction: float, events_per_timestamp_second: float, event_count: int = 100_000
) -> RateResult:
    """Sends batches from one client. `events_per_timestamp_second` sets how many events follow a late one."""
    node_count, rng = NODE_COUNTS[0], np.random.default_rng(0)
    pairs = _generate_pairs(node_count, event_count)
    delays = (rng.random(event_count) < late_fraction) * rng.uniform(0, MAX_LATENESS_SECONDS, event_count)
    with serve_copy(build_tgn_store(work_directory, node_count)) as (client, server):
        times = client.info().time + np.arange(1, event_count + 1) / events_per_timestamp_second - delays
        start_time, start_cpu_seconds = time.perf_counter(), _get_cpu_seconds(server)
        for start in range(0, event_count, BATCH_EVENTS):
            batch = slice(start, start + BATCH_EVENTS)
            client.add_edges(pairs[batch], TYPES, times=times[batch])
        acknowledged_seconds = time.perf_counter() - start_time
        client.flush()
        return RateResult(
            event_count / acknowledged_seconds,
            event_count / (time.perf_counter() - start_time),
            (_get_cpu_seconds(server) - start_cpu_seconds) / event_count,
        )


def _send_paced_events(client: Client, pairs: list[tuple[str, str]]) -> None:
    """Sends 10 events every 0.1 seconds, and waits for their background refresh."""
    clock, start_time = client.info().time, time.perf_counter()
    for start in range(0, len(pairs), 10):
        time.sleep(max(0, start_time + start / 100 - time.perf_counter()))
        client.add_edges(pairs[start : start + 10], TYPES, times=clock + (start + np.arange(1, 11)) / 100)
    while client.info().backlog_seconds:
        time.sleep(0.1)


def measure_stream_cpu(
    work_directory: Path, node_count: int, seconds: int = 30, warm_up_seconds: int = 5
) -> float:
    """Returns the server's CPU seconds for each second of 100 events, including the writes themselves.

    After a start, every embedding is exact, and a node is first due once its age has grown by 28%. A short
    run therefore omits the longest idle nodes, and understates the steady cost of a large store.
    """
    pairs = _generate_pairs(node_count, 100 * (warm_up_seconds + seconds))
    with serve_copy(build_tgn_store(work_directory, node_count)) as (client, server):
        _send_paced_events(client, pairs[: 100 * warm_up_seconds])
        start_cpu_seconds = _get_cpu_seconds(server)
        _send_paced_events(client, pairs[100 * warm_up_seconds :])
        return (_get_cpu_seconds(server) - start_cpu_seconds) / seconds


def report_late_events(options) -> None:
    """Prints the rates with and without late events."""
    print_header(
        f"TGN at {NODE_COUNTS[0]:,} nodes, in batches of {BATCH_EVENTS:,}",
        *("events in a minute of timestamps", "late", "events/s", "with a flush", "server CPU per event"),
    )
    for events_per_timestamp_second in (100, 5000):
        for late_fraction in (0, LATE_FRACTION):
            result = measure_event_rate(options.work, late_fraction, events_per_timestamp_second)
            print_row(
                f"{60 * events_per_timestamp_second:,}",
                f"{late_fraction:.0%}",
                f"{result.acknowledged_rate:,.0f}",
                f"{result.flushed_rate:,.0f}",
                f"{result.server_cpu_seconds_per_event * 1e6:.0f} us",
            )


def report_stream_cpu(options) -> None:
    """Prints the server's CPU use at each store size."""
    print_header("TGN under 100 events a second", "nodes", "server CPU, in cores")
    for node_count in NODE_COUNTS:
        print_row(f"{node_count:,}", f"{measure_stream_cpu(options.work, node_count):.2f}")
