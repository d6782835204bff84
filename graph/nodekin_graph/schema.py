"""The node types, columns and relations of a graph."""

import re
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from nodekin_graph.arrays import Array, BoolArray, FloatArray
from nodekin_graph.errors import InputError, format_list, quote_value
from nodekin_graph.read_options import ReadOptions

Kind = Literal["number", "category", "tags", "text", "date", "vector"]
Aggregate = Literal["sum", "max", "last"]
RelationKey = tuple[str, str, str]

DEFAULT_TYPE = "node"
DEFAULT_RELATION = "to"
MAX_TYPES = 255  # a node's type and an edge's slot are each one byte
MAX_RELATIONS = 127


def normalize_column_name(name: str) -> str:
    """Returns `name` without case, whitespace and underscores, which often differ between files."""
    return re.sub(r"[\s_]+", "", name.casefold())


class Column(Struct, frozen=True, omit_defaults=True):
    """A stored column of a node type."""

    name: str
    kind: Kind
    width: int = 0  # the length of a vector
    feature: bool = True  # if False, the column is stored but is not a model input
    dtype: Literal["float16", "float32"] | None = None  # the tables' precision, at which `where` compares
    trainable: bool = (
        False  # it was added to a store, and is a feature of a model that is trained from scratch
    )

    def describe_kind(self) -> str:
        """Returns the kind with its article and any width, for error messages."""
        return f"a {self.kind} of width {self.width}" if self.width else f"a {self.kind}"


class NodeType(Struct, frozen=True):
    """A node type and its columns."""

    name: str
    columns: tuple[Column, ...] = ()
    id_column: str | None = None
    ignored_columns: tuple[str, ...] | None = None  # table columns that are not stored; None if not recorded

    def find_column(self, name: str) -> Column | None:
        """Returns the column with this exact name, or else this normalized name, or else None."""
        for column in self.columns:
            if column.name == name:
                return column
        for column in self.columns:
            if normalize_column_name(column.name) == normalize_column_name(name):
                return column
        return None

    def get_column(self, name: str) -> Column:
        """Returns the result of `find_column`. Raises InputError if there is none."""
        if column := self.find_column(name):
            return column
        column_names = format_list(column.name for column in self.columns)
        raise InputError(
            f"type {quote_value(self.name)} has no column {quote_value(name)}; its columns: {column_names}"
        )


class Relation(Struct, frozen=True):
    """An edge type from the node type `source` to `target`, and the options that its tables are read with."""

    source: str
    name: str
    target: str
    weight_column: str | None = None  # if None, every edge has weight 1
    min_weight: float = 0  # an edge below it is not aggregated
    time_column: str | None = None
    end_columns: tuple[str | None, str | None] = (None, None)  # the endpoint columns that the user specified
    headers: tuple[str, ...] = ()  # the names of the two endpoint columns in its first table
    # Combines the weights of duplicate rows. None sums them, but rejects a pair that reaches `min_weight`
    # only through the sum.
    aggregate: Aggregate | None = "sum"
    skip_incomplete: bool = False  # skips rows with a missing endpoint or relation
    relation_column: str | None = None  # the table column in which `name` selects this relation's rows

    @property
    def key(self) -> RelationKey:
        """The (source, name, target) that identifies the relation."""
        return self.source, self.name, self.target

    def __str__(self) -> str:
        return f"{self.source}:{self.name}:{self.target}"


class Channel(NamedTuple):
    """One direction of a relation, through which a node type aggregates from its neighbors."""

    destination: int  # a type index
    slot: int  # its index among the channels of the destination type; layers have weights for each slot
    neighbor: int  # a type index
    relation: int
    forward: bool  # whether the destination is the relation's target

    @property
    def is_primary(self) -> bool:
        """Whether this is the usual query direction: in `user:movie`, users query movies."""
        return not self.forward or self.destination == self.neighbor

    def is_parallel_to(self, other: Channel) -> bool:
        """Returns whether both channels have the same node types and direction."""
        has_same_types = (self.destination, self.neighbor) == (other.destination, other.neighbor)
        return has_same_types and self.forward == other.forward


