"""Several workers on one job folder."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.scripted_engine import script
from tests.support import cli, eventually, flags, read_lines, run, saved_rows, started, texts, write_rows
from triton_shard.job.claims import Claim
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import LeaseLost, Membership
from triton_shard.job.result import sample_seed

HELD = script("H", held=True)


def status(output):
    return json.loads(cli("status", output, "--json").stdout)


def move_lease_to_another_host(output, clock_skew):
    [marker] = (output / "state/leases").iterdir()
    marker.write_text(marker.read_text().replace(os.uname().nodename, "elsewhere"))
    os.utime(marker, (time.time() + clock_skew,) * 2)


def test_of_many_successors_one_gets_the_claim_and_the_old_holder_can_write_nothing(tmp_path):
    paths = JobFolder(tmp_path).shard("a.jsonl")
    old = None
    for generation in "abcdefghij":
        with ThreadPoolExecutor(8) as pool:
            tries = [
                pool.submit(Claim.take, paths, f"{generation}{n}", lambda name, alive=generation: name[0] == alive)
                for n in range(8)
            ]
        [new] = filter(None, (each.result() for each in tries))
        new.write(paths.result(".jsonl"), [generation.encode()])
        if old:
            with pytest.raises(LeaseLost):
                old.write(paths.result(".jsonl"), [b"late"])
        assert (paths.result(".jsonl").read_text(), [path.name for path in paths.state.iterdir()]) == (
            generation,
            ["claim"],
        )
        old = new


def test_the_empty_lease_of_a_host_that_lost_power_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr("triton_shard.job.leases._EMPTY_MARKER_SECONDS", 0.3)
    folder = JobFolder(tmp_path)
    folder.create()
    (folder.leases / "other").touch()
    me = Membership(folder, "me", 30)
    assert me.is_alive("other")
    eventually(lambda: not me.is_alive("other"))


def test_workers_that_start_together_share_the_shards_and_one_seed(server, tmp_path):
    for number in range(12):
        write_rows(tmp_path / f"in/{number}.jsonl", script(*str(number), held=True), f"row {number}")
    with ExitStack() as stack:
        command = "run", tmp_path / "in", "--url", server.url, "--concurrency", 1
        workers = [stack.enter_context(started(*command)) for _ in range(3)]
        eventually(lambda: len(server.events("add")) == 3)
        server.gate.touch()
        assert [worker.wait() for worker in workers] == [0, 0, 0]
    output = tmp_path / "in.out"
    assert texts(output) == {f"{number}.jsonl": [str(number), f"ROW {number}"] for number in range(12)}
    assert len(server.events("add")) == 24
    seed = json.loads((output / "job.json").read_text())["settings"]["seed"]
    results = [result for path in (output / "results").iterdir() for result in read_lines(path)]
    assert all(result["seed"] == sample_seed(seed, result["shard"], result["row"]) for result in results)
    stats = json.loads(cli("stats", output, "--json").stdout)
    assert (stats["workers"], stats["output_tokens"]) == (3, sum(result["output_tokens"] for result in results))


def test_a_worker_waits_with_no_server_and_takes_over_at_once_on_the_same_host(scripted, tmp_path):
    shard, output = write_rows(tmp_path / "in.jsonl", "a", HELD), tmp_path / "in.jsonl.out"
    command = "run", shard, *flags(lease_seconds=3600, **scripted.settings)
    with started(*command, env=os.environ | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}) as first:
        eventually(lambda: saved_rows(output) == 1)
        assert " 7_2" in cli("status", output).stdout
        left = cli(*command, "--no-wait")
        assert (left.returncode, "Other workers have them" in left.stderr) == (1, True)
        with started(*command) as second:
            assert "Waiting, to take over" in second.stderr.readline()
            assert len(scripted.events("loading")) == 1
            first.kill()
            first.wait()
            eventually(lambda: len(scripted.events("loading")) == 2)
            scripted.gate.touch()
            assert second.wait() == 0
    assert (texts(output), status(output)["shards"]["in.jsonl"]["attempts"]) == ({"in.jsonl": ["A", "H"]}, 2)
    assert [event["text"] for event in scripted.events("add")].count("a") == 1


@pytest.mark.parametrize("clock_skew", [-3600, 3600])
def test_a_dead_worker_on_another_host_is_replaced_when_its_lease_ends_whatever_its_clock(server, tmp_path, clock_skew):
    shard, output = write_rows(tmp_path / "in.jsonl", "a", HELD), tmp_path / "in.jsonl.out"
    with started("run", shard, "--url", server.url, "--lease-seconds", 2):
        eventually(lambda: saved_rows(output) == 1)
    move_lease_to_another_host(output, clock_skew)
    server.gate.touch()
    assert cli("run", shard, "--url", server.url, "--no-wait").returncode == 1
    run(shard, url=server.url)
    assert texts(output) == {"in.jsonl": ["A", "H"]}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_frozen_worker_that_wakes_up_harms_nothing(server, tmp_path, overwrite):
    write_rows(tmp_path / "in/a.jsonl", "aaa", HELD)
    write_rows(tmp_path / "in/b.jsonl", "bbb")
    output = tmp_path / "in.out"
    with started("run", tmp_path / "in", "--url", server.url, "--lease-seconds", 1, "--concurrency", 1) as frozen:
        eventually(lambda: saved_rows(output) == 1)
        frozen.send_signal(signal.SIGSTOP)
        server.gate.touch()
        run(tmp_path / "in", url=server.url, **{"overwrite": True, "max_tokens": 1} if overwrite else {})
        before = {path: path.stat().st_ino for path in (output / "results").iterdir()}
        frozen.send_signal(signal.SIGCONT)
        assert frozen.wait() == (2 if overwrite else 0)
        assert "taken for dead" in frozen.stderr.read()
    assert {path: path.stat().st_ino for path in (output / "results").iterdir()} == before
    assert texts(output)["b.jsonl"] == ["B" if overwrite else "BBB"] and status(output)["complete"]


def test_redoing_is_refused_while_a_worker_lives(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", "a", HELD)
    with started("run", shard, "--url", server.url, "--lease-seconds", 5) as worker:
        eventually(lambda: saved_rows(tmp_path / "in.jsonl.out") == 1)
        for flag in ("--overwrite", "--retry-failed", "--retry-length"):
            refused = cli("run", shard, "--url", server.url, flag)
            assert (refused.returncode, f"{flag} needs the job to itself" in refused.stderr) == (2, True)
        server.gate.touch()
        assert worker.wait() == 0
    assert len(server.events("add")) == 2


def test_a_worker_finishes_shards_that_a_later_one_added(server, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", HELD)
    with started("run", tmp_path / "in", "--url", server.url) as first:
        eventually(lambda: server.events("add"))
        write_rows(tmp_path / "in/b.jsonl", HELD)
        with started("run", tmp_path / "in", "--url", server.url):
            eventually(lambda: len(server.events("add")) == 2)
        server.gate.touch()
        assert first.wait() == 0
    assert texts(tmp_path / "in.out") == {"a.jsonl": ["H"], "b.jsonl": ["H"]}
