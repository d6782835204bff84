"""Maps exceptions to the gRPC status that a caller receives."""

from typing import NamedTuple

import grpc
from google.protobuf.message import DecodeError

from nodekin_graph.errors import (
    CallTimeoutError,
    ExhaustedError,
    InputError,
    ModelMismatchError,
    StateError,
    UnavailableError,
    UnknownNodeError,
    WriteRejectedError,
)
from nodekin_protos.wire import ErrorReason
from nodekin_server.rpc.auth import PermissionDeniedError, UnauthenticatedError
from nodekin_server.rpc.forwarding import ForwardedError

MAX_DETAILS_BYTES = 1000  # gRPC replaces a status that has very long details with RESOURCE_EXHAUSTED

# In both tables the first match applies, so a subclass precedes its base class.
_CODES: dict[type[Exception], grpc.StatusCode] = {
    UnknownNodeError: grpc.StatusCode.NOT_FOUND,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    ExhaustedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    CallTimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
    StateError: grpc.StatusCode.FAILED_PRECONDITION,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    grpc.RpcError: grpc.StatusCode.CANCELLED,  # the caller disconnected, or its deadline passed
}
_REASONS: dict[type[Exception], ErrorReason] = {
    ModelMismatchError: ErrorReason.MODEL_MISMATCH,
    WriteRejectedError: ErrorReason.WRITE_REJECTED,
    UnavailableError: ErrorReason.BACKEND_UNAVAILABLE,
    ExhaustedError: ErrorReason.CAPACITY_EXCEEDED,
}


class ErrorStatus(NamedTuple):
    """The outcome of a failed call."""

    code: grpc.StatusCode
    details: str
    reason: str | None  # an ErrorReason, which is sent in the trailing metadata


def get_error_status(error: BaseException) -> ErrorStatus:
    """Returns the status code, details and error reason for an exception that a servicer raised.

    An unexpected exception is INTERNAL. Its text is withheld, because it may contain paths or another
    caller's data.
    """
    if isinstance(error, ForwardedError):
        code, reason = error.code, error.reason
    else:
        code = _find_by_class(_CODES, error) or grpc.StatusCode.INTERNAL
        reason = _find_by_class(_REASONS, error)
    if code == grpc.StatusCode.INTERNAL:
        return ErrorStatus(code, "internal server error", reason)
    return ErrorStatus(code, _truncate_details(str(error)), reason)


def _truncate_details(text: str) -> str:
    """Returns a prefix of `text` that is valid UTF-8 and has at most MAX_DETAILS_BYTES bytes."""
    return text.encode(errors="replace")[:MAX_DETAILS_BYTES].decode(errors="ignore")


def _find_by_class[Value](table: dict[type[Exception], Value], error: BaseException) -> Value | None:
    return next((value for error_class, value in table.items() if isinstance(error, error_class)), None)
