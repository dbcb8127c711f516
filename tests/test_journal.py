import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from triton_shard.job.journal import Journal
from triton_shard.job.result import ResultLine, Totals

SAMPLES = [1, 3, 1, 2]
RESULTS = [
    ResultLine(
        row, sample, samples, ["stop", "length", "error", "error"][row], 1, 2, b'{"row": %d %d}\n' % (row, sample)
    )
    for row, samples in enumerate(SAMPLES)
    for sample in range(samples)
]
ATTEMPT = st.tuples(
    st.permutations(RESULTS), st.integers(0, 300), st.sampled_from([b"", b"\0" * 9 + b"\n"]), st.booleans()
)


@settings(max_examples=60)
@given(st.lists(ATTEMPT, max_size=3))
def test_attempts_cut_anywhere_or_overlapping_end_with_each_result_once_in_order(attempts):
    with tempfile.TemporaryDirectory() as folder:
        paths = []

        def attempt(order, sees_earlier):
            own = Path(folder, str(len(paths)))
            own.touch()
            journal = Journal(paths if sees_earlier else [], own)
            for result in order:
                if not journal.has_sample(result.row, result.sample):
                    assert not journal.is_complete(len(SAMPLES))
                    journal.append(result, Totals())
            journal.flush()
            paths.append(own)
            return journal

        for order, kept, garbage, sees_earlier in attempts:
            attempt(order, sees_earlier)
            paths[-1].write_bytes(garbage + paths[-1].read_bytes()[:kept] + garbage)
        whole_lines = {line for path in paths for line in path.read_bytes().splitlines(True) if line.endswith(b"}\n")}
        assert Journal(paths).totals.samples_processed == len(whole_lines)

        last = attempt(RESULTS, sees_earlier=True)
        assert last.is_complete(len(SAMPLES)) and not last.is_complete(len(SAMPLES) + 1)
        assert list(last.results()) == RESULTS
        assert last.totals == Totals(4, 7, rows_failed=2, rows_cut_by_length=1, input_tokens=7, output_tokens=14)
