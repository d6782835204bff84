"""An export of recommendations equals `recommend`."""

import json

import pandas
import pytest

from nodekin import Ref
from nodekin_api import LocalClient, UserError, export_recommendations
from nodekin_server.engine import top_k
from nodekin_server.export import hits
from tests.support.cli_runner import run_cli, run_cli_checked


def assert_equals_recommend(path, client, **options):
    """Asserts that the file has the hits of every user, in the order of `export`."""
    ids = [node_id for batch in client.export("user") for node_id in batch.ids]
    expected = client.recommend([Ref(node_id, "user") for node_id in ids], "item", **options).to_pandas()
    actual = pandas.read_parquet(path)
    assert list(actual.columns) == ["query_id", "rank", "id", "score"]
    assert actual.query_id.tolist() == [ids[index] for index in expected.query_index]
    assert (actual["rank"].tolist(), actual.id.tolist()) == (expected["rank"].tolist(), expected.id.tolist())
    assert actual.score.tolist() == pytest.approx(expected.score.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"k": 100},
        {"k": 3, "where": {"price": {"gt": 5}}, "exclude": ["1"], "exclude_neighbors": ["rated"]},
        {"k": 4, "max_per": {"brand": 1}, "boost": [({"shelf": "top"}, 0.5)], "diversity": 0.2, "offset": 1},
        {"k": 2, "among": ["1", "2", "3"], "metric": "cosine"},
        {"k": 2, "where": {"brand": "none"}},
    ],
)
def test_an_export_of_a_served_store_equals_recommend(store, tmp_path, monkeypatch, options):
    monkeypatch.setattr(top_k, "MAX_BATCH_QUERIES", 4)
    monkeypatch.setattr(hits, "ROW_GROUP_BYTES", 500)
    monkeypatch.setenv("NODEKIN_THREADS", "3")
    with LocalClient(store) as client:
        client.add_edges([("new", "2"), ("new", "new")], relation="viewed")
        client.delete([Ref("7", "user"), Ref("7", "item")])
        client.flush()
        path = tmp_path / "hits.parquet"
        result = export_recommendations(store, output=path, query_type="user", type="item", **options)
        assert_equals_recommend(path, client, **options)
        assert result.query_count == client.info().types["user"].count
    assert result.hit_count == len(pandas.read_parquet(path))


def test_invalid_options_are_rejected_and_no_other_file_is_replaced(store, tmp_path):
    (tmp_path / "other.parquet").write_text("data")
    valid_options = {"output": tmp_path / "hits.parquet", "query_type": "user", "type": "item"}
    for options, message in (
        ({"output": tmp_path / "hits.npy"}, "expected the suffix .parquet"),
        ({"output": tmp_path / "other.parquet"}, "not an earlier export"),
        ({"query_type": None}, "a type is needed"),
        ({"k": 0}, "at least 1"),
        ({"where": {"none": 1}}, "has no column"),
        ({"among": ["none"]}, "none"),
    ):
        with pytest.raises(UserError, match=message):
            export_recommendations(store, **valid_options | options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other.parquet", "store"]


def test_the_commands_add_a_column_get_export_and_dump(store, tmp_path, open_client):
    with open_client(store) as client:
        run_cli_checked(f"add-column size number --type item --address {client.address}", tmp_path)
        lines = run_cli_checked(f"get 1 none --type item --address {client.address}", tmp_path).splitlines()
        record, missing_record = map(json.loads, lines)
        assert (record["features"]["size"], missing_record) == (None, None)
        assert record["neighbors"] == [edge._asdict() for edge in client.get(["1"], "item")[0].neighbors]
        assert "as of write 1" in run_cli_checked(f"dump --address {client.address} --out dump", tmp_path)
        options = "--for user --type item --where shelf=top --max-per brand=1 --no-rerank --out hits.parquet"
        run_cli_checked(f"export store --top-k 3 {options}", tmp_path)
        expected_options = {"k": 3, "where": {"shelf": "top"}, "max_per": {"brand": 1}, "rerank": False}
        assert_equals_recommend(tmp_path / "hits.parquet", client, **expected_options)
    assert "need --top-k" in run_cli(f"export store {options}", tmp_path).stderr
    run_cli_checked("export store --out embeddings.parquet", tmp_path)
