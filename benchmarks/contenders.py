"""Those who are given a job's rows. Each returns its output tokens and seconds, loading left out."""

import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from tests.support import command, flags, write_rows
from triton_shard.messages import HostedModel
from triton_shard.server.choice import choose_deployment
from triton_shard.server.runtime import child_environment
from triton_shard.settings import Settings
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer


def run_stats(rows, *arguments, **settings):
    """The whole product, from its command line."""
    with tempfile.TemporaryDirectory() as folder:
        shard = write_rows(Path(folder, "rows.jsonl"), *rows)
        done = subprocess.run(command("run", shard, *arguments, *flags(**settings)), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(Path(folder, "rows.jsonl.out/stats.json").read_text())


def ours(rows, *arguments, **settings):
    stats = run_stats(rows, *arguments, **settings)
    return stats["output_tokens"], stats["inference_runtime_seconds"], stats["model_load_seconds"]


def hosted_model(checkpoint, **settings):
    with tempfile.TemporaryDirectory() as folder:
        repository = choose_deployment(checkpoint, Settings.of(**settings).server).prepare()(Path(folder))
        return msgspec.json.decode(next(repository.rglob("model.json")).read_bytes(), type=HostedModel)


def bare_openvino(rows, checkpoint, **settings):
    """One `generate` call on a pipeline built like the hosted one, longest output first. Tokenizing is not timed."""
    model = hosted_model(checkpoint, **settings)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(
            _generate, model, sorted(rows, key=lambda row: -row["sampling_params"]["max_tokens"])
        ).result()


def _generate(model, rows):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import numpy as np
    import openvino
    import openvino_genai as genai

    from triton_shard.engines.openvino_pipeline import build_pipeline

    start = time.perf_counter()
    batcher = build_pipeline(model).batcher
    load = time.perf_counter() - start
    tokenizer = Tokenizer(read_tokenizer_spec(Path(model.tokenizer)))
    prompts = [openvino.Tensor(np.array([tokenizer.encode(row["prompt"]).ids], dtype=np.int64)) for row in rows]
    limits = [row["sampling_params"]["max_tokens"] for row in rows]
    configs = [genai.GenerationConfig(max_new_tokens=limit, ignore_eos=True) for limit in limits]
    start = time.perf_counter()
    results = batcher.generate(prompts, configs)
    return sum(len(result.m_generation_ids[0]) for result in results), time.perf_counter() - start, load


def vllm_environment():
    """vLLM's CPU build gets every core: by default it keeps one back."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    return {"VLLM_CPU_OMP_THREADS_BIND": cores, "VLLM_CPU_KVCACHE_SPACE": "6"}


@contextmanager
def vllm(python, **arguments):
    """Yields a contender. Between its turns it is frozen, since its idle workers spin."""
    reading, writing = os.pipe()
    environment = child_environment() | vllm_environment() | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    del environment["PYTHONPATH"]
    peer_command = [python, Path(__file__).with_name("vllm_peer.py"), json.dumps(arguments), str(writing)]
    with (
        tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log") as log,
        subprocess.Popen(
            peer_command, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[writing], env=environment, text=True
        ) as peer,
        os.fdopen(reading) as replies,
    ):
        os.close(writing)

        def signal_all(action):
            for process in [top := psutil.Process(peer.pid), *top.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    action(process)

        def reply():
            line = replies.readline()
            assert line, Path(log.name).read_text()[-5000:]
            signal_all(psutil.Process.suspend)
            return json.loads(line)

        def generate(rows):
            signal_all(psutil.Process.resume)
            print(json.dumps(rows), file=peer.stdin, flush=True)
            return *reply(), load

        try:
            load = reply()
            yield generate
        finally:
            signal_all(psutil.Process.kill)
