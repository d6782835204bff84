"""Tests the export to Parquet, .npy, FAISS and pgvector."""

import json

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest

from nodekin import Ref
from nodekin_graph.device import open_cpu_embedder
from nodekin_graph.errors import StateError
from nodekin_server.export import batches, files, pgvector
from nodekin_server.export.batches import ModelInfo
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.fixtures import assert_same, export_by_id, generate_plain_graph, write_plain_tables
from tests.support.services import require_program


def read_export(path):
    """Returns the embeddings of a Parquet or .npy export, by (type, id)."""
    table = pq.read_table(files.get_ids_path(path)).to_pydict()
    vectors = np.load(path) if path.suffix == ".npy" else table["embedding"]
    rows = dict(zip(zip(table["type"], table["id"]), vectors, strict=True))
    assert len(rows) == len(vectors)
    return rows


def export_graph(fixture, graph, output_path):
    return files.write_export(
        output_path,
        ModelInfo.from_model(fixture.model),
        batches.iterate_graph_batches(open_cpu_embedder(fixture.model), graph, output_path),
    )


@pytest.mark.parametrize("name", ["out.parquet", "out.npy"])
def test_repeated_export_equals_the_server(get_fixture, model_name, serve, tmp_path, monkeypatch, name):
    monkeypatch.setattr(batches, "BATCH_BYTES", 1000)
    monkeypatch.setattr(files, "ROW_GROUP_BYTES", 1000)
    fixture, output_path = get_fixture("shop", model_name), tmp_path / "exports" / name
    assert [export_graph(fixture, fixture.graph, output_path) for _ in range(2)] == [fixture.graph.count] * 2
    assert_same(read_export(output_path), export_by_id(serve(fixture)))
    assert set(output_path.parent.iterdir()) == {output_path, files.get_ids_path(output_path)}


def test_nodes_without_edges_are_exported(get_fixture, tmp_path):
    fixture = get_fixture("plain")
    graph = fixture.load(write_plain_tables(tmp_path, generate_plain_graph(5)[0], [("n0", "n1")]))
    export_graph(fixture, graph, tmp_path / "out.parquet")
    assert len(read_export(tmp_path / "out.parquet")) == 5


@pytest.mark.parametrize("name", ["out.parquet", "out.npy", "out.faiss"])
def test_failed_export_keeps_the_previous_files(get_fixture, tmp_path, name):
    fixture, output_path = get_fixture("plain"), tmp_path / name
    export_graph(fixture, fixture.graph, output_path)
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def generate_failing_batches():
        yield batches.EmbeddingBatch("node", ["a"], np.ones((1, 8), np.float32))
        raise ConnectionError

    with pytest.raises(ConnectionError):
        files.write_export(output_path, ModelInfo("other", 8, "dot"), generate_failing_batches())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files


def test_export_does_not_overwrite_a_table(get_fixture, tmp_path):
    write_plain_tables(tmp_path, *generate_plain_graph())
    with pytest.raises(StateError, match="not an earlier export"):
        export_graph(get_fixture("plain"), get_fixture("plain").graph, tmp_path / "nodes.parquet")


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_faiss_export_ranks_by_the_metric(tmp_path, metric):
    vectors = np.random.default_rng(0).standard_normal((50, 8), np.float32)
    ids = [f"0{index}" for index in range(50)]
    embedding_batches = [
        batches.EmbeddingBatch("a", ids[:20], vectors[:20]),
        batches.EmbeddingBatch("b", ids[20:], vectors[20:]),
    ]
    files.write_export(tmp_path / "out.faiss", ModelInfo("model", 8, metric), embedding_batches)
    scores = {
        "dot": vectors @ vectors[3],
        "cosine": vectors @ vectors[3] / np.linalg.norm(vectors, axis=1),
        "l2": -np.linalg.norm(vectors - vectors[3], axis=1),
    }
    rows = faiss.read_index(str(tmp_path / "out.faiss")).search(vectors[3:4], 10)[1][0]
    actual_ids = pq.read_table(tmp_path / "out.ids.parquet")["id"].take(rows).to_pylist()
    assert actual_ids == [ids[index] for index in np.argsort(-scores[metric])[:10]]
    with pytest.raises(StateError, match="has its ids in"):
        files.require_export_target(tmp_path / "out.npy")


def test_pgvector_export_replaces_rows_and_ranks_like_the_server(get_fixture, serve, postgres, tmp_path):
    client, url, table_name = serve(get_fixture("shop")), postgres.create_database(), 'a"; DROP TABLE b; --%s'
    require_program(postgres.has_pgvector(), "pgvector")
    quoted_table_name = '"a""; DROP TABLE b; --%s"'

    def select_rows():
        rows = postgres.query(url, f"SELECT type, id, embedding::text FROM {quoted_table_name}")
        return {(type_name, node_id): json.loads(vector) for type_name, node_id, vector in rows}

    command = f"export --address {client.address} --out {url} --table '{table_name}'"
    run_cli_checked(command, tmp_path)
    postgres.query(
        url, f"CREATE INDEX user_index ON {quoted_table_name} USING hnsw (embedding vector_ip_ops)"
    )
    client.delete(["3"], "item")
    run_cli_checked(command, tmp_path)
    assert_same(select_rows(), expected := export_by_id(client))
    query = client.embed([Ref("1", "user")])
    exact_score = f"(embedding <#> '{query[0].tolist()}') + 0"
    top_query = f"SELECT id FROM {quoted_table_name} WHERE type = 'item' ORDER BY {exact_score} LIMIT 5"
    assert [node_id for (node_id,) in postgres.query(url, top_query)] == [
        hit.id for hit in client.recommend(query, "item", 5)[0]
    ]

    def generate_failing_batches():
        yield batches.EmbeddingBatch("user", ["a"], np.ones((1, 8), np.float32))
        raise ConnectionError

    model_info = ModelInfo.from_model(get_fixture("shop").model)
    narrow_batches = [batches.EmbeddingBatch("user", ["a"], np.ones((1, 2), np.float32))]
    with pytest.raises(ConnectionError):
        pgvector.write_table(url, table_name, model_info, "", generate_failing_batches())
    with pytest.raises(StateError, match="another model"):
        pgvector.write_table(url, table_name, ModelInfo("other", 2, "dot"), "user", narrow_batches)
    assert_same(select_rows(), expected)
    pgvector.write_table(url, table_name, model_info, "user", [])
    assert sorted(select_rows()) == sorted(key for key in expected if key[0] == "item")
    pgvector.write_table(url, table_name, ModelInfo("other", 2, "dot"), "", narrow_batches)
    assert select_rows() == {("user", "a"): [1, 1]}
    assert postgres.query(url, "SELECT count(*) FROM pg_indexes WHERE indexname = 'user_index'") == [(1,)]
    postgres.query(url, "CREATE TABLE embeddings (id text)")
    assert (
        "not an earlier export" in run_cli(f"export --address {client.address} --out {url}", tmp_path).stderr
    )
