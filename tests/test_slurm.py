"""`submit` on a real Slurm, whose tasks run the real Triton."""

import json
import os
import re
import stat
from collections import Counter

import psutil
import pytest

from tests import slurm_cluster
from tests.file_server import serving
from tests.scripted_engine import script
from tests.support import cli, eventually, flags, saved_rows, started, texts, write_rows
from triton_shard.job.folder import JobFolder
from triton_shard.job.survey import job_status
from triton_shard.weights.pack import pack

SMALL = ("--gpus=0", "--cpus=2", "--lease-seconds=3")


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    if missing := slurm_cluster.what_is_missing():
        (pytest.fail if os.getenv("SLURM_REQUIRED") else pytest.skip)(missing)
    with slurm_cluster.running(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def slurm(_cluster, monkeypatch):
    for name, value in _cluster.environment.items():
        monkeypatch.setenv(name, value)
    yield _cluster
    _cluster.drain()


def status(out):
    return json.loads(cli("status", out, "--json").stdout)


def held_shards(folder, shards, done, held):
    """In each, `done` rows finish at once and the others wait for the gate. Returns each row's text."""
    expected = {}
    for shard in range(shards):
        words = [f"{shard} {row}" for row in range(done + held)]
        prompts = [script(*word, held=row >= done) for row, word in enumerate(words)]
        write_rows(folder / f"{shard}.jsonl", *prompts)
        expected[f"{shard}.jsonl"] = words
    return expected


def attempts(out):
    return {name: shard["attempts"] for name, shard in job_status(JobFolder(out))["shards"].items()}


def holder(out, shard):
    ids = job_status(JobFolder(out))["shards"][shard]["slurm"]
    return f"{ids['array_job_id']}_{ids['array_task_id']}"


def restarts(slurm, task):
    return int(re.search(r"Restarts=(\d+)", slurm.ask("scontrol", "show", "job", task))[1])


def test_two_workers_share_a_node_and_awkward_text_reaches_them_unchanged(slurm, scripted, tmp_path):
    awkward = tmp_path / 'it\'s 100%j "$HOME" \\ %A\n`x`'
    for shard in range(4):
        write_rows(awkward / f"in/{shard}.jsonl", {"word": f"w{shard}"})
    template, stop = "%s '$1' \"{{ word }}\"\n$(x) tail", "\n$(X"
    options = [*flags(**scripted.settings, template=template, stop=stop), "--raw", "--workers=2", *SMALL]
    done = cli("submit", awkward / "in", "--wait", "--setup=export MARK=1", "--sbatch=comment=it's 5%", *options)
    out = awkward / "in.out"
    assert done.returncode == 0, done.stderr
    assert texts(out) == {f"{shard}.jsonl": [f"%S '$1' \"W{shard}\""] for shard in range(4)}
    assert "4 done" in done.stdout and json.loads((out / "stats.json").read_text())["complete"]
    assert len(list((out / "logs/slurm").glob("*_[01].log"))) == 2
    for loading in scripted.events("loading"):
        assert "MARK" in loading["environment"] and "SLURM_JOB_ID" not in loading["environment"]
    again = cli("submit", awkward / "in", "--workers=2")
    assert "Every shard is finished" in again.stderr and not slurm.ask("squeue", "--noheader")


def test_every_row_has_one_result_after_a_preemption_a_time_limit_and_a_kill(slurm, scripted, tmp_path):
    expected, out = held_shards(tmp_path / "in", shards=2, done=40, held=60), tmp_path / "in.out"
    # A full window keeps a worker from claiming the other's shard.
    options = [*flags(**scripted.settings), "--order=file", "--concurrency=8", "--workers=2", "--time=5", *SMALL]
    with started("submit", tmp_path / "in", "--wait", *options) as waiting:
        eventually(lambda: saved_rows(out) == 80)
        tasks = {holder(out, shard) for shard in expected}
        assert {task["id"] for task in status(out)["slurm_tasks"]} == tasks and len(tasks) == 2

        slurm.ask("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=sleep 1")
        eventually(lambda: sum(restarts(slurm, task) for task in tasks) == 1)
        [timed_out] = [task for task in tasks if not restarts(slurm, task)]
        slurm.ask("scontrol", "update", f"job={timed_out}", "TimeLimit=2")  # Slurm looks at limits every 30 s.
        eventually(lambda: restarts(slurm, timed_out), seconds=90)
        for task in tasks:
            assert "Stopped, with all finished rows saved" in (out / f"logs/slurm/{task}.log").read_text()
        assert "DUE TO TIME LIMIT" not in (out / f"logs/slurm/{timed_out}.log").read_text()
        assert not list((out / "results").glob("*"))

        eventually(lambda: job_status(JobFolder(out))["shards_by_state"]["running"] == 2)
        slurm.ask("scancel", "--signal=KILL", killed := holder(out, "0.jsonl"))
        eventually(lambda: {task["id"] for task in status(out)["slurm_tasks"]} - tasks)
        scripted.gate.touch()
        errors = waiting.communicate(timeout=120)[1]
    assert waiting.returncode == 0 and f"Task {killed} was killed" in errors
    assert texts(out) == expected
    sent = Counter(event["text"] for event in scripted.events("add"))
    assert {count for text, count in sent.items() if '"held": false' in text} == {1}
    assert not [each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in str(each.info["cmdline"])]


@pytest.mark.parametrize("how", ["warning, then SIGTERM", "grace time"])
def test_a_stopped_task_is_requeued_once_and_does_only_what_remains(slurm, scripted, tmp_path, how):
    expected, out = held_shards(tmp_path / "in", shards=1, done=40, held=60), tmp_path / "in.out"
    options = [*flags(**scripted.settings), "--partition=grace", "--max-requeues=0", "--gpus=0", "--lease-seconds=600"]
    assert cli("submit", tmp_path / "in", *options).returncode == 0
    eventually(lambda: saved_rows(out) == 40)
    task, [first_server] = holder(out, "0.jsonl"), scripted.events("loading")
    if how == "grace time":
        slurm.ask("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    else:
        slurm.ask("scancel", "--signal=USR2", task)
        slurm.ask("scancel", "--signal=TERM", task)
    eventually(lambda: restarts(slurm, task))
    assert not psutil.pid_exists(first_server["pid"]) and cli("submit", tmp_path / "in", "--check-only").returncode == 1
    scripted.gate.touch()
    eventually(lambda: (out / "stats.json").exists())  # Long before the first lease would have run out.
    assert texts(out) == expected and restarts(slurm, task) == 1
    second = [event for event in scripted.events("add") if event["pid"] != first_server["pid"]]
    assert len(second) == 60


def test_a_task_that_saves_nothing_is_requeued_only_so_often(slurm, scripted, tmp_path):
    held_shards(tmp_path / "in", shards=1, done=0, held=1)
    options = [*flags(**scripted.settings), "--max-requeues=1", "--max-replacements=0", *SMALL]
    with started("submit", tmp_path / "in", "--wait", *options) as waiting:
        for attempt in (1, 2):
            eventually(lambda attempt=attempt: len(scripted.events("add")) == attempt)
            slurm.ask("scancel", "--signal=USR2", holder(tmp_path / "in.out", "0.jsonl"))
        errors = waiting.communicate(timeout=60)[1]
    assert waiting.returncode == 1 and "stopped 2 times in a row before it saved anything" in errors


def test_cancel_ends_this_jobs_tasks_for_good_and_an_idle_task_leaves(slurm, scripted, tmp_path):
    held_shards(tmp_path / "in", shards=1, done=3, held=1)
    write_rows(tmp_path / "in/1.jsonl", "quick")
    out = tmp_path / "in.out"
    other = slurm.ask("sbatch", "--parsable", "--partition=closed", "--wrap=true")
    with started("submit", tmp_path / "in", "--wait", "--workers=2", *flags(**scripted.settings), *SMALL) as waiting:
        eventually(lambda: saved_rows(out) == 4 and len(status(out)["slurm_tasks"]) == 1)
        assert any("gives its node back" in log.read_text() for log in (out / "logs/slurm").iterdir())
        assert "1 running" in (shown := cli("status", out).stdout) and str(out / "logs/slurm") in shown
        refused = cli("submit", tmp_path / "in", "--overwrite", *flags(**scripted.settings), *SMALL)
        assert refused.returncode == 2 and "triton-shard cancel" in refused.stderr
        assert "Cancelled 1 tasks" in cli("cancel", out).stderr
        errors = waiting.communicate(timeout=60)[1]
    assert waiting.returncode == 1 and "were cancelled" in errors
    assert slurm.ask("squeue", "--noheader", "--format=%i") == other
    assert saved_rows(out) == 4 and not job_status(JobFolder(out))["workers"]


def test_more_workers_than_an_array_holds_and_submitting_again(slurm, scripted, tmp_path):
    for shard in range(25):
        write_rows(tmp_path / f"in/{shard}.jsonl", f"row {shard}")
    options = ["submit", tmp_path / "in", *flags(**scripted.settings), *SMALL, "--partition=closed"]
    refused = cli(*options, "--workers=25", "--max-array-size=100")
    assert refused.returncode == 1 and refused.stderr.count("Invalid job array") == 1
    assert "--max-array-size" in refused.stderr
    for workers, queued in [(3, 3), (3, 3), (40, 25)]:
        done = cli(*options, f"--workers={workers}", "--max-running=2", env=os.environ | {"SQUEUE_STATES": "R"})
        assert len(status(tmp_path / "in.out")["slurm_tasks"]) == queued
    assert "`split`" in done.stderr
    for array in set(slurm.ask("squeue", "--noheader", "--format=%F").split()):
        slurm.ask("scontrol", "update", f"job={array}", "partition=main")
    assert cli(*options, "--wait").returncode == 0
    assert texts(tmp_path / "in.out") == {f"{shard}.jsonl": [f"ROW {shard}"] for shard in range(25)}
    assert len(scripted.events("add")) == 25


def test_overwrite_acts_once_and_wait_exits_as_run_would(slurm, scripted, tmp_path, monkeypatch):
    for shard in range(2):
        write_rows(tmp_path / f"in/{shard}.jsonl", "good", {"no": "prompt"})
    options = ["submit", tmp_path / "in", *flags(**scripted.settings), *SMALL, "--workers=2", "--wait"]
    assert cli(*options).returncode == 3
    assert "--max-tokens was 256" in cli(*options, "--max-tokens=2").stderr
    monkeypatch.setenv("TRITON_SHARD_OVERWRITE", "1")  # Slurm hands it on to the tasks.
    assert cli(*options, "--max-tokens=2").returncode == 3
    assert texts(tmp_path / "in.out") == {"0.jsonl": ["GO", ""], "1.jsonl": ["GO", ""]}
    assert len(scripted.events("add")) == 4


def test_prefetch_serves_nodes_with_no_network_and_no_secret_is_left(slurm, scripted, tmp_path):
    pack(tmp_path / "tiny model", tmp_path / "model.tar", force=False)
    write_rows(tmp_path / "in/a.jsonl", "offline")
    with serving((tmp_path / "model.tar").read_bytes()) as files:
        settings = scripted.settings | {"model": f"{files.url}?X-Amz-Signature=SECRET"}
        options = ["submit", tmp_path / "in", *flags(**settings), *SMALL]
        shown = cli(*options, "--dry-run").stdout + cli(*options, "--partition=closed").stderr
        array = slurm.ask("squeue", "--noheader", "--format=%F")
        shown += slurm.ask("scontrol", "write", "batch_script", array, "-") + slurm.ask("scontrol", "show", "job")
        assert shown.count("array-task") == 2 and "SECRET" not in shown

        def telling():
            return [
                path for path in (tmp_path / "in.out").rglob("*") if path.is_file() and "SECRET" in path.read_text()
            ]

        assert [stat.S_IMODE(path.stat().st_mode) for path in telling()] == [0o600]
        cli("cancel", tmp_path / "in.out")
        assert cli(*options, "--prefetch", "--wait").returncode == 0
    assert texts(tmp_path / "in.out") == {"a.jsonl": ["OFFLINE"]} and not telling()


def test_a_node_without_the_gpus_that_were_asked_for_fails_once_with_the_cause(slurm, scripted, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "a")
    done = cli("submit", tmp_path / "in", *flags(**scripted.settings), "--gpus=2", "--cpus=1", "--wait")
    assert done.returncode == 2 and "CUDA_VISIBLE_DEVICES is 0,1" in done.stderr
    assert done.stderr.count("Queued") == 1


def test_a_request_that_no_node_can_meet_is_pointed_out(slurm, scripted, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "a")
    done = cli("submit", tmp_path / "in", *flags(**scripted.settings), f"--cpus={slurm_cluster.CPUS + 1}")
    assert "cannot start as they are" in done.stderr and "fewer --cpus" in done.stderr


def test_tasks_that_cannot_start_are_replaced_only_so_often(slurm, scripted, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "a")
    options = [*flags(**scripted.settings), *SMALL, "--python=/no/python", "--max-replacements=2"]
    done = cli("submit", tmp_path / "in", "--wait", *options)
    assert done.returncode == 1 and done.stderr.count("Queued") == 3
    assert "/no/python" in done.stderr.splitlines()[-2] + done.stderr.splitlines()[-1]


def test_tokenize_as_an_array(slurm, scripted, tmp_path):
    for shard in range(3):
        write_rows(tmp_path / f"in/{shard}.jsonl", {"text": "some text"})
    options = ["--task=tokenize", f"--tokenizer={scripted.settings['model']}", "--workers=2", "--cpus=1", "--wait"]
    assert cli("submit", tmp_path / "in", *options).returncode == 0
    assert cli("tokenize", tmp_path / "in", "-o", tmp_path / "local", options[1]).returncode == 0
    made = [
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{name}/results/*")} for name in ("in.out", "local")
    ]
    assert made[0] == made[1] and len(made[0]) == 3
