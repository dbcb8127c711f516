"""`--url` against a backend that is not ours."""

import shutil

import pytest

from tests import tiny_model
from tests.support import ROOT, open_replica, run, saved_rows, stream, write_rows
from triton_shard.errors import ServerError, UsageError
from triton_shard.settings import Settings


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    model = str(tiny_model.write_model(folder / "model"))
    shutil.copytree(ROOT / "tests" / "foreign_model", folder / "repository" / "vllm_model")
    served = {"model": str(folder / "repository"), "trust_remote_code": True, "weights_dir": str(folder / "weights")}
    with open_replica(Settings.of(**served)) as replica:
        yield {"url": replica.server.url, "tokenizer": model}


def test_the_prompt_is_not_echoed(foreign, run_rows):
    [result] = run_rows("Two plus two is", stop=["plus"], **foreign)
    assert (result["text"], result["finish_reason"]) == (" four", "stop")


def test_a_bare_final_flag_ends_the_row(foreign, run_rows):
    assert [result["text"] for result in run_rows("greet", "silence", **foreign)] == ["hi", ""]
    assert [piece.text for piece in stream(prompt="greet", **foreign)] == ["h", "i", ""]


def test_the_tokenizer_counts_where_the_server_does_not(foreign, run_rows):
    [result] = run_rows("greet", max_tokens=3, **foreign)
    assert (result["input_tokens"], result["output_tokens"], result["finish_reason"]) == (7, 3, "length")


def test_a_server_that_adds_bos_is_not_sent_one(foreign, run_rows):
    [result] = run_rows("Hi", chat=True, **foreign)
    assert result["text"] == "got [user] Hi\n[assistant]"


def test_an_error_is_the_rows_once_the_server_has_answered_others_and_refused_it_twice(foreign, run_rows):
    good, bad = run_rows("greet", "break", max_restarts=0, **foreign)
    assert (good["text"], bad["error"]["code"]) == ("hi", "refused_by_server")
    assert "the engine is dead" in bad["error"]["message"]


def test_an_error_that_every_request_gets_is_the_servers(foreign, tmp_path, no_backoff):
    with pytest.raises(ServerError, match=r"(?s)the engine is dead.*after 2 restarts"):
        run(write_rows(tmp_path / "in.jsonl", "greet", "greet"), top_k=13, max_restarts=2, **foreign)
    assert saved_rows(tmp_path / "in.jsonl.out") == 0


def test_a_long_row_is_streamed_to_tell_it_from_a_stall(foreign, run_rows):
    [result] = run_rows("slow", stall_timeout=1, max_restarts=1, **foreign)
    assert result["text"] == "." * 20


def test_what_is_missing_is_named(foreign, run_rows):
    with pytest.raises(UsageError, match="--tokenizer"):
        run_rows("greet", url=foreign["url"])
    with pytest.raises(UsageError, match=r"--triton-model.*vllm_model"):
        run_rows("greet", triton_model="other", **foreign)
