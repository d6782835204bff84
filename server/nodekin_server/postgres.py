"""Connections to PostgreSQL. No other module imports psycopg, which is an optional dependency."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nodekin_graph.errors import InputError, StateError, UnavailableError

try:
    import psycopg
    from psycopg import conninfo, sql
except ImportError:
    raise StateError("PostgreSQL requires psycopg, which is missing: pip install '.[postgres]'") from None

__all__ = ["Connection", "connect", "sql", "wrap_database_errors"]

# Without these timeouts, an unreachable database would block a call for 15 minutes.
_DEFAULT_PARAMETERS: dict[str, Any] = {
    "application_name": "nodekin",
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}

# The defaults of a database or a role are meant for other applications. The value 0 disables a timeout.
_TIMEOUT_SETTINGS = (
    "idle_session_timeout",
    "idle_in_transaction_session_timeout",
    "lock_timeout",
    "statement_timeout",
    "transaction_timeout",
)
_SET_KNOWN_SETTINGS = """
SELECT set_config(name, value, %s) FROM unnest(%s::text[], %s::text[]) AS settings (name, value)
WHERE current_setting(name, true) IS NOT NULL
"""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A psycopg connection with a client-side timeout."""

    # The timeout of each reply. A frozen database acknowledges TCP packets but enforces no timeout itself.
    timeout_seconds: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """Waits for a reply as psycopg does, with `timeout_seconds` as the default timeout."""
        return super().wait(gen, interval, self.timeout_seconds if timeout is None else timeout)

    def override_settings(self, *, is_local: bool, **settings: str) -> None:
        """Sets `settings` and disables the database's other timeouts; if `is_local`, for one transaction."""
        settings = dict.fromkeys(_TIMEOUT_SETTINGS, "0") | settings
        self.execute(_SET_KNOWN_SETTINGS, [is_local, list(settings), list(settings.values())])


def connect(url: str) -> Connection:
    """Opens a connection in autocommit mode. No error message contains the password in `url`."""
    url_parameters = _parse_url(url)
    # Without `client_encoding`, psycopg returns the text of a SQL_ASCII database as bytes.
    parameters = _DEFAULT_PARAMETERS | url_parameters | {"client_encoding": "UTF8"}
    if "," in str(url_parameters.get("host")):
        parameters.setdefault("target_session_attrs", "primary")
    with wrap_database_errors("PostgreSQL cannot be reached"):
        connection = Connection.connect(conninfo.make_conninfo("", **parameters), autocommit=True)
    # After waiting for a lock, a statement must see what the lock's holder committed.
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return connection


def _parse_url(url: str) -> dict[str, Any]:
    """Returns the connection parameters in `url`.

    An unescaped "@" or "/" in a password moves part of it into the host, the port or the database name,
    which libpq's errors quote. Such a URL is therefore rejected with a message that does not quote it.
    """
    with suppress(psycopg.Error, UnicodeError):
        parameters = conninfo.conninfo_to_dict(url)
        ports = str(parameters.get("port", ""))  # One for each host, separated by commas. Any may be empty.
        host_and_database = f"{parameters.get('host')}{parameters.get('dbname')}"
        if "@" not in host_and_database and re.fullmatch(r"[\d,]*", ports):
            return parameters
    raise InputError(
        "the database URL must have the form postgresql://USER@HOST:PORT/NAME; "
        "set the password in $PGPASSWORD, or percent-encode its special characters"
    )


@contextmanager
def wrap_database_errors(message_prefix: str) -> Iterator[None]:
    """Converts a psycopg error to an `UnavailableError` with `message_prefix` and the error's first line."""
    try:
        yield
    except psycopg.Error as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"{message_prefix}: {first_line[:300]}") from None
