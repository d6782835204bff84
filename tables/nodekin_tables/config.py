"""Specifies which files form a graph, and how to read them. A config file has the same fields."""

import re

from nodekin_graph.read_options import ReadOptions
from nodekin_graph.schema import DEFAULT_RELATION, DEFAULT_TYPE, Aggregate, Kind


def is_uri(path: str) -> bool:
    """Returns whether `path` starts with a scheme, such as `s3://`."""
    return bool(re.match(r"\w\w+://", path))


class NodeTable(ReadOptions, frozen=True):
    """A table with one row for each node of `type`. Its options override those of `Tables`."""

    file: str
    type: str = DEFAULT_TYPE
    id: str | None = None  # default: the column `id`, else the first column
    kinds: dict[str, Kind] = {}
    dump: bool = False  # the file belongs to a dump, whose manifest in the same directory has the schema


class EdgeTable(ReadOptions, frozen=True):
    """A table of edges from the node type `source` to `target`. Its options override those of `Tables`."""

    file: str
    source: str = DEFAULT_TYPE
    target: str = DEFAULT_TYPE
    relation: str = DEFAULT_RELATION
    relation_column: str | None = None  # names each row's relation, instead of `relation`
    source_column: str | None = None  # default: chosen by header name, else by position
    target_column: str | None = None
    skip_incomplete: bool | None = None
    weight: str | None = None
    min_weight: float | None = None
    aggregate: Aggregate | None = None
    time: str | None = None


TableSpec = NodeTable | EdgeTable


class Tables(ReadOptions, frozen=True):
    """All tables of a graph, and the options that they share.

    An option that names a column applies to each table that has the column. At least one table must have it.
    """

    nodes: tuple[NodeTable, ...] = ()
    edges: tuple[EdgeTable, ...] = ()
    directed: bool = False
    id: tuple[str, ...] = ()
    source_column: str | None = None  # with `target_column`, applies to each edge table that has both
    target_column: str | None = None
    relation_column: str | None = None  # does not apply to a table that names its relation
    skip_incomplete: bool | None = None
    weight: str | None = None
    min_weight: float | None = None  # applies to each weighted table
    aggregate: Aggregate | None = None  # applies to each weighted table
    time: str | None = None
    event_features: tuple[str, ...] = ()  # numeric columns of the edge tables, for a temporal model
    label: str | None = None
    split: str | None = None
    graph: str | None = None  # with many small graphs, the node column that names each node's graph
    graphs: str | None = None  # a file with one row for each small graph, which holds its label and split
    ignore: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    kinds: dict[str, Kind] = {}

    @property
    def is_dump(self) -> bool:
        """Whether the tables are those of `nodekin dump`."""
        return any(table.dump for table in self.nodes)

    @property
    def weight_column(self) -> str | None:
        """The first weight column that any option names."""
        return next(filter(None, [self.weight, *(table.weight for table in self.edges)]), None)

    @property
    def unstored_columns(self) -> list[str]:
        """The node columns that are not stored: the ignored ones, the label, the split and the graph."""
        return list(filter(None, [*self.ignore, self.label, self.split, self.graph]))

    @property
    def named_columns(self) -> list[str]:
        """The node columns that any option names."""
        return [*self.id, *self.keep, *self.kinds, *self.unstored_columns]
