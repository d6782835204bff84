"""Compares nodekin with PyG and FAISS behind grpcio and Triton, on ten recommendations for an unseen node."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import psutil

from benchmarks import chart, hnsw
from benchmarks.echo import ECHO_METHOD, run_echo_server
from benchmarks.graphs import get_medium_graph, serialize_recommend_requests
from benchmarks.latency import MODEL_NAMES, ensure_peer_graph
from benchmarks.measurement import format_megabytes, format_microseconds, print_header, print_row
from benchmarks.processes import get_cpu_seconds, get_process_tree, run_server_command, serve_store
from nodekin_api import load_generator
from nodekin_protos import inference_pb2, nodekin_pb2
from nodekin_server.store.maintenance import load_snapshot

QUERY_COUNT = 4096
RECALL_QUERY_COUNT = 1024
ROUND_COUNT = 4
BATCH_SIZES = (1, 64)


class Load(NamedTuple):
    """A closed loop with `caller_count` callers, or an open loop with `rate` calls per second."""

    batch_size: int
    caller_count: int | None = None
    rate: int | None = None

    def run(self, call, requests, seconds):
        """Sends `requests` in a cycle for `seconds`, and returns the Outcomes."""
        if self.rate:
            return load_generator.send_at_rates(call, requests, [(self.rate, seconds)])
        return load_generator.send_from_callers(call, requests, self.caller_count, seconds)


LOADS = {
    "1 caller": Load(1, caller_count=1),
    "32 callers": Load(1, caller_count=32),
    "200 per second": Load(1, rate=200),
    "600 per second": Load(1, rate=600),
    "64 nodes, 4 callers": Load(64, caller_count=4),
}


class Endpoint(NamedTuple):
    """A running server, with serialized requests in its format."""

    process: psutil.Process
    channel: grpc.Channel
    call: grpc.UnaryUnaryMultiCallable
    requests_by_size: dict[int, list[bytes]]
    parse_hits: Callable | None  # converts a reply to node indexes; the echo has none


def _run_pyg_server(python, frontend, model_name, input_paths):
    """Runs pyg_server.py in the environment of the interpreter `python`, like `run_server_command`."""
    prefix = Path(python).absolute().parents[1]
    environment = os.environ | {
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "OMP_NUM_THREADS": "1",
    }
    script = Path(__file__).with_name("pyg_server.py")
    return run_server_command([python, script, frontend, model_name, *input_paths], environment)


def _serialize_triton_request(rows):
    request = inference_pb2.ModelInferRequest(model_name="recommender", raw_input_contents=[rows.tobytes()])
    request.inputs.add(name="rows", datatype="FP32", shape=rows.shape)
    return request.SerializeToString()


def _parse_triton_reply(reply):
    return np.frombuffer(inference_pb2.ModelInferResponse.FromString(reply).raw_output_contents[0], np.int64)


def _parse_nodekin_reply(reply):
    return list(map(int, nodekin_pb2.RecommendReply.FromString(reply).ids))


def _start_endpoint(stack, server_context, method, serialize_requests, parse_hits):
    address, process = stack.enter_context(server_context)
    channel = stack.enter_context(grpc.insecure_channel(address))
    call = channel.unary_unary(method, _registered_method=True)
    requests_by_size = {batch_size: serialize_requests(batch_size) for batch_size in BATCH_SIZES}
    return Endpoint(psutil.Process(process.pid), channel, call, requests_by_size, parse_hits)


def _start_endpoints(stack, synthetic_graph, model_name, python):
    """Returns the Endpoint of each server by label, and the exact hits of the first queries."""
    store_directory = synthetic_graph.ensure_store(model_name)
    state = load_snapshot(store_directory)
    queries, features, neighbors = hnsw.embed_queries(state, synthetic_graph, QUERY_COUNT, seed=2)
    np.save(queries_path := synthetic_graph.directory / f"{model_name}-queries.npy", queries)
    pyg_rows = np.column_stack([np.arange(QUERY_COUNT), neighbors, features]).astype(np.float32)
    pyg_paths = [
        ensure_peer_graph(synthetic_graph),
        hnsw.ensure_index(state, synthetic_graph, model_name)[0],
        queries_path,
    ]
    serialize_nodes = partial(
        serialize_recommend_requests, synthetic_graph.sample_unseen_nodes(QUERY_COUNT, seed=2)
    )
    endpoints = {
        "nodekin": _start_endpoint(
            stack,
            serve_store(store_directory),
            "/nodekin.v1.Nodekin/Recommend",
            serialize_nodes,
            _parse_nodekin_reply,
        ),
        "PyG behind Triton": _start_endpoint(
            stack,
            _run_pyg_server(python, "triton", model_name, pyg_paths),
            "/inference.GRPCInferenceService/ModelInfer",
            lambda batch_size: list(
                map(_serialize_triton_request, np.split(pyg_rows, QUERY_COUNT // batch_size))
            ),
            _parse_triton_reply,
        ),
        "PyG behind grpcio": _start_endpoint(
            stack,
            _run_pyg_server(python, "grpcio", model_name, pyg_paths),
            "/recommender/Recommend",
            lambda batch_size: [rows.tobytes() for rows in np.split(pyg_rows, QUERY_COUNT // batch_size)],
            partial(np.frombuffer, dtype=np.int64),
        ),
        "bare echo": _start_endpoint(stack, run_echo_server(), ECHO_METHOD, serialize_nodes, None),
    }
    vectors = state.embeddings[: synthetic_graph.node_count]
    return endpoints, hnsw.search_exact(vectors, queries[:RECALL_QUERY_COUNT], neighbors[:RECALL_QUERY_COUNT])


def _measure_recall(endpoint, ground_truth):
    requests = endpoint.requests_by_size[64][: RECALL_QUERY_COUNT // 64]
    hits = [endpoint.parse_hits(endpoint.call(request)) for request in requests]
    return hnsw.compute_recall(np.reshape(hits, (-1, hnsw.K)), ground_truth)


def _measure_load(endpoints, workload, seconds):
    """Returns the metrics by server. The servers alternate, and each metric is the median of the rounds."""
    runs = {
        label: (
            endpoint.process,
            partial(workload.run, endpoint.call, endpoint.requests_by_size[workload.batch_size], seconds),
        )
        for label, endpoint in endpoints.items()
    }
    if workload.caller_count == 32:
        endpoint = endpoints["nodekin"]
        stream = endpoint.channel.stream_stream("/nodekin.v1.Nodekin/RecommendEach", _registered_method=True)
        run_stream = partial(
            load_generator.send_over_stream, stream, endpoint.requests_by_size[1], 32, seconds
        )
        runs["nodekin, on a stream"] = endpoint.process, run_stream
    rounds_by_label = {label: [] for label in runs}
    for _ in range(ROUND_COUNT):
        for label, (process, run_load) in runs.items():
            start_cpu_seconds = get_cpu_seconds(process)
            outcomes = run_load()
            assert set(outcomes.count_codes()) == {"OK"}, (
                f"{label}: expected only OK, got {outcomes.count_codes()}"
            )
            cpu_per_call = (get_cpu_seconds(process) - start_cpu_seconds) / len(outcomes)
            rounds_by_label[label].append(
                [
                    outcomes.get_latency(50),
                    outcomes.get_latency(99),
                    outcomes.get_rate(0, seconds),
                    cpu_per_call,
                ]
            )
    return {
        label: dict(zip(("p50", "p99", "rate", "cpu"), np.median(rounds, axis=0)))
        for label, rounds in rounds_by_label.items()
    }


def _print_load_metrics(load_name, metrics_by_label):
    for label, metrics in metrics_by_label.items():
        print_row(
            load_name,
            label,
            format_microseconds(metrics["p50"]),
            format_microseconds(metrics["p99"]),
            f"{metrics['rate'] * LOADS[load_name].batch_size:,.0f}",
            format_microseconds(metrics["cpu"]),
        )


def compare_servers(options):
    """Prints each server's latency, throughput, CPU time, recall and memory, and writes side-by-side.svg."""
    synthetic_graph = get_medium_graph(options.work)
    results = {}
    for model_name in MODEL_NAMES:
        with ExitStack() as stack:
            endpoints, ground_truth = _start_endpoints(
                stack, synthetic_graph, model_name, options.peer_python
            )
            recall_cells = {
                label: f"{_measure_recall(endpoint, ground_truth):.3f}" if endpoint.parse_hits else ""
                for label, endpoint in endpoints.items()
            }
            columns = "load", "server", "p50", "p99", "nodes per second", "server CPU per call"
            print_header(f"Ten recommendations for an unseen node: {model_name}", *columns)
            for load_name, workload in LOADS.items():
                results[model_name, load_name] = _measure_load(endpoints, workload, options.seconds or 1.5)
                _print_load_metrics(load_name, results[model_name, load_name])
            print_header("Recall, and memory after the loads", "server", "recall@10", "PSS")
            for label, endpoint in endpoints.items():
                pss = sum(process.memory_full_info().pss for process in get_process_tree(endpoint.process))
                print_row(label, recall_cells[label], format_megabytes(pss))
    chart.write_chart(results, options.work / "side-by-side.svg")
