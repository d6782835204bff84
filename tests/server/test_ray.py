"""Tests the export on a real Ray cluster of two nodes, one of which declares a GPU."""

import os
import shutil
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from nodekin_graph.backends.onnx.cuda import OnnxRuntime
from nodekin_graph.device import CPU, Device, open_cpu_embedder
from nodekin_graph.errors import InputError, StateError
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_server.export.ray import driver, slices
from nodekin_server.export.ray.cluster import LOOPBACK_ENVIRONMENT, QUIET_ENVIRONMENT, create_offline_home
from nodekin_server.export.ray.storage import StorageLocation
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from nodekin_tables.frames import with_frames
from tests.support.cli_runner import run_cli, run_cli_checked
from tests.support.event_logs import generate_log, replace_edge_table
from tests.support.fixtures import (
    ModelFixture,
    assert_same,
    generate_plain_graph,
    generate_shop_rows,
    index_by_id,
    write_csv,
    write_plain_tables,
    write_shop_tables,
)
from tests.support.services import find_free_port, require_program, run_s3

S3_KEYS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_program(find_spec("ray"), "Ray")
    home_directory = create_offline_home(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET_ENVIRONMENT | LOOPBACK_ENVIRONMENT | home_directory | S3_KEYS).items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        resources = {"num_cpus": 1, "object_store_memory": 100 << 20}
        ray_cluster = Cluster(
            True, head_node_args={**resources, "include_dashboard": False, "_system_config": health_checks}
        )
        ray_cluster.add_node(**resources, num_gpus=1)
        ray.init(ray_cluster.address)
        patch.setattr(driver, "connect_cluster", nullcontext)  # all tests reuse the same workers
        yield ray_cluster
        ray.shutdown()
        ray_cluster.shutdown()


def read_embeddings(directory):
    table = pq.read_table(directory).to_pydict()
    rows = dict(zip(zip(table["type"], table["id"]), table["embedding"]))
    assert len(rows) == len(table["id"])
    return rows


def run_ray_export(fixture, output, tables=None, partition_count=3, device=CPU, type_name=""):
    driver.export_on_ray(
        "",
        fixture.model,
        tables or fixture.tables,
        StorageLocation.from_uri(str(output)),
        type_name,
        partition_count,
        device,
    )
    return read_embeddings(output)


def compute_local_embeddings(fixture, tables=None):
    graph = fixture.load(tables) if tables else fixture.graph
    return index_by_id(
        graph, embed_graph(open_cpu_embedder(fixture.model), graph, graph.build_adjacency())[-1]
    )


def test_ray_export_equals_local_inference(cluster, get_fixture, local_model_name, tmp_path):
    assert_same(
        run_ray_export(get_fixture("shop", local_model_name), tmp_path / "out"),
        compute_local_embeddings(get_fixture("shop", local_model_name)),
    )


def test_any_partition_count_replaces_the_previous_export(cluster, get_fixture, tmp_path):
    fixture, output = get_fixture("directed"), tmp_path / "exports" / "out"
    small_tables = write_plain_tables(tmp_path, generate_plain_graph(5)[0], [("n0", "n1")], directed=True)
    for tables, partition_count in ((small_tables, 9), (None, 1), (None, None)):
        assert_same(
            run_ray_export(fixture, output, tables, partition_count),
            compute_local_embeddings(fixture, tables),
        )
    assert sorted(path.name for path in output.iterdir()) == [
        "_SUCCESS",
        "part-00000.parquet",
        "part-00001.parquet",
    ]
    assert list(output.parent.iterdir()) == [output]
    with pytest.raises(StateError, match="not an earlier export"):
        run_ray_export(fixture, tmp_path)


def test_in_memory_tables_are_exported(cluster, get_fixture, tmp_path):
    fixture = get_fixture("plain")
    (spec,) = fixture.tables.nodes
    tables = msgspec.structs.replace(fixture.tables, nodes=(msgspec.structs.replace(spec, file="nodes"),))
    with with_frames({"nodes": pq.read_table(spec.file)}):
        assert_same(run_ray_export(fixture, tmp_path / "out", tables), compute_local_embeddings(fixture))


