"""The typed, validated requests that the codec passes to the engine and the store.

Fields marked "packed" hold NUL-terminated UTF-8 ids, as `nodekin_graph.ids.pack_ids` returns them.
"""

from typing import Literal, NamedTuple

import numpy as np

from nodekin_graph.adjacency import Links
from nodekin_graph.arrays import Array, BoolArray, FloatArray, IndexArray
from nodekin_graph.events import Events
from nodekin_graph.features.layout import ColumnValues
from nodekin_graph.ranking.item_table import ItemTable
from nodekin_graph.schema import Column, Schema
from nodekin_graph.similarity import Metric

Action = Literal["upsert", "add_edges", "remove_edges", "delete", "expire", "set_item_table", "add_column"]


class Pairs(NamedTuple):
    """A list of edges, in which `destinations[i]` aggregates from `neighbors[i]` through `channels[i]`."""

    destinations: IndexArray
    neighbors: IndexArray
    channels: Array  # uint8
    weights: FloatArray

    def select(self, selection: Array) -> Pairs:
        """Returns the edges at `selection`, which is a mask or an array of indexes."""
        return Pairs(
            self.destinations[selection],
            self.neighbors[selection],
            self.channels[selection],
            self.weights[selection],
        )

    def map_endpoints(self, indexes: IndexArray) -> Pairs:
        """Returns the edges with each endpoint `i` replaced by `indexes[i]`."""
        return Pairs(indexes[self.destinations], indexes[self.neighbors], self.channels, self.weights)

    def to_events(self, schema: Schema, times: Array, features: FloatArray | None = None) -> Events:
        """Returns an event for each edge, in the direction of its relation. The default features are 0."""
        if features is None:
            features = np.zeros((len(times), len(schema.event_columns)), np.float32)
        is_forward = np.array([channel.forward for channel in schema.channels], np.bool_)[self.channels]
        sources, targets = np.where(
            is_forward, (self.neighbors, self.destinations), (self.destinations, self.neighbors)
        )
        return Events(sources, targets, schema.channel_relations[self.channels], times, features)


NO_PAIRS = Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.float32))


class RequestKey(NamedTuple):
    """The 64-bit hashes of an idempotency key and of the request that has it."""

    key_hash: int
    request_hash: int


class Change(NamedTuple):
    """A write request. The rows of `features` and the endpoints of `pairs` are indexes into `ids`."""

    action: Action
    ids: Array  # packed; every node that the write refers to
    types: Array  # uint8; a type index for each id
    pairs: Pairs = NO_PAIRS
    upserted_count: int = 0  # the upserted nodes are the first of `ids`, and their neighbors follow
    features: tuple[ColumnValues, ...] = ()
    # An event for each of `pairs`, or None if the write has none. A time of NaN selects the store's clock.
    events: Events | None = None
    # The time of a deletion (None selects the store's clock), or the time before which events expire.
    time: float | None = None
    increment: bool = False  # whether the weights are added to the stored ones
    require_nodes: bool = False  # whether an id that is not stored is an error
    key: RequestKey | None = None
    item_table: tuple[int, ItemTable] | None = None  # its channel, and a table whose items are `ids`
    column: tuple[int, Column] | None = None  # a type index, and the column to add to that type


class EdgeCursor(NamedTuple):
    """A position in a node's edges. It depends only on ids, so writes and checkpoints do not move it."""

    direction: int = 0  # 0 for the node's neighbor list; 1 for its transposed list, in a directed graph
    key: int = 0  # the smallest sort key to return
    time: float = -np.inf  # the events of the edge with `key` are returned only after this time


class EdgePage(NamedTuple):
    """Consecutive edges of one node in one direction. The fields before `times` are by edge."""

    neighbor_ids: list[str]
    neighbor_types: Array  # uint8
    relations: IndexArray
    weights: FloatArray
    time_counts: IndexArray
    times: Array  # float64; the ascending times of each edge, concatenated
    next_cursor: EdgeCursor | None  # None after the node's last edge

    @property
    def size(self) -> int:
        """The number of edges, where an edge with several times counts once for each."""
        return int(np.maximum(self.time_counts, 1).sum())


