"""The part of a manifest that configures attention sets, structural encodings and temporal inputs."""

from typing import Literal, NamedTuple

from msgspec import Struct

Encoding = Literal["degree", "random-walk", "laplacian", "signature"]
Pooling = Literal["mean", "sum"]

# The distance to an unreachable node of the same small graph. Other distances are clipped to 1 less.
FAR = 17
# A node's input changes only when its degree reaches another level, so that few rows need a refresh.
DEGREE_LEVELS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 128, 256, 1024, 4096, 16384)


class SearchLimits(NamedTuple):
    """The limits of a breadth-first search, which expands either a whole frontier or none of it."""

    size: int  # the search stops once it has found more nodes than this, including the root
    fanout: int  # the entries of each relation that it follows from any node except the root
    hops: int
    min_hops: int = 1  # the hops that it takes regardless of `size`


class TemporalConfig(Struct, frozen=True):
    """The event history and the memory of a temporal model."""

    history: int  # the number of latest events that a node aggregates; with windows, from each window
    memory: int  # the width of a node's memory
    unit: float  # the time unit of event ages
    windows: int = 0  # the number of time windows, including the current one
    window: float = 0  # the length of a time window


class StructureConfig(Struct, frozen=True, omit_defaults=True):
    """The inputs that a model takes from the graph in addition to each node's direct neighbors."""

    sets: SearchLimits | None = None  # limits the set of nodes that a transformer attends to
    encodings: tuple[Encoding, ...] = ()
    walk_steps: int = 16
    eigenvectors: int = 8
    centers: tuple[float, ...] = ()  # one for each dimension of the encodings, fitted in training
    scales: tuple[float, ...] = ()
    pooling: Pooling | None = None  # set if the model was trained on whole graphs
    temporal: TemporalConfig | None = None

    @property
    def follows_edges(self) -> bool:
        """Whether a node's encodings may change when its edges change."""
        return bool(set(self.encodings) - {"signature"})

    @property
    def reads_ids(self) -> bool:
        """Whether a node's encodings depend on node ids."""
        return bool({"laplacian", "signature"} & set(self.encodings))

    @property
    def walks(self) -> SearchLimits | None:
        """The limits of the subgraph for the random-walk encoding, or None if the model does not use it."""
        if "random-walk" not in self.encodings:
            return None
        return SearchLimits(size=128, fanout=32, hops=self.walk_steps, min_hops=2)

    @property
    def width(self) -> int:
        """The total width of the encodings, which follow a node's features in its input row."""
        widths = {
            "degree": len(DEGREE_LEVELS),
            "random-walk": self.walk_steps,
            "laplacian": 2 * self.eigenvectors,
            "signature": 64,
        }
        return sum(widths[name] for name in self.encodings)


def count_set_channels(slot_count: int) -> int:
    """Returns the number of channels of an attention set's entry.

    They are its weight in each slot, its distance, the fraction of its path in each slot, and the mean log
    weight of that path.
    """
    return 2 * slot_count + 2
