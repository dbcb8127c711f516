"""The gRPC channel to a server: its address, TLS and bearer token."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from triton_shard.errors import UsageError

_URL = re.compile(r"(?:(?P<scheme>grpcs?|https)://)?(?P<address>(?:(?P<host>[^/@?]+?)(?::\d+)?)|unix:[^?]+)/?")


@dataclass(frozen=True)
class Endpoint:
    address: str
    is_local: bool = True
    uses_tls: bool = False
    trusted_certificates: bytes | None = field(default=None, repr=False)
    bearer_token: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, bearer_token: str | None, tls_ca: str | None) -> "Endpoint":
        if not (parts := _URL.fullmatch(url)):  # It is not shown, since it may hold a password.
            raise UsageError("--url takes the HOST:PORT of a gRPC endpoint, or grpcs://HOST:PORT for TLS")
        uses_tls, is_local = parts["scheme"] in ("grpcs", "https"), _is_local(parts["host"])
        if not uses_tls and (tls_ca or (bearer_token and not is_local)):
            flag = "--tls-ca" if tls_ca else "a bearer token for another host"
            raise UsageError(f"{flag} needs TLS: give --url grpcs://{parts['address']}")
        try:
            certificates = Path(tls_ca).expanduser().read_bytes() if tls_ca else None
        except OSError as error:
            raise UsageError(f"--tls-ca: the file cannot be read: {error}") from error
        return cls(parts["address"], is_local, uses_tls, certificates, bearer_token)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.bearer_token}"),) if self.bearer_token else ()

    def open(self) -> Any:
        options = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
        # Channels would otherwise share a connection, and with it the backoff of one that has failed.
        options.append(("grpc.use_local_subchannel_pool", 1))
        if self.is_local:
            options.append(("grpc.enable_http_proxy", 0))
        if self.uses_tls:
            return grpc.aio.secure_channel(
                self.address, grpc.ssl_channel_credentials(self.trusted_certificates), options
            )
        return grpc.aio.insecure_channel(self.address, options)


def _is_local(host: str | None) -> bool:
    with suppress(ValueError):
        return host in (None, "localhost") or ipaddress.ip_address(str(host).strip("[]")).is_loopback
    return False
