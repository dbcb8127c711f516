import json

import pytest

from tests.scripted_engine import script
from tests.support import cli, flags, run, write_rows
from triton_shard.driver.plan import make_plan
from triton_shard.settings import Settings


def test_a_plan_counts_what_the_job_then_does_and_starts_no_server(scripted, tmp_path):
    write_rows(tmp_path / "in/a.jsonl", "one\x1b", "two", "two", {"no": "prompt"}, "x" * 600, "y" * 505)
    options = flags(max_tokens=10, **scripted.settings)
    done = cli("plan", tmp_path / "in", *options)
    assert (done.returncode, scripted.events("loading"), sorted(tmp_path.glob("*.out"))) == (3, [], [])
    assert all(
        part in done.stdout for part in ("6: 1 bad, 1 too long", "a.jsonl, line 4", "| one\\x1b", "1 greedy rows")
    )
    plan = json.loads(cli("plan", tmp_path / "in", "--json", *options).stdout)
    report = run(tmp_path / "in", max_tokens=10, **scripted.settings)
    assert (plan["input_tokens"], plan["rows_short_of_room"]) == (report.stats["input_tokens"], 1)
    assert plan["most_result_bytes"] == pytest.approx((report.folder.results / "a.jsonl").stat().st_size, rel=0.2)


def test_an_input_too_large_to_scan_is_sampled(scripted, tmp_path, monkeypatch):
    for name, value in {"_READ_BYTES": 20_000, "_TOKENIZED_BYTES": 10_000, "_MOST_SHARDS": 5}.items():
        monkeypatch.setattr(f"triton_shard.driver.plan.{name}", value)
    for shard in range(12):
        write_rows(tmp_path / f"in/{shard}.jsonl", *("a" * (row % 20 + 1) for row in range(1000)))
    plan = make_plan([str(tmp_path / "in")], Settings.of(**scripted.settings))
    assert plan.checked < 600 and plan.fraction_read < 0.1
    assert (plan.rows, plan.input_tokens * plan.scale) == pytest.approx((12_000, 12_000 * 12.5), rel=0.1)
    assert make_plan([str(tmp_path / "in")], Settings.of(**scripted.settings), scan_all=True).checked == 12_000


def test_a_sample_is_run_and_projected(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", *({"q": script("a", "b", number=number)} for number in range(200)))
    done = cli("plan", shard, "--url", server.url, "--field=q", "--sample=20", "--price-per-hour=3600", "--json")
    projection = json.loads(done.stdout)["projection"]
    sampled = [json.loads(event["text"])["number"] for event in server.events("add")[1:]]
    assert (len(set(sampled)), max(sampled) > 100, projection["output_tokens"]) == (20, True, 600)
    assert projection["price"] == pytest.approx(projection["inference_seconds"] + projection["load_seconds"])
    assert "Projected" in cli("plan", shard, "--url", server.url, "--field=q", "--sample=5").stdout
