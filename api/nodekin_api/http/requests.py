"""The JSON bodies of requests. A field has the name and the default of the parameter of `Client`."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, structs

from nodekin import Node as ClientNode
from nodekin import Ref
from nodekin.reads import Metric
from nodekin_graph.errors import InputError, quote_value
from nodekin_graph.schema import Kind

MAX_QUERIES = 100_000
MAX_UPSERTS = 10_000  # their embeddings are returned

Id = str | int
IdLists = list[Id | list[Id]]  # one list for all queries, or one for each
Count = Annotated[int, Meta(ge=0)]
Time = float | str
Features = list[list[float]] | dict[str, list[Any]]
Where = Annotated[
    dict[str, Any],
    Meta(description='A filter, such as {"brand": "acme", "price": {"lt": 20}}.'),
]
_LIMITED_QUERIES = Meta(max_length=MAX_QUERIES)
_PAIR = Meta(min_length=2, max_length=2)


class Body(Struct, forbid_unknown_fields=True):
    """An object with no fields."""

    def get_keywords(self, *omitted_names: str) -> dict[str, Any]:
        """Returns the fields by name, other than `omitted_names`."""
        keywords = structs.asdict(self)
        for name in omitted_names:
            del keywords[name]
        return keywords


class Node(Body):
    """A node that the request describes, or with `"stored": true` a reference to a stored node.

    The `neighbors` of a stored node are added to its stored ones, for this read only.
    """

    id: Id | None = None
    type: str | None = None
    stored: bool | None = None
    features: dict[str, Any] | list[float] | None = None
    neighbors: list[Id | Node] = []
    weights: list[float] | None = None
    relations: list[str] | str | None = None
    degree: int | None = None
    times: list[Time] | Time | None = None

    def to_client_node(self, is_write: bool = False) -> ClientNode | Ref:
        """Returns the node as `Client` takes it. Raises InputError."""
        neighbors: list[Any] = [
            neighbor.to_client_node(is_write) if isinstance(neighbor, Node) else neighbor
            for neighbor in self.neighbors
        ]
        edge_options: dict[str, Any] = {
            "weights": self.weights,
            "relations": self.relations,
            "times": self.times,
        }
        if self.stored:
            if self.id is None or self.features is not None or self.degree is not None:
                raise InputError(
                    'a node with `"stored": true` must have an `id`, and no `features` or `degree`'
                )
            ref = Ref(self.id, self.type)
            return ref.with_neighbors(neighbors, **edge_options) if neighbors else ref
        if (
            self.stored is None
            and self.id is not None
            and self.features is None
            and not (neighbors or is_write)
        ):
            raise InputError(
                f'node {quote_value(self.id)} has only an id; add `"stored": true` for the stored node, '
                'or `"stored": false` for a new node without features and neighbors'
            )
        return ClientNode(
            self.id,
            type=self.type,
            # The client checks each item of a list, but not of an array.
            features=np.array(self.features) if isinstance(self.features, list) else self.features,
            neighbors=neighbors,
            degree=self.degree,
            **edge_options,
        )


class NodesRequest(Body):
    """The nodes of a read. With `skip_unknown`, an unknown neighbor is dropped instead of being an error."""

    nodes: Annotated[list[Node], _LIMITED_QUERIES]
    skip_unknown: bool = False


class EmbedRequest(NodesRequest):
    """The nodes to embed. A temporal model uses the events before `time`."""

    time: Time | None = None


class RecommendRequest(Body):
    """The queries, which are either `nodes` or `vectors`, and the `type` and number `k` of their hits."""

    nodes: Annotated[list[Node], _LIMITED_QUERIES] | None = None
    vectors: Annotated[list[list[float]], _LIMITED_QUERIES] | None = None
    type: str | None = None
    k: Annotated[int, Meta(ge=1)] = 10
    where: Where | list[Where | None] | None = None
    exclude: IdLists | None = None
    among: IdLists | None = None
    exclude_neighbors: bool | list[str] = True
    negative: IdLists | None = None
    rerank: bool = True
    boost: list[tuple[Where, float]] | None = None
    max_per: dict[str, Count] | None = None
    diversity: Annotated[float, Meta(ge=0, le=1)] = 0.0
    new: Count = 0
    max_new: Count | None = None
    offset: Count = 0
    metric: Metric | None = None
    model: str | None = None
    time: Time | None = None
    columns: list[str] | None = None
    explain: bool = False
    skip_unknown: bool = False


class SubgraphRequest(Body):
    """A subgraph in which row `edge_index[1][i]` aggregates from row `edge_index[0][i]`."""

    x: Features
    edge_index: list[list[int]]
    targets: Annotated[list[int], _LIMITED_QUERIES] | None = None
    type: list[str] | str | None = None
    ids: list[Id] | None = None
    weights: list[float] | None = None
    relations: list[str] | str | None = None
    degree: list[int] | None = None


class Graph(Body):
    """A whole graph. `x` has a row for each node, or a list of values for each column name."""

    x: Features
    edge_index: list[list[int]]
    weights: list[float] | None = None
    type: list[str] | str | None = None
    relations: list[str] | str | None = None


class GraphsRequest(Body):
    """Independent whole graphs."""

    graphs: Annotated[list[Graph], _LIMITED_QUERIES]


class EmbedGraphsRequest(GraphsRequest):
    """The graphs to embed. With `"pool": false`, each node is embedded instead of each graph."""

    pool: bool = True


class SearchRequest(Body):
    """The words that a node's id, text columns or categories must contain, ignoring case."""

    text: Annotated[str, Meta(max_length=4096)] = ""
    type: str | None = None
    k: Annotated[int, Meta(ge=1, le=100)] = 10
    columns: list[str] | None = None


class ExportRequest(Body):
    """The type whose embeddings to export; by default, every type."""

    type: str | None = None


class UpsertRequest(Body):
    """The nodes to store. Each needs an id."""

    nodes: Annotated[list[Node], Meta(max_length=MAX_UPSERTS)]


class EdgesRequest(Body):
    """Edges as pairs of ids, whose source and target types are `types`."""

    edges: list[Annotated[list[Id], _PAIR]]
    types: Annotated[list[str], _PAIR] | None = None
    relation: str | None = None
    times: list[Time] | Time | None = None


class AddEdgesRequest(EdgesRequest):
    """Edges to add. Set `idempotency_key` to make it safe to retry an `increment`."""

    weights: list[float] | None = None
    features: list[list[float]] | None = None
    increment: bool = False
    create_missing: bool = True
    idempotency_key: str | None = None


class Reference(Body):
    """A stored node."""

    id: Id
    type: str | None = None
    stored: Annotated[bool, Meta(description="Ignored, so that a read's reference is valid here.")] = True


class DeleteRequest(Body):
    """The nodes to delete. `type` applies to those that have none."""

    nodes: list[Id | Reference]
    type: str | None = None
    time: Time | None = None


class GetRequest(Body):
    """The nodes to read. `type` applies to those that have none. `"neighbors": false` omits their edges."""

    nodes: Annotated[list[Id | Reference], _LIMITED_QUERIES]
    type: str | None = None
    neighbors: bool = True


class AddColumnRequest(Body):
    """A new column. Only a vector has a `width`. Retraining never reads a `filter_only` column."""

    type: str | None
    name: str
    kind: Kind
    width: Count = 0
    filter_only: bool = False


class RolloutRequest(Body):
    """The name of a model in the server's --models directory. `force` accepts one that scored worse."""

    name: str
    force: bool = False
