"""A TCP proxy on loopback that delays data, as a congested or partitioned network does."""

import socket
import threading
from contextlib import ExitStack, suppress


class StallingProxy:
    """Forwards connections to `target_port`. Delayed data is delivered even if its sender has closed."""

    def __init__(self, target_port):
        self._target_port = target_port
        self._sockets = ExitStack()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._marker = None
        self._released = threading.Event()
        self.stalled = threading.Event()
        # Set when the target closes the stalled connection, after it has read all the data.
        self.stalled_connection_closed = threading.Event()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def stall_at(self, marker):
        """Buffers one client's data, from the first packet that contains `marker`, until `release`."""
        self._marker = marker

    def release(self):
        """Delivers the delayed data."""
        self._released.set()

    def close(self):
        """Delivers the delayed data, and closes the listener and every connection."""
        self.release()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._sockets.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._sockets.enter_context(self._listener.accept()[0])
                target = socket.create_connection(("127.0.0.1", self._target_port))
                self._sockets.enter_context(target)
                was_stalled = threading.Event()
                for forward in (self._forward_requests, self._forward_responses):
                    threading.Thread(target=forward, args=[client, target, was_stalled], daemon=True).start()

    def _forward_requests(self, client, target, was_stalled):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while packet := client.recv(1 << 20):
                if self._marker and self._marker in packet:
                    self._marker = None
                    was_stalled.set()
                    self.stalled.set()
                    self._released.wait()
                    with suppress(BlockingIOError):  # All the delayed data arrives together.
                        packet += client.recv(1 << 20, socket.MSG_DONTWAIT)
                target.sendall(packet)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def _forward_responses(self, client, target, was_stalled):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while packet := target.recv(1 << 20):
                with suppress(OSError):
                    client.sendall(packet)
        with suppress(OSError):
            client.shutdown(socket.SHUT_WR)
        if was_stalled.is_set():
            self.stalled_connection_closed.set()
