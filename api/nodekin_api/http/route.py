"""A route as data, from which both its endpoint and its part of the OpenAPI document are derived."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from nodekin.calls import DEFAULT_TIMEOUT

JSON_MEDIA_TYPE = "application/json"
STREAM_MEDIA_TYPE = "application/x-ndjson"
TIMEOUT_HEADER = "x-timeout-seconds"


class Route(NamedTuple):
    """An operation of the HTTP API.

    `function` takes a GatewayClient and, optionally, a `body`: a RawRequest, or the struct to which the JSON
    body is decoded. It returns a value to encode as JSON or an ASGIResponse, or it yields lines of JSON.
    """

    http_method: Literal["GET", "POST"]
    path: str
    rpc_name: str  # determines the required role, and labels the metrics
    function: Callable[..., Any]
    timeout: float = DEFAULT_TIMEOUT  # in seconds, unless the request has TIMEOUT_HEADER

    @property
    def is_stream(self) -> bool:
        """Whether the response has a line of JSON for each value that the function yields."""
        return inspect.isgeneratorfunction(self.function)

    @property
    def body_type(self) -> Any:
        """The annotation of the function's `body`, or None if it takes none."""
        return self.function.__annotations__.get("body")


class RawRequest(NamedTuple):
    """A request that its route decodes itself. Such a route must not write."""

    content: bytes
    headers: Mapping[str, str]
    path_parameters: Mapping[str, str]
