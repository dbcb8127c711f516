"""The dialect of NVIDIA's vLLM backend, against a recording of that backend behind a real Triton."""

import json
import shutil

import pytest

from tests import reference
from tests.support import ROOT, open_replica, stream
from triton_shard.settings import Settings

pytestmark = pytest.mark.model

REPLAY = ROOT / "tests" / "vllm_replay"
RECORDING = json.loads((REPLAY / "recording.json").read_text())

# Each case's text, finish reason, and input and output tokens.
EXPECTED = {
    "eos": ("Hello! How can I help you today?", "stop", 12, 10),
    "stop_string": (" 4, 5", "stop", 8, 8),
    "stop_token_ids": (" 4, ", "stop", 8, 5),
    "ignore_eos": ("Hello! How can I help you today?\nuser\nI'm having trouble with my", "length", 12, 20),
    "min_tokens": ("Hello! How can I help you today?\n\n*I look up at you with a friendly smile*", "stop", 12, 23),
    "seed_first": (", I shared these findings with the local health and education department", "length", 4, 12),
    "multibyte_cut_by_length": ("é日", "length", 20, 4),
    "all_outputs_logprobs_set": (" Paris. Paris", "length", 5, 3),
    "max_tokens_beyond_context": ("2000, ", "length", 250, 6),
    "json_schema": ('{\n  "city": "Paris",\n  "population": 11\n}', "stop", 20, 18),
}


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay") / "vllm_model"
    shutil.copytree(REPLAY, folder / "1")
    config = 'backend: "python" model_transaction_policy { decoupled: true } instance_group { kind: KIND_MODEL }\n'
    for kind in ("input", "output"):
        for each in RECORDING[f"{kind}s"]:
            optional = "optional: true" * each.get("optional", False)
            config += (
                f'{kind} {{ name: "{each["name"]}" data_type: {each["data_type"]} dims: {each["dims"]} {optional} }}\n'
            )
    (folder / "config.pbtxt").write_text(config)
    with open_replica(Settings.of(model=str(folder.parent), trust_remote_code=True, gpus=0)) as replica:
        yield {"url": replica.server.url, "tokenizer": str(reference.default_folder())}


def asked(case):
    """A recorded request, as a prompt and our settings."""
    inputs = RECORDING["cases"][case]["inputs"]
    settings = json.loads(inputs["sampling_parameters"])
    if "structured_outputs" in settings:
        settings["json_schema"] = json.loads(settings.pop("structured_outputs"))["json"]
    return inputs["text_input"], settings | {"logprobs": "logprobs" in settings}


def result_of(case, backend, run_rows):
    prompt, settings = asked(case)
    return run_rows({"prompt": prompt, "sampling_params": settings}, max_restarts=0, **backend)[0]


@pytest.mark.parametrize("case", EXPECTED)
def test_a_row_means_what_it_means_on_our_own_engines(backend, run_rows, case):
    result = result_of(case, backend, run_rows)
    assert tuple(result[name] for name in ("text", "finish_reason", "input_tokens", "output_tokens")) == EXPECTED[case]


@pytest.mark.parametrize("case", ["eos", "stop_string", "multibyte", "all_outputs_logprobs_set"])
def test_streamed_pieces_add_up_to_the_row(backend, run_rows, case):
    (prompt, settings), whole = asked(f"{case}_streamed"), result_of(case, backend, run_rows)
    pieces = stream(prompt=prompt, **settings, **backend)
    assert "".join(piece.text for piece in pieces) == whole["text"]
    assert sum(piece.output_tokens for piece in pieces) == whole["output_tokens"]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
    tokens = [token.token for piece in pieces for token in piece.logprobs or ()]
    assert (
        tokens
        == [each["token"] for each in whole.get("logprobs", [])]
        == [" Paris", ".", " Paris"] * settings["logprobs"]
    )


def test_a_row_that_the_backend_refuses_fails_alone_with_its_words(backend, run_rows):
    pairs = asked("multibyte_cut_by_length"), asked("prompt_over_context")
    rows = [{"prompt": prompt, "sampling_params": settings} for prompt, settings in pairs]
    good, bad = run_rows(*rows, max_restarts=0, concurrency=1, order="file", **backend)
    assert (good["error"], bad["error"]["code"]) == (None, "refused_by_server")
    assert "longer than the maximum model length of 256" in bad["error"]["message"]
