"""Looks up ids on a running server, so that `ingest` keeps their stored format: `46.0` or `46`."""

from itertools import batched
from typing import Any

import numpy as np

from nodekin import Client
from nodekin_graph.arrays import BoolArray
from nodekin_tables.float_ids import KnownIds

IDS_PER_REQUEST = 1000


def get_server_ids(client: Client, dim: int) -> KnownIds:
    """Returns the lookup of the ids in the server's store. `dim` is the width of its embeddings."""

    def search_ids(type_name: str, **options: Any) -> list[str]:
        hits = client.recommend(np.ones((1, dim)), type_name, IDS_PER_REQUEST, **options)[0]
        return [hit.id for hit in hits]

    def contains_ids(type_name: str, ids: list[str]) -> BoolArray:
        stored_ids = set()
        for batch in batched(ids, IDS_PER_REQUEST, strict=False):
            stored_ids.update(search_ids(type_name, among=batch, skip_unknown=True))
        return np.array([node_id in stored_ids for node_id in ids], np.bool_)

    return KnownIds(contains_ids, search_ids)
