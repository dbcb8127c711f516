"""What Triton, gRPC and the driver cost: `run` beside bare OpenVINO GenAI, on the same prompts."""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support import command
from triton_shard.driver.replica import identify_model
from triton_shard.server.hosted import prepare_model
from triton_shard.settings import DEFAULT_MODEL, ServerSettings
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer

WORDS = "river stone market letter window garden engine winter doctor bridge paper music island copper evening".split()  # noqa: SIM905


def make_rows(count, seed):
    """Independent prompts of about 110 tokens, each with a fixed output of 32 to 160."""
    generator = random.Random(seed)
    return [
        {
            "prompt": f"{number}. Write a story with these words: " + " ".join(generator.choices(WORDS, k=100)),
            "sampling_params": {"max_tokens": generator.randint(32, 160), "ignore_eos": True},
        }
        for number in range(count)
    ]


def bare_engine(model, rows):
    """One `generate` call on a pipeline built like the hosted one. Tokenizing is not timed."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import numpy as np
    import openvino
    import openvino_genai as genai

    from triton_shard.engines.openvino_pipeline import build_pipeline

    batcher = build_pipeline(model).batcher
    tokenizer = Tokenizer(read_tokenizer_spec(Path(model.tokenizer)))
    prompts = [openvino.Tensor(np.array([tokenizer.encode(row["prompt"]).ids], dtype=np.int64)) for row in rows]
    limits = [row["sampling_params"]["max_tokens"] for row in rows]
    configs = [genai.GenerationConfig(max_new_tokens=limit, ignore_eos=True) for limit in limits]
    start = time.perf_counter()
    results = batcher.generate(prompts, configs)
    seconds = time.perf_counter() - start
    return sum(len(result.m_generation_ids[0]) for result in results), seconds


def whole_product(name, rows):
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder, "rows.jsonl")
        shard.write_text("".join(json.dumps(row) + "\n" for row in rows))
        subprocess.run(command("run", shard, "--model", name), check=True, capture_output=True)
        stats = json.loads(Path(folder, "rows.jsonl.out/stats.json").read_text())
    return stats["output_tokens"], stats["inference_runtime_seconds"]


def seconds_to_first_byte(*arguments):
    start = time.perf_counter()
    with subprocess.Popen(command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = ServerSettings(model=options.model)
    model = prepare_model(*identify_model(settings), settings)

    rates = []
    for seed in range(options.rounds):
        rows = make_rows(options.rows, seed)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            bare_tokens, bare_seconds = fresh.submit(bare_engine, model, rows).result()
        tokens, seconds = whole_product(options.model, rows)
        assert tokens == bare_tokens
        rates.append((bare_tokens / bare_seconds, tokens / seconds))
        print(f"round {seed + 1}: bare {rates[-1][0]:.0f}, run {rates[-1][1]:.0f} output tokens/s", flush=True)
    bare, ours = map(statistics.median, zip(*rates, strict=True))
    print(f"median, {model.identity.dtype}: bare {bare:.0f}, run {ours:.0f} output tokens/s, {ours / bare:.1%}")

    for arguments in (["generate", "Once upon a time", "--max-tokens=8", f"--model={options.model}"], ["--help"]):
        seconds = statistics.median(seconds_to_first_byte(*arguments) for _ in range(options.rounds))
        print(f"first output of `{arguments[0]}`: {seconds:.2f} s")


if __name__ == "__main__":
    main()
