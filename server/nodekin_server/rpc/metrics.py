"""A server's Prometheus metrics."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.rpc.scheduler import AdmissionController
from nodekin_server.store.shared_status import allocate_file

if TYPE_CHECKING:
    from nodekin_server.rpc.servicer import Service

BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
METRICS_FILE_BYTES = 256 << 10  # holds a series for every method, status and stage, so a file never grows


class Metrics(grpc.ServerInterceptor, Collector):
    """Records call counters and latency histograms, and collects gauges when it is scraped.

    As an interceptor, it also counts the calls that gRPC rejects before any handler runs.
    """

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        if directory := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            # Each worker counts in memory-mapped files there. The library would create them sparse.
            for kind in ("counter", "histogram"):
                allocate_file(Path(directory, f"{kind}_{os.getpid()}.db"), METRICS_FILE_BYTES)
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
            registry = CollectorRegistry()  # not exposed, because the collector above reports the sums
        self._gauge_sources: tuple[Service, AdmissionController] | None = None
        self._received_calls = Counter(
            "nodekin_calls_received", "Received calls, including rejected ones.", registry=registry
        )
        call_counter = Counter("nodekin_calls", "Completed calls.", ["method", "code"], registry=registry)
        call_histogram, stage_histogram = (
            Histogram(f"nodekin_{name}_seconds", description, [label], buckets=BUCKETS, registry=registry)
            for name, description, label in (
                ("call", "Duration of successful calls.", "method"),
                ("stage", "Duration of each stage of successful calls.", "stage"),
            )
        )
        # These are cached because looking up a series by its labels is slower than updating it.
        self._get_call_counter = cache(call_counter.labels)
        self._get_call_histogram = cache(call_histogram.labels)
        self._get_stage_histogram = cache(stage_histogram.labels)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def set_gauge_sources(self, servicer: Service, admission: AdmissionController) -> None:
        """Enables the gauges, which are absent while the server is starting."""
        self._gauge_sources = servicer, admission

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        """Counts a received call, unless it is for gRPC's health or reflection service."""
        if not details.method.startswith("/grpc."):
            self.count_received_call()
        return continuation(details)

    def count_received_call(self) -> None:
        """Counts a call of any transport, before it is accepted or rejected."""
        self._received_calls.inc()

    def record_call(
        self, method: str, code: str, start_time: float, seconds: float, stage_ends: list[tuple[str, float]]
    ) -> None:
        """Records a completed call. `start_time` and the times in `stage_ends` are `perf_counter` values."""
        self._get_call_counter(method, code).inc()
        if code == "OK":
            self._get_call_histogram(method).observe(seconds)
            for stage, end_time in stage_ends:
                self._get_stage_histogram(stage).observe(end_time - start_time)
                start_time = end_time

    def collect(self) -> Iterator[Metric]:
        """Yields the current value of each gauge."""
        if not self._gauge_sources:
            return
        servicer, admission = self._gauge_sources
        info = servicer.Info(pb.InfoRequest())
        is_log_failing = bool(servicer.store and servicer.store.is_log_failing)
        is_checkpoint_failing = bool(info.warning) and not is_log_failing
        for name, description, value in (
            ("calls_waiting", "Reads in the admission queue.", admission.queue_length),
            ("refresh_lag_seconds", "Age of the oldest write that is not refreshed.", info.backlog_seconds),
            ("refresh_backlog_rows", "Rows that are marked for a refresh.", info.backlog),
            ("log_writes", "Writes since the checkpoint.", info.position - info.checkpoint_position),
            ("checkpoint_failing", "1 if the last background checkpoint failed.", is_checkpoint_failing),
            ("log_failing", "1 while a replica cannot write to or follow its log.", is_log_failing),
            ("position", "Log position of the last applied write.", info.position),
        ):
            yield GaugeMetricFamily(f"nodekin_{name}", description, value)
        for name, description, field in (
            ("nodes", "Stored nodes.", "count"),
            ("index_recall", "Recall@10 of the index at its last measurement.", "recall"),
        ):
            family = GaugeMetricFamily(f"nodekin_{name}", description, labels=["type"])
            for type_info in info.types if info.has_store else ():
                family.add_metric([type_info.name], getattr(type_info, field))
            yield family
