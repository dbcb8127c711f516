"""Servers that die, hang or drop their connection, and rows that cause it."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.scripted_engine import script
from tests.support import eventually, read_lines, run, saved_rows, texts, write_rows
from triton_shard.errors import ServerError

ROWS = [f"row {number}" for number in range(50)]
ANSWERS = {"in.jsonl": [row.upper() for row in ROWS]}


@contextmanager
def relay(url):
    """A TCP relay to a server. Yields its address, and a function that cuts every connection through it."""
    connections = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(url.split(":")) as upstream:
                connections.extend([self.request, upstream])
                threading.Thread(target=pump, args=[upstream, self.request], daemon=True).start()
                pump(self.request, upstream)
                cut()

    def cut():
        while connections:
            with suppress(OSError, IndexError):
                connections.pop().shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{listener.server_address[1]}", cut
        listener.shutdown()


def test_a_dropped_stream_repeats_no_text(server, tmp_path):
    prompts = [*ROWS[:4], script(*"partial", hold_after=3), *ROWS[5:10]]
    with relay(server.url) as (url, cut):

        def drop_once():
            eventually(lambda: saved_rows(tmp_path / "in.jsonl.out") == 9)
            cut()
            eventually(lambda: len(server.events("add")) == 11)
            server.gate.touch()

        threading.Thread(target=drop_once).start()
        run(write_rows(tmp_path / "in.jsonl", *prompts), url=url)
    assert texts(tmp_path / "in.jsonl.out")["in.jsonl"] == [
        *ANSWERS["in.jsonl"][:4],
        "partial",
        *ANSWERS["in.jsonl"][5:10],
    ]
    assert [event["produced"] for event in server.events("abort") if event["text"] == prompts[4]] == [3, 8]


@pytest.mark.parametrize("fault", ["die", "raise", "hang", "ignore"])
def test_a_server_that_fails_once_is_restarted(scripted, tmp_path, fault):
    scripted.breakdown.write_text(json.dumps({"fault": fault, "after": 20, "once": True}))
    report = run(write_rows(tmp_path / "in.jsonl", *ROWS), concurrency=4, stall_timeout=2, **scripted.settings)
    assert (texts(report.folder.root), len(scripted.events("loading"))) == (ANSWERS, 2)
    assert len(scripted.events("add")) <= 54


@pytest.mark.parametrize(("fault", "cause"), [("die", "process died"), ("ignore", "no progress for 1 s")])
def test_a_server_that_stays_broken_ends_the_run_and_no_row_is_blamed(scripted, tmp_path, fault, cause):
    shard = write_rows(tmp_path / "in.jsonl", *ROWS)
    scripted.breakdown.write_text(json.dumps({"fault": fault, "after": 20}))
    with pytest.raises(ServerError, match=f"(?s){cause}.*after 3 restarts"):
        run(shard, concurrency=1, stall_timeout=1, max_restarts=3, **scripted.settings)
    assert (saved_rows(tmp_path / "in.jsonl.out"), len(scripted.events("loading"))) == (20, 4)
    scripted.breakdown.unlink()
    assert run(shard, **scripted.settings).this_run["rows_processed"] == 30
    assert texts(tmp_path / "in.jsonl.out") == ANSWERS


def test_a_slow_long_row_is_not_a_stall(server, run_rows):
    [result] = run_rows(script(forever=True), url=server.url, max_tokens=150, stall_timeout=1, max_restarts=0)
    assert (result["output_tokens"], len(server.events("add"))) == (150, 1)


def test_only_the_row_that_kills_a_working_server_alone_is_blamed(scripted, tmp_path):
    prompts = [script(*str(number), wait=3) for number in range(20)]
    prompts[7] = script(fault="die")
    report = run(write_rows(tmp_path / "in.jsonl", *prompts), **scripted.settings)
    results = read_lines(report.folder.results / "in.jsonl")
    assert [result["text"] for result in results] == ["" if number == 7 else str(number) for number in range(20)]
    assert (results[7]["error"]["code"], report.stats["rows_failed"]) == ("killed_server", 1)
    assert [event["in_flight"] for event in scripted.events("add") if event["text"] == prompts[7]][-2:] == [1, 1]


def test_failures_with_progress_between_them_never_add_up(server, tmp_path, no_backoff):
    def break_three_times():
        for rows in (5, 15, 25):
            eventually(lambda rows=rows: len(server.events("abort")) >= rows)
            cut()

    prompts = [script(*str(number), wait=10) for number in range(40)]
    with relay(server.url) as (url, cut):
        threading.Thread(target=break_three_times).start()
        report = run(write_rows(tmp_path / "in.jsonl", *prompts), url=url, concurrency=1, max_restarts=1)
    assert texts(report.folder.root) == {"in.jsonl": [str(number) for number in range(40)]}
    assert report.folder.event_logs()[0].read_text().count("server_failed") == 3


def test_a_server_that_answers_only_a_toy_prompt_gets_no_row_blamed(server, tmp_path, no_backoff):
    shard = write_rows(tmp_path / "in.jsonl", *[script(fault="ignore")] * 3)
    with pytest.raises(ServerError, match="Giving up"):
        run(shard, url=server.url, stall_timeout=0.3, max_restarts=6)
    assert saved_rows(tmp_path / "in.jsonl.out") == 0


def test_a_resumed_job_finds_its_control_among_earlier_results(server, tmp_path, no_backoff):
    write_rows(tmp_path / "in/a.jsonl", "good")
    run(tmp_path / "in", url=server.url)
    write_rows(tmp_path / "in/b.jsonl", *[script(fault="ignore")] * 3)
    assert run(tmp_path / "in", url=server.url, stall_timeout=0.5, max_restarts=3).stats["rows_failed"] == 3
