"""Jobs on the real server with the scripted engine: records, order and figures."""

import json

import pytest

from tests import tiny_model
from tests.scripted_engine import script
from tests.support import cli, eventually, flags, read_lines, run, started, write_rows
from triton_shard.driver.job import run_job
from triton_shard.job.events import Event
from triton_shard.job.result import Totals
from triton_shard.job.stats import figures
from triton_shard.settings import Settings


def test_the_result_record(server, run_rows):
    row = {"id": "q17", "prompt": "ab", "extra": [1, {"é": None}]}
    first, second, third = run_rows(row, {"custom_id": 0, "text": "c"}, "d", url=server.url)
    assert list(first.items()) == [
        *{"id": "q17", "shard": "in.jsonl", "row": 0, "sample": 0, "input": row, "text": "AB"}.items(),
        *{"finish_reason": "stop", "input_tokens": 4, "output_tokens": 3}.items(),
        *{"seed": server.events("add")[0]["seed"], "error": None}.items(),
    ]
    assert [(second["id"], second["text"]), (third["id"], third["text"])] == [(0, "C"), ("in.jsonl:2", "D")]


def test_each_answer_sits_with_its_row_whatever_finishes_first(server, run_rows):
    prompts = [script("A", wait=20), script("B", wait=40), script("C")]
    results = run_rows(*({"id": "same", "prompt": prompt} for prompt in prompts), url=server.url)
    assert [prompts.index(event["text"]) for event in server.events("abort")] == [2, 0, 1]
    assert [(result["input"]["prompt"], result["text"]) for result in results] == list(zip(prompts, "ABC", strict=True))


def test_rows_that_cannot_run_get_an_error_and_the_rest_go_on(server, tmp_path):
    lines = {
        '{"prompt": "a", "id": "\\ud800", "score": NaN}': None,
        '{"prompt": "cut': "malformed_row",
        '{"question": "a"}': "no_prompt",
        '{"prompt": ""}': "no_prompt",
        '{"prompt": 7}': "invalid_prompt",
        '{"prompt": "\\ud800"}': "invalid_prompt",
        '{"messages": [{"role": "user"}]}': "invalid_prompt",
        json.dumps({"prompt": "a" * tiny_model.CONTEXT}): "prompt_too_long",
        json.dumps({"prompt": "a" * 10**6}): "prompt_too_long",
        '{"prompt": "a", "sampling_params": {"temprature": 1}}': "invalid_parameter",
        '{"prompt": "a", "sampling_params": {"stop": "\\ud800"}}': "invalid_parameter",
        '{"prompt": "a", "sampling_params": {"stop_token_ids": [99999]}}': "invalid_parameter",
        '{"prompt": "abc", "sampling_params": {"max_tokens": 1}}': None,
    }
    (tmp_path / "in.jsonl").write_text("\n" + "\n".join(lines))
    done = cli("run", tmp_path / "in.jsonl", "--url", server.url)
    results = read_lines(tmp_path / "in.jsonl.out/results/in.jsonl")
    assert done.returncode == 3
    assert "13 done, 11 failed, 1 cut" in done.stdout
    assert [result["error"] and result["error"]["code"] for result in results] == list(lines.values())
    assert [result["finish_reason"] for result in results] == ["stop", *["error"] * 11, "length"]
    assert results[2]["error"]["message"].startswith("in.jsonl, line 4: ")
    assert "`question`" in results[2]["error"]["message"]
    assert cli("run", tmp_path / "in.jsonl", "--url", server.url).returncode == 3


def test_the_window_is_bounded_and_stays_full_across_shards(server, tmp_path):
    write_rows(tmp_path / "in/empty.jsonl")
    for number in range(6):
        write_rows(tmp_path / f"in/{number}/x.jsonl", script("A", held=True), script("B", held=True))
    with started("run", tmp_path / "in", "--url", server.url, "--concurrency", 7) as process:
        eventually(lambda: len(server.events("add")) == 7)
        server.gate.touch()
        assert process.wait() == 0
    assert max(event["in_flight"] for event in server.events("add")) == 7
    results = tmp_path / "in.out/results"
    files = {
        path.relative_to(results).as_posix(): len(read_lines(path)) for path in results.rglob("*") if path.is_file()
    }
    assert files == {"empty.jsonl": 0} | {f"{number}/x.jsonl": 2 for number in range(6)}


