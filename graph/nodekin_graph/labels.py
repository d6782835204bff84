"""Node labels and their split, for classification."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.arrays import BoolArray, FloatArray, IndexArray
from nodekin_graph.parsing import is_list, is_number, parse_column, to_matrix
from nodekin_graph.schema import Column

VALIDATION_MARKS = ("val", "valid", "validation", "dev")


class Labels(NamedTuple):
    """The labels and the split of every node of a graph."""

    values: pa.Array  # a list of strings for each node, or null if it has no label
    parts: pa.Array | None  # the values of the split column, in lower case

    @property
    def given(self) -> BoolArray:
        """A mask of the nodes that have a label."""
        return np.asarray(self.values.is_valid())

    def is_in_split(self, *split_names: str) -> BoolArray:
        """Returns a mask of the nodes in any of `split_names`. Without a split column it is all False."""
        if self.parts is None:
            return np.zeros(len(self.values), np.bool_)
        return np.asarray(pc.is_in(self.parts, pa.array(split_names, pa.string())))

    def get_names(self, nodes: IndexArray) -> tuple[str, ...]:
        """Returns the distinct labels of `nodes`, sorted, with integer labels last and in numeric order."""
        names = self.values.take(nodes).flatten().drop_null().unique().to_pylist()
        return tuple(sorted(filter(None, names), key=lambda name: (len(name) if name.isdigit() else 0, name)))

    def are_multiple(self, nodes: IndexArray) -> bool:
        """Returns whether any of `nodes` has a label count other than 1."""
        return bool((self.values.take(nodes).value_lengths().to_numpy() != 1).any())

    def to_indicator_matrix(self, nodes: IndexArray, names: tuple[str, ...]) -> FloatArray:
        """Returns a [len(nodes), len(names)] matrix that is 1 where the node has the label, else 0."""
        label_lists = self.values.take(nodes)
        # The extra last column receives the labels that are not in `names`.
        indicators = np.zeros((len(nodes), len(names) + 1), np.float32)
        columns = pc.index_in(label_lists.flatten(), pa.array(names, pa.string())).fill_null(len(names))
        indicators[label_lists.value_parent_indices().to_numpy(), columns.to_numpy()] = 1
        return indicators[:, :-1]


def parse_label_lists(values: pa.Array) -> pa.Array:
    """Returns a list of label names for each value.

    A value has the format of a tags column, or is a vector of 0 and 1 whose indexes are the label names.
    """
    if is_list(values.type) and is_number(values.type.value_type) and values.null_count < len(values):
        widths = pc.list_value_length(values).drop_null().unique().to_pylist()
        if len(widths) == 1 and widths[0] > 1:
            rows = to_matrix(parse_column(values, Column("", "vector", widths[0])))
            if np.isin(rows, (0, 1)).all():
                offsets = np.append(0, np.count_nonzero(rows, axis=1).cumsum()).astype(np.int32)
                names = pa.array(np.nonzero(rows)[1]).cast(pa.string())
                return pa.ListArray.from_arrays(offsets, names, mask=values.is_null())
    return parse_column(values, Column("", "tags")).cast(pa.list_(pa.string()))


def select_labels(probabilities: FloatArray, multi_label: bool) -> BoolArray:
    """Returns a [nodes, labels] mask of the most probable label, or if `multi_label` of all above 0.5."""
    if multi_label:
        return probabilities > 0.5
    return np.asarray(probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1]))