class NamedNeighbors(NamedTuple):
    """Links from the rows of a NodeBatch to stored nodes, which are identified by id, in request order."""

    rows: IndexArray
    ids: Array  # packed
    channels: Array  # uint8
    weights: FloatArray
    times: Array  # float64; NaN where a read gives none, and in a write


NO_NAMED_NEIGHBORS = NamedNeighbors(
    NO_PAIRS.destinations, np.empty(0, np.uint8), NO_PAIRS.channels, NO_PAIRS.weights, np.empty(0)
)


class NodeBatch(NamedTuple):
    """The nodes of one request, one in each row."""

    types: Array  # uint8; a type index for each row
    ids: list[str]  # one for each row, or empty
    stored: BoolArray | None  # which rows refer to a stored node; None if no row does
    features: list[ColumnValues]
    neighbors: NamedNeighbors
    links: Links | None  # between rows of this batch
    degrees: FloatArray | None
    sizes: IndexArray | None = None  # the node count of each graph, if the rows are consecutive whole graphs
    time: float | None = None  # the query time of a read


class Condition(NamedTuple):
    """A filter on one column. Its operands are still text: they are parsed only if its mask is not cached."""

    column: Column
    values: tuple[str, ...]
    bounds: tuple[tuple[str, str], ...]  # (operator, operand); the operators are gt, gte, lt and lte
    is_negated: bool = False  # selects the values that are present and do not match
    is_null: bool | None = None  # if set, the condition tests only whether the value is missing


class Alternatives(NamedTuple):
    """A node must satisfy at least one of `filters` or, if `is_negated`, none of them."""

    filters: tuple[Where, ...]
    is_negated: bool


type Where = tuple[Condition | Alternatives, ...]  # a filter, all of whose elements a node must satisfy


class IdLists(NamedTuple):
    """The concatenated id lists of an `exclude`, `among` or `negative` option."""

    ids: Array  # packed
    types: Array  # uint8; a type index for each id
    counts: IndexArray | None  # the length of each query's list; None if all queries use one list


class Rules(NamedTuple):
    """The options that select a query's hits from its ranking. Each has the name of its request field."""

    boosts: tuple[tuple[Where, float], ...] = ()  # (filter, amount added to the score)
    max_per: tuple[tuple[Column, int], ...] = ()  # (column, maximum number of hits with one value)
    diversity: float = 0.0
    new: int = 0  # how many of the k hits are reserved for new nodes
    max_new: int | None = None
    offset: int = 0


NO_RULES = Rules()


class RecommendOptions(NamedTuple):
    """The parameters of a recommendation other than its queries."""

    type: int  # the index of the node type to recommend
    k: int
    where: Where = ()
    exclude: IdLists | None = None
    among: IdLists | None = None
    columns: tuple[Column, ...] = ()
    skip_unknown: bool = False
    metric: Metric | None = None  # None selects the default metric of each query
    rerank: bool = True
    # The indexes of the relations through which a query's neighbors are excluded. None selects all.
    excluded_relations: tuple[int, ...] | None = None
    explain: bool = False
    query_filters: tuple[Where, ...] = ()  # empty, or one for each query in addition to `where`
    negative: IdLists | None = None
    rules: Rules = NO_RULES


class Reasons(NamedTuple):
    """Each hit's source and score contributions. The leading axes are those of the scores."""

    source_names: tuple[str, ...]
    sources: Array  # uint8 indexes into `source_names`
    feature_names: tuple[str, ...]
    contributions: FloatArray  # [..., features]; NaN where a feature does not apply to a hit

    @classmethod
    def from_embedding_scores(cls, scores: FloatArray) -> Reasons:
        """Returns the reasons of hits that are ordered by their embedding `scores` alone."""
        return cls(("embedding",), np.zeros(scores.shape, np.uint8), ("embedding",), scores[..., None])

    def select(self, selection: Array | slice | int) -> Reasons:
        """Returns the reasons of the hits at `selection`, which indexes the leading axes."""
        return self._replace(sources=self.sources[selection], contributions=self.contributions[selection])
