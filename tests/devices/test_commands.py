"""The commands, each in a separate process, on a real GPU."""

from contextlib import ExitStack
from importlib.util import find_spec

import pyarrow.parquet as pq
import pytest

from nodekin import Node
from nodekin_models.backends.cuda import TorchRuntime
from nodekin_models.layers import LAYERS
from nodekin_models.recipe import TEMPORAL_MODELS
from tests.conftest import serve_and_connect
from tests.devices.conftest import skip_without_gpu
from tests.support.cli_runner import run_cli_checked, run_cli_server
from tests.support.fault_injection import get_state_after, send_write
from tests.support.fixtures import (
    assert_close,
    assert_same,
    generate_plain_graph,
    generate_shop_rows,
    write_plain_tables,
    write_shop_tables,
)
from tests.support.reference_store import embed_stored_nodes
from tests.support.services import connect_to_worker, get_workers, require_program
from tests.temporal.conftest import generate_random_events, write_event_tables

GPU_OPTIONS = "--device cuda --backend torch"
SHOP_OPTIONS = "--nodes item=items.csv --nodes user=users.csv --edges user:viewed:item=viewed.csv"
EVENT_OPTIONS = "--nodes people.csv --edges events.csv --time when --event-feature size"

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpu():
    skip_without_gpu(TorchRuntime())


def read_embeddings(path):
    return {(row["type"], row["id"]): row["embedding"] for row in pq.read_table(path).to_pylist()}


@pytest.mark.parametrize("model", [*LAYERS, *TEMPORAL_MODELS])
def test_a_model_trains_on_the_gpu_and_its_export_equals_the_cpu_export(model, tmp_path):
    write_shop_tables(tmp_path, generate_shop_rows())
    write_event_tables(tmp_path, generate_random_events())
    tables = EVENT_OPTIONS if model in TEMPORAL_MODELS else SHOP_OPTIONS
    encodings = (
        "" if model in TEMPORAL_MODELS else "--encoding degree --encoding laplacian --encoding random-walk"
    )
    options = f"--model {model} {encodings} --epochs 2 --no-compare --device cuda"
    assert "cuda" in run_cli_checked(f"train {tables} {options} --out model", tmp_path)
    assert "cuda with torch" in run_cli_checked(
        f"export model {tables} {GPU_OPTIONS} --out gpu.parquet", tmp_path
    )
    run_cli_checked(f"export model {tables} --device cpu --out cpu.parquet", tmp_path)
    assert_same(read_embeddings(tmp_path / "gpu.parquet"), read_embeddings(tmp_path / "cpu.parquet"))


def test_writes_update_the_device_tables_of_every_worker(get_fixture, store, tmp_path):
    unseen_nodes = [
        Node(type="user", neighbors=[f"w{index % 2 * 4 + 2}", str(index % 40)], relations="viewed")
        for index in range(2000)
    ]
    with (
        run_cli_server(f"store --workers 2 {GPU_OPTIONS}", tmp_path) as (address, process),
        ExitStack() as stack,
    ):
        clients = [connect_to_worker(worker, address, stack) for worker in get_workers(process)]
        for write_index in range(1, 21):
            send_write(clients[write_index % 2], write_index)
            if write_index == 4:
                clients[1].checkpoint()
        clients[0].flush()
        expected = get_state_after(20).compute_embeddings(get_fixture("shop"), tmp_path)
        for client in clients:
            assert client.info().device == "cuda"
            assert_same(embed_stored_nodes(client, list(expected)), expected)
        actual = [client.embed(unseen_nodes) for client in clients]
    with serve_and_connect(store) as cpu_client:
        assert_close(actual, [cpu_client.embed(unseen_nodes)] * 2)


def test_a_ray_export_on_the_gpu_equals_the_cpu_export(get_fixture, tmp_path):
    require_program(find_spec("ray"), "Ray")
    write_plain_tables(tmp_path, *generate_plain_graph(20_000, 200_000))
    model_directory = get_fixture("plain", "gat").model.directory
    command = f"export {model_directory} --nodes nodes.parquet --edges edges.csv --new-graph"
    assert "cuda" in run_cli_checked(f"{command} {GPU_OPTIONS} --ray local --parts 3 --out parts", tmp_path)
    run_cli_checked(f"{command} --device cpu --out cpu.parquet", tmp_path)
    assert_same(read_embeddings(tmp_path / "parts"), read_embeddings(tmp_path / "cpu.parquet"))
