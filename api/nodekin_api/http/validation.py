"""Reads the headers and the body of a request, within the limits of the HTTP port."""

import ipaddress
import math
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from nodekin_api.http.errors import RequestError
from nodekin_api.http.options import WILDCARD, get_host_name
from nodekin_api.http.route import JSON_MEDIA_TYPE, TIMEOUT_HEADER
from nodekin_graph.errors import InputError, quote_value

MAX_TIMEOUT_SECONDS = 1e6


def decode_headers(scope: Any) -> dict[str, str]:
    """Returns the headers of an ASGI request, whose names are in lower case."""
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def is_allowed_host(authority: str, allowed_hosts: frozenset[str]) -> bool:
    """Returns whether a Host header is an IP address or an allowed name.

    A web page can make its own name resolve to this server, and is then of the same origin (DNS rebinding).
    """
    name = get_host_name(authority)
    if not name or name in allowed_hosts or WILDCARD in allowed_hosts:  # a browser always sends a name
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def parse_timeout(headers: Mapping[str, str], default: float) -> float:
    """Returns the timeout of a request in seconds. Raises InputError."""
    if (text := headers.get(TIMEOUT_HEADER)) is None:
        return default
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise InputError(
            f"the header `{TIMEOUT_HEADER}` must be a number above 0 and at most {MAX_TIMEOUT_SECONDS:.0f}, "
            f"got {quote_value(text)}"
        )
    return seconds


def require_json_type(headers: Mapping[str, str]) -> None:
    """Raises RequestError unless the content type is JSON, even if the body is empty.

    A browser sends this type to another origin only after a CORS preflight request has succeeded.
    """
    content_type = headers.get("content-type", "")
    if content_type.partition(";")[0].strip().lower() != JSON_MEDIA_TYPE:
        raise RequestError(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"the header `content-type` must be {JSON_MEDIA_TYPE}, got {quote_value(content_type)}; "
            "with curl, use --json",
        )


async def read_body(receive: Any, headers: Mapping[str, str], max_bytes: int) -> bytes:
    """Returns the body of an ASGI request. Raises RequestError, or ConnectionError if it is incomplete."""
    if (encoding := headers.get("content-encoding", "identity")) != "identity":
        raise RequestError(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"the body has the content encoding {quote_value(encoding)}; send it uncompressed",
        )
    declared_bytes = int(headers.get("content-length", 0))  # which the HTTP parser has validated
    content = bytearray()
    while max(declared_bytes, len(content)) <= max_bytes:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionError
        content += message["body"]
        if not message["more_body"] and len(content) <= max_bytes:
            return bytes(content)
    raise RequestError(
        HTTPStatus.CONTENT_TOO_LARGE,
        f"the request body exceeds the limit of {max_bytes} bytes; split it, or raise --http-max-body-mib "
        "(and --max-message-mib, if that is lower)",
    )
