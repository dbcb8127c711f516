"""How much the driver can move through a real Triton whose engine costs nothing, and how it scales with replicas."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import pytest

from benchmarks.contenders import run_stats
from benchmarks.free_engines import recital
from benchmarks.jobs import Text
from tests import fake_gpus, tensorrt_llm
from tests.support import run, write_rows
from triton_shard.server.deployment import template_folder
from triton_shard.settings import DEFAULT_MODEL
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model

ENGINE = "benchmarks.free_engines:FreeEngine"
STOPS = ["\n\n", "\nQuestion:", "The end."]  # Their last characters are common in the text. They themselves are not.


def make_rows(text, count, prompt_tokens, lengths):
    prompts = [text.passage(prompt_tokens) for _ in range(500)]
    return [
        {"prompt": f"{row}. {prompts[row % 500]}", "sampling_params": {"max_tokens": text.random.randint(*lengths)}}
        for row in range(count)
    ]


def raw_ids_repository(folder, checkpoint):
    config = (template_folder("tensorrt_llm") / "config.pbtxt").read_text()
    config = "\n".join(line for line in config.splitlines() if not line.startswith(("backend", "instance_group")))
    tensorrt_llm.write_model(folder, "tensorrt_llm", config + "\n", tokens=recital(checkpoint)[:1000])
    shutil.copy(Path(__file__).with_name("free_raw_ids_model.py"), folder / "tensorrt_llm/1/model.py")
    return folder


def ceilings(text, checkpoint, scratch, rounds):
    servers = {
        "hosted": ([], {"engine": ENGINE}),
        "raw ids": (
            ["--trust-remote-code"],
            {"model": raw_ids_repository(scratch / "raw", checkpoint), "tokenizer": checkpoint},
        ),
    }
    long, short = make_rows(text, 6_000, 100, (192, 320)), make_rows(text, 20_000, 12, (2, 8))
    jobs = {"256 tokens a row": (long, []), "with stop strings": (long, STOPS), "short rows": (short, [])}
    for server, (arguments, settings) in servers.items():
        for job, (rows, stops) in jobs.items():
            rows = rows if server == "hosted" else rows[: len(rows) // (50 if stops else 5)]
            stats = [run_stats(rows, *arguments, stop=stops, gpus=0, **settings) for _ in range(rounds)]
            rates = [
                statistics.median(each[name] for each in stats)
                for name in ("tokens_per_sec", "throughput_rows_per_sec")
            ]
            print(f"{server}, {job}: {rates[0]:,.0f} output tokens/s, {rates[1]:,.0f} rows/s", flush=True)


def replicas(text, scratch):
    """Each engine makes 3,200 tokens/s at most, and gets 12 s of work."""
    rates = {}
    for count in (1, 2, 8):
        shard = write_rows(scratch / f"{count}.jsonl", *make_rows(text, 600 * count, 100, (32, 96)))
        with pytest.MonkeyPatch.context() as patch:
            fake_gpus.install(patch, count)
            rates[count] = run(shard, engine=ENGINE, engine_arg=["step_seconds=0.01", "width=32"]).stats[
                "tokens_per_sec"
            ]
        print(f"{count} replicas: {rates[count]:,.0f} output tokens/s, {rates[count] / rates[1]:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkpoint = resolve_model(DEFAULT_MODEL, WeightsCache()).folder
    text = Text(0, Tokenizer(read_tokenizer_spec(checkpoint)).count)
    with tempfile.TemporaryDirectory() as scratch:
        ceilings(text, checkpoint, Path(scratch), options.rounds)
        replicas(text, Path(scratch))


if __name__ == "__main__":
    main()
