"""The options with which a command connects to a server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nodekin_cli.options.groups import expand_option_group

if TYPE_CHECKING:
    from nodekin import Client


def _declare_file_option(variable_suffix: str, help_text: str) -> Any:
    return Option(metavar="FILE", envvar=f"NODEKIN_{variable_suffix}", help=help_text)


@dataclass(frozen=True)
class CredentialOptions:
    """The API key and the TLS files of a client."""

    api_key_file: Annotated[
        Path | None, _declare_file_option("API_KEY_FILE", "A file with the API key. Or set $NODEKIN_API_KEY.")
    ] = None
    tls: Annotated[
        bool | None, Option(envvar="NODEKIN_TLS", help="Use TLS. Default: only with --ca or --cert.")
    ] = None
    ca: Annotated[Path | None, _declare_file_option("CA", "The CA that signed the server's certificate.")] = (
        None
    )
    cert: Annotated[Path | None, _declare_file_option("CERT", "The client certificate.")] = None
    cert_key: Annotated[Path | None, _declare_file_option("CERT_KEY", "The private key of --cert.")] = None

    @contextmanager
    def connect_to(self, address: str) -> Iterator[Client]:
        """Yields a client of `address`, whose errors are raised as UserError."""
        from nodekin import Client, Tls
        from nodekin_api.errors import wrap_client_errors

        if self.api_key_file:
            api_key: str | None = self.api_key_file.read_text("utf-8-sig", "replace")
        else:
            api_key = os.environ.get("NODEKIN_API_KEY") or None
        uses_tls_files = (self.ca or self.cert or self.cert_key) and self.tls is not False
        tls = Tls(self.ca, self.cert, self.cert_key) if uses_tls_files else self.tls
        with wrap_client_errors(), Client(address, api_key=api_key, tls=tls) as client:
            yield client


@dataclass(frozen=True)
class ConnectionOptions(CredentialOptions):
    """The address of a server, with the credentials for it."""

    address: Annotated[
        str,
        Option(
            metavar="HOST:PORT", envvar="NODEKIN_ADDRESS", help="The server, or comma-separated replicas."
        ),
    ] = "127.0.0.1:50051"
    after: Annotated[
        int, Option(metavar="POSITION", min=0, help="The log position that a replica must reach first.")
    ] = 0

    @contextmanager
    def open_client(self) -> Iterator[Client]:
        """Yields a client whose reads see the writes up to the position `after`."""
        with self.connect_to(self.address) as client:
            if self.after:
                client.read_after(self.after)
            yield client


add_credential_options = expand_option_group("credentials", CredentialOptions)
add_connection_options = expand_option_group("connection", ConnectionOptions)
