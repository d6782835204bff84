"""Formats and checks listening addresses."""

import socket

from nodekin_graph.errors import StateError


def format_address(host: str, port: int) -> str:
    """Returns HOST:PORT, with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def get_address_family(host: str) -> socket.AddressFamily:
    """Returns AF_INET6 for an IPv6 literal, else AF_INET."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def create_listener(host: str, port: int, option: str, is_shared: bool = False) -> socket.socket:
    """Returns a listening socket. Raises StateError, naming the command-line `option`, if it cannot be bound.

    With `is_shared`, other workers may listen on the same port.
    """
    family = get_address_family(host)
    is_dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # as in gRPC, :: includes IPv4
    try:
        return socket.create_server(
            (host, port), family=family, reuse_port=is_shared, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]  # the rest repeats the address
        raise StateError(
            f"cannot listen on {host}:{port}: {reason}; choose another {option} or --host"
        ) from None


def require_free_port(host: str, port: int, option: str) -> None:
    """Raises the error of `create_listener` if the port cannot be bound.

    This fails before a slow start-up, and with the operating system's reason, which gRPC does not report.
    """
    create_listener(host, port, option).close()
