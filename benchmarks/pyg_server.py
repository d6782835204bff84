"""The baseline server: PyG and FAISS HNSW, behind grpcio or NVIDIA Triton. It runs in the peer environment.

Usage: python pyg_server.py grpcio|triton MODEL GRAPH.npz INDEX.faiss QUERIES.npy

A request is a float32 matrix with one row per unseen node: its index in QUERIES.npy, the indexes of its 25
neighbors, and its features. The server therefore looks up no ids and validates nothing. PyG's weights are
random, so its output would be a meaningless query. The server computes that output, and then searches with
the trained model's embedding from QUERIES.npy.
"""

import gc
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pyg_lib
import torch
from pyg_peer import FANOUTS, create_convs, to_edge_index

K = 10
NEIGHBOR_COUNT = FANOUTS[0]
ROW_WIDTH = 1 + NEIGHBOR_COUNT + 128


class Recommender:
    """Embeds unseen nodes with PyG, and searches an HNSW index."""

    def __init__(self, model_name, graph_path, index_path, queries_path):
        arrays = np.load(graph_path)
        self.x, self.pointers, self.sources = (
            torch.from_numpy(arrays[name]) for name in ("x", "pointers", "sources")
        )
        self.convs = create_convs(model_name)
        self.index = faiss.read_index(index_path)
        self.queries = np.load(queries_path)

    @torch.inference_mode()
    def __call__(self, rows):
        """Returns the top K nodes of each request row, excluding its neighbors."""
        faiss.omp_set_num_threads(1)
        row_count = len(rows)
        neighbors = rows[:, 1 : 1 + NEIGHBOR_COUNT].astype(np.int64)
        seeds, seed_positions = torch.from_numpy(neighbors).flatten().unique(return_inverse=True)
        sources, targets, nodes, *_ = pyg_lib.sampler.neighbor_sample(
            self.pointers, self.sources, seeds, FANOUTS[1:], csc=True, return_edge_id=False
        )
        request_targets = torch.arange(row_count).repeat_interleave(NEIGHBOR_COUNT)
        request_edges = to_edge_index(seed_positions + row_count, request_targets, None)
        edges = torch.cat([request_edges, to_edge_index(sources, targets, None) + row_count], dim=1)
        h = torch.cat([torch.tensor(rows[:, 1 + NEIGHBOR_COUNT :]), self.x.index_select(0, nodes)])
        h = self.convs[0]((h, h[: row_count + len(seeds)]), edges).relu_()
        self.convs[1]((h, h[:row_count]), request_edges)
        candidates = self.index.search(self.queries[rows[:, 0].astype(np.int64)], K + NEIGHBOR_COUNT)[1]
        is_neighbor = (candidates[:, :, None] == neighbors[:, None]).any(axis=2)
        return np.take_along_axis(candidates, np.argsort(is_neighbor, kind="stable")[:, :K], 1)


def serve_with_grpcio(recommend):
    """Serves the function `recommend` as a gRPC method on raw bytes, until the process is terminated."""
    import grpc

    def handle_request(request, _):
        return recommend(np.frombuffer(request, np.float32).reshape(-1, ROW_WIDTH)).tobytes()

    server = grpc.server(ThreadPoolExecutor(2))  # more threads are slower
    server.add_registered_method_handlers(
        "recommender", {"Recommend": grpc.unary_unary_rpc_method_handler(handle_request)}
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serve_with_triton(recommend):
    """Serves the function `recommend` as two Triton model instances, until the process is terminated."""
    from pytriton.decorators import batch
    from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    grpc_port = _find_free_port()
    config = TritonConfig(
        grpc_address="127.0.0.1",
        grpc_port=grpc_port,
        http_address="127.0.0.1",
        http_port=_find_free_port(),
        allow_metrics=False,
        log_verbose=0,
    )
    with Triton(config=config) as triton:
        triton.bind(
            "recommender",
            [batch(lambda rows: {"items": recommend(rows)}) for _ in range(2)],
            [Tensor(name="rows", dtype=np.float32, shape=(ROW_WIDTH,))],
            [Tensor(name="items", dtype=np.int64, shape=(K,))],
            # The batcher combines the requests that are already queued, and adds no delay.
            config=ModelConfig(max_batch_size=64, batcher=DynamicBatcher()),
            strict=False,
        )
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        print(f"listening on 127.0.0.1:{grpc_port}", flush=True)
        signal.pause()


if __name__ == "__main__":
    torch.set_num_threads(1)
    recommender = Recommender(*sys.argv[2:])
    gc.freeze()
    {"grpcio": serve_with_grpcio, "triton": serve_with_triton}[sys.argv[1]](recommender)
