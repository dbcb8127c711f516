"""Reads the body of an httpx response from its socket straight into a buffer.

httpx goes through its whole stack for each read: 64 KiB at most, and under TLS one record of 16 KiB. It copies each
piece three times. With many connections, that and the contest for the GIL cost several times more than the transfer.
"""

import selectors
import socket
import ssl
import threading
from contextlib import suppress
from typing import Any

import httpx

# Decrypting gives up the GIL for each record. Threads that take turns do not have to fight to get it back.
_decrypting = threading.Lock()
_BYTES_A_TURN = 512 * 1024


class Body:
    """The socket is read only where that is safe. httpx reads the rest, and reports a body that is cut short."""

    def __init__(self, response: httpx.Response) -> None:
        self._through_httpx = response.iter_raw()
        self._rest = memoryview(b"")
        self._timeout = response.request.extensions["timeout"]["read"]
        stream, headers = response.extensions["network_stream"], response.headers
        self._socket = stream.get_extra_info("socket")
        # An SSLObject means TLS inside a proxy's TLS, where the socket does not carry our bytes.
        is_tunnelled = isinstance(stream.get_extra_info("ssl_object"), ssl.SSLObject)
        has_length = "Content-Length" in headers and "Transfer-Encoding" not in headers
        self._parser: Any = _parser(response) if has_length and not is_tunnelled else None
        self._countdown: Any = self._parser and self._parser._reader

    def readinto(self, buffer: memoryview) -> int:
        """0 at the body's end. Only once that is seen is the connection used again."""
        countdown = self._countdown
        is_next = not self._rest and countdown and countdown._remaining and not self._parser.trailing_data[0]
        if is_next and (size := _receive(self._socket, buffer[: countdown._remaining], self._timeout)):
            countdown._remaining -= size
            return size
        self._rest = self._rest or memoryview(next(self._through_httpx, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _parser(response: httpx.Response) -> Any:
    """h11's, which httpx does not expose. The versions are capped for it."""
    stream: Any = response.stream
    return stream._stream._httpcore_stream._stream._connection._h11_state


def _receive(connection: socket.socket, buffer: memoryview, timeout: float) -> int:
    try:
        if isinstance(connection, ssl.SSLSocket):
            return _decrypt(connection, buffer[:_BYTES_A_TURN], timeout)
        return connection.recv_into(buffer)  # It has the timeout already, from the wait for the headers.
    except TimeoutError as error:
        raise httpx.ReadTimeout(str(error)) from error
    except OSError as error:
        raise httpx.ReadError(str(error)) from error


def _decrypt(connection: ssl.SSLSocket, buffer: memoryview, timeout: float) -> int:
    connection.setblocking(False)
    filled = 0
    while True:
        with _decrypting, suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            while filled < len(buffer) and (size := connection.recv_into(buffer[filled:])):
                filled += size
            return filled
        if filled:
            return filled
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            if not selector.select(timeout):
                raise TimeoutError("timed out")
