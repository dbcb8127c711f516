"""Two ways to make the CPU engine quicker: what int8 weights do to the output, and whether prompt lookup pays."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.contenders import hosted_model
from benchmarks.jobs import Text, documents, independent
from tests import reference
from tests.support import read_lines, run, write_rows
from triton_shard.settings import DEFAULT_MODEL
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model


def int8(rows):
    """Each dtype's greedy output, as the float32 model in transformers rates it, and beside float32's own."""
    outputs = {}
    for dtype in ("float32", "bfloat16", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            report = run(write_rows(Path(folder, "rows.jsonl"), *rows), dtype=dtype, gpus=0, logprobs=True)
            results = read_lines(report.folder.results / "rows.jsonl")
        outputs[dtype] = [[token["id"] for token in result["logprobs"]] for result in results]
        same = statistics.mean(map(list.__eq__, outputs[dtype], outputs["float32"]))
        errors = [
            abs(token["logprob"] - exact)
            for result, ids in zip(results, outputs[dtype], strict=True)
            for token, exact in zip(result["logprobs"], reference.logprobs(result["input"]["prompt"], ids), strict=True)
        ]
        print(f"{dtype}: {same:.0%} of rows as in float32, logprobs off by {statistics.mean(errors):.3f}", flush=True)


def prompt_lookup(model, tokenizer, jobs):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import numpy as np
    import openvino
    import openvino_genai as genai

    from triton_shard.engines.openvino_pipeline import pipeline_options

    for speculation in ({}, {"num_assistant_tokens": 3, "max_ngram_size": 3}):
        scheduler, properties = pipeline_options(model, kv_tokens=65_536)
        properties |= {"prompt_lookup": True} if speculation else {}
        batcher = genai.ContinuousBatchingPipeline(model.weights, scheduler, "CPU", properties)
        for job, rows in jobs.items():
            prompts = [openvino.Tensor(np.array([tokenizer.encode(row["prompt"]).ids], np.int64)) for row in rows]
            limits = [row["sampling_params"]["max_tokens"] for row in rows]
            configs = [genai.GenerationConfig(max_new_tokens=each, ignore_eos=True, **speculation) for each in limits]
            start = time.perf_counter()
            batcher.generate(prompts, configs)
            rate = sum(limits) / (time.perf_counter() - start)
            print(f"{job}, {'with' if speculation else 'without'} prompt lookup: {rate:.0f} tokens/s", flush=True)


def main():
    checkpoint = resolve_model(DEFAULT_MODEL, WeightsCache())
    tokenizer = Tokenizer(read_tokenizer_spec(checkpoint.folder))
    text = Text(1, tokenizer.count)
    jobs = {
        "independent": independent(text, 64),
        "documents": sorted(documents(text), key=lambda row: row["prompt"])[:64],
    }
    prompt_lookup(hosted_model(checkpoint, gpus=0), tokenizer, jobs)
    int8([row | {"sampling_params": {"max_tokens": 16, "ignore_eos": True}} for row in jobs["independent"]])


if __name__ == "__main__":
    main()
