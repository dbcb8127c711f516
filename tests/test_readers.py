"""Every input format but plain JSONL, as programs write it and as people save it."""

import csv
import decimal
import gzip
import io
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import cli, flags, rows_of, texts
from triton_shard.compression import zstd
from triton_shard.errors import ShardError
from triton_shard.shards.discovery import ShardFinder

ROWS = [{"id": "007", "prompt": "a, b; c"}, {"id": "NA", "prompt": 'é "x"\ny'}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CSV = 'id,prompt\n007,"a, b; c"\nNA,"é ""x""\ny"\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")

    def read(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = rows_of(folder / name, **settings)
        assert all(row.error or json.loads(row.json) == row.fields for row in rows)
        assert sum(row.size for row in rows) <= (folder / name).stat().st_size
        return [f"line {row.line}: {row.error}" if row.error else row.fields for row in rows]

    return read


def arrow_bytes(table, writer):
    sink = io.BytesIO()
    with writer(sink, table.schema) as file:
        for batch in table.to_batches(1):
            file.write_batch(batch)
    return sink.getvalue()


def tfrecord_bytes(tmp_path, *examples):
    from tfrecord.writer import TFRecordWriter

    writer = TFRecordWriter(str(tmp_path / "written"))
    for example in examples:
        writer.write(example)
    writer.close()
    return (tmp_path / "written").read_bytes()


TABLE = pa.Table.from_pylist(ROWS)
FILES = {
    "a.jsonl.gz": gzip.compress(JSONL[:20]) + gzip.compress(JSONL[20:]),
    "a.JSONL.zst": zstd.compress(JSONL),
    "a.json": json.dumps(ROWS, indent=2).encode(),
    "a.parquet": arrow_bytes(TABLE, pq.ParquetWriter),
    "file.arrow": arrow_bytes(TABLE, pa.ipc.new_file),
    "stream.arrow": arrow_bytes(TABLE, pa.ipc.new_stream),
    "a.csv.gz": gzip.compress(CSV.encode()),
}
MORE_FILES = {"train.jsonl.shard_03": JSONL, "a.jsonl-00001-of-00002.gz": gzip.compress(JSONL), "lines.json": JSONL}


@pytest.mark.parametrize("name", FILES | MORE_FILES)
def test_each_format_gives_the_same_rows(read, name):
    assert read(name, (FILES | MORE_FILES)[name]) == ROWS


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_fails_by_name(read, name):
    content = FILES[name]
    for length in range(1, len(content)):
        if name == "a.jsonl.gz" and length == len(
            gzip.compress(JSONL[:20])
        ):  # A whole gzip file, whose last line is half a row.
            assert "not JSON" in read(name, content[:length])[0]
            continue
        with pytest.raises(ShardError, match=name):
            read(name, content[:length])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + CSV, {}),
        ('id,prompt\r\n007,"a, b; c"\r\nNA,"é ""x""\ny"', {}),
        ('id;prompt\n007;"a, b; c"\nNA;"é ""x""\ny"\n', {}),
        ('id\tprompt\n007\ta, b; c\nNA\t"é ""x""\ny"\n', {}),
        ("sep=;\n" + 'id;prompt\n007;"a, b; c"\nNA;"é ""x""\ny"\n', {}),
        ('\n id , prompt \n\n007,"a, b; c"\n,\n  \nNA,"é ""x""\ny"\n,\n\n', {}),
        ('id, prompt\n007, "a, b; c"\nNA, "é ""x""\ny"\n', {}),
        ("Prompts of March\n\n" + CSV, {}),
        ("Prompts of March,\nDraft,\n,\n" + CSV, {}),
        ('id,prompt,,\n007,"a, b; c",,\nNA,"é ""x""\ny",,\n', {}),
        (CSV.replace("\nNA", "\n\ufeffid,prompt\nNA"), {}),
        ("Exported,today\n" + CSV, {"header_row": 2}),
        (CSV.encode("cp1252"), {"encoding": "windows-1252"}),
        (CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ('id:prompt\n007:a, b; c\nNA:"é ""x""\ny"\n', {"delimiter": ":"}),
    ],
)
def test_a_csv_as_people_save_it(read, content, options):
    assert read("a.csv", content, **options) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV.encode("utf-16"), "--encoding utf-16"),
        ("Exported,today\n" + CSV, "its columns: `Exported`, `today`.*--header-row"),
        ("id,question\n1,a\n", "line 1 has no `prompt`.*`question`.*--field"),
        ("prompt,prompt\na,b\n", "two columns named `prompt`"),
        ('id,prompt\n1,"never closed\n2,b\n', "quote in the row at line 2"),
        ('id,prompt\n1,"open\n2,"b"\n', "quote in the row at line 2"),
        ("prompt,a;text\n1,2;3\n", "give --delimiter"),
    ],
)
def test_a_csv_that_cannot_be_told_names_the_cause(read, content, cause):
    with pytest.raises(ShardError, match=cause):
        read("a.csv", content)


def test_a_bad_csv_row_fails_alone_with_its_line(read):
    rows = read("a.csv", b'id,prompt\n1,"a\nb"\n2,too,many\nfew\n3,"a"b\n4,caf\xe9\n5,fine\n')
    causes = [
        "line 4: the row has 3 cells",
        "line 5: the row has 1 cells",
        "line 6: the row has a stray",
        "line 7: the row is not UTF-8",
    ]
    assert all(map(str.startswith, rows[1:5], causes)) and rows[5:] == [{"id": "5", "prompt": "fine"}]


