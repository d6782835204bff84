"""The REST form of KServe v2, with Triton's binary tensor extension. It is converted to the gRPC form."""

from http import HTTPStatus
from typing import Annotated, Any

import msgspec
import numpy as np
from litestar.response.base import ASGIResponse

from nodekin.calls import wrap_argument_errors
from nodekin_api.http.gateway_client import GatewayClient
from nodekin_api.http.route import RawRequest, Route
from nodekin_graph.errors import InputError, quote_value
from nodekin_protos import inference_pb2 as oip

JSON_LENGTH_HEADER = "inference-header-content-length"  # the binary tensors follow this many bytes of JSON


class _TensorParameters(msgspec.Struct):
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None  # of an input
    binary_data: bool | None = None  # of an output


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] = []  # flat or nested
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _Output(msgspec.Struct):
    name: str
    parameters: _TensorParameters = msgspec.field(default_factory=_TensorParameters)


class _InferenceRequest(msgspec.Struct):
    inputs: list[_Input]
    id: str = ""
    outputs: list[_Output] = []
    parameters: dict[str, Any] = {}


def _get_liveness(client: GatewayClient) -> ASGIResponse:
    return _build_probe_response("live", client.send_message("ServerLive", oip.ServerLiveRequest()).live)


def _get_readiness(client: GatewayClient) -> ASGIResponse:
    return _build_probe_response("ready", client.send_message("ServerReady", oip.ServerReadyRequest()).ready)


def _get_model_readiness(client: GatewayClient, body: RawRequest) -> ASGIResponse:
    reply = client.send_message("ModelReady", oip.ModelReadyRequest(**body.path_parameters))
    return _build_probe_response("ready", reply.ready, name=body.path_parameters["name"])


def _build_probe_response(key: str, is_healthy: bool, **fields: str) -> ASGIResponse:
    status = HTTPStatus.OK if is_healthy else HTTPStatus.BAD_REQUEST  # the protocol requires 4xx for false
    return ASGIResponse(body=msgspec.json.encode({key: is_healthy, **fields}), status_code=status)


def _get_server_metadata(client: GatewayClient) -> dict[str, Any]:
    reply = client.send_message("ServerMetadata", oip.ServerMetadataRequest())
    return {"name": reply.name, "version": reply.version, "extensions": ["binary_tensor_data"]}


def _get_model_metadata(client: GatewayClient, body: RawRequest) -> dict[str, Any]:
    reply = client.send_message("ModelMetadata", oip.ModelMetadataRequest(**body.path_parameters))
    return {
        "name": reply.name,
        "versions": reply.versions[:],
        "platform": reply.platform,
        "inputs": list(map(_describe_tensor, reply.inputs)),
        "outputs": list(map(_describe_tensor, reply.outputs)),
    }


def _describe_tensor(tensor: oip.Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:]}


def _run_inference(client: GatewayClient, body: RawRequest) -> ASGIResponse:
    length_text = body.headers.get(JSON_LENGTH_HEADER, str(len(body.content)))
    if not length_text.isdecimal() or len(length_text) > 18 or int(length_text) > len(body.content):
        raise InputError(
            f"the header `{JSON_LENGTH_HEADER}` must be an integer of at most the body's length, "
            f"{len(body.content)}, got {quote_value(length_text)}"
        )
    json_length = int(length_text)
    request = msgspec.json.decode(body.content[:json_length], type=_InferenceRequest)
    message = _to_message(request, body.content[json_length:])
    message.model_name = body.path_parameters["name"]
    message.model_version = body.path_parameters.get("version", "")
    is_binary = request.outputs[0].parameters.binary_data if request.outputs else None
    if is_binary is None:
        is_binary = request.parameters.get("binary_data_output") is True
    return _build_inference_response(client.send_message("ModelInfer", message), is_binary)


@wrap_argument_errors("infer")
def _to_message(request: _InferenceRequest, binary_data: bytes) -> oip.ModelInferRequest:
    message = oip.ModelInferRequest(id=request.id)
    message.outputs.extend(oip.RequestedOutput(name=output.name) for output in request.outputs)
    for name, value in request.parameters.items():
        if isinstance(value, str):
            message.parameters[name].string_param = value
    offset = 0
    for tensor in request.inputs:
        message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if (byte_count := tensor.parameters.binary_data_size) is None:
            message.raw_input_contents.append(_encode_values(tensor))
        else:
            message.raw_input_contents.append(binary_data[offset : offset + byte_count])
            offset += byte_count
    if offset != len(binary_data):
        raise InputError(
            f"the inputs' `binary_data_size` sum to {offset}, but {len(binary_data)} bytes follow the JSON"
        )
    return message


def _encode_values(tensor: _Input) -> bytes:
    """Returns the raw contents of a tensor. The servicer rejects a datatype other than FP32 and INT64."""
    is_float = tensor.datatype.startswith("FP")
    values = np.asarray(tensor.data, object).ravel().tolist()
    if not set(map(type, values)) <= ({int, float} if is_float else {int}):
        expected = "numbers" if is_float else "integers"
        raise InputError(f"the `data` of input {quote_value(tensor.name)} must be an array of {expected}")
    return np.array(values, "<f4" if is_float else "<i8").tobytes()


def _build_inference_response(reply: oip.ModelInferResponse, is_binary: bool) -> ASGIResponse:
    output, data = _describe_tensor(reply.outputs[0]), reply.raw_output_contents[0]
    if is_binary:
        output["parameters"] = {"binary_data_size": len(data)}
    else:
        output["data"] = np.frombuffer(data, "<f4").tolist()
    content = msgspec.json.encode(
        {
            "model_name": reply.model_name,
            "model_version": reply.model_version,
            "id": reply.id,
            "parameters": {name: value.string_param for name, value in reply.parameters.items()},
            "outputs": [output],
        }
    )
    if not is_binary:
        return ASGIResponse(body=content)
    headers = {JSON_LENGTH_HEADER: str(len(content))}
    return ASGIResponse(body=content + data, media_type="application/octet-stream", headers=headers)


KSERVE_ROUTES = [
    Route("GET", "/v2", "ServerMetadata", _get_server_metadata),
    Route("GET", "/v2/health/live", "ServerLive", _get_liveness),
    Route("GET", "/v2/health/ready", "ServerReady", _get_readiness),
    *(
        route
        for model_path in ("/v2/models/{name:str}", "/v2/models/{name:str}/versions/{version:str}")
        for route in (
            Route("GET", model_path, "ModelMetadata", _get_model_metadata),
            Route("GET", f"{model_path}/ready", "ModelReady", _get_model_readiness),
            Route("POST", f"{model_path}/infer", "ModelInfer", _run_inference),
        )
    ),
]
