"""Reading, `tokenize` beside the tokenizers library, and how close `plan --sample` comes."""

import argparse
import json
import pydoc_data.topics
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from benchmarks.jobs import Text, independent
from tests.support import command, write_rows
from triton_shard.driver.prompts import read_options
from triton_shard.settings import DEFAULT_MODEL, Settings
from triton_shard.shards.formats import read_rows
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_tokenizer

PROSE = " ".join(pydoc_data.topics.topics.values())  # Python's own manual.


def passages(count, length):
    generator = random.Random(0)
    return [PROSE[start : start + length] for start in generator.choices(range(len(PROSE) - length), k=count)]


def output_of(*arguments):
    return subprocess.run(command(*arguments), check=True, capture_output=True).stdout


def reading(root, rounds):
    rows = [{"id": number, "prompt": text, "score": number / 7} for number, text in enumerate(passages(500_000, 80))]
    write_rows(root / "rows.jsonl", *rows)
    (root / "rows.json").write_text(json.dumps(rows))
    pq.write_table(table := pa.Table.from_pylist(rows), root / "rows.parquet")
    pyarrow.csv.write_csv(table, root / "rows.csv")
    for name in ("rows.jsonl", "rows.parquet", "rows.csv", "rows.json"):
        rates = []
        for _ in range(rounds):
            start = time.perf_counter()
            assert sum(not row.error for row in read_rows(root / name, read_options(Settings.of()))) == len(rows)
            rates.append(len(rows) / (time.perf_counter() - start))
        print(f"{name}: {statistics.median(rates):,.0f} rows/s", flush=True)


def tokenizing(root, rounds):
    tokenizer = Tokenizer.from_file(str(resolve_tokenizer(DEFAULT_MODEL, WeightsCache()) / "tokenizer.json"))
    for length in (4000, 200):
        texts = passages(60_000_000 // length, length)
        shard = write_rows(root / f"{length}.jsonl", *({"text": text} for text in texts))
        pairs = []
        for _ in range(rounds):
            step, tokens, start = 2**20 // length, 0, time.perf_counter()
            for first in range(0, len(texts), step):
                tokens += sum(
                    map(len, tokenizer.encode_batch_fast(texts[first : first + step], add_special_tokens=False))
                )
            bare = tokens / (time.perf_counter() - start)
            start = time.perf_counter()
            output_of("tokenize", shard, "--tokenizer", DEFAULT_MODEL, "--overwrite")
            whole = time.perf_counter() - start
            stats = json.loads(output_of("stats", f"{shard}.out", "--json"))
            assert stats["output_tokens"] == tokens + len(texts)
            pairs.append((bare, tokens / stats["inference_runtime_seconds"], tokens / whole))
        bare, ours, whole = map(statistics.median, zip(*pairs, strict=True))
        print(f"documents of {length} characters: encode_batch_fast {bare:,.0f} tokens/s")
        print(
            f"  tokenize {ours:,.0f} ({ours / bare:.0%}), with its start-up {whole:,.0f} ({whole / bare:.0%})",
            flush=True,
        )


def projecting(root, rounds):
    chats = [{"prompt": f"Say what this is about:\n\n{text}"} for text in passages(640, 300)]
    jobs = {
        "fixed lengths": (independent(Text(0, lambda text: len(text.split()) * 5 // 4), 320), []),
        "chat": (chats, ["--chat", "--max-tokens=48"]),
        "labels": (chats, ["--chat", "--choice=syntax", "--choice=library"]),
    }
    for name, (rows, options) in jobs.items():
        shard = write_rows(root / f"{name}.jsonl", *rows)
        plans = (
            output_of("plan", shard, "--sample", len(rows) // 10, "--seed", seed, "--json", *options)
            for seed in range(rounds)
        )
        projected = [json.loads(plan)["projection"]["inference_seconds"] for plan in plans]
        output_of("run", shard, *options)
        real = json.loads(output_of("stats", f"{shard}.out", "--json"))["inference_runtime_seconds"]
        print(
            f"{name}, {len(rows)} rows: took {real:.1f} s; projections were off by",
            *(f"{each / real - 1:+.0%}" for each in projected),
            flush=True,
        )


def main():
    parts = {"reading": reading, "tokenizing": tokenizing, "projecting": projecting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.only] if options.only else parts:
            parts[name](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
