"""The self-test's crossover sizes, measured on a simulated clock, and the routing of blocks by them."""

import numpy as np
import pytest

from nodekin_graph.backends import self_test
from nodekin_graph.blocks import Block
from nodekin_graph.device import Device
from tests.devices.conftest import OnnxOnCpu


class SimulatedRuntime(OnnxOnCpu):
    """Records where each stage runs, and advances `clock` by its simulated duration.

    The CPU takes 1 second for each block entry, and the device takes a constant time for any block.
    """

    def __init__(self, batched_seconds, direct_seconds):
        self.batched_seconds = batched_seconds
        self.direct_seconds = direct_seconds
        self.clock = 0
        self.routes = []

    def open_cpu_backend(self, model):
        backend = super().open_cpu_backend(model)
        for name in ("embed_unseen", "compute_next_rows"):
            self._record_calls(backend, name, "cpu", lambda *arguments: arguments[-1].neighbors.size)
        return backend

    def open_accelerator(self, model, half):
        accelerator = super().open_accelerator(model, half)
        for name in ("embed_unseen", "compute_next_rows"):
            self._record_calls(accelerator, name, "direct", lambda *_: self.direct_seconds)
        create_buffers = accelerator.create_staging_buffers

        def create_recorded_buffers(*arguments):
            buffers = create_buffers(*arguments)
            self._record_calls(buffers, "run_inference", "batched", lambda: self.batched_seconds)
            return buffers

        accelerator.create_staging_buffers = create_recorded_buffers
        return accelerator

    def _record_calls(self, instance, method_name, route, get_seconds):
        method = getattr(instance, method_name)

        def call_method(*arguments):
            self.routes.append(route)
            self.clock += get_seconds(*arguments)
            return method(*arguments)

        setattr(instance, method_name, call_method)


def load_simulated_model(model, monkeypatch, batched_seconds, direct_seconds):
    runtime = SimulatedRuntime(batched_seconds, direct_seconds)
    monkeypatch.setattr(self_test, "perf_counter", lambda: runtime.clock)
    return Device("cuda", runtime).load_model(model)


def create_block(node_count, width):
    return Block(
        np.zeros((node_count, width), np.int64),
        np.ones((node_count, 1, width), np.float32),
        np.full((node_count, 1), width, np.float32),
    )


# The self-test times blocks of 24, 96, 384, 1,536 and 6,144 entries.
@pytest.mark.parametrize(
    ("batched_seconds", "direct_seconds", "min_batched_entries", "min_direct_entries"),
    [
        pytest.param(10, 10, 0, 0, id="device always faster"),
        pytest.param(24, 96, 48, 192, id="ties go to the CPU"),
        pytest.param(200, 1000, 192, 768, id="device faster for large blocks"),
        pytest.param(6000, 7000, 3072, 12288, id="direct call never faster"),
    ],
)
def test_the_crossover_sizes_follow_the_timings(
    get_fixture, monkeypatch, batched_seconds, direct_seconds, min_batched_entries, min_direct_entries
):
    loaded_model = load_simulated_model(
        get_fixture("plain").model, monkeypatch, batched_seconds, direct_seconds
    )
    backend = loaded_model.embedder.backend
    assert backend.min_batched_entries == min_batched_entries
    assert backend.min_direct_entries == min_direct_entries
    if min_batched_entries:
        assert f"fewer than {min_batched_entries} edges run on the CPU" in loaded_model.reason
    else:
        assert "run on the CPU" not in loaded_model.reason


@pytest.mark.parametrize(
    ("is_mirrored", "node_count", "width", "expected_route"),
    [
        (True, 1, 1, "cpu"),
        (True, 191, 1, "cpu"),
        (True, 192, 1, "batched"),
        (True, 2, 96, "batched"),
        (True, 1000, 24, "batched"),
        (True, 1, 767, "cpu"),  # wider than every batch shape
        (True, 1, 768, "direct"),
        (False, 767, 1, "cpu"),
        (False, 768, 1, "direct"),
    ],
)
def test_requests_below_the_crossover_run_on_the_cpu_and_others_on_the_device(
    get_fixture, monkeypatch, is_mirrored, node_count, width, expected_route
):
    embedder, device, _ = load_simulated_model(get_fixture("plain").model, monkeypatch, 200, 1000)
    tables = [np.ones((1, row_width), np.float32) for row_width in embedder.manifest.row_widths]
    if is_mirrored:
        embedder.backend.mirror_tables(tables, for_unseen_nodes=True)
    device.runtime.routes.clear()
    x = np.zeros((node_count, embedder.input_width), np.float32)
    embedder.backend.embed_unseen(x, tables, create_block(node_count, width))
    assert device.runtime.routes == [expected_route]


@pytest.mark.parametrize(("entry_count", "expected_route"), [(767, "cpu"), (768, "direct")])
def test_stored_nodes_use_the_crossover_of_direct_calls(
    get_fixture, monkeypatch, entry_count, expected_route
):
    embedder, device, _ = load_simulated_model(get_fixture("plain").model, monkeypatch, 200, 1000)
    table = np.ones((1, embedder.manifest.row_widths[0]), np.float32)
    device.runtime.routes.clear()
    embedder.backend.compute_next_rows(0, table, np.zeros(1, np.int64), create_block(1, entry_count))
    assert device.runtime.routes == [expected_route]
