"""Reports liveness (no restart is needed) and readiness (calls should be sent)."""

import threading

from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckResponse

from nodekin_protos.wire import SERVICE
from nodekin_server.store.reader import StoreReader


class Health:
    """A server's liveness and readiness. Every change is published to the gRPC health `servicer`."""

    def __init__(self) -> None:
        self.servicer = HealthServicer()
        self.is_live = True
        self._is_serving = False
        self._store: StoreReader | None = None
        self._publish_lock = threading.Lock()
        self._publish_status()

    @property
    def is_ready(self) -> bool:
        """Whether the server is live and serving, and its store is not stale."""
        return self._is_serving and self.is_live and not (self._store and self._store.shared_status.is_stale)

    def set_ready(self, is_ready: bool) -> None:
        """Sets whether the server is serving, which it is between start-up and draining."""
        self._is_serving = is_ready
        self._publish_status()

    def monitor_store(self, store: StoreReader) -> None:
        """Reports the server as not ready while `store` is stale, and as not live once it has failed."""
        self._store = store
        store.on_staleness_change = self._publish_status
        store.refresher.on_failure = self._mark_failed
        if store.refresher.failure:
            self._mark_failed()

    def _mark_failed(self) -> None:
        self.is_live = False
        self._publish_status()

    def _publish_status(self) -> None:
        with self._publish_lock:
            readiness = dict.fromkeys(("", SERVICE.full_name, "readiness"), self.is_ready)
            for name, is_healthy in (readiness | {"liveness": self.is_live}).items():
                self.servicer.set(
                    name, HealthCheckResponse.SERVING if is_healthy else HealthCheckResponse.NOT_SERVING
                )
