"""Measures `recommend` over HTTP against its lower bound: an empty endpoint plus the in-process call."""

import json
import re
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager

import psutil
from litestar import post

from benchmarks.graphs import get_medium_graph, get_small_graph
from benchmarks.measurement import (
    format_microseconds,
    measure_interleaved_medians,
    print_header,
    print_row,
    time_calls,
)
from benchmarks.processes import get_cpu_seconds, run_server_command, serve_store
from nodekin import Client
from nodekin_api import LocalClient
from nodekin_server.rpc.http_server import create_application, run_http_server

REQUEST_COUNT = 4000
WARM_UP_COUNT = 200
PATH = "/v1/recommend"


def encode_request(body):
    """Returns the bytes of a POST request with the JSON `body`."""
    content = json.dumps(body)
    headers = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(content)}"
    return f"POST {PATH} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode()


@contextmanager
def open_connection(address):
    """Yields a function that sends an encoded request. An HTTP library would add its own time."""
    host, port = address.split(":")
    with socket.create_connection((host, port)) as connection:

        def send_request(request):
            connection.sendall(request)
            headers, _, content = connection.recv(1 << 16).partition(b"\r\n\r\n")
            assert headers.startswith(b"HTTP/1.1 200"), headers
            content_length = int(re.search(rb"content-length: (\d+)", headers)[1])
            while len(content) < content_length:
                content += connection.recv(1 << 16)

        yield send_request


def measure_cpu_seconds(functions, processes, inputs, round_count=10):
    """Returns the mean CPU seconds that each function's process uses for a call. The functions alternate."""
    totals = [0.0] * len(functions)
    for round_index in range(round_count):
        for index, (function, process) in enumerate(zip(functions, processes)):
            totals[index] -= get_cpu_seconds(process)
            time_calls(function, inputs[round_index::round_count])
            totals[index] += get_cpu_seconds(process)
    return [total_seconds / len(inputs) for total_seconds in totals]


def measure_store(store_directory, nodes):
    """Returns the seconds of the empty endpoint, LocalClient, HTTP and gRPC, by the name of the measure."""
    bodies = [
        {"nodes": [{"features": node.features.tolist(), "neighbors": node.neighbors}]} for node in nodes
    ]
    requests, empty_request = list(map(encode_request, bodies)), encode_request({})
    with ExitStack() as stack:
        address, process = stack.enter_context(serve_store(store_directory, "--read-only", "--http-port", 0))
        send_request = stack.enter_context(open_connection(process.stdout.readline().split()[-1]))
        empty_address, empty_process = stack.enter_context(
            run_server_command([sys.executable, "-m", __spec__.name])
        )
        send_empty_request = stack.enter_context(open_connection(empty_address))
        local_client = stack.enter_context(LocalClient(store_directory, device="cpu", read_only=True))
        grpc_client = stack.enter_context(Client(address))
        functions = [
            lambda _: send_empty_request(empty_request),
            lambda index: local_client.recommend([nodes[index]]),
            lambda index: send_request(requests[index]),
            lambda index: grpc_client.recommend([nodes[index]]),
        ]
        processes = [psutil.Process(pid) for pid in (empty_process.pid, None, process.pid, process.pid)]
        measure_interleaved_medians(functions, range(WARM_UP_COUNT))
        inputs = range(WARM_UP_COUNT, len(nodes))
        return {
            "median latency": measure_interleaved_medians(functions, inputs, round_count=40),
            "CPU of the server": measure_cpu_seconds(functions, processes, inputs),
        }


def measure_http_latency(options):
    """Prints the latency and the CPU time of one unseen node's top 10, with one caller."""
    columns = ("empty endpoint", "LocalClient", "HTTP", "gRPC", "HTTP / (empty + LocalClient)")
    print_header("`recommend` for one unseen node", "nodes", "measure", *columns)
    for synthetic_graph in (get_small_graph(options.work), get_medium_graph(options.work)):
        nodes = synthetic_graph.sample_unseen_nodes(WARM_UP_COUNT + REQUEST_COUNT, seed=1)
        for name, durations in measure_store(synthetic_graph.ensure_store("sage"), nodes).items():
            empty_seconds, local_seconds, http_seconds, _ = durations
            ratio = f"{http_seconds / (empty_seconds + local_seconds):.2f}"
            print_row(f"{synthetic_graph.node_count:,}", name, *map(format_microseconds, durations), ratio)


@post(PATH, status_code=200)
async def return_empty_object(data: dict[str, int]) -> dict[str, int]:
    """Decodes and encodes an empty JSON object."""
    return data


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    with run_http_server(create_application([return_empty_object]), "127.0.0.1", listener) as server:
        print(f"listening on {server.address}", flush=True)
        threading.Event().wait()
