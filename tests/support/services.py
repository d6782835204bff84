"""Real servers on loopback: PostgreSQL with pgvector, and S3. The benchmarks use them too."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from nodekin import Client
from tests.support.polling import wait_until


def require_program(is_installed, program_name):
    """Skips the test unless `is_installed`. In CI, fails it instead."""
    if not is_installed:
        (pytest.fail if "CI" in os.environ else pytest.skip)(
            f"{program_name} is not installed; see CONTRIBUTING.md"
        )


def has_postgres():
    """Returns whether the PostgreSQL server programs are on PATH."""
    return bool(shutil.which("pg_ctl") and shutil.which("initdb"))


def find_free_port():
    """Returns a loopback port on which nothing listens at present."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        return probe_socket.getsockname()[1]


class Postgres:
    """A PostgreSQL server whose data is in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.port = find_free_port()
        self._database_indexes = itertools.count()
        # PostgreSQL cannot run as root. The `user` option of subprocess forks, which is unsafe with gRPC.
        self._command_prefix = ["runuser", "-u", "nobody", "--"] if os.geteuid() == 0 else []
        if self._command_prefix:
            shutil.chown(directory, "nobody")
        self._run_program(
            "initdb", "--auth=trust", "--username=test", "--no-sync", "--no-locale", "--encoding=UTF8"
        )

    def start(self):
        """Starts the server, and returns once it accepts connections."""
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
        self._run_program("pg_ctl", "start", "--wait", "--log", self.directory / "log", "--options", options)

    def crash(self):
        """Stops the server without a checkpoint, so that the next start runs crash recovery."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def get_url(self, name="postgres"):
        """Returns the URL of the database `name`."""
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    def query(self, url, statement):
        """Runs `statement`, and returns its rows, or None if it has no result."""
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def has_pgvector(self):
        """Returns whether the pgvector extension is installed."""
        return bool(self.query(self.get_url(), "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"))

    def create_database(self, options=""):
        """Creates an empty database, and returns its URL."""
        name = f"test{next(self._database_indexes)}"
        self.query(self.get_url(), f"CREATE DATABASE {name} {options}")
        return self.get_url(name)

    def _run_program(self, program, *arguments):
        command = [
            *self._command_prefix,
            shutil.which(program),
            "--pgdata",
            self.directory / "data",
            *arguments,
        ]
        result = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result


@contextmanager
def run_postgres():
    """Yields a running `Postgres` in a temporary directory."""
    require_program(has_postgres(), "PostgreSQL")
    with tempfile.TemporaryDirectory(prefix="postgres-") as directory:
        postgres = Postgres(Path(directory))
        postgres.start()
        try:
            yield postgres
        finally:
            postgres.crash()


@contextmanager
def run_pgbouncer(postgres, pool_mode):
    """Yields the port of a PgBouncer in front of `postgres`."""
    require_program(shutil.which("pgbouncer"), "PgBouncer")
    port, config_path = find_free_port(), postgres.directory / "pgbouncer.ini"
    (postgres.directory / "users.txt").write_text('"test" ""\n')
    config_path.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = trust\nauth_file = users.txt\npool_mode = {pool_mode}\n"
    )
    user_options = ["--user=nobody"] if os.geteuid() == 0 else []
    command = ["pgbouncer", *user_options, config_path]

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe_socket:
            return probe_socket.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=postgres.directory) as process:
        try:
            wait_until(is_listening)
            yield port
        finally:
            process.kill()


@contextmanager
def run_s3():
    """Runs an S3 server that accepts any key, and yields the query string that directs a URI to it."""
    require_program(find_spec("moto"), "moto")
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield "?scheme=http&region=us-east-1&endpoint_override={}:{}".format(*server.get_host_and_port())
    finally:
        server.stop()


def get_workers(process):
    """Returns the worker processes of a server, the writer first."""
    children = psutil.Process(process.pid).children()
    workers = [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]
    return sorted(workers, key=lambda worker: (worker.create_time(), worker.pid))


def connect_to_worker(worker, address, stack, **options):
    """Returns a client of `worker`. The kernel assigns connections to workers, so it retries."""

    def get_peer_addresses():
        return {connection.raddr for connection in worker.net_connections() if connection.raddr}

    def try_connection():
        previous_addresses = get_peer_addresses()
        client = Client(address, **options)
        client.info()
        if get_peer_addresses() - previous_addresses:
            return stack.enter_context(client)
        client.close()
        return None

    return wait_until(try_connection)
