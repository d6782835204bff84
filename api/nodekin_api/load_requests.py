"""Generates the Recommend requests of a load test: unseen nodes whose neighbors are random stored nodes."""

from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from nodekin import Client, Info, Node, Ref, reads
from nodekin_graph.errors import InputError, format_list, quote_value

MAX_NEIGHBOR_CANDIDATES = 200_000
QUERY_NODE_COUNT = 4096


class _Direction(NamedTuple):
    """A relation over which nodes of `query_type` aggregate from nodes of `neighbor_type`."""

    query_type: str
    relation: str
    neighbor_type: str


def generate_requests(
    client: Client,
    query_type: str | None,
    hit_type: str | None,
    *,
    k: int,
    neighbor_count: int,
    batch_size: int,
) -> list[bytes]:
    """Returns serialized requests with `batch_size` nodes each. The types default to the first relation's."""
    hit_type, nodes = _generate_query_nodes(client, query_type, hit_type, neighbor_count)
    client.recommend(nodes[:batch_size], hit_type, k)  # reports an invalid request before the load starts
    return [
        request.SerializeToString()
        for start in range(0, len(nodes) - batch_size + 1, batch_size)
        for request in reads.build_recommend_call(
            nodes[start : start + batch_size], hit_type, k, skip_unknown=True
        ).requests
    ]


def _generate_query_nodes(
    client: Client, query_type: str | None, hit_type: str | None, neighbor_count: int
) -> tuple[str, list[Node]]:
    """Returns the type to recommend and the query nodes."""
    directions = _list_directions(client.info())
    matching_directions = [
        direction for direction in directions if query_type in (None, direction.query_type)
    ]
    if not matching_directions:
        valid_types = sorted({direction.query_type for direction in directions})
        raise InputError(
            f"--for must be a type that has neighbors ({format_list(valid_types)}), "
            f"got {quote_value(query_type)}"
        )
    query_type, relation, neighbor_type = next(
        (direction for direction in matching_directions if direction.neighbor_type == hit_type),
        matching_directions[0],
    )
    neighbor_lists = _sample_neighbor_lists(client, neighbor_type, neighbor_count)
    if sum(direction.query_type == query_type for direction in directions) == 1:
        nodes = [Node(type=query_type, neighbors=neighbor_ids) for neighbor_ids in neighbor_lists]
    else:  # bare ids would be ambiguous
        nodes = [
            Node(
                type=query_type,
                neighbors=[Ref(node_id, neighbor_type) for node_id in neighbor_ids],
                relations=relation,
            )
            for neighbor_ids in neighbor_lists
        ]
    return hit_type or neighbor_type, nodes


def _list_directions(info: Info) -> list[_Direction]:
    forward_directions = [
        _Direction(relation.source, relation.name, relation.target) for relation in info.relations
    ]
    reverse_directions = [
        _Direction(relation.target, relation.name, relation.source) for relation in info.relations
    ]
    return list(
        dict.fromkeys(reverse_directions if info.directed else forward_directions + reverse_directions)
    )


def _sample_neighbor_lists(client: Client, neighbor_type: str, neighbor_count: int) -> list[list[str]]:
    stored_ids = chain.from_iterable(batch.ids for batch in client.export(neighbor_type))
    candidate_ids = list(islice(stored_ids, MAX_NEIGHBOR_CANDIDATES))
    if not candidate_ids:
        return [[] for _ in range(QUERY_NODE_COUNT)]
    index_lists = np.random.default_rng(0).integers(
        len(candidate_ids), size=(QUERY_NODE_COUNT, neighbor_count)
    )
    return [[candidate_ids[index] for index in indexes] for indexes in index_lists.tolist()]
