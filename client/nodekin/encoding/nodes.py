"""Converts Nodes and Refs to the node table of a request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nodekin.encoding.features import write_features
from nodekin.encoding.times import encode_times
from nodekin.encoding.values import compact_broadcast, format_id
from nodekin.errors import InvalidArgumentError
from nodekin.nodes import Id, Node, Ref, SessionRef
from nodekin.results import Hit
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import UNSET_WEIGHT


def write_nodes(
    request: pb.EmbedRequest | pb.RecommendRequest | pb.UpsertRequest, nodes: Sequence[Node | Ref]
) -> None:
    """Writes `nodes` as the first rows of `request.nodes`, followed by the Nodes among their neighbors.

    If there are such further rows, `request.targets` selects the rows of `nodes`.
    """
    message = request.nodes
    rows = list(nodes)
    if not _write_packed_neighbors(message, rows):
        _write_neighbors(message, rows, is_read=not isinstance(request, pb.UpsertRequest))
    message.count = len(rows)
    if len(rows) > len(nodes):
        request.targets.extend(range(len(nodes)))
    types, features = [], []
    has_ids = has_degrees = False
    for row in rows:
        types.append(row.type or "")
        features.append(row.features if isinstance(row, Node) else None)
        has_ids = has_ids or row.id is not None or isinstance(row, Ref)
        has_degrees = has_degrees or (isinstance(row, Node) and row.degree is not None)
    message.types.extend(compact_broadcast(types, ""))
    if has_ids:
        message.ids.extend(
            ["" if isinstance(row, Node) and row.id is None else format_id(row.id) for row in rows]
        )
        message.stored.extend(compact_broadcast([isinstance(row, Ref) for row in rows], False))
    if has_degrees:
        degrees = [row.degree if isinstance(row, Node) else None for row in rows]
        message.degrees.extend([-1 if degree is None else degree for degree in degrees])
    write_features(message, features)


def _write_packed_neighbors(message: pb.Nodes, rows: list[Node | Ref]) -> bool:
    """Writes the neighbors if all are plain string ids, and returns whether they are.

    This is the common case, and it runs no Python code per neighbor.
    """
    neighbor_ids: list[Any] = []
    neighbor_counts = []
    for row in rows:
        if not isinstance(row, (Node, SessionRef)):
            neighbor_counts.append(0)
        elif (
            row.weights is None
            and row.relations is None
            and row.times is None
            and type(row.neighbors) in (list, tuple)
        ):
            neighbor_ids += row.neighbors
            neighbor_counts.append(len(row.neighbors))
        else:
            return False
    try:
        packed_ids = "\0".join([*neighbor_ids, ""])
    except TypeError:
        return False
    if packed_ids.count("\0") != len(neighbor_ids):
        return False
    message.neighbors.packed_ids = packed_ids
    if len(rows) > 1:
        message.neighbors.counts.extend(neighbor_counts)
    return True


def _write_neighbors(message: pb.Nodes, rows: list[Node | Ref], is_read: bool) -> None:
    """Writes any neighbors. Appends each neighboring Node to `rows` once, so shared nodes and cycles work."""
    index_by_object = {id(row): index for index, row in enumerate(rows)}
    stored_neighbors: list[tuple[str, str, str, float | None]] = []
    links: list[tuple[int, int, str, float | None]] = []
    times: list[float | None] = []
    for index, row in enumerate(rows):  # `rows` grows during the loop
        previous_count = len(stored_neighbors)
        for neighbor, relation, weight, time in (
            _zip_neighbors(row) if isinstance(row, Node | SessionRef) else ()
        ):
            if isinstance(neighbor, Node):
                if index_by_object.setdefault(id(neighbor), len(rows)) == len(rows):
                    rows.append(neighbor)
                links.append((index_by_object[id(neighbor)], index, relation, weight))
                if time is not None:
                    raise InvalidArgumentError(
                        "a node with `times` has a nested Node; pass its neighbors as ids or Refs"
                    )
                continue
            if isinstance(neighbor, SessionRef):
                raise InvalidArgumentError(
                    f"the stored neighbor {neighbor.id!r:.60} has additional neighbors, "
                    "which only a query may have; remove them, or store them with `add_edges`"
                )
            if isinstance(neighbor, Ref | Hit):
                stored_neighbors.append((format_id(neighbor.id), neighbor.type or "", relation, weight))
            else:
                stored_neighbors.append((format_id(neighbor), "", relation, weight))
            times.append(time)
        message.neighbors.counts.append(len(stored_neighbors) - previous_count)
    message.neighbors.times.extend(_fill_missing_times(times, is_read))
    if stored_neighbors:
        ids, types, relations, weights = map(list, zip(*stored_neighbors))
        message.neighbors.ids.extend(ids)
        message.neighbors.types.extend(compact_broadcast(types, ""))
        message.neighbors.relations.extend(compact_broadcast(relations, ""))
        message.neighbors.weights.extend(_encode_weights(weights))
    if links:
        sources, targets, relations, weights = map(list, zip(*links))
        message.links.sources.extend(sources)
        message.links.targets.extend(targets)
        message.links.relations.extend(compact_broadcast(relations, ""))
        message.links.weights.extend(_encode_weights(weights))


def _fill_missing_times(times: list[float | None], is_read: bool) -> list[float]:
    """Replaces each None with NaN, which only a read accepts. Returns an empty list if all are None."""
    if not (time_count := len(times) - times.count(None)):
        return []
    if time_count < len(times) and not is_read:
        raise InvalidArgumentError(
            f"the nodes have {time_count} `times` for {len(times)} stored neighbors; "
            "set `times` on every node that has neighbors, and pass those as ids or Refs"
        )
    return [math.nan if time is None else time for time in times]


def _encode_weights(weights: list[Any]) -> list[float]:
    """Replaces each None with UNSET_WEIGHT. Returns an empty list if all are None."""
    if None not in weights:
        return weights
    if weights.count(None) == len(weights):
        return []
    return [UNSET_WEIGHT if weight is None else weight for weight in weights]


def _zip_neighbors(node: Node | SessionRef) -> list[tuple[Id | Ref | Node, str, float | None, float | None]]:
    """Returns (neighbor, relation, weight, time) for each neighbor of `node`."""
    if isinstance(node.neighbors, str | bytes):
        raise InvalidArgumentError(f"`neighbors` must be a list, got a string; pass [{node.neighbors!r:.60}]")
    if isinstance(node.neighbors, Mapping):
        raise InvalidArgumentError(
            "`neighbors` must be a list, got a mapping; pass the weights as `weights=`"
        )
    neighbor_count = len(node.neighbors)
    relations = (
        [node.relations or ""] * neighbor_count if isinstance(node.relations, str | None) else node.relations
    )
    weights: Sequence[float | None] = (
        [None] * neighbor_count if node.weights is None else [float(weight) for weight in node.weights]
    )
    if not neighbor_count == len(relations) == len(weights):
        raise InvalidArgumentError(
            f"a node has {neighbor_count} neighbors, {len(weights)} weights and {len(relations)} relations; "
            "expected one weight and one relation per neighbor"
        )
    times: Sequence[float | None] = (
        [None] * neighbor_count if node.times is None else encode_times(node.times, neighbor_count)
    )
    return list(zip(node.neighbors, relations, weights, times))