def test_odd_tables(read):
    assert read("a.csv", 'Prompt\nHello, you; there\n"x,\ny"\n') == [
        {"Prompt": "Hello, you; there"},
        {"Prompt": "x,\ny"},
    ]
    assert read("a.tsv", 'id\ttext\n1\t"Hi," she said\n') == [{"id": "1", "text": '"Hi," she said'}]
    assert read("a.csv", ",a,a,prompt\n0,1,2,3\n") == [{"column_1": "0", "a": "1", "a_3": "2", "prompt": "3"}]
    assert read("a.csv", "id,prompt,notes\n1,Hi," + "n" * 200_000) == [
        {"id": "1", "prompt": "Hi", "notes": "n" * 200_000}
    ]
    assert read("a.csv", "") == read("a.csv", "prompt\n") == read("a.json", " [ ] ") == []


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff") | st.sampled_from(',;\t"\n\r| '))


@settings(max_examples=150)
@given(st.lists(st.tuples(CELL, CELL)), st.sampled_from(",;\t|"))
def test_any_table_comes_back(read, cells, delimiter):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(
        [("id", "prompt", "note"), *((n, *row) for n, row in enumerate(cells))]
    )
    assert read("a.csv", output.getvalue()) == [
        {"id": str(n), "prompt": a, "note": b} for n, (a, b) in enumerate(cells)
    ]


VALUE = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.text(),
    st.lists,
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.lists(st.dictionaries(st.text(), VALUE, max_size=3)), st.sampled_from([None, 1]), st.integers(1, 50))
def test_any_array_comes_back_wherever_the_reads_fall(read, rows, indent, read_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triton_shard.shards.jsonl._READ_CHARACTERS", read_size)
        assert read("a.json", json.dumps(rows, indent=indent)) == rows


def test_an_array_keeps_its_numbers_and_names_its_lines(read, tmp_path):
    (tmp_path / "a.json").write_text('\ufeff[\n{"a": 1.10,\n "b": NaN},\n7,\n]')
    first, second = rows_of(tmp_path / "a.json")
    assert (first.json, second.line, "not a JSON object" in str(second.error)) == ('{"a": 1.10, "b": null}', 4, True)
    with pytest.raises(ShardError, match="line 3: it is not JSON"):
        read("a.json", '[\n{"a": 1},\n{a: 2}]')


def test_text_has_a_prompt_on_each_line(read):
    assert read("a.txt", "\ufeff one \r\n\r\n{{ two }}") == [{"text": " one "}, {"text": "{{ two }}"}]


def test_typed_values_come_back_exactly_as_strict_json(read):
    columns = {
        "big": pa.array([2**63 - 1]),
        "nan": pa.array([float("nan")]),
        "money": pa.array([decimal.Decimal("1.10")]),
        "when": pa.array([[{"at": 1_000_000_001}]], pa.list_(pa.struct({"at": pa.timestamp("ns")}))),
        "bytes": pa.array([[b"text", b"\xff"]]),
        "label": pa.array(["007"]).dictionary_encode(),
    }
    expected = {"big": 2**63 - 1, "nan": None, "money": "1.10", "when": [{"at": "1970-01-01 00:00:01.000000001"}]}
    expected |= {"bytes": ["text", {"base64": "/w=="}], "label": "007"}
    assert read("a.parquet", arrow_bytes(pa.table(columns), pq.ParquetWriter)) == [expected]


def test_a_folder_saved_by_datasets(tmp_path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"id": "cached"})
    [shard] = ShardFinder([str(tmp_path / "saved")], lambda _: False).find()
    assert [row.fields for row in rows_of(shard.path)] == ROWS


def test_tfrecord_from_another_writer_whole_cut_and_corrupt(read, tmp_path):
    content = tfrecord_bytes(
        tmp_path, {"text": ("é".encode(), "byte"), "ids": ([1, -2], "int"), "score": (0.5, "float")}
    )
    assert read("a.tfrecord-00000-of-00001", content * 2) == [{"text": "é", "ids": [1, -2], "score": 0.5}] * 2
    flipped = [content[:at] + struct.pack("B", content[at] ^ 1) + content[at + 1 :] for at in range(len(content))]
    for damaged in [*flipped, *(content[:length] for length in range(1, len(content)))]:
        with pytest.raises(ShardError, match="record 2 is cut short or corrupt"):
            read("a.tfrecord", content + damaged)


def test_a_job_of_mixed_formats_with_a_damaged_one(server, tmp_path):
    (tmp_path / "in").mkdir()
    for name, content in {
        "x.jsonl": JSONL,
        "x.csv": b" ID ;Prompt\n1;c\n",
        "x.jsonl.gz": gzip.compress(JSONL)[:-9],
    }.items():
        (tmp_path / "in" / name).write_bytes(content)
    done = cli("run", tmp_path / "in", "--url", server.url)
    assert (done.returncode, "x.jsonl.gz cannot be read: it is cut short" in done.stderr) == (1, True)
    assert texts(tmp_path / "in.out") == {"x.csv.jsonl": ["C"], "x.jsonl": ["A, B; C", 'É "X"\nY']}
    assert json.loads((tmp_path / "in.out/results/x.csv.jsonl").read_text())["id"] == "1"


def test_a_wrong_column_starts_no_server_and_pins_nothing(scripted, tmp_path):
    (tmp_path / "in.csv").write_text("id,question\n1,a\n")
    assert "--field" in cli("run", tmp_path / "in.csv", *flags(**scripted.settings)).stderr
    assert not scripted.events("loading")
    assert cli("run", tmp_path / "in.csv", *flags(field="question", **scripted.settings)).returncode == 0
