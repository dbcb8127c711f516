"""From a row to its prompt and sampling settings."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny_model
from tests.scripted_engine import script
from tests.support import cli, eventually, read_lines, run, started, write_rows
from triton_shard.driver.requests import RequestMaker
from triton_shard.errors import RowError, UsageError
from triton_shard.settings import Settings
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    spec = read_tokenizer_spec(tiny_model.write_model(tmp_path_factory.mktemp("requests") / "model"))
    tokenizer = Tokenizer(spec, 100)
    return lambda row, takes_ids=True, **given: RequestMaker(Settings.of(**given), tokenizer, takes_ids=takes_ids).make(
        row, int
    )


def test_a_template_is_a_chat_unless_raw_and_a_rows_text_stays_text(make):
    row = {"Full Name": "{{ 7*7 }} {% x", "Tags": ["é", None], "range": True}
    template = "{{ full_name }}|{{ row['Tags'] }}|{{ range }}|{{ absent | default('-') }}\n"
    filled = '{{ 7*7 }} {% x|["é", null]|true|-\n'
    assert make(row, template=template, raw=True)[0].prompt.text == filled
    assert make(row, template=template, system="S")[0].prompt.text == f"<s>[system] S\n[user] {filled}\n[assistant]"


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ({"b": "x"}, "{{ a }}", "'a' is undefined.*fields with a value: `b`"),
        ({"a": None, "b": 1}, "{{ a }}", "'a' is undefined"),
        ({"a": None}, "{{ row['a'] }}", "row lacks"),
        ({"a": ""}, "Say {{ a }}", "nothing in `a`"),
        ({"A": "x", "a ": "y"}, "{{ a }}", "could mean `A` or `a `"),
        ({"a": "x"}, "{{ a.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_row_that_does_not_fill_the_template_is_an_error(make, row, template, cause):
    with pytest.raises(RowError, match=cause):
        make(row, template=template)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"template": "Translate {text}"}, "uses no field"),
        ({"template": "{% for n in range(3) %}x{% endfor %}"}, "uses no field"),
        ({"template": "{{ a"}, "not valid Jinja"),
        ({"template": "{{ a }}", "field": "a"}, "exclude each other"),
        ({"raw": True, "chat": True}, "--raw cannot"),
        ({"n": 2}, "temperature 0"),
        ({"choice": ["a"], "stop": ["b"]}, "exclude stops"),
        ({"json_schema": {"type": "objekt"}}, "not a JSON Schema"),
        ({"encoding": "klingon"}, "no such text encoding"),
    ],
)
def test_settings_that_make_no_sense_are_refused(make, given, cause):
    with pytest.raises(UsageError, match=cause):
        make({"prompt": "a"}, **given)


def test_token_ids_and_cells_that_hold_json(make):
    ids = tiny_model.ids(tiny_model.BOS, "▁", "a")
    assert make({"prompt_token_ids": ids})[0].prompt.ids == make({"prompt_token_ids": str(ids)})[0].prompt.ids == ids
    [request] = make({"messages": '[{"role": "user", "content": "a"}]', "sampling_params": '{"max_tokens": 3}'})
    assert (request.prompt.text, request.sampling.max_tokens) == ("<s>[user] a\n[assistant]", 3)
    for bad in ([1, "a"], [-1], [2**31], [True]):
        with pytest.raises(RowError, match="list of token ids"):
            make({"prompt_token_ids": bad})
    with pytest.raises(RowError, match="takes only text"):
        make({"prompt_token_ids": tiny_model.ids("a")}, takes_ids=False)


@settings(max_examples=80)
@given(st.text("ab é雨\n", min_size=1, max_size=300), st.sampled_from(["start", "end"]), st.integers(1, 200))
def test_truncation_cuts_only_the_long_text_and_leaves_the_output_room(make, text, side, max_tokens):
    [request] = make({"doc": text, "q": "Q"}, template="<{{ doc }}>{{ q }}", truncate=side, max_tokens=max_tokens)
    kept = request.prompt.text.removeprefix("<s>[user] <").removesuffix(">Q\n[assistant]")
    assert (text.startswith if side == "end" else text.endswith)(kept)
    assert request.prompt.truncated == (kept != text)
    room = 100 - min(max_tokens, 50)
    assert len(request.prompt.ids) <= room and (kept == text or len(request.prompt.ids) > room - 8)


def test_truncation_is_a_choice_and_shows_in_the_result(server, run_rows):
    rows = "a", "b" * 10**6
    assert run_rows(*rows, url=server.url)[1]["error"]["code"] == "prompt_too_long"
    results = run_rows(*rows, url=server.url, truncate="end", max_tokens=12)
    assert [(result["truncated"], result["input_tokens"]) for result in results] == [(False, 3), (True, 500)]


def test_each_sample_has_its_own_result_and_seed_failed_ones_too(server, run_rows):
    rows = "a", {"no": "prompt"}, {"prompt": "c", "sampling_params": {"n": 3, "seed": 5}}
    results = run_rows(*rows, url=server.url, n=2, temperature=1)
    found = [(result["row"], result["sample"], result["text"]) for result in results]
    assert found == [(0, 0, "A"), (0, 1, "A"), (1, 0, ""), (1, 1, ""), (2, 0, "C"), (2, 1, "C"), (2, 2, "C")]
    assert len({result["seed"] for result in results}) == 7 and results[4]["seed"] == 5


def test_a_resumed_row_repeats_only_its_unfinished_sample(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", script(by_arrival=[script("A", wait=5), script("B", held=True)]))
    with started("run", shard, "--url", server.url, "--n", 2, "--temperature", 1, "--order", "file"):
        eventually(
            lambda: (
                list(tmp_path.rglob("*.journal"))
                and '"samples_processed": 1' in next(tmp_path.rglob("status.json")).read_text()
            )
        )
    eventually(lambda: len(server.events("abort")) == 2)
    assert run(shard, url=server.url).stats["rows_processed"] == 1
    first, second, again = (event["seed"] for event in server.events("add"))
    assert again == second != first


def test_settings_reach_the_engine_or_are_refused(server, run_rows):
    asked = {"temperature": 0.5, "top_k": 3, "min_p": 0.25, "presence_penalty": 1.5, "logprobs": True}
    good, refused = run_rows(
        {"prompt": "a", "sampling_params": asked},
        {"prompt": "a", "sampling_params": {"frequency_penalty": 1}},
        url=server.url,
    )
    assert server.events("add")[0].items() >= asked.items()
    [token] = tiny_model.ids("A")
    assert good["logprobs"] == [
        {"id": token, "token": "A", "logprob": -token / 100},
        {"id": 2, "token": "</s>", "logprob": -0.02},
    ]
    assert "frequency_penalty is not supported" in refused["error"]["message"]


def test_constrained_output_is_checked_and_can_be_retried_when_cut(server, tmp_path):
    schema = {"type": "integer", "multipleOf": 2}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    rows = script("4"), script("3"), script(*"1234"), {"prompt": "no", "sampling_params": {"choice": ["NO"]}}
    shard = write_rows(tmp_path / "in.jsonl", *rows)
    assert (
        cli("run", shard, "--url", server.url, "--json-schema", tmp_path / "schema.json", "--max-tokens", 3).returncode
        == 3
    )
    assert [(event["json_schema"], event["choice"]) for event in server.events("add")][2:] == [
        (schema, []),
        (None, ["NO"]),
    ]

    def found():
        results = read_lines(tmp_path / "in.jsonl.out/results/in.jsonl")
        return [(result["text"], result["error"] and result["error"]["code"]) for result in results]

    assert found() == [("4", None), ("3", "output_invalid"), ("123", "output_cut_short"), ("NO", None)]
    run(shard, url=server.url, retry_length=True, max_tokens=9)
    assert (found()[2], len(server.events("add"))) == (("1234", None), 5)


def test_a_row_cannot_make_us_read_a_file_or_fetch_a_reference(server, run_rows, files, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    schemas = str(tmp_path / "schema.json"), {"$ref": files.url}
    results = run_rows(
        *({"prompt": script("1"), "sampling_params": {"json_schema": each}} for each in schemas), url=server.url
    )
    assert ([result["error"]["code"] for result in results], files.requests) == (
        ["invalid_parameter", "output_invalid"],
        [],
    )