def test_repeated_edges_merge_and_tables_join_across_slices(cluster, tmp_path, monkeypatch):
    """It also covers structural encodings, `min_weight` and directories named KEY=VALUE."""
    monkeypatch.setattr(slices, "SLICE_BYTES", 1)
    rng, ids = np.random.default_rng(0), [f"{index:03}" for index in range(40)]
    for kind, kind_ids in (("a", ids[:15]), ("b", ids[15:35])):
        (tmp_path / "nodes" / f"kind={kind}").mkdir(parents=True)
        table = pa.table({"id": kind_ids, "size": rng.random(len(kind_ids))})
        pq.write_table(table, tmp_path / "nodes" / f"kind={kind}" / "0.parquet", row_group_size=10)
    ages = write_csv(tmp_path / "ages.csv", "id,age", zip(ids[::-2], range(20)))
    endpoint_ids, weights = rng.choice(ids, (2, 300)), rng.integers(1, 3, 300)
    edges = pa.table(
        {
            "from": [*endpoint_ids[0], *endpoint_ids[1, :99]],
            "to": [*endpoint_ids[1], *endpoint_ids[0, :99]],
            "w": [*weights, *weights[:99]],
        }
    )
    pq.write_table(edges, tmp_path / "edges.parquet", row_group_size=150)
    nodes = (NodeTable(str(tmp_path / "nodes")), NodeTable(ages))
    edge_tables = (EdgeTable(str(tmp_path / "edges.parquet")),)
    tables = Tables(nodes, edge_tables, weight="w", min_weight=2, aggregate="sum")
    fixture = ModelFixture.create(
        tmp_path, tables, model="gcn", max_neighbors=3, encoding=("degree", "laplacian")
    )
    assert_same(run_ray_export(fixture, tmp_path / "out"), compute_local_embeddings(fixture))


@pytest.mark.parametrize(("aggregate", "time"), [("max", None), ("last", None), ("last", "t")])
def test_aggregation_and_skipped_rows_span_slices(cluster, tmp_path, monkeypatch, caplog, aggregate, time):
    monkeypatch.setattr(slices, "SLICE_BYTES", 1)
    rng = np.random.default_rng(0)
    sources, targets = rng.integers(0, 12, (2, 300))
    columns = {"t": rng.integers(0, 9, 300), "w": rng.integers(-2, 6, 300), "b": targets}
    edges = pa.table(columns | {"a": np.where(np.arange(300) % 10, sources, np.nan)})
    pq.write_table(edges, path := tmp_path / "edges.parquet", row_group_size=100)
    files = Tables(edges=(EdgeTable(str(path)),))
    options = {"source_column": "a", "target_column": "b", "skip_incomplete": True, "aggregate": aggregate}
    fixture = ModelFixture.create(
        tmp_path, msgspec.structs.replace(files, weight="w", min_weight=3, time=time, **options)
    )
    caplog.clear()
    assert_same(run_ray_export(fixture, tmp_path / "out", files), compute_local_embeddings(fixture))
    assert "edges.parquet: skipped 30 rows" in caplog.text


def test_a_relation_column_spans_slices(cluster, get_fixture, tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 1)
    fixture, path = get_fixture("shop"), tmp_path / "log.parquet"
    generate_log().sort_values("action").to_parquet(path, index=False, row_group_size=80)
    tables = replace_edge_table(fixture.tables, path, min_weight=3, aggregate="last")
    assert_same(run_ray_export(fixture, tmp_path / "out", tables), compute_local_embeddings(fixture, tables))


@pytest.mark.parametrize("id_type", [pa.string(), pa.int64()], ids=["floats", "integers"])
def test_float_formatted_ids_match_the_model(cluster, tmp_path, id_type):
    pairs = np.random.default_rng(0).integers(0, 20, (60, 2))
    float_ids = np.char.add(pairs.astype(str), ".0")
    columns = [
        pa.array(endpoint_ids, id_type) for endpoint_ids in (float_ids if id_type == pa.string() else pairs).T
    ]
    pq.write_table(pa.table(columns, names=["a", "b"]), path := tmp_path / "edges.parquet")
    fixture = ModelFixture.create(tmp_path, Tables(edges=(EdgeTable(str(path)),)))
    tables = Tables(edges=(EdgeTable(write_csv(tmp_path / "edges.csv", "a,b", float_ids)),))
    assert_same(run_ray_export(fixture, tmp_path / "out", tables), compute_local_embeddings(fixture))


def test_invalid_tables_are_rejected_and_keep_the_previous_export(
    cluster, get_fixture, tmp_path, monkeypatch
):
    monkeypatch.setattr(slices, "SLICE_BYTES", 1)
    fixture, output = get_fixture("plain"), tmp_path / "out"
    x, edges = generate_plain_graph()
    ids, vectors = list(x), list(x.values())
    expected = run_ray_export(fixture, output)

    def assert_rejected(cause, ids=ids, vectors=vectors, edges=edges):
        tables = write_plain_tables(tmp_path / "tables", x, edges)
        pq.write_table(pa.table({"id": ids, "x": vectors}), tables.nodes[0].file, row_group_size=25)
        with pytest.raises(InputError, match=cause):
            run_ray_export(fixture, output, tables)

    assert_rejected(r"row 60, column 'id': the id 'n3' is repeated", ids=[*ids[:-1], "n3"])
    assert_rejected(r"row 60, column 'x': the vector holds a NaN", vectors=[*vectors[:-1], x["n0"] * np.nan])
    assert_rejected(
        "no id of type 'node' in the edges",
        edges=[(f"other-{source}", f"other-{target}") for source, target in edges],
    )
    assert_rejected(
        "would be different nodes", ids=list(map(str, range(60))), edges=[("1.0", "2.0"), ("3.5", "4.0")]
    )
    with pytest.raises(InputError, match="pass its table with --nodes"):
        run_ray_export(fixture, output, msgspec.structs.replace(fixture.tables, nodes=()))
    with pytest.raises(InputError, match=r"for local models.* is of the transformer family"):
        run_ray_export(get_fixture("plain", "gps"), output)
    assert_same(read_embeddings(output), expected)


