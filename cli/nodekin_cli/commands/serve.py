"""The `serve` command, and the process-wide setup that `nodekin_api.serve` leaves to its caller."""

import logging
import os
import signal
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nodekin_cli.options.devices import BackendOption, DeviceOption
from nodekin_cli.options.groups import expand_option_group
from nodekin_cli.options.threads import add_threads_option
from nodekin_server.store.durations import DEFAULT_CHECKPOINT_SECONDS

if TYPE_CHECKING:
    from nodekin_server.supervisor import Readiness


def _declare_file_option(help_text: str) -> Any:
    return Option(metavar="FILE", help=help_text)


def _declare_duration_option(help_text: str) -> Any:
    return Option(metavar="DURATION", help=help_text)


def _declare_seconds_option(help_text: str, minimum: float = 0) -> Any:
    return Option(metavar="SECONDS", min=minimum, max=1e9, help=help_text)


@dataclass(frozen=True)
class ServeOptions:
    """The options that `nodekin_api.serve` takes too. Each name is also part of an environment variable's."""

    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 selects a free one.")] = (
        50051
    )
    http_port: Annotated[
        int | None, Option(min=0, max=65535, help="A port for the JSON API and the console; 0 selects one.")
    ] = None
    http_cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="An origin whose pages may call it. Repeatable.")
    ] = None
    http_allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A host name that it accepts without keys. Repeatable.")
    ] = None
    http_max_body_mib: Annotated[
        int, Option(min=1, max=1024, help="The maximum size of an HTTP request body, in MiB.")
    ] = 16
    log: Annotated[
        str | None, Option(metavar="URL", help="Run as a replica of the shared log at postgresql://...")
    ] = None
    device: DeviceOption = "auto"
    backend: BackendOption = "onnx"
    half: Annotated[bool, Option("--half", help="Keep the GPU's copy of the rows in half precision.")] = False
    models: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="The only directory that a rollout loads models from.")
    ] = None
    checkpoint_every: Annotated[
        float, _declare_seconds_option("The interval between checkpoints, if there were writes.", minimum=0.1)
    ] = DEFAULT_CHECKPOINT_SECONDS
    retention: Annotated[
        str | None,
        _declare_duration_option("Drop older events. Such as 30d or 12h, or a number in the times' unit."),
    ] = None
    max_lateness: Annotated[
        str | None,
        _declare_duration_option("How late an event may be, if the model has memory. Default: 1w for dates."),
    ] = None
    keys_file: Annotated[
        Path | None, _declare_file_option("Lines of read:KEY, write:KEY or admin:KEY. Also $NODEKIN_KEYS.")
    ] = None
    no_keys: Annotated[bool, Option("--no-keys", help="Accept calls from other hosts without a key.")] = False
    read_only: Annotated[bool, Option("--read-only", help="Reject every call that changes the store.")] = (
        False
    )
    tls_cert: Annotated[Path | None, _declare_file_option("The server's certificate chain, in PEM.")] = None
    tls_key: Annotated[Path | None, _declare_file_option("The private key of --tls-cert.")] = None
    tls_client_ca: Annotated[
        Path | None, _declare_file_option("Accept only clients with a certificate from this CA.")
    ] = None
    max_calls: Annotated[
        int, Option(min=1, max=10_000, help="The maximum number of concurrent calls. More are rejected.")
    ] = 256
    max_message_mib: Annotated[int, Option(min=1, max=1024, help="The maximum request size, in MiB.")] = 1024
    metrics_port: Annotated[
        int | None, Option(min=0, max=65535, help="An HTTP port for /metrics, /livez and /readyz.")
    ] = None
    log_calls: Annotated[bool, Option("--log-calls", help="Log every call, not only failures.")] = False
    drain: Annotated[
        float, _declare_seconds_option("After SIGTERM, accept calls for this long while reporting not ready.")
    ] = 0
    grace: Annotated[float, _declare_seconds_option("After --drain, wait this long for running calls.")] = 10


@add_threads_option
@expand_option_group("options", ServeOptions)
def run_server(
    directory: Annotated[
        Path,
        Argument(
            envvar="NODEKIN_FOLDER", help="A store; or a model, which embeds only the nodes in a request."
        ),
    ],
    options: ServeOptions,
    workers: Annotated[int, Option(min=1, max=128, help="The number of processes that share the port.")] = 1,
) -> None:
    """Serve embeddings and recommendations over gRPC, and optionally over HTTP."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 in a container ignores it by default
    # Otherwise each failed handshake logs a line that is not JSON.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from nodekin_api.serving import KEYS_VARIABLE, ServerOptions
    from nodekin_server.supervisor import run_workers, serve_until_stopped

    _configure_json_logging()
    server_options = ServerOptions.from_keywords(vars(options))
    keys = server_options.read_keys()
    os.environ.pop(KEYS_VARIABLE, None)  # so that no child process inherits the keys
    create_settings = partial(server_options.to_settings, keys)
    on_ready = partial(_print_readiness, directory, workers, bool(options.tls_cert))
    if workers == 1:
        serve_until_stopped(directory, create_settings(), on_ready)
    else:
        server_options.to_auth_config(keys).require_safe_on(options.host)
        address = (options.host, options.port)
        run_workers(
            directory, create_settings, address, workers, on_ready, _configure_json_logging, options.http_port
        )


def _print_readiness(directory: Path, worker_count: int, has_tls: bool, readiness: Readiness) -> None:
    """Prints the addresses. Scripts parse the suffixes `listening on HOST:PORT` and `HTTP on HOST:PORT`."""
    clauses = [f"serving {directory} on {readiness.device_description}"]
    if readiness.metrics_address:
        clauses.append(f"metrics at http://{readiness.metrics_address}/metrics")
    if worker_count > 1:
        clauses.append(f"{worker_count} workers")
    lines = [", ".join([*clauses, f"listening on {readiness.address}"])]
    if address := readiness.http_address:
        lines.append(f"console at {'https' if has_tls else 'http'}://{address}/, HTTP on {address}")
    # A single write, because a script may close the pipe after the first line.
    print(end="\n".join([*lines, ""]), flush=True)


def _configure_json_logging() -> None:
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter("{levelname}{message}", style="{", rename_fields={"levelname": "level"}, timestamp=True)
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("nodekin").setLevel(logging.INFO)
