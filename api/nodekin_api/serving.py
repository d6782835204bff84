"""Runs a server on background threads of this process."""

from __future__ import annotations  # so that inspect.signature needs none of the deferred imports

import atexit
import os
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from msgspec import Meta, Struct

from nodekin_api.arguments import (
    AnyPath,
    convert_settings,
    to_builtin,
    to_list,
    to_path,
    validate_database_url,
    validate_keywords,
)
from nodekin_api.devices import BackendName, DeviceName, create_device
from nodekin_api.errors import add_keyword_notes
from nodekin_api.http.options import HttpOptions
from nodekin_graph.errors import InputError, format_list
from nodekin_server.store.durations import DEFAULT_CHECKPOINT_SECONDS

if TYPE_CHECKING:
    from nodekin_server.rpc.auth import AuthConfig, Key
    from nodekin_server.rpc.server import Settings
    from nodekin_server.rpc.settings import HttpSettings
    from nodekin_server.store.durations import EventOptions

KEYS_VARIABLE = "NODEKIN_KEYS"

_Port = Annotated[int, Meta(ge=0, le=65535)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class ServerOptions(Struct, frozen=True):
    """The keyword arguments of `serve`, which have the names of the options of `nodekin serve`."""

    host: str = "127.0.0.1"
    port: _Port = 0
    http_port: _Port | None = None
    http_cors_origin: list[str] | str | None = None
    http_allowed_host: list[str] | str | None = None
    http_max_body_mib: Annotated[int, Meta(ge=1, le=1024)] = 16
    log: str | None = None
    device: DeviceName = "auto"
    backend: BackendName = "onnx"
    half: bool = False
    models: str | None = None
    checkpoint_every: Annotated[float, Meta(ge=0.1, le=1e9)] = DEFAULT_CHECKPOINT_SECONDS
    retention: str | float | None = None
    max_lateness: str | float | None = None
    keys_file: str | None = None
    no_keys: bool = False
    read_only: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    max_calls: Annotated[int, Meta(ge=1, le=10_000)] = 256
    max_message_mib: Annotated[int, Meta(ge=1, le=1024)] = 1024
    metrics_port: _Port | None = None
    log_calls: bool = False
    drain: _Seconds = 0
    grace: _Seconds = 10

    @classmethod
    def from_keywords(cls, options: dict[str, Any]) -> ServerOptions:
        """Validates keyword arguments. A path may be any path-like object, and a duration a timedelta."""
        validate_keywords("serve", options, cls.__struct_fields__)
        settings = {
            name: f"{value.total_seconds()}s" if isinstance(value, timedelta) else to_builtin(value)
            for name, value in options.items()
        }
        server_options = convert_settings(settings, cls, "the server options")
        if server_options.log is not None:
            validate_database_url("--log", server_options.log)
        server_options.to_event_options()  # validates the durations before any worker starts
        server_options._validate_ports()
        return server_options

    def _validate_ports(self) -> None:
        if self.http_port and self.http_port in (self.port, self.metrics_port):
            raise InputError(f"--http-port {self.http_port} must differ from --port and --metrics-port")

    def read_keys(self) -> tuple[Key, ...]:
        """Reads $NODEKIN_KEYS and `keys_file`. No option takes a key, since `ps` would expose it."""
        from nodekin_server.rpc.auth import read_keys

        variable_value = os.environ.get(KEYS_VARIABLE)
        keys = () if variable_value is None else read_keys(variable_value, f"${KEYS_VARIABLE}")
        if self.keys_file:
            keys += read_keys(to_path(self.keys_file).read_text("utf-8-sig", "replace"), self.keys_file)
        return keys

    def to_auth_config(self, keys: tuple[Key, ...]) -> AuthConfig:
        """Returns the authorization and TLS configuration of a server that accepts `keys`."""
        from nodekin_server.rpc.auth import AuthConfig

        tls_paths = map(_to_optional_path, (self.tls_cert, self.tls_key, self.tls_client_ca))
        return AuthConfig(keys, self.read_only, self.no_keys, *tls_paths)

    def to_event_options(self) -> EventOptions:
        """Returns the parsed `retention` and `max_lateness`."""
        from nodekin_server.store.durations import Duration, EventOptions

        duration_by_option = {"--retention": self.retention, "--max-lateness": self.max_lateness}
        return EventOptions(
            *(
                None if value is None else Duration.parse(option, value)
                for option, value in duration_by_option.items()
            )
        )

    def to_http_settings(self, keys: tuple[Key, ...]) -> HttpSettings | None:
        """Returns the settings of the HTTP port of a server that accepts `keys`, or None if it has none."""
        if self.http_port is None:
            return None
        from nodekin_api.http.application import create_api_application
        from nodekin_server.rpc.settings import HttpSettings

        options = HttpOptions.create(
            cors_origins=to_list(self.http_cors_origin or []),
            allowed_hosts=[self.host, *to_list(self.http_allowed_host or [])],
            max_body_bytes=min(self.http_max_body_mib, self.max_message_mib) << 20,
            has_keys=bool(keys),
        )
        return HttpSettings(self.http_port, partial(create_api_application, options))

    def to_settings(self, keys: tuple[Key, ...]) -> Settings:
        """Returns the Settings of a server that accepts `keys`."""
        from nodekin_server.rpc.server import Settings

        return Settings(
            host=self.host,
            port=self.port,
            device=create_device(self.device, self.backend, self.half),
            models=_to_optional_path(self.models),
            checkpoint_seconds=self.checkpoint_every,
            auth=self.to_auth_config(keys),
            max_calls=self.max_calls,
            message_bytes=self.max_message_mib << 20,
            http=self.to_http_settings(keys),
            metrics_port=self.metrics_port,
            logs_calls=self.log_calls,
            drain_seconds=self.drain,
            grace_seconds=self.grace,
            log_url=self.log,
            event_options=self.to_event_options(),
        )


def _to_optional_path(path: str | None) -> Path | None:
    return None if path is None else to_path(path)


class Server:
    """A server that `serve` started. It runs until `stop`, the end of its `with` block or interpreter exit.

    Attributes:
        address: The HOST:PORT to pass to `nodekin.Client`.
        http_address: The HOST:PORT of the HTTP API and the console; None without `http_port`.
        metrics_address: The HOST:PORT of /metrics, /livez and /readyz; None without `metrics_port`.
        device_description: The device and the backend that run the model.
    """

    def __init__(self, directory: Path, settings: Settings) -> None:
        from nodekin_server.rpc.server import run_server

        self._exit_stack = ExitStack()
        running_server = self._exit_stack.enter_context(run_server(directory, settings))
        atexit.register(self.stop)  # this reference also keeps the garbage collector from stopping the server
        self._health = running_server.health
        self.address = running_server.address
        self.http_address = running_server.http_address
        self.metrics_address = running_server.metrics_address
        self.device_description = running_server.loaded_model.description

    @property
    def is_live(self) -> bool:
        """The liveness that /livez reports: False after a failure that requires a restart."""
        return self._health.is_live

    def stop(self) -> None:
        """Waits for the running calls, then releases the port and the store. A second call does nothing."""
        atexit.unregister(self.stop)
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"Server(address={self.address!r})"


@add_keyword_notes()
def serve(directory: AnyPath, settings: Settings | None = None, **options: Any) -> Server:
    """Starts a gRPC server on background threads, and returns it once it accepts calls.

        with serve("store") as server, nodekin.Client(server.address) as client:
            client.recommend([nodekin.Node(type="user", neighbors=["1", "260"])], type="movie")

    To keep it running across notebook cells, omit the `with`, and call `server.stop()` later.
    For several worker processes, use `nodekin serve --workers`.

    Args:
        directory: A store; or a model, in which case the server only embeds the nodes in a request.
        settings: The server's complete Settings, as an alternative to `options`.
        **options: The options of `nodekin serve`, below.

    Options:
        host, port: The address to listen on. Default: 127.0.0.1, and 0, which selects a free port.
        http_port: A port for the HTTP API and the console.
        http_cors_origin, http_allowed_host, http_max_body_mib: The origins whose pages may call that port;
            the host names that it accepts if there are no keys; the limit on the size of a request body.
        device, backend, half: "auto", "cpu" or "cuda"; "onnx" or "torch"; half precision for rows on a GPU.
        models: The directory from which a rollout may load models.
        checkpoint_every: The seconds between checkpoints, if there were writes.
        retention: Drops the events that are older than this: a string such as "30d" or "12h", a timedelta,
            or a number in the unit of the store's times. By default, every event is kept.
        max_lateness: How far an event may precede the store's clock, if the model has memory. It is a
            duration like `retention`. Default: a week if the times are Unix times, and otherwise no limit.
        log: A postgresql:// URL, which makes the server a replica that shares the log in that database.
        keys_file, no_keys, read_only: Access control. Keys are also read from $NODEKIN_KEYS.
        tls_cert, tls_key, tls_client_ca: The PEM files for TLS.
        max_calls, max_message_mib: The limits on concurrent calls and on the size of a request.
        metrics_port, log_calls: An HTTP port for metrics and probes; whether to log every call.
        drain, grace: The seconds for which `stop` still accepts calls, and then waits for running ones.
    """
    if settings is None:
        server_options = ServerOptions.from_keywords(options)
        settings = server_options.to_settings(server_options.read_keys())
    elif options:
        raise InputError(f"expected either settings or options, but got settings and {format_list(options)}")
    return Server(to_path(directory), settings)
