import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import rows_of, write_rows
from triton_shard.errors import UsageError
from triton_shard.shards.discovery import ShardFinder

A, B, C = b'{"id":"a","prompt":"x"}', b'{"id":"b","prompt":"y"}', b'{"id":"c","prompt":"z"}'
BOM = b"\xef\xbb\xbf"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards") / "in.jsonl"

    def read(content):
        path.write_bytes(content)
        return rows_of(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        BOM + A + b"\n" + B + b"\n" + C + b"\n",
        BOM + A + b"\n" + BOM + B + b"\n" + C,
        A + b"\n\n   \n" + B + b"\n\t\n" + C + b"\n\n\n",
        A + b"\r\n" + B + b"\r\n" + C,
        A + b"\r" + B + b"\r" + C,
    ],
    ids=["bom", "joined files", "blank lines", "crlf", "cr"],
)
def test_files_as_people_save_them(read, content):
    assert [(row.json.encode(), row.error) for row in read(content)] == [(A, None), (B, None), (C, None)]


@pytest.mark.parametrize("buffer", [2**13, 2**16, 2**17])
def test_crlf_across_a_buffer_boundary_is_one_line_end(read, buffer):
    rows = read(A.ljust(buffer - 1) + b"\r\n" + B + b"\r\n" + C)
    assert [(row.line, row.fields["id"]) for row in rows] == [(1, "a"), (2, "b"), (3, "c")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut sho', "not JSON"),
        (b"just text", "not JSON"),
        (b'"just text"', "not a JSON object"),
        ('{"prompt": "café"}'.encode("cp1252"), "UTF-8"),
        (b"[" * 100_000, "nested more than 100"),
        (b'{"a": ' * 101 + b"1" + b"}" * 101, "nested more than 100"),
        (b'{"n": ' + b"9" * 5000 + b"}", "cannot be read"),
    ],
    ids=["cut", "text", "string", "cp1252", "very deep", "deep", "huge number"],
)
def test_a_bad_line_fails_alone(read, line, cause):
    first, bad, last = read(b"\n".join([A, b"", line, C]))
    assert (first.error, last.error, bad.line) == (None, None, 3)
    assert cause in str(bad.error)


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("triton_shard.shards.row.MAX_ROW_CHARACTERS", len(A))
    rows = read(b"\n".join([A, B + b" " * 2**21, C]))
    assert [(row.line, "longer than" in str(row.error)) for row in rows] == [(1, False), (2, True), (3, False)]


def test_non_finite_numbers_become_null_and_nothing_else_changes(read):
    [row] = read(b'{"a": NaN, "b": [-Infinity], "c": "NaN \\" Infinity", "d": 1.10, "e": 12345678901234567890123}')
    assert row.json == '{"a": null, "b": [null], "c": "NaN \\" Infinity", "d": 1.10, "e": 12345678901234567890123}'


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers() | st.none())), st.sampled_from(["\n", "\r\n"]))
def test_any_rows_come_back(read, rows, ending):
    content = "".join(json.dumps(row, ensure_ascii=False) + ending for row in rows)
    assert [row.fields for row in read(content.encode())] == rows


def names(*inputs):
    finder = ShardFinder([str(each) for each in inputs], lambda path: path.name == "job")
    if not (shards := finder.find()):
        raise finder.nothing_found()
    return [shard.name for shard in shards]


def test_shards_are_named_by_their_path_under_the_input(tmp_path, caplog):
    for name in [
        "b/x.jsonl",
        "a/x.jsonl",
        "s10.jsonl",
        "s2.JSONL",
        ".hidden.jsonl",
        "job/r.jsonl",
        "notes.md",
        "README.txt",
        "a.jsonl.tmp",
        "_SUCCESS",
    ]:
        write_rows(tmp_path / name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert names(tmp_path) == ["a/x.jsonl", "b/x.jsonl", "s2.JSONL", "s10.jsonl"]
    assert caplog.messages == ["Skipping what does not look like data: README.txt, a.jsonl.tmp, notes.md"]
    assert names(tmp_path / "a/x.jsonl", tmp_path / "b", tmp_path / "b/x.jsonl") == ["a/x.jsonl", "b/x.jsonl"]
    assert names(tmp_path / "*/*.jsonl") == ["a/x.jsonl", "b/x.jsonl"]
    assert names(tmp_path / "a/x.jsonl") == ["x.jsonl"]


@pytest.mark.parametrize(("name", "cause"), [("nowhere", "does not exist"), ("in.xlsx", "is not a"), (".", "no JSONL")])
def test_input_without_shards_is_refused(tmp_path, name, cause):
    (tmp_path / "in.xlsx").touch()
    with pytest.raises(UsageError, match=cause):
        names(tmp_path / name)
