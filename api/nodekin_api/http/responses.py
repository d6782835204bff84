"""The JSON bodies of responses, apart from `Info` and `Written`, which are the client's own."""

from typing import Any, Literal

from msgspec import Struct

from nodekin import results


class Reason(Struct):
    """What proposed a hit as a candidate, and the contribution of each feature to its score."""

    source: str
    contributions: dict[str, float]


class Hit(Struct, omit_defaults=True):
    """A stored node. It has `columns` and `reason` only if the request asked for them."""

    id: str
    type: str
    score: float
    columns: dict[str, Any] | None = None
    reason: Reason | None = None


def convert_hits(hits: list[results.Hit]) -> list[Hit]:
    """Returns the client's `hits`, which are tuples, as objects."""
    return [
        Hit(hit.id, hit.type, hit.score, hit.columns, Reason(*hit.reason) if hit.reason else None)
        for hit in hits
    ]


class RecommendResponse(Struct):
    """The hits of each query, best first."""

    results: list[list[Hit]]
    model: str


class SearchResponse(Struct):
    """The node whose id is the text, then the matches by descending `score`, which is their edge count."""

    results: list[Hit]


class EmbedResponse(Struct):
    """One embedding for each node."""

    embeddings: list[list[float]]
    model: str


class EmbedGraphsResponse(EmbedResponse, omit_defaults=True):
    """One embedding for each graph. Without pooling, one for each node, and the node count of each graph."""

    node_counts: list[int] | None = None


class UpsertResponse(EmbedResponse):
    """The embeddings of the stored nodes, the write's log position, and the number of created nodes."""

    position: int
    created: int
    skipped: int


class ExportBatch(EmbedResponse):
    """One line of an export, with an embedding for each of `ids`."""

    type: str
    ids: list[str]


class DumpChunk(Struct):
    """One line of a dump: base64 `data` to append to the file `name`, and the dump's log position."""

    name: str
    data: bytes
    position: int


class StoredNeighbor(Struct):
    """An edge with the ascending `times` of its events. `direction` is null in an undirected graph."""

    id: str
    type: str
    relation: str
    weight: float
    time: float | None
    times: list[float]
    direction: Literal["in", "out"] | None


class Record(Struct):
    """The stored values and the edges of a node."""

    id: str
    type: str
    features: dict[str, Any]
    neighbors: list[StoredNeighbor]


def convert_record(record: results.Record) -> Record:
    """Returns the client's `record`, which consists of tuples, as objects."""
    neighbors = [StoredNeighbor(*neighbor) for neighbor in record.neighbors]
    return Record(record.id, record.type, record.features, neighbors)


class GetResponse(Struct):
    """One record for each node, or null if the node is not stored."""

    records: list[Record | None]


class Prediction(Struct):
    """The most probable `label`, and for a multi-label model all `labels` with a probability above 0.5."""

    label: str
    probability: float
    labels: list[str]
    probabilities: dict[str, float]


class PredictResponse(Struct):
    """One prediction for each node or graph."""

    predictions: list[Prediction]
    model: str


class Neighbor(Struct):
    """A node that contributes to an embedding, with its mean `weight` over the layers and heads."""

    id: str | None
    type: str
    relation: str | None
    weight: float


class Explanation(Struct):
    """The node itself and its neighbors, and their `weights` with the shape [layers, heads, neighbors]."""

    neighbors: list[Neighbor]
    weights: list[list[list[float]]]


class ExplainResponse(Struct):
    """One explanation for each node."""

    explanations: list[Explanation]
