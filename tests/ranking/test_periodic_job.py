"""The schedule of the job that fits the item-item table."""

import itertools
from types import SimpleNamespace

import pytest

from nodekin_graph.errors import InputError
from nodekin_server.store import periodic_job


def test_a_failing_job_is_retried_within_its_share_of_a_core(monkeypatch):
    def run_job():
        raise InputError("the log rejects the table")

    def record_delay(seconds):
        delays.append(seconds)
        return len(delays) == 3

    delays, cpu_times = [], itertools.count(step=2)
    monkeypatch.setattr(periodic_job, "time", SimpleNamespace(thread_time=lambda: next(cpu_times)))
    reader = SimpleNamespace(refresher=SimpleNamespace(state=SimpleNamespace(position=1)))
    job = periodic_job.PeriodicJob("table update", reader, run_job, poll_seconds=10)
    job.stop_event = SimpleNamespace(wait=record_delay)
    job._run_schedule()
    assert delays == pytest.approx([10, 40, 40])
