"""Builds the Call of each write. A write is atomic, so it is one request however large it is."""

import dataclasses
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nodekin import decoding
from nodekin.calls import Call, wrap_argument_errors
from nodekin.embeddings import Embeddings
from nodekin.encoding.features import write_vectors
from nodekin.encoding.nodes import write_nodes
from nodekin.encoding.times import encode_time, encode_times
from nodekin.encoding.values import compact_broadcast, format_id, to_list
from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Id, Node, Ref, Time, Times
from nodekin.results import Info, Written
from nodekin_protos import nodekin_pb2 as pb

Pairs = Iterable[Sequence[Id | Ref]]


@wrap_argument_errors("upsert")
def build_upsert_call(nodes: Sequence[Node]) -> Call[Embeddings]:
    """Returns the call for `Client.upsert` with a list of nodes."""
    nodes = to_list(nodes, "nodes")
    for node in nodes:
        if not isinstance(node, Node):
            raise InvalidArgumentError(
                f"upsert takes Nodes or a DataFrame, but `nodes` contains {node!r:.60}"
            )
    request = pb.UpsertRequest()
    write_nodes(request, nodes)
    return Call("Upsert", [request], decoding.decode_upsert_result)


@wrap_argument_errors("add_edges or remove_edges")
def build_edges_call(
    method: str,
    pairs: Pairs,
    types: tuple[str, str] | None,
    relation: str | None,
    weights: ArrayLike | None,
    times: Times | None = None,
    features: ArrayLike | None = None,
) -> Call[Written]:
    """Returns the call of `method`, "AddEdges" or "RemoveEdges", for (source, target) pairs."""
    pair_list = np.asarray(pairs, object).tolist() if hasattr(pairs, "shape") else to_list(pairs, "edges")
    for pair in pair_list:
        if isinstance(pair, str) or len(pair) != 2:
            raise InvalidArgumentError(f"each edge must be a pair (source, target), got {pair!r:.60}")
    if types is not None and (isinstance(types, str) or len(types) != 2):
        raise InvalidArgumentError(f"`types` must be a pair (source type, target type), got {types!r:.60}")
    source_type, target_type = ("", "") if types is None else types
    sources, source_type = _encode_endpoints([pair[0] for pair in pair_list], source_type, "sources")
    targets, target_type = _encode_endpoints([pair[1] for pair in pair_list], target_type, "targets")
    request = pb.EdgesRequest(
        sources=sources,
        targets=targets,
        source_type=source_type,
        target_type=target_type,
        relation=relation or "",
    )
    if weights is not None or times is not None or features is not None:
        write_edge_attributes(request, weights, times, features)
    return Call(method, [request], decoding.decode_write_result)


def write_edge_attributes(
    request: pb.EdgesRequest, weights: ArrayLike | None, times: Times | None, features: ArrayLike | None
) -> None:
    """Writes the attributes that are not None to `request`, whose `sources` must be set."""
    edge_count = len(request.sources)
    if weights is not None:
        request.weights.extend(encode_weights(weights, edge_count).tolist())
    if times is not None:
        request.times.extend(encode_times(times, edge_count))
    if features is not None and edge_count:
        write_vectors(request.features, np.reshape(features, (edge_count, -1)))


def encode_weights(weights: ArrayLike, edge_count: int) -> NDArray[np.float64]:
    """Returns `weights` as an array, after checking that there is one for each edge."""
    if np.shape(weights) != (edge_count,):
        raise InvalidArgumentError(
            f"`weights` has the shape {np.shape(weights)} for {edge_count} edges; "
            "expected one weight per edge"
        )
    return np.asarray(weights, np.float64)


@wrap_argument_errors("add_edges")
def write_add_options(
    requests: list[pb.EdgesRequest], increment: bool, create_missing: bool, idempotency_key: str | None
) -> None:
    """Writes the options of `add_edges`. An increment always has a key, so that a resend counts once."""
    if not (increment or idempotency_key is not None or not create_missing):
        return
    if idempotency_key == "" or not isinstance(idempotency_key, str | None):
        raise InvalidArgumentError(
            f"`idempotency_key` must be None or a non-empty string, got {idempotency_key!r}"
        )
    if idempotency_key is None:
        idempotency_key = secrets.token_hex(16) if increment else ""
    for index, request in enumerate(requests):
        request.increment = increment
        request.require_nodes = not create_missing
        # The first request has the key itself, so that the server detects its reuse for other edges.
        request.idempotency_key = (
            f"{idempotency_key}\n{index}" if idempotency_key and index else idempotency_key
        )


def merge_write_results(results: list[Written]) -> Written:
    """Returns the last of `results`, with the counts of all of them."""
    counts = ("created", "deleted", "edges_added", "edges_removed", "skipped")
    totals: dict[str, Any] = {name: sum(getattr(result, name) for result in results) for name in counts}
    return dataclasses.replace(results[-1], **totals)


def _encode_endpoints(endpoints: list[Any], type_name: str, role: str) -> tuple[list[str], str]:
    """Returns the ids of `endpoints` and their common type, or "" if no Ref and no `type_name` sets it."""
    type_names = {node.type for node in endpoints if isinstance(node, Ref) and node.type} | (
        {type_name} - {""}
    )
    if len(type_names) > 1:
        raise InvalidArgumentError(
            f"the {role} of `edges` must have one type, got {sorted(type_names)}; make one call per relation"
        )
    ids = [format_id(node.id if isinstance(node, Ref) else node) for node in endpoints]
    return ids, type_names.pop() if type_names else ""


@wrap_argument_errors("delete")
def build_delete_call(
    nodes: Sequence[Ref | Id], default_type: str | None, time: Time | None = None
) -> Call[Written]:
    """Returns the call for `Client.delete`."""
    refs = [node if isinstance(node, Ref) else Ref(node) for node in to_list(nodes, "nodes")]
    types = compact_broadcast([ref.type or default_type or "" for ref in refs], "")
    request = pb.DeleteRequest(ids=[format_id(ref.id) for ref in refs], types=types)
    if time is not None:
        request.time = encode_time(time)
    return Call("Delete", [request], decoding.decode_write_result)


@wrap_argument_errors("add_column")
def build_add_column_call(
    type_name: str | None, name: str, kind: str, width: int, filter_only: bool
) -> Call[Written]:
    """Returns the call for `Client.add_column`."""
    request = pb.AddColumnRequest(
        type=type_name or "", name=name, kind=kind, width=width, filter_only=filter_only
    )
    return Call("AddColumn", [request], decoding.decode_write_result)


def build_flush_call() -> Call[Written]:
    """Returns the call for `Client.flush`."""
    return Call("Flush", [pb.FlushRequest()], decoding.decode_write_result)


def build_checkpoint_call() -> Call[Info]:
    """Returns the call for `Client.checkpoint`."""
    return Call("Checkpoint", [pb.CheckpointRequest()], decoding.decode_info)


@wrap_argument_errors("rollout")
def build_rollout_call(name: str, force: bool = False) -> Call[Info]:
    """Returns the call for `Client.rollout`."""
    return Call("Rollout", [pb.RolloutRequest(name=name, force=force)], decoding.decode_info)


def build_rollback_call() -> Call[Info]:
    """Returns the call for `Client.rollback`."""
    return Call("Rollback", [pb.RollbackRequest()], decoding.decode_info)
