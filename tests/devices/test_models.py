"""A device's embeddings equal the CPU's, also when its memory is full."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from nodekin import Client, Node, Ref, ResourceExhaustedError
from nodekin_graph.backends.onnx import rewrites
from nodekin_graph.device import Device, open_cpu_embedder
from nodekin_graph.errors import StateError
from nodekin_graph.features.encoders import VectorEncoder
from nodekin_graph.inference.full_graph import embed_graph
from nodekin_graph.model.directory import Model
from nodekin_graph.onnx_session import CUDA_PROVIDER, open_session, validate_provider_assignment
from nodekin_models.backends.cuda import TorchAccelerator, TorchRuntime
from nodekin_models.recipe import parse_recipe
from nodekin_models.training.trainer import train
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.store.maintenance import build_store
from tests.devices.conftest import TorchOnCpu, skip_without_gpu
from tests.support.fixtures import WIDTH, assert_close, assert_same, export_by_id, generate_plain_graph
from tests.support.synthetic_graphs import write_planted_groups

FEATURES, _ = generate_plain_graph()
CUDA_KERNELS = set((Path(__file__).parent / "cuda_kernels.txt").read_text().splitlines()) | {"Constant"}


def generate_unseen_nodes(node_count, max_degree=20, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Node(
            features=rng.standard_normal(WIDTH),
            neighbors=rng.permutation(list(FEATURES))[: rng.integers(max_degree)].tolist(),
        )
        for _ in range(node_count)
    ]


def apply_writes(client):
    """Adds more nodes than the tables' spare capacity. Returns a hub that is wider than any GPU batch."""
    client.upsert(
        [Node(f"new{index}", features=FEATURES["n1"] * index / 99, neighbors=["n2"]) for index in range(150)]
    )
    client.upsert([Node("n3", features=-FEATURES["n3"])])
    client.delete(["n4"])
    client.flush()
    return Node(neighbors=[f"new{index}" for index in range(150)])


def test_served_embeddings_equal_the_cpus_before_and_after_writes(get_fixture, model_name, serve, device):
    cpu_client = serve(get_fixture("plain", model_name))
    device_client = serve(get_fixture("plain", model_name), device=device)
    nodes = [
        *generate_unseen_nodes(200),
        Node(neighbors=[Node(features=FEATURES["n1"], neighbors=["n2"])]),
        Ref("n1"),
    ]
    for batch in (nodes[:200], nodes[:1], nodes[:17], nodes):
        assert_close(device_client.embed(batch), cpu_client.embed(batch))
    apply_writes(device_client)
    hub = apply_writes(cpu_client)
    for batch in (nodes[:200], [hub]):
        assert_close(
            device_client.embed(batch, skip_unknown=True), cpu_client.embed(batch, skip_unknown=True)
        )
    stored_refs = [Ref(node_id) for _, node_id in export_by_id(cpu_client)]
    assert_close(device_client.embed(stored_refs), cpu_client.embed(stored_refs))
    assert (device_client.info().device, device_client.info().backend) == ("cuda", device.runtime.name)


def test_full_graph_embeddings_of_several_types_equal_the_cpus(get_fixture, model_name, device):
    fixture = get_fixture("shop", model_name)
    graph, adjacency = fixture.graph, fixture.graph.build_adjacency()
    expected = embed_graph(open_cpu_embedder(fixture.model), graph, adjacency)[-1]
    assert_close(embed_graph(device.load_model(fixture.model).embedder, graph, adjacency)[-1], expected)
    embedder = device.load_model(fixture.model).embedder
    assert_close(embed_graph(embedder, graph, adjacency, last_only=True), [expected])


def test_half_precision_reports_its_error_and_does_not_affect_stored_embeddings(get_fixture, serve, device):
    cpu_client = serve(get_fixture("plain", "gat"))
    half_client = serve(get_fixture("plain", "gat"), device=dataclasses.replace(device, half=True))
    apply_writes(cpu_client)
    apply_writes(half_client)
    actual, expected = (
        client.embed(generate_unseen_nodes(50), skip_unknown=True) for client in (half_client, cpu_client)
    )
    assert 1e-6 < np.abs(actual - expected).max() < 1e-2 * np.abs(expected).max()
    assert "half-precision rows is within" in half_client.info().device_reason
    assert_same(
        {key: half_client.embed([Ref(key[1])])[0] for key in export_by_id(cpu_client)},
        export_by_id(cpu_client),
    )


def test_half_precision_handles_rows_outside_the_float16_range(get_fixture, serve, device):
    fixture = get_fixture(
        "plain", "gat"
    )  # with an identity encoder, like an imported model, it does not clip
    manifest = fixture.model.manifest.__replace__(encoders=((VectorEncoder.create_identity("x", WIDTH),),))
    fixture = dataclasses.replace(fixture, model=Model(fixture.model.directory, manifest))
    cpu_client, half_client = serve(fixture), serve(fixture, device=dataclasses.replace(device, half=True))
    for client in (cpu_client, half_client):
        client.upsert([Node("huge", features=FEATURES["n1"] * 1e7)])
    np.testing.assert_allclose(
        *(client.embed([Node(neighbors=["huge"])]) for client in (half_client, cpu_client)), rtol=1e-3
    )


def test_concurrent_requests_get_correct_results_during_a_checkpoint(get_fixture, serve, device):
    cpu_client, device_client = serve(get_fixture("plain")), serve(get_fixture("plain"), device=device)
    requests = [generate_unseen_nodes(1 + seed % 20, 1 + seed % 50, seed) for seed in range(160)]
    with ThreadPoolExecutor(16) as pool:
        checkpoint = pool.submit(device_client.checkpoint)
        for actual, nodes in zip(pool.map(device_client.embed, requests), requests):
            assert_close(actual, cpu_client.embed(nodes))
        assert checkpoint.result().device == "cuda"
    assert_close(device_client.embed(requests[7]), cpu_client.embed(requests[7]))


