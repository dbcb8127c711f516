"""The default model on the real engine. transformers is the reference."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, cli, read_lines, stream
from triton_shard.driver.replica import open_replica
from triton_shard.settings import DEFAULT_MODEL, Settings
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]

EXAMPLES = [row for shard in sorted((ROOT / "examples/shards").iterdir()) for row in read_lines(shard)]
PASSAGE = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wrote the weather in a book. " * 3
)


@pytest.fixture(scope="module")
def url():
    with open_replica(Settings.of(dtype="float32")) as replica:
        yield replica.server.url


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = resolve_model(DEFAULT_MODEL, WeightsCache()).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def generate(row, max_tokens, **options):
        if "messages" in row:
            inputs = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(row["prompt"], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        new = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, **options)[0, length:]
        # Where the limit cuts a character in two, transformers writes U+FFFD and we write nothing.
        return tokenizer.decode(new, skip_special_tokens=True).removesuffix("\ufffd"), length, len(new)

    return generate


def measured(result):
    return result["text"], result["input_tokens"], result["output_tokens"]


def test_the_main_job(tmp_path):
    shutil.copytree(ROOT / "examples/shards", tmp_path / "examples/shards")
    command = [sys.executable, "-m", "triton_shard.run", "examples/shards/"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"using {DEFAULT_MODEL}" in done.stderr
    assert "output tokens/s" in done.stdout and "device-days per billion" in done.stdout

    output = tmp_path / "examples/shards.out"
    results = [result for shard in sorted((output / "results").iterdir()) for result in read_lines(shard)]
    assert [result["input"] for result in results] == EXAMPLES
    assert results[0]["text"] == " Paris" and all(result["text"] for result in results)
    stats = json.loads((output / "stats.json").read_text())
    assert stats["output_tokens"] == sum(result["output_tokens"] for result in results)
    assert re.fullmatch("[0-9a-f]{40}", json.loads((output / "job.json").read_text())["model"]["revision"])


def test_the_model_runs_from_a_tarball_at_a_url(files, tmp_path):
    assert cli("pack", resolve_model(DEFAULT_MODEL, WeightsCache()).folder, tmp_path / "model.tar").returncode == 0
    files.body = (tmp_path / "model.tar").read_bytes()
    shard = ROOT / "examples/shards/completions.jsonl"
    done = cli("run", shard, "-o", tmp_path / "out", "--model", files.url, "--weights-dir", tmp_path / "weights")
    assert done.returncode == 0, done.stderr
    assert read_lines(tmp_path / "out/results/completions.jsonl")[0]["text"] == " Paris"
    assert len(files.requests) > 50


def test_greedy_float32_equals_transformers(url, reference, run_rows):
    rows = [{name: value for name, value in row.items() if name != "sampling_params"} for row in EXAMPLES[4:12]]
    rows += [{"prompt": "é日🙂é日🙂é日🙂é日🙂"}, {"prompt": PASSAGE + "One"}, {"prompt": PASSAGE + "Then"}]
    assert list(map(measured, run_rows(*rows, url=url, max_tokens=24))) == [reference(row, 24) for row in rows]


def test_min_tokens_and_repetition_penalty_equal_transformers(url, reference, run_rows):
    row = {"messages": [{"role": "user", "content": "Say hi."}]}
    [result] = run_rows(row, url=url, max_tokens=24, min_tokens=20, repetition_penalty=1.3)
    assert measured(result) == reference(row, 24, min_new_tokens=20, repetition_penalty=1.3)


def test_a_full_kv_cache_changes_nothing(url, run_rows):
    rows = [f"{PASSAGE * (number % 2)}Story {number}: once" for number in range(12)]
    roomy = run_rows(*rows, url=url, max_tokens=70, ignore_eos=True)
    cramped = run_rows(*rows, dtype="float32", kv_cache_tokens=256, max_tokens=70, ignore_eos=True)
    assert list(map(measured, cramped)) == list(map(measured, roomy))
    assert {result["output_tokens"] for result in cramped} == {70}


def test_sampled_rows_differ_and_repeat_under_a_seed(url, run_rows):
    def texts(**settings):
        rows = ["Once upon a time"] * 4
        return [result["text"] for result in run_rows(*rows, url=url, temperature=1, max_tokens=12, **settings)]

    first = texts(seed=1)
    assert len(set(first)) == 4
    assert texts(seed=1, concurrency=1) == first != texts(seed=2)
    assert len(set(texts(top_k=1))) == len(set(texts(top_p=1e-9))) == 1


def test_extreme_parameters_do_not_harm_the_batch(url, run_rows):
    extremes = [{"temperature": 1e-30}, {"temperature": 1e-5}, {"temperature": 100, "top_k": 2**31 - 1}]
    extremes += [
        {"temperature": 1e-5, "repetition_penalty": 0.01, "top_p": 1e-300},
        {"temperature": 1, "seed": 2**63 - 1},
    ]
    rows = [{"prompt": "The capital of France is", "sampling_params": extreme} for extreme in extremes]
    results = run_rows(*rows, url=url, max_tokens=1)
    assert [result["error"] for result in results] == [None] * len(rows)
    assert results[0]["text"] == results[1]["text"] == " Paris"


def test_streamed_text_stops_exactly(url):
    pieces = stream(url, "1, 2, 3,", stop=[", 6"])
    assert "".join(piece.text for piece in pieces) == " 4, 5"
    assert len(pieces) > 1


def test_a_cached_model_needs_no_network():
    resolve_model(DEFAULT_MODEL, WeightsCache())
    offline = ["env", "HF_ENDPOINT=http://127.0.0.1:1", sys.executable, "-m", "triton_shard"]
    done = subprocess.run([*offline, "generate", "The capital of France is", "--max-tokens=1"], capture_output=True)
    assert done.stdout == b" Paris\n"


def test_a_setting_that_the_engine_refuses_is_a_usage_error():
    refused = cli("generate", "a", "--max-model-len", 10**6)
    assert (refused.returncode, "above the model's context of 8192" in refused.stderr) == (2, True)
