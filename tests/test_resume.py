"""Running a job again: after an interruption, with other settings or inputs, and to redo rows."""

import errno
import json
import os
import shutil
import signal

import pytest

from tests import tiny_model
from tests.scripted_engine import script
from tests.support import cli, eventually, read_lines, run, saved_rows, started, texts, write_rows
from triton_shard.errors import DiskFullError, NotFinishedError, UsageError
from triton_shard.shards import discovery


def sent(server):
    return [event["text"] for event in server.events("add")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_job_sends_only_unfinished_rows(server, tmp_path, number):
    prompts = [f"row {n}" if n < 30 else script(*str(n), held=True) for n in range(100)]
    shard, output = write_rows(tmp_path / "in.jsonl", *prompts), tmp_path / "in.jsonl.out"
    with started("run", shard, "--url", server.url, "--concurrency", 8, "--order", "file") as process:
        eventually(lambda: saved_rows(output) == 30)
        process.send_signal(number)
        assert process.wait() == (-number if number == signal.SIGKILL else 1)
        assert "Traceback" not in process.stderr.read()
    assert not texts(output)
    eventually(lambda: len(server.events("abort")) == 38)
    server.gate.touch()
    for _ in range(2):
        run(shard, url=server.url)
        assert sorted(sent(server)[38:]) == sorted(prompts[30:])
    assert texts(output) == {"in.jsonl": [f"ROW {n}" if n < 30 else str(n) for n in range(100)]}
    assert not list(output.rglob("*.journal"))


def test_a_shard_that_lacks_only_its_result_file_needs_no_server(scripted, tmp_path):
    shard, output = write_rows(tmp_path / "in.jsonl", "a"), tmp_path / "in.jsonl.out"
    output.mkdir()
    (output / "results").touch()
    with pytest.raises(NotFinishedError, match="results"):
        run(shard, **scripted.settings)
    (output / "results").unlink()
    run(shard, **scripted.settings)
    assert (texts(output), len(scripted.events("loading"))) == ({"in.jsonl": ["A"]}, 1)


def test_journals_that_outlived_their_shard_are_cleared(server, tmp_path):
    folder = run(write_rows(tmp_path / "in.jsonl", "a"), url=server.url).folder
    write_rows(folder.shard("in.jsonl").journal("dead-worker"), "left over")
    assert run(tmp_path / "in.jsonl", url=server.url).this_run is None
    assert not folder.shard("in.jsonl").claim.exists()


def test_other_settings_or_another_model_are_refused_until_overwrite(scripted, tmp_path):
    shard, output = write_rows(tmp_path / "in.jsonl", "abc"), tmp_path / "in.jsonl.out"
    run(shard, **scripted.settings)
    other = tiny_model.write_model(tmp_path / "other", template_in=None)
    for change, named in [({"temperature": 0.9}, "--temperature was 0.* now 0.9"), ({"model": str(other)}, "--model")]:
        with pytest.raises(UsageError, match=named + ".*--overwrite"):
            run(shard, **scripted.settings | change)
    scripted.settings["model"] = str(shutil.move(scripted.settings["model"], tmp_path / "moved"))
    assert run(shard, tp=2, concurrency=3, **scripted.settings).this_run is None

    with pytest.raises(UsageError, match="does not exist"):
        run(shard, overwrite=True, **scripted.settings | {"model": "./typo"})
    assert texts(output) == {"in.jsonl": ["ABC"]}
    theirs = [write_rows(output / name, "precious") for name in ("notes", "logs/mine.log", "results/mine.txt")]
    stats = run(shard, overwrite=True, max_tokens=1, **scripted.settings).stats
    assert read_lines(output / "results/in.jsonl")[0]["text"] == "A"
    assert (stats["workers"], stats["output_tokens"], all(path.exists() for path in theirs)) == (1, 1, True)


def test_a_copy_resumes_after_one_hashing_and_an_edited_shard_is_redone_alone(server, tmp_path, monkeypatch):
    write_rows(tmp_path / "one/in/a.jsonl", "a")
    write_rows(tmp_path / "one/in/deep/b.jsonl", "b")
    run(tmp_path / "one/in", url=server.url)
    shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copyfile)
    assert run(tmp_path / "two/in", url=server.url).this_run is None
    with monkeypatch.context() as patch:
        patch.setattr("triton_shard.job.fingerprint.file_sha256", lambda path: pytest.fail("hashed again"))
        run(tmp_path / "two/in", url=server.url)

    edited = tmp_path / "two/in/deep/b.jsonl"
    before = edited.stat()
    os.utime(write_rows(edited, "c"), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UsageError, match=r"b.jsonl has changed.*--redo-changed"):
        run(tmp_path / "two/in", url=server.url)
    run(tmp_path / "two/in", url=server.url, redo_changed=True)
    assert (texts(tmp_path / "two/in.out"), sent(server)) == ({"a.jsonl": ["A"], "deep/b.jsonl": ["C"]}, list("abc"))


