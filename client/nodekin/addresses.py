"""Converts one address, or the addresses of several replicas, to a gRPC target."""

import json
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

from nodekin.errors import InvalidArgumentError, UnavailableError

DEFAULT_ADDRESS = "127.0.0.1:50051"
Addresses = str | Sequence[str]

_LOOPBACK_ADDRESS = re.compile(r"(127(\.\d+){3}|localhost|\[::1\])(:\d+)?")
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})")
_LOAD_BALANCING_OPTIONS = (
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    # A host that becomes unreachable does not close its connection, and would keep receiving calls.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
)


class Target(NamedTuple):
    """A gRPC target and the channel options that it needs."""

    name: str  # in gRPC's name syntax
    addresses: tuple[str, ...]  # as the caller wrote them
    options: tuple[tuple[str, str | int], ...] = ()

    @property
    def is_loopback(self) -> bool:
        """Whether all addresses are on this machine."""
        return all(map(_LOOPBACK_ADDRESS.fullmatch, self.addresses))

    @property
    def is_balanced(self) -> bool:
        """Whether gRPC distributes the calls over several servers."""
        return bool(self.options)


def resolve_target(address: Addresses) -> Target:
    """Returns the target for one address, a comma-separated string of addresses, or a list of them."""
    if isinstance(address, str):
        is_grpc_name = "," not in address or re.match(r"(ipv[46]|unix|dns):", address)
        address = [address] if is_grpc_name else [entry.strip() for entry in address.split(",")]
    if (
        not isinstance(address, Sequence)
        or not address
        or not all(isinstance(entry, str) for entry in address)
    ):
        raise InvalidArgumentError(
            f"`address` must be a string such as {DEFAULT_ADDRESS!r} or a list of strings, got {address!r}"
        )
    addresses = tuple(dict.fromkeys(address))
    first_address = addresses[0]
    if len(addresses) == 1:
        return Target(
            first_address, addresses, _LOAD_BALANCING_OPTIONS if first_address.startswith("dns:") else ()
        )
    # gRPC accepts a list only of IP addresses, so host names are resolved once, here.
    endpoints = [endpoint for entry in addresses for endpoint in _resolve_endpoints(entry)]
    if not endpoints:
        raise UnavailableError(f"no host name in `address` can be resolved: {', '.join(addresses)}")
    # TLS verifies the certificate of every replica against the first name.
    options = (*_LOAD_BALANCING_OPTIONS, ("grpc.default_authority", first_address))
    return Target(_format_target_name(endpoints), addresses, options)


def _resolve_endpoints(address: str) -> list[tuple[str, str]]:
    """Returns (IP, port) pairs, preferring IPv4. An unknown host, such as a stopped container, has none."""
    if not (match := _HOST_AND_PORT.fullmatch(address)) or int(match[2]) > 65535:
        raise InvalidArgumentError(f"each of several addresses must have the form HOST:PORT, got {address!r}")
    try:
        records = socket.getaddrinfo(match[1].strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return []
    hosts = [str(socket_address[0]) for *_, socket_address in records]
    ipv4_hosts = [host for host in hosts if ":" not in host]
    return [(host, match[2]) for host in ipv4_hosts or hosts]


def _format_target_name(endpoints: list[tuple[str, str]]) -> str:
    """Returns an `ipv4:` name, or an `ipv6:` name with IPv4-mapped addresses if any endpoint is IPv6."""
    if not any(":" in host for host, _ in endpoints):
        return "ipv4:" + ",".join(f"{host}:{port}" for host, port in endpoints)
    return "ipv6:" + ",".join(
        f"[{host}]:{port}" if ":" in host else f"[::ffff:{host}]:{port}" for host, port in endpoints
    )
