"""What `submit` does before Slurm is asked for anything."""

import shlex
import subprocess

import pytest

from tests.file_server import answer
from tests.support import cli, flags, run, write_rows
from triton_shard.cluster.resources import sbatch_options, warning_seconds
from triton_shard.cluster.submission import Submission
from triton_shard.errors import TritonShardError
from triton_shard.settings import Settings


@pytest.fixture
def scripts(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("triton_shard.cluster.slurm.is_installed", lambda: False)
    for shard in range(25):
        write_rows(tmp_path / f"in/{shard}.jsonl", "a")

    def dry_run(**settings):
        settings = Settings.of(**{"model": scripted.settings["model"], "max_array_size": 1000} | settings)
        return Submission([str(tmp_path / "in")], None, settings).dry_run()

    return dry_run


def option(script, name):
    return next((line.partition("=")[2] for line in script.splitlines() if line.startswith(f"#SBATCH --{name}=")), None)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"gpus-per-node": "1", "cpus-per-task": "8", "mem": "64G"}),
        ({"gpus": 4}, {"gpus-per-node": "4", "cpus-per-task": "32", "mem": "256G"}),
        ({"tp": 2, "cpus": 3, "memory": "9G"}, {"gpus-per-node": "2", "cpus-per-task": "3", "mem": "9G"}),
        ({"url": "host:1", "gpus": 8, "time": 30}, {"cpus-per-task": "4", "mem": "16G", "time": "30"}),
        ({"exclusive": True, "qos": "q"}, {"gpus-per-node": "1", "exclusive": True, "mem": "0", "qos": "q"}),
        (
            {"sbatch": ["--gres=gpu:h100:1", "mem-per-gpu 9G", "contiguous"]},
            {"cpus-per-task": "8", "gres": "gpu:h100:1", "mem-per-gpu": "9G", "contiguous": True},
        ),
    ],
)
def test_what_a_task_asks_for(settings, expected):
    assert sbatch_options(Settings.of(**settings)) == expected


def test_the_warning_leaves_a_short_task_time_to_work():
    limits = {"1": 15, "2:40": 40, "0:02:00": 30, "1-0": 90, "0-0:4": 60, "UNLIMITED": 90, None: 90}
    assert {limit: warning_seconds(limit) for limit in limits} == limits


def test_arrays_stay_within_the_limit_and_together_within_max_running(scripts, tmp_path):
    assert [option(each, "array") for each in scripts(workers=99, max_array_size=10)] == ["0-9", "0-9", "0-4"]
    limited = scripts(workers=25, max_array_size=10, max_running=12)
    assert [option(each, "array") for each in limited] == ["0-9%12", "0-9%2", "0-4%12"]
    assert [bool(option(each, "dependency")) for each in limited] == [False, False, True]
    assert [option(each, "array") for each in scripts(workers=2, max_array_size=0)] == [None, None]
    assert [option(each, "array") for each in scripts(workers=9, limit=5)] == ["0-0"]
    assert subprocess.run(["bash", "-n"], input=limited[0], text=True).returncode == 0
    assert not (tmp_path / "in.out").exists()


@pytest.mark.parametrize(
    ("image", "start"), [("a.sif", "apptainer exec --nv --bind"), ("a#b", "--container-image=a#b")]
)
def test_a_container_is_given_every_folder_that_the_job_needs(scripts, tmp_path, monkeypatch, image, start):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    [script] = scripts(container=image)
    command = " ".join(shlex.split(next(line for line in script.splitlines() if line.startswith("srun"))))
    assert start in command and " python3 -m triton_shard " in command
    for name in ("in", "in.out", "tiny model", "work"):
        assert f"{tmp_path / name}:{tmp_path / name}" in command


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "no default"),
        ({"model": "./nowhere"}, "does not exist"),
        ({"engine": "vlm"}, "unknown engine"),
        ({"n": 2}, "give --temperature"),
        ({"field": "question"}, "0.jsonl, line 1: .*`question`"),
        ({"template": "{{ nothing }}"}, "none of the first rows can run"),
        ({"time": "4h"}, "--time cannot be"),
        ({"health_port": 9000}, "cannot share a port"),
        ({"sbatch": "job-name=x"}, "cannot set --job-name"),
        ({"sbatch": "-p x"}, "give a long option"),
        ({"account": "a\n#SBATCH --b"}, "line break"),
        ({"task": "tokenize"}, "give --tokenizer"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_queued(scripts, settings, message):
    with pytest.raises(TritonShardError, match=message):
        scripts(**settings)


def test_a_tarball_is_looked_at_and_not_downloaded(scripts, files):
    assert scripts(model=files.url) and len(files.requests) == 1
    with pytest.raises(TritonShardError, match="has no `question`, but `prompt`"):
        scripts(model=files.url, field="question")
    files.fault = lambda request, reply: answer(reply, 403)
    with pytest.raises(TritonShardError, match="may be missing or have expired"):
        scripts(model=files.url)


def test_check_only_lists_shards_and_a_job_keeps_its_model(scripted, tmp_path):
    folder = tmp_path / "in"
    for name in "ab":
        write_rows(folder / f"{name}.jsonl", name)
    run(folder, **scripted.settings)
    assert cli("submit", folder, "--check-only").returncode == 0
    assert "--model was" in cli("submit", folder, "--dry-run", "--model=org/other").stderr
    assert "not a setting of --task" in cli("submit", folder, "--task=tokenize", *flags(temperature=1)).stderr
    write_rows(folder / "b.jsonl", "edited")
    write_rows(folder / "c.jsonl", "new")
    listed = cli("submit", folder, "--check-only")
    assert listed.returncode == 1
    assert listed.stdout.split() == ["complete", "a.jsonl", "missing", "b.jsonl", "missing", "c.jsonl"]
