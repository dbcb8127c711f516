"""The default model on the default engine, beyond what test_behaviours.py asks of all engines."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests import reference
from tests.reference import PASSAGE, measured
from tests.support import ROOT, cli, open_replica, read_lines
from triton_shard.errors import UsageError
from triton_shard.settings import DEFAULT_MODEL, Settings
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]

EXAMPLES = [row for shard in sorted((ROOT / "examples/shards").iterdir()) for row in read_lines(shard)]


@pytest.fixture(scope="module")
def url():
    with open_replica(Settings.of(dtype="float32")) as replica:
        yield replica.server.url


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


def test_a_full_kv_cache_changes_nothing(url, run_rows):
    rows = [f"{PASSAGE * (number % 2)}Story {number}: once" for number in range(12)]
    rows[::3] = [
        {"prompt": row, "sampling_params": {"choice": [PASSAGE[:104]], "ignore_eos": False}} for row in rows[::3]
    ]
    roomy = run_rows(*rows, url=url, max_tokens=70, ignore_eos=True)
    cramped = run_rows(*rows, dtype="float32", kv_cache_tokens=256, max_tokens=70, ignore_eos=True)
    assert list(map(measured, cramped)) == list(map(measured, roomy))
    assert (cramped[0]["text"], cramped[1]["output_tokens"]) == (PASSAGE[:104], 70)


@pytest.mark.parametrize("order", ["prefix", "file"])
def test_prompts_that_continue_an_earlier_text_do_not_disturb_each_other(url, run_rows, order):
    chance, words = random.Random(order), PASSAGE.split()
    texts = [" ".join([order, *words[:length]]) for length in (3, 33)]
    for _ in range(3):
        prompts = [" ".join([text, *chance.sample(words, chance.choice([1, 3, 30]))]) for text in texts for _ in "abc"]
        prompts = [*texts, *prompts, *prompts[:2]]
        rows = [{"prompt": each, "sampling_params": {"max_tokens": chance.choice([1, 1, 3])}} for each in prompts]
        for result in (results := run_rows(*rows, url=url, order=order, logprobs=True)):
            ids, given = ([token[name] for token in result["logprobs"]] for name in ("id", "logprob"))
            assert given == pytest.approx(reference.logprobs(result["input"]["prompt"], ids), abs=0.01)
        texts = [each["input"]["prompt"] + each["text"] for each in chance.sample(results, 3)]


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


def test_logprobs_are_from_before_sampling_and_constraints(url, run_rows):
    overrides = [{"temperature": 0.7, "top_p": 0.8, "min_p": 0.1}, {"choice": [" made of soup"]}]
    rows = [{"prompt": "The sea is", "sampling_params": each} for each in overrides]
    for result in run_rows(*rows, url=url, logprobs=True, max_tokens=14):
        expected = reference.logprobs("The sea is", [token["id"] for token in result["logprobs"]])
        assert [token["logprob"] for token in result["logprobs"]] == pytest.approx(expected, abs=0.01)


def test_constraints_are_kept_and_impossible_ones_fail_alone(url, run_rows):
    schema = {
        "type": "object",
        "properties": {"big": {"type": "boolean"}},
        "required": ["big"],
        "additionalProperties": False,
    }
    impossible = [{"type": "string", "pattern": "(?<=a)b"}, {"$ref": "#/nowhere"}, {"enum": []}, {"$ref": "#"}]
    impossible += [{"type": "integer", "minimum": 5, "maximum": 1}, {"not": {}}, {"$ref": "other.json"}]
    good = [
        {"choice": ['say "é雨"', "a\\b\n"], "temperature": 1},
        {"json_schema": schema},
        {"max_tokens": 30, "ignore_eos": True},
    ]
    overrides = [*good, *({"json_schema": each} for each in impossible), {"json_schema": schema, "max_tokens": 2}]
    rows = [{"prompt": "Is Paris big? Answer in JSON.", "sampling_params": each} for each in overrides]
    alone = run_rows(*rows[:3], url=url, chat=True, seed=1, max_tokens=40)
    results = run_rows(*rows, url=url, chat=True, seed=1, max_tokens=40, max_restarts=0)
    assert [result["text"] for result in results[:3]] == [result["text"] for result in alone]
    assert results[0]["text"] in good[0]["choice"] and list(json.loads(results[1]["text"])) == ["big"]
    assert [bool(result["error"]) for result in results] == [False] * 3 + [True] * 8
    assert "Lookbehind" in results[3]["error"]["message"]
    assert (results[-1]["error"]["code"], results[-1]["output_tokens"]) == ("output_cut_short", 2)


def test_penalties_that_the_engine_gets_wrong_are_refused(url, run_rows):
    with pytest.raises(UsageError, match="presence_penalty is not supported"):
        run_rows("a", url=url, presence_penalty=1)


def test_the_examples_run_as_documented(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "examples/README.md").read_text(), re.DOTALL))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    labelled = pandas.read_csv(tmp_path / "labelled.csv", dtype=str)
    assert set(labelled["result_text"]) <= {"positive", "negative"} and labelled["Order"][0] == "007"
    answers = pandas.read_parquet(tmp_path / "answers.parquet")
    assert len(answers) == 6 and "1874" in answers["text"][0]
    bodies = [line["response"]["body"] for line in read_lines(tmp_path / "batch_output.jsonl")]
    for kind, body in zip([ChatCompletion] * 3 + [Completion], bodies, strict=True):
        kind.model_validate(body, strict=True)


def test_a_cached_model_needs_no_network():
    resolve_model(DEFAULT_MODEL, WeightsCache())
    offline = ["env", "HF_ENDPOINT=http://127.0.0.1:1", sys.executable, "-m", "triton_shard"]
    done = subprocess.run([*offline, "generate", "The capital of France is", "--max-tokens=1"], capture_output=True)
    assert done.stdout == b" Paris\n"


def test_a_setting_that_the_engine_refuses_is_a_usage_error():
    refused = cli("generate", "a", "--max-model-len", 10**6)
    assert (refused.returncode, "above the model's context of 8192" in refused.stderr) == (2, True)
