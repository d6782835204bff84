"""What the two gRPC transports share: channel options, call metadata, error conversion and retry policy."""

import math
import random
from functools import partial
from time import monotonic
from types import ModuleType
from typing import Any

import grpc

from nodekin import forks
from nodekin.addresses import Addresses, Target, resolve_target
from nodekin.channel_pool import ChannelPool
from nodekin.credentials import Tls, build_authorization_metadata, load_tls_credentials
from nodekin.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    NodekinError,
    ResourceExhaustedError,
    UnavailableError,
    create_error,
)
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import (
    AFTER_POSITION,
    ERROR_REASON,
    FRESH_POSITION,
    MAX_MESSAGE_BYTES,
    REQUEST_ID,
    ErrorReason,
)

DNS_CHANNEL_MAX_AGE_SECONDS = 30.0
MIN_MESSAGE_LIMIT_BYTES = 1 << 20  # the smallest --max-message-mib
READ_METHODS = (
    "Embed",
    "Recommend",
    "RecommendEach",
    "Predict",
    "Explain",
    "Get",
    "Export",
    "Dump",
    "Info",
    "Flush",
)
PER_REPLICA_METHODS = ("Checkpoint", "Rollout", "Rollback")  # not replicated, so sent to every address


class Connection:
    """A client's validated connection settings, and the log positions that its reads must observe."""

    def __init__(self, address: Addresses, api_key: str | None, tls: Tls | bool | None, retries: int) -> None:
        if not isinstance(retries, int) or retries < 0:
            raise InvalidArgumentError(f"`retries` must be a non-negative integer, got {retries!r}")
        self.max_retries = retries
        self.target = resolve_target(address)
        self.is_closed = False
        self._joined_addresses = ",".join(self.target.addresses)
        if tls is True:
            tls = Tls()
        self._credentials = load_tls_credentials(tls) if tls else None
        self._authorization = build_authorization_metadata(api_key)
        self._positions: dict[str, int] = {}  # by metadata key
        self.metadata: tuple[tuple[str, str], ...] | None = self._authorization or None
        if self._authorization and tls is None and not self.target.is_loopback:
            raise InvalidArgumentError(
                f"the API key would be sent unencrypted to {self._joined_addresses}; enable TLS "
                "(tls=True, or --tls), or allow plaintext explicitly (tls=False, or --no-tls)"
            )

    def require_position(self, position: int, fresh: bool) -> None:
        """Adds metadata that makes a replica apply, and with `fresh` refresh, the log up to `position`."""
        key = FRESH_POSITION if fresh else AFTER_POSITION
        with forks.lock:  # a child process could inherit any other lock in its locked state
            self._positions[key] = max(position, self._positions.get(key, 0))
            position_metadata = [(name, str(value)) for name, value in self._positions.items()]
            self.metadata = (*self._authorization, *position_metadata)

    def create_pool(self, library: ModuleType, address: str | None = None) -> ChannelPool:
        """Returns a pool of `grpc` or `grpc.aio` channels, to `address` or by default to all addresses."""
        target = resolve_target(address) if address else self.target
        max_age_seconds = DNS_CHANNEL_MAX_AGE_SECONDS if target.name.startswith("dns:") else math.inf
        return ChannelPool(partial(self._open_channel, library, target), max_age_seconds)

    def _open_channel(self, library: ModuleType, target: Target) -> Any:
        options = [
            *target.options,
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
            # gRPC would also send loopback traffic to $http_proxy, and a list of addresses as one name.
            ("grpc.enable_http_proxy", int(not self.target.is_loopback and len(target.addresses) == 1)),
            # With the default backoff, calls fail for up to two minutes after the server has restarted.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # `RetryState` replaces gRPC's retries, whose buffering costs 5% of every call.
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if self._credentials:
            return library.secure_channel(target.name, self._credentials, options)
        return library.insecure_channel(target.name, options)

    def convert_error(self, error: grpc.RpcError, method: str, remaining_seconds: float) -> NodekinError:
        """Returns the client's exception for a call that failed `remaining_seconds` before its deadline."""
        code = error.code()
        details = error.details() or ""
        trailers: Any = error.trailing_metadata() or ()
        metadata = dict(tuple(trailers))  # grpc.aio's Metadata iterates over pairs, but is not a sequence
        reason = metadata.get(ERROR_REASON)
        if code == grpc.StatusCode.UNAVAILABLE and not reason:
            details = (
                f"no nodekin server responds at {self._joined_addresses}, "
                f"or its TLS settings do not match the client's: {details}"
            )
        if code == grpc.StatusCode.CANCELLED and not self.is_closed:
            if remaining_seconds < 0.01:  # the server's deadline timer can fire just before the client's
                return DeadlineExceededError(f"{method} did not finish within its timeout")
            if method == "Export":
                return ResourceExhaustedError(
                    "the server cancelled the export, as it does if a consumer stalls while other calls "
                    f"are queued: {details}"
                )
            if method in READ_METHODS:
                return ResourceExhaustedError(
                    f"the server cancelled the {method} call, as it does under overload: {details}"
                )
        return create_error(code, details, reason, metadata.get(REQUEST_ID))

    def merge_replica_results(self, results: dict[str, Any]) -> Any:
        """Returns the first of `results`, which has a reply or a NodekinError for each address.

        If any replica failed, raises the first error with a message that lists every replica's status.
        """
        errors = {address: result for address, result in results.items() if isinstance(result, NodekinError)}
        if not errors:
            return next(iter(results.values()))
        lines = [
            f"{address}: {str(errors.get(address, 'done')).replace(self._joined_addresses, address)}"
            for address in results
        ]
        first_error = next(iter(errors.values()))
        first_error.args = ("\n".join(lines),)
        raise first_error


class RetryState:
    """The deadline and the attempts of one call, from which it decides whether and when to retry.

    gRPC's retry policy cannot replace it. That policy selects by method and status code, but a rejected
    write and a write with no response are both UNAVAILABLE, and only the first is safe to repeat.
    """

    __slots__ = ("_connection", "_method", "_retry_count", "deadline", "has_reply")

    def __init__(self, connection: Connection, method: str, deadline: float) -> None:
        self._connection = connection
        self._method = method
        self._retry_count = 0
        self.deadline = deadline  # a value of `time.monotonic`
        self.has_reply = False  # a stream sets it, because a retry would then repeat replies

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline."""
        return self.deadline - monotonic()

    def convert_error(self, error: grpc.RpcError) -> NodekinError:
        """Returns the client's exception for an attempt that has just failed."""
        return self._connection.convert_error(error, self._method, self.remaining_seconds)

    def record_failure(self, error: NodekinError) -> float:
        """Returns the seconds to wait before the next attempt, or raises `error` if there must be none.

        A rejected call had no effect, so it is always safe to retry. A write with no response is not:
        it may have been committed, and a retry could then overwrite another client's later write.
        """
        if self.has_reply:
            raise error
        is_safe = isinstance(error, ResourceExhaustedError) or (
            isinstance(error, UnavailableError)
            and (self._method in READ_METHODS or error.reason == ErrorReason.WRITE_REJECTED)
        )
        delay = min(0.05 * 2.0 ** min(self._retry_count, 6), 2) * random.uniform(0.5, 1)
        has_attempts_left = self._retry_count < self._connection.max_retries
        if not (is_safe and has_attempts_left) or 2 * delay > self.remaining_seconds:
            raise error from None
        self._retry_count += 1
        return delay


def is_possibly_oversized(error: NodekinError, request: Any) -> bool:
    """Returns whether `error` may mean that `request` is too large: gRPC reports that like an overload."""
    is_ambiguous = isinstance(error, ResourceExhaustedError) and not error.reason
    return is_ambiguous and request.ByteSize() > MIN_MESSAGE_LIMIT_BYTES


def check_message_size(request: Any, info: pb.InfoReply) -> None:
    """Raises InvalidArgumentError if `request` exceeds the server's message size limit."""
    if (request_bytes := request.ByteSize()) > (max_bytes := info.limits["message_bytes"]):
        raise InvalidArgumentError(
            f"the request has {request_bytes} bytes, and the server's limit is {max_bytes}; "
            "send smaller batches, or increase --max-message-mib"
        ) from None
