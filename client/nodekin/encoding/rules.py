"""Converts the options of `recommend` that need a server of revision 1 to request fields."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from nodekin.encoding.filters import Where, encode_filter
from nodekin.encoding.values import to_list
from nodekin.errors import InvalidArgumentError
from nodekin_protos import nodekin_pb2 as pb

Boosts = Sequence[tuple[Where, float]]  # each is a filter, and the amount to add to the score of a match


def encode_rules(
    exclude_neighbors: bool | Sequence[str],
    boost: Boosts | None,
    max_per: Mapping[str, int] | None,
    max_new: int | None,
    diversity: float,
    offset: int,
    explain: bool,
) -> pb.RecommendRequest | None:
    """Returns a request with only these options, or None if all have their defaults."""
    if (
        exclude_neighbors is True
        and max_new is None
        and not (boost or max_per or diversity or offset or explain)
    ):
        return None
    request = pb.RecommendRequest()
    if not isinstance(exclude_neighbors, (bool, np.bool_)):
        request.keep_neighbors = True
        request.exclude_relations.extend(to_list(exclude_neighbors, "exclude_neighbors"))
    elif not exclude_neighbors:
        request.keep_neighbors = True
    for pair in boost or ():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidArgumentError(
                f"`boost` contains {pair!r:.60}; expected a list of (filter, amount) pairs, "
                'such as [({"on_sale": True}, 0.5)]'
            )
        request.boosts.add(filter=encode_filter(pair[0]), amount=pair[1])
    if max_per:
        for column, limit in dict(max_per).items():
            request.max_per.add(column=column, limit=_encode_count(limit, "max_per"))
    if max_new is not None:
        request.max_new = _encode_count(max_new, "max_new")
    if diversity:
        request.diversity = diversity
    if offset:
        request.offset = _encode_count(offset, "offset")
    if explain:
        request.explain = True
    return request


def _encode_count(count: int, parameter: str) -> int:
    if operator.index(count) < 0:
        raise InvalidArgumentError(f"`{parameter}` must not be negative, got {count}")
    return min(operator.index(count), 2**31)
