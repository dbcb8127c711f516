import base64
import re
from html.parser import HTMLParser

import msgspec
import numpy as np
import pytest

from tests.scripted_engine import script
from tests.support import cli, eventually, run, saved_rows, started, write_rows
from triton_shard.job.events import Event, GpuUtilisation
from triton_shard.job.folder import JobFolder
from triton_shard.report.history import Span, read_history
from triton_shard.report.page import report_page
from triton_shard.report.rows import read_rows

HOSTILE = '</td><script>alert(1)</script><img src="x" onerror="alert(1)">\x1b[2J'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_rows_stay_text(server, tmp_path):
    write_rows(tmp_path / "in/<b>$x$.jsonl", HOSTILE, {HOSTILE: 1}, "a" * 600, "b" * 700, "c" * 20)
    run(tmp_path / "in", url=server.url, max_tokens=100)
    done = cli("report", tmp_path / "in.out")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/in.out/report.html\n")
    page = Page((tmp_path / "in.out/report.html").read_text())
    assert HOSTILE in page.text and HOSTILE.upper() in page.text and "<b>$x$.jsonl" in page.text
    assert "script" not in page.tags and len(page.sources) == 4
    assert all(source.startswith("data:image/svg+xml") for source in page.sources)
    assert "3 failed" in page.text and "stop 2 (40.0%)" in page.text
    causes = read_rows(JobFolder(tmp_path / "in.out")).causes
    assert [(cause.code, cause.count) for cause in causes] == [("prompt_too_long", 2), ("no_prompt", 1)]
    assert "already exists" in cli("report", tmp_path / "in.out", "-o", tmp_path / "in/<b>$x$.jsonl").stderr


def test_a_job_that_is_running_or_not_yet_begun_has_a_page(server, tmp_path):
    (empty := JobFolder(tmp_path / "queued")).create()
    assert b"0 of 0 shards" in report_page(empty)
    with started("run", write_rows(tmp_path / "in.jsonl", "a", script(held=True)), "--url", server.url):
        eventually(lambda: saved_rows(tmp_path / "in.jsonl.out"))
        text = Page(report_page(folder := JobFolder(tmp_path / "in.jsonl.out")).decode()).text
        assert not read_history(folder).lanes[0].was_killed
    assert "0 of 1 shards" in text and "The job is not" in text and "prompt: a" in text


def write_log(folder, worker, start, shard_seconds, ending="ended"):
    """It loads for 10 s, and then makes 100 tokens a second with its GPU at 80%."""
    events, now = [("loading", 0, None), ("ready", 10, None)], 10
    for number, seconds in enumerate(shard_seconds):
        events += [
            ("shard_claimed", now, f"{worker}/{number}"),
            ("shard_finished", now + seconds, f"{worker}/{number}"),
        ]
        now += seconds
    lines = [
        Event(
            kind, start + at, at, output_tokens=100 * busy, shard=shard, gpu_util=GpuUtilisation(busy, 80 * busy, 0, 0)
        )
        for kind, at, shard in [*events, (ending, now, None)]
        for busy in [max(0, at - 10)]
    ]
    folder.event_log(worker).write_bytes(msgspec.json.Encoder().encode_lines(lines))


def test_the_history_adds_workers_up_and_leaves_out_the_time_between_runs(tmp_path):
    (folder := JobFolder(tmp_path)).create()
    write_log(folder, "a", 1000, [10, 10, 10])
    write_log(folder, "b", 1000, [10], ending="server_failed")
    write_log(folder, "c", 90_000, [50])
    history = read_history(folder)
    assert [lane.life for lane in history.lanes] == [Span(0, 40), Span(0, 20), Span(40, 60)]
    assert [(lane.was_killed, lane.server_failures) for lane in history.lanes][:2] == [(False, []), (True, [20])]
    assert history.lanes[2].loading == [Span(40, 10)] and history.stragglers() == [("c/0", "c", 50)]
    assert history.tokens_per_sec[[2, 7, 15, 22, 40]] == pytest.approx([0, 200, 100, 0, 100])
    assert np.nanmin(history.gpu_percent) == pytest.approx(80) == np.nanmax(history.gpu_percent)


def test_a_huge_job_has_a_small_page(tmp_path):
    (folder := JobFolder(tmp_path)).create()
    for number in range(200):
        write_log(folder, f"w{number}", number, [20 + shard * number % 7 for shard in range(200)])
    html = report_page(folder).decode()
    assert len(html) < 500_000 and "48 of 200 workers" in html and "GPU utilisation" in html
    assert b"loading" in base64.b64decode(re.findall('base64,([^"]+)', html)[1])
