"""The client's exceptions. Every failure is a NodekinError with a gRPC status code."""

import grpc

from nodekin_protos.wire import ErrorReason


class NodekinError(Exception):
    """The base class of all errors that a client raises."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    request_id: str | None = None  # the call's id in the server's log, if the server logged it
    reason: str | None = None  # an ErrorReason, if the server sent one


class InvalidArgumentError(NodekinError):
    """The client or the server rejected an argument."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(NodekinError):
    """No stored node has the requested id."""

    code = grpc.StatusCode.NOT_FOUND


class FailedPreconditionError(NodekinError):
    """The server's configuration or state does not allow the call, or the client is closed."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class ModelMismatchError(FailedPreconditionError):
    """No server has the model that computed the query vectors."""


class UnavailableError(NodekinError):
    """No server responded, or the replica that responded cannot use its database."""

    code = grpc.StatusCode.UNAVAILABLE


class DeadlineExceededError(NodekinError):
    """The call did not finish within its timeout."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


class ResourceExhaustedError(NodekinError):
    """The server is overloaded, or its disk or device is full. Nothing was stored."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class UnauthenticatedError(NodekinError):
    """The API key is missing or unknown."""

    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDeniedError(NodekinError):
    """The API key's role does not allow the call, or the server is read-only."""

    code = grpc.StatusCode.PERMISSION_DENIED


class ServerError(NodekinError):
    """The call failed with a status code that has no class of its own."""


_ERROR_CLASS_BY_CODE = {error_class.code: error_class for error_class in NodekinError.__subclasses__()}


def create_error(
    code: grpc.StatusCode, details: str, reason: str | None = None, request_id: str | None = None
) -> NodekinError:
    """Returns the exception for a call that failed with status `code` and the ErrorReason `reason`."""
    is_mismatch = reason == ErrorReason.MODEL_MISMATCH
    error_class = ModelMismatchError if is_mismatch else _ERROR_CLASS_BY_CODE.get(code, ServerError)
    error = error_class(details)
    error.code = code
    error.reason = reason
    error.request_id = request_id
    return error
