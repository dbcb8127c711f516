"""The order in which rows are sent, and how many at a time."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.scripted_engine import script
from tests.support import cli, read_lines, run, write_rows
from triton_shard.driver.look_ahead import LookAhead
from triton_shard.driver.sample import Sample
from triton_shard.driver.window import MOST_IN_FLIGHT, Window
from triton_shard.messages import Prompt, Request
from triton_shard.settings import Sampling
from triton_shard.text.prefixes import BLOCK_TOKENS, prefix_key, shared_blocks

paths = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1, max_size=40)


def tokens(path, blocks=1):
    """A prompt with that many blocks for each step of its path."""
    return [step for step in path for _ in range(blocks * BLOCK_TOKENS)]


def sample(path, blocks=1, max_tokens=16):
    ids = tokens(path, blocks)
    return Sample(path, 0, Request(Prompt(None, ids), Sampling(max_tokens=max_tokens)), prefix_key(ids))


def filled(rows, most_rows=1000):
    look_ahead = LookAhead(most_rows)
    look_ahead.add((prefix_key(tokens(path)), max_tokens, path) for path, max_tokens in rows)
    return look_ahead


def drain(look_ahead):
    key = b""
    while look_ahead:
        key, row = look_ahead.take(key)
        yield row


def offering(samples):
    left = iter(samples)
    return lambda: [each] if (each := next(left, None)) else []


def sent(window, take):
    return [each for each, _ in window.fill(take)]


@given(st.lists(st.integers(0, 2**31 - 1), max_size=70), st.lists(st.integers(0, 9), max_size=20))
def test_keys_share_what_their_prompts_share(common, rest):
    one, other = prefix_key([*common, 10, *rest]), prefix_key([*common, 11, *rest])
    assert shared_blocks(one, other) == len(common) // BLOCK_TOKENS


@given(paths)
def test_every_row_comes_out_once_and_each_prefix_in_one_run_at_every_depth(rows):
    order = list(drain(filled((path, 1) for path in rows)))
    assert sorted(order) == sorted(rows)
    for depth in range(1, 5):
        runs = [prefix for prefix, _ in groupby(order, lambda path, depth=depth: path[:depth]) if len(prefix) == depth]
        assert len(runs) == len(set(runs))


def test_long_rows_start_first_and_an_earlier_shard_before_a_later():
    look_ahead = filled([((1,), 5), ((2,), 50), ((3,), 5)])
    look_ahead.next_round()
    look_ahead.add([(prefix_key([4]), 500, (4,))])
    assert list(drain(look_ahead)) == [(2,), (1,), (3,), (4,)]


def test_a_document_is_found_again_100_000_rows_later_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    look_ahead = LookAhead()
    look_ahead.add([(prefix_key(tokens((1, 2))), 1, "first")])
    look_ahead.add((prefix_key([number]), 1, "other") for number in range(100_000))
    assert not look_ahead.is_full and not list(tmp_path.iterdir())
    look_ahead.add([(prefix_key(tokens((1, 3))), 1, "again")])
    rows = drain(look_ahead)
    assert [next(rows), next(rows)] == ["first", "again"]


def test_an_endless_group_does_not_keep_a_row_waiting_for_ever():
    look_ahead, key, taken = filled([((1, 0), 1), ((2,), 1)], most_rows=4), b"", []
    for number in range(1, 12):
        look_ahead.add([(prefix_key(tokens((1, number))), 1, (1, number))])
        key, row = look_ahead.take(key)
        taken.append(row)
    assert (2,) in taken


def test_takers_keep_to_their_own_groups_but_share_the_last_one():
    look_ahead = filled(((document, question), 1) for document in range(3) for question in range(6))
    keys, taken = [b"", b""], [[], []]
    for turn in range(18):
        keys[turn % 2], row = look_ahead.take(keys[turn % 2], [keys[1 - turn % 2]] if turn else [])
        taken[turn % 2].append(row[0])
    assert taken == [[0] * 6 + [2] * 3, [1] * 6 + [2] * 3]


def test_followers_wait_for_their_leader_at_each_depth_while_other_rows_go():
    window = Window(None, None, holds_followers=True)
    rows = [sample(path) for path in [(1, 1, 1), (1, 1, 2), (1, 2, 1), (1, 2, 2), (2,)]]
    take = offering(rows)
    assert window.fill(take) == [(rows[0], True), (rows[4], False)]
    window.started(rows[0])
    assert sent(window, take) == [rows[1], rows[2]]
    window.started(rows[2])
    assert sent(window, take) == [rows[3]]
    assert (window.prompt_tokens, window.reused_tokens) == (13 * BLOCK_TOKENS, 5 * BLOCK_TOKENS)


@pytest.mark.parametrize("joins_twins", [False, True])
def test_a_rows_samples_go_together_only_to_an_engine_that_joins_them(joins_twins):
    window, first = Window(None, None, holds_followers=True, joins_twins=joins_twins), sample((1, 1))
    rows = [first, Sample(first.row, 1, first.request, first.key), sample((1, 2))]
    assert sent(window, offering(rows)) == rows[: 1 + joins_twins]


def test_followers_are_let_go_when_nothing_else_keeps_the_engine_busy():
    window, rows = Window(None, None, holds_followers=True, start_news="never"), [sample((1, 1)), sample((1, 2))]
    take = offering(rows)
    for now, expected in [(0, rows[:1]), (0.1, []), (0.2, []), (5, rows[1:])]:
        window.lose_patience(now)
        assert sent(window, take) == expected


def test_groups_are_begun_only_as_the_cache_has_room_for_them():
    window = Window(10_000, None, holds_followers=True)
    rows = [sample((*[document] * 100, question)) for document in range(20) for question in range(3)]
    take, begun = offering(rows), set()
    for _ in range(20):
        batch = sent(window, take)
        assert len({each.row[0] for each in batch} - begun) <= (2 if len(begun) < 6 else 1)
        begun |= {each.row[0] for each in batch}
        for each in batch if len(begun) <= 7 else ():
            window.started(each)
    assert 6 <= len(begun) <= 8  # The cache holds six.


@pytest.mark.parametrize(("concurrency", "most_streamed"), [(None, 32), (4, 0)])
def test_few_rows_are_streamed_only_to_hear_of_their_start(concurrency, most_streamed):
    window = Window(None, concurrency, holds_followers=not concurrency, start_news="by streaming")
    take, streamed = offering(sample((number,)) for number in range(2000)), 0
    while (sending := window.fill(take)) or window:
        streamed += sum(signal for _, signal in sending)
        window.ended(next(iter(window.in_flight)), 5)
    assert streamed <= most_streamed


def test_concurrency_follows_the_engine():
    def running_after_a_while(engine_width):
        window, running = Window(None, None, holds_followers=True), 0
        take = offering(sample((number,)) for number in range(10_000))
        for _ in range(30):
            window.fill(take)
            for each in list(window.in_flight)[running:engine_width]:
                window.started(each)
                running += 1
        return len(window.in_flight)

    narrow, wide, endless = map(running_after_a_while, (8, 1000, 10**6))
    assert 8 < narrow < 100 and 1000 < wide < endless == MOST_IN_FLIGHT


@given(paths, st.sampled_from([None, 1, 3]), st.sampled_from([None, 32]), st.booleans(), st.data())
def test_whatever_the_engine_does_each_sample_is_sent_once_or_handed_back(rows, limit, kv_tokens, holds, data):
    window, samples = Window(kv_tokens, limit, holds_followers=holds), list(map(sample, rows))
    offered, done = SimpleNamespace(count=0), []

    def take():
        offered.count = min(offered.count + 1, len(samples) + 1)
        return samples[offered.count - 1 : offered.count]

    while window.fill(take) or window:
        assert 0 < len(window.in_flight) <= (limit or MOST_IN_FLIGHT)
        assert sorted(map(id, [*done, *window.in_flight, *window.unsent()])) == sorted(
            map(id, samples[: offered.count])
        )
        chosen = list(window.in_flight)[data.draw(st.integers(0, len(window.in_flight) - 1))]
        if (event := data.draw(st.sampled_from(["ends", "fails", "starts"]))) == "starts":
            window.started(chosen)
        window.ended(chosen, None if event == "fails" else 5)
        done.append(chosen)
    assert sorted(map(id, done)) == sorted(map(id, samples))


def questions_about_documents(path):
    prompts = [f"{document * 96} {question}?" for question in "xyz" for document in "abcd"]
    return write_rows(path, *prompts), prompts


def test_a_job_is_sent_by_prefix_and_comes_back_in_its_own_order(server, tmp_path):
    shard, prompts = questions_about_documents(tmp_path / "in.jsonl")
    report = run(shard, url=server.url, concurrency=1)
    assert "".join(event["text"][0] for event in server.events("add")) == "aaabbbcccddd"
    assert [each["text"] for each in read_lines(report.folder.results / "in.jsonl")] == [
        each.upper() for each in prompts
    ]
    planned = json.loads(cli("plan", shard, "--url", server.url, "--json").stdout)
    assert report.stats["prompt_reuse"] == planned["prompt_reuse"] == 8 * 96 / (12 * 101)


def test_file_order_turns_it_off(server, tmp_path):
    shard, prompts = questions_about_documents(tmp_path / "in.jsonl")
    run(shard, url=server.url, order="file")
    assert [event["text"] for event in server.events("add")] == prompts


def test_a_shard_is_claimed_only_when_the_engine_has_room_and_the_batch_never_drains(server, tmp_path):
    for name in "abc":
        write_rows(tmp_path / f"in/{name}.jsonl", *(script(name, wait=5 + 20 * number) for number in range(4)))
    report = run(tmp_path / "in", url=server.url, concurrency=3, order="file")
    claims = [
        each.get("rows", 0) for each in read_lines(report.folder.event_logs()[0]) if each["event"] == "shard_claimed"
    ]
    assert claims[1] >= 2 and claims[2] >= 6
    assert min(event["in_flight"] for event in server.events("add")[1:]) > 1
