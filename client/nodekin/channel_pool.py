"""Opens a client's gRPC channel at first use, and replaces it after a fork or at a maximum age."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any, Self

import grpc
from google.protobuf.message_factory import GetMessageClass

from nodekin import forks
from nodekin.errors import FailedPreconditionError
from nodekin_protos.wire import SERVICE


class Channel:
    """A channel of `grpc` or `grpc.aio` with its stubs. Leaving a `with` block releases it."""

    def __init__(self, grpc_channel: Any) -> None:
        self.grpc_channel = grpc_channel
        self.process = forks.current
        self.calls: list[None] = []  # a counter, like ProcessState.calls
        self.stubs = {
            method.name: self.create_stub(
                method.name,
                request_serializer=GetMessageClass(method.input_type).SerializeToString,
                response_deserializer=GetMessageClass(method.output_type).FromString,
            )
            for method in SERVICE.methods
        }
        self.process.has_used_grpc = True
        self.process.channels.add(self)

    def create_stub(self, name: str, **serializers: Any) -> Any:
        """Returns gRPC's callable for the RPC `name`. Without `serializers`, it takes and returns bytes."""
        method = SERVICE.methods_by_name[name]
        cardinality = "_".join(
            "stream" if is_stream else "unary"
            for is_stream in (method.client_streaming, method.server_streaming)
        )
        create_callable = getattr(self.grpc_channel, cardinality)
        return create_callable(f"/{SERVICE.full_name}/{name}", _registered_method=True, **serializers)

    def poll_ready(self) -> bool:
        """Starts to connect if necessary, and returns without blocking whether a server is connected."""
        if isinstance(self.grpc_channel, grpc.aio.Channel):
            return self.grpc_channel.get_state(try_to_connect=True) == grpc.ChannelConnectivity.READY
        # The public `subscribe` starts a polling thread, which would make a fork unsafe.
        state = self.grpc_channel._channel.check_connectivity_state(True)
        return bool(state == grpc.ChannelConnectivity.READY.value[0])

    def close(self) -> Any:
        """Closes the channel. For `grpc.aio`, returns the coroutine that does so."""
        with forks.lock:
            self.process.calls.append(None)  # a fork must wait for this too
        try:
            return self.grpc_channel.close()
        finally:
            self.process.calls.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.calls.pop()
        self.process.calls.pop()


class ChannelPool:
    """One current channel, its replacement while that connects, and retired ones that still have calls.

    gRPC resolves a name again only for a new channel or after losing a connection. A maximum age on the
    server would cause that too, but its GOAWAY fails the writes that start at the same moment.
    """

    def __init__(self, open_channel: Callable[[], Any], max_age_seconds: float = math.inf) -> None:
        self._open_channel = open_channel
        self._max_age_seconds = max_age_seconds
        self._current: Channel | None = None
        self._replacement: Channel | None = None
        self._expiry = math.inf
        self._is_closed = False
        self.retired: list[Channel] = []

    def acquire_channel(self) -> Channel:
        """Returns the channel for a new call. It stays open until the caller releases it."""
        with forks.lock:
            channel = self._current
            if channel is None or channel.process is not forks.current:
                channel = self._open_first_channel()
            elif monotonic() > self._expiry:
                channel = self._renew_channel(channel)
            channel.calls.append(None)
            channel.process.calls.append(None)
            return channel

    def pop_drained_channels(self) -> list[Channel]:
        """Removes and returns the retired channels that have no calls. The caller closes them."""
        with forks.lock:
            self._drop_inherited_channels()
            drained_channels = [channel for channel in self.retired if not channel.calls]
            self.retired = [channel for channel in self.retired if channel not in drained_channels]
            return drained_channels

    def shut_down(self) -> list[Channel]:
        """Rejects further calls and returns all open channels. The caller closes them."""
        with forks.lock:
            self._drop_inherited_channels()
            channels = [channel for channel in (self._current, self._replacement, *self.retired) if channel]
            self._is_closed = True
            self._clear_channels()
            return channels

    def _drop_inherited_channels(self) -> None:
        """Drops the parent process's channels, which a child must neither use nor close."""
        if self._current and self._current.process is not forks.current:
            self._clear_channels()

    def _clear_channels(self) -> None:
        self._current = self._replacement = None
        self.retired = []

    def _open_first_channel(self) -> Channel:
        if self._is_closed:
            raise FailedPreconditionError("the client is closed; create a new one")
        if failure := forks.current.failure:
            raise FailedPreconditionError(
                f"gRPC cannot be used in this process: when it was forked, {failure}. Fork while no call is "
                "running, or use the multiprocessing start method 'spawn' or 'forkserver'"
            )
        self._drop_inherited_channels()
        return self._activate_channel(Channel(self._open_channel()))

    def _renew_channel(self, expired_channel: Channel) -> Channel:
        """Switches only to a connected channel, so that no call waits for DNS or fails with it."""
        self._replacement = self._replacement or Channel(self._open_channel())
        if not self._replacement.poll_ready():
            return expired_channel
        self.retired.append(expired_channel)
        return self._activate_channel(self._replacement)

    def _activate_channel(self, channel: Channel) -> Channel:
        self._current = channel
        self._replacement = None
        self._expiry = monotonic() + self._max_age_seconds
        return channel
