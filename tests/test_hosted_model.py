"""The hosted model as a stock client of NVIDIA's vLLM backend sees it."""

import math

import pytest
import requests
from tritonclient.utils import InferenceServerException

from tests.scripted_engine import script
from tests.support import eventually, started, stock_request
from tests.tiny_model import BOS, CONTEXT, ids


def test_unstreamed_text_starts_with_the_prompt_unless_excluded(server):
    assert stock_request(server.url, text_input="abc") == [{"text_output": b"abcABC"}]
    assert stock_request(server.url, text_input="abc", exclude_input_in_output=True) == [{"text_output": b"ABC"}]


def test_a_stream_carries_deltas_and_ends_on_data(server):
    wanted = {"return_finish_reason": True, "return_num_output_tokens": True, "return_num_input_tokens": True}
    prompt = script("hi", " more")
    responses = stock_request(server.url, text_input=prompt, stream=True, **wanted)
    assert [(r["text_output"], r["finish_reason"], r["num_output_tokens"]) for r in responses] == [
        (b"hi", b"None", 1),
        (b" more", b"None", 1),
        (b"", b"stop", 1),
    ]
    assert {response["num_input_tokens"] for response in responses} == {len(prompt) + 2}


def test_defaults_are_vllms(server):
    wanted = {"return_num_output_tokens": True, "return_logprobs": True, "return_cumulative_logprob": True}
    [response] = stock_request(server.url, text_input="a" * 40, **wanted)
    assert (response["num_output_tokens"], response["logprobs"]) == (16, b"null")
    assert math.isnan(response["cumulative_logprob"])


def test_numbers_may_be_strings_and_defaults_may_be_spelled_out(server):
    sampling = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "2", "top_k": -1, "n": 1, "seed": None}
    assert stock_request(server.url, text_input="abc", sampling_parameters=sampling) == [{"text_output": b"abcAB"}]


def test_token_ids_may_replace_the_text(server):
    assert stock_request(server.url, input_ids=ids(BOS, "o", "k")) == [{"text_output": b"OK"}]


def test_http_generate_passes_its_parameters(server):
    body = {"text_input": "abc", "parameters": {"stream": False, "max_tokens": 2, "temperature": 0.5}}
    reply = requests.post(f"http://{server.http_url}/v2/models/vllm_model/generate", json=body, timeout=60)
    assert reply.json()["text_output"] == "abcAB"


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"text_input": "a", "sampling_parameters": {"no_such": 1}}, "no_such"),
        ({"text_input": "a", "sampling_parameters": {"temperature": -1}}, "temperature"),
        ({"text_input": "a", "sampling_parameters": {"temperature": "nan"}}, "temperature"),
        ({"text_input": "a", "sampling_parameters": {"n": 3}}, "n can only be 1"),
        ({"text_input": "a", "sampling_parameters": {"stop": [""]}}, "stop"),
        ({"text_input": "a", "sampling_parameters": {"stop_token_ids": [10**6]}}, "vocabulary"),
        ({"text_input": "a", "sampling_parameters": '{"temperature": 0,'}, "not JSON"),
        ({"text_input": "a", "sampling_parameters": "[]"}, "JSON object"),
        ({"text_input": "a", "stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
        ({"text_input": b"\xff"}, "UTF-8"),
        ({"text_input": ""}, "empty"),
        ({"text_input": "a" * CONTEXT}, "no room"),
        ({"input_ids": [10**6]}, "vocabulary"),
        ({"input_ids": [-1]}, "vocabulary"),
        ({"stream": True}, "exactly one"),
    ],
)
def test_a_bad_request_fails_alone_and_names_its_cause(server, inputs, cause):
    with pytest.raises(InferenceServerException, match=cause):
        stock_request(server.url, **inputs)
    assert stock_request(server.url, text_input="a") == [{"text_output": b"aA"}]


def test_a_client_that_goes_away_frees_its_slot(server):
    with started("generate", "--url", server.url, script(held=True)):
        eventually(lambda: server.events("add"))
    assert eventually(lambda: server.events("abort"))[0]["produced"] == 0
