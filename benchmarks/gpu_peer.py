"""Runs optimized PyG code on a GPU, with the graph, the features and the sampler all on the device."""

from functools import partial

import torch

from benchmarks.measurement import measure_median
from benchmarks.pyg_peer import apply_gat_in_chunks, to_csr, to_edge_index

SECOND_HOP_FANOUT = 10


class DeviceGraph:
    """A copy of the features and the adjacency in GPU memory, in CSR form."""

    def __init__(self, x, adjacency):
        self.x = torch.from_numpy(x).cuda()
        self.degrees = torch.from_numpy(adjacency.lengths).cuda().long()
        self.pointers = torch.nn.functional.pad(self.degrees.cumsum(0), (1, 0))
        self.sources = torch.from_numpy(adjacency.neighbors).cuda().long()


def _build_layer_edges(model_name, batch_size, fanout):
    """Yields the edges of the first and the second layer, in each format that the model supports.

    Sampling with replacement gives every batch the same edges, so they are built once.
    """
    hidden_node_count = batch_size * (1 + fanout)  # the unseen nodes and their neighbors
    first_hop_targets = torch.arange(batch_size).repeat_interleave(fanout)
    second_hop_targets = torch.arange(batch_size, hidden_node_count).repeat_interleave(SECOND_HOP_FANOUT)
    targets = torch.cat([first_hop_targets, second_hop_targets]).cuda()
    sources = torch.arange(batch_size, batch_size + len(targets)).cuda()
    first_hop = slice(len(first_hop_targets))
    for convert_edges in (to_edge_index, to_csr) if model_name == "sage" else (to_edge_index,):
        layer_edges = [
            convert_edges(sources, targets, (hidden_node_count, batch_size + len(targets))),
            convert_edges(sources[first_hop], targets[first_hop], (batch_size, hidden_node_count)),
        ]
        if model_name == "gat":  # self-loops are added here once, instead of in every call
            layer_edges = [
                torch.cat([edges, torch.arange(target_count).cuda().expand(2, -1)], 1)
                for edges, target_count in zip(layer_edges, (hidden_node_count, batch_size))
            ]
        yield layer_edges


def time_unseen_nodes(model_name, convs, graph, batches):
    """Returns the median seconds per batch in eager mode and in a CUDA graph, each in its faster edge format.

    Each batch is (features, neighbors). The time includes the copies from and to host memory.
    """
    batch_size, fanout = batches[0][1].shape
    input_buffers = [torch.from_numpy(array).pin_memory() for array in batches[0]]
    output_buffer = torch.empty((batch_size, 128), pin_memory=True)

    def run_forward(layer_edges):
        x, first_hop = (buffer.cuda(non_blocking=True) for buffer in input_buffers)
        first_hop = first_hop.view(-1, 1)
        fractions = torch.rand((len(first_hop), SECOND_HOP_FANOUT), device="cuda")
        second_hop = graph.sources[graph.pointers[first_hop] + (fractions * graph.degrees[first_hop]).long()]
        h = torch.cat([x, graph.x[torch.cat([first_hop.ravel(), second_hop.ravel()])]])
        h = convs[0]((h, h[: batch_size * (1 + fanout)]), layer_edges[0]).relu_()
        output_buffer.copy_(convs[1]((h, h[:batch_size]), layer_edges[1]), non_blocking=True)

    def embed_batch(forward, batch):
        for buffer, array in zip(input_buffers, batch):
            buffer.numpy()[:] = array
        forward()
        torch.cuda.synchronize()
        return output_buffer.numpy().copy()

    eager_seconds, captured_seconds = [], []
    for layer_edges in _build_layer_edges(model_name, batch_size, fanout):
        eager_forward = partial(run_forward, layer_edges)
        captured_forward = _capture_cuda_graph(eager_forward)
        eager_seconds.append(measure_median(partial(embed_batch, eager_forward), batches))
        captured_seconds.append(measure_median(partial(embed_batch, captured_forward), batches))
    return min(eager_seconds), min(captured_seconds)


def _capture_cuda_graph(function):
    """Returns a function that replays the GPU work of `function`."""
    function()
    torch.cuda.synchronize()
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph):
        function()
    return cuda_graph.replay


def embed_full_graph(model_name, convs, graph):
    """Returns the embeddings of all nodes of a DeviceGraph, in GPU memory."""
    if model_name == "sage":
        values = torch.ones(len(graph.sources), device="cuda")
        matrix = torch.sparse_csr_tensor(graph.pointers, graph.sources, values, (len(graph.x), len(graph.x)))
        return convs[1](convs[0](graph.x, matrix).relu_(), matrix)
    edges = graph.pointers, graph.sources, torch.repeat_interleave(graph.degrees)
    h = apply_gat_in_chunks(convs[0], graph.x, *edges, chunk_size=1 << 16).relu_()
    return apply_gat_in_chunks(convs[1], h, *edges, chunk_size=1 << 16)
