"""Exposes `embed_subgraph` through the Open Inference Protocol (KServe v2)."""

import math

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.descriptor import FileDescriptor

from nodekin_graph.arrays import Array
from nodekin_graph.errors import InputError, UnknownNodeError, format_list, quote_value
from nodekin_graph.schema import Schema
from nodekin_protos import inference_pb2 as oip
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import write_matrix
from nodekin_server.codec.limits import MAX_LINKS, MAX_NODES
from nodekin_server.codec.replies import VERSION
from nodekin_server.rpc.health import Health
from nodekin_server.rpc.servicer import Service

# The stubs use a private proto package, because tritonclient registers `inference` and a second copy
# fails on import. The service is bound under its standard name.
INFERENCE_SERVICE = oip.DESCRIPTOR.services_by_name["GRPCInferenceService"]
INFERENCE_SERVICE_NAME = f"inference.{INFERENCE_SERVICE.name}"
MODEL_NAME = "nodekin"
MODEL_VERSION = "1"
OUTPUT_NAME = "embedding"
# The datatype and rank of each input. ModelMetadata lists only the first three.
INPUTS = {
    "x": ("FP32", 2),
    "edge_index": ("INT64", 2),
    "targets": ("INT64", 1),
    "degree": ("INT64", 1),
    "weights": ("FP32", 1),
}
REQUIRED_INPUTS = ("x", "edge_index")


