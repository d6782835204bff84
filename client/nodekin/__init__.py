"""The client of a nodekin server."""

from nodekin.async_client import AsyncClient
from nodekin.client import Client
from nodekin.credentials import Tls
from nodekin.embeddings import Embeddings
from nodekin.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ModelMismatchError,
    NodekinError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    ServerError,
    UnauthenticatedError,
    UnavailableError,
)
from nodekin.nodes import Graph, Node, Ref, SessionRef
from nodekin.results import (
    Explanation,
    Explanations,
    ExportBatch,
    Hit,
    Info,
    Neighbor,
    Prediction,
    Predictions,
    Reason,
    Recommendations,
    Record,
    RelationInfo,
    StoredNeighbor,
    TypeInfo,
    Written,
)

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceededError",
    "Embeddings",
    "Explanation",
    "Explanations",
    "ExportBatch",
    "FailedPreconditionError",
    "Graph",
    "Hit",
    "Info",
    "InvalidArgumentError",
    "ModelMismatchError",
    "Neighbor",
    "Node",
    "NodekinError",
    "NotFoundError",
    "PermissionDeniedError",
    "Prediction",
    "Predictions",
    "Reason",
    "Recommendations",
    "Record",
    "Ref",
    "RelationInfo",
    "ResourceExhaustedError",
    "ServerError",
    "SessionRef",
    "StoredNeighbor",
    "Tls",
    "TypeInfo",
    "UnauthenticatedError",
    "UnavailableError",
    "Written",
]
