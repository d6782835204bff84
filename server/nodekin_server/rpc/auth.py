"""API keys, roles and TLS credentials."""

import hashlib
import hmac
import ipaddress
import re
import socket
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import grpc

from nodekin_graph.errors import InputError, UserError

_KEY_ENTRY_PATTERN = re.compile(r"(read|write|admin):([!-~]{16,512})")
READ_ONLY_MESSAGE = "this server is read-only (--read-only), and rejects every write and every admin call"


class Role(IntEnum):
    """A level of access. Each role includes the permissions of the lower ones."""

    NONE = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


class UnauthenticatedError(UserError):
    """A call has no API key, or an unknown one."""


class PermissionDeniedError(UserError):
    """A call requires a higher role than its API key has, or the server is read-only."""


class Key(NamedTuple):
    """An API key and the role that it grants."""

    digest: bytes  # SHA-256; its fixed length keeps a comparison from revealing the length of the key
    role: Role


def read_keys(text: str, source: str) -> tuple[Key, ...]:
    """Parses ROLE:KEY entries that are separated by commas or whitespace. `#` starts a comment.

    Error messages name `source`, and never quote an entry.
    """
    text_without_comments = re.sub(r"(?m)(^|\s)#.*", "", text)
    entries = [entry for entry in re.split(r"[\s,]+", text_without_comments) if entry]
    if not entries:
        raise InputError(f"{source} contains no key; expected at least one read:KEY, write:KEY or admin:KEY")
    keys = []
    for entry_number, entry in enumerate(entries, 1):
        if not (match := _KEY_ENTRY_PATTERN.fullmatch(entry)):
            raise InputError(
                f"{source}, entry {entry_number}: expected read:KEY, write:KEY or admin:KEY, "
                "with a KEY of 16 to 512 printable ASCII characters"
            )
        keys.append(Key(hashlib.sha256(match[2].encode()).digest(), Role[match[1].upper()]))
    return tuple(keys)


@dataclass(frozen=True)
class AuthConfig:
    """A server's authorization and TLS options."""

    keys: tuple[Key, ...] = ()  # if empty, every caller has the admin role
    read_only: bool = False
    no_keys: bool = False  # allows a non-loopback host without keys
    cert: Path | None = None
    cert_key: Path | None = None
    client_ca: Path | None = None

    def authorize_call(self, metadata: Iterable[tuple[str, str | bytes]], required_role: Role) -> None:
        """Raises UnauthenticatedError or PermissionDeniedError unless the call has `required_role`."""
        if self.keys and required_role:
            header = next((str(value) for name, value in metadata if name == "authorization"), "")
            token = header[7:].encode() if header[:7].lower() == "bearer " else b""
            digest = hashlib.sha256(token).digest()
            # Every key is compared, without a branch, so that timing does not reveal which one matched.
            granted_role = max([key.role * hmac.compare_digest(key.digest, digest) for key in self.keys])
            if not granted_role:
                raise UnauthenticatedError(
                    "the `authorization` metadata matches no API key of this server; expected `Bearer KEY`"
                    if header
                    else "this server requires an API key; send the metadata `authorization: Bearer KEY`"
                )
            if granted_role < required_role:
                raise PermissionDeniedError(
                    f"this call requires an API key with the {required_role.name.lower()} role, "
                    f"got one with the {Role(granted_role).name.lower()} role"
                )
        if self.read_only and required_role > Role.READ:
            raise PermissionDeniedError(READ_ONLY_MESSAGE)

    def require_safe_on(self, host: str) -> None:
        """Raises InputError if listening on `host` would admit remote callers without a key by accident."""
        if self.keys and self.no_keys:
            raise InputError("--no-keys cannot be combined with --keys-file or $NODEKIN_KEYS; remove one")
        if not self.keys and not self.no_keys and not _is_loopback(host):
            raise InputError(
                f"--host {host!r} is not a loopback address, so remote callers would need no API key; "
                "set keys with --keys-file or $NODEKIN_KEYS, or allow that with --no-keys"
            )

    def create_ssl_context(self) -> ssl.SSLContext | None:
        """Returns the TLS context of the HTTP port, or None without TLS options."""
        if not (self.cert or self.cert_key or self.client_ca):
            return None
        if not (self.cert and self.cert_key):
            missing_option = "--tls-key" if self.cert else "--tls-cert"
            raise InputError(f"TLS requires both --tls-cert and --tls-key, but {missing_option} is missing")
        for path in filter(None, (self.cert_key, self.cert, self.client_ca)):
            path.open("rb").close()  # the OSError of `ssl` would not name the file
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.cert_key, password="")
        except ssl.SSLError:
            raise InputError(
                f"--tls-cert {self.cert} and --tls-key {self.cert_key} are not a PEM certificate and its "
                "unencrypted private key"
            ) from None
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_ca)
            except ssl.SSLError:
                raise InputError(f"--tls-client-ca {self.client_ca} contains no PEM certificate") from None
        return context

    def load_credentials(self) -> grpc.ServerCredentials | None:
        """Returns the TLS credentials of the gRPC port, or None without TLS options.

        The files are first loaded with `ssl`, because gRPC reports an invalid one as a port that is in use.
        """
        if not (self.create_ssl_context() and self.cert and self.cert_key):
            return None
        key_and_chain = self.cert_key.read_bytes(), self.cert.read_bytes()
        root_certificates = self.client_ca.read_bytes() if self.client_ca else None
        return grpc.ssl_server_credentials([key_and_chain], root_certificates, bool(self.client_ca))


def _is_loopback(host: str) -> bool:
    try:
        return all(
            ipaddress.ip_address(address[0]).is_loopback for *_, address in socket.getaddrinfo(host, None)
        )
    except OSError, UnicodeError:
        return False
