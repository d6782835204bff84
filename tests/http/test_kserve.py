"""The REST form of KServe v2, tested with Triton's client."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.http.conftest import serve_http
from tests.server.test_inference_protocol import GRAPH


@pytest.fixture(scope="module")
def gateway(get_fixture):
    with serve_http(get_fixture("plain", "gcn").model.directory) as gateway:
        yield gateway


@pytest.fixture
def client(gateway):
    with triton.InferenceServerClient(gateway.server.http_address) as client:
        yield client


def build_inputs(tensors, binary_names):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary_data=name in binary_names
        )
        for name, array in tensors.items()
    ]


def test_health_and_metadata_describe_the_model(gateway, client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert [client.is_model_ready(*name) for name in (["nodekin"], ["nodekin", "1"], ["other"])] == [
        True,
        True,
        False,
    ]
    assert client.get_server_metadata()["version"] == gateway.grpc.info().version
    metadata = client.get_model_metadata("nodekin", "1")
    assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": [-1, 6]}
    assert metadata["outputs"] == [{"name": "embedding", "datatype": "FP32", "shape": [-1, 8]}]


@pytest.mark.parametrize("binary_names", [(), ("edge_index",), tuple(GRAPH)])
@pytest.mark.parametrize("is_output_binary", [None, False, True])
def test_inference_equals_embed_subgraph(gateway, client, binary_names, is_output_binary):
    outputs = (
        None if is_output_binary is None else [triton.InferRequestedOutput("embedding", is_output_binary)]
    )
    result = client.infer("nodekin", build_inputs(GRAPH, binary_names), outputs=outputs, request_id="7")
    expected = gateway.grpc.embed_subgraph(**GRAPH)
    np.testing.assert_array_equal(result.as_numpy("embedding"), expected)
    assert ("data" in result.get_output("embedding")) == (is_output_binary is False)
    assert (result.get_response()["id"], result.get_response()["parameters"]) == (
        "7",
        {"model": expected.model},
    )


def test_invalid_requests_are_rejected_with_a_message(gateway, client):
    with pytest.raises(InferenceServerException, match=r"404.*unknown model 'other'"):
        client.infer("other", build_inputs(GRAPH, ()))
    with pytest.raises(InferenceServerException, match=r"400.*'x' must be FP32"):
        client.infer("nodekin", build_inputs(GRAPH | {"x": GRAPH["x"].astype(np.float64)}, ()))
    with pytest.raises(InferenceServerException, match=r"400.*unknown type 'absent'"):
        client.infer("nodekin", build_inputs(GRAPH, ()), parameters={"type": "absent"})
    tensor = {"name": "targets", "datatype": "INT64", "shape": [1]}
    for fields, headers, message in (
        ({"data": [0.5]}, {}, "array of integers"),
        ({"data": [[0], [1, 2]]}, {}, "array of integers"),
        ({"data": [2**70]}, {}, "invalid argument"),
        ({"data": [[0, 1]]}, {}, "has 16 bytes"),
        ({"parameters": {"binary_data_size": 8}}, {}, "sum to 8"),
        ({}, {"inference-header-content-length": "999"}, "at most the body's length"),
    ):
        response = gateway.http.post(
            "/v2/models/nodekin/infer", json={"inputs": [tensor | fields]}, headers=headers
        )
        assert (response.status_code, message in response.json()["error"]) == (400, True), response.text
