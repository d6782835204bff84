"""A minimal grpcio echo server, whose latency is the lower bound for any call."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from benchmarks.processes import run_server_command

ECHO_METHOD = "/echo/Echo"


def run_echo_server():
    """Runs the echo server in a subprocess, like `run_server_command`."""
    return run_server_command([sys.executable, "-m", "benchmarks.echo"])


@contextmanager
def open_echo_call():
    """Yields a function that ignores its argument and sends 200 bytes to a new echo server."""
    with run_echo_server() as (address, _), grpc.insecure_channel(address) as channel:
        call = channel.unary_unary(ECHO_METHOD, _registered_method=True)
        yield lambda _=None: call(b"x" * 200)


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(16))
    server.add_registered_method_handlers(
        "echo", {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
