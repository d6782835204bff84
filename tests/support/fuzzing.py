"""Sends seeded, randomly mutated requests to a server of the shop fixture. The benchmarks also use it."""

import math
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np

from nodekin import Client, Node, reads, writes
from nodekin_protos import inference_pb2 as oip
from nodekin_protos import nodekin_pb2 as pb

TEXTS = [
    *("", "1", "2", "user", "item", "rated", "age", "price", "tags", "added", "x", "\0", " ", "é" * 3000),
    *("1e999", "9999-12-31T23:59:59-12:00", "a|b", "../..", "FP32", "INT64", "nan"),
]
INTEGERS = [0, 1, 2, 3, 7, 255, 8000, 10**6, 2**31 - 1, 2**32 - 1, -1, -(2**31), 2**62]
FLOATS = [0.0, 1.0, -1.0, 1e-40, 1e19, 3e38, 1e300, math.nan, math.inf, -math.inf]
SERVICE_BY_METHOD = dict.fromkeys(["ModelInfer", "ModelMetadata"], "inference.GRPCInferenceService")


def _build_valid_requests():
    """Returns (method name, request) pairs."""
    item = Node(
        "new", type="item", features={"price": 3, "tags": ["a"], "added": "2024-01-01", "title": "red cup"}
    )
    user = Node(
        "9", type="user", features={"age": 30}, neighbors=["1", item], relations="rated", weights=[1, 2]
    )
    where = {"price": {"gte": 2}, "tags": "a", "added": {"lt": "2025-01-01"}}
    calls = [
        *(
            build_call([user, item], False)
            for build_call in (reads.build_embed_call, reads.build_predict_call, reads.build_explain_call)
        ),
        reads.build_recommend_call([user], "item", 5, where, ["1"], None, 1, ["title", "added"], False),
        reads.build_recommend_call(np.ones((2, 8)), "user", 5, None, None, [["1"], ["2"]], 0, None, True),
        writes.build_upsert_call([user]),
        writes.build_edges_call("AddEdges", [("1", "2")], ("user", "item"), "rated", [2]),
        writes.build_edges_call("RemoveEdges", [("1", "2")], ("user", "user"), None, None),
        writes.build_delete_call(["3"], "item"),
        writes.build_rollout_call("none"),
    ]
    infer_request = oip.ModelInferRequest(
        model_name="nodekin", parameters={"type": oip.Parameter(string_param="user")}
    )
    infer_request.inputs.add(name="x", datatype="FP32", shape=[2, 1]).contents.fp32_contents.extend([20, 30])
    infer_request.inputs.add(
        name="edge_index", datatype="INT64", shape=[2, 1]
    ).contents.int64_contents.extend([0, 1])
    infer_request.inputs.add(name="targets", datatype="INT64", shape=[1]).contents.int64_contents.append(1)
    other_requests = [
        ("Export", pb.ExportRequest(type="user")),
        ("ModelMetadata", oip.ModelMetadataRequest(name="nodekin")),
    ]
    return (
        [(call.method, call.requests[0]) for call in calls]
        + [("ModelInfer", infer_request)] * 2
        + other_requests
    )


def _mutate_message(message, rng):
    """Changes one random field of `message` or of a nested message."""
    set_fields = [field for field, _ in message.ListFields()]
    field = rng.choice(set_fields if set_fields and rng.random() < 0.6 else message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if rng.random() < 0.1 or (field.message_type and field.message_type.GetOptions().map_entry):
        message.ClearField(field.name)
    elif field.message_type:
        if field.is_repeated:
            value = rng.choice(value) if value and rng.random() < 0.8 else value.add()
        _mutate_message(value, rng)
    else:
        values_by_type = {field.TYPE_STRING: TEXTS, field.TYPE_BYTES: [rng.randbytes(rng.choice([3, 4, 32]))]}
        values_by_type |= {
            field.TYPE_FLOAT: FLOATS,
            field.TYPE_DOUBLE: FLOATS,
            field.TYPE_BOOL: [True, False],
        }
        new_value = rng.choice(values_by_type.get(field.type, INTEGERS))
        try:
            if not field.is_repeated:
                setattr(message, field.name, new_value)
            elif value and rng.random() < 0.7:
                value[rng.randrange(len(value))] = new_value
            else:
                value.append(new_value)
        except ValueError:  # the value is out of range for the field, so no client could send it
            _mutate_message(message, rng)


def _generate_malformed_request(valid_requests, rng):
    """Returns a method name and a mutated request. A fifth of the requests also have a corrupted byte."""
    method, request = rng.choice(valid_requests)
    request = type(request).FromString(request.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        _mutate_message(request, rng)
    data = bytearray(request.SerializeToString())
    if data and rng.random() < 0.2:
        byte = rng.randrange(256)
        data[offset := rng.randrange(len(data))] = byte
        if rng.random() >= 0.5:
            del data[offset:]
    return method, bytes(data)


def send_mutated_requests(address, request_count, seed=0):
    """Sends `request_count` mutated requests, and returns the count of each status code.

    It asserts that a concurrent valid call keeps returning the same embedding.
    """
    rng = random.Random(seed)
    valid_requests = _build_valid_requests()
    code_counts = Counter()
    stop_event = threading.Event()
    unseen_nodes = [
        Node(type="user", features={"age": 40}, neighbors=[Node(type="user", features={"age": 9})])
    ]

    def repeat_valid_call():
        while not stop_event.wait(0.01):
            np.testing.assert_array_equal(client.embed(unseen_nodes), expected)

    with (
        Client(address, retries=0) as client,
        grpc.insecure_channel(address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        expected = client.embed(unseen_nodes)
        valid_call_future = pool.submit(repeat_valid_call)
        try:
            for _ in range(request_count):
                method, data = _generate_malformed_request(valid_requests, rng)
                call = channel.unary_stream(
                    f"/{SERVICE_BY_METHOD.get(method, 'nodekin.v1.Nodekin')}/{method}"
                )(data)
                with suppress(grpc.RpcError):
                    list(call)
                code_counts[call.code().name] += 1
        finally:
            stop_event.set()
        valid_call_future.result()
        client.flush()
        assert all(np.isfinite(batch.embeddings).all() for batch in client.export())
    return code_counts
