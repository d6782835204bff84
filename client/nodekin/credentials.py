"""Validates a client's TLS files and API key."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import grpc

from nodekin.errors import InvalidArgumentError


@dataclass(frozen=True)
class Tls:
    """The paths of PEM files. `ca` defaults to the public authorities. `cert` and `key` enable mutual TLS."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None


def load_tls_credentials(tls: Tls) -> grpc.ChannelCredentials:
    """Returns the channel credentials for the files of `tls`."""
    if not isinstance(tls, Tls):
        raise InvalidArgumentError(f"`tls` must be True, False or a Tls, got a {type(tls).__name__}")
    if bool(tls.cert) != bool(tls.key):
        raise InvalidArgumentError(
            f"`tls` has only `{'cert' if tls.cert else 'key'}`; mutual TLS needs both `cert` and `key`"
        )
    return grpc.ssl_channel_credentials(*(_read_pem_file(tls, field) for field in ("ca", "key", "cert")))


def _read_pem_file(tls: Tls, field: str) -> bytes | None:
    if not (path := getattr(tls, field)):
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        # The path is truncated, because a caller may have passed a key's content instead of a path.
        raise InvalidArgumentError(f"cannot read `tls.{field}`: {error.strerror}: {str(path)[:60]}") from None
    if b"-----BEGIN " not in content:
        raise InvalidArgumentError(f"`tls.{field}` is {path}, which is not a PEM file")
    return content


def build_authorization_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the call metadata that carries `api_key`, which is empty for None."""
    if api_key is None:
        return ()
    if not isinstance(api_key, str) or not re.fullmatch(r"[!-~]{1,512}", api_key.strip()):
        raise InvalidArgumentError(
            "`api_key` must be a string of 1 to 512 printable ASCII characters, with no spaces"
        )
    return (("authorization", f"Bearer {api_key.strip()}"),)
