"""A file server on loopback that can be told to misbehave."""

import http.server
import re
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace


class FileServer(http.server.ThreadingHTTPServer):
    """Serves `body` at every path. `fault(request, reply)` may change each reply before it is sent.

    A reply has `status`, `headers` and `body`. `cut` closes the connection after that many bytes, `stall` waits there
    instead, and `drip` sends a byte every that many seconds.
    """

    request_queue_size = 128

    def __init__(self, body):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.body, self.etag, self.ranges = body, '"v1"', True
        self.fault = lambda request, reply: None
        self.requests = []
        self.closing = threading.Event()
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/model.tar"

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        with server.lock:
            start = int(span[1]) if span else None
            request = SimpleNamespace(path=self.path, headers=self.headers, start=start, number=len(server.requests))
            request.port = self.client_address[1]
            request.repeat = any(earlier.start == start for earlier in server.requests)
            server.requests.append(request)
            body, headers = server.body, {"ETag": server.etag}
        reply = SimpleNamespace(status=200, headers=headers, body=body, cut=None, stall=None, drip=None)
        if span and server.ranges:
            reply.body = body[start : int(span[2]) + 1]
            reply.status = 206 if reply.body else 416
            headers["Content-Range"] = f"bytes {start}-{start + len(reply.body) - 1}/{len(body)}"
        server.fault(request, reply)
        request.status = reply.status
        self.send_response(reply.status)
        reply.headers.setdefault("Content-Length", len(reply.body))
        for name, value in reply.headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self._send(reply)
        if reply.cut is not None or reply.stall is not None or reply.headers["Content-Length"] is None:
            self.close_connection = True

    def _send(self, reply):
        if reply.drip:
            for position in range(len(reply.body)):
                self.wfile.write(reply.body[position : position + 1])
                self.server.closing.wait(reply.drip)
        else:
            self.wfile.write(reply.body[: reply.cut if reply.stall is None else reply.stall])
        if reply.stall is not None:
            self.server.closing.wait()

    def log_message(self, *arguments):
        pass


def answer(reply, status, **headers):
    reply.status, reply.body = status, b""
    reply.headers = {name.replace("_", "-"): value for name, value in headers.items()}


@contextmanager
def serving(body, tls=None):
    with FileServer(body) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
            server.url = server.url.replace("http:", "https:")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
