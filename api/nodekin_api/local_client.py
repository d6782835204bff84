"""A client that opens a store or a model in this process, and calls its servicer with no socket."""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import Context
from pathlib import Path
from time import monotonic
from typing import Any

from nodekin import Client, DeadlineExceededError, FailedPreconditionError
from nodekin.calls import DEFAULT_TIMEOUT
from nodekin.errors import create_error
from nodekin.transport import Transport
from nodekin_api.arguments import AnyPath, to_path, validate_keywords
from nodekin_api.errors import add_keyword_notes
from nodekin_api.serving import ServerOptions
from nodekin_graph.call_context import current_call
from nodekin_graph.errors import UserError
from nodekin_server.rpc.settings import Settings
from nodekin_server.rpc.startup import open_servicer
from nodekin_server.rpc.status import get_error_status

_OPTION_NAMES = (
    "device",
    "backend",
    "half",
    "models",
    "checkpoint_every",
    "retention",
    "max_lateness",
    "read_only",
)


class LocalClient(Client):
    """Has every method of `Client`, with the same results and exceptions, and needs no server.

        with LocalClient("store") as client:
            client.recommend([nodekin.Node(type="user", neighbors=["1", "260"])], type="movie")

    It locks the store as a server does, until it is closed or garbage-collected. Writes are as durable as a
    server's, and an interrupted one is applied completely or not at all. Threads may share one.

    Args:
        directory: A store; or a model, in which case only the nodes in a request can be embedded.
        timeout: The default limit in seconds for each request.
        **options: `device`, `backend`, `half`, `models`, `checkpoint_every`, `retention`, `max_lateness`
            and `read_only`, as in `serve`.
    """

    @add_keyword_notes()
    def __init__(self, directory: AnyPath, *, timeout: float = DEFAULT_TIMEOUT, **options: Any) -> None:
        validate_keywords("LocalClient", options, _OPTION_NAMES)
        settings = ServerOptions.from_keywords(options).to_settings(keys=())
        path = to_path(directory)
        self._attach_transport(_LocalTransport(path, settings), str(path), timeout)


class _LocalCall:
    """The `CallContext` of a call, which is active until its caller times out or is interrupted."""

    def __init__(self, timeout: float) -> None:
        self._deadline = monotonic() + timeout
        self.is_cancelled = False

    def is_active(self) -> bool:
        return not self.is_cancelled

    def time_remaining(self) -> float:
        return min(self._deadline - monotonic(), threading.TIMEOUT_MAX)

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return self.is_active()  # only workers' forwarded calls need the callback


class _LocalTransport(Transport):
    """Runs each request on a pool thread, as a server does.

    On the caller's thread, a KeyboardInterrupt could leave a write half applied or a lock held.
    """

    def __init__(self, directory: Path, settings: Settings) -> None:
        stack = ExitStack()
        self._servicer = stack.enter_context(open_servicer(directory, settings))
        self._pool = stack.enter_context(ThreadPoolExecutor(settings.max_calls, "nodekin-call"))
        if store := self._servicer.store:
            stack.callback(store.stop_background_jobs)  # so that the pool does not wait for a checkpoint
        self._exit_stack = stack
        self._finalizer = weakref.finalize(self, _close_abandoned_store, stack)

    def send(self, method: str, request: Any, timeout: float) -> Any:
        return self._run_call(method, _LocalCall(timeout), getattr(self._servicer, method), request)

    def stream(self, method: str, request: Any, timeout: float) -> Iterator[Any]:
        call = _LocalCall(timeout)
        if isinstance(request, Iterator):
            for streamed_request in request:
                yield self.send(method, streamed_request, call.time_remaining())
        else:
            replies = self.send(method, request, timeout)
            while (reply := self._run_call(method, call, next, replies, None)) is not None:
                yield reply

    def close(self) -> None:
        if self._finalizer.detach():
            self._exit_stack.close()

    def _run_call(self, method: str, call: _LocalCall, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(*arguments)`, and converts the servicer's exceptions to the client's."""
        if not self._finalizer.alive:
            raise FailedPreconditionError("the client is closed; create a new one")
        context = Context()
        context.run(current_call.set, call)
        future = self._pool.submit(context.run, function, *arguments)
        try:
            error = future.exception(max(0, call.time_remaining()))
        except TimeoutError:
            raise DeadlineExceededError(f"{method} did not finish within its timeout") from None
        finally:
            call.is_cancelled = not future.done()
        if error is None:
            return future.result()
        if call.time_remaining() <= 0:
            raise DeadlineExceededError(f"{method} did not finish within its timeout") from error
        # Only an unexpected exception is chained: the traceback of a UserError has no diagnostic value.
        cause = None if isinstance(error, UserError) else error
        raise create_error(*get_error_status(error)) from cause


def _close_abandoned_store(stack: ExitStack) -> None:
    """Closes the store of a client that was garbage-collected, or that is still open at interpreter exit."""
    if threading.current_thread() is threading.main_thread():
        stack.close()
    else:  # The collector may be running on one of the store's threads, which `close` joins.
        threading.Thread(target=stack.close).start()
