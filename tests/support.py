"""Helpers that several test files share."""

import fcntl
import json
import os
import pty
import queue
import struct
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from triton_shard import Client
from triton_shard.driver.fleet import open_fleet
from triton_shard.driver.job import run_job
from triton_shard.driver.prompts import read_options
from triton_shard.job.folder import JobFolder
from triton_shard.job.survey import job_status
from triton_shard.settings import Settings
from triton_shard.shards.formats import read_rows

ROOT = Path(__file__).parent.parent


def command(*arguments):
    return [sys.executable, "-m", "triton_shard", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **{"cwd": ROOT, **options})


@contextmanager
def started(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(command(*arguments), text=True, cwd=ROOT, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def open_replica(settings):
    with open_fleet(settings, most_replicas=1) as fleet:
        yield fleet.replicas[0]


def on_a_terminal(*arguments):
    """What a command writes to stderr when that is a terminal."""
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    shown = b""
    with started(*arguments, stderr=terminal):
        os.close(terminal)
        with suppress(OSError):
            while chunk := os.read(controller, 4096):
                shown += chunk
    os.close(controller)
    return shown.decode()


def flags(**settings):
    pairs = [
        (name, each) for name, value in settings.items() for each in (value if isinstance(value, list) else [value])
    ]
    return [f"--{name.replace('_', '-')}={value}" for name, value in pairs]


def write_rows(path, *rows):
    """A string stands for a row with that prompt."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"prompt": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line.decode(), parse_constant=refuse) for line in whole_lines]


def events(trace, kind):
    return [event for event in read_lines(trace) if event["event"] == kind]


def run(folder, output=None, **settings):
    return run_job([str(folder)], output, Settings.of(**settings))


def rows_of(path, **settings):
    return list(read_rows(path, read_options(Settings.of(**settings))))


def texts(output):
    """Each result file's texts."""
    results = output / "results"
    files = sorted(path for path in results.rglob("*") if path.is_file())
    return {path.relative_to(results).as_posix(): [each["text"] for each in read_lines(path)] for path in files}


def saved_rows(output):
    return job_status(JobFolder(output))["rows_processed"] if JobFolder(output).exists() else 0


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def stream(url, prompt, **settings):
    """The pieces of one streamed completion."""
    with Client(url=url, **settings) as client:
        return list(client.stream(prompt))


def stock_request(url, parameters=None, **inputs):
    """One request as a program written for NVIDIA's vLLM backend makes it. Returns each response's outputs."""
    tensors = []
    for name, value in inputs.items():
        if isinstance(value, bool):
            array, datatype = np.array([value]), "BOOL"
        elif isinstance(value, list):
            array, datatype = np.array(value, dtype=np.int32), "INT32"
        else:
            array, datatype = np.array([json.dumps(value) if isinstance(value, dict) else value], dtype=object), "BYTES"
        tensors.append(triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array))
    inbox, responses = queue.Queue(), []
    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: inbox.put(error or result))
        client.async_stream_infer("vllm_model", tensors, parameters=parameters)
        while True:
            result = inbox.get(timeout=60)
            if isinstance(result, Exception):
                raise result
            response = result.get_response()
            responses.append({output.name: result.as_numpy(output.name)[0] for output in response.outputs})
            if response.parameters["triton_final_response"].bool_param:
                return responses