def test_seeds_follow_the_job_seed_and_the_rows_identity(server, run_rows):
    def seeds(**settings):
        rows = ["a", "a", {"prompt": "a", "sampling_params": {"seed": 5}}]
        return [result["seed"] for result in run_rows(*rows, url=server.url, **settings)]

    first = seeds(seed=1)
    assert len(set(first)) == 3 and first[2] == 5
    assert seeds(seed=1, concurrency=1) == first != seeds(seed=2)
    assert seeds() != seeds()


def test_a_rerun_does_only_new_shards_and_starts_no_server_without_any(scripted, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "aaa")
    run(tmp_path / "in", max_tokens=2, **scripted.settings)
    assert run(tmp_path / "in", **scripted.settings).this_run is None
    assert len(scripted.events("loading")) == 1

    write_rows(tmp_path / "in/b.jsonl", "bbb")
    report = run(tmp_path / "in", engine_arg=scripted.settings["engine_arg"], weights_dir=str(tmp_path))
    assert [event["text"] for event in scripted.events("add")] == ["aaa", "bbb"]
    assert read_lines(report.folder.results / "b.jsonl")[0]["text"] == "BB"
    assert (report.stats["rows_processed"], report.this_run["rows_processed"]) == (2, 1)


def test_figures_come_from_real_counts(scripted, tmp_path):
    def clock():
        """Loading takes 30 s, and each worker's rows run together for 2 s."""
        return 30 * len(scripted.events("loading")) + 2 * min(1, len(scripted.events("add")) - earlier_rows)

    def run_on_the_clock():
        settings = Settings.of(max_tokens=100, **scripted.settings)
        return run_job([str(tmp_path / "in")], None, settings, clock=clock)

    earlier_rows = 0
    prompts = script(["a", "b", "c"], ["d", "e", tiny_model.EOS]), script("a", "b", "c", tiny_model.EOS)
    write_rows(tmp_path / "in/a.jsonl", *prompts)
    stats = json.loads(run_on_the_clock().folder.stats.read_text())
    counts = {
        "rows_processed": 2,
        "samples_processed": 2,
        "rows_failed": 0,
        "rows_cut_by_length": 0,
        "rows_skipped": 0,
        "output_tokens": 10,
    }
    counts["input_tokens"] = sum(len(event["ids"]) for event in scripted.events("add"))
    assert stats == counts | {
        "task": "generate",
        "complete": True,
        "workers": 1,
        "runtime_seconds": 32,
        "model_load_seconds": 30,
        "inference_runtime_seconds": 2,
        "tokens_per_sec": 5,
        "throughput_rows_per_sec": 1,
        "num_gpus": 0,
        "tokens_per_sec_per_gpu": None,
        "gpu_days_per_billion_tokens": None,
        "device_days_per_billion_tokens": pytest.approx(11_574 / 5, rel=1e-4),
        "device_days_per_billion_tokens_all_in": pytest.approx(11_574 / (10 / 32), rel=1e-4),
        **dict.fromkeys(["gpu_util_mean", "gpu_util_min", "gpu_util_max"]),
        "gpu_util_samples": 0,
        "prompt_reuse": 16 / counts["input_tokens"],  # The one block that both scripts start with.
        "shards": {"a.jsonl": counts | {"attempts": 1}},
    }

    earlier_rows = 2
    write_rows(tmp_path / "in/b.jsonl", "a")
    report = run_on_the_clock()
    assert (report.this_run["tokens_per_sec"], report.stats["tokens_per_sec"]) == (2 / 2, 12 / 4)


def test_gpu_figures_count_every_gpu():
    stats = figures(
        Totals(output_tokens=80_000), [Event("ended", 0, elapsed=20, load_seconds=10, inference_seconds=10, num_gpus=8)]
    )
    assert stats["tokens_per_sec_per_gpu"] == 1000
    assert stats["gpu_days_per_billion_tokens"] == pytest.approx(11.574, rel=1e-4)
    assert stats["device_days_per_billion_tokens_all_in"] == pytest.approx(23.148, rel=1e-4)


def test_a_mistake_that_stops_the_start_is_not_pinned(scripted, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", "a")
    assert cli("run", shard, *flags(**scripted.settings | {"engine": "no_such:Engine"})).returncode == 1
    assert cli("run", shard, *flags(**scripted.settings)).returncode == 0
