"""What the Python API and Cog add to raw gRPC, and `map` beside `run`. All talk to one server, on the real model."""

import itertools
import queue
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from benchmarks.ceiling import ENGINE, make_rows
from benchmarks.contenders import run_stats
from benchmarks.jobs import JOBS, Text
from tests import cog_server
from tests.support import started
from triton_shard import Client, fetch_weights
from triton_shard.settings import DEFAULT_MODEL
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer

ROUNDS = 100
SHAPE = {"gpus": 0, "kv_cache_tokens": 12_288, "max_model_len": 2048}


@contextmanager
def raw_grpc(url):
    """Yields a function that streams a prompt of two tokens' output, on one stream that stays open."""
    replies = queue.SimpleQueue()

    def stream(prompt):
        values = {"text_input": prompt, "sampling_parameters": '{"max_tokens": 2, "temperature": 0}', "stream": True}
        inputs = [
            triton.InferInput(name, [1], "BOOL" if value is True else "BYTES").set_data_from_numpy(
                np.array([value], bool if value is True else object)
            )
            for name, value in values.items()
        ]
        client.async_stream_infer("vllm_model", inputs)
        yield (reply := replies.get())
        while not reply.get_response().parameters["triton_final_response"].bool_param:
            reply = replies.get()

    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: replies.put(result))
        yield stream


def first_token(text, url, cog):
    names = map("prediction{}".format, itertools.count())
    with raw_grpc(url) as raw, Client(url=url, max_tokens=2) as client:
        ways = {
            "raw gRPC": raw,
            "Python API": client.stream,
            "Cog": lambda prompt: (
                data for kind, data in cog.events(next(names), prompt, max_tokens=2, temperature=0) if kind == "output"
            ),
        }
        times = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, stream in ways.items():
                prompt, start = f"{text.passage(20)}.", time.perf_counter()
                times[name] += [time.perf_counter() - start for _ in stream(prompt)][:1]
    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    for name, each in medians.items():
        print(f"First token, {name}: {each:.1f} ms, {each - medians['raw gRPC']:+.1f}", flush=True)


def concurrent_predictions(text, cog):
    def rate(count):
        prompts, start = [f"{text.passage(20)}." for _ in range(count)], time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            done = list(pool.map(lambda prompt: cog.predict(prompt, min_tokens=128, max_tokens=128), prompts))
        assert not (failed := [each for each in done if each["status"] != "succeeded"]), failed
        return sum(each["metrics"]["output_token_count"] for each in done) / (time.perf_counter() - start)

    rates = {1: [], 8: [], 64: []}
    for count in [*rates] * 3:
        rates[count].append(rate(count))
    for count, each in rates.items():
        ratio = statistics.median(each) / statistics.median(rates[1])
        print(f"Cog, {count} at once: {statistics.median(each):.0f} tokens/s, {ratio:.1f}x", flush=True)


def map_beside_run(name, rows, **settings):
    with Client(**settings) as client:
        start = time.perf_counter()
        mapped = sum(result.output_tokens for result in client.map(rows)) / (time.perf_counter() - start)
    ran = run_stats(rows, **settings)["tokens_per_sec"]
    print(f"{name}: map {mapped:,.0f} tokens/s, run {ran:,.0f}, {mapped / ran:.0%}", flush=True)


def main():
    text = Text(0, Tokenizer(read_tokenizer_spec(fetch_weights(DEFAULT_MODEL))).count)
    with started("serve", "--gpus=0", stderr=subprocess.DEVNULL) as server, tempfile.TemporaryDirectory() as folder:
        url = server.stdout.readline().strip()
        with cog_server.serving(Path(folder), TRITON_SHARD_URL=url, COG_WEIGHTS=DEFAULT_MODEL) as cog:
            first_token(text, url, cog)
            concurrent_predictions(text, cog)
    for name, make in JOBS.items():
        map_beside_run(name, make(text), **SHAPE)
    map_beside_run("No-cost engine, long rows", make_rows(text, 12_000, 100, (192, 320)), engine=ENGINE, gpus=0)
    map_beside_run("No-cost engine, short rows", make_rows(text, 50_000, 12, (2, 8)), engine=ENGINE, gpus=0)


if __name__ == "__main__":
    main()
