"""`status`, `stats` and `merge`."""

import gzip
import json

import pytest

from tests.scripted_engine import script
from tests.support import cli, eventually, run, saved_rows, started, write_rows
from triton_shard.compression import zstd
from triton_shard.job.events import WorkerLog, read_last_events
from triton_shard.job.result import Totals
from triton_shard.job.stats import figures


def merged_texts(content):
    return [json.loads(line)["text"] for line in content.splitlines()]


@pytest.mark.parametrize(("suffix", "decompress"), [("", bytes), (".gz", gzip.decompress), (".zst", zstd.decompress)])
def test_merge_is_in_input_order(server, tmp_path, suffix, decompress):
    for number in (10, 2, 1):
        write_rows(tmp_path / f"in/shard{number}.jsonl", script(*str(number), wait=5), "b")
    run(tmp_path / "in", url=server.url)
    file = tmp_path / f"all.jsonl{suffix}"
    assert "6 rows from 3 shards" in cli("merge", tmp_path / "in.out", file).stderr
    assert merged_texts(decompress(file.read_bytes())) == ["1", "B", "2", "B", "10", "B"]


def test_merge_replaces_nothing_unasked_and_notices_a_damaged_result(server, tmp_path):
    shard = write_rows(tmp_path / "in/a.jsonl", "a", "b")
    folder = run(tmp_path / "in", url=server.url).folder
    for file, cause in [
        (shard, "--force"),
        (folder.results / "all.jsonl", "another folder"),
        (tmp_path / "a.xls", ".jsonl.gz"),
    ]:
        assert cause in cli("merge", folder.root, file).stderr
    assert f"Did you mean {folder.root}?" in cli("merge", tmp_path / "in", tmp_path / "all.jsonl").stderr
    result = folder.results / "a.jsonl"
    result.write_bytes(result.read_bytes()[:-5])
    assert "has 1 whole lines, but 2" in cli("merge", folder.root, tmp_path / "all.jsonl").stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "in.out"]
    result.unlink()
    run(tmp_path / "in", url=server.url)
    assert cli("merge", folder.root, tmp_path / "all.jsonl").returncode == 0


def test_an_unfinished_job_while_its_worker_runs_and_after_it_died(server, tmp_path):
    def status():
        return json.loads(cli("status", output, "--json").stdout)

    output = tmp_path / "in.out"
    write_rows(tmp_path / "in/1.jsonl", "a", {"no": "prompt"})
    write_rows(tmp_path / "in/2\x1b[2J.jsonl", "b", script("H", held=True), "c")
    write_rows(tmp_path / "in/3.jsonl", "d")
    with started("run", tmp_path / "in", "--url", server.url, "--concurrency", 1):
        eventually(lambda: saved_rows(output) == 3)
        running = status()
        assert running["shards_by_state"] == {"finished": 1, "running": 1, "interrupted": 0, "pending": 1, "failed": 0}
        assert (running["rows_failed"], running["complete"], len(running["workers"])) == (1, False, 1)
        assert running["rows_per_sec"] > 0 and running["seconds_left"] > 0 and 0.2 < running["fraction_done"] < 0.6
        shown = cli("status", output).stdout
        assert "1 finished, 1 running, 1 pending" in shown and "Time left" in shown and "2\\x1b[2J" in shown
        assert "not finished" in cli("stats", output).stdout

        refused = cli("merge", output, tmp_path / "all.jsonl")
        assert (refused.returncode, "--partial" in refused.stderr) == (1, True)
        assert "3 rows from 3 shards (2 unfinished)" in cli("merge", output, tmp_path / "all.jsonl", "--partial").stderr
        assert merged_texts((tmp_path / "all.jsonl").read_bytes()) == ["A", "", "B"]
    dead = status()
    assert (dead["shards_by_state"]["interrupted"], dead["workers"], dead["seconds_left"]) == (1, [], None)


def test_times_are_summed_over_restarts_and_workers_without_waits_or_lost_work(tmp_path):
    def last_event(name, *steps):
        now = 0
        log = WorkerLog(name, tmp_path / name, lambda: now)
        for now, step in steps:  # noqa: B007 - the clock reads it.
            log.ready(2) if step == "ready" else getattr(log, step)()
        log.add("progress")
        log.flush()
        with (tmp_path / name).open("ab") as file:
            file.write(b'{"event": "prog')
        return read_last_events(tmp_path / name)[-1]

    first_server = (0, "loading"), (30, "ready"), (35, "row_finished"), (40, "row_finished")
    after_a_stall = (100, "loading"), (110, "ready"), (115, "row_finished"), (195, "resume"), (200, "row_finished")
    killed_while_loading = (0, "loading"), (25, "flush")
    workers = [last_event("a", *first_server, *after_a_stall), last_event("b", *killed_while_loading)]
    stats = figures(Totals(output_tokens=4000), workers)
    assert (stats["model_load_seconds"], stats["inference_runtime_seconds"], stats["tokens_per_sec_per_gpu"]) == (
        65,
        20,
        100,
    )
    assert stats["device_days_per_billion_tokens_all_in"] == pytest.approx(11_574 / (4000 / (225 * 2)), rel=1e-4)