def test_command_reads_and_writes_s3(cluster, get_fixture, tmp_path):
    fixture, bucket = get_fixture("plain"), tmp_path / "bucket"
    write_plain_tables(bucket, *generate_plain_graph())
    shutil.copytree(fixture.model.directory, bucket / "model")
    with run_s3() as query:
        s3_location = StorageLocation.from_uri(f"s3://bucket{query}&allow_bucket_creation=true")
        s3_location.filesystem.create_dir("bucket")
        fs.copy_files(str(bucket), "bucket", destination_filesystem=s3_location.filesystem)
        model, nodes, edges, output = (
            f"s3://bucket/{name}{query}" for name in ("model", "nodes.parquet", "edges.csv", "out")
        )
        driver.export_on_ray("", fixture.model, fixture.tables, StorageLocation.from_uri(output), "", 4, CPU)
        options = f"--ray {cluster.address} --parts 2 --out {output}"
        stdout = run_cli_checked(f"export {model} --nodes {nodes} --edges {edges} {options}", tmp_path)
        assert sorted(StorageLocation.from_uri(output).list_names()) == [
            "_SUCCESS",
            "part-00000.parquet",
            "part-00001.parquet",
        ]
        rows = read_embeddings(StorageLocation.from_uri(output).download(tmp_path))
    assert "wrote 60 embeddings to s3://bucket/out, in 2 parts" in stdout
    assert_same(rows, compute_local_embeddings(fixture))


def create_hooked_runtime(hook):
    """Returns a runtime that calls `hook` before each block of the last layer.

    Its class is local, so that Ray serializes it by value.
    """

    class Runtime(OnnxRuntime):
        def open_cpu_backend(self, model):
            backend = super().open_cpu_backend(model)
            compute_next_rows = backend.compute_next_rows

            def compute_with_hook(layer, table, *layer_arguments):
                if layer and len(table) > 1:  # skips the model's self-test on one row
                    hook()
                return compute_next_rows(layer, table, *layer_arguments)

            backend.compute_next_rows = compute_with_hook
            backend.to_bulk_backend = lambda: backend
            return backend

    return Runtime()


def test_layers_run_on_the_node_with_a_gpu(cluster, get_fixture, tmp_path):
    def record_visible_gpus():
        (tmp_path / f"gpus-{os.environ.get('CUDA_VISIBLE_DEVICES')}").touch()

    rows = run_ray_export(
        get_fixture("shop"),
        tmp_path / "out",
        device=Device("auto", create_hooked_runtime(record_visible_gpus)),
        type_name="user",
    )
    assert_same(
        rows,
        {key: row for key, row in compute_local_embeddings(get_fixture("shop")).items() if key[0] == "user"},
    )
    assert [path.name for path in tmp_path.glob("gpus-*")] == ["gpus-0"]


@pytest.mark.parametrize("target", ["worker", "node"])
def test_export_recovers_from_a_killed_process(cluster, get_fixture, tmp_path, target):
    (node,) = cluster.worker_nodes
    raylet_pid = node.all_processes["raylet"][0].process.pid
    marker_path = tmp_path / "killed"

    def kill_process_once():
        if not marker_path.exists() and (
            target == "worker" or raylet_pid in [parent.pid for parent in psutil.Process().parents()]
        ):
            marker_path.touch()
            psutil.Process(raylet_pid if target == "node" else None).kill()
            os._exit(1)

    rows = run_ray_export(
        get_fixture("shop"),
        tmp_path / "out",
        partition_count=8,
        device=Device("cpu", create_hooked_runtime(kill_process_once)),
    )
    assert marker_path.exists()
    assert_same(rows, compute_local_embeddings(get_fixture("shop")))


def test_unreachable_cluster_fails_immediately(get_fixture, tmp_path):
    require_program(find_spec("ray"), "Ray")
    write_shop_tables(tmp_path, generate_shop_rows())
    tables = "--nodes item=items.csv --nodes user=users.csv --edges user:viewed:item=viewed.csv"
    result = run_cli(
        f"export {get_fixture('shop').model.directory} {tables} --ray 127.0.0.1:{find_free_port()} --out out",
        tmp_path,
    )
    assert "the Ray cluster is unreachable" in result.stderr
    assert not Path(tmp_path, "out").exists()
