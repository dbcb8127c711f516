"""`run` beside vLLM, in turn, on the same model, precision, cores and KV budget. See docs/performance.md."""

import argparse
import os
import statistics
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks import contenders
from benchmarks.jobs import JOBS, Text
from triton_shard.settings import DEFAULT_MODEL
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model

CONTEXT = 2048
ROOMY_KV_TOKENS = 65_536
EXTRAS = {
    "bare": "bare OpenVINO, on the independent prompts",
    "file-order": "ours with --order file",
    "int8": "ours with --dtype int8",
    "vllm-sorted": "vLLM on rows sorted beforehand",
    "vllm-roomy": "vLLM with a cache that holds everything",
    "hosted": "ours on the vllm engine. Run it from the `hosted` environment, with that as --peer",
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="One round for each.")
    parser.add_argument("--jobs", choices=JOBS, nargs="+", default=list(JOBS))
    parser.add_argument("--kv-cache-tokens", type=int, default=12_288)
    parser.add_argument("--also", choices=EXTRAS, nargs="+", default=[], help=f"All but bare get one round. {EXTRAS}")
    parser.add_argument("--peer", type=Path, default=platformdirs.user_cache_path("triton-shard-vllm-peer"))
    parser.add_argument("--peer-block", type=int, default=32, help="vLLM's block size.")
    return parser.parse_args()


def start_contenders(stack, options, checkpoint):
    subprocess.run([Path(__file__).with_name("vllm-env"), "peer", options.peer], check=True)
    shared = {"dtype": "bfloat16", "max_model_len": CONTEXT}
    settings = shared | {"model": options.model, "gpus": 0, "kv_cache_tokens": options.kv_cache_tokens}

    def peer(kv_tokens):
        blocks = {"block_size": options.peer_block, "num_gpu_blocks_override": kv_tokens // options.peer_block + 1}
        arguments = shared | blocks | {"model": str(checkpoint.folder), "enable_prefix_caching": True}
        return stack.enter_context(contenders.vllm(options.peer / "bin/python", **arguments))

    def hosted(rows):
        os.environ |= contenders.vllm_environment()
        same = {"engine": "vllm", "order": "file", "engine_arg": f"block_size={options.peer_block}"}
        return contenders.ours(rows, **settings | same)

    vllm = peer(options.kv_cache_tokens)
    makers = {
        "bare": lambda: partial(contenders.bare_openvino, checkpoint=checkpoint, **settings),
        "file-order": lambda: partial(contenders.ours, order="file", **settings),
        "int8": lambda: partial(contenders.ours, **settings | {"dtype": "int8"}),
        "vllm-sorted": lambda: lambda rows: vllm(sorted(rows, key=lambda row: row["prompt"])),
        "vllm-roomy": lambda: peer(ROOMY_KV_TOKENS),
    }
    first = hosted if "hosted" in options.also else partial(contenders.ours, **settings)
    return {"ours": first, "vllm": vllm} | {name: makers[name]() for name in options.also if name in makers}


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    options = parse_options()
    checkpoint = resolve_model(options.model, WeightsCache())
    count = Tokenizer(read_tokenizer_spec(checkpoint.folder)).count
    rates, loads = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        everyone = start_contenders(stack, options, checkpoint)
        for seed in options.seeds:
            for job in options.jobs:
                rows = JOBS[job](Text(seed, count))
                for name, generate in everyone.items():
                    if job == "independent" if name == "bare" else name in ("ours", "vllm") or seed == options.seeds[0]:
                        tokens, seconds, load = generate(rows)
                        rates[job, name].append(tokens / seconds)
                        loads[name].append(load)
                        print(f"seed {seed}, {job}, {name}: {tokens:,} tokens in {seconds:.1f} s", flush=True)

    print("\nOutput tokens/s, and ours as a multiple of that: the median, least and most of the rounds.")
    ratios = {key: [a / b for a, b in zip(rates[key[0], "ours"], each, strict=False)] for key, each in rates.items()}
    for (job, name), each in rates.items():
        print(f"{job:<13}{name:<13}{spread(each, '.0f'):<22}{spread(ratios[job, name], '.2f') * (name != 'ours')}")
    by_round = zip(*(ratios[job, "vllm"] for job in options.jobs), strict=True)
    print("Geometric mean against vLLM:", spread(list(map(statistics.geometric_mean, by_round)), ".2f"))
    print("Seconds loading:", ", ".join(f"{name} {statistics.median(each):.0f}" for name, each in loads.items()))


if __name__ == "__main__":
    main()
