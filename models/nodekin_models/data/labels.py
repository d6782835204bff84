"""Derives the labels of whole graphs, and splits labels into a training set and a validation set."""

import numpy as np
import pyarrow.compute as pc

from nodekin_graph.arrays import IndexArray
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.graph import Graph
from nodekin_graph.inference.graph_batch import GraphBatch
from nodekin_graph.labels import VALIDATION_MARKS, Labels

VALIDATION_FRACTION = 0.1
MIN_VALIDATION_COUNT = 5
MAX_VALIDATION_COUNT = 5000


def get_graph_labels(graph: Graph, graphs: GraphBatch) -> Labels:
    """Returns the label and split value of each of `graphs`, on which all its nodes must agree."""
    assert graph.labels is not None
    assert graph.groups is not None
    values, splits = graph.labels
    first_nodes = graphs.first_nodes[graph.groups]
    for description, column in (("label", pc.binary_join(values, "|")), ("split", splits)):
        if column is None:
            continue
        codes = column.fill_null("").dictionary_encode().indices.to_numpy()
        if len(conflicting_nodes := np.flatnonzero(codes != codes[first_nodes])):
            node, first_node = int(conflicting_nodes[0]), int(first_nodes[conflicting_nodes[0]])
            node_id, first_id = graph.ids.get_ids(np.array([node, first_node]))
            raise InputError(
                f"node {quote_value(node_id)} has the {description} "
                f"{quote_value(column[node].as_py() or '')}, "
                f"but node {quote_value(first_id)} of the same graph has "
                f"{quote_value(column[first_node].as_py() or '')}; "
                "all nodes of a graph must have the same one"
            )
    return Labels(
        values.take(graphs.first_nodes), None if splits is None else splits.take(graphs.first_nodes)
    )


def split_labeled_rows(labels: Labels, rng: np.random.Generator) -> tuple[IndexArray, IndexArray]:
    """Returns the indices of the training set and of the validation set, which exclude `test` rows.

    If any row is marked `train`, only such rows are trained on. If none is marked for validation, a random
    fraction of the training set is used for it.
    """
    is_usable = labels.is_labeled & ~labels.is_in_split("test")
    is_validation = is_usable & labels.is_in_split(*VALIDATION_MARKS)
    is_training = is_usable & labels.is_in_split("train", "training")
    training_rows = np.flatnonzero(is_training if is_training.any() else is_usable & ~is_validation)
    validation_count = min(int(VALIDATION_FRACTION * len(training_rows)), MAX_VALIDATION_COUNT)
    if is_validation.any() or validation_count < MIN_VALIDATION_COUNT:
        return training_rows, np.flatnonzero(is_validation)
    training_rows = rng.permutation(training_rows)
    return training_rows[validation_count:], training_rows[:validation_count]
