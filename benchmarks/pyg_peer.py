"""Times optimized PyG code, and prints the seconds as JSON. It runs in the peer environment.

Usage: python pyg_peer.py GRAPH.npz MODEL new|whole|train THREADS
"""

import json
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv

FANOUTS = [25, 10]
BATCH_SIZES = (1, 32, 64, 256)
GCN_NORM = 0.04
GCN_EDGE_NORMS = torch.full((1 << 17,), GCN_NORM)


class SelfLoopSageConv(SAGEConv):
    """A bipartite SAGEConv that includes each target node among its own neighbors."""

    def forward(self, x, edges):
        self_loops = torch.arange(len(x[1])).expand(2, -1)
        return super().forward(x, torch.cat([edges, self_loops], dim=1), size=(len(x[0]), len(x[1])))


class BipartiteGcnConv(GCNConv):
    """Aggregates with precomputed norms, then projects only the targets. GCNConv would project every node."""

    def forward(self, x, edges):
        neighbor_sums = self.propagate(
            edges, x=(x[0], None), edge_weight=GCN_EDGE_NORMS[: edges.shape[1]], size=(len(x[0]), len(x[1]))
        )
        return self.lin(torch.add(neighbor_sums, x[1], alpha=GCN_NORM)) + self.bias


def create_convs(model_name):
    """Returns two randomly initialized layers of width 128, in evaluation mode."""

    def create_conv(is_last):
        head_options = {"out_channels": 128 if is_last else 32, "heads": 4, "concat": not is_last}
        factories = {
            "sage": lambda: SAGEConv(128, 128),
            "sage-gcn": lambda: SelfLoopSageConv(128, 128, root_weight=False),
            "sage-pool": lambda: SAGEConv(128, 128, aggr="max", project=True),
            "sage-lstm": lambda: SAGEConv(128, 128, aggr="lstm"),
            "gcn": lambda: BipartiteGcnConv(128, 128, normalize=False),
            "gat": lambda: GATConv(128, **head_options),
            "gatv2": lambda: GATv2Conv(128, **head_options),
        }
        return factories[model_name]().eval()

    return [create_conv(is_last=False), create_conv(is_last=True)]


def to_csr(sources, targets, shape):
    """Converts edges that are sorted by target to a sparse matrix of `shape`, with one row per target."""
    pointers = torch._convert_indices_from_coo_to_csr(targets, shape[0])
    return torch.sparse_csr_tensor(pointers, sources, torch.ones(len(sources), device=sources.device), shape)


def to_edge_index(sources, targets, shape):
    """Converts edges to a [2, edge count] tensor. It ignores `shape`, which only matches `to_csr`."""
    return torch.stack([sources, targets])


def embed_sample(convs, convert_edges, x, sample):
    """Embeds the seeds of a pyg-lib sample. Each layer computes only the nodes that the next one needs."""
    sources, targets, nodes, _, node_counts, edge_counts = sample
    h = x.index_select(0, nodes)
    for hop_count, conv in zip((2, 1), convs):
        node_count, edge_count = sum(node_counts[:hop_count]), sum(edge_counts[:hop_count])
        edges = convert_edges(sources[:edge_count], targets[:edge_count], (node_count, len(h)))
        h = conv((h, h[:node_count]), edges)
        h = h.relu_() if hop_count == 2 else h
    return h


def measure_median(function, inputs):
    """Returns the median seconds per call, after one warm-up call. This script cannot import `benchmarks`."""
    function(inputs[0])
    durations = []
    for value in inputs:
        start = time.perf_counter()
        function(value)
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


