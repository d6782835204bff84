"""A reference implementation: a network's weights in PyG's layers, run on an edge list."""

import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path
from torch.nn.functional import gelu
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv
from torch_geometric.nn.aggr import LSTMAggregation
from torch_geometric.utils import add_self_loops, remove_self_loops

from nodekin_graph.ids import hash_ids
from nodekin_graph.model.config import DEGREE_LEVELS


def _load_weights(module, weights):
    module.load_state_dict(weights)
    return module.eval()


def _convert_sage(layer, input_width, output_width):
    root_matrix, neighbor_matrix = layer.maps.weights
    weights = {"lin_l.weight": neighbor_matrix.T, "lin_l.bias": layer.bias, "lin_r.weight": root_matrix.T}
    return _load_weights(SAGEConv(input_width, output_width), weights)


def _convert_sage_gcn(layer, input_width, output_width):
    conv = _convert_sage(layer, input_width, output_width)
    conv.lin_l.weight.data, conv.lin_r.weight.data = conv.lin_r.weight.data, conv.lin_l.weight.data
    return lambda h, edges: conv(h, add_self_loops(remove_self_loops(edges)[0], num_nodes=len(h))[0])


def _get_sage_linear_weights(layer):
    return {
        "lin_l.weight": layer.neighbors.weight,
        "lin_l.bias": layer.own.bias,
        "lin_r.weight": layer.own.weight,
    }


def _convert_sage_pool(layer, input_width, output_width):
    weights = _get_sage_linear_weights(layer) | {"lin.weight": layer.pool.weight, "lin.bias": layer.pool.bias}
    return _load_weights(SAGEConv(input_width, output_width, aggr="max", project=True), weights)


class UnpaddedLstm(LSTMAggregation):
    """Aggregates each node in a separate batch, because PyG's LSTM also consumes a batch's padding."""

    def forward(self, x, index, ptr=None, dim_size=None, dim=-2):
        output = torch.zeros(dim_size, self.out_channels)
        for node in index.unique():
            output[node] = super().forward(x[index == node], index[index == node] * 0, dim_size=1)[0]
        return output


def _convert_sage_lstm(layer, input_width, output_width):
    conv = SAGEConv(input_width, output_width, aggr=UnpaddedLstm(input_width, input_width))
    lstm_weights = {f"aggr_module.lstm.{name}": tensor for name, tensor in layer.lstm.state_dict().items()}
    return _load_weights(conv, _get_sage_linear_weights(layer) | lstm_weights)


def _convert_gcn(layer, input_width, output_width):
    matrix, residual = layer.maps.weights
    conv = _load_weights(GCNConv(input_width, output_width), {"lin.weight": matrix.T, "bias": layer.bias})
    return lambda h, edges: conv(h, edges) + h @ residual


def _convert_gat(layer, input_width, output_width):
    conv = GATConv(input_width, layer.per_head, layer.shape.heads, concat=not layer.shape.last, residual=True)
    projection, residual = layer.maps.weights
    weights = {
        "lin.weight": projection.T,
        "att_src": layer.source[None],
        "att_dst": layer.target[None],
        "res.weight": residual.T,
        "bias": layer.bias,
    }
    return _load_weights(conv, weights)


def _convert_gatv2(layer, input_width, output_width):
    conv = GATv2Conv(
        input_width, layer.per_head, layer.shape.heads, concat=not layer.shape.last, residual=True
    )
    target_weight, residual_weight = layer.own.weight.tensor_split([-output_width])
    target_bias, residual_bias = layer.own.bias.tensor_split([-output_width])
    weights = {
        "lin_l.weight": layer.source.weight,
        "lin_l.bias": layer.source.bias,
        "att": layer.scorers[None],
        "lin_r.weight": target_weight,
        "lin_r.bias": target_bias,
        "res.weight": residual_weight,
        "bias": layer.bias + residual_bias,
    }
    return _load_weights(conv, weights)


def to_multihead_attention(attention):
    """Returns torch's module with the same weights, and a random key bias, which the softmax cancels."""
    module = torch.nn.MultiheadAttention(attention.shape.inputs, attention.shape.heads, batch_first=True)
    key_bias = torch.randn(attention.shape.inputs)
    weights = {
        "in_proj_weight": torch.cat([attention.query.weight, attention.key.weight, attention.value.weight]),
        "in_proj_bias": torch.cat([attention.query.bias, key_bias, attention.value.bias]),
    }
    output_weights = {f"out_proj.{name}": tensor for name, tensor in attention.out.state_dict().items()}
    return _load_weights(module, weights | output_weights)


def _compute_distances(node_count, edges):
    """Returns scipy's [destinations, sources] hop counts, which are infinite where there is no path."""
    matrix = np.zeros((node_count, node_count))
    matrix[edges[1], edges[0]] = 1
    return torch.tensor(shortest_path(matrix, unweighted=True))


def _convert_gps(layer, input_width, output_width):
    """Converts a layer without norms. A node attends to all reachable nodes, which GPSConv cannot express."""

    def run_layer(h, edges):
        is_unreachable = _compute_distances(len(h), edges).isinf()
        attention_output = to_multihead_attention(layer.attention)(h, h, h, attn_mask=is_unreachable)[0]
        combined_state = to_pyg_layer(layer.local)(h, edges) + attention_output + 2 * h
        return combined_state + layer.narrow(layer.widen(combined_state).relu())

    return run_layer


