"""The interface that runs a model's stages: on ONNX Runtime or on the torch modules, on a CPU or a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nodekin_graph.arrays import FloatArray, IndexArray
from nodekin_graph.blocks import Block


class Backend(ABC):
    """Runs a model's stages on host arrays, and returns host arrays.

    A *table* holds every node's row at one layer. B is the number of nodes in a block, and W is its width.
    """

    block_entries = 4096  # the rows that a block gathers should fit in the processor's cache
    block_padding = 512  # the number of padded entries that cost about as much as one more call
    chunk_nodes = 8192  # the nodes of a whole graph that one thread processes at a time

    @abstractmethod
    def compute_first_rows(self, x: FloatArray, degrees: FloatArray) -> FloatArray:
        """Returns the rows of layer 0 for the input rows `x` [B, input width] and `degrees` [B, 1]."""

    @abstractmethod
    def compute_next_rows(self, layer: int, table: FloatArray, nodes: IndexArray, block: Block) -> FloatArray:
        """Returns the next layer's rows for `nodes` of `table`; after the last layer, their embeddings."""

    @abstractmethod
    def embed_unseen(self, x: FloatArray, tables: Sequence[FloatArray], block: Block) -> FloatArray:
        """Returns the embeddings of nodes that no node aggregates from, running every layer in one call."""

    @abstractmethod
    def compute_neighbor_weights(
        self, layer: int, table: FloatArray, nodes: IndexArray, block: Block
    ) -> FloatArray:
        """Returns the [B, heads, 1 + W] weights that `layer` gives to each node itself and its neighbors."""

    @abstractmethod
    def predict_labels(self, embeddings: FloatArray) -> FloatArray:
        """Returns the [B, labels] label probabilities."""

    def to_bulk_backend(self) -> Backend:
        """Returns an equivalent back end that is optimized for whole graphs. Creating it may be slow."""
        return self

    def write_first_rows(
        self, out: FloatArray, nodes: IndexArray, x: FloatArray, degrees: FloatArray
    ) -> None:
        """Writes the result of `compute_first_rows` to `out[nodes]`. `out` may be a device-only table."""
        out[nodes] = self.compute_first_rows(x, degrees)

    def write_next_rows(
        self, out: FloatArray, layer: int, table: FloatArray, nodes: IndexArray, block: Block
    ) -> None:
        """Writes the result of `compute_next_rows` to `out[nodes]`. `out` may be a device-only table."""
        out[nodes] = self.compute_next_rows(layer, table, nodes, block)

    def allocate_device_table(self, shape: tuple[int, int]) -> FloatArray | None:
        """Returns a placeholder for a device-only table, or None without a device or enough free memory.

        The placeholder has no rows, and may only be passed to this back end's methods.
        """
        return None

    def mirror_tables(self, tables: Sequence[FloatArray], for_unseen_nodes: bool = False) -> None:  # noqa: B027
        """Copies `tables` to the device, if there is one. Call `update_rows` after each change to them.

        `for_unseen_nodes` specifies that `embed_unseen` will be called with exactly these tables.
        """

    def release_table(self, table: FloatArray) -> None:  # noqa: B027
        """Frees the device's copy of `table`."""

    def update_rows(self, table: FloatArray, nodes: IndexArray) -> None:  # noqa: B027
        """Copies `table[nodes]` to the device. `nodes` must be distinct, and `table` must not be in use."""
