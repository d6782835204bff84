"""The Open Inference Protocol, tested with Triton's client."""

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from nodekin_server.rpc.auth import AuthConfig, read_keys
from tests.conftest import serve_and_connect

X = np.random.default_rng(0).standard_normal((4, 6), np.float32)
GRAPH = {"x": X, "edge_index": np.array([[1, 2, 3], [0, 0, 1]]), "targets": np.array([1, 0])}


@pytest.fixture(scope="module")
def client(get_fixture):
    with serve_and_connect(get_fixture("plain", "gcn").model.directory) as client:
        yield client


def run_inference(address, tensors, name="nodekin", **options):
    inputs = [
        triton.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in tensors.items()
    ]
    with triton.InferenceServerClient(address) as triton_client:
        return triton_client.infer(
            name, inputs, outputs=[triton.InferRequestedOutput("embedding")], **options
        )


def test_health_and_metadata_describe_the_model(client):
    with triton.InferenceServerClient(client.address) as triton_client:
        assert triton_client.is_server_live()
        assert triton_client.is_server_ready()
        assert triton_client.is_model_ready("nodekin")
        assert not triton_client.is_model_ready("other")
        assert triton_client.get_server_metadata().version == client.info().version
        model_metadata = triton_client.get_model_metadata("nodekin")
    assert [
        (tensor.name, tensor.datatype, tensor.shape)
        for tensor in (*model_metadata.inputs, *model_metadata.outputs)
    ] == [
        ("x", "FP32", [-1, 6]),
        ("edge_index", "INT64", [2, -1]),
        ("targets", "INT64", [-1]),
        ("embedding", "FP32", [-1, 8]),
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"degree": np.array([5, 9, 2, 1])},
        {"edge_index": np.empty((2, 0), np.int64)},
        {"targets": np.empty(0, int)},
    ],
)
def test_inference_equals_embed_subgraph(client, overrides):
    result = run_inference(client.address, GRAPH | overrides, request_id="r1")
    np.testing.assert_array_equal(result.as_numpy("embedding"), client.embed_subgraph(**GRAPH | overrides))
    assert result.get_response().id == "r1"


def test_typed_contents_and_reflection_are_supported(client):
    request = service_pb2.ModelInferRequest(model_name="nodekin")
    request.inputs.add(name="x", datatype="FP32", shape=X.shape).contents.fp32_contents.extend(X.ravel())
    request.inputs.add(name="edge_index", datatype="INT64", shape=[2, 1]).contents.int64_contents.extend(
        [1, 0]
    )
    with grpc.insecure_channel(client.address) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        assert len(pool.FindServiceByName("inference.GRPCInferenceService").methods) == 6
    assert reply.raw_output_contents == [client.embed_subgraph(X, [[1], [0]]).tobytes()]


@pytest.mark.parametrize(
    ("overrides", "name", "message"),
    [
        ({}, "other", "NOT_FOUND.*only model"),
        ({"x": X.astype(np.float64)}, "nodekin", "INVALID_ARGUMENT.*FP32"),
        ({"x": X[:, :5].copy()}, "nodekin", "INVALID_ARGUMENT.*width must be 6"),
        ({"targets": np.array([-1])}, "nodekin", "INVALID_ARGUMENT.*targets"),
        ({"edge_index": np.array([[4], [0]])}, "nodekin", "INVALID_ARGUMENT.*edge_index"),
        ({"y": X}, "nodekin", "INVALID_ARGUMENT.*'y'"),
    ],
)
def test_invalid_tensors_are_rejected_with_the_cause(client, overrides, name, message):
    with pytest.raises(InferenceServerException, match=message):
        run_inference(client.address, GRAPH | overrides, name)


def test_inference_requires_a_key_and_health_does_not(get_fixture):
    key = "0123456789abcdef"
    with serve_and_connect(
        get_fixture("plain").model.directory, auth=AuthConfig(read_keys(f"read:{key}", ""))
    ) as client:
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            run_inference(client.address, GRAPH)
        assert (
            run_inference(client.address, GRAPH, headers={"authorization": f"Bearer {key}"})
            .as_numpy("embedding")
            .any()
        )
        with triton.InferenceServerClient(client.address) as triton_client:
            assert triton_client.is_server_ready()
