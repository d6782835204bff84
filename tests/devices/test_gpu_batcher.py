"""The queue and the batches of `GpuBatcher`, on a fake accelerator."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from nodekin_graph.backends import gpu_batcher
from nodekin_graph.backends.gpu_batcher import GpuBatcher
from nodekin_graph.blocks import Block
from nodekin_graph.call_context import current_call
from nodekin_graph.errors import StateError
from tests.support.polling import wait_until


class BlockingAccelerator:
    """Adds each node's input to the sum of its weights. A run blocks until `unblocked` is set."""

    def __init__(self):
        self.run_inputs = []
        self.error = None
        self.unblocked = threading.Event()
        self.unblocked.set()

    def create_staging_buffers(self, tables, x, block):
        buffers = SimpleNamespace(x=x.copy(), block=block.copy_rows())

        def run_batch():
            self.run_inputs.append(buffers.x[:, 0].copy())
            self.unblocked.wait()
            if self.error:
                raise self.error
            return buffers.x + buffers.block.weights.sum(axis=2)

        buffers.run_inference = run_batch
        return buffers


def send_request(batcher, value, node_count=1, width=1, is_active=True):
    current_call.set(SimpleNamespace(is_active=lambda: is_active, time_remaining=lambda: 1))
    neighbors = np.zeros((node_count, width), int)
    block = Block(neighbors, np.ones((node_count, 1, width)), np.zeros((node_count, 1)))
    return batcher.embed_unseen(np.full((node_count, 1), value, np.float32), block)


@pytest.fixture
def blocked_batcher(monkeypatch):
    """Yields an accelerator with one batch running and one prepared, and a function that queues a request."""
    filled_buffers = []
    fill_buffers = gpu_batcher._fill_buffers

    def record_fill(buffers, requests):
        fill_buffers(buffers, requests)
        filled_buffers.append(buffers)

    monkeypatch.setattr(gpu_batcher, "_fill_buffers", record_fill)
    accelerator = BlockingAccelerator()
    batcher = GpuBatcher(accelerator, [], 1, 1)
    accelerator.run_inputs.clear()
    accelerator.unblocked.clear()

    with ThreadPoolExecutor(32) as pool:

        def enqueue_request(*arguments, **options):
            queue_length = len(batcher._queue)
            future = pool.submit(send_request, batcher, *arguments, **options)
            wait_until(lambda: len(batcher._queue) > queue_length)
            return future

        for batch_count in (1, 2):
            pool.submit(send_request, batcher, -batch_count)
            wait_until(
                lambda batch_count=batch_count: len(filled_buffers) == batch_count and accelerator.run_inputs
            )
        assert len(accelerator.run_inputs) == 1
        yield accelerator, enqueue_request
        accelerator.unblocked.set()


def test_queued_requests_are_batched_up_to_the_entry_limit(blocked_batcher):
    accelerator, enqueue_request = blocked_batcher
    shape_by_value = {1000: (3, 5), 2000: (1, 30), 3000: (900, 100), 4000: (600, 2), 5000: (2, 2)}
    futures = {value: enqueue_request(value, *shape) for value, shape in shape_by_value.items()}
    accelerator.unblocked.set()
    for value, (node_count, width) in shape_by_value.items():
        assert futures[value].result().tolist() == [[value + width]] * node_count
    batches = [set(inputs[inputs > 0]) for inputs in accelerator.run_inputs[2:]]
    assert batches == [{1000, 2000, 3000}, {4000, 5000}]


def test_a_cancelled_request_is_not_run(blocked_batcher):
    accelerator, enqueue_request = blocked_batcher
    cancelled_future, active_future = enqueue_request(7, is_active=False), enqueue_request(8)
    accelerator.unblocked.set()
    assert active_future.result().tolist() == [[9]]
    with pytest.raises(StateError, match="cancelled or exceeded its deadline"):
        cancelled_future.result()
    assert not any(7 in inputs for inputs in accelerator.run_inputs)


def test_a_failed_run_raises_its_error_in_every_request(blocked_batcher):
    accelerator, enqueue_request = blocked_batcher
    futures = [enqueue_request(value) for value in range(3)]
    accelerator.error = RuntimeError("injected failure")
    accelerator.unblocked.set()
    assert [future.exception(30) for future in futures] == [accelerator.error] * 3
