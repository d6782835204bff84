"""The application of the metrics port, which also responds while the other ports are closed or overloaded."""

from http import HTTPStatus
from typing import Any

from litestar import Litestar, Request, Response, route
from litestar.config.compression import CompressionConfig
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from nodekin_server.rpc.health import Health
from nodekin_server.rpc.http_server import create_application

_METHODS: list[Any] = ["GET", "HEAD"]  # some load balancers probe with HEAD


def create_monitoring_application(health: Health, registry: CollectorRegistry) -> Litestar:
    """Returns the application that serves /livez, /readyz and /metrics."""

    @route("/livez", http_method=_METHODS)
    async def get_liveness() -> Response[str]:
        return _build_probe_response(health.is_live)

    @route("/readyz", http_method=_METHODS)
    async def get_readiness() -> Response[str]:
        return _build_probe_response(health.is_ready)

    @route("/metrics", http_method=_METHODS, sync_to_thread=True)  # the gauges wait for the store's lock
    def get_metrics(request: Request[Any, Any, Any]) -> Response[bytes]:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        names = request.query_params.getall("name[]", [])
        collector: Any = registry.restricted_registry(names) if names else registry
        return Response(encode(collector), headers={"content-type": content_type})

    return create_application(
        [get_liveness, get_readiness, get_metrics], compression_config=CompressionConfig("gzip")
    )


def _build_probe_response(is_healthy: bool) -> Response[str]:
    status = HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE
    return Response(f"{status.value} {status.phrase}\n", status_code=status.value, media_type="text/plain")
