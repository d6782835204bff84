"""Combines the unseen nodes of concurrent requests into one fixed-shape run on the device."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nodekin_graph.arrays import FloatArray
from nodekin_graph.backends.accelerator import Accelerator, DeviceTable, StagingBuffers
from nodekin_graph.blocks import Block
from nodekin_graph.call_context import CallContext, current_call, is_call_active
from nodekin_graph.errors import StateError

BATCH_NODE_COUNTS = (1, 16, 128, 1024, 4096)
BATCH_WIDTHS = (32, 128)
MAX_BATCH_ENTRIES = 1 << 17  # padded neighbor entries in one run
MAX_BATCH_INPUT_VALUES = 1 << 22  # elements of `x` in one run

Shape = tuple[int, int]  # (node count, block width)


@dataclass(eq=False)
class _Request:
    x: FloatArray
    block: Block
    context: CallContext | None
    # Released when `result` is set, or when the request's thread must become the leader.
    wakeup: threading.Lock = field(default_factory=threading.Lock)
    result: FloatArray | Exception | None = None


class GpuBatcher:
    """Batches requests without a background thread or a timer.

    The thread of the first queued request is the leader. It dequeues a batch, fills staging buffers, and
    promotes the next leader when its run starts. The next batch is therefore prepared while one runs.
    """

    def __init__(
        self, accelerator: Accelerator, tables: Sequence[DeviceTable], input_width: int, channel_count: int
    ) -> None:
        self._buffers: dict[Shape, deque[StagingBuffers]] = {}  # two for each shape
        for shape in _list_shapes(input_width):
            node_count, width = shape
            block = Block(
                np.zeros((node_count, width), np.int64),
                np.zeros((node_count, channel_count, width), np.float32),
                np.zeros((node_count, 1), np.float32),
            )
            x = np.zeros((node_count, input_width), np.float32)
            self._buffers[shape] = deque(
                accelerator.create_staging_buffers(tables, x, block) for _ in range(2)
            )
            self._buffers[shape][0].run_inference()  # warm-up
        self._queue: deque[_Request] = deque()
        self._queue_lock = threading.Lock()
        self._run_lock = threading.Lock()
        self._has_leader = False

    def find_shape(self, node_count: int, width: int) -> Shape | None:
        """Returns the smallest batch shape that fits a block of this size, or None."""
        return next((shape for shape in self._buffers if shape[0] >= node_count and shape[1] >= width), None)

    def embed_unseen(self, x: FloatArray, block: Block) -> FloatArray:
        """Queues a request, and returns its embeddings. `find_shape` must have a shape for `block`."""
        request = _Request(x, block, current_call.get())
        with self._queue_lock:
            if self._has_leader:
                request.wakeup.acquire()  # so that the second acquire blocks
            self._queue.append(request)
            self._has_leader = True
        request.wakeup.acquire()
        if request.result is None:
            self._run_batch()
        if isinstance(request.result, Exception):
            raise request.result
        assert request.result is not None
        return request.result

    def _run_batch(self) -> None:
        """Runs one batch as the leader, sets the result of each of its requests, and wakes their threads."""
        batch: list[_Request] = []
        buffers = None
        try:
            try:
                batch, shape = self._dequeue_batch()
                active_requests = [request for request in batch if request.result is None]
                if active_requests:
                    self._buffers[shape].rotate()  # the previous batch may still be using the other buffers
                    buffers = self._buffers[shape][0]
                    _fill_buffers(buffers, active_requests)
                self._run_lock.acquire()
            finally:
                self._promote_next_leader()
            try:
                embeddings = buffers.run_inference() if buffers else np.empty(0, np.float32)
                offset = 0
                for request in active_requests:
                    request.result = embeddings[offset : offset + len(request.x)].copy()
                    offset += len(request.x)
            finally:
                self._run_lock.release()
        except Exception as error:
            for request in batch:
                if request.result is None:
                    request.result = error
        for request in batch[1:]:
            request.wakeup.release()

    def _dequeue_batch(self) -> tuple[list[_Request], Shape]:
        """Dequeues the leading requests that fit in one shape. An inactive call fails, and takes no rows."""
        batch = []
        node_count = width = 0
        shape = (0, 0)
        while self._queue:  # needs no lock, because only the leader removes requests
            request = self._queue[0]
            new_node_count = node_count + len(request.x)
            new_width = max(width, request.block.neighbors.shape[1])
            if not is_call_active(request.context):
                request.result = StateError(
                    "the call was cancelled or exceeded its deadline while it was queued for the GPU"
                )
            elif new_shape := self.find_shape(new_node_count, new_width):
                node_count, width, shape = new_node_count, new_width, new_shape
            else:
                break
            batch.append(self._queue.popleft())
        return batch, shape

    def _promote_next_leader(self) -> None:
        with self._queue_lock:
            self._has_leader = bool(self._queue)
            if self._has_leader:
                self._queue[0].wakeup.release()


def _list_shapes(input_width: int) -> Iterator[Shape]:
    """Yields the batch shapes that are within the size limits, in ascending order."""
    for node_count in BATCH_NODE_COUNTS:
        for width in BATCH_WIDTHS:
            fits_inputs = node_count == 1 or node_count * input_width <= MAX_BATCH_INPUT_VALUES
            if fits_inputs and node_count * width <= MAX_BATCH_ENTRIES:
                yield node_count, width


def _fill_buffers(buffers: StagingBuffers, requests: list[_Request]) -> None:
    """Copies `requests` to the leading rows. Later rows keep stale values, which affect no other row."""
    neighbors, weights, degrees = buffers.block
    offset = 0
    for request in requests:
        rows = slice(offset, offset + len(request.x))
        width = request.block.neighbors.shape[1]
        buffers.x[rows] = request.x
        degrees[rows] = request.block.degrees
        neighbors[rows, :width], neighbors[rows, width:] = request.block.neighbors, 0
        weights[rows, :, :width], weights[rows, :, width:] = request.block.weights, 0
        offset = rows.stop