def test_device_tables_are_freed_with_their_host_tables(get_fixture, device):
    backend = device.load_model(get_fixture("plain").model).embedder.backend
    backend.mirror_tables([np.zeros((5, 8), np.float32) for _ in range(2)], for_unseen_nodes=True)
    gc.collect()
    assert not backend._device_tables
    assert not backend._batchers


@pytest.mark.parametrize("failing_method", ["upload_table", "write_rows"])
def test_rows_are_gathered_on_the_host_after_a_failed_allocation(
    get_fixture, serve, monkeypatch, caplog, failing_method
):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TorchAccelerator, failing_method, raise_out_of_memory)
    cpu_client = serve(get_fixture("plain"))
    device_client = serve(get_fixture("plain"), device=Device("cuda", TorchOnCpu()))
    apply_writes(device_client)
    hub = apply_writes(cpu_client)
    nodes = [hub, *generate_unseen_nodes(2000)]
    assert_close(device_client.embed(nodes, skip_unknown=True), cpu_client.embed(nodes, skip_unknown=True))
    assert "host" in caplog.text


def test_an_out_of_memory_error_fails_one_read_and_no_write(get_fixture, serve, monkeypatch):
    monkeypatch.setattr("nodekin_graph.backends.self_test._find_crossover", lambda *_: 0)
    cpu_client = serve(get_fixture("plain"))
    device_client = serve(get_fixture("plain"), device=Device("cuda", TorchOnCpu()))

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(TorchAccelerator, "_to_tensor", raise_out_of_memory)
        patch.setattr("nodekin_models.backends.cuda._TorchStagingBuffers.run_inference", raise_out_of_memory)
        with pytest.raises(ResourceExhaustedError, match="GPU"):
            device_client.embed(generate_unseen_nodes(3))
        apply_writes(cpu_client)
        apply_writes(device_client)
    assert_close(
        *(client.embed(generate_unseen_nodes(9), skip_unknown=True) for client in (device_client, cpu_client))
    )


@pytest.mark.gpu
def test_a_real_out_of_memory_error_fails_one_read(get_fixture, serve):
    device_client = serve(get_fixture("plain"), device=Device("cuda", skip_without_gpu(TorchRuntime())))
    wide_nodes = [Node(neighbors=list(FEATURES), features=FEATURES["n1"])] * 2048
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(ResourceExhaustedError, match="GPU"):
            device_client.embed(wide_nodes * 2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(device_client.embed(wide_nodes)[:1], serve(get_fixture("plain")).embed(wide_nodes[:1]))


def test_an_inaccurate_device_raises_for_cuda_and_falls_back_for_auto(get_fixture, monkeypatch):
    model = get_fixture("plain").model
    from_tensor = TorchAccelerator._from_tensor
    monkeypatch.setattr(
        TorchAccelerator, "_from_tensor", lambda *arguments: from_tensor(*arguments) * np.float32(1.001)
    )
    with pytest.raises(StateError, match=r"differ from the CPU's by 0\.00\d+, expected at most 0\.0001"):
        Device("cuda", TorchOnCpu()).load_model(model)
    loaded_model = Device("auto", TorchOnCpu()).load_model(model)
    assert loaded_model.device.name == "cpu"
    assert "differ from the CPU's" in loaded_model.reason


def test_the_error_names_the_operators_assigned_to_the_cpu(get_fixture):
    session = open_session(
        (get_fixture("plain").model.directory / "arrive.onnx").read_bytes(), record_assignment=True
    )
    validate_provider_assignment(session, "CPUExecutionProvider")
    with pytest.raises(StateError, match="MatMul"):
        validate_provider_assignment(session, CUDA_PROVIDER)


@pytest.mark.parametrize("graph_name", ["plain", "shop"])
def test_every_operator_has_a_cuda_kernel(get_fixture, model_name, graph_name):
    directory = get_fixture(graph_name, model_name).model.directory
    graphs = [path.read_bytes() for path in directory.glob("*.onnx")]
    graphs += [
        rewrites.convert_tables_to_float16((directory / "arrive.onnx").read_bytes()),
        rewrites.build_scatter_graph(False),
    ]
    assert {
        node.op_type for graph in graphs for node in onnx.load_from_string(graph).graph.node
    } <= CUDA_KERNELS


def test_the_torch_back_end_serves_on_the_cpu(get_fixture, tmp_path, serve):
    fixture = get_fixture("plain", "gatv2")
    build_store(tmp_path / "store", fixture.model, fixture.graph)
    with (
        run_server(tmp_path / "store", Settings(device=Device("cpu", TorchRuntime()))) as server,
        Client(server.address) as client,
    ):
        assert (client.info().device, client.info().backend) == ("cpu", "torch")
        assert_close(client.embed(generate_unseen_nodes(5)), serve(fixture).embed(generate_unseen_nodes(5)))


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["link", "walk", "label"])
def test_training_on_a_gpu_reduces_the_loss(model_name, task, tmp_path):
    skip_without_gpu(TorchRuntime())
    recipe = parse_recipe(
        {"model": model_name, "task": task, "dim": 16, "epochs": 30 if task == "label" else 1}
    )
    losses = []
    training_result = train(
        write_planted_groups(tmp_path),
        recipe,
        lambda progress: losses.append(progress.loss),
        device=torch.device("cuda"),
    )
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert task == "walk" or training_result.validation["score"] > 0.25
