import json
import os
import pty
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.scripted_engine import script
from tests.support import ROOT, cli, eventually, flags, on_a_terminal, started, write_rows
from triton_shard.cli.display import ProgressDisplay
from triton_shard.job.result import Totals


def imported_by(*arguments):
    report = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, cwd=ROOT)
    assert report.returncode == 0
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in report.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    modules = imported_by("-m", "triton_shard.run", "--help")
    assert "click" in modules and not modules & {"grpc", "numpy", "tokenizers", "huggingface_hub", "requests"}


def test_a_client_imports_no_engine(server):
    modules = imported_by("-m", "triton_shard", "generate", "a", "--url", server.url)
    assert "grpc" in modules and not modules & {"torch", "transformers", "openvino", "openvino_genai", "mpi4py"}


def test_generate_shows_text_before_the_request_ends(server):
    with started("generate", script("hi", forever=True), "--url", server.url, "--max-tokens", 400) as process:
        assert process.stdout.read(2) == "hi"
        assert not server.events("abort")
        process.stdout.close()
        process.wait()
        assert process.stderr.read() == ""


def test_generate_reads_stdin_and_prints_only_the_text(server):
    done = cli("generate", "-", "--url", server.url, "--stop", "---", input="ab---c")
    assert (done.returncode, done.stdout, done.stderr) == (0, "AB\n", "")


def test_generate_json_gives_the_record_and_its_speed(server):
    record = json.loads(cli("generate", "--json", "--logprobs", "--seed=3", "--url", server.url, input="ab").stdout)
    assert (record["text"], record["input"], record["seed"], record["error"]) == ("AB", {"prompt": "ab"}, 3, None)
    assert [each["token"] for each in record["logprobs"]][:2] == ["A", "B"]
    assert 0 < record["time_to_first_token_seconds"] <= record["output_tokens"] / record["tokens_per_sec"]


def test_ctrl_c_ends_generate_and_its_request(server):
    with started("generate", script("hi", forever=True), "--url", server.url, "--max-tokens", 400) as process:
        process.stdout.read(2)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == ("Interrupted.\n", 1)
    assert eventually(lambda: server.events("abort"))[0]["produced"] < 400


def test_a_terminal_gets_a_chat_that_remembers_what_fits(server):
    controller, terminal = pty.openpty()
    with started("generate", "--url", server.url, "--max-tokens=6", "--max-model-len=70", stdin=terminal) as chat:
        os.write(controller, b"one\n\ntwo\nthree\n\x04")
        errors = chat.communicate()[1]
    os.close(terminal), os.close(controller)
    assert [event["text"] for event in server.events("add")] == [
        "[user] one\n[assistant]",
        "[user] one\n[assistant] [USER]\n[user] two\n[assistant]",
        "[user] two\n[assistant] [USER]\n[user] three\n[assistant]",
    ]
    assert chat.returncode == 0 and "first turn is dropped" in errors


def test_serve_keeps_a_server_up_for_clients(scripted, tmp_path):
    with started("serve", *flags(**scripted.settings)) as serving:
        url = serving.stdout.readline().strip()
        assert cli("generate", "a", "--url", url).stdout == "A\n"
        assert (
            cli("run", write_rows(tmp_path / "in.jsonl", "a"), "--url", url, *flags(**scripted.settings)).returncode
            == 0
        )
        serving.terminate()
        assert serving.wait() == 0
    gone = cli("generate", "a", "--url", url)
    assert (gone.returncode, url in gone.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "nowhere"], "nowhere does not exist"),
        (["generate", "a", "--top-p", "2"], "top_p"),
        (["generate", "a", "--tp", "2", "--engine", "openvino"], "--tp 1"),
        (["generate", "a", "--engine", "magic"], "unknown engine"),
        (["generate", "a", "--model", "./nowhere"], "does not exist"),
        (["generate", "a", "--tritonserver", "/nowhere"], "not an executable"),
        (["generate", "a", "--url", "http://localhost:8000"], "HOST:PORT"),
        (["generate", "a", "--url", "{url}", "--model", "org/other"], "but the server"),
        (["generate", "", "--url", "{url}"], "empty"),
    ],
)
def test_wrong_usage_exits_2_with_its_cause(server, arguments, cause):
    refused = cli(*(argument.format(url=server.url) for argument in arguments))
    assert (refused.returncode, refused.stdout) == (2, "")
    assert cause in refused.stderr and "Traceback" not in refused.stderr


def test_a_terminal_gets_a_bar(server, tmp_path):
    shown = on_a_terminal("run", write_rows(tmp_path / "in.jsonl", "a", "b"), "--url", server.url)
    assert all(part in shown for part in ("100% |", "2 rows", "tokens/s", "00:00 left"))


def test_a_log_gets_a_plain_line_now_and_then(capsys):
    with ProgressDisplay() as display:
        for second in range(1, 26):
            totals = Totals(rows_processed=second, output_tokens=50 * second)
            counts = {"bytes_done": second, "bytes_to_do": 100, "inference_seconds": second}
            display.update(SimpleNamespace(totals=totals, was_ever_ready=True, **counts))
    assert capsys.readouterr().err == "10%: 10 rows, 50 tokens/s, 01:30 left\n20%: 20 rows, 50 tokens/s, 01:20 left\n"
