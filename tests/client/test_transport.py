import grpc
import pytest

from nodekin import Client, ModelMismatchError, NotFoundError, Ref, reads
from nodekin.errors import create_error
from nodekin.transport import Transport
from nodekin_protos import nodekin_pb2 as pb
from nodekin_protos.wire import ErrorReason


class EchoTransport(Transport):
    """Recommends each query's own id, from the model "echo"."""

    def send(self, method, request, timeout):
        if request.model not in ("", "echo"):
            raise create_error(grpc.StatusCode.FAILED_PRECONDITION, "mismatch", ErrorReason.MODEL_MISMATCH)
        if "absent" in (ids := request.nodes.ids):
            raise create_error(grpc.StatusCode.NOT_FOUND, "unknown node id 'absent'")
        return pb.RecommendReply(counts=[1] * len(ids), ids=ids, scores=[1] * len(ids), model="echo")

    def stream(self, method, request, timeout):
        return (self.send(method, message, timeout) for message in request)

    def close(self):
        pass


class EchoClient(Client):
    def __init__(self):
        self._attach_transport(EchoTransport(), "echo", 10)


def test_subclass_with_another_transport_splits_pins_and_decodes(monkeypatch):
    monkeypatch.setattr(reads, "SPLIT_NODES", 2)
    queries = [Ref(name) for name in "abcde"]
    with EchoClient() as client:
        client.read_after(3)
        assert [hit.id for (hit,) in client.recommend(queries)] == list("abcde")
        assert [hit.id for (hit,) in client.recommend_each(queries)] == list("abcde")
        with pytest.raises(NotFoundError, match="absent"):
            client.recommend([Ref("absent")])
        with pytest.raises(ModelMismatchError):
            client.recommend(queries, model="other")
