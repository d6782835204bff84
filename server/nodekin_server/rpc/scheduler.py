"""Admission control for reads: a fixed number of permits, and a FIFO queue that sheds load."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from nodekin_graph.errors import ExhaustedError

# A request is rejected if the queue has this length and its oldest entry has waited this long.
# A shorter queue means a burst or a few slow calls, and is served however long that takes.
OVERLOAD_QUEUE_LENGTH = 64
OVERLOAD_WAIT_SECONDS = 0.4
STALL_SECONDS = 0.02  # while long reads hold every permit, an extra permit is issued at this interval
MAX_EXTRA_PERMITS = 6
MAX_BATCH_SIZE = 64  # queue entries that are considered for one batch


@dataclass(eq=False)
class QueueEntry:
    """A queued request.

    If `batchable_request` is set, a thread that holds a permit may run it in its batch and set `response`.
    """

    enqueue_time: float
    is_small: bool
    batchable_request: Any
    response: Any = None  # a reply message or an exception
    # Locked while the entry waits, and released once it has a permit or a response.
    wakeup: threading.Lock = field(default_factory=threading.Lock)


class AdmissionController:
    """Limits the number of concurrent reads.

    With more reads than cores, each would hold its memory for longer, and they would starve the gRPC
    thread that accepts and rejects calls.
    """

    def __init__(self, permit_count: int) -> None:
        self._free_permit_count = permit_count  # negative while extra permits are in use
        self._mutex = threading.Lock()
        self._queue: deque[QueueEntry] = deque()
        self._last_grant_time = 0.0  # when a queued request last received a permit
        self.small_read_count = 0  # among the reads that hold a permit

    @property
    def queue_length(self) -> int:
        """The number of requests that are waiting for a permit."""
        return len(self._queue)

    def acquire_permit(
        self, remaining_seconds: float, is_small: bool = False, batchable_request: Any = None
    ) -> Any:
        """Waits for a permit and returns None, or returns the response that another thread's batch computed.

        Only a caller that receives None holds a permit, and it must call `release`. ExhaustedError is
        raised rather than waiting for more than half of `remaining_seconds`: otherwise, under overload,
        every reply would arrive just after its deadline.
        """
        with self._mutex:
            # Small reads run mostly in Python, so two of them would only contend for the GIL.
            if self._free_permit_count > 0 and not (self.small_read_count and batchable_request is not None):
                self._free_permit_count -= 1
                self.small_read_count += is_small
                return None
            now = time.monotonic()
            oldest_wait_seconds = now - self._queue[0].enqueue_time if self._queue else 0
            if oldest_wait_seconds > remaining_seconds / 2 or (
                oldest_wait_seconds > OVERLOAD_WAIT_SECONDS and len(self._queue) >= OVERLOAD_QUEUE_LENGTH
            ):
                raise self._create_overload_error(oldest_wait_seconds)
            self._queue.append(entry := QueueEntry(now, is_small, batchable_request))
            entry.wakeup.acquire()
        while not entry.wakeup.acquire(timeout=STALL_SECONDS * (1 + self.queue_length // 4)):
            with self._mutex:
                if entry not in self._queue:
                    continue
                if (wait_seconds := time.monotonic() - now) > remaining_seconds / 2:
                    self._queue.remove(entry)
                    raise self._create_overload_error(wait_seconds)
                is_stalled = time.monotonic() - self._last_grant_time > STALL_SECONDS
                if is_stalled and self._free_permit_count > -MAX_EXTRA_PERMITS:
                    self._free_permit_count -= 1
                    self._grant_next_permit()
        return entry.response

    def dequeue_batch(self) -> list[QueueEntry]:
        """Removes and returns the batchable entries among the first MAX_BATCH_SIZE.

        The caller must set the `response` of each, and then release its `wakeup`.
        """
        with self._mutex:
            batch = [
                entry for entry in islice(self._queue, MAX_BATCH_SIZE) if entry.batchable_request is not None
            ]
            for entry in batch:
                self._queue.remove(entry)
        return batch

    def release_permit(self, is_small: bool = False) -> None:
        """Releases a permit. `is_small` must have the value that was passed to `acquire`."""
        with self._mutex:
            self.small_read_count -= is_small
            if self._queue and self._free_permit_count >= 0:
                self._grant_next_permit()
            else:
                self._free_permit_count += 1

    def _grant_next_permit(self) -> None:
        self._last_grant_time = time.monotonic()
        entry = self._queue.popleft()
        self.small_read_count += entry.is_small
        entry.wakeup.release()

    def _create_overload_error(self, wait_seconds: float) -> ExhaustedError:
        return ExhaustedError(
            f"the server is overloaded: {len(self._queue)} other reads are queued, and the wait has reached "
            f"{wait_seconds:.2f} s; the call was not executed, retry with backoff"
        )
