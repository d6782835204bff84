"""A layer's forward pass with gradients, in the same padded blocks that serving uses."""

import numpy as np
import torch
from torch import Tensor

from nodekin_graph.arrays import Array
from nodekin_graph.blocks import BlockOptions, NeighborLists, iterate_blocks
from nodekin_graph.neighbor_order import sort_neighbors
from nodekin_models.network import Network
from nodekin_models.training.gather import SharedTable

GPU_BLOCK_ENTRIES = 1 << 20  # a GPU is fastest with few, large blocks


def to_device(array: Array, device: torch.device) -> Tensor:
    """Returns `array` as a tensor on `device`. On the CPU, both use the same memory."""
    return torch.from_numpy(array).to(device)


def run_layer(
    network: Network,
    layer_index: int,
    self_rows: Tensor,
    table: Tensor,
    neighbor_lists: NeighborLists,
    degrees: Tensor,
    rng: np.random.Generator,
    skip_self: bool = False,
) -> Tensor:
    """Returns the next rows of the nodes whose current rows are `self_rows`.

    Node i aggregates the rows of `table` in list i. A layer that depends on the neighbor order gets a
    random one.
    """
    layer, device = network.layers[layer_index], self_rows.device
    entry_count = GPU_BLOCK_ENTRIES if self_rows.is_cuda else layer.training_entries
    options = BlockOptions(
        layer.shape.slots, skip_self=skip_self, block_entries=entry_count, block_padding=entry_count // 8
    )
    self_table = SharedTable(self_rows)
    neighbor_table = SharedTable(table)
    sort_keys = rng.integers(2**64, size=len(table), dtype=np.uint64) if layer.reads_in_order else None
    outputs, node_order = [], []
    for nodes, block in iterate_blocks(neighbor_lists, np.arange(len(self_rows)), options):
        if sort_keys is not None:
            block = sort_neighbors(block, sort_keys, layer.shape.slots)
        indices, neighbors, weights = (
            to_device(array, device) for array in (nodes, block.neighbors, block.weights)
        )
        outputs.append(
            network.compute_next_rows(
                layer_index, self_table[indices], neighbor_table[neighbors], weights, degrees[indices]
            )
        )
        node_order.append(nodes)
    if len(outputs) == 1:
        return outputs[0]
    return SharedTable(torch.cat(outputs))[to_device(np.argsort(np.concatenate(node_order)), device)]
