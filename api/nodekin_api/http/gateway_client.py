"""The `Client` of one HTTP request, whose messages enter the dispatcher of this process."""

from collections.abc import Iterator
from typing import Any

import msgspec

from nodekin import Client, InvalidArgumentError
from nodekin.calls import DEFAULT_TIMEOUT
from nodekin.decoding import decode_recommendations
from nodekin.errors import create_error
from nodekin.results import Recommendations
from nodekin.transport import Transport
from nodekin_protos import nodekin_pb2 as pb
from nodekin_server.rpc.gateway import AbortedCallError, Gateway, GatewayCall
from nodekin_server.rpc.search import SEARCH_METHOD, SearchRequest

# `Client` splits a large read, and the server limits only each part. Its JSON is several times larger.
MAX_REPLY_BYTES = 64 << 20


class _GatewayTransport(Transport):
    """Runs each request on the calling thread. All of them share the deadline of the HTTP request."""

    def __init__(self, gateway: Gateway, call: GatewayCall) -> None:
        self._gateway = gateway
        self._call = call
        self._last_reply: Any = None
        self._reply_bytes = 0  # of the replies before the last

    def send(self, method: str, request: Any, timeout: float) -> Any:
        if self._last_reply is not None:
            self._reply_bytes += self._last_reply.ByteSize()
            if self._reply_bytes > MAX_REPLY_BYTES:
                raise InvalidArgumentError(
                    f"the results exceed the limit of {MAX_REPLY_BYTES} bytes; send fewer queries at a time"
                )
        self._last_reply = self.send_serialized(method, request.SerializeToString())
        return self._last_reply

    def send_serialized(self, method: str, request: bytes) -> Any:
        try:
            return self._gateway.send(method, request, self._call)
        except AbortedCallError as error:
            raise create_error(*error.args) from None

    def stream(self, method: str, request: Any, timeout: float) -> Iterator[Any]:
        try:
            yield from self._gateway.stream(method, request.SerializeToString(), self._call)
        except AbortedCallError as error:
            raise create_error(*error.args) from None

    def close(self) -> None:
        """Does nothing, because the server owns the gateway."""


class GatewayClient(Client):
    """A client for one request, so that no state of a `Client` passes from one caller to another."""

    _transport: _GatewayTransport

    def __init__(self, gateway: Gateway, call: GatewayCall) -> None:
        self._attach_transport(_GatewayTransport(gateway, call), "", DEFAULT_TIMEOUT)

    def search(self, request: SearchRequest) -> Recommendations:
        """Returns the nodes that match `request`, as the hits of one query."""
        reply = self._transport.send_serialized(SEARCH_METHOD, msgspec.json.encode(request))
        return decode_recommendations([reply])

    def iterate_dump_chunks(self) -> Iterator[pb.DumpReply]:
        """Yields the chunks of a dump. `Client.dump` would write them to the server's own disk."""
        return self._transport.stream("Dump", pb.DumpRequest(), self.timeout)

    def send_message(self, method: str, request: Any) -> Any:
        """Returns the reply message of an RPC for which `Client` has no method."""
        return self._transport.send(method, request, self.timeout)
