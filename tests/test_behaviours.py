"""One suite for every engine and dialect, on the default model in float32. transformers is the reference.

Where a backend cannot do something, the test is that it is refused. `vllm` runs where vLLM is installed.
With GPUS=N in the environment, `vllm` and `transformers` run on that many GPUs.
"""

import asyncio
import importlib.util
import json
import os
import time
from types import SimpleNamespace

import pytest

from tests import reference, tensorrt_llm
from tests.reference import PASSAGE, greedy, measured
from tests.support import open_replica, stream
from triton_shard.driver.replica import first_to_end
from triton_shard.driver.single import stream_request
from triton_shard.messages import Output, Request
from triton_shard.settings import Settings

pytestmark = [pytest.mark.model, pytest.mark.timeout(900)]

CONSTRAINTS = {"choice", "json_schema"}
CANNOT = {
    "openvino": {"presence_penalty", "frequency_penalty"},
    "transformers": set(),
    "vllm": set(),
    "raw_ids": {"min_p"},
    "old_raw_ids": {"min_p", "logprobs", *CONSTRAINTS},
    "llm_api": {"min_p", "logprobs", "min_tokens", "repetition_penalty", "stop_token_ids", "ignore_eos", *CONSTRAINTS},
}
COUNTING, FIVE = "1, 2, 3,", 37


def settings_of(name, folder):
    checkpoint = reference.default_folder()
    stand_in = {"checkpoint": checkpoint, "trace": folder / "trace"}
    if name == "raw_ids":
        engine = tensorrt_llm.write_engine(folder / "engine", checkpoint)
        arguments = [f"{key}={value}" for key, value in (stand_in | {"guided_decoding_backend": "xgrammar"}).items()]
        return {"model": str(engine), "triton_arg": tensorrt_llm.backend_argument(folder), "engine_arg": arguments}
    if name == "old_raw_ids":
        tensorrt_llm.write_model(folder / "models", "inner", tensorrt_llm.OLD_RAW_IDS, hides_end_id=1, **stand_in)
        tensorrt_llm.write_model(folder / "models", "outer", tensorrt_llm.ENSEMBLE)
    elif name == "llm_api":
        tensorrt_llm.write_model(folder / "models", "any_name", tensorrt_llm.LLM_API, **stand_in)
    else:
        eager = ["enforce_eager=true"] * (name == "vllm")
        gpus = 0 if name == "openvino" else int(os.getenv("GPUS", "0"))
        devices = {"gpus": gpus, "tp": max(1, gpus)}
        return {"engine": name, "dtype": "float32", "kv_cache_tokens": 4096, "engine_arg": eager, **devices}
    return {"model": str(folder / "models"), "trust_remote_code": True, "tokenizer": str(checkpoint)}


@pytest.fixture(scope="module", params=CANNOT)
def served(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(f"{request.param} ")
    if name == "vllm" and not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    with open_replica(Settings.of(**{"gpus": 0} | settings_of(name, folder))) as replica:
        client = {"url": replica.server.url, "tokenizer": str(reference.default_folder()), "max_model_len": 1024}
        client |= {"triton_model": "outer"} if name == "old_raw_ids" else {}
        yield SimpleNamespace(name=name, client=client, replica=replica, trace=folder / "trace")


@pytest.fixture
def ask(served, run_rows):
    """The results of rows, each a prompt or a prompt with its own settings. None if the backend must refuse them."""

    def run(*rows, **settings):
        pairs = [(row, {}) if isinstance(row, str) else row for row in rows]
        results = run_rows(
            *({"prompt": prompt, "sampling_params": own} for prompt, own in pairs),
            **{"max_tokens": 12, "max_restarts": 0, **served.client, **settings},
        )
        refused = [bool(own.keys() & CANNOT[served.name]) for _, own in pairs]
        for result in results:
            if refused[result["row"]]:
                assert "is not supported" in result["error"]["message"]
        return None if any(refused) else results

    return run


def test_greedy_text_and_counts_equal_the_reference(ask):
    prompts = ["The capital of France is", "é日🙂é日🙂é日🙂é日🙂", PASSAGE + "One", PASSAGE + "Then", COUNTING]
    results = ask(*prompts)
    expected = [greedy(prompt, 12) for prompt in prompts]
    assert (list(map(measured, results)), {result["finish_reason"] for result in results}) == (expected, {"length"})


def test_eos_ends_the_text_and_is_counted(ask):
    [result] = ask("Say hi.", chat=True, max_tokens=40)
    assert (measured(result), result["finish_reason"]) == (greedy("Say hi.", 40, chat=True), "stop")


def test_eos_can_be_ignored_or_put_off(ask):
    tokens = greedy("Say hi.", 40, chat=True)[2]
    if results := ask(("Say hi.", {"ignore_eos": True}), chat=True, max_tokens=tokens + 3):
        assert (results[0]["finish_reason"], results[0]["output_tokens"]) == ("length", tokens + 3)
    if results := ask(("Say hi.", {"min_tokens": tokens}), chat=True, max_tokens=tokens + 4):
        assert measured(results[0]) == greedy("Say hi.", tokens + 4, chat=True, min_new_tokens=tokens)


def test_a_stop_string_cuts_the_text_exactly_streamed_or_not(served, ask):
    [result] = ask(COUNTING, stop=["never", ", 6"], max_tokens=16)
    assert (result["text"], result["finish_reason"], result["output_tokens"]) == (" 4, 5", "stop", 8)
    pieces = stream(prompt=COUNTING, stop=", 6", max_tokens=16, **served.client)
    assert ("".join(each.text for each in pieces), sum(each.output_tokens for each in pieces)) == (" 4, 5", 8)
    assert (len(pieces) > 1) == (served.name != "old_raw_ids")


def test_a_stop_token_is_counted_and_left_out(ask):
    if results := ask((COUNTING, {"stop_token_ids": [FIVE]})):
        assert (results[0]["text"], results[0]["finish_reason"], results[0]["output_tokens"]) == (" 4, ", "stop", 5)


def test_samples_differ_and_repeat_under_a_seed(ask):
    def texts(**settings):
        return [each["text"] for each in ask("Once upon a time", temperature=1, n=3, max_tokens=8, **settings)]

    first = texts(seed=1)
    assert len(set(first)) == 3
    assert texts(seed=1, concurrency=1) == first != texts(seed=2)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 0.999}], ids=str)
