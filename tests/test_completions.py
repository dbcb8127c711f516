"""Where text ends and what it holds, through the real server, both streamed and in a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.scripted_engine import script
from tests.support import eventually, stream
from tests.tiny_model import BOS, CONTEXT, EOS, LONG_TOKEN, OTHER_EOS, VOCABULARY, ids, write_model
from triton_shard.messages import Output
from triton_shard.settings import Sampling
from triton_shard.text.completion import Completion
from triton_shard.text.detokenizer import Detokenizer
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.stops import StopMatcher
from triton_shard.text.tokenizer import Tokenizer

RAIN = [f"<0x{byte:02X}>" for byte in "雨🌧".encode()]
TOGETHER = script(["a", "HALT", "b", "DONE"])

CASES = {
    "stop over several tokens": (script("ok ", "END", " NOW", " more"), {"stop": ["END NOW"]}, "ok ", "stop", 3),
    "partial stop, then EOS": (script("the ", "END", EOS), {"stop": ["END NOW"]}, "the END", "stop", 3),
    "partial stop at the limit": (script("the ", "END"), {"stop": "END NOW", "max_tokens": 2}, "the END", "length", 2),
    "partial stop comes to nothing": (script("the ", "END", " game"), {"stop": "END NOW"}, "the END game", "stop", 4),
    "stop on the last token": (script("the ", "END"), {"stop": "END", "max_tokens": 2}, "the ", "stop", 2),
    "stop inside a token": (script(" softly"), {"stop": "ft"}, " so", "stop", 1),
    "competing stops": (TOGETHER, {"stop": ["DONE", "HALT"]}, "a", "stop", 2),
    "competing stops, other order": (TOGETHER, {"stop": ["HALT", "DONE"]}, "a", "stop", 2),
    "overlapping stop": (script("A", "A", "A", "B"), {"stop": ["AAB"]}, "A", "stop", 4),
    "stop only in the prompt": (script(" four"), {"stop": ["steps"]}, " four", "stop", 2),
    "spaces between words": (script(" Rain", " falls", " softly"), {}, " Rain falls softly", "stop", 4),
    "characters over several tokens": (script(*RAIN), {}, "雨🌧", "stop", 8),
    "limit inside a character": (script(*RAIN), {"max_tokens": 4}, "雨", "length", 4),
    "the generation config's EOS": (script(40, 41, OTHER_EOS, 42), {}, "@A", "stop", 3),
    "the tokenizer's EOS": (script(40, 41, EOS, 42), {}, "@A", "stop", 3),
    "EOS ignored": (script(40, EOS, 41), {"ignore_eos": True, "max_tokens": 3}, "@A", "length", 3),
    "stop token": (script(40, 41, 42), {"stop_token_ids": [VOCABULARY["A"]]}, "@", "stop", 2),
    "tokens past the limit": (script([40, 41, 42]), {"max_tokens": 2}, "@A", "length", 2),
}


@pytest.mark.parametrize(("prompt", "sampling", "text", "reason", "tokens"), CASES.values(), ids=CASES)
def test_streamed_and_unstreamed_agree(server, run_rows, prompt, sampling, text, reason, tokens):
    pieces = stream(server.url, prompt, **sampling)
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [reason]
    assert sum(piece.output_tokens for piece in pieces) == tokens
    [result] = run_rows(prompt, url=server.url, **sampling)
    assert (result["text"], result["finish_reason"], result["output_tokens"]) == (text, reason, tokens)


def test_a_stop_string_frees_the_slot_at_once(server):
    stream(server.url, script("ok ", "END", " NOW", forever=True), stop="END NOW")
    assert [event["produced"] for event in eventually(lambda: server.events("abort"))] == [3]


def test_one_bos_whoever_adds_it(server, run_rows):
    run_rows({"messages": [{"role": "user", "content": "Hi"}]}, "Hello", "<s>Hello", url=server.url)
    seen = [event["ids"] for event in server.events("add")]
    assert [(prompt_ids[0], prompt_ids.count(BOS)) for prompt_ids in seen] == [(BOS, 1)] * 3


def test_output_ends_with_the_context(server, run_rows):
    [result] = run_rows("x" * (CONTEXT - 5), url=server.url)
    assert (result["text"], result["finish_reason"], result["input_tokens"]) == ("XXX", "length", CONTEXT - 3)


def test_a_6_mib_response_arrives_whole(server, run_rows):
    [result] = run_rows(script(LONG_TOKEN, repeat=96), url=server.url)
    assert result["text"] == "x" * 6 * 2**20


def test_chat_and_system_wrap_a_plain_prompt(server, run_rows):
    own_system = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    run_rows("a", url=server.url, chat=True)
    run_rows("a", {"messages": own_system}, url=server.url, system="be brief")
    assert [event["text"] for event in server.events("add")] == [
        "[user] a\n[assistant]",
        "[system] be brief\n[user] a\n[assistant]",
        "[system] own\n[user] b\n[assistant]",
    ]


PIECES = [*"AB", "END", " NOW", "the ", *RAIN[:4], "</s>"]


@given(
    st.lists(st.lists(st.sampled_from(ids(*PIECES)), min_size=1, max_size=3), max_size=12),
    st.lists(st.sampled_from(["AB", "ABAB", "B", "END NOW", "D", "雨", "e \ufffd", "BA雨"]), max_size=3),
    st.integers(1, 30),
)
def test_decoding_late_changes_nothing_against_decoding_every_token(tokenizer, steps, stops, max_tokens):
    completion = Completion(tokenizer, ids("hi"), Sampling(stop=tuple(stops), max_tokens=max_tokens))
    for step in steps:
        completion.feed(step)
    detokenizer, matcher = Detokenizer(tokenizer.token_bytes, ids("hi")), StopMatcher(stops)
    text, reason, count = "", None, 0
    for count, token in enumerate((token for step in steps for token in step), start=1):
        text += matcher.feed("" if token == EOS else detokenizer.feed(token), last=token == EOS or count == max_tokens)
        if reason := "stop" if token == EOS or matcher.stopped else "length" if count == max_tokens else None:
            break
    assert completion.take() == Output(text, reason, 1, count)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(read_tokenizer_spec(write_model(tmp_path_factory.mktemp("tokens") / "model")))
