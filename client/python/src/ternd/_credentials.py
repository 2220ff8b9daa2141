"""Certificates and tokens, from their files."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeAlias

import grpc

from ternd._error import Error, invalid_argument

File: TypeAlias = str | os.PathLike[str] | None
Metadata: TypeAlias = tuple[tuple[str, str], ...]


def tls_credentials(ca: File, cert: File, key: File) -> grpc.ChannelCredentials:
    if (cert is None) != (key is None):
        raise Error("INVALID_ARGUMENT", "tls_cert and tls_key must be given together")
    return grpc.ssl_channel_credentials(
        _read("tls_ca", ca), _read("tls_key", key), _read("tls_cert", cert)
    )


def local_credentials(address: str) -> grpc.ChannelCredentials:
    """Plaintext, but gRPC drops a connection that leaves this host before it sends anything."""
    kinds = grpc.LocalConnectionType
    is_unix = address.startswith(("unix:", "unix-abstract:"))
    return grpc.local_channel_credentials(kinds.UDS if is_unix else kinds.LOCAL_TCP)


def authorization(token_file: File) -> Metadata:
    content = _read("token_file", token_file)
    if content is None:
        return ()
    if not re.fullmatch(rb"[!-~]+", token := content.strip()):
        raise Error(
            "INVALID_ARGUMENT", "token_file must hold one token, of ASCII and without spaces"
        )
    return (("authorization", f"Bearer {token.decode()}"),)


def _read(option: str, file: File) -> bytes | None:
    if file is None:
        return None
    unusable = invalid_argument(option, file, "a readable file that is not empty")
    try:
        content = Path(file).read_bytes()
    except (OSError, TypeError) as cause:
        raise unusable from cause
    if not content:
        raise unusable
    return content
