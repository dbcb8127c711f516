"""A worker as a service: `--watch`, `--health-port` and `--delete-input`."""

import socket
import time

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.scripted_engine import script
from tests.support import cli, eventually, run, saved_rows, started, texts, write_rows
from triton_shard.errors import UsageError


def test_new_shards_are_taken_once_their_writer_is_done(server, tmp_path):
    (tmp_path / "in").mkdir()
    output = tmp_path / "in.out"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--watch", "--settle-seconds", 0.5, "--health-port", port, "--delete-input"
    with started("run", tmp_path / "in", "--url", server.url, *options) as worker:
        with (tmp_path / "in/paused.jsonl").open("w") as paused:
            print('{"prompt": "p1"}', file=paused, flush=True)
            write_rows(tmp_path / "in/first.jsonl", "f")
            eventually(lambda: texts(output))
            for _ in range(30):  # As a writer on another host looks: never open, and growing.
                with (tmp_path / "in/growing.jsonl").open("a") as growing:
                    print('{"prompt": "g"}', file=growing)
                time.sleep(0.05)
            print('{"prompt": "p2"}', file=paused)
        eventually(lambda: not list((tmp_path / "in").iterdir()))
        assert texts(output) == {"first.jsonl": ["F"], "growing.jsonl": ["G"] * 30, "paused.jsonl": ["P1", "P2"]}
        eventually(lambda: any('"rows_processed": 33' in path.read_text() for path in output.glob("stats.json")))

        assert requests.get(f"http://127.0.0.1:{port}/health").status_code == 200
        families = text_string_to_metric_families(requests.get(f"http://127.0.0.1:{port}/metrics").text)
        metrics = {sample.name: sample.value for family in families for sample in family.samples}
        assert (metrics["triton_shard_rows_total"], metrics["triton_shard_server_starts_total"]) == (33, 1)
        worker.terminate()
        assert worker.wait() == 0


def test_a_name_that_is_used_again_is_neither_taken_nor_deleted(server, tmp_path):
    shard = write_rows(tmp_path / "in/a.jsonl", "a")
    with started(
        "run", tmp_path / "in", "--url", server.url, "--watch", "--settle-seconds=0.2", "--delete-input"
    ) as worker:
        eventually(lambda: not shard.exists())
        write_rows(shard, "again")
        write_rows(tmp_path / "in/b.jsonl", "b")
        eventually(lambda: saved_rows(tmp_path / "in.out") == 2 and len(texts(tmp_path / "in.out")) == 2)
        worker.terminate()
        assert (worker.wait() != 0, "a.jsonl has changed" in worker.stderr.read()) == (True, True)
    assert shard.exists() and texts(tmp_path / "in.out") == {"a.jsonl": ["A"], "b.jsonl": ["B"]}


def test_an_input_is_deleted_only_when_finished_with_no_failed_row(server, tmp_path):
    def left():
        return sorted(path.stem for path in (tmp_path / "in").iterdir())

    for name, row in {"clean": "a", "failed": {"no": "prompt"}, "unfinished": script("H", held=True)}.items():
        write_rows(tmp_path / f"in/{name}.jsonl", "a", row)
    with started("run", tmp_path / "in", "--url", server.url, "--delete-input"):
        eventually(lambda: saved_rows(tmp_path / "in.out") == 5 and "clean" not in left())
    assert left() == ["failed", "unfinished"]
    server.gate.touch()
    run(tmp_path / "in", url=server.url)
    assert left() == ["failed", "unfinished"]
    assert run(tmp_path / "in", url=server.url, delete_input=True).stats["rows_processed"] == 6
    assert left() == ["failed"]
    with pytest.raises(UsageError, match="would destroy results"):
        run(tmp_path / "in", url=server.url, overwrite=True)


def test_the_same_command_succeeds_after_it_has_deleted_its_only_input(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", "a")
    assert [cli("run", shard, "--url", server.url, "--delete-input").returncode for _ in range(2)] == [0, 0]
    assert not shard.exists()
