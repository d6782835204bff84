"""Finds stored nodes by the words in their ids and text columns, with a bounded scan and no index."""

from contextlib import AbstractContextManager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import BoolArray, IndexArray
from nodekin_graph.ids import pack_ids
from nodekin_server.mutable_graph.graph import MutableGraph

MAX_SCANNED_NODES = 1_000_000
MAX_WORDS = 8  # further words are ignored
CHUNK_SIZE = 8192  # the nodes that are read while the lock is held


def find_matching_nodes(
    graph: MutableGraph, lock: AbstractContextManager[None], type_index: int, text: str, max_count: int
) -> IndexArray:
    """Returns the node whose id equals `text`, and then the matching nodes with the most edges.

    A node matches if each word of `text` occurs in its id or in one of its text or category columns,
    ignoring case. Only the first MAX_SCANNED_NODES nodes of the type are scanned. `lock` is released between
    chunks so that writes proceed, and a returned node may therefore have been deleted.
    """
    words = text.split()[:MAX_WORDS]
    columns = [
        graph.columns[type_index][column.name]
        for column in graph.schema.node_types[type_index].columns
        if column.kind in ("text", "category")
    ]
    with lock:
        exact_match = graph.find_nodes(pack_ids([text]), np.array([type_index], np.uint8))
        candidates = graph.get_nodes_of_type(type_index)[:MAX_SCANNED_NODES]
    edge_counts = np.full(len(candidates), -1)  # -1 for a node that does not match
    for start in range(0, len(candidates), CHUNK_SIZE):
        nodes = candidates[start : start + CHUNK_SIZE]
        with lock:
            counts = graph.count_links(nodes)
            fields = (
                [graph.ids.get_ids(nodes), *(column.take_values(nodes) for column in columns)]
                if words
                else []
            )
        edge_counts[start : start + CHUNK_SIZE] = np.where(_match_words(fields, words), counts, -1)
    matches = np.flatnonzero((edge_counts >= 0) & (candidates != exact_match[0]))
    best_matches = matches[np.argsort(-edge_counts[matches], kind="stable")[:max_count]]
    return np.concatenate([exact_match[exact_match >= 0], candidates[best_matches]])[:max_count]


def _match_words(fields: list[pa.Array | list[str]], words: list[str]) -> BoolArray | bool:
    """Returns the mask of the rows in which each of `words` occurs in any of `fields`."""
    if not words:
        return True
    arrays = [pa.array(field, pa.large_string()) for field in fields]
    rows = pc.binary_join_element_wise(*arrays, pa.scalar(" ", pa.large_string()), null_handling="skip")
    masks = [np.asarray(pc.match_substring(rows, word, ignore_case=True)) for word in words]
    return np.asarray(np.all(masks, axis=0))
