"""Computes the aggregation weight of each neighbor of a node."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.backends.onnx.cpu import get_weights_file_name
from nodekin_graph.blocks import Block
from nodekin_graph.embedder import Embedder, GraphView
from nodekin_graph.errors import InputError, StateError, quote_value
from nodekin_graph.finite import validate_finite
from nodekin_server.commands import NodeBatch
from nodekin_server.engine.embed import Engine

MAX_ENTRIES = 5_000_000
_SELF_SLOT = -1
_NO_EDGE_SLOT = -2  # for a member of an attention set that is not a direct neighbor


class Explanations(NamedTuple):
    """The entries of all targets, concatenated in target order. A target's first entry is its self entry."""

    counts: list[int]
    ids: list[str]
    types: list[str]
    relations: list[str]
    weights: list[FloatArray]  # for each layer: [entries, heads]


class _Entries(NamedTuple):
    target_positions: IndexArray
    nodes: IndexArray  # a stored node's index, or -1 - r for row r of the request
    slots: IndexArray
    weights: list[FloatArray]  # for each layer: [entries, heads]


def explain_nodes(
    engine: Engine, nodes: NodeBatch, targets: IndexArray | None, skip_unknown: bool
) -> Explanations:
    """Returns the neighbor weights of the rows in `targets`, or of all rows if it is None.

    If the engine has a state, the caller must hold its lock.
    """
    embedder, state, row_count = engine.embedder, engine.state, len(nodes.types)
    if any(get_weights_file_name(layer) not in embedder.manifest.files for layer in range(embedder.layers)):
        raise StateError(
            f"the model {quote_value(embedder.manifest.architecture.model)} cannot be explained, because its "
            "layers compute no neighbor weights; use a model such as gat or sage"
        )
    if nodes.stored is not None and (is_stored_row := nodes.stored[nodes.neighbors.rows]).any():
        raise InputError(
            f"row {nodes.neighbors.rows[is_stored_row][0]} is a stored node with additional neighbors "
            "(`Ref.with_neighbors`), which `explain` does not support; pass a plain Ref or a Node"
        )
    targets = np.arange(row_count) if targets is None else targets
    stored_nodes = engine.find_stored_nodes(nodes, skip_unknown)[targets]
    unseen_positions, stored_positions = np.flatnonzero(stored_nodes < 0), np.flatnonzero(stored_nodes >= 0)
    entry_groups = []
    if len(unseen_positions):
        rows = targets[unseen_positions]
        subgraph = engine.build_subgraph(nodes, engine.resolve_links(nodes, skip_unknown), rows)
        tables = islice(subgraph.tables, embedder.layers)
        entries = _compute_entries(embedder, subgraph.view, tables, rows, unseen_positions)
        node_by_table_row = np.concatenate([-1 - np.arange(row_count), subgraph.stored_nodes])
        entry_groups.append(entries._replace(nodes=node_by_table_row[entries.nodes]))
    if state and len(stored_positions):
        rows = stored_nodes[stored_positions]
        entry_groups.append(_compute_entries(embedder, state.view, state.rows[:-1], rows, stored_positions))
    if not entry_groups:
        return Explanations([], [], [], [], [])
    return _to_explanations(engine, nodes, targets, _merge_entries(entry_groups))


