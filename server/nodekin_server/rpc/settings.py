"""The options of a server."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nodekin_graph.device import CPU, Device
from nodekin_protos.wire import MAX_MESSAGE_BYTES
from nodekin_server.rpc.auth import AuthConfig
from nodekin_server.rpc.worker_config import WorkerConfig
from nodekin_server.store.durations import DEFAULT_CHECKPOINT_SECONDS, DEFAULT_EVENT_OPTIONS, EventOptions

if TYPE_CHECKING:
    from nodekin_server.rpc.gateway import Gateway


class HttpSettings(NamedTuple):
    """The port of the HTTP API. `nodekin_api` supplies its application, which is built on the client."""

    port: int  # 0 selects a free port
    create_application: Callable[[Gateway], Any]  # returns an ASGI application


@dataclass(frozen=True)
class Settings:
    """The options of `nodekin serve`, except for the number of workers."""

    host: str = "127.0.0.1"
    port: int = 0  # 0 selects a free port
    device: Device = CPU
    models: Path | None = None  # the directory from which a rollout loads models
    checkpoint_seconds: float = DEFAULT_CHECKPOINT_SECONDS  # between checkpoints, if there were writes
    auth: AuthConfig = AuthConfig()
    max_calls: int = 256  # concurrent calls in each process; further calls are rejected
    message_bytes: int = MAX_MESSAGE_BYTES  # the maximum size of a request
    http: HttpSettings | None = None
    metrics_port: int | None = None  # for /metrics, /livez and /readyz over HTTP
    logs_calls: bool = False  # logs every call, in addition to internal errors and admin calls
    drain_seconds: float = 0  # at shutdown, how long to accept calls while reporting not ready
    grace_seconds: float = 10  # after that, how long to wait for running calls
    log_url: str | None = None  # the PostgreSQL URL of a replica's shared log
    event_options: EventOptions = DEFAULT_EVENT_OPTIONS
    worker: WorkerConfig | None = None  # set by the supervisor in each worker process


DEFAULT_SETTINGS = Settings()
