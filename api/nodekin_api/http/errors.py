"""Maps the client's errors to HTTP responses."""

from http import HTTPStatus

import msgspec
from grpc import StatusCode
from litestar.response.base import ASGIResponse

from nodekin import NodekinError
from nodekin_graph.errors import InputError

# Any other code is 500.
STATUS_BY_CODE = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.CANCELLED: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
}


class RequestError(InputError):
    """An invalid request for which HTTP has a more specific `status` than 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Error(msgspec.Struct, omit_defaults=True):
    """A failure. `error` is its message, and `code` is the name of its gRPC status code."""

    error: str
    code: str
    reason: str | None = None
    request_id: str | None = None


def encode_error(error: NodekinError) -> bytes:
    """Returns `error` as JSON, in a form that KServe's clients read too."""
    return msgspec.json.encode(Error(str(error), error.code.name, error.reason, error.request_id))


def get_error_status(error: NodekinError) -> int:
    """Returns the HTTP status for `error`, or that of the RequestError that caused it."""
    if isinstance(error.__cause__, RequestError):
        return error.__cause__.status
    return STATUS_BY_CODE.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)


def build_error_response(error: NodekinError, headers: dict[str, str]) -> ASGIResponse:
    """Returns the response for `error`, which also has `headers`."""
    status = get_error_status(error)
    return ASGIResponse(
        body=encode_error(error), status_code=status, headers=headers | _HEADERS_BY_STATUS.get(status, {})
    )
