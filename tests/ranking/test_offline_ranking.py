"""An export of recommendations, and a store that is built from a dump, rank as the server does."""

import pytest

from nodekin_api import LocalClient, export_recommendations
from tests.ranking.test_ranker import LOG, TRAINING_COUNT, USERS, assert_same_hits, built_store, write_events  # noqa: F401
from tests.server.test_dump import restore_store
from tests.server.test_top_k_export import assert_equals_recommend


@pytest.fixture(scope="module")
def client(built_store):  # noqa: F811
    """A client whose writes are too few to replace the item-item table, so that a new fit would differ."""
    with LocalClient(built_store) as client:
        write_events(client, LOG[TRAINING_COUNT : TRAINING_COUNT + 200])
        client.delete(["6"], "item")
        client.flush()
        yield client


@pytest.mark.parametrize("rerank", [True, False])
def test_an_export_equals_recommend(client, tmp_path, rerank):
    path, options = tmp_path / "hits.parquet", {"k": 5, "rerank": rerank, "where": {"group": {"ne": 1}}}
    export_recommendations(client.address, output=path, query_type="user", type="item", **options)
    assert_equals_recommend(path, client, **options)


def test_a_restored_store_returns_the_same_hits(client, built_store, tmp_path):  # noqa: F811
    with LocalClient(restore_store(client, built_store.with_name("model"), tmp_path)) as restored_client:
        assert_same_hits(restored_client.recommend(USERS, "item"), client.recommend(USERS, "item"))
