"""Embeds stored nodes of a temporal model with further events that are not stored."""

import numpy as np

from nodekin_graph.adjacency import Adjacency
from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.blocks import Block, BlockOptions, NeighborLists, iterate_blocks
from nodekin_graph.temporal.memory import Timeline


def embed_sessions(
    timeline: Timeline, table: FloatArray, nodes: IndexArray, sessions: Adjacency, time: float | None
) -> FloatArray:
    """Returns the embeddings of the stored `nodes` at `time`, by default the present.

    Node i keeps its memory and its latest events. Each neighbor in list i of `sessions` counts as a further
    event just before `time`. `table` has every node's row, without memory.
    """
    manifest, time = timeline.manifest, timeline.history.now if time is None else time
    embeddings = np.empty((len(nodes), manifest.architecture.dim), np.float32)
    options = BlockOptions(manifest.channels)  # the channels after the slots, such as the ages, remain 0
    for positions, session in iterate_blocks(NeighborLists(sessions), np.arange(len(nodes)), options):
        events = timeline.gather_events(nodes[positions], np.full(len(positions), time))
        block_nodes = np.hstack([events.nodes, session.neighbors])
        versions = timeline.find_versions(block_nodes.ravel(), np.full(block_nodes.size, time))
        rows = timeline.gather_rows(table, block_nodes.ravel(), versions)
        row_indexes = np.arange(block_nodes.size).reshape(block_nodes.shape)
        weights = np.concatenate([events.weights, session.weights], axis=2)
        block = Block(row_indexes[:, 1:].copy(), weights, np.zeros((len(positions), 1), np.float32))
        embeddings[positions] = timeline.backend.compute_next_rows(
            len(manifest.row_widths) - 1, rows, row_indexes[:, 0].copy(), block
        )
    return embeddings