class InferenceService:
    """Implements GRPCInferenceService by calling a nodekin servicer."""

    def __init__(self, servicer: Service, health: Health) -> None:
        self._servicer = servicer
        self._health = health

    def ServerLive(self, request: oip.ServerLiveRequest) -> oip.ServerLiveResponse:
        """Returns the server's liveness."""
        return oip.ServerLiveResponse(live=self._health.is_live)

    def ServerReady(self, request: oip.ServerReadyRequest) -> oip.ServerReadyResponse:
        """Returns the server's readiness."""
        return oip.ServerReadyResponse(ready=self._health.is_ready)

    def ModelReady(self, request: oip.ModelReadyRequest) -> oip.ModelReadyResponse:
        """Returns whether the server is ready and has the requested model."""
        is_ready = self._health.is_ready and _is_served_model(request.name, request.version)
        return oip.ModelReadyResponse(ready=is_ready)

    def ServerMetadata(self, request: oip.ServerMetadataRequest) -> oip.ServerMetadataResponse:
        """Returns the server's name and version."""
        return oip.ServerMetadataResponse(name=MODEL_NAME, version=VERSION)

    def ModelMetadata(self, request: oip.ModelMetadataRequest) -> oip.ModelMetadataResponse:
        """Returns the datatypes and shapes of the model's tensors, with -1 for a variable dimension."""
        _require_served_model(request.name, request.version)
        reply = oip.ModelMetadataResponse(name=MODEL_NAME, versions=[MODEL_VERSION], platform=MODEL_NAME)
        shapes = {
            "x": [-1, _get_feature_width(self._servicer.schema)],
            "edge_index": [2, -1],
            "targets": [-1],
        }
        for name, shape in shapes.items():
            reply.inputs.add(name=name, datatype=INPUTS[name][0], shape=shape)
        dim = self._servicer.Info(pb.InfoRequest()).dim
        reply.outputs.add(name=OUTPUT_NAME, datatype="FP32", shape=[-1, dim])
        return reply

    def ModelInfer(self, request: oip.ModelInferRequest) -> oip.ModelInferResponse:
        """Returns the embeddings of the request's `targets`, or of all its nodes."""
        _require_served_model(request.model_name, request.model_version)
        if unknown_names := [output.name for output in request.outputs if output.name != OUTPUT_NAME]:
            raise InputError(f"unknown outputs {format_list(unknown_names)}; expected {OUTPUT_NAME!r}")
        embed_reply = self._servicer.Embed(_to_embed_request(request))
        width, data = embed_reply.embeddings.width, embed_reply.embeddings.data
        # tritonclient reads only `raw_output_contents`.
        reply = oip.ModelInferResponse(
            model_name=MODEL_NAME, model_version=MODEL_VERSION, id=request.id, raw_output_contents=[data]
        )
        reply.outputs.add(name=OUTPUT_NAME, datatype="FP32", shape=[len(data) // (4 * width), width])
        reply.parameters["model"].string_param = embed_reply.model
        return reply


def _is_served_model(name: str, version: str) -> bool:
    return name == MODEL_NAME and version in ("", MODEL_VERSION)


def _require_served_model(name: str, version: str) -> None:
    if not _is_served_model(name, version):
        raise UnknownNodeError(  # for its status code, NOT_FOUND
            f"unknown model {quote_value(f'{name} {version}'.strip())}; "
            f"the only model is {MODEL_NAME!r}, version {MODEL_VERSION}"
        )


def _get_feature_width(schema: Schema) -> int:
    """Returns the width of a node's features as one vector, or -1 if it differs between node types."""
    widths = set()
    for node_type in schema.node_types:
        column_widths = [column.width for column in node_type.columns if column.feature]
        widths.add(max(column_widths, default=0) or len(column_widths))
    return widths.pop() if len(widths) == 1 else -1


def _to_embed_request(request: oip.ModelInferRequest) -> pb.EmbedRequest:
    tensors = _decode_tensors(request)
    _validate_graph(tensors)
    x, edge_index, targets = tensors["x"], tensors["edge_index"], tensors.get("targets")
    embed_request = pb.EmbedRequest()
    nodes = embed_request.nodes
    # An empty `targets` tensor selects no node, whereas the empty field of an EmbedRequest selects all.
    nodes.count = 0 if targets is not None and not len(targets) else len(x)
    if not nodes.count:
        return embed_request
    if x.size:
        write_matrix(nodes.features.add().vectors, x)
    nodes.links.sources.extend(edge_index[0].tolist())
    nodes.links.targets.extend(edge_index[1].tolist())
    if "weights" in tensors:
        nodes.links.weights.extend(tensors["weights"].tolist())
    if "degree" in tensors:
        nodes.degrees.extend(np.clip(tensors["degree"], -1, 2**31 - 1).tolist())
    if targets is not None:
        embed_request.targets.extend(targets.tolist())
    for parameter, field in (("type", nodes.types), ("relation", nodes.links.relations)):
        if parameter in request.parameters:
            field.append(request.parameters[parameter].string_param)
    return embed_request


def _validate_graph(tensors: dict[str, Array]) -> None:
    node_count, edge_index = len(tensors["x"]), tensors["edge_index"]
    if len(edge_index) != 2 or edge_index.shape[1] > MAX_LINKS:
        raise InputError(
            f"edge_index has shape {list(edge_index.shape)}; "
            f"expected [2, edges] with at most {MAX_LINKS} edges"
        )
    if node_count > MAX_NODES:
        raise InputError(f"x has {node_count} rows; the limit is {MAX_NODES}")
    for name in ("edge_index", "targets"):
        rows = tensors.get(name)
        if rows is not None and rows.size and not 0 <= rows.min() <= rows.max() < node_count:
            raise InputError(
                f"{name} refers to rows from {rows.min()} to {rows.max()}, but x has {node_count} rows"
            )


def _decode_tensors(request: oip.ModelInferRequest) -> dict[str, Array]:
    """Returns the input tensors by name, from either their raw or their typed contents."""
    raw_contents = request.raw_input_contents
    if raw_contents and len(raw_contents) != len(request.inputs):
        raise InputError(
            f"`raw_input_contents` has {len(raw_contents)} entries; "
            f"expected one for each of {len(request.inputs)} inputs"
        )
    tensors = {}
    for index, tensor in enumerate(request.inputs):
        if tensor.name not in INPUTS or tensor.name in tensors:
            raise InputError(
                f"unknown or repeated input {quote_value(tensor.name)}; "
                f"expected {format_list(INPUTS)}, each at most once"
            )
        datatype, rank = INPUTS[tensor.name]
        shape = tensor.shape[:8]  # bounds the length of an error message
        if tensor.datatype != datatype or len(shape) != rank or not all(0 <= size < 2**31 for size in shape):
            raise InputError(
                f"input {tensor.name!r} must be {datatype} with {rank} dimensions, "
                f"got {quote_value(tensor.datatype)} with shape {shape}"
            )
        dtype = np.dtype("<f4" if datatype == "FP32" else "<i8")
        typed_values = tensor.contents.fp32_contents if datatype == "FP32" else tensor.contents.int64_contents
        data = raw_contents[index] if raw_contents else np.asarray(typed_values, dtype).tobytes()
        if len(data) != (expected_size := math.prod(shape) * dtype.itemsize):
            raise InputError(
                f"input {tensor.name!r} has {len(data)} bytes; expected {expected_size} for shape {shape}"
            )
        tensors[tensor.name] = np.frombuffer(data, dtype).reshape(shape)
    if missing_names := [name for name in REQUIRED_INPUTS if name not in tensors]:
        raise InputError(f"the required inputs {format_list(missing_names)} are missing")
    return tensors


def build_reflection_pool(files: list[FileDescriptor]) -> descriptor_pool.DescriptorPool:
    """Returns a pool for gRPC reflection with `files`, and with this protocol under its standard package."""
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.AddSerializedFile(file.serialized_pb)
    text = text_format.MessageToString(
        descriptor_pb2.FileDescriptorProto.FromString(oip.DESCRIPTOR.serialized_pb)
    )
    text = text.replace(oip.DESCRIPTOR.package, "inference")
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    return pool
