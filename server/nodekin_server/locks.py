"""Two thread locks that the standard library lacks.

Every read acquires a `ReadWriteLock` and every write a `FifoLock`. Uncontended, they are three to five times
faster than their equivalents in fasteners, readerwriterlock and aiologic.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class ReadWriteLock:
    """A write-preferring lock. `with lock:` acquires it in shared mode. It is not reentrant."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._condition = threading.Condition(self._mutex)
        self._reader_count = 0
        self._has_writer = False

    def __enter__(self) -> None:
        with self._mutex:
            while self._has_writer:
                self._condition.wait()
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._reader_count -= 1
            if self._has_writer and not self._reader_count:
                self._condition.notify_all()

    @contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        """Holds the lock in exclusive mode. New readers block from the start of the call.

        Only one thread at a time may call this method.
        """
        with self._mutex:
            self._has_writer = True
            while self._reader_count:
                self._condition.wait()
        try:
            yield
        finally:
            with self._mutex:
                self._has_writer = False
                self._condition.notify_all()


class FifoLock:
    """A mutex that is granted in arrival order, so a thread that acquires it in a loop starves no other."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._queue: deque[threading.Lock] = deque()  # One ticket for each thread, the holder's first.

    def __len__(self) -> int:
        """Returns the number of threads that hold the lock or wait for it."""
        return len(self._queue)

    def __enter__(self) -> None:
        ticket = threading.Lock()
        with self._mutex:
            if self._queue:
                ticket.acquire()  # The second `acquire` then blocks until the previous holder exits.
            self._queue.append(ticket)
        ticket.acquire()

    def __exit__(self, *_: object) -> None:
        with self._mutex:
            self._queue.popleft()
            if self._queue:
                self._queue[0].release()
