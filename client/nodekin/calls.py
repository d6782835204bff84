"""A call as data, so that both clients and every transport share its encoding and decoding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from nodekin.errors import InvalidArgumentError

DEFAULT_TIMEOUT = 60.0  # in seconds, per request
LONG_TIMEOUT = 3600.0  # for a call whose work grows with the store
DEFAULT_RETRIES = 5


class Call[Result](NamedTuple):
    """The request messages of one client method, and the function that decodes their replies."""

    method: str  # the RPC's name in nodekin.proto
    requests: list[Any]
    decode: Callable[[list[Any]], Result]
    model: str = ""  # if set, only a server with this model may reply


def resolve_timeout(timeout: float | None, default: float) -> float:
    """Returns the validated `timeout` in seconds, or `default` if it is None."""
    if timeout is None:
        timeout = default
    if not isinstance(timeout, int | float):
        raise InvalidArgumentError(f"`timeout` must be a number of seconds, got {timeout!r}")
    return timeout


def wrap_argument_errors[Builder: Callable[..., Any]](client_method: str) -> Callable[[Builder], Builder]:
    """Returns a decorator that turns protobuf, numpy and torch conversion errors into invalid arguments."""

    def decorate_builder(builder: Builder) -> Builder:
        @functools.wraps(builder)
        def call_builder(*args: Any, **kwargs: Any) -> Any:
            try:
                return builder(*args, **kwargs)
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                raise InvalidArgumentError(f"invalid argument to {client_method}: {error}") from error

        return cast(Builder, call_builder)

    return decorate_builder