def _convert_graphormer(layer, input_width, output_width):
    """Converts a layer without norms, for one unweighted relation."""

    def run_layer(h, edges, return_attention_weights=False):
        distances = _compute_distances(len(h), edges)
        biases = layer.by_distance[distances.clamp(max=16).long()]
        biases = biases + (distances > 0)[..., None] * layer.by_path[:, 0]
        biases = biases.masked_fill(distances.isinf()[..., None], -torch.inf).permute(2, 0, 1)
        attention = to_multihead_attention(layer.attention)
        attention_output, weights = attention(h, h, h, attn_mask=biases, average_attn_weights=False)
        state = layer.gain * h + attention_output
        return weights if return_attention_weights else state + layer.narrow(gelu(layer.widen(state)))

    return run_layer


_CONVERTERS = {  # by the layer's class name in lower case
    "sage": _convert_sage,
    "sagegcn": _convert_sage_gcn,
    "sagepool": _convert_sage_pool,
    "sagelstm": _convert_sage_lstm,
    "gcn": _convert_gcn,
    "gat": _convert_gat,
    "gatv2": _convert_gatv2,
    "gps": _convert_gps,
    "graphormer": _convert_graphormer,
}


@torch.no_grad()
def to_pyg_layer(layer):
    """Returns an equivalent function of the node states and an edge index."""
    return _CONVERTERS[type(layer).__name__.lower()](layer, layer.shape.inputs, layer.shape.outputs)


def build_edge_index(ids, links):
    """Returns the links as an edge index, sorted by the hashes of their sources, as an LSTM reads them."""
    index_by_id = {node_id: index for index, node_id in enumerate(ids)}
    hashes = hash_ids(ids, np.zeros(len(ids), np.uint8), ("node",))
    pairs = [[index_by_id[node_id] for node_id in link] for link in links]
    pairs.sort(key=lambda pair: hashes[pair[0]])
    return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T


@torch.no_grad()
def compute_pyg_states(fixture, x, links, degrees=None):
    """Returns each layer's input, and then the embeddings.

    `x` maps ids to vectors, and `degrees` overrides some degrees by id. In a link (a, b), b aggregates a.
    """
    network, manifest = fixture.network, fixture.model.manifest
    edges = build_edge_index(list(x), links)
    counted_edges = remove_self_loops(edges)[0] if manifest.sends_degree else edges
    edge_counts = counted_edges[1].bincount(minlength=len(x)).tolist()
    node_degrees = [(degrees or {}).get(node_id, edge_count) for node_id, edge_count in zip(x, edge_counts)]
    input_map, *hidden_gates, output_gate = (steps[0] for steps in network.between)
    states = [_compute_input_states(manifest, input_map, x, node_degrees)]
    for layer, gate in zip(network.layers, hidden_gates):
        gains, terms = (
            torch.stack([increments[: degree.bit_length()].sum(0) for degree in node_degrees])
            for increments in (gate.gains, gate.terms)
        )
        h = to_pyg_layer(layer)(states[-1], edges) * gains.exp() + terms
        states.append(torch.where(h > 0, h, h * gate.slopes))
    log_degrees = np.log2(np.add(node_degrees, 1))
    gains = _interpolate_cumulative_sum(output_gate.gains, log_degrees)
    terms = _interpolate_cumulative_sum(output_gate.terms, log_degrees)
    outputs = to_pyg_layer(network.layers[-1])(states[-1], edges)
    return [*states, outputs * gains.exp() + terms - output_gate.terms[0]]


def _compute_input_states(manifest, input_map, x, degrees):
    encoder, structure = manifest.encoders[0][0], manifest.structure
    features = (np.array(list(x.values())) - encoder.centers) / encoder.scales
    inputs = np.hstack([np.ones((len(x), 1)), features])
    states = torch.tensor(inputs, dtype=torch.float32) @ input_map.weights
    if structure.encodings:  # the degree encoding of a Graphormer
        levels = (np.array(degrees)[:, None] >= DEGREE_LEVELS).astype(float)
        encodings = torch.tensor(
            np.arcsinh((levels - structure.centers) / structure.scales), dtype=torch.float32
        )
        states += encodings @ input_map.by_encoding / len(DEGREE_LEVELS) ** 0.5
    return states


def _interpolate_cumulative_sum(increments, positions):
    """Returns the cumulative sum of the rows of `increments`, linearly interpolated at `positions`."""
    sums = np.vstack([np.zeros(increments.shape[1]), increments.cumsum(0)])
    columns = [np.interp(positions, range(len(sums)), column) for column in sums.T]
    return torch.tensor(np.array(columns).T, dtype=torch.float32)


def embed_with_pyg(fixture, x, links, degrees=None):
    """Returns the embeddings of `compute_pyg_states` by id."""
    return dict(zip(x, compute_pyg_states(fixture, x, links, degrees)[-1].numpy()))


def add_reverse_edges(edges):
    """Returns the distinct edges in both directions, sorted."""
    return sorted({*edges, *((target, source) for source, target in edges)})
