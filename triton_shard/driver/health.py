"""`--health-port`: liveness at /health, and Prometheus metrics at /metrics."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from triton_shard.errors import UsageError
from triton_shard.job.events import WorkerLog


class _Metrics(Collector):
    def __init__(self, worker_log: WorkerLog) -> None:
        self._log = worker_log

    def collect(self) -> Iterator[Metric]:
        log, now = self._log, self._log.snapshot("progress")
        counters = {
            "rows": ("Rows with a result, failed ones included.", log.totals.rows_processed),
            "rows_failed": ("Rows with an error.", log.totals.rows_failed),
            "input_tokens": ("Tokens in prompts.", log.totals.input_tokens),
            "output_tokens": ("Tokens generated.", log.totals.output_tokens),
            "load_seconds": ("Time spent getting a server ready.", now.load_seconds),
            "inference_seconds": ("Time spent generating.", now.inference_seconds),
            "server_starts": ("Servers started, or connections made to --url.", log.server_starts),
        }
        for name, (meaning, value) in counters.items():
            yield CounterMetricFamily(f"triton_shard_{name}", meaning, value)
        left = max(0, log.bytes_to_do - log.bytes_done)
        yield GaugeMetricFamily("triton_shard_input_bytes_left", "Input that is not done or with another worker.", left)


@contextmanager
def health_endpoint(host: str, port: int, worker_log: WorkerLog, is_live: Callable[[], bool]) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Metrics(worker_log))

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    status, body = 200, generate_latest(registry)
                case "/health" | "/healthz":
                    status, body = (200, b"ok\n") if is_live() else (503, b"the worker is stuck\n")
                case _:
                    status, body = 404, b"see /health and /metrics\n"
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="health", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