def _compute_entries(
    embedder: Embedder,
    view: GraphView,
    tables: Iterable[FloatArray],
    nodes: IndexArray,
    target_positions: IndexArray,
) -> _Entries:
    """Returns the entries of `nodes`, with neighbors as indexes into the view.

    The weight of a self-edge is added to the self entry. A neighbor that is not aggregated has no entry.
    """
    max_neighbor_count = embedder.neighborhood.neighbor_limit if view.is_stored else MAX_ENTRIES
    if (entry_count := np.minimum(view.adjacency.lengths[nodes], max_neighbor_count).sum()) > MAX_ENTRIES:
        raise InputError(
            f"the nodes have {entry_count} neighbors, but a reply can explain at most {MAX_ENTRIES}; "
            "request fewer nodes at a time"
        )
    layer_weights = []
    for layer, table in enumerate(tables):
        keys, weights = [], []
        for positions, block in embedder.iterate_blocks(layer, view, nodes):
            block_nodes = nodes[positions]
            block_keys, is_entry = _build_entry_keys(
                block, block_nodes, target_positions[positions], embedder.manifest.schema.slot_count
            )
            block_weights = embedder.backend.compute_neighbor_weights(layer, table, block_nodes, block)
            keys.append(block_keys[is_entry])
            weights.append(block_weights.transpose(0, 2, 1)[is_entry])
        distinct_keys, key_indexes = np.unique(np.concatenate(keys), axis=0, return_inverse=True)
        weight_sums = np.zeros((len(distinct_keys), weights[0].shape[1]), np.float32)
        np.add.at(weight_sums, key_indexes, validate_finite(np.concatenate(weights)))
        layer_weights.append(weight_sums)
    entry_positions, slots, neighbors = distinct_keys.T  # the keys are the same at every layer
    return _Entries(entry_positions, neighbors, slots, layer_weights)


def _build_entry_keys(
    block: Block, nodes: IndexArray, target_positions: IndexArray, slot_count: int
) -> tuple[IndexArray, BoolArray]:
    """Returns [B, 1 + W, 3] keys of (target position, slot, neighbor), and a mask that excludes padding.

    Column 0 is the node itself.
    """
    pad_widths = ((0, 0), (1, 0))
    neighbors = np.column_stack([nodes, block.neighbors])
    edge_weights = block.weights[:, :slot_count]
    slots = np.where(edge_weights.any(axis=1), edge_weights.argmax(axis=1), _NO_EDGE_SLOT)
    slots = np.where(neighbors == nodes[:, None], _SELF_SLOT, np.pad(slots, pad_widths))
    is_entry = np.pad(block.weights.any(axis=1), pad_widths, constant_values=True)
    return np.stack(np.broadcast_arrays(target_positions[:, None], slots, neighbors), axis=2), is_entry


def _merge_entries(entry_groups: list[_Entries]) -> _Entries:
    """Returns all entries, sorted by target. A target's self entry is first, then descending mean weight."""
    target_positions = np.concatenate([group.target_positions for group in entry_groups])
    nodes = np.concatenate([group.nodes for group in entry_groups])
    slots = np.concatenate([group.slots for group in entry_groups])
    layer_weights = [np.concatenate(weights) for weights in zip(*(group.weights for group in entry_groups))]
    total_weights = np.sum([weights.mean(axis=1) for weights in layer_weights], axis=0)
    order = np.lexsort((-total_weights, slots != _SELF_SLOT, target_positions))
    return _Entries(
        target_positions[order], nodes[order], slots[order], [weights[order] for weights in layer_weights]
    )


def _to_explanations(
    engine: Engine, nodes: NodeBatch, targets: IndexArray, entries: _Entries
) -> Explanations:
    """Replaces the indexes in `entries` with ids, type names and relation names."""
    schema, state = engine.schema, engine.state
    rows = np.maximum(-1 - entries.nodes, -1)  # a stored node gets a placeholder, which is overwritten below
    ids = np.array(nodes.ids or [""] * len(nodes.types), object)[rows]
    types = nodes.types[rows]
    if state:
        is_stored = entries.nodes >= 0
        ids[is_stored] = state.graph.ids.get_ids(entries.nodes[is_stored])
        types[is_stored] = state.graph.ids.types[entries.nodes[is_stored]]
    target_types = nodes.types[targets[entries.target_positions]]
    relations = schema.channel_relations[schema.channel_by_slot[target_types, np.maximum(entries.slots, 0)]]
    relation_names = np.array([*(relation.name for relation in schema.relations), ""], object)
    return Explanations(
        np.bincount(entries.target_positions).tolist(),
        ids.tolist(),
        [schema.type_names[type_index] for type_index in types.tolist()],
        relation_names[np.where(entries.slots < 0, -1, relations)].tolist(),
        entries.weights,
    )
