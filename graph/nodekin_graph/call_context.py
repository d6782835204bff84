"""The deadline and cancellation state of the call that the current thread is handling."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol


class CallContext(Protocol):
    """The part of gRPC's `ServicerContext` that inference needs."""

    def is_active(self) -> bool:
        """Returns False once the call has been cancelled or has ended."""

    def time_remaining(self) -> float:
        """Returns the seconds until the call's deadline."""

    def add_callback(self, callback: Callable[[], None]) -> bool:
        """Registers `callback` to run when the call ends. Returns False if it has already ended."""


current_call: ContextVar[CallContext | None] = ContextVar("current_call", default=None)


def is_call_active(context: CallContext | None) -> bool:
    """Returns False if the call was cancelled or its deadline has passed; True if `context` is None."""
    return context is None or (context.is_active() and context.time_remaining() > 0)
