"""The Python API, on the real Triton."""

import ast
import asyncio
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import triton_shard
from tests.scripted_engine import script
from tests.support import ROOT, eventually, open_replica, read_lines, saved_rows, write_rows
from triton_shard import AsyncClient, Client, Job, NotFinishedError, RowError, ServerError, UsageError
from triton_shard.settings import Settings


@pytest.fixture
def client(server):
    with Client(url=server.url) as attached:
        yield attached


def test_importing_is_silent_and_light_and_every_name_is_typed():
    program = """
import signal, sys
handlers = [signal.getsignal(each) for each in signal.valid_signals()]
import triton_shard
assert [name for name in sys.modules if name.startswith("triton_shard.")] == []
from triton_shard import StopMatcher, TritonShardError
assert not {"grpc", "numpy", "msgspec"} & set(sys.modules)
from triton_shard import *
assert not {"torch", "transformers", "openvino"} & set(sys.modules)
assert handlers == [signal.getsignal(each) for each in signal.valid_signals()]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    tree = ast.parse((ROOT / "triton_shard/__init__.py").read_text())
    assert sorted(node.asname for node in ast.walk(tree) if getattr(node, "asname", None)) == triton_shard.__all__
    errors = [getattr(triton_shard, name) for name in triton_shard.__all__ if name.endswith("Error")]
    assert errors and all(issubclass(error, triton_shard.TritonShardError) for error in errors)


def test_generate_takes_a_text_a_chat_or_a_row_and_its_own_settings(server):
    with Client(url=server.url, max_tokens=2) as client:
        assert (client.generate("abc").text, client.generate("abc").finish_reason) == ("AB", "length")
        assert client.generate([{"role": "user", "content": "a"}], max_tokens=99, stop="\n").text == "[USER] A"
        result = client.generate({"id": 7, "word": "xy"}, template="{{ word }}z", raw=True, max_tokens=9, seed=5)
        assert (result.id, result.text, result.seed, result.output_tokens) == (7, "XYZ", 5, 4)
        with ThreadPoolExecutor(8) as pool:
            assert [each.text for each in pool.map(client.generate, "abcdefgh")] == list("ABCDEFGH")
    assert not client.is_healthy


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda client: client.generate(""), RowError, "empty"),
        (lambda client: client.generate("a", max_token=1), UsageError, "did you mean 'max_tokens'"),
        (lambda client: client.generate("a", tp=2), UsageError, "unknown setting"),
        (lambda client: client.generate("a", n=2, temperature=1), RowError, "use `map`"),
        (lambda client: client.generate("a", frequency_penalty=1), UsageError, "not supported"),
        (lambda client: list(client.map("abc")), UsageError, "iterable of rows"),
        (lambda client: list(client.map(pd.DataFrame({"prompt": ["a"]}))), UsageError, "DataFrame"),
        (lambda client: Client().generate("a"), UsageError, "not open"),
        (lambda client: Client(url="127.0.0.1:1").open(), ServerError, "no answer"),
    ],
)
def test_a_mistake_says_what_it_is(client, call, error, message):
    with pytest.raises(error, match=message):
        call(client)
    assert client.generate("a").text == "A"


def test_an_abandoned_stream_or_map_is_cancelled(client, server):
    for piece in client.stream(script("hi", forever=True)):
        assert piece.text == "hi"
        break
    assert eventually(lambda: server.events("abort"))[0]["produced"] < 100
    assert next(client.map(["a", script(held=True), script(held=True)])).text == "A"
    eventually(lambda: len(server.events("abort")) == len(server.events("add")) > 2)


def test_closing_ends_a_stream_that_is_being_read(client):
    pieces, results = client.stream(script("hi", hold_after=1)), client.map(["a", script(held=True)])
    next(pieces), next(results)
    client.close()
    for iterator in (pieces, results):
        with pytest.raises(UsageError, match="closed"):
            next(iterator)


def test_map_is_lazy_and_in_order(client):
    numbers = itertools.count()
    rows = (script(*str(number), wait=20 * (number % 7 == 0)) for number in numbers)
    results = itertools.islice(client.map(rows, look_ahead=16), 50)
    assert [(each.row, each.text) for each in results] == [(number, str(number)) for number in range(50)]
    assert next(numbers) <= 50 + 16


def test_map_gives_each_row_its_own_result_whatever_the_rows(client):
    row = st.text("abc", max_size=3) | st.none() | st.just({"other": 1}) | st.just({"prompt": np.array([1, 8, 9])})

    @settings(max_examples=40)
    @given(st.lists(row, max_size=12), st.integers(1, 3), st.integers(1, 8))
    def check(rows, n, look_ahead):
        results = list(client.map(iter(rows), n=n, temperature=1, seed=1, look_ahead=look_ahead))
        assert [(each.row, each.sample) for each in results] == list(itertools.product(range(len(rows)), range(n)))
        for each in results:
            row = rows[each.row]
            expected = row.upper() if isinstance(row, str) else "!" * bool(row and "prompt" in row)
            assert (each.text, each.finish_reason) == (expected, "stop" if expected else "error")
        assert len({each.seed for each in results}) == len(results)

    check()


def test_map_sends_rows_that_start_alike_together(client, server):
    rows = [f"{document * 100} {question}" for question in "123" for document in "abcd"]
    assert [each.text for each in client.map(rows)] == [row.upper() for row in rows]
    sent = [event["text"] for event in server.events("add")]
    assert [text[0] for text in sent[4:]] == sorted(text[0] for text in sent[4:])


def test_results_come_before_the_error_of_the_rows_iterator(client):
    def rows():
        yield from "ab"
        raise KeyError

    results = client.map(rows())
    assert [next(results).text, next(results).text] == ["A", "B"]
    with pytest.raises(KeyError):
        next(results)


def test_a_started_server_is_restarted_a_deadly_row_is_named_and_nothing_is_left(scripted):
    with Client(**scripted.settings) as client:
        results = list(client.map(["a", script(fault="die"), "b"]))
        assert [each.error.code if each.error else each.text for each in results] == ["A", "killed_server", "B"]
        scripted.breakdown.write_text(json.dumps({"fault": "die"}))
        with pytest.raises(ServerError):
            client.generate("a")
        scripted.breakdown.unlink()
        assert client.generate("c").text == "C"
    assert not any(psutil.pid_exists(event["pid"]) for event in scripted.events("loading"))


def test_a_server_that_comes_back_with_another_model_is_refused(scripted, tmp_path):
    with open_replica(Settings.of(**scripted.settings)) as replica:
        client = Client(url=(url := replica.server.url)).open()
    other = scripted.settings | {"dtype": "float16", "grpc_port": int(url.rpartition(":")[2])}
    with closing(client), open_replica(Settings.of(**other)):

        def refusal():
            with pytest.raises(triton_shard.TritonShardError) as caught:
                client.generate("a")
            return isinstance(caught.value, UsageError) and str(caught.value)

        assert "float16" in eventually(refusal) and not scripted.events("add")


def test_async_and_blocking_forms_inside_a_running_loop(server, capfd, caplog):
    async def rows():
        for letter in "abc":
            yield letter

    async def main():
        async with AsyncClient(url=server.url) as client:
            held = [asyncio.create_task(client.generate(script(letter, held=True))) for letter in "xyz"]
            await asyncio.to_thread(eventually, lambda: len(server.events("add")) == 3)
            held.pop().cancel()
            await asyncio.to_thread(eventually, lambda: server.events("abort"))
            with Client(url=server.url) as blocking:  # As in a notebook.
                assert [blocking.generate(letter).text for letter in "ab" * 20] == list("AB" * 20)
            server.gate.touch()
            assert [each.text for each in await asyncio.gather(*held)] == ["x", "y"]
            assert [piece.text async for piece in client.stream(script("a", "b"))] == ["a", "b", ""]
            assert [each.text async for each in client.map(rows())] == ["A", "B", "C"]
            assert [each.text async for each in client.map(["d", ""])] == ["D", ""]
            async for _ in client.stream(script("hi", forever=True)):
                break
            await asyncio.to_thread(eventually, lambda: "forever" in server.events("abort")[-1]["text"])

    asyncio.run(main())
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_job_is_run_cancelled_resumed_and_read(server, tmp_path):
    shard = write_rows(tmp_path / "in.jsonl", {"id": "q", "prompt": "a"}, {"prompt": ""}, script("b", held=True))

    async def cancelled():
        running = asyncio.create_task(triton_shard.run_job_async(shard, tmp_path / "out", url=server.url))
        await asyncio.to_thread(eventually, lambda: saved_rows(tmp_path / "out") == 2)
        running.cancel()
        await asyncio.wait([running])
        return running.cancelled()

    assert asyncio.run(cancelled())
    job = Job(tmp_path / "out")
    assert not job.status()["workers"] and [each.text for each in job.results(partial=True)] == ["A", ""]
    with pytest.raises(NotFinishedError):
        job.results()
    server.gate.touch()
    job = triton_shard.run_job([shard], job.folder, url=server.url)
    job.merge(tmp_path / "all.jsonl")
    extras = {"logprobs": None, "truncated": False}
    assert [each.as_dict() for each in job.results()] == [line | extras for line in read_lines(tmp_path / "all.jsonl")]
    assert (job.stats()["rows_processed"], job.stats()["rows_failed"]) == (3, 1)


def test_fetch_weights_gives_the_models_folder(files, tmp_path):
    folder = triton_shard.fetch_weights(files.url, weights_dir=tmp_path)
    assert (folder / "config.json").is_file() and folder.is_relative_to(tmp_path)
    assert asyncio.run(triton_shard.fetch_weights_async(files.url, weights_dir=tmp_path)) == folder