def test_a_shard_that_is_edited_while_it_runs_fails_and_keeps_nothing(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", "a", script("B", held=True))
    with started("run", shard, "--url", server.url) as process:
        eventually(lambda: saved_rows(tmp_path / "in.jsonl.out") == 1)
        write_rows(shard, "c", "d")
        server.gate.touch()
        assert (process.wait(), "has changed" in process.stderr.read()) == (1, True)
    run(shard, url=server.url, redo_changed=True)
    assert texts(tmp_path / "in.jsonl.out") == {"in.jsonl": ["C", "D"]}


def test_our_output_is_never_input_and_other_files_are_never_replaced(server, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "a")
    for overwrite in (False, False, True):
        assert list(run(tmp_path / "in", tmp_path / "in/out", url=server.url, overwrite=overwrite).stats["shards"]) == [
            "a.jsonl"
        ]
    theirs = [write_rows(tmp_path / name, "precious") for name in ("x/results/a.jsonl", "y/stats.json", "z/job.json")]
    for given, output in [
        ("in", "in"),
        ("in/out/results", "in/out"),
        ("in/out/logs", "in/out"),
        *(("in", name) for name in "xyz"),
    ]:
        with pytest.raises(UsageError, match=r"another -o|not a triton-shard job"):
            run(tmp_path / given, tmp_path / output, url=server.url, overwrite=True)
    assert [read_lines(path) for path in theirs] == [[{"prompt": "precious"}]] * 3
    run(tmp_path / "in", tmp_path, url=server.url, overwrite=True)
    assert read_lines(tmp_path / "in/a.jsonl") == [{"prompt": "a"}]


def test_retries_send_only_their_rows_and_record_a_raised_length(server, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "a", "cut short", "too long " * 5, {"no": "prompt"})
    write_rows(tmp_path / "in/b.jsonl", "b")
    output = tmp_path / "in.out"
    first = run(tmp_path / "in", url=server.url, max_tokens=3, max_model_len=30).stats
    assert (first["rows_failed"], first["rows_cut_by_length"]) == (2, 1)
    for refused, cause in [({"max_tokens": 2}, "not lower"), ({"temperature": 1}, "--temperature")]:
        with pytest.raises(UsageError, match=cause):
            run(tmp_path / "in", url=server.url, retry_length=True, **refused)

    run(tmp_path / "in", url=server.url, retry_length=True, max_tokens=60)
    last = run(tmp_path / "in", url=server.url, retry_failed=True, max_model_len=200).stats
    assert sent(server)[3:] == ["cut short", "too long " * 5]
    assert texts(output) == {"a.jsonl": ["A", "CUT SHORT", "TOO LONG " * 5, ""], "b.jsonl": ["B"]}
    assert (last["rows_processed"], last["rows_failed"], last["rows_cut_by_length"]) == (5, 1, 0)
    assert json.loads((output / "job.json").read_text())["raised"] == [
        {"setting": "max_tokens", "was": 3, "now": 60},
        {"setting": "max_model_len", "was": 30, "now": 200},
    ]


def test_a_retry_reaches_into_an_unfinished_shard(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", "a", "cut", script("C", held=True))
    with started("run", shard, "--url", server.url, "--max-tokens", 2):
        eventually(lambda: saved_rows(tmp_path / "in.jsonl.out") == 2)
    server.gate.touch()
    run(shard, url=server.url, retry_length=True, max_tokens=9)
    assert (texts(tmp_path / "in.jsonl.out"), sent(server).count("a")) == ({"in.jsonl": ["A", "CUT", "C"]}, 1)


def test_a_shard_that_keeps_failing_is_marked_and_the_others_go_on(server, tmp_path, monkeypatch):
    def flaky(path, options, read=discovery.read_rows):
        for row in read(path, options):
            if row.line == 2 and faults[path.name]:
                faults[path.name] -= 1
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            yield row

    faults = {"a.jsonl": 3, "b.jsonl": 2}
    monkeypatch.setattr(discovery, "read_rows", flaky)
    for name in "ab":
        write_rows(tmp_path / f"in/{name}.jsonl", name + "1", name + "2")
    with pytest.raises(NotFinishedError, match=r"a.jsonl cannot be read: Input/output error"):
        run(tmp_path / "in", url=server.url)
    assert texts(tmp_path / "in.out") == {"b.jsonl": ["B1", "B2"]}
    status = json.loads(cli("status", tmp_path / "in.out", "--json").stdout)["shards"]["a.jsonl"]
    assert (status["state"], "Input/output" in status["last_error"]) == ("failed", True)
    run(tmp_path / "in", url=server.url)
    assert sent(server) == ["a1", "b1", "b2", "a2"]


def test_a_shard_whose_input_is_gone_keeps_the_job_unfinished_until_it_is_dropped(server, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "a")
    stats = run(tmp_path / "in", url=server.url).folder.stats
    (tmp_path / "in/b.jsonl").symlink_to("nowhere")
    with pytest.raises(NotFinishedError, match=r"b\.jsonl cannot be read"):
        run(tmp_path / "in", url=server.url)
    assert not stats.exists()
    (tmp_path / "in/b.jsonl").unlink()
    with pytest.raises(NotFinishedError, match=r"Not in the input: b\.jsonl"):
        run(tmp_path / "in", url=server.url)
    assert list(run(tmp_path / "in", url=server.url, drop_missing=True).stats["shards"]) == ["a.jsonl"]


@pytest.mark.parametrize("syncs", range(0, 20, 2))
def test_a_disk_that_fills_at_any_point_stops_the_run_and_loses_nothing(server, tmp_path, monkeypatch, syncs):
    room = iter(range(syncs))

    def sync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in "ab":
        write_rows(tmp_path / f"in/{name}.jsonl", name + "1", name + "2")
    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match=r"not enough space in .*in\.out"):
        patch.setattr(os, "fsync", sync)
        run(tmp_path / "in", url=server.url)
    assert '"failed": 0' in cli("status", tmp_path / "in.out", "--json").stdout
    run(tmp_path / "in", url=server.url)
    assert texts(tmp_path / "in.out") == {"a.jsonl": ["A1", "A2"], "b.jsonl": ["B1", "B2"]}


def test_a_run_in_which_every_row_fails_stops_early_and_a_rerun_looks_further(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", *[{"question": "a"}] * 1000, "good")
    with pytest.raises(NotFinishedError, match=r"all 200 rows so far have failed.*`question`"):
        run(shard, url=server.url)
    assert run(shard, url=server.url).stats["rows_failed"] == 1000
    slow_start = write_rows(tmp_path / "other.jsonl", script("A", wait=100), *[{"question": "a"}] * 1000)
    assert run(slow_start, url=server.url).stats["rows_processed"] == 1001
