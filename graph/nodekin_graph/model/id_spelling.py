"""Matches the two formats of an integer id, such as `1.0` and `1`, between a store and a model."""

import re

import numpy as np

from nodekin_graph.graph import Graph
from nodekin_graph.ids import pack_ids
from nodekin_graph.model.directory import Model

FLOAT_ID_PATTERN = r"^\s*-?(0|[1-9]\d*)\.0+\s*$"


def _swap_id_formats(ids: list[str]) -> list[str]:
    """Returns `1` for `1.0`, and `1.0` for `1`."""
    return [
        node_id.partition(".")[0] if re.match(FLOAT_ID_PATTERN, node_id) else f"{node_id}.0"
        for node_id in ids
    ]


def adopt_id_spelling(model: Model, graph: Graph) -> None:
    """Moves the model's learned vector of `1` to the node `1.0` of `graph`, or the reverse.

    Like `Model.erase_vectors`, it changes the model in memory and in any later `copy_to`.
    """
    hashes = graph.ids.hashes[: graph.count]
    for node_vectors in filter(None, [model.assets.known, model.assets.basis]):
        unseen_nodes = np.flatnonzero(~node_vectors.contains_hashes(hashes))
        swapped_ids = _swap_id_formats(graph.ids.get_ids(unseen_nodes))
        swapped_hashes = graph.ids.compute_hashes(pack_ids(swapped_ids), graph.ids.types[unseen_nodes])
        is_match = node_vectors.contains_hashes(swapped_hashes) & ~np.isin(swapped_hashes, hashes)
        if not is_match.any():
            continue
        node_vectors.hashes[np.searchsorted(node_vectors.hashes, swapped_hashes[is_match])] = hashes[
            unseen_nodes[is_match]
        ]
        order = np.argsort(node_vectors.hashes)
        node_vectors.hashes[:] = node_vectors.hashes[order]
        node_vectors.vectors[:] = node_vectors.vectors[order]
        # A tombstone does not match the other format of a deleted id, so erase every node outside the graph.
        if len(graph.tombstones.hashes):
            node_vectors.erase_vectors(np.setdiff1d(node_vectors.hashes, hashes))
