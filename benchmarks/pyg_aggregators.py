"""Implements the GraphSAGE recipes with PyG's layers: the same sizes, losses, steps and epoch selection."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import SAGEConv
from torch_geometric.nn.aggr import LSTMAggregation
from torch_geometric.utils import degree, index_sort, subgraph, to_undirected

BATCH_SIZE = 512


class MaskedLstmAggregation(LSTMAggregation):
    """Returns the LSTM output at each node's last neighbor. PyG's includes padding, which lowers accuracy."""

    def forward(self, x, index, ptr=None, dim_size=None, dim=-2):
        x, is_present = self.to_dense_batch(x, index, ptr, dim_size, dim)
        neighbor_counts = is_present.sum(1)
        return self.lstm(x)[0][torch.arange(len(x)), neighbor_counts - 1] * neighbor_counts.sign()[:, None]


CONV_FACTORIES = {
    "sage": lambda: SAGEConv(128, 128),
    "sage-gcn": lambda: SAGEConv(128, 128, root_weight=False),
    "sage-pool": lambda: SAGEConv(128, 128, aggr="max", project=True),
    "sage-lstm": lambda: SAGEConv(128, 128, aggr=MaskedLstmAggregation(128, 128)),
}


class SageNetwork(nn.Module):
    """Two GraphSAGE layers with neighbor sampling, and a linear classification head."""

    def __init__(self, model_name, dropout, class_count):
        super().__init__()
        self.convs = nn.ModuleList(CONV_FACTORIES[model_name]() for _ in range(2))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(128, class_count))
        self.dropout = nn.Dropout(dropout)
        self.has_self_loops = model_name == "sage-gcn"

    def forward(self, x, edges, seeds):
        """Returns the embeddings of `seeds`. Each layer computes only the nodes that the next one needs."""
        sources, targets = self._sample_edges(edges, seeds, 25, len(x))
        hop_nodes, positions = torch.cat([seeds, sources]).unique(return_inverse=True)
        x = self.dropout(x)
        h = self.convs[0]((x, x[hop_nodes]), self._sample_edges(edges, hop_nodes, 10, len(x)))
        h = self.dropout(functional.normalize(h.relu()))
        seed_edges = torch.stack([positions[len(seeds) :], targets])
        return functional.normalize(self.convs[1]((h, h[positions[: len(seeds)]]), seed_edges))

    def _sample_edges(self, edges, nodes, fanout, node_count):
        """Samples edges into the distinct `nodes`, sorted by target. Targets are positions in `nodes`."""
        positions = torch.arange(len(nodes), device=nodes.device)
        position_by_node = nodes.new_full((node_count,), -1)
        position_by_node[nodes] = positions
        edges = torch.stack([edges[0], position_by_node[edges[1]]])
        edges = edges[:, edges[1] >= 0]
        edges = edges[:, torch.randperm(edges.shape[1], device=edges.device)]
        edges = edges[:, index_sort(edges[1], stable=True)[1]]
        degrees = degree(edges[1], len(nodes), torch.long)
        ranks = torch.arange(edges.shape[1], device=edges.device) - (degrees.cumsum(0) - degrees)[edges[1]]
        edges = edges[:, ranks < (fanout if self.training else 64)]
        return torch.cat([edges, torch.stack([nodes, positions])], dim=1) if self.has_self_loops else edges


def train_and_predict_nodes(dataset, task, model, seed, device):
    """Trains without the test nodes, and returns every node's embedding, or its class scores for "label"."""
    torch.manual_seed(seed)
    x, labels, edge_index = (
        torch.from_numpy(array).to(device) for array in (dataset.x, dataset.labels, dataset.edge_index)
    )
    is_train, is_validation, is_test = (
        torch.from_numpy(dataset.splits == name).to(device) for name in ("train", "val", "test")
    )
    edges, is_visible = to_undirected(edge_index), ~is_test
    network = SageNetwork(model, 0.5 if task == "label" else 0.0, int(labels.max()) + 1).to(device)
    visible_edges = subgraph(is_visible, edges, relabel_nodes=True, num_nodes=len(x))[0]
    if task == "walk":
        _train_on_walks(network, x[is_visible], visible_edges)
    else:
        split_masks = is_train[is_visible], is_validation[is_visible]
        _train_on_labels(network, x[is_visible], visible_edges, labels[is_visible], *split_masks)
    with torch.no_grad():
        embeddings = network.eval()(x, edges, torch.arange(len(x), device=device))
        return (network.head(embeddings) if task == "label" else embeddings).cpu().numpy()


def _train_on_labels(network, x, edges, labels, is_train, is_validation):
    """Trains for 20 epochs, and keeps the weights of the last epoch with the best validation accuracy."""
    optimizer = torch.optim.Adam(network.parameters(), 0.005, weight_decay=0.0005)
    training_nodes, validation_nodes = is_train.nonzero()[:, 0], is_validation.nonzero()[:, 0]
    batch_count = math.ceil(len(training_nodes) / BATCH_SIZE)
    best_correct_count, best_state = -1, None
    for _ in range(20):
        network.train()
        for batch in training_nodes[torch.randperm(len(training_nodes))].tensor_split(batch_count):
            optimizer.zero_grad()
            functional.cross_entropy(network.head(network(x, edges, batch)), labels[batch]).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            predictions = network.head(network(x, edges, validation_nodes)).argmax(1)
        correct_count = (predictions == labels[validation_nodes]).sum().item()
        if correct_count >= best_correct_count:
            best_correct_count, best_state = correct_count, copy.deepcopy(network.state_dict())
    network.load_state_dict(best_state)


def _train_on_walks(network, x, edges):
    """Trains for 100 steps on the ends of random walks of 1 to 5 steps, with 20 negative samples each."""
    optimizer = torch.optim.Adam(network.parameters(), 0.001)
    degrees = degree(edges[0], len(x), torch.long)
    edge_offsets = degrees.cumsum(0) - degrees
    for _ in range(100):
        end_nodes = start_nodes = torch.multinomial((degrees > 0).float(), BATCH_SIZE)
        walk_lengths = torch.randint_like(start_nodes, 1, 6)
        for step in range(5):
            offsets = (torch.rand(BATCH_SIZE, device=x.device) * degrees[end_nodes]).long()
            end_nodes = torch.where(
                walk_lengths > step, edges[1, edge_offsets[end_nodes] + offsets], end_nodes
            )
        negative_nodes = torch.multinomial(degrees**0.75, 256, replacement=True)
        seeds, positions = torch.cat([start_nodes, end_nodes, negative_nodes]).unique(return_inverse=True)
        start_rows, end_rows, negative_rows = network(x, edges, seeds)[positions].split(BATCH_SIZE)
        positive_terms = functional.logsigmoid((start_rows * end_rows).sum(1)) * (start_nodes != end_nodes)
        negative_indexes = torch.randint(len(negative_nodes), (BATCH_SIZE, 20), device=x.device)
        negative_terms = functional.logsigmoid(-(start_rows @ negative_rows.T).gather(1, negative_indexes))
        optimizer.zero_grad()
        (-(positive_terms + negative_terms.sum(1)).mean()).backward()
        optimizer.step()
