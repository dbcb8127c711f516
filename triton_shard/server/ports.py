"""Reserves the server's ports."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from triton_shard.errors import UsageError


@contextmanager
def reserved_port(host: str, port: int | None) -> Iterator[int]:
    """Hold `port`, or a free one, until the block ends.

    Triton binds only after its model has loaded, which can take minutes. Our socket is bound but not listening, with
    SO_REUSEADDR: Linux then lets Triton bind the port, but does not hand it to anyone who asks for a free one.
    """
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port or 0))
        except (OSError, OverflowError) as error:
            where = f"port {port} of {host}" if port else host
            raise UsageError(f"cannot listen on {where}: {getattr(error, 'strerror', error)}") from error
        yield holder.getsockname()[1]


def address(host: str, port: int) -> str:
    """Where a client on this host reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
