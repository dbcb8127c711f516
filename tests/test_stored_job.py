"""`job_v1` was left by release 0.1.0 when it was killed: one shard is finished, one half done and one not begun."""

import json
import shutil

from tests.support import ROOT, cli, events, read_lines, texts


def test_a_job_of_format_version_1_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/job_v1", tmp_path, dirs_exist_ok=True)
    out, finished = tmp_path / "out", (tmp_path / "out/results/a.jsonl").read_bytes()
    assert json.loads(cli("status", out, "--json").stdout)["rows_processed"] == 4
    assert cli("report", out).returncode == 0
    (tmp_path / "gate").touch()
    options = [f"--model={tmp_path}/model", f"--weights-dir={tmp_path}/weights", f"--engine-arg=folder={tmp_path}"]
    done = cli("run", tmp_path / "in", "-o", out, *options)
    assert done.returncode == 3, done.stderr
    assert texts(out) == {
        "a.jsonl": ["DONE", "DONE", "", ""],
        "b.jsonl": ["SAVED", "SAVED", "late", "late", "ALSO SA", "ALSO SA"],
        "c.csv.jsonl": ["NOT BEG", "NOT BEG"],
    }
    assert (out / "results/a.jsonl").read_bytes() == finished
    sent = events(tmp_path / "trace.jsonl", "add")
    assert len(sent) == 4 and {event["temperature"] for event in sent} == {0.5}
    assert [result["seed"] for result in read_lines(out / "results/c.csv.jsonl")] == [11140740999483, 60170709672187]
    assert json.loads((out / "stats.json").read_text())["workers"] == 2
