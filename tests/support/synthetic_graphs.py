"""Synthetic graphs with a planted structure, so that the correct predictions are known."""

import numpy as np
import pyarrow.parquet as pq

from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.loader import load_graph
from tests.support.fixtures import write_csv, write_plain_tables

GROUP_COUNT, ITEM_COUNT, USER_COUNT = 10, 400, 400
RING_SIZE = 41
RING_SKIPS = [2, 3, 4, 5, 6, 9, 11, 12, 13, 16]


def write_planted_shop(directory, seed=0, shuffled=False, **options):
    """Writes the tables of a shop in which each user buys within one of ten groups.

    Item i is in group i % 10, which its `kind` column states. Popularity falls with i // 10.
    With `shuffled`, the item ids in the purchases are permuted.
    """
    directory.mkdir(exist_ok=True)
    rng, weights = np.random.default_rng(seed), 1 / np.arange(2, 2 + ITEM_COUNT // GROUP_COUNT)
    item_numbers = rng.permutation(ITEM_COUNT) if shuffled else np.arange(ITEM_COUNT)
    purchases = [
        (f"u{user}", f"i{item_numbers[rank * GROUP_COUNT + user % GROUP_COUNT]}", rng.integers(10**6))
        for user in range(USER_COUNT)
        for rank in rng.choice(len(weights), 14, replace=False, p=weights / weights.sum())
    ]
    items = [(f"i{item}", f"kind{item % GROUP_COUNT}", _get_split(item)) for item in range(ITEM_COUNT)]
    users = [(f"u{user}", _get_split(user)) for user in range(USER_COUNT)]
    return Tables(
        (
            NodeTable(write_csv(directory / "items.csv", "id,kind,part", items), "item"),
            NodeTable(write_csv(directory / "users.csv", "id,part", users), "user"),
        ),
        (EdgeTable(write_csv(directory / "bought.csv", "user,item,when", purchases), "user", "item"),),
        **{"ignore": ("part",), **options},
    )


def _get_split(node_index):
    return "test" if node_index % 7 == 6 else ""


def write_planted_groups(directory, node_count=300, group_count=10, noise=0.1):
    """Writes and loads a graph of one type, whose edges stay within groups.

    A node's label is its group, and its features are the group, one-hot, plus Gaussian `noise`.
    """
    rng = np.random.default_rng(0)
    features = {
        f"n{node}": np.eye(group_count)[node % group_count] + rng.normal(0, noise, group_count)
        for node in range(node_count)
    }
    edges = [
        (f"n{node}", f"n{rng.integers(node_count // group_count) * group_count + node % group_count}")
        for node in list(range(node_count)) * 8
    ]
    tables = write_plain_tables(directory, features, edges, label="group")
    labels = [f"g{node % group_count}" for node in range(node_count)]
    nodes = pq.read_table(tables.nodes[0].file).append_column("group", [labels])
    pq.write_table(nodes, tables.nodes[0].file)
    return load_graph(tables, with_labels=True)


def write_skip_link_rings(directory, copies=15):
    """Writes the CSL data set (Murphy et al. 2019): rings of 41 nodes, labeled by their skip length.

    Each node is also linked to the node that is `skip_length` steps ahead. Every node has four neighbors,
    so message passing cannot distinguish the ten classes.
    """
    directory.mkdir(parents=True, exist_ok=True)
    rng, nodes, edges = np.random.default_rng(0), [], []
    for graph_index, skip_length in enumerate(RING_SKIPS * copies):
        ids = [f"g{graph_index}-{node}" for node in rng.permutation(RING_SIZE)]
        nodes += [(node_id, graph_index, skip_length) for node_id in sorted(ids)]
        edges += [
            (ids[index], ids[(index + step) % RING_SIZE])
            for index in range(RING_SIZE)
            for step in (1, skip_length)
        ]
    node_table = NodeTable(write_csv(directory / "nodes.csv", "id,ring,skip", nodes))
    edge_table = EdgeTable(write_csv(directory / "edges.csv", "a,b", edges))
    return Tables((node_table,), (edge_table,), graph="ring", label="skip")
