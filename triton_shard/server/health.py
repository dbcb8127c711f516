"""Waits until a server that we started is ready."""

import time
from collections.abc import Callable

import requests
import tenacity

from triton_shard.errors import ServerError

_FIRST_WAIT_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 0.25  # A probe is nearly free, and the engine idles for whatever we oversleep.
_PROBE_TIMEOUT_SECONDS = 2


def wait_until_ready(
    http_address: str,
    server_id: str,
    model_name: str | None,
    timeout: float,
    check_alive: Callable[[], None],
    sleep: Callable[[float], None] = time.sleep,
) -> bool:
    """Poll with capped exponential backoff. False means that `timeout` ran out; `check_alive` raises to end early."""
    with requests.Session() as session:
        session.trust_env = False  # No proxy stands between us and our own server.
        session.headers["Connection"] = "close"  # Triton puts off its shutdown while a connection is open.

        def get(path: str) -> requests.Response:
            response = session.get(f"http://{http_address}{path}", timeout=_PROBE_TIMEOUT_SECONDS)
            response.raise_for_status()
            return response

        def probe() -> bool:
            check_alive()
            get("/v2/health/ready")
            if model_name:
                get(f"/v2/models/{model_name}/ready")
            if get("/v2").json().get("name") != server_id:
                raise ServerError(f"another server answers at {http_address}")
            return True

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(requests.RequestException),
            wait=tenacity.wait_exponential(multiplier=_FIRST_WAIT_SECONDS, max=_LONGEST_WAIT_SECONDS),
            stop=tenacity.stop_after_delay(timeout),
            sleep=sleep,
            retry_error_callback=lambda _: False,
        )(probe)
