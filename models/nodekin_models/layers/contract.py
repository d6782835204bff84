"""The layer interface: `send` computes a node's stored row, and `receive` aggregates its neighbors' rows.

Tensor shapes use B for the batch size, W for the padded neighbor count, M for the row width and H for the
head count.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

EPSILON = 1e-37  # the lower bound of a divisor, which is zero for a node without neighbors
MASKED_SCORE = -1e30  # finite, so that a softmax over only masked entries is still defined


class LayerShape(NamedTuple):
    """The constructor options that all layers have in common."""

    inputs: int
    outputs: int
    heads: int = 1
    slots: int = 1  # the number of relations that one node type aggregates from
    last: bool = False  # the last layer averages its heads, and the others concatenate them
    weighted: bool = False  # False guarantees that every edge has weight 1
    residual: bool = True  # whether a layer that has a self term also adds a linear map of the node's state
    dropout: float = 0  # the attention dropout probability


class Layer(nn.Module, ABC):
    """Base class of message-passing layers over neighbor lists that are padded to width W.

    `weights` [B, slots, W] holds each edge's weight in the slot of its relation. It is zero in the other
    slots and in the padding, so it is also the mask. `degrees` [B, 1] also counts the neighbors that are
    not in `rows`. To be exportable, a layer must use no scatter and no branch on tensor values.
    """

    has_self_term = False  # True excludes self-edges from `rows`
    # True lets `send` read `degrees`, which is then the sum of the edge weights.
    # Every new edge then changes the rows of both of its endpoints.
    sends_degree = False
    reads_in_order = False  # True sorts `rows` by the neighbors' hashes, with the padding last
    # Neighbor entries per training block on a CPU. Lower it if the layer has large intermediate tensors.
    training_entries = 1 << 14
    # True guarantees that a row starts with `h` itself whenever `h` is as wide as the output.
    sends_state = False
    row_width: int  # M

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape

    @property
    def channels(self) -> int:
        """The size of axis 1 of `weights`."""
        return self.shape.slots

    @abstractmethod
    def send(self, h: Tensor, degrees: Tensor) -> Tensor:
        """Maps states [B, inputs] to rows [B, M].

        A row must depend only on its node. It is the only value that the server stores for this layer.
        """

    @abstractmethod
    def receive(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor:
        """Returns the next states [B, outputs] from the nodes' rows [B, M] and their neighbors' [B, W, M]."""

    def shares(self, self_rows: Tensor, rows: Tensor, weights: Tensor, degrees: Tensor) -> Tensor | None:
        """Returns the aggregation weights [B, H, 1 + W] of the node itself and of each neighbor.

        `explain` reports them. A layer that has no such weights returns None.
        """
        return None

    def start_as_blend(self, self_scale: float, neighbor_scale: float) -> None:
        """Initializes the layer to compute about `self_scale * h + neighbor_scale * mean(neighbors' h)`.

        A layer that cannot represent this may keep its random weights. It then learns links more slowly.
        """


def sum_slots(weights: Tensor) -> Tensor:
    """Returns each edge's weight regardless of its relation, with shape [B, 1, W]."""
    return weights.sum(1, keepdim=True) if weights.shape[1] > 1 else weights


def compute_relative_weights(weights: Tensor, shape: LayerShape) -> Tensor:
    """Returns each edge's weight divided by its node's mean edge weight, with shape [B, 1, W].

    A self term of weight 1 then counts as one more neighbor.
    """
    edge_weights = sum_slots(weights)
    if not shape.weighted:
        return edge_weights
    fractions = edge_weights / edge_weights.sum(-1, keepdim=True).clamp(min=EPSILON)
    return fractions * edge_weights.sign().sum(-1, keepdim=True)
