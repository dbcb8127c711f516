import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import tiny_model
from tests.support import cli, eventually, started, write_rows


def word_tokenizer(path, size, added=()):
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(path))
    return path


def documents(output, shard):
    ids = np.fromfile(output / f"results/{shard}.bin", json.loads((output / "job.json").read_text())["model"]["dtype"])
    return [part.tolist() for part in np.split(ids, np.load(output / f"offsets/{shard}.npy").astype(int))[1:-1]]


def test_ids_above_65535_come_back_and_uint16_is_refused(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "big.json", 70_000, ["<sep>"])
    shard, output = write_rows(tmp_path / "a.jsonl", {"text": "w5 w65535 w65536 w69999"}), tmp_path / "a.jsonl.out"
    refused = cli("tokenize", shard, "--tokenizer", tokenizer, "--token-type", "uint16")
    assert (refused.returncode, list(output.rglob("*.bin")), (output / "job.json").exists()) == (2, [], False)
    assert cli("tokenize", shard, "--tokenizer", tokenizer).returncode == 0
    assert documents(output, "a.jsonl") == [[5, 65535, 65536, 69999, 70_000]]


@pytest.mark.parametrize(("size", "expected"), [(2**16 - 1, "uint16"), (2**16, "uint32")])
def test_added_tokens_count_towards_the_type(tmp_path, size, expected):
    tokenizer = word_tokenizer(tmp_path / "t.json", size, ["<sep>"])
    assert (
        expected in cli("tokenize", write_rows(tmp_path / "a.jsonl", {"text": "w1"}), "--tokenizer", tokenizer).stderr
    )
    assert documents(tmp_path / "a.jsonl.out", "a.jsonl") == [[1, size]]


def test_skipped_rows_are_counted_and_keep_their_place(tmp_path):
    model, output = tiny_model.write_model(tmp_path / "model"), tmp_path / "in.out"
    write_rows(
        tmp_path / "in/a.jsonl",
        {"Text": "</s>"},
        {"text": ""},
        {"text": None},
        {"text": 7},
        {"no": "text"},
        {"text": "b"},
    )
    write_rows(tmp_path / "in/empty.jsonl")
    (tmp_path / "in/many.txt").write_text("".join(f"{number}\n" for number in range(20_000)))
    done = cli("tokenize", tmp_path / "in", "--tokenizer", model)
    assert (done.returncode, "20,006 read, 2 skipped as empty, 2 failed" in done.stdout, "line 5" in done.stderr) == (
        3,
        True,
        True,
    )
    spelled_out = tiny_model.ids("▁", *"</s>", tiny_model.EOS)
    assert documents(output, "a.jsonl") == [spelled_out, [], [], [], [], tiny_model.ids("▁", "b", tiny_model.EOS)]
    assert documents(output, "many.txt") == [
        tiny_model.ids("▁", *str(number), tiny_model.EOS) for number in range(20_000)
    ]
    assert documents(output, "empty.jsonl") == []
    stats = json.loads(cli("stats", output, "--json").stdout)
    assert stats["output_tokens"] == sum(path.stat().st_size for path in (output / "results").iterdir()) // 2


def test_a_rerun_adopts_the_job_or_is_refused(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", 10)
    write_rows(tmp_path / "in/a.jsonl", {"text": "w1"})
    assert "--separator" in cli("tokenize", tmp_path / "in", "--tokenizer", tokenizer).stderr
    assert cli("tokenize", tmp_path / "in", "--tokenizer", tokenizer, "--separator", "w9").returncode == 0
    other = word_tokenizer(tmp_path / "other.json", 11)
    for arguments, cause in [
        (["tokenize", "--separator", 8], "--separator was"),
        (["tokenize", "--tokenizer", other], "--tokenizer was"),
        (["run"], "tokenize job"),
    ]:
        assert cause in cli(*arguments, tmp_path / "in").stderr
    with started("tokenize", tmp_path / "in", "--watch", "--settle-seconds", 0.2, "--delete-input"):
        write_rows(tmp_path / "in/b.jsonl", {"text": "w2"})
        eventually(lambda: not list((tmp_path / "in").iterdir()))
    assert documents(tmp_path / "in.out", "b.jsonl") == [[2, 9]]
