"""Cog's real prediction server, set up as the Dockerfile's `cog` stage does it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from tests.support import ROOT, eventually
from triton_shard.predictor.schema import openapi_schema


class Cog:
    def __init__(self, http, log):
        self.http, self.log = http, log

    def health(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health-check").json()
        return {"status": "STARTING"}

    def predict(self, prompt, **inputs):
        return self.http.post("/predictions", json={"input": {"prompt": prompt, **inputs}}).json()

    def text(self, prompt, **inputs):
        prediction = self.predict(prompt, **inputs)
        assert prediction["status"] == "succeeded", prediction
        return "".join(prediction["output"])

    def events(self, name, prompt, **inputs):
        """Each server-sent event's kind and data."""
        request = {"json": {"input": {"prompt": prompt, **inputs}}, "headers": {"Accept": "text/event-stream"}}
        with self.http.stream("PUT", f"/predictions/{name}", **request) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                field, _, value = line.partition(": ")
                if field == "event":
                    kind = value
                elif field == "data":
                    yield kind, json.loads(value)


@contextmanager
def serving(folder, **variables):
    """Yields once setup has ended, well or not."""
    (folder / ".cog").mkdir(exist_ok=True)
    (folder / ".cog/openapi_schema.json").write_text(json.dumps(openapi_schema()))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "COG_PREDICT_TYPE_STUB": f"{ROOT}/triton_shard/predict.py:Runner",
        "COG_MAX_CONCURRENCY": "64",
        "PORT": str(port),
        "PYTHONPATH": str(ROOT),
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",  # noqa: PTH120
        **{name: str(value) for name, value in variables.items()},
    }
    command = [sys.executable, "-m", "cog.server.http", "--host=127.0.0.1"]
    with (
        (folder / "cog.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            cog = Cog(http, folder / "cog.log")
            eventually(lambda: cog.health()["status"] != "STARTING", seconds=280)
            yield cog
        finally:
            process.terminate()
