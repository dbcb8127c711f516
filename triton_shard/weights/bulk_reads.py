"""Makes httpx read a body in large pieces.

httpx goes through its whole stack for each read: 64 KiB at most, and under TLS one record of 16 KiB. With many
connections, that and the contest for the GIL cost several times more than the transfer itself.
"""

import selectors
import socket
import ssl
import threading
from contextlib import suppress

import httpcore
import httpx

_READ_BYTES = 384 * 1024  # Each piece is copied a few times, which is cheap while it fits the CPU's cache.

# Decrypting gives up the GIL for each record. Threads that take turns do not have to fight to get it back.
_decrypting = threading.Lock()

# glibc hands each of those copies back to the kernel, and faults it in again, until it has seen a larger block freed.
bytes(16 * _READ_BYTES)


def read_in_bulk(response: httpx.Response) -> None:
    stream = response.extensions["network_stream"]
    # An SSLObject means TLS inside a proxy's TLS, where the socket does not carry our bytes.
    if not isinstance(stream.read, _BulkRead) and not isinstance(stream.get_extra_info("ssl_object"), ssl.SSLObject):
        stream.read = _BulkRead(stream.get_extra_info("socket"))


class _BulkRead:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = memoryview(bytearray(_READ_BYTES))

    def __call__(self, max_bytes: int, timeout: float | None = None) -> memoryview:
        """The result is valid until the next call."""
        try:
            if isinstance(self._socket, ssl.SSLSocket):
                return self._buffer[: self._decrypt(self._socket, timeout)]
            if self._socket.gettimeout() != timeout:
                self._socket.settimeout(timeout)
            return self._buffer[: self._socket.recv_into(self._buffer)]
        except TimeoutError as error:
            raise httpcore.ReadTimeout(error) from error
        except OSError as error:
            raise httpcore.ReadError(error) from error

    def _decrypt(self, connection: ssl.SSLSocket, timeout: float | None) -> int:
        connection.setblocking(False)
        filled = 0
        while True:
            with _decrypting, suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
                try:
                    while filled < _READ_BYTES and (size := connection.recv_into(self._buffer[filled:])):
                        filled += size
                except ConnectionError:
                    if not filled:  # Else it may have come after the body's last byte.
                        raise
                return filled
            if filled:
                return filled
            with selectors.DefaultSelector() as selector:
                selector.register(connection, selectors.EVENT_READ)
                if not selector.select(timeout):
                    raise TimeoutError("timed out")
