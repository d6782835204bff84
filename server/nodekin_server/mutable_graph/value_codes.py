"""Integer codes for the values of a column, because reading a few raw values costs as much as a search."""

from collections.abc import Hashable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nodekin_graph.adjacency import Adjacency, Links, build_request_adjacency
from nodekin_graph.arrays import IndexArray, ensure_capacity
from nodekin_graph.parsing import is_list


class ValueCodes:
    """Lists the code of each node's value, or the codes of its distinct tags. A missing value has no code."""

    def __init__(self) -> None:
        self.lists = Adjacency.allocate(0, 0)  # by node index; its `neighbors` are the codes
        self._entry_count = 0
        self._code_by_value: dict[Hashable, int] = {}

    @property
    def count(self) -> int:
        """The number of codes, which start at 0."""
        return len(self._code_by_value)

    def set_values(self, nodes: IndexArray, values: pa.Array, node_capacity: int) -> None:
        """Records the `values` of `nodes`, which are less than `node_capacity`."""
        code_lists = build_request_adjacency(self._encode_values(values), len(nodes))
        start, self._entry_count = self._entry_count, self._entry_count + len(code_lists.neighbors)
        self.lists = Adjacency(
            *(ensure_capacity(array, node_capacity) for array in self.lists[:2]),
            *(ensure_capacity(array, self._entry_count) for array in self.lists[2:]),
        )
        self.lists.starts[nodes], self.lists.lengths[nodes] = start + code_lists.starts, code_lists.lengths
        self.lists.neighbors[start : self._entry_count] = code_lists.neighbors

    def _encode_values(self, values: pa.Array) -> Links:
        """Returns a link from the row of each present value or tag to its code."""
        rows = np.arange(len(values))
        if is_list(values.type):
            rows, values = pc.list_parent_indices(values).to_numpy().astype(np.int64), values.flatten()
            values = pc.if_else(pc.equal(values, ""), None, values)
        rows, encoded_values = rows[np.asarray(values.is_valid())], values.drop_null().dictionary_encode()
        codes = [
            self._code_by_value.setdefault(value, len(self._code_by_value))
            for value in encoded_values.dictionary.to_pylist()
        ]
        return Links.create_unweighted(rows, np.array(codes, np.int64)[encoded_values.indices.to_numpy()])
