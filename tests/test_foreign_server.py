"""`--url` against a backend that is not ours."""

import shutil

import pytest

from tests import scripted_engine, tiny_model
from tests.support import ROOT, stream
from triton_shard.driver.replica import open_replica
from triton_shard.errors import ServerError, UsageError
from triton_shard.settings import Settings


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    model = str(tiny_model.write_model(folder / "model"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "triton_shard.server.launch.lay_out_repository",
            lambda _, repository: shutil.copytree(ROOT / "tests" / "foreign_model", repository / "vllm_model"),
        )
        with open_replica(Settings.of(model=model, engine=scripted_engine.NAME, weights_dir=str(folder))) as replica:
            patch.undo()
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


def test_an_unknown_error_is_the_servers_until_the_row_alone_is_shown_to_cause_it(foreign, run_rows, no_backoff):
    with pytest.raises(ServerError, match="the engine is dead"):
        run_rows("break", max_restarts=1, **foreign)
    good, bad = run_rows("greet", "break", **foreign)
    assert (good["text"], bad["error"]["code"]) == ("hi", "killed_server")
    assert "the engine is dead" in bad["error"]["message"]


def test_a_long_row_is_streamed_to_tell_it_from_a_stall(foreign, run_rows):
    [result] = run_rows("slow", stall_timeout=1, max_restarts=1, **foreign)
    assert result["text"] == "." * 20


def test_what_is_missing_is_named(foreign, run_rows):
    with pytest.raises(UsageError, match="--tokenizer"):
        run_rows("greet", url=foreign["url"])
    with pytest.raises(UsageError, match=r"--triton-model.*vllm_model"):
        run_rows("greet", triton_model="other", **foreign)
