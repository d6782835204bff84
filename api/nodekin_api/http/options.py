"""The options of the HTTP port. This module imports no large library, so it is cheap to validate them."""

import re
from typing import NamedTuple

from nodekin_graph.errors import InputError, quote_value

WILDCARD = "*"

_ORIGIN_PATTERN = re.compile(r"[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:]+\])(:\d+)?")


class HttpOptions(NamedTuple):
    """Who may call the HTTP port from a browser, and how large a request may be."""

    cors_origins: tuple[str, ...]
    allowed_hosts: frozenset[str]  # in lower case; IP addresses are always allowed
    max_body_bytes: int

    @classmethod
    def create(
        cls, cors_origins: list[str], allowed_hosts: list[str], max_body_bytes: int, has_keys: bool
    ) -> HttpOptions:
        """Validates the options of a server. Raises InputError."""
        origins = tuple(origin.lower().removesuffix("/") for origin in cors_origins)
        for origin in origins:
            if origin == WILDCARD and not has_keys:
                raise InputError(
                    "--http-cors-origin '*' would let every web page use this server, which has no API keys; "
                    "list the origins, or set keys with --keys-file or $NODEKIN_KEYS"
                )
            if origin != WILDCARD and not _ORIGIN_PATTERN.fullmatch(origin):
                raise InputError(
                    f"--http-cors-origin {quote_value(origin)} is not an origin; "
                    "expected SCHEME://HOST or SCHEME://HOST:PORT, such as https://shop.example"
                )
        host_names = {get_host_name(host) for host in ("localhost", *allowed_hosts)}
        return cls(origins, frozenset(host_names), max_body_bytes)


def get_host_name(authority: str) -> str:
    """Returns the HOST of HOST or HOST:PORT in lower case, without the brackets of an IPv6 address."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    return authority.partition(":")[0].lower().removesuffix(".")
