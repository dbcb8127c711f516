"""Reads back what a shard has produced, whether or not it is finished."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from triton_shard.compression import ZSTD, zstd
from triton_shard.errors import NotFinishedError, UsageError
from triton_shard.job.folder import ShardPaths
from triton_shard.job.journal import Journal
from triton_shard.job.result import ResultLine, outcome_of
from triton_shard.job.shard_status import read_status

_TRIES = 5


def saved_lines(paths: ShardPaths, *, must_be_finished: bool = False) -> Iterator[bytes]:
    """The shard's records in input order. Safe while a worker has it."""
    for tries_left in reversed(range(_TRIES)):
        if (status := read_status(paths)).state == "finished":
            return _result_lines(paths.result(status.result_suffix), status.totals.samples_processed)
        if must_be_finished:
            raise NotFinishedError(f"the shard {paths.name} has just been taken back, to be done again")
        try:
            results = Journal(journals := paths.journals()).results()
            first = list(itertools.islice(results, 1))  # All files are open now.
            if journals or read_status(paths).state != "finished":
                return (result.line for result in itertools.chain(first, results))
        except FileNotFoundError:  # The shard has just been finished or has changed hands.
            if not tries_left:
                raise
    return iter(())


def published_results(paths: ShardPaths) -> Iterator[ResultLine]:
    records = ((json.loads(line), line) for line in saved_lines(paths))
    for row, group in itertools.groupby(records, lambda pair: pair[0]["row"]):
        samples = list(group)
        for record, line in samples:
            counts = record["input_tokens"], record["output_tokens"]
            yield ResultLine(
                row,
                record["sample"],
                len(samples),
                outcome_of(record["finish_reason"], (record["error"] or {}).get("code")),
                *counts,
                line,
            )


def _result_lines(path: Path, expected: int) -> Iterator[bytes]:
    count, is_whole = 0, False
    with path.open("rb") as stored, suppress(EOFError, zstd.ZstdError):
        for line in ZSTD.reader(stored) if path.suffix == ZSTD.suffix else stored:
            count += line.endswith(b"\n")
            yield line
        is_whole = True
    if count != expected or not is_whole:
        raise UsageError(
            f"{path} has {count:,} whole lines, but {expected:,} were written, or is damaged. "
            "Restore it, or delete it and run the job again."
        )