def time_unseen_nodes(arrays, model_name):
    """Returns the seconds per batch, with and without sampling, in the faster edge format.

    The unseen nodes are already the last nodes of the graph, so the time excludes their insertion.
    """
    import pyg_lib

    x, pointers, sources = (torch.from_numpy(arrays[name]) for name in ("x", "pointers", "sources"))
    convs = create_convs(model_name)
    converters = [to_edge_index, to_csr] if model_name in ("sage", "sage-pool") else [to_edge_index]

    def sample_neighbors(seeds):
        return pyg_lib.sampler.neighbor_sample(
            pointers, sources, seeds, FANOUTS, csc=True, return_edge_id=False
        )

    def sample_and_embed_batch(convert_edges, seeds):
        return embed_sample(convs, convert_edges, x, sample_neighbors(seeds))

    seconds_by_name = {}
    for batch_size in BATCH_SIZES:
        batches = torch.arange(int(arrays["stored"]), len(x)).split(batch_size)[: max(8, 1024 // batch_size)]
        samples = [sample_neighbors(seeds) for seeds in batches]
        seconds_by_name[f"sampled {batch_size}"] = min(
            measure_median(partial(sample_and_embed_batch, converter), batches) for converter in converters
        )
        seconds_by_name[f"forward {batch_size}"] = min(
            measure_median(partial(embed_sample, convs, converter, x), samples) for converter in converters
        )
    return seconds_by_name


def apply_gat_in_chunks(conv, h, pointers, sources, targets, chunk_size=512):
    """Applies GATConv with one projection of all nodes, and message passing in chunks that fit the cache.

    A single pass needs several arrays of shape [edges, heads, width], and is far slower.
    """
    projections = conv.lin(h).view(len(h), conv.heads, -1)
    source_scores, target_scores = (projections * conv.att_src).sum(-1), (projections * conv.att_dst).sum(-1)
    outputs = []
    for start in range(0, len(h), chunk_size):
        stop = min(start + chunk_size, len(h))
        edge_range = slice(pointers[start], pointers[stop])
        nodes = torch.arange(start, stop, device=h.device)  # each gets a self-loop
        edges = torch.stack(
            [torch.cat([sources[edge_range], nodes]), torch.cat([targets[edge_range], nodes]) - start]
        )
        size = (len(h), stop - start)
        alpha = conv.edge_updater(
            edges, alpha=(source_scores, target_scores[start:stop]), edge_attr=None, size=size
        )
        outputs.append(
            _merge_heads(conv, conv.propagate(edges, x=(projections, None), alpha=alpha, size=size))
        )
    return torch.cat(outputs)


def _merge_heads(conv, head_outputs):
    return (head_outputs.flatten(1) if conv.concat else head_outputs.mean(1)) + conv.bias


def apply_gatv2_in_chunks(conv, h, chunks):
    """Applies GATv2Conv with one projection of all nodes, and message passing for each of `chunks`."""
    output = torch.empty_like(h)
    source_projections, target_projections = (
        linear(h).view(len(h), conv.heads, -1) for linear in (conv.lin_l, conv.lin_r)
    )
    for nodes, edges in chunks:
        edges = torch.cat([edges, torch.stack([nodes, torch.arange(len(nodes))])], dim=1)
        projections = source_projections, target_projections[nodes]
        alpha = conv.edge_updater(edges, x=projections, edge_attr=None)
        output[nodes] = _merge_heads(conv, conv.propagate(edges, x=projections, alpha=alpha))
    return output


def apply_lstm_in_chunks(conv, h, chunks):
    """Applies a SAGEConv with LSTM aggregation to each of `chunks`."""
    output = torch.empty_like(h)
    for nodes, edges in chunks:
        output[nodes] = conv((h, h[nodes]), edges)
    return output


def split_by_degree(pointers, sources, chunk_size):
    """Yields (nodes, incoming edges) for chunks of nodes with similar degrees, to minimize LSTM padding."""
    for nodes in pointers.diff().argsort().split(chunk_size):
        neighbor_lists = [sources[pointers[node] : pointers[node + 1]] for node in nodes.tolist()]
        targets = torch.arange(len(nodes)).repeat_interleave(pointers[nodes + 1] - pointers[nodes])
        yield nodes, torch.stack([torch.cat(neighbor_lists), targets])


def _prepare_full_graph(model_name, pointers, sources):
    """Returns the two layers, and a function (conv, h) that applies one of them to the full graph."""
    nodes = torch.arange(len(pointers) - 1)
    targets = nodes.repeat_interleave(pointers.diff())
    convs = create_convs(model_name)
    if model_name == "gat":
        return convs, partial(apply_gat_in_chunks, pointers=pointers, sources=sources, targets=targets)
    if model_name in ("gatv2", "sage-lstm"):
        apply_conv = apply_gatv2_in_chunks if model_name == "gatv2" else apply_lstm_in_chunks
        return convs, partial(apply_conv, chunks=list(split_by_degree(pointers, sources, 256)))
    if model_name in ("gcn", "sage-gcn"):  # the matrix contains the self-loops and any norms
        targets, order = torch.cat([targets, nodes]).sort(stable=True)
        sources = torch.cat([sources, nodes])[order]
        if model_name == "gcn":
            convs = [GCNConv(128, 128, normalize=False).eval() for _ in convs]
        else:
            convs = [SAGEConv(128, 128, root_weight=False).eval() for _ in convs]
    matrix = to_csr(sources, targets, (len(nodes), len(nodes)))
    return convs, lambda conv, h: conv(h, matrix)


def time_full_graph(arrays, model_name):
    """Returns the seconds to embed all stored nodes, excluding the preparation of the edges.

    The edges are exactly those that nodekin aggregates: at most 64 into each node.
    """
    x = torch.from_numpy(arrays["x"][: int(arrays["stored"])])
    pointers, sources = (torch.from_numpy(arrays[name]) for name in ("capped_pointers", "capped_sources"))
    convs, apply_conv = _prepare_full_graph(model_name, pointers, sources)

    def embed_graph(_):
        apply_conv(convs[1], apply_conv(convs[0], x).relu_())

    start = time.perf_counter()
    embed_graph(None)
    first_seconds = time.perf_counter() - start
    return {"whole": first_seconds if first_seconds > 10 else measure_median(embed_graph, range(3))}


def time_training_step(arrays, model_name):
    """Returns the seconds of a training step of the same size as nodekin's.

    A step has 512 query nodes and 2,816 candidates, fan-outs of 20 and 5, and one softmax.
    """
    query_count, batch_size = 512, 3328
    node_count = int(arrays["stored"])
    x = torch.from_numpy(arrays["x"][:node_count])
    pointers = torch.from_numpy(arrays["pointers"][: node_count + 1])
    sources = torch.from_numpy(arrays["sources"][: pointers[-1]])
    edges = torch.stack([sources, torch.arange(node_count).repeat_interleave(pointers.diff())])
    # The first 2,304 seeds of each batch are sampled in proportion to degree, and the others uniformly.
    degree_samples = edges[0, torch.randint(edges.shape[1], (50 * batch_size,))]
    uniform_samples = torch.randint(node_count, (len(degree_samples),))
    seeds = torch.where(
        torch.arange(len(degree_samples)) % batch_size < 2304, degree_samples, uniform_samples
    )
    loader = iter(NeighborLoader(Data(x, edges), [20, 5], seeds, batch_size=batch_size, is_sorted=True))
    convs = torch.nn.ModuleList(create_convs(model_name)).train()
    optimizer = torch.optim.Adam(convs.parameters(), fused=True)

    def run_step(_):
        batch = next(loader)
        h = batch.x
        for hop_count, conv in zip((2, 1), convs):
            target_count = sum(batch.num_sampled_nodes[:hop_count])
            edge_count = sum(batch.num_sampled_edges[:hop_count])
            h = conv((h, h[:target_count]), batch.edge_index[:, :edge_count])
            h = h.relu() if hop_count == 2 else h
        optimizer.zero_grad()
        scores = h[:query_count] @ h[query_count:].T
        torch.nn.functional.cross_entropy(scores, torch.arange(query_count)).backward()
        optimizer.step()

    return {"step": measure_median(run_step, range(40))}


JOBS = {"new": time_unseen_nodes, "whole": time_full_graph, "train": time_training_step}

if __name__ == "__main__":
    graph_path, model_name, job_name, thread_count = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.set_num_threads(int(thread_count))
    with torch.inference_mode(job_name != "train"):
        print(json.dumps(JOBS[job_name](np.load(graph_path), model_name)))
