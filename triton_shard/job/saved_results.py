"""Reads back what a shard has produced, whether or not it is finished."""

import itertools
import json
from collections.abc import Iterator

from triton_shard.errors import NotFinishedError, UsageError
from triton_shard.job.folder import ShardPaths
from triton_shard.job.journal import Journal
from triton_shard.job.result import Result
from triton_shard.job.shard_status import read_status

_TRIES = 5


def saved_lines(paths: ShardPaths, *, must_be_finished: bool = False) -> Iterator[bytes]:
    """The shard's records in input order. Safe while a worker has it."""
    for tries_left in reversed(range(_TRIES)):
        if (status := read_status(paths)).state == "finished":
            return _result_lines(paths, status.totals.samples_processed)
        if must_be_finished:
            raise NotFinishedError(f"{paths.result} has just been taken back, to be done again")
        try:
            results = Journal(journals := paths.journals()).results()
            first = list(itertools.islice(results, 1))  # All files are open now.
            if journals or read_status(paths).state != "finished":
                return (result.line for result in itertools.chain(first, results))
        except FileNotFoundError:  # The shard has just been finished or has changed hands.
            if not tries_left:
                raise
    return iter(())


def published_results(paths: ShardPaths) -> Iterator[Result]:
    records = ((json.loads(line), line) for line in saved_lines(paths))
    for row, group in itertools.groupby(records, lambda pair: pair[0]["row"]):
        samples = list(group)
        for record, line in samples:
            counts = record["input_tokens"], record["output_tokens"]
            yield Result(row, record["sample"], len(samples), record["finish_reason"], *counts, line)


def _result_lines(paths: ShardPaths, expected: int) -> Iterator[bytes]:
    count = 0
    with paths.result.open("rb") as file:
        for line in file:
            count += line.endswith(b"\n")
            yield line
    if count != expected:
        raise UsageError(
            f"{paths.result} has {count:,} whole lines, but {expected:,} were written. "
            "Restore it, or delete it and run the job again."
        )
