"""Connects to a Ray cluster, or starts a private local one."""

import logging
import os
import re
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from nodekin_graph.errors import InputError, StateError, UserError, quote_value
from nodekin_graph.threads import get_thread_count, make_thread_environment

# Ray reads these variables when it is imported.
QUIET_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Without this one, a local cluster listens on every interface, and runs the code of any caller.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
CONNECT_TIMEOUT_SECONDS = 5


def create_offline_home(directory: Path) -> dict[str, str]:
    """Prepares `directory` as the home directory of a new cluster, and returns the variables that select it.

    Even with usage statistics off, Ray queries the metadata servers of three clouds, unless its home
    directory has `ray_bootstrap_config.yaml`.
    """
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def connect_cluster(address: str) -> Iterator[None]:
    """Connects to `address`, which is HOST:PORT, `auto` or `local`, and unwraps the errors of Ray tasks.

    Ray must not have been imported yet.
    """
    if not find_spec("ray"):
        raise StateError("--ray needs the package `ray`, which is not installed; run pip install '.[ray]'")
    os.environ.update(QUIET_ENVIRONMENT)
    with tempfile.TemporaryDirectory(prefix="ray-") as directory:
        if address == "local":
            _start_local_cluster(Path(directory))
        else:
            _join_cluster(address)
        import ray

        try:
            yield
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, UserError | OSError):
                raise cause from None
            raise StateError(
                f"a Ray task failed: {str(cause).strip().splitlines()[-1][:300]}. Each worker needs this "
                "version of nodekin, and enough memory for one partition; a larger --parts makes each smaller"
            ) from None
        finally:
            ray.shutdown()


def _start_local_cluster(directory: Path) -> None:
    home_environment = {"HOME": str(directory)}
    with suppress(RuntimeError):  # a container's user may have no home directory
        home_environment["HOME"] = str(Path.home())  # the workers may need the credentials in it
    os.environ.update(
        LOOPBACK_ENVIRONMENT | create_offline_home(directory),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(),
    )
    try:
        import ray

        ray.init(
            "local",
            num_cpus=get_thread_count(),
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={
                "env_vars": home_environment | make_thread_environment(1)
            },  # Ray runs a task on each CPU
            _temp_dir=str(directory),
        )
    except OSError as error:
        raise StateError(
            f"a local Ray cluster cannot be started in {directory}: {str(error)[:300]}. If that path is too "
            "long for a Unix socket, set $TMPDIR to a shorter one"
        ) from None
    finally:
        os.environ.update(home_environment)


def _join_cluster(address: str) -> None:
    if match := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d{1,5})", address):
        try:  # Ray itself would retry an unreachable address for minutes
            socket.create_connection((match[1], int(match[2])), CONNECT_TIMEOUT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise StateError(f"--ray {address}: the Ray cluster is unreachable: {error}") from None
    elif address != "auto":
        raise InputError(f"--ray: expected HOST:PORT, auto or local, got {quote_value(address)}")
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise StateError(f"--ray {address}: cannot connect to the Ray cluster: {str(error)[:300]}") from None
