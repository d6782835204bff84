"""Trains PyG's GPSConv with its authors' settings for molecules: GIN, batch norm, random-walk encodings."""

import time

import numpy as np
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, GPSConv, global_mean_pool
from torch_geometric.transforms import AddRandomWalkPE

WIDTH = 64
LAYER_COUNT = 3
WALK_STEPS = 16


class GpsClassifier(nn.Module):
    """Classifies graphs whose nodes have one categorical feature."""

    def __init__(self, category_count, class_count):
        super().__init__()
        self.category_embedding = nn.Embedding(category_count, WIDTH)
        self.head = nn.Linear(WIDTH, class_count)
        self.walk_encoder = nn.Sequential(nn.BatchNorm1d(WALK_STEPS), nn.Linear(WALK_STEPS, WIDTH))
        mlps = [
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(LAYER_COUNT)
        ]
        self.convs = nn.ModuleList(GPSConv(WIDTH, GINConv(mlp), heads=4) for mlp in mlps)

    def forward(self, batch):
        h = self.category_embedding(batch.x) + self.walk_encoder(batch.random_walk_pe)
        for conv in self.convs:
            h = conv(h, batch.edge_index, batch.batch)
        return self.head(global_mean_pool(h, batch.batch))


@torch.no_grad()
def _compute_accuracy(network, loader):
    return torch.cat([network(batch).argmax(1) == batch.y for batch in loader]).float().mean().item()


def train_and_score_gps(graphs, classes, splits, epoch_count):
    """Returns the test and validation accuracy at the best validation epoch, and the total seconds.

    Each of `graphs` is (node categories, edge index). `classes` and `splits` have one value per graph.
    """
    torch.manual_seed(0)
    start = time.perf_counter()
    add_encoding = AddRandomWalkPE(WALK_STEPS)
    samples = [
        add_encoding(Data(torch.tensor(x).long(), torch.tensor(edge_index), y=int(y)))
        for (x, edge_index), y in zip(graphs, classes)
    ]
    loaders = {
        name: DataLoader(
            [samples[index] for index in np.flatnonzero(splits == name)], 32, shuffle=name == "train"
        )
        for name in ("train", "val", "test")
    }
    network = GpsClassifier(1 + max(int(sample.x.max()) for sample in samples), 1 + classes.max())
    optimizer = torch.optim.AdamW(network.parameters(), 0.002, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epoch_count)
    test_accuracy = best_validation_accuracy = 0
    for _ in range(epoch_count):
        network.train()
        for batch in loaders["train"]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(batch), batch.y).backward()
            optimizer.step()
        scheduler.step()
        network.eval()
        if (validation_accuracy := _compute_accuracy(network, loaders["val"])) >= best_validation_accuracy:
            best_validation_accuracy = validation_accuracy
            test_accuracy = _compute_accuracy(network, loaders["test"])
    return test_accuracy, best_validation_accuracy, time.perf_counter() - start