class Schema(Struct, frozen=True, dict=True):
    """The node types and relations of a graph, with lookup tables for its channels."""

    node_types: tuple[NodeType, ...]
    relations: tuple[Relation, ...]
    directed: bool = False
    forms: tuple[tuple[str, ReadOptions], ...] = ()  # (checksum, read options) of the input files
    temporal: bool = False  # whether the model aggregates events; see also `keeps_events`
    event_columns: tuple[str, ...] = ()  # the feature columns of the events

    @cached_property
    def type_names(self) -> tuple[str, ...]:
        return tuple(node_type.name for node_type in self.node_types)

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        """Each relation's forward channel, then its reverse one if it is undirected and joins two types."""
        channels: list[Channel] = []
        for relation_index, relation in enumerate(self.relations):
            source, target = self.get_type_index(relation.source), self.get_type_index(relation.target)
            directions = [(target, source, True)]
            if not self.directed and source != target:
                directions.append((source, target, False))
            for destination, neighbor, forward in directions:
                slot = sum(channel.destination == destination for channel in channels)
                channels.append(Channel(destination, slot, neighbor, relation_index, forward))
        return tuple(channels)

    @cached_property
    def slots(self) -> Array:
        """The slot of each channel."""
        return np.array([channel.slot for channel in self.channels], np.uint8)

    @cached_property
    def neighbor_types(self) -> Array:
        """The neighbor type index of each channel."""
        return np.array([channel.neighbor for channel in self.channels], np.uint8)

    @cached_property
    def mirror_slots(self) -> Array:
        """The slot of each channel's reverse channel, or the same slot if it has no reverse channel."""
        slots = {(channel.relation, channel.forward): channel.slot for channel in self.channels}
        return np.array(
            [slots.get((channel.relation, not channel.forward), channel.slot) for channel in self.channels],
            np.uint8,
        )

    @cached_property
    def channel_relations(self) -> Array:
        """The relation index of each channel."""
        return np.array([channel.relation for channel in self.channels], np.int64)

    @cached_property
    def forward_channels(self) -> Array:
        """The index of each relation's forward channel."""
        return np.flatnonzero([channel.forward for channel in self.channels]).astype(np.uint8)

    @cached_property
    def channel_by_slot(self) -> Array:
        """A [types, slots] table of channel indexes."""
        indexes = np.zeros((len(self.node_types), self.slot_count), np.uint8)
        for index, channel in enumerate(self.channels):
            indexes[channel.destination, channel.slot] = index
        return indexes

    @cached_property
    def weighted_channels(self) -> BoolArray:
        """A mask of the channels whose relation has a weight column."""
        return np.array(
            [bool(self.relations[channel.relation].weight_column) for channel in self.channels], np.bool_
        )

    @cached_property
    def min_weights(self) -> Array:
        """The `min_weight` of each channel."""
        return np.array(
            [self.relations[channel.relation].min_weight for channel in self.channels], np.float32
        )

    @cached_property
    def default_weights(self) -> FloatArray:
        """For each channel, the weight of an edge that specifies none. It is never below `min_weight`."""
        return np.maximum(self.min_weights, 1, dtype=np.float32)

    @cached_property
    def has_min_weights(self) -> bool:
        return bool(self.min_weights.any())

    @cached_property
    def slot_count(self) -> int:
        """The largest number of channels of any node type, and at least 1."""
        return 1 + max((channel.slot for channel in self.channels), default=0)

    @cached_property
    def weighted(self) -> bool:
        """Whether any relation has a weight column."""
        return any(relation.weight_column for relation in self.relations)

    @cached_property
    def timed_relations(self) -> BoolArray:
        """A mask of the relations that accept times, and store each timed row as an event."""
        return np.array(
            [self.temporal or bool(relation.time_column) for relation in self.relations], np.bool_
        )

    @cached_property
    def keeps_events(self) -> bool:
        """Whether any relation has a time column. A graph then keeps each timed row as an event."""
        return bool(self.timed_relations.any())

    def with_column(self, type_index: int, column: Column) -> Schema:
        """Returns the schema with `column` appended to a type, which then no longer ignores its name."""
        node_types = list(self.node_types)
        node_type, normalized_name = node_types[type_index], normalize_column_name(column.name)
        ignored_names = node_type.ignored_columns and tuple(
            name for name in node_type.ignored_columns if normalize_column_name(name) != normalized_name
        )
        node_types[type_index] = replace(
            node_type, columns=(*node_type.columns, column), ignored_columns=ignored_names
        )
        return replace(self, node_types=tuple(node_types))

    def count_edges(self, pair_count: int, event_count: int) -> int:
        """Returns the edge count that is reported to users. A temporal model has an edge for each event."""
        return event_count if self.temporal else pair_count

    def get_joined_types(self, type_index: int) -> set[int]:
        """Returns the types that a relation joins to `type_index`, in either direction."""
        pairs = ((channel.destination, channel.neighbor) for channel in self.channels)
        return {
            neighbor if destination == type_index else destination
            for destination, neighbor in pairs
            if type_index in (destination, neighbor)
        }

    def is_symmetric(self, relation: Relation) -> bool:
        """Returns whether (a, b) and (b, a) are the same edge of `relation`."""
        return not self.directed and relation.source == relation.target

    def get_type_index(self, name: str) -> int:
        """Returns the index of a node type. `name` may be empty if there is only one. Raises InputError."""
        type_names = self.type_names
        if name in type_names:
            return type_names.index(name)
        if name:
            raise InputError(f"unknown type {quote_value(name)}; the types are {format_list(type_names)}")
        if len(type_names) > 1:
            raise InputError(
                f"a type is needed because the graph has {len(type_names)} node types; "
                f"specify one of {format_list(type_names)}"
            )
        return 0

    def get_channel_index(self, destination_type: int, neighbor_type: str, relation: str) -> int:
        """Returns the index of the channel through which `destination_type` aggregates from a neighbor.

        Either name may be empty. Raises InputError unless exactly one channel matches.
        """
        key = destination_type, neighbor_type, relation
        if key not in self._channel_index_cache:
            self._channel_index_cache[key] = self.channels.index(self._find_channel(*key))
        return self._channel_index_cache[key]

    @cached_property
    def _channel_index_cache(self) -> dict[tuple[int, str, str], int]:
        return {}

    def _find_channel(self, destination_type: int, neighbor_type: str, relation: str) -> Channel:
        neighbor_type_index = self.get_type_index(neighbor_type) if neighbor_type else None
        candidates = [channel for channel in self.channels if channel.destination == destination_type]
        matches = [
            channel
            for channel in candidates
            if neighbor_type_index in (None, channel.neighbor)
            and relation in ("", self.relations[channel.relation].name)
        ]
        if len(matches) == 1:
            return matches[0]
        subject = f"a node of type {quote_value(self.type_names[destination_type])}"
        relation_names = format_list(self.relations[channel.relation] for channel in matches or candidates)
        if matches:
            raise InputError(
                f"{subject} has several kinds of neighbor ({relation_names}); "
                f"{self._suggest_selection(matches)}"
            )
        condition = f" of type {quote_value(neighbor_type)}" if neighbor_type else ""
        condition += f" through relation {quote_value(relation)}" if relation else ""
        raise InputError(
            f"{subject} cannot have neighbors{condition}; "
            f"the relations that it aggregates from: {relation_names}"
        )

    def _suggest_selection(self, matches: list[Channel]) -> str:
        """Returns the arguments with which a request would select one of `matches`."""
        suggestions = []
        if len({channel.neighbor for channel in matches}) > 1:
            type_name = quote_value(self.type_names[matches[0].neighbor])
            suggestions.append(
                f"the neighbors' type, as in Ref(id, {type_name}) or --neighbor-type {type_name}"
            )
        if len({self.relations[channel.relation].name for channel in matches}) > 1:
            relation_name = quote_value(self.relations[matches[0].relation].name)
            suggestions.append(
                f"the relation, as in Node(relations={relation_name}), "
                f"add_edges(relation={relation_name}) or --relation {relation_name}"
            )
        return f"specify {', or '.join(suggestions) or 'only neighbors of another relation'}"
