import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.scripted_engine import script
from tests.support import cli, read_lines, run, write_rows

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "hi"}]


def request(url, **body):
    return {"custom_id": "mine", "method": "POST", "url": url, "body": {"model": "gpt-x", **body}}


@pytest.fixture
def batch(server, tmp_path):
    def run_batch(*rows, **settings):
        folder = run(write_rows(tmp_path / "in.jsonl", *rows), url=server.url, **settings).folder
        assert cli("merge", folder.root, tmp_path / "out.jsonl", "--format", "openai").returncode == 0
        return read_lines(tmp_path / "out.jsonl")

    return run_batch


def test_two_interleaved_choices_make_one_record(batch):
    prompt = script(by_arrival=[script("a", "b", wait=3), script(*"xyz!", wait=3)])
    [line] = batch(request(COMPLETIONS, prompt=prompt, n=2, max_tokens=3), order="file")
    body = Completion.model_validate(line["response"]["body"], strict=True)
    assert [(each.index, each.text, each.finish_reason) for each in body.choices] == [
        (0, "ab", "stop"),
        (1, "xyz", "length"),
    ]
    assert (body.usage.prompt_tokens, body.usage.completion_tokens) == (len(prompt) + 2, 6)
    assert (line["custom_id"], line["response"]["status_code"], line["error"]) == ("mine", 200, None)


def test_chats_several_prompts_echo_and_logprobs(batch):
    messages = [{"role": "developer", "content": "s"}, {"role": "user", "content": [{"type": "text", "text": "u"}]}]
    chat, several, scored = (
        line["response"]["body"]
        for line in batch(
            request(
                CHAT, messages=messages, max_completion_tokens=10, logprobs=True, stream=False, user="me", seed=None
            ),
            request(COMPLETIONS, prompt=["a", "bc"], n=2, echo=True),
            request(COMPLETIONS, prompt="ab", temperature=0, logprobs=1),
        )
    )
    [choice] = ChatCompletion.model_validate(chat, strict=True).choices
    assert choice.message.content == "".join(token.token for token in choice.logprobs.content) == "[SYSTEM] S"
    assert [each.text for each in Completion.model_validate(several, strict=True).choices] == [
        "aA",
        "aA",
        "bcBC",
        "bcBC",
    ]
    assert several["usage"] == {"prompt_tokens": 7, "completion_tokens": 10, "total_tokens": 17}
    assert Completion.model_validate(scored, strict=True).choices[0].logprobs.text_offset == [0, 1, 2]


def test_what_cannot_be_honoured_fails_its_row_by_name(batch):
    bodies = {
        "tools": [{"type": "function"}],
        "top_logprobs": 3,
        "stream": True,
        "logit_bias": {"5": 1},
        "colour": 1,
        "top_p": 7,
    }
    rows = [request(CHAT, messages=HI, **{name: value}) for name, value in bodies.items()]
    lines = batch(*rows, request("/v1/embeddings", input="a"), request(CHAT), "not a batch row" * 99)
    causes = [*bodies, "/v1/embeddings", "messages", "no room"]
    assert [cause in line["error"]["message"] for cause, line in zip(causes, lines, strict=True)] == [True] * 9
    assert {line["response"]["status_code"] for line in lines} == {400} and len({line["id"] for line in lines}) == 9


@pytest.mark.parametrize(
    ("flags", "expected"), [({}, [(1, 16), (1, 489)]), ({"temperature": 0, "max_tokens": 5}, [(0, 5)] * 2)]
)
def test_a_silent_body_gets_openais_defaults_unless_flags_were_given_also_on_resume(server, tmp_path, flags, expected):
    write_rows(tmp_path / "in/a.jsonl", request(COMPLETIONS, prompt="a"))
    run(tmp_path / "in", url=server.url, **flags)
    write_rows(tmp_path / "in/b.jsonl", request(CHAT, messages=HI))
    run(tmp_path / "in", url=server.url)
    assert [(event["temperature"], event["max_tokens"]) for event in server.events("add")] == expected
