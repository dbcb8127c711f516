"""`merge` to tables, smaller results, `--limit` and `split`."""

import csv
import json

import pandas
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import cli, read_lines, rows_of, run, texts, write_rows
from triton_shard.compression import zstd
from triton_shard.shards.arrow_writer import widened, write_table


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_rows_that_differ_lose_no_field(server, tmp_path, kind):
    import datasets

    write_rows(tmp_path / "in/a.jsonl", *[{"prompt": "a", "tag": None, "odd": 1}] * 5000)
    write_rows(tmp_path / "in/b.jsonl", {"prompt": "b", "tag": "x", "lang": "fr", "odd": {"k": 2}}, ["malformed"])
    run(tmp_path / "in", url=server.url)
    assert "JSON text: input.odd" in cli("merge", tmp_path / "in.out", tmp_path / f"all.{kind}").stderr
    table = (pandas.read_parquet if kind == "parquet" else pandas.read_feather)(tmp_path / f"all.{kind}")
    assert table["input"][5000].items() >= {"tag": "x", "lang": "fr", "odd": '{"k": 2}'}.items()
    assert (table["text"][5000], table["error"][5001]["code"]) == ("B", "malformed_row")

    assert cli("merge", tmp_path / "in.out", tmp_path / "parts", "--per-shard", "--format", kind).returncode == 0
    parts = [str(tmp_path / f"parts/{name}.{kind}") for name in "ab"]
    loaded = datasets.load_dataset(kind, data_files=parts, cache_dir=str(tmp_path / "cache"))["train"]
    assert (len(loaded), loaded[5000]["input"]["lang"]) == (5002, "fr")


SCALAR = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("a\ud800é")
)
VALUE = st.recursive(
    SCALAR, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner), max_leaves=4
)


@settings(max_examples=150)
@given(values=st.lists(VALUE, min_size=1, max_size=4))
def test_any_values_survive_parquet(tmp_path_factory, values):
    def same(shape, stored, original):
        if original is not None and shape in ("json", {}):
            return json.loads(stored) == original
        if isinstance(original, dict):
            return all(same(shape[name], stored[name], original.get(name)) for name in shape)
        if isinstance(original, list):
            return len(stored) == len(original) and all(
                same(shape[0], *pair) for pair in zip(stored, original, strict=True)
            )
        return stored == original and isinstance(stored, bool) == isinstance(original, bool)

    shape, records, path = {}, [{"value": value} for value in values], tmp_path_factory.getbasetemp() / "any.parquet"
    for record in records:
        widened(shape, record)
    write_table(path, ((record, 1) for record in records), shape, parquet=True)
    assert same([shape], pq.read_table(path).to_pylist(), records)


def test_a_csv_has_the_original_columns_no_clash_and_no_formula(server, tmp_path):
    row = {"text": "=a(1)", "Result_Text": "@x", "-cmd": " +b", "number": "-1.5", "list": [1]}
    folder = run(write_rows(tmp_path / "in.jsonl", row, {"late": "é"}), url=server.url).folder
    cli("merge", folder.root, tmp_path / "all.csv")
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        header, first, second = csv.reader(file)
    assert header[:9] == [
        "text",
        "Result_Text",
        "'-cmd",
        "number",
        "list",
        "late",
        "_result_text",
        "_result_finish_reason",
        "_result_error",
    ]
    assert first[:9] == ["'=a(1)", "'@x", "' +b", "-1.5", "[1]", "", "'=A(1)", "stop", ""]
    assert second[5] == "é" and second[8].startswith("no_prompt: in.jsonl, line 2")


def test_compressed_and_trimmed_results_resume_retry_and_merge(server, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text('{"id": 7, "prompt": "abc", "Score": 1.10, "bulk": "x"}\n')
    run(tmp_path / "in", url=server.url, compress=True, keep_fields=["score,absent"], max_tokens=2)
    write_rows(tmp_path / "in/b.jsonl", "b")
    results = run(tmp_path / "in", url=server.url, retry_length=True, max_tokens=9).folder.results
    assert sorted(path.name for path in results.iterdir()) == ["a.jsonl.zst", "b.jsonl.zst"]
    assert b'"input": {"Score":1.10}' in zstd.decompress((results / "a.jsonl.zst").read_bytes())
    cli("merge", tmp_path / "in.out", tmp_path / "all.jsonl")
    assert [(each["id"], each["text"]) for each in read_lines(tmp_path / "all.jsonl")] == [
        (7, "ABC"),
        ("b.jsonl:0", "B"),
    ]
    (results / "b.jsonl.zst").write_bytes((results / "b.jsonl.zst").read_bytes()[:-2])
    assert "damaged" in cli("merge", tmp_path / "in.out", tmp_path / "again.jsonl").stderr
    run(tmp_path / "in", url=server.url, overwrite=True)
    assert texts(tmp_path / "in.out") == {"a.jsonl": ["ABC"], "b.jsonl": ["B"]}


def test_a_trial_does_the_first_rows_once_and_a_full_run_goes_on(server, tmp_path):
    for name in "abc":
        write_rows(tmp_path / f"in/{name}.jsonl", name + "1", name + "2")
    for limit, expected in [(2, ["A1", "A2"]), (3, ["A1", "A2", "B1"]), (3, ["A1", "A2", "B1"])]:
        done = cli("run", tmp_path / "in", "--url", server.url, "--limit", limit)
        assert (done.returncode, "trial.jsonl" in done.stdout, len(server.events("add"))) == (0, True, limit)
        assert [result["text"] for result in read_lines(tmp_path / "in.out/trial.jsonl")] == expected
        assert list(texts(tmp_path / "in.out")) == ["a.jsonl"]
    assert run(tmp_path / "in", url=server.url).stats["rows_processed"] == len(server.events("add")) == 6
    assert not (tmp_path / "in.out/trial.jsonl").exists()


def test_split_by_rows_or_bytes_keeps_every_row_in_order(tmp_path):
    def pieces(out):
        return [[row.fields.get("q", row.json) for row in rows_of(path)] for path in sorted((tmp_path / out).iterdir())]

    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("Title\nid;q\n1;a\n2;b\n3;c;extra\n")
    write_rows(tmp_path / "in/b.jsonl", {"q": "d" * 50}, {"q": "e"})
    assert cli("split", tmp_path / "in", tmp_path / "rows", "--rows", 2, "--compress").returncode == 3
    assert pieces("rows") == [["a", "b"], ['"3;c;extra"', "d" * 50], ["e"]]
    cli("split", tmp_path / "in", tmp_path / "bytes", "--bytes", 50)
    assert pieces("bytes") == [["a", "b", '"3;c;extra"'], ["d" * 50], ["e"]]
    for out, extra in [("rows", []), ("in/inside", []), (".", ["--force"])]:
        assert cli("split", tmp_path / "in", tmp_path / out, "--rows", 1, *extra).returncode == 2
