"""A gRPC load generator. It sends serialized requests, so that it uses little CPU on a shared machine."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle
from queue import SimpleQueue
from typing import Any, NamedTuple

import grpc
import numpy as np

TIMEOUT_SECONDS = 10.0


class Outcome(NamedTuple):
    """One finished call."""

    send_time: float  # in seconds from the start of the load
    latency_seconds: float
    code: str


class LoadSummary(NamedTuple):
    """The rate and the latency of the successful calls, and the failure counts by cause."""

    calls_per_second: float
    p50_ms: float
    p99_ms: float
    failure_counts: dict[str, int]


class Outcomes(list[Outcome]):
    """The finished calls of one load. Times are in seconds since this object was created."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._pending_futures: set[Any] = set()

    def get_elapsed_time(self) -> float:
        """Returns the seconds since the start of the load."""
        return time.perf_counter() - self._start_time

    def record_call(self, send_time: float, code: grpc.StatusCode = grpc.StatusCode.OK) -> None:
        """Appends a call that has just finished."""
        self.append(Outcome(send_time, self.get_elapsed_time() - send_time, code.name))

    def send_request(
        self,
        call: Any,
        request: bytes,
        metadata: Any,
        send_time: float,
        permits: threading.Semaphore | None = None,
    ) -> None:
        """Starts a call. When it finishes, it is recorded, and one of `permits` is released."""

        def finish_call(future: Any) -> None:
            self.record_call(send_time, future.code())
            self._pending_futures.discard(future)
            if permits:
                permits.release()

        future = call.future(request, TIMEOUT_SECONDS, metadata)
        self._pending_futures.add(future)  # gRPC cancels a future that is garbage-collected
        future.add_done_callback(finish_call)

    def wait_for_pending_calls(self) -> None:
        """Blocks until every call that `send_request` started has been recorded."""
        while self._pending_futures:
            time.sleep(0.01)

    def count_codes(self) -> Counter[str]:
        """Returns the number of calls by status code."""
        return Counter(outcome.code for outcome in self)

    def get_rate(self, start: float, stop: float, code: str = "OK") -> float:
        """Returns the calls per second that finished with `code` between the times `start` and `stop`."""
        finish_times = (
            outcome.send_time + outcome.latency_seconds for outcome in self if outcome.code == code
        )
        return sum(start <= finish_time < stop for finish_time in finish_times) / (stop - start)

    def get_latency(
        self, percentile: float, start: float = 0, stop: float = np.inf, code: str = "OK"
    ) -> float:
        """Returns a latency percentile, in seconds, of the calls sent between `start` and `stop`; or NaN."""
        latencies = [
            outcome.latency_seconds
            for outcome in self
            if outcome.code == code and start <= outcome.send_time < stop
        ]
        return float(np.percentile(latencies, percentile)) if latencies else float("nan")

    def summarize(self, seconds: float, scheduled_count: int = 0) -> LoadSummary:
        """Returns the statistics of a load with `scheduled_count` calls scheduled over `seconds`."""
        failure_counts = dict(self.count_codes())
        success_count = failure_counts.pop("OK", 0)
        if scheduled_count > len(self):
            failure_counts["not sent in time"] = scheduled_count - len(self)
        duration = max([seconds, *(outcome.send_time + outcome.latency_seconds for outcome in self)])
        return LoadSummary(
            success_count / duration, 1e3 * self.get_latency(50), 1e3 * self.get_latency(99), failure_counts
        )


def send_from_callers(
    call: Any, requests: Sequence[bytes], caller_count: int, seconds: float, metadata: Any = None
) -> Outcomes:
    """Runs a closed loop, in which each caller sends its next request when it receives a reply."""
    outcomes = Outcomes()
    permits = threading.Semaphore(caller_count)
    request_cycle = cycle(requests)
    while (send_time := outcomes.get_elapsed_time()) < seconds:
        if caller_count > 1:
            permits.acquire()
            outcomes.send_request(call, next(request_cycle), metadata, outcomes.get_elapsed_time(), permits)
            continue
        try:  # a future would add a thread wake-up to every call
            call(next(request_cycle), TIMEOUT_SECONDS, metadata)
            outcomes.record_call(send_time)
        except grpc.RpcError as error:
            outcomes.record_call(send_time, error.code())
    outcomes.wait_for_pending_calls()
    return outcomes


def send_at_rates(
    call: Any,
    requests: Sequence[bytes],
    phases: Sequence[tuple[float, float]],
    metadata: Any = None,
    from_due: bool = True,
) -> Outcomes:
    """Runs an open loop, which sends on a schedule regardless of the replies.

    Each phase is (calls per second, seconds). Calls that cannot be sent within their phase are dropped.
    With `from_due`, latency is measured from a call's scheduled time, so it includes the sender's delay.
    """
    outcomes = Outcomes()
    request_cycle = cycle(requests)
    phase_start = 0.0
    for rate, seconds in phases:
        for call_index in range(math.ceil(rate * seconds)):
            if (now := outcomes.get_elapsed_time()) > phase_start + seconds:
                break
            due_time = phase_start + call_index / rate
            if due_time - now > 1e-4:
                time.sleep(due_time - now)
            now = outcomes.get_elapsed_time()
            outcomes.send_request(
                call, next(request_cycle), metadata, min(due_time, now) if from_due else now
            )
        phase_start += seconds
    outcomes.wait_for_pending_calls()
    return outcomes


def send_over_stream(
    stream: Any, requests: Sequence[bytes], caller_count: int, seconds: float, metadata: Any = None
) -> Outcomes:
    """Runs a closed loop over one stream, with `caller_count` requests in flight."""
    outcomes = Outcomes()
    permits = threading.Semaphore(caller_count)
    send_times = SimpleQueue[float]()

    def iterate_requests() -> Iterator[bytes]:
        for request in cycle(requests):
            if not permits.acquire(timeout=TIMEOUT_SECONDS) or outcomes.get_elapsed_time() > seconds:
                return
            send_times.put(outcomes.get_elapsed_time())
            yield request

    try:
        for _ in stream(iterate_requests(), seconds + TIMEOUT_SECONDS, metadata):
            outcomes.record_call(send_times.get())
            permits.release()
    except grpc.RpcError as error:
        outcomes.record_call(outcomes.get_elapsed_time(), error.code())
    return outcomes
