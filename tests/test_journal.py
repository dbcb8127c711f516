import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_shard.job.folder import ShardPaths
from triton_shard.job.journal import Journal
from triton_shard.job.result import Result


def result(row):
    return Result(row, "stop", 1, 2, b'{"row": %d}\n' % row)


@settings(max_examples=60)
@given(st.permutations(range(6)), st.integers(0, 200), st.sampled_from([b"", b"\0" * 9 + b"\n"]))
def test_a_journal_cut_anywhere_ends_with_each_row_once_in_order(order, kept, garbage):
    with tempfile.TemporaryDirectory() as folder:
        paths = ShardPaths(Path(folder), Path(folder, "results", "a.jsonl"))
        first = Journal(paths)
        for row in order:
            first.append(result(row))
        first.flush()
        survived = paths.journal.read_bytes()[:kept]
        paths.journal.write_bytes(survived + garbage)

        second = Journal(paths)
        assert second.totals.rows_processed == survived.count(b"\n")
        for row in order:
            if row not in second:
                second.append(result(row))
        second.publish(len(order))
        assert paths.result.read_bytes() == b"".join(result(row).line for row in range(6))
        assert paths.is_finished() and not paths.journal.exists()


def test_a_shard_with_a_gap_is_not_published(tmp_path):
    paths = ShardPaths(tmp_path, tmp_path / "a.jsonl")
    journal = Journal(paths)
    journal.append(result(1))
    with pytest.raises(RuntimeError, match="1 results for 2 rows"):
        journal.publish(2)
    assert not paths.result.exists()