def test_sampling_can_be_narrowed_to_the_top_token(ask, narrowing):
    if results := ask(("The capital of France is", narrowing), temperature=1.5, max_tokens=6, seed=1):
        assert results[0]["text"] == greedy("The capital of France is", 6)[0]


def test_penalties_break_a_loop(ask):
    loop = "yes, no, yes, no, yes, no, yes,"
    assert greedy(loop, 12)[0] == " no," * 6
    if results := ask((loop, {"repetition_penalty": 1.5})):
        assert measured(results[0]) == greedy(loop, 12, repetition_penalty=1.5)
    if results := ask((loop, {"frequency_penalty": 2, "presence_penalty": 2})):
        assert results[0]["text"].count("no") < 4


def test_logprobs_are_the_models_own(ask):
    for result in ask(*(("The sea is", {"logprobs": True, "temperature": each}) for each in (0, 1)), seed=1) or ():
        expected = reference.logprobs("The sea is", [token["id"] for token in result["logprobs"]])
        assert len(expected) == result["output_tokens"]
        assert [token["logprob"] for token in result["logprobs"]] == pytest.approx(expected, abs=0.01)


def test_choices_and_schemas_are_kept_and_an_impossible_one_fails_alone(ask):
    choices = ['say "é雨"', "a\\b\n"]
    schema = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}
    constraints = [{"choice": choices, "temperature": 1}, {"json_schema": schema | {"additionalProperties": False}}]
    constraints += [{}, {"json_schema": {"$ref": "#/nowhere"}}, {"json_schema": schema, "max_tokens": 2}]
    if results := ask(*(("Is Paris big? Answer in JSON.", each) for each in constraints), chat=True, max_tokens=30):
        assert results[0]["text"] in choices and list(json.loads(results[1]["text"])) == ["big"]
        assert [bool(result["error"]) for result in results] == [False, False, False, True, True]
        assert (results[4]["error"]["code"], results[4]["output_tokens"]) == ("output_cut_short", 2)


def test_bad_rows_fail_alone(ask):
    results = ask("", "word " * 1024, ("Hi", {"top_p": 2}), "The capital of France is", max_tokens=1)
    codes = [result["error"] and result["error"]["code"] for result in results]
    assert (codes, results[-1]["text"]) == (["no_prompt", "prompt_too_long", "invalid_parameter", None], " Paris")


@pytest.mark.parametrize("ending", ["abandoned", "stop string"])
def test_the_engine_stops_working_on_a_request_that_has_ended(served, ending):
    if served.name == "old_raw_ids":
        pytest.skip("a model that is not decoupled gives its first reply at the end")
    settings = Settings.of(max_tokens=900, stop=", 6" if ending == "stop string" else "never", **served.client)

    async def work_done_afterwards(connection):
        async def progress():
            return await connection.engine_progress() if connection.reports_progress else served.trace.stat().st_size

        start = await progress() if connection.reports_progress or served.trace.exists() else 0
        if ending == "abandoned":
            request, begun = Request(connection.tokenizer.encode(COUNTING), settings.sampling), asyncio.Event()
            await first_to_end(begun.wait(), stream_request(connection, request, 300, lambda _: begun.set()))
        with connection.stream() as open_stream:  # It stays open, so that its end cancels nothing.
            if ending == "stop string":
                open_stream.send(None, Request(connection.tokenizer.encode(COUNTING), settings.sampling))
                while not any(isinstance(event, Output) for _, event in await open_stream.receive()):
                    pass
            before, deadline = -1, time.monotonic() + 120
            while before != (before := await progress()) and time.monotonic() < deadline:
                await asyncio.sleep(1)
        return before - start

    with open_replica(settings) as replica:
        assert 0 < replica.run(work_done_afterwards) < 200
