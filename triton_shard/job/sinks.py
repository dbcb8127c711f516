"""Where a claimed shard's results gather, until they become its result file."""

import itertools
from array import array
from collections.abc import Callable

import numpy as np

from triton_shard.compression import ZSTD
from triton_shard.job.claims import Claim
from triton_shard.job.journal import Journal
from triton_shard.job.result import Totals


class JournalSink(Journal):
    def __init__(self, claim: Claim, compresses: Callable[[], bool]) -> None:
        """`compresses` is asked late, since a shard may be claimed before the job's settings are known."""
        super().__init__(claim.paths.journals(), claim.journal)
        self._claim = claim
        self._compresses = compresses

    def discard(self) -> None:
        self._claim.journal.unlink(missing_ok=True)

    def publish(self) -> str:
        suffix, wrap = (".jsonl" + ZSTD.suffix, ZSTD.writer) if self._compresses() else (".jsonl", None)
        self._claim.write(self._claim.paths.result(suffix), (result.line for result in self.results()), wrap=wrap)
        return suffix


class TokenSink:
    """Tokenizing is quick, so an attempt starts its shard afresh and needs no journal."""

    def __init__(self, claim: Claim) -> None:
        self.totals = Totals()
        self._claim = claim
        self._offsets = array("Q", [0])
        self._tokens = claim.scratch_file("tokens")
        self._tokens.touch()

    def has_row(self, row: int) -> bool:
        return False

    def append(self, ids: "array[int]", lengths: list[int], failed: int, also: Totals) -> None:
        with self._claim.fenced(), self._tokens.open("ab") as file:
            file.write(ids)
        self._offsets.extend(itertools.accumulate(lengths, initial=self._offsets.pop()))
        for totals in (self.totals, also):
            totals.rows_processed += len(lengths)
            totals.rows_failed += failed
            totals.rows_skipped += lengths.count(0) - failed
            totals.output_tokens += len(ids)

    def flush(self) -> None:
        pass

    def is_complete(self, rows: int) -> bool:
        return self.totals.rows_processed == rows

    def discard(self) -> None:
        self._tokens.unlink(missing_ok=True)

    def publish(self) -> str:
        staged = self._claim.scratch_file("offsets")
        with self._claim.fenced(), staged.open("wb") as file:
            np.save(file, np.frombuffer(self._offsets, np.uint64))
        self._claim.publish(staged, self._claim.paths.offsets)
        self._claim.publish(self._tokens, self._claim.paths.result(".bin"))
        return ".bin"
