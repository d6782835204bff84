"""Starting a server, and opening its servicer without one."""

import ctypes.util
import json

import grpc
import psutil
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from nodekin import Client, Node, NodekinError, Ref
from nodekin_graph.device import Device
from nodekin_graph.errors import StateError, UserError
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import ERROR_REASON, SERVICE
from nodekin_server.rpc.auth import AuthConfig
from nodekin_server.rpc.server import Settings, run_server
from nodekin_server.rpc.startup import open_servicer
from nodekin_server.rpc.status import MAX_DETAILS_BYTES, get_error_status
from nodekin_server.store.maintenance import build_store
from tests.support.fixtures import generate_shop_rows


def test_health_service_reports_serving(get_fixture, serve):
    with grpc.insecure_channel(serve(get_fixture("plain")).address) as channel:
        for service in ("", "nodekin.v1.Nodekin"):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_json_request_works_with_only_reflection(get_fixture, serve):
    client = serve(get_fixture("shop"))
    request_fields = {
        "nodes": {"types": ["item"], "neighbors": {"ids": ["1", "2"], "relations": ["rated"]}},
        "type": "user",
    }
    with grpc.insecure_channel(client.address) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        method = pool.FindServiceByName("nodekin.v1.Nodekin").methods_by_name["Recommend"]
        request = json_format.Parse(
            json.dumps(request_fields), message_factory.GetMessageClass(method.input_type)()
        )
        reply = channel.unary_unary("/nodekin.v1.Nodekin/Recommend")(request.SerializeToString())
    expected = client.recommend([Node(type="item", neighbors=["1", "2"], relations="rated")], "user")[0]
    assert message_factory.GetMessageClass(method.output_type).FromString(reply).ids == [
        hit.id for hit in expected
    ]


def test_info_describes_the_store(get_fixture, serve):
    fixture = get_fixture("shop")
    rows = generate_shop_rows()
    info = serve(fixture).info()
    assert (info.model, info.architecture, info.dim, info.device) == (fixture.model.id, "sage", 8, "cpu")
    assert (info.types["item"].count, info.types["item"].index) == (40, "exact")
    assert info.types["user"].columns == {"age": "number"}
    assert {relation.name: relation.count for relation in info.relations} == {
        name: len(rows[name]) for name in list(rows)[2:]
    }


def test_port_in_use_is_rejected(get_fixture, serve):
    port = int(serve(get_fixture("plain")).address.rpartition(":")[2])
    with (
        pytest.raises(StateError, match=f"{port}.*in use"),
        run_server(get_fixture("plain").model.directory, Settings(port=port)),
    ):
        pass


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has an NVIDIA driver")
def test_without_a_gpu_cuda_fails_and_auto_reports_the_cpu(get_fixture):
    directory = get_fixture("plain").model.directory
    with (
        pytest.raises(StateError, match=r"cuda cannot be used: .*(driver|provider)"),
        run_server(directory, Settings(device=Device("cuda"))),
    ):
        pass
    with run_server(directory, Settings(device=Device("auto"))) as server, Client(server.address) as client:
        assert client.info().device == "cpu"
        assert "no NVIDIA driver" in client.info().device_reason


def test_store_is_relocatable_and_a_build_overwrites_only_a_store(get_fixture, tmp_path):
    fixture = get_fixture("plain")
    store = tmp_path / "store"
    build_store(store, fixture.model, fixture.graph)
    build_store(store, fixture.model, fixture.graph)
    moved_store = store.rename(tmp_path / "moved_store")
    with run_server(moved_store) as server, Client(server.address) as client:
        assert client.embed([Ref("n1")]).any()
    (moved_store / "notes.txt").write_text("unrelated")
    with pytest.raises(StateError, match=r"notes\.txt"):
        build_store(moved_store, fixture.model, fixture.graph)
    assert list(tmp_path.iterdir()) == [moved_store]


def get_listening_addresses():
    return {entry.laddr for entry in psutil.Process().net_connections() if entry.status == psutil.CONN_LISTEN}


def test_servicer_without_a_port_returns_the_servers_replies_and_errors(store):
    request = pb.RecommendRequest(nodes=pb.Nodes(types=["user"], ids=["1"], stored=[True]), type="item")
    addresses = get_listening_addresses()
    with open_servicer(store, Settings(metrics_port=0)) as servicer:
        assert get_listening_addresses() <= addresses
        assert servicer.Delete(pb.DeleteRequest(ids=["2"], types=["user"])).deleted == 1
        servicer.Flush(pb.FlushRequest())  # a restart also refreshes every row
        reply = servicer.Recommend(request)
        with pytest.raises(UserError) as local_error:
            servicer.Recommend(pb.RecommendRequest(model="another"))
    with run_server(store) as server, Client(server.address) as client:
        assert reply.ids == [hit.id for hit in client.recommend([Ref("1", "user")], "item")[0]]
        with pytest.raises(NodekinError, match="'2'"):
            client.embed([Ref("2", "user")])
        with grpc.insecure_channel(server.address) as channel:
            stub = channel.unary_unary(f"/{SERVICE.full_name}/Recommend")
            call = stub.future(pb.RecommendRequest(model="another").SerializeToString())
            expected = (call.code(), call.details(), dict(call.trailing_metadata())[ERROR_REASON])
    assert get_error_status(local_error.value) == expected


def test_read_only_and_model_servicers_reject_writes_without_a_dispatcher(get_fixture, store):
    for directory, settings, expected_code in (
        (store, Settings(auth=AuthConfig(read_only=True)), grpc.StatusCode.PERMISSION_DENIED),
        (get_fixture("shop").model.directory, Settings(), grpc.StatusCode.FAILED_PRECONDITION),
    ):
        with open_servicer(directory, settings) as servicer:
            assert all(hasattr(servicer, method.name) for method in SERVICE.methods)
            with pytest.raises(UserError) as error_info:
                servicer.Delete(pb.DeleteRequest(ids=["1"], types=["user"]))
        assert get_error_status(error_info.value).code == expected_code


def test_error_status_truncates_details_and_withholds_unexpected_errors():
    assert get_error_status(StateError("é" * MAX_DETAILS_BYTES)).details == "é" * (MAX_DETAILS_BYTES // 2)
    assert get_error_status(KeyError("secret")) == (grpc.StatusCode.INTERNAL, "internal server error", None)
